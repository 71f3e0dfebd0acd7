"""Runs a function of one tile over a whole batch, wherever that batch lives.

A tile function takes each operand with one batch axis, of the tile's length or, where all models
share the operand, of length 1. It returns a pytree of arrays with such an axis. Its keyword
options must be hashable.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution.arrays import is_traced, namespace
from hatrix._execution.dtypes import DOUBLE, widest
from hatrix._execution.engine import ops, precision, stored_as
from hatrix._execution.hardware import explain_out_of_memory, require_memory, tile_bytes
from hatrix._execution.host import HostLoop
from hatrix._execution.ledger import forced_engine
from hatrix._execution.operands import Operand, batch_shape, common_precision, model_bytes
from hatrix._execution.sharding import call_where_it_lies
from hatrix._execution.tiles import Tile, map_tiles, redo_tiles
from hatrix._execution.transforms import call_job, in_host_memory


def execute(function: Callable, /, *operands: Operand, **options: Any) -> Any:
    """Apply a tile function to every model, under any transformation or none.

    The results are NumPy arrays for NumPy input and otherwise JAX arrays, in the user's precision.
    """
    return _tilewise(function, operands, options, keep=False)


def prepare(function: Callable, /, *operands: Operand, **options: Any) -> Operand:
    """Like `execute`, for results that only further calls will read. They lose no digits."""
    results = _tilewise(function, operands, options, keep=True)
    return Operand(results, max(a.ndim for a in operands), common_precision(operands))


def evaluate(
    function: Callable, derivative: Callable, /, *operands: Operand, **options: Any
) -> Any:
    """Call a function of whole batches, which computes through `run`. Its results lose no digits.

    `Job` says what is asked of the function and of its `derivative`. Both get the options.
    """
    return _call(_bind(function, options), _bind(derivative, options), operands, keep=True)


def run(
    function: Callable,
    *operands: Operand,
    lazy: bool = False,
    scratch: int = 0,
    on_numpy: bool = False,
    at_least: int = 1,
    **options: Any,
) -> Any:
    """Apply a tile function to every model. Each result has the full batch shape.

    `scratch` is how many numbers one model needs besides its inputs. A `lazy` function takes
    `read`, which returns its operands: XLA copies a tile that enters a branch, but not one that the
    branch reads itself. Call this only beneath `evaluate`, which looks after transformations.

    On the host, `on_numpy` says that compiled code would be no faster, and NumPy's tiles hold
    `at_least` so many models, for a function that makes many calls and reads little of its input.
    """
    tile = Tile(_bind(function, options), precision(), lazy)
    nbytes = model_bytes(operands, False) + 8 * scratch
    engine = "numpy" if on_numpy and not forced_engine() else None
    return _run(tile, operands, nbytes, DOUBLE, engine, at_least)


def within(function: Callable, *operands: Operand, scratch: int = 0) -> Any:
    """`run`, from inside a tile function and on its engine, for operands with more batch axes."""
    if ops.FUSES:
        return run(function, *operands, scratch=scratch)
    batch = batch_shape(operands)
    count, size = math.prod(batch), _limit(model_bytes(operands, False) + 8 * scratch)

    def flat(leaf: np.ndarray) -> np.ndarray:
        core = leaf.shape[len(batch) :]
        return np.broadcast_to(leaf, batch + core).reshape(count, *core)

    values = [operand.map(flat).value for operand in operands]
    parts = [
        function(*jax.tree.map(lambda a, start=start: a[start : start + size], values))
        for start in range(0, count, size)
    ]
    return _unflatten(jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts), batch)


def redo(
    function: Callable,
    results: Any,
    trusted: Any,
    *operands: Operand,
    scratch: int = 0,
    **options: Any,
) -> Any:
    """The `results` of `run`, with a second tile function's for the models that are not `trusted`.

    Those are gathered, so a few of them cost little. On the host, none cost nothing.
    """
    traced, batch = is_traced(operands, trusted), trusted.shape
    if trusted.size == 0 or (not traced and trusted.all()):
        return results
    aligned = [operand.aligned(len(batch)) for operand in operands]
    limit = _limit(model_bytes(operands, False) + 8 * scratch)
    flat = jax.tree.map(lambda leaf: leaf.reshape(trusted.size, *leaf.shape[len(batch) :]), results)
    tile = Tile(_bind(function, options), precision())
    if traced:
        # The first tile is paid for in full, so keep it a small part of the batch.
        size = min(limit, max(8, trusted.size // 128))
        aligned = [operand.on_device() for operand in aligned]
        flat = redo_tiles(tile, aligned, batch, size, flat, trusted.ravel())
    else:
        flat = HostLoop(tile, aligned, batch, limit, DOUBLE, np.flatnonzero(~trusted), flat).run()
    return _unflatten(flat, batch)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """`functools.partial`, but equal for equal options, so that compiled code is found again."""

    function: Callable
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.options))

    @property
    def compiles_in(self) -> float:
        return getattr(self.function, "compiles_in", 0)

    @property
    def needs_autodiff(self) -> bool:
        functions = self.function, *(value for _, value in self.options)
        return any(getattr(function, "needs_autodiff", False) for function in functions)


def _bind(function: Callable, options: dict[str, Any]) -> _Bound:
    return _Bound(function, tuple(options.items()))


def _limit(nbytes: int, resident: Sequence[Operand] = ()) -> int:
    """The most models for one tile, of operands that may be `resident` on the device."""
    held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(resident))
    return max(1, tile_bytes(held) // max(nbytes, 64))


def _run(
    tile: Tile,
    operands: Sequence[Operand],
    nbytes: int,
    stored: np.dtype,
    engine: str | None = None,
    at_least: int = 1,
) -> Any:
    batch = batch_shape(operands)
    aligned = [operand.aligned(len(batch)) for operand in operands]
    if not is_traced(operands):
        loop = HostLoop(tile, aligned, batch, _limit(nbytes), stored)
        return _unflatten(loop.run(engine, at_least), batch)
    aligned = [operand.on_device() for operand in aligned]
    results = map_tiles(tile, aligned, batch, _limit(nbytes, aligned), stored)
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(results))
    what = f"The results for {math.prod(batch):,} models"
    require_memory(nbytes, what, "Work on slices of the batch.", on_device=True)
    return _unflatten(results, batch)


def _unflatten(results: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)


def _call(function: Callable, derivative: Callable, operands: Sequence[Operand], keep: bool) -> Any:
    leaves, dtype = jax.tree.leaves(operands), common_precision(operands)
    if namespace(leaves) is np:
        with stored_as(dtype):
            return function(*operands)
    job = _job_caller(call_job, function, derivative, dtype, widest() if keep else dtype)
    if not is_traced(leaves) and in_host_memory(leaves):
        with jax.core.eval_context():
            return job(*(operand.on_device() for operand in operands))
    with explain_out_of_memory():
        return call_where_it_lies(job, [operand.on_device() for operand in operands])


_job_caller = functools.lru_cache(maxsize=1024)(functools.partial)


def _tilewise(function: Callable, operands: Sequence[Operand], options: dict, keep: bool) -> Any:
    dtype = common_precision(operands)
    shared = {"tile": Tile(_bind(function, options), dtype), "stored": DOUBLE if keep else dtype}
    return _call(_bind(_tiled, shared), _bind(_untiled_jvp, shared), operands, keep)


def _tiled(*operands: Operand, tile: Tile, stored: np.dtype) -> Any:
    return _run(tile, operands, model_bytes(operands, True), stored)


def _untiled_jvp(operands: Any, tangents: Any, _: Any, *, tile: Tile, stored: np.dtype) -> Any:
    """Differentiate the whole batch as one tile: reverse mode stores as much anyway."""
    leaves, tree = jax.tree.flatten(operands)
    changes = tree.flatten_up_to(tangents)  # type: ignore[attr-defined]
    moving = [i for i, change in enumerate(changes) if change is not None]
    batch = batch_shape(operands)

    def whole(*values: jax.Array) -> Any:
        current = dict(zip(moving, values, strict=True))
        merged = jax.tree.unflatten(tree, [current.get(i, leaf) for i, leaf in enumerate(leaves)])
        aligned = [operand.aligned(len(batch)) for operand in merged]
        return _unflatten(map_tiles(tile, aligned, batch, max(1, math.prod(batch)), DOUBLE), batch)

    return jax.jvp(whole, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
