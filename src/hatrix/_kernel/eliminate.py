"""Gram–Schmidt on cross-products: the kernel's one factorisation."""

from typing import NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, total
from hatrix._kernel.limits import PIVOT_NOISE

BLOCK = 16  # the most columns that are eliminated one at a time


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
    """
    # Each block is a loop of its own to compile, so a compiled program gets few.
    width = max(2 * BLOCK, -(-steps // 4)) if ops.FUSES else BLOCK
    vectors, pivots, cross, skipped = _by_halves(gram, squares, steps, floor, width)
    return Elimination(vectors, pivots, cross, combined(vectors, squares), skipped)


def combined(vectors: Array, squares: Array) -> Array:
    """`(k, b)`: the sum of the squared lengths of the terms of each of `vectors (k, q, b)`."""
    return ops.contract(vectors, vectors, squares[None])


def _by_halves(
    gram: Array, squares: Array, steps: int, floor: Array | None, width: int
) -> tuple[Array, ...]:
    """The same steps in another order, in which most of the arithmetic is matrix products."""
    if steps <= width:
        return _by_columns(ops.models_last(gram), squares, steps, floor)
    half = steps // 2
    floors = (None, None) if floor is None else (floor[:half], floor[half:])
    top, pivots, cross, skipped = _by_halves(
        gram[:half, :half], squares[:half], half, floors[0], width
    )
    between = ops.einsum("ijb,jkb->ikb", top, gram[:half, half:])
    multiples = between * xp.where(skipped, 0, 1 / xp.where(skipped, 1, pivots))[:, None]
    left = ops.einsum("jkb,jib->kib", -multiples, top)
    rest = gram[half:, half:] - ops.einsum("jkb,jlb->klb", multiples, between)
    squares = squares[half:] + combined(left, squares[:half])
    bottom, *others = _by_halves(rest, squares, steps - half, floors[1], width)
    return (
        ops.from_quarters(top, None, ops.einsum("ijb,jkb->ikb", bottom, left), bottom),
        xp.concatenate([pivots, others[0]]),
        ops.from_quarters(cross, between, None, others[1]),
        xp.concatenate([skipped, others[2]]),
    )


def _by_columns(gram: Array, squares: Array, steps: int, floor: Array | None) -> tuple[Array, ...]:
    """One matrix holds it all.

    After step j, row k has its vector's coefficients up to column j and its remaining
    cross-products beyond, and one rank-one update advances both.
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
        table = ops.subtract_outer(table, multiples, row, j)
        return (table, xp.where(index == j, ~usable, skipped)), None

    start = xp.array(gram), xp.ones_like(gram[0], bool)
    loop = ops.over_columns if floor is None else ops.scan  # hard models do not repay more code
    (table, skipped), _ = loop(step, start, index[:steps, 0])
    row, column = index[:, None], index[None]
    vectors = xp.where((column < row) & (column < steps), table, row == column)
    return vectors, diagonal(table), xp.where(column > row, table, 0), skipped
