"""Gram–Schmidt on cross-products: the kernel's one factorisation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, total
from hatrix._kernel.limits import PIVOT_NOISE

BLOCK = 16  # the most columns that are eliminated one at a time
GUESS = 1e-9  # of a column's square: far above rounding, and far below a pivot that is accurate


class Elimination(NamedTuple):
    vectors: Array
    """`(q, q, b)`: row j is the combination of columns 0 to j that is orthogonal to the earlier."""
    pivots: Array
    """`(q, b)`: the squared length of that combination."""
    cross: Callable[[], Array]
    """`(q, q, b)`: its cross-product with each later column, put together on request."""
    cancelled: Array
    """`(q, b)`: the sum of the squared lengths of its terms, to which rounding is relative."""
    skipped: Array
    """`(q, b)`: the pivots that were too small to eliminate with."""


def eliminate(gram: Array, squares: Array, steps: int, floor: Array | None = None) -> Elimination:
    """Take each of the first `steps` columns out of all later ones, in order and without pivoting.

    `squares (q, b)` are the squared lengths to which the rounding in `gram (q, q, b)` is relative.
    A pivot within that rounding, or not above `floor (q, b)`, is skipped.
    """
    vectors, pivots, cross, skipped = _by_halves(gram, squares, steps, floor, _width(steps))
    return Elimination(vectors, pivots, cross, combined(vectors, squares), skipped)


def eliminate_quickly(gram: Array, squares: Array) -> tuple[Elimination, Array]:
    """All steps, with a guess at which pivots to skip; and `(q, b)`: where that guess was right."""
    steps = len(gram)
    vectors, pivots, cross, skipped = _by_halves(gram, None, steps, GUESS * squares, _width(steps))
    found = Elimination(vectors, pivots, cross, combined(vectors, squares), skipped)
    return found, skipped != (pivots > PIVOT_NOISE * found.cancelled)


def _width(steps: int) -> int:
    """Each block is a loop of its own to compile, so a compiled program gets few."""
    return max(2 * BLOCK, -(-steps // 4)) if ops.FUSES else BLOCK


def combined(vectors: Array, squares: Array) -> Array:
    """`(k, b)`: the sum of the squared lengths of the terms of each of `vectors (k, q, b)`."""
    return ops.contract(vectors, vectors, squares[None])


def _by_halves(
    gram: Array, squares: Array | None, steps: int, floor: Array | None, width: int
) -> tuple[Any, ...]:
    """The same steps in another order, in which most of the arithmetic is matrix products."""
    if steps <= width:
        return _by_columns(ops.models_last(gram), squares, steps, floor)
    half = steps // 2
    (first, second), floors = (
        (None, None) if a is None else (a[:half], a[half:]) for a in (squares, floor)
    )
    top, pivots, cross, skipped = _by_halves(gram[:half, :half], first, half, floors[0], width)
    between = ops.einsum("ijb,jkb->ikb", top, gram[:half, half:])
    multiples = between * xp.where(skipped, 0, -1 / xp.where(skipped, 1, pivots))[:, None]
    left = ops.einsum("jkb,jib->kib", multiples, top)
    rest = gram[half:, half:] + ops.einsum("jkb,jlb->klb", multiples, between)
    if first is not None and second is not None:
        second = second + combined(left, first)
    bottom, *others = _by_halves(rest, second, steps - half, floors[1], width)
    return (
        ops.from_quarters(top, None, ops.einsum("ijb,jkb->ikb", bottom, left), bottom),
        xp.concatenate([pivots, others[0]]),
        lambda: ops.from_quarters(cross(), between, None, others[1]()),
        xp.concatenate([skipped, others[2]]),
    )


def _by_columns(
    gram: Array, squares: Array | None, steps: int, floor: Array | None
) -> tuple[Any, ...]:
    """One matrix holds it all.

    After step j, row k has its vector's coefficients up to column j and its remaining
    cross-products beyond, and one rank-one update advances both.
    """
    index = xp.arange(len(gram), dtype=xp.int32)[:, None]

    def step(table: Array, j: Array) -> tuple[Array, Array]:
        row = ops.once(ops.row_at(table, j))  # lets XLA update the table in place
        pivot = ops.row_at(row, j)
        usable: Any = True if floor is None else pivot > ops.row_at(floor, j)
        if squares is not None:
            cancelled = total(xp.where(index < j, row * row, index == j) * squares, 0)
            usable = usable & (pivot > PIVOT_NOISE * cancelled)
        multiples = xp.where(usable, row * (1 / xp.where(usable, pivot, 1)), 0)
        return ops.subtract_outer(table, multiples, row, j), usable

    hard = squares is not None and floor is not None  # such models do not repay more code
    table, usable = (ops.scan if hard else ops.over_columns)(step, xp.array(gram), index[:steps, 0])
    row, column = index[:, None], index[None]
    vectors = xp.where((column < row) & (column < steps), table, row == column)
    skipped = xp.concatenate([~usable, xp.ones_like(table[steps:, 0], bool)])
    return vectors, diagonal(table), lambda: xp.where(column > row, table, 0), skipped
