"""Cholesky factors of any size from matrix products, since batched LAPACK calls can hang."""

from hatrix._execution import Array, ops, xp
from hatrix._kernel import whitener

SMALL = 24  # up to here, eliminating one column at a time is the faster
BLOCKS = 8


def product(left: Array, right: Array) -> Array:
    """The matrix product. XLA is faster on tiny matrices when it is written out."""
    if left.shape[-1] > ops.UNROLLED:
        return ops.einsum("...ij,...jk->...ik", left, right)
    terms = [left[..., j, None] * right[..., j, None, :] for j in range(left.shape[-1])]
    return sum(terms[1:], terms[0])


def inverse_factor(matrix: Array) -> tuple[Array, Array]:
    """L⁻¹ and the squared diagonal of L, for `matrix (b, n, n)` = LLᵀ, as `whitener` gives them.

    With W the rows of L⁻¹ found so far and U = W·(the next columns), the next rows are
    D(I − UᵀW), where D whitens the diagonal block less UᵀU.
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
        D, pivots = inverse_factor(ops.window_at(columns, j * size, size, 1) - product(U.mT, U))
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
