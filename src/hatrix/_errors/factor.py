"""Cholesky factors of any size from matrix products, since batched LAPACK calls can hang."""

import math
from typing import Any

import jax

from hatrix._execution import Array, ops, xp
from hatrix._kernel import EPSILON, whitener

TINY = 3  # up to here, the steps are written out
SMALL = 24  # up to here, eliminating one column at a time is the faster
BLOCKS = 8


def product(left: Array, right: Array) -> Array:
    """The matrix product. XLA is faster on many tiny matrices when it is written out."""
    few = max(math.prod(a.shape[:-2]) for a in (left, right)) < 8
    if left.shape[-1] > min(TINY, ops.UNROLLED) or few:
        return ops.einsum("...ij,...jk->...ik", left, right)
    terms = [left[..., j, None] * right[..., j, None, :] for j in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def inverse_factor(matrix: Array) -> tuple[Array, Array]:
    """L⁻¹ and the squared diagonal of L, for `matrix (..., n, n)` = LLᵀ.

    Where a pivot is negative or lost in rounding it is given as 0, and L⁻¹ has no meaning.
    """
    if matrix.shape[-1] <= TINY:
        return _written_out(matrix)
    flat = matrix.reshape(-1, *matrix.shape[-2:])
    inverse, pivots = (_differentiable if ops.FUSES else _by_blocks)(flat)
    return inverse.reshape(matrix.shape), pivots.reshape(matrix.shape[:-1])


def _written_out(matrix: Array) -> tuple[Array, Array]:
    n, pivots = matrix.shape[-1], []
    rows: list[Array] = []
    for j in range(n):
        along: list[Any] = [sum(row[..., i] * matrix[..., i, j] for i in range(j)) for row in rows]
        pivot = matrix[..., j, j] - sum(a * a for a in along)
        kept = pivot > 64 * EPSILON * xp.abs(matrix[..., j, j])
        left = xp.eye(n)[j] - sum(a[..., None] * row for a, row in zip(along, rows, strict=True))
        rows.append(left * xp.where(kept, 1 / xp.sqrt(xp.where(kept, pivot, 1)), 0)[..., None])
        pivots.append(xp.where(kept, pivot, 0))
    return xp.stack(rows, -2), xp.stack(pivots, -1)


@jax.custom_jvp
def _differentiable(matrix: Array) -> tuple[Array, Array]:
    return _by_blocks(matrix)


@_differentiable.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    """From W·matrix·Wᵀ = I with W triangular, so that no loop is differentiated."""
    W, pivots = _differentiable(*primals)
    change, n = product(product(W, tangents[0]), W.mT), W.shape[-1]
    lower = change * (xp.tri(n) - xp.eye(n) / 2)
    return (W, pivots), (-product(lower, W), pivots * xp.sum(change * xp.eye(n), -1))


def _by_blocks(matrix: Array) -> tuple[Array, Array]:
    """With W the rows of L⁻¹ so far and U = W·(the next columns), the next rows are D(I − UᵀW).

    D whitens the diagonal block less UᵀU.
    """
    n = matrix.shape[-1]
    if n <= SMALL:
        return whitener(matrix)
    size = -(-n // BLOCKS)
    blocks = -(-n // size)
    whole = size * blocks
    padding = (0, 0), (0, whole - n), (0, whole - n)
    matrix = xp.pad(matrix, padding) + xp.diag(xp.arange(whole) >= n)

    def step(found: Array, j: Array) -> tuple[Array, Array]:
        reach = whole if ops.FUSES else (j + 1) * size  # a compiled loop has one shape
        W, columns = found[:, :reach, :reach], ops.window_at(matrix, j * size, size, 2)
        U = product(W, columns[:, :reach])
        D, pivots = _by_blocks(ops.window_at(columns, j * size, size, 1) - product(U.mT, U))
        own = xp.arange(reach) == j * size + xp.arange(size)[:, None]
        rows = xp.pad(product(D, own - product(U.mT, W)), ((0, 0), (0, 0), (0, whole - reach)))
        stacked = found.reshape(len(found), blocks, size, whole)
        return ops.with_row(stacked, j, rows, 1).reshape(found.shape), pivots

    found, pivots = ops.scan(step, xp.zeros_like(matrix), xp.arange(blocks))
    return found[:, :n, :n], xp.moveaxis(pivots, 0, 1).reshape(len(found), whole)[:, :n]


def log_determinant(pivots: Array) -> Array:
    """The sum of their logarithms over the last axis, in which a lost pivot counts for nothing."""
    return xp.log(xp.where(pivots > 0, pivots, 1)).sum(-1)


def filled(matrix: Array, empty: Array) -> Array:
    """The identity in place of the rows and columns that are `empty (..., n)`."""
    return xp.where(empty[..., None] | empty[..., None, :], xp.eye(matrix.shape[-1]), matrix)
