"""One replicate, traced, and compiled for a tile of replicates.

A replicate is traced afresh for every study, so a changed global or closure is never missed, as it
would be under `jax.jit`. Compiled code is found again by what the trace holds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hatrix._execution import on_cpu, round_down, round_up, tile_bytes
from hatrix._execution.ledger import account
from hatrix._execution.primitive import rehearsing, without_constants
from hatrix._simulation.pieces import Pieces, compile_tile
from hatrix._simulation.traces import (
    digest,
    follow,
    nbytes,
    outline,
    with_flat_draws,
    work,
)

_LARGEST_TILE = 1 << 16
_NUMPY_TILE = 1 << 10  # on fewer replicates, NumPy's calls cost more than its arithmetic


class Program:
    """`replicate(key, **numbers)` as a trace, for numbers with these `names`."""

    def __init__(self, replicate: Callable, names: tuple[str, ...]) -> None:
        self._keys: list[Any] = []

        def one(seed: jax.Array, index: jax.Array, *numbers: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index)
            results = replicate(key, **dict(zip(names, numbers, strict=True)))
            self._keys = list(results) if type(results) is dict else []
            return results

        arguments = np.zeros(2, np.uint32), np.uint32(0), *[0.0] * len(names)
        try:
            with rehearsing():
                closed, self.shapes = jax.make_jaxpr(one, return_shape=True)(*arguments)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "replicate cannot be traced by JAX: it needs the value of something random, or of "
                "a float condition. Use jax.numpy and jax.random in place of NumPy and SciPy, "
                "jnp.where in place of `if`, and weights in place of a boolean index. Give a "
                "condition that sets a shape as integers."
            ) from error
        leaves = jax.tree.leaves(self.shapes)
        if not leaves or any(jnp.issubdtype(a.dtype, jax.dtypes.extended) for a in leaves):
            raise TypeError(f"replicate must return arrays of numbers, but gave {self.shapes}.")
        self.constants = list(closed.consts)
        trace = without_constants(closed)
        self.code = _Code(trace, outline(trace), len(self.constants), x64_enabled())
        self.result_bytes = sum(map(nbytes, leaves))
        self.largest, random = follow(trace, {closed.invars[1]})
        self.is_random = any(random)
        # A GPU launches some 70 kernels for a tile, and its draws are all that it must hold.
        room, each = tile_bytes(resident=1 << 30), 2 * self.largest + self.result_bytes + 1
        self.most = round_down(min(room // each, _LARGEST_TILE * (1 if on_cpu() else 16)))

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Results as the replicate returns them. A dict keeps its order, which JAX would sort."""
        results = jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)
        return {key: results[key] for key in self._keys} if self._keys else results

    def fingerprint(self) -> str:
        """The same in any process in which the replicate takes the same steps on the same data."""
        names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(self.shapes)]
        return digest((_digest(self.code), self.constants, names, self._keys))

    @functools.cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.code.trace)

    def repays_compiling(self, reps: int, cells: int) -> bool:
        """Add a study's work to the ledger, and say whether to compile the replicate whole."""
        ledger = account(self.code)
        if ledger.price is None:
            self.pieces.assess(ledger)
        tiles = -(-reps // self.tile_size(reps, False))
        return ledger.charge(cells * tiles, cells * reps)

    def tile_size(self, reps: int, whole: bool) -> int:
        """A power of two that keeps a tile in cache, and leaves several tiles to share out."""
        least = 1 if whole or self._is_dear(_NUMPY_TILE) else _NUMPY_TILE
        wanted = max(self.width(reps), round_up(reps // 8), least)
        return min(self.most, wanted)

    def width(self, reps: int) -> int:
        """How many replicates compiled code takes at a time: a power of two.

        So that a pilot compiles what the real study needs, `reps` has a say only where replicates
        are so dear that padding would cost more than compiling again.
        """
        # On a CPU: a few milliseconds of work, which hides the cost of a call, or else 256.
        wanted = round_down(max(int(2 * tile_bytes() / self._work), tile_bytes() >> 15))
        wanted = min(self.most, wanted) if on_cpu() else self.most
        if self._is_dear(wanted):
            return min(self.most, round_up(min(reps, max(64, reps // 8))))
        return wanted

    def _is_dear(self, reps: int) -> bool:
        """Whether so many replicates may take more than a few tenths of a second."""
        return reps * self._work > 32 * tile_bytes()

    @functools.cached_property
    def _work(self) -> float:
        return work(self.code.trace) + 1

    def on_device(self, size: int, device: Any) -> Callable:
        """The function `(seed, first replicate, numbers) -> leaves` for `size` replicates."""
        with jax.enable_x64(self.code.x64):
            compiled = _compile(self.code, size, device)
            return functools.partial(compiled, jax.device_put(self.constants, device))


@dataclasses.dataclass(frozen=True)
class _Code:
    """A trace whose arguments are so many `constants`, the seed, an index and the numbers."""

    trace: core.Jaxpr = dataclasses.field(compare=False)
    outline: tuple
    constants: int
    x64: bool

    def __call__(self, constants: list, seed: Any, index: Any, numbers: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.trace, [], *constants, seed, index, *numbers)


@functools.lru_cache(maxsize=64)
def _digest(code: _Code) -> str:
    return digest(code.trace)


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


@functools.lru_cache(maxsize=64)
def _compile(code: _Code, size: int, device: Any) -> Callable:
    code = dataclasses.replace(code, trace=with_flat_draws(code.trace))

    def tile(constants: list, seed: jax.Array, first: jax.Array, numbers: tuple) -> list[jax.Array]:
        indices = first + jnp.arange(size, dtype=jnp.uint32)
        return jax.vmap(lambda index: code(constants, seed, index, numbers))(indices)

    inputs = [a.aval for a in code.trace.invars]
    seed, first, *numbers = inputs[code.constants :]
    return compile_tile(tile, (inputs[: code.constants], seed, first, tuple(numbers)), size, device)
