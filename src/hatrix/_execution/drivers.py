"""Runs a function of one tile over a whole batch, wherever that batch lives.

A tile function takes each operand with one batch axis, of the tile's length or, where all models
share the operand, of length 1. It returns a pytree of arrays with such an axis. Its keyword
options must be hashable.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution.boundary import is_traced, namespace
from hatrix._execution.chunks import map_chunks
from hatrix._execution.hardware import explain_out_of_memory, on_cpu, require_memory, tile_bytes
from hatrix._execution.operands import Operand, batch_shape, model_bytes
from hatrix._execution.sharding import call_where_it_lies
from hatrix._execution.tiles import map_tiles, redo_tiles
from hatrix._execution.transforms import transformable


@dataclasses.dataclass(frozen=True)
class _Bound:
    """`functools.partial`, but equal for equal options, so that compiled code is found again."""

    function: Callable
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        # The caller's strictness about promotion is for the caller's own code.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return self.function(*args, **dict(self.options))


def _bind(function: Callable, /, **options: Any) -> _Bound:
    return _Bound(function, tuple(options.items()))


def _call_with_tile(read: Callable, *, tile: Callable) -> Any:
    return tile(*read())


def _reading(function: Callable, options: dict[str, Any]) -> _Bound:
    return _bind(_call_with_tile, tile=_bind(function, **options))


def run(
    function: Callable, *operands: Operand, lazy: bool = False, scratch: int = 0, **options: Any
) -> Any:
    """Apply a tile function to every model. Each result has the full batch shape.

    `scratch` is the bytes that one model needs besides its inputs. A `lazy` function takes `read`,
    which returns its operands: XLA copies a tile that enters a branch, but not one that the branch
    reads itself. Call this only beneath `evaluate`, which looks after transformations.
    """
    batch, aligned, limit = _plan(operands, scratch)
    tile = _bind(function, **options) if lazy else _reading(function, options)
    if not is_traced(operands):
        return _unflatten(map_chunks(tile, aligned, batch, limit), batch)
    results = map_tiles(tile, [operand.on_device() for operand in aligned], batch, limit)
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(results))
    what = f"The results for {math.prod(batch):,} models"
    require_memory(nbytes, what, "Work on slices of the batch.", on_device=True)
    return _unflatten(results, batch)


def redo(
    function: Callable,
    results: Any,
    trusted: Any,
    *operands: Operand,
    scratch: int = 0,
    **options: Any,
) -> Any:
    """The `results` of `run`, with a second tile function's for the models that are not `trusted`.

    Those are gathered, so a few of them cost little. On the host, none cost no compilation.
    """
    traced = is_traced(operands, trusted)
    if trusted.size == 0 or (not traced and trusted.all()):
        return results
    batch, aligned, limit = _plan([*operands, Operand(trusted, trusted.ndim)], scratch)
    flat = jax.tree.map(lambda leaf: leaf.reshape(trusted.size, *leaf.shape[len(batch) :]), results)
    tile = _reading(function, options)
    if traced:
        # The first tile is paid for in full, so keep it a small part of the batch.
        size = min(limit, max(8, trusted.size // 128))
        aligned = [operand.on_device() for operand in aligned]
        flat = redo_tiles(tile, aligned[:-1], batch, size, flat, trusted.ravel())
    else:
        flat = map_chunks(tile, aligned[:-1], batch, limit, np.flatnonzero(~trusted), flat)
    return _unflatten(flat, batch)


def _plan(operands: Sequence[Operand], scratch: int) -> tuple[tuple[int, ...], list[Operand], int]:
    """The batch shape, the operands aligned with it, and the most models for one tile."""
    batch = batch_shape(operands)
    limit = max(1, tile_bytes() // max(model_bytes(operands) + scratch, 64))
    return batch, [operand.aligned(len(batch)) for operand in operands], limit


def _unflatten(results: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)


def evaluate(function: Callable, derivative: Callable, *operands: Operand, **options: Any) -> Any:
    """Call a function of whole batches, giving NumPy for NumPy and JAX arrays for JAX arrays.

    The function computes through `run`. See `transformable` for `derivative`.
    """
    leaves = jax.tree.leaves(operands)
    if namespace(leaves) is np:
        return function(*operands, **options)
    if is_traced(leaves) or not _in_host_memory(leaves):
        wrapped = transformable(_bind(function, **options), _bind(derivative, **options))
        with explain_out_of_memory():
            return call_where_it_lies(wrapped, [operand.on_device() for operand in operands])
    # Threads use the cores better than XLA does, and neither conversion copies.
    results = function(*(operand.on_host() for operand in operands), **options)
    with jax.core.eval_context():
        return jax.device_put(results)


def execute(function: Callable, /, *operands: Operand, scratch: int = 0, **options: Any) -> Any:
    """Apply a differentiable tile function to every model, under any transformation or none."""
    return evaluate(
        _tiled, _untiled_jvp, *operands, tile=_bind(function, **options), scratch=scratch
    )


def _in_host_memory(leaves: Sequence[Any]) -> bool:
    home = {jax.local_devices()[0]}
    return on_cpu() and all(
        a.sharding.device_set == home for a in leaves if isinstance(a, jax.Array)
    )


def _tiled(*operands: Operand, tile: Callable, scratch: int) -> Any:
    return run(tile, *operands, scratch=scratch)


def _untiled_jvp(operands: Any, tangents: Any, _: Any, *, tile: Callable, scratch: int) -> Any:
    """Differentiate the whole batch as one tile: reverse mode stores as much anyway."""
    leaves, tree = jax.tree.flatten(operands)
    changes = tree.flatten_up_to(tangents)  # type: ignore[attr-defined]
    moving = [i for i, change in enumerate(changes) if change is not None]
    batch = batch_shape(operands)

    def whole(*values: jax.Array) -> Any:
        current = dict(zip(moving, values, strict=True))
        merged = jax.tree.unflatten(tree, [current.get(i, leaf) for i, leaf in enumerate(leaves)])
        aligned = [operand.aligned(len(batch)) for operand in merged]
        results = map_tiles(_reading(tile, {}), aligned, batch, max(1, math.prod(batch)))
        return _unflatten(results, batch)

    return jax.jvp(whole, [leaves[i] for i in moving], [changes[i] for i in moving])[1]
