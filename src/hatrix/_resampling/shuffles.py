"""The resamples themselves, as tables with a row for each. Row i depends on the seed and i only.

`units (b, n)` number each row's block or cluster from 0, and are −1 for a row that is not in use.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._distributions.draws import numbered, words
from hatrix._execution import Array, Operand, data, execute, ops, tile_bytes, xp
from hatrix._resampling.units import add_up


def table(kind: Callable, key: Array, reps: range, units: Operand) -> Operand:
    """`(..., reps, n)`: one of the kinds below."""
    index = data(numbered(reps, 8 * units.value.size), 0)
    each = units.map(lambda a: a[..., None, :], units.ndim + 1)
    return data(execute(kind, Operand(key), index, each), 2)


def in_runs(step: Callable, state: Any, tables: Any, numbers: int) -> tuple[Any, Any]:
    """`ops.scan` over runs of the resamples in `tables (b, reps, ...)`, which stay in the cache.

    `step(state, tables, real)` makes so many `numbers` for each resample, and gives the new state
    and results `(b, run, ...)`. The last run is filled up with repeats, which are not `real`.
    """
    reps = jax.tree.leaves(tables)[0].shape[1]
    runs = -(-reps // max(1, tile_bytes() // (32 * numbers)))
    size = -(-reps // runs)

    def run(state: Any, start: Array) -> Any:
        index = start + xp.arange(size)
        rows = jax.tree.map(lambda a: xp.take(a, index, 1, mode="clip"), tables)
        return step(state, rows, index < reps)

    def joined(a: Array) -> Array:
        return a.swapaxes(0, 1).reshape(a.shape[1], runs * size, *a.shape[3:])[:, :reps]

    state, found = ops.scan(run, state, size * xp.arange(runs))
    return state, jax.tree.map(joined, found)


def _fractions(key: Array, index: Array, slots: Array) -> list[Array]:
    """The upper and lower half of 64 random bits."""
    return [word.astype(np.uint64) for word in words(key[:, None], slots, index[:, None])]


def signs(key: Array, index: Array, units: Array) -> Array:
    """±1, the same for the rows of a unit."""
    return (words(key[:, None], units, index[:, None])[0] & 1).astype(np.int8) * 2 - 1


def signed_thirds(key: Array, index: Array, units: Array) -> Array:
    """The same signs, times 1, 2 or 3."""
    size = 1 + words(key[:, None], units, index[:, None])[1] % 3
    return signs(key, index, units) * size.astype(np.int8)


def permutations(key: Array, index: Array, units: Array) -> Array:
    """Positions that move each row within its unit, by sorting 64 random bits."""
    high, low = _fractions(key, index, xp.cumsum(units >= 0, -1) - 1)
    shuffled = xp.lexsort(xp.broadcast_arrays(high << 32 | low, units))
    places = xp.argsort(xp.argsort(units, -1, stable=True), -1)
    return xp.take_along_axis(shuffled, places, -1)


def picks(key: Array, index: Array, units: Array) -> Array:
    """Units drawn with replacement: ⌊u·number⌋ for a fraction u of 64 bits."""
    number = (units.max(-1, keepdims=True) + 1).astype(np.uint64)
    high, low = _fractions(key, index, xp.arange(units.shape[1])[None])
    return ((high * number + (low * number >> 32)) >> 32).astype(np.int32)


def counts(key: Array, index: Array, units: Array) -> Array:
    """How often each row's unit is drawn, in as many draws as there are units."""
    chosen = picks(key, index, units)
    drawn = xp.arange(units.shape[1]) <= units.max(-1, keepdims=True)
    times = add_up(drawn.astype(np.int32), chosen, units.shape[1])
    return xp.where(units < 0, 0, xp.take_along_axis(times, units, -1)).astype(np.int8)


def among(positions: Array, used: Array) -> Array:
    """`(..., n)`: permutations of only the rows that are `used (..., n)`.

    A row that would go to an unused one goes on to where that one goes. This leaves every order as
    likely as any other, and most rows where they went before.
    """

    def astray(positions: Array) -> Array:
        return ~xp.take_along_axis(used, positions, -1)

    return ops.while_loop(
        lambda found: xp.any(astray(found) & used),
        lambda found: xp.where(astray(found), xp.take_along_axis(found, found, -1), found),
        positions + xp.zeros_like(used, positions.dtype),
    )


def all_signs(units: np.ndarray, limit: int) -> np.ndarray | None:
    """Every row of `signs` but the one that changes nothing, if there are at most `limit`."""
    total = 1 << int(units.max() + 1)
    if not 0 < total - 1 <= limit:
        return None
    patterns = numbered(range(1, total), 8 * len(units))[:, None]
    return 1 - 2 * (patterns >> units.clip(0) & 1).astype(np.int8)


def all_permutations(units: np.ndarray, limit: int) -> np.ndarray | None:
    """Like `all_signs`, for `permutations`."""
    sizes = np.bincount(units[units >= 0])
    if not 0.5 < sum(math.lgamma(size + 1) for size in sizes) <= math.log(limit + 1.5):
        return None
    choice = numbered(range(1, math.prod(map(math.factorial, sizes))), 8 * len(units))
    positions = np.tile(np.arange(len(units), dtype=np.int32), (len(choice), 1))
    for unit in np.flatnonzero(sizes > 1):
        rows = np.flatnonzero(units == unit)
        orders = np.array(list(itertools.permutations(rows.tolist())), np.int32)
        choice, own = np.divmod(choice, len(orders))
        positions[:, rows] = orders[own]
    return positions
