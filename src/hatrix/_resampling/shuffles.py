"""The resamples themselves, as tables with a row for each. Row i depends on the seed and i only."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions.draws import numbered, words
from hatrix._execution import Array, ArrayLike, Operand, data, execute, is_traced
from hatrix._layouts.labels import encode


def read_units(labels: ArrayLike, n: int, name: str) -> np.ndarray:
    """`(n,)`: the number of each row's block or cluster."""
    if is_traced(labels):
        raise TypeError(f"{name} sets shapes, so it cannot be traced. Pass a NumPy array.")
    codes = encode(labels, name)[1].astype(np.int32)
    if codes.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), a label for each row, not {codes.shape}.")
    return codes


def table(kind: Any, key: Array, reps: range, units: np.ndarray) -> Array:
    """`(reps, n)`: one of the kinds below, for rows that belong to these `units`."""
    index = numbered(reps, 8 * len(units))
    operands = Operand(key), data(index, 0), Operand(units)
    return execute(kind, *operands, scratch=32 * len(units))


def _words(key: jax.Array, index: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    return words(key[:, None], slots, index[:, None])


def signs(key: jax.Array, index: jax.Array, units: jax.Array) -> jax.Array:
    """±1, the same for the rows of a unit."""
    return (_words(key, index, units)[0] & 1).astype(jnp.int8) * 2 - 1


def permutations(key: jax.Array, index: jax.Array, units: jax.Array) -> jax.Array:
    """Positions that move each row within its unit, by sorting 64 random bits."""
    rows = lax.iota(jnp.int32, units.shape[1])[None]
    keys = jnp.broadcast_arrays(units, *_words(key, index, rows), rows)
    shuffled = lax.sort(tuple(keys), num_keys=3)[-1]
    return shuffled[:, jnp.argsort(jnp.argsort(units[0], stable=True))]


def picks(key: jax.Array, index: jax.Array, units: jax.Array) -> jax.Array:
    """Units drawn with replacement: ⌊u·number⌋ for a fraction u of 64 bits."""
    number = (units.max() + 1).astype(jnp.uint32)
    high, low = _words(key, index, lax.iota(jnp.int32, units.shape[1])[None])
    carry = high * number > ~lax.mulhi(low, number)
    return (lax.mulhi(high, number) + carry.astype(jnp.uint32)).astype(jnp.int32)


def counts(key: jax.Array, index: jax.Array, units: jax.Array) -> jax.Array:
    """How often each row's unit is drawn, in as many draws as there are units."""
    drawn = (lax.iota(jnp.int32, units.shape[1]) <= units.max()).astype(jnp.int32)
    per_unit = jax.vmap(lambda row: jnp.zeros_like(row).at[row].add(drawn))
    return per_unit(picks(key, index, units))[:, units[0]]


def all_signs(units: np.ndarray, limit: int) -> np.ndarray | None:
    """Every row of `signs` but the one that changes nothing, if there are at most `limit`."""
    total = 1 << int(units.max() + 1)
    if total - 1 > limit:
        return None
    return 1 - 2 * (numbered(range(1, total), 8 * len(units))[:, None] >> units & 1).astype(np.int8)


def all_permutations(units: np.ndarray, limit: int) -> np.ndarray | None:
    """Like `all_signs`, for `permutations`."""
    sizes = np.bincount(units)
    if sum(math.lgamma(size + 1) for size in sizes) > math.log(limit + 1.5):
        return None
    choice = numbered(range(1, math.prod(map(math.factorial, sizes))), 8 * len(units))
    positions = np.tile(np.arange(len(units), dtype=np.int32), (len(choice), 1))
    for unit in np.flatnonzero(sizes > 1):
        rows = np.flatnonzero(units == unit)
        orders = np.array(list(itertools.permutations(rows.tolist())), np.int32)
        choice, own = np.divmod(choice, len(orders))
        positions[:, rows] = orders[own]
    return positions
