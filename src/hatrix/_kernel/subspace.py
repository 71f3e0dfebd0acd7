"""Geometry on a solution's p×p matrices, with the model axes first. All of it is differentiable."""

import functools

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import column_products, diagonal, row_products, total
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.limits import in_range, rank_tolerance
from hatrix._kernel.solution import Solution


def length(vectors: Array) -> Array:
    """The norm over the last axis, without overflow, and with gradient 0 at 0."""

    def scaled() -> Array:
        unit = power_of_two(ops.fold("maximum", xp.abs(ops.stop_gradient(vectors)), -1))
        square = total((vectors * (1 / unit)[..., None]) ** 2, -1)
        return xp.where(square == 0, 0, unit * xp.sqrt(xp.where(square == 0, 1, square)))

    plain = functools.cache(lambda: ops.dots(vectors, vectors))
    return ops.shortcut(lambda: in_range(plain()).all(), lambda: xp.sqrt(plain()), scaled)


def orthonormalize(vectors: Array, noise: Array | None = None) -> tuple[Array, Array]:
    """Gram–Schmidt on the rows of `vectors (..., k, p)`, in order.

    Returns orthonormal rows, and the length of what was left of each. By the kernel's rule, a row
    becomes 0 if that is within the `noise (..., k)` of the terms that explain it.
    """
    k, p = vectors.shape[-2:]
    # Each row carries along the terms of which it is made.
    terms = vectors[..., :0] if noise is None else ops.stop_gradient(noise)[..., None] * xp.eye(k)
    rows = xp.moveaxis(xp.concatenate([vectors, terms], -1), -2, 0)

    def step(basis: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        j, row = item
        for _ in range(2):  # twice is enough
            row = row - column_products(basis, row_products(basis[..., :p], row[..., :p]))
        left = length(row[..., :p])
        kept = left > xp.abs(row[..., p:]).sum(-1)
        row = xp.where(kept[..., None], row / xp.where(kept, left, 1)[..., None], 0)
        return ops.with_row(basis, j, row, -2), xp.where(kept, left, 0)

    start = xp.zeros_like(xp.moveaxis(rows, 0, -2))
    basis, lengths = ops.scan(step, start, (xp.arange(k), rows))
    return basis[..., :p], xp.moveaxis(lengths, 0, -1)


def added_bases(solution: Solution, orders: Array, reach: int) -> Array:
    """`(b, t, k, p)`: what each column of X adds to those before it, in each of `orders (t, k)`.

    A row is a unit vector in the basis Q, or 0. Column p stands for zeros, which pad an order. The
    rank is not decided again: live columns are independent in any order, and only a combination
    that holds an aliased column can vanish, within the rounding for which that was aliased.
    The factor is triangular, so columns before `reach`, as all must be, need only so many entries.
    """
    columns = triangular_factor(solution).swapaxes(1, 2)
    pivots = xp.abs(xp.diagonal(solution.inverse, axis1=1, axis2=2))  # 1 / the length of its terms
    noise = xp.where(solution.aliased, 8 * rank_tolerance() / xp.where(pivots > 0, pivots, 1), 0)
    noise = noise + solution.aliased.any(-1, keepdims=True) * rank_tolerance() / 4 * length(columns)
    columns, noise = xp.pad(columns, ((0, 0), (0, 1), (0, 0))), xp.pad(noise, ((0, 0), (0, 1)))
    p = columns.shape[-1]
    basis = orthonormalize(columns[..., :reach][:, orders], noise[:, orders])[0]
    return xp.pad(basis, ((0, 0), (0, 0), (0, 0), (0, p - reach)))


def decorrelate(gram: Array) -> tuple[Array, Array]:
    """A unit lower triangle V for which V·gram·Vᵀ is diagonal, as far as rounding lets one tell.

    Also `(b,)`: the most by which a square cancelled on the way, which may be infinite.
    """
    gram = xp.moveaxis(gram, 0, -1)
    found = eliminate(gram, xp.abs(diagonal(gram)), len(gram))
    shrunk = xp.where(found.cancelled > 0, found.cancelled / xp.abs(found.pivots), 1)
    return xp.moveaxis(found.vectors, -1, 0), ops.fold("maximum", shrunk, 0)


def whitener(gram: Array) -> tuple[Array, Array]:
    """L⁻¹ and the squared diagonal of L, for small matrices `gram (b, k, k)` = LLᵀ.

    Where a pivot is lost in rounding it is given as 0, and L⁻¹ is finite but has no meaning.
    """
    gram = xp.moveaxis(gram, 0, -1)
    found = eliminate(gram, diagonal(gram), len(gram))
    inverse = found.vectors / xp.sqrt(xp.where(found.skipped, 1, found.pivots))[:, None]
    return xp.moveaxis(inverse, -1, 0), xp.where(found.skipped, 0, found.pivots).T


def null_basis(solution: Solution) -> Array:
    """`(..., p, p)`: orthonormal columns that span the null space of X, and zero columns."""
    null = solution.null_vectors.swapaxes(-1, -2)
    basis = ops.cond(
        solution.aliased.any(), lambda: orthonormalize(null)[0], lambda: xp.zeros_like(null)
    )
    return basis.swapaxes(-1, -2)


def over_triangle(rows: Array, upper: Array) -> Array:
    """`rows (..., k, p)` times the inverse of `upper (..., p, p)`, by substitution."""

    def step(found: Array, item: tuple[Array, ...]) -> tuple[Array, None]:
        place, target, column, pivot = item
        new = (target - row_products(found, column)) / pivot[..., None]
        return xp.where(place, new[..., None], found), None

    own = rows, upper, xp.diagonal(upper, axis1=-2, axis2=-1)
    columns = xp.eye(upper.shape[-1], dtype=bool), *(xp.moveaxis(a, -1, 0) for a in own)
    return ops.scan(step, xp.zeros_like(rows * upper[..., :1, :]), columns)[0]


def triangular_factor(solution: Solution) -> Array:
    """`(..., p, p)`: R = QᵀWX, whose columns are those of X in the orthonormal basis."""
    inverse = solution.inverse
    identity = xp.eye(inverse.shape[-1], dtype=inverse.dtype)
    inverse = xp.where(inverse[..., :1, :1] == 0, identity, inverse)  # a failed design
    # R·inverse is the identity on the live columns, and 0 on the null vectors.
    return over_triangle(xp.where(solution.aliased[..., None], 0, identity), inverse)
