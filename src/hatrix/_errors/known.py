"""A covariance that is given as a matrix."""

from typing import NamedTuple

from hatrix._errors.columns import Columns
from hatrix._errors.factor import filled, inverse_factor, log_determinant, product
from hatrix._execution import Array, ArrayLike, as_arrays, ops, require_memory, xp
from hatrix._kernel import EPSILON, finite, rank_tolerance, whitener


class Whitener(NamedTuple):
    """L⁻¹, for the rows and columns of V = LLᵀ that are in use."""

    matrix: Array
    log_det: Array
    valid: Array
    mean_variance: Array


def require_room(n: int, copies: int = 6) -> None:
    require_memory(8 * copies * n * n, f"Factoring a {n:,} × {n:,} matrix", "Use fewer rows.")


def read_matrix(matrix: ArrayLike, n: int, name: str, remedy: str = "") -> Array:
    (V,) = as_arrays(**{name: matrix})
    if V is None or V.shape[-2:] != (n, n):
        shape = getattr(V, "shape", V)
        raise ValueError(f"{name} must have shape (..., {n}, {n}), but got {shape}.{remedy}")
    require_room(n)
    return V if V.dtype.kind == "f" else V.astype(float)


def is_symmetric(matrix: Array) -> Array:
    """`(b,)`: whether it is finite and symmetric, up to the rounding of whatever made it."""
    spread = xp.sqrt(xp.abs(xp.diagonal(matrix, axis1=1, axis2=2)))
    slack = rank_tolerance() ** 0.25 / 2 * spread[:, None] * spread[..., None]
    return xp.all(xp.abs(matrix - matrix.mT) <= slack, (1, 2))


def known_factor(V: Array, weights: Array | None) -> Whitener:
    """Factor the sub-matrix of `V (b, n, n)` for the rows whose weight is not 0."""
    used = xp.ones((1, V.shape[-1]), bool) if weights is None else ops.alike(weights != 0)
    V = filled(V, ~used)
    valid, V = is_symmetric(V), finite(V)
    V = (V + V.mT) / 2
    variances = xp.diagonal(V, axis1=1, axis2=2)
    matrix, pivots = inverse_factor(V)
    floor = max(64 * EPSILON, 8 * rank_tolerance()) * xp.abs(variances)
    valid = valid & xp.all(pivots > floor, -1)
    mean = xp.where(used, variances, 0).sum(-1) / xp.maximum(used.sum(-1), 1)
    matrix = xp.where(valid[:, None, None], matrix, xp.eye(V.shape[-1]))
    return Whitener(matrix, xp.where(valid, log_determinant(pivots), 0), valid, mean)


def whiten_known(factor: Whitener, columns: Columns, empty: Array) -> tuple[Array, Array]:
    """The inverse factor of AᵀV⁻¹A for the columns A, and whether it could be resolved.

    Cross-products square the condition number. So the design's are taken twice, the second time of
    columns that the first left almost orthonormal, and its fit is taken off the response first.
    """
    Q, e = columns.map(lambda part: ops.einsum("bij,bjk->bik", factor.matrix, part))
    p, aliased = Q.shape[-1], ops.alike(empty[:, :-1] & xp.all(Q == 0, 1))
    gram = filled(ops.einsum("bni,bnj->bij", Q, Q), aliased)
    # The ridge keeps this first, rough factor from losing a pivot.
    rough = ops.stop_gradient(whitener(gram * (1 + 256 * p * EPSILON * xp.eye(p)))[0])
    Q = ops.einsum("bnj,bij->bni", Q, rough)
    along = ops.stop_gradient(ops.einsum("bni,bnk->bki", Q, e))
    left = Columns(Q, e - ops.einsum("bni,bki->bnk", Q, along))
    inverse, pivots = whitener(filled(left.gram(), empty))
    first = xp.concatenate([rough + 0 * along, -product(along, rough)], 1)
    first = xp.pad(first, ((0, 0), (0, 0), (0, 1))) + xp.diag(xp.arange(p + 1) == p)
    return product(inverse, first), xp.all(pivots > 0, -1)
