"""Gram–Schmidt on cross-products: the kernel's one factorisation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import once
from hatrix._kernel.columns import diagonal, total
from hatrix._kernel.limits import pivot_noise


class Elimination(NamedTuple):
    vectors: jax.Array
    """`(q, q, b)`: row j is the combination of columns 0 to j that is orthogonal to the earlier."""
    pivots: jax.Array
    """`(q, b)`: the squared length of that combination."""
    cross: jax.Array
    """`(q, q, b)`: its cross-product with each later column."""
    cancelled: jax.Array
    """`(q, b)`: the sum of the squared lengths of its terms, to which rounding is relative."""
    skipped: jax.Array
    """`(q, b)`: the pivots that were too small to eliminate with."""


def eliminate(
    gram: jax.Array, squares: jax.Array, steps: int, floor: jax.Array | None = None
) -> Elimination:
    """Take each of the first `steps` columns out of all later ones, in order and without pivoting.

    `squares (q, b)` are the squared lengths to which the rounding in `gram (q, q, b)` is relative.
    A pivot within that rounding, or not above `floor (q, b)`, is skipped.

    One matrix holds it all. After step j, row k has its vector's coefficients up to column j and
    its remaining cross-products beyond, and one rank-one update advances both.
    """
    index = jnp.arange(len(gram), dtype=jnp.int32)[:, None]

    def step(state: tuple[jax.Array, jax.Array], j: jax.Array) -> tuple[tuple, None]:
        table, skipped = state
        row = lax.dynamic_index_in_dim(table, j, keepdims=False, allow_negative_indices=False)
        row = once(row)  # lets XLA update the table in place
        pivot = lax.dynamic_index_in_dim(row, j, keepdims=False, allow_negative_indices=False)
        cancelled = total(jnp.where(index < j, row * row, index == j) * squares, 0)
        usable = pivot > pivot_noise(gram.dtype) * cancelled
        if floor is not None:
            usable &= pivot > floor[j]
        multiples = jnp.where((index > j) & usable, row * (1 / jnp.where(usable, pivot, 1)), 0)
        multiples = multiples[:, None]
        own_column = (index[:, None] > j) & (index[None] == j)
        table = jnp.where(own_column, -multiples, table - multiples * row[None])
        return (table, jnp.where(index == j, ~usable, skipped)), None

    start = gram, jnp.ones_like(gram[0], bool)
    (table, skipped), _ = lax.scan(step, start, index[:steps, 0])
    row, column = index[:, None], index[None]
    vectors = jnp.where((column < row) & (column < steps), table, row == column)
    cancelled = total(vectors * vectors * squares[None], 1)
    return Elimination(
        vectors, diagonal(table), jnp.where(column > row, table, 0), cancelled, skipped
    )
