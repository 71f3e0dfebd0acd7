"""Gram–Schmidt on cross-products: the kernel's one factorisation."""

from typing import NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, total
from hatrix._kernel.limits import PIVOT_NOISE


class Elimination(NamedTuple):
    vectors: Array
    """`(q, q, b)`: row j is the combination of columns 0 to j that is orthogonal to the earlier."""
    pivots: Array
    """`(q, b)`: the squared length of that combination."""
    cross: Array
    """`(q, q, b)`: its cross-product with each later column."""
    cancelled: Array
    """`(q, b)`: the sum of the squared lengths of its terms, to which rounding is relative."""
    skipped: Array
    """`(q, b)`: the pivots that were too small to eliminate with."""


def eliminate(gram: Array, squares: Array, steps: int, floor: Array | None = None) -> Elimination:
    """Take each of the first `steps` columns out of all later ones, in order and without pivoting.

    `squares (q, b)` are the squared lengths to which the rounding in `gram (q, q, b)` is relative.
    A pivot within that rounding, or not above `floor (q, b)`, is skipped.

    One matrix holds it all. After step j, row k has its vector's coefficients up to column j and
    its remaining cross-products beyond, and one rank-one update advances both.
    """
    index = xp.arange(len(gram), dtype=xp.int32)[:, None]

    def step(state: tuple[Array, Array], j: Array) -> tuple[tuple, None]:
        table, skipped = state
        row = ops.row_at(table, j)
        row = ops.once(row)  # lets XLA update the table in place
        pivot = ops.row_at(row, j)
        cancelled = total(xp.where(index < j, row * row, index == j) * squares, 0)
        usable = pivot > PIVOT_NOISE * cancelled
        if floor is not None:
            usable = usable & (pivot > floor[j])
        multiples = xp.where((index > j) & usable, row * (1 / xp.where(usable, pivot, 1)), 0)
        multiples = multiples[:, None]
        own_column = (index[:, None] > j) & (index[None] == j)
        table = xp.where(own_column, -multiples, table - multiples * row[None])
        return (table, xp.where(index == j, ~usable, skipped)), None

    start = gram, xp.ones_like(gram[0], bool)
    (table, skipped), _ = ops.scan(step, start, index[:steps, 0])
    row, column = index[:, None], index[None]
    vectors = xp.where((column < row) & (column < steps), table, row == column)
    cancelled = total(vectors * vectors * squares[None], 1)
    return Elimination(
        vectors, diagonal(table), xp.where(column > row, table, 0), cancelled, skipped
    )
