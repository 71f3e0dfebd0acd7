"""The geometry of least squares: H projects on the column space of X, and M = I − H off it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    ops,
    require_memory,
    rounded,
    static,
    xp,
)
from hatrix._inference.numerics import only
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import (
    FAILED,
    Block,
    Solution,
    column_products,
    finite,
    orthonormal_basis,
    row_products,
    total,
)
from hatrix._layouts import NanPolicy, read_design, response, solve


class Projection(Result):
    """H = X(XᵀWX)⁻XᵀW = QQᵀW for a batch of designs, held in O(np) memory.

    What is given for each row is NaN for a row that is not in use.
    """

    _basis: Array
    _weights: Array
    rank: Array
    """`(...)`: the trace of H."""
    status: Array
    """`(...)`: the `Status` flags of a design whose results are all NaN, and otherwise 0."""
    _dtype: np.dtype = static()

    _batched_like = "rank", 0

    @property
    def basis(self) -> Array:
        """`(..., n, p)`: Q, with columns orthonormal under W, or 0 where those of X are aliased."""
        return rounded(self._basis, self._dtype)

    @property
    def leverage(self) -> Array:
        """`(..., n)`: the diagonal of H."""
        return self._apply(_leverage)

    def hat(self, v: ArrayLike, *, axis: int = -1) -> Array:
        """`(..., n)`: Hv, the fitted values of `v (..., n)`, whose rows lie on `axis`."""
        return self._apply(_hat, self._vector(v, "v", axis))

    def residual(self, v: ArrayLike, *, axis: int = -1) -> Array:
        """`(..., n)`: Mv, the residuals of `v (..., n)`."""
        return self._apply(_residual, self._vector(v, "v", axis))

    def sum_of_squares(self, y: ArrayLike, *, axis: int = -1) -> tuple[Array, Array, Array]:
        """`(total, fitted, residual)`, each `(...)`: yᵀWy = ŷᵀWŷ + eᵀWe."""
        return self._apply(_sum_of_squares, self._vector(y, "y", axis))

    def hat_matrix(self) -> Array:
        """`(..., n, n)`: H."""
        return self._matrix(1.0, "hat")

    def residual_matrix(self) -> Array:
        """`(..., n, n)`: M."""
        return self._matrix(1.0, "residual")

    def fitted_covariance(self, sigma2: ArrayLike) -> Array:
        """`(..., n, n)`: Var[μ̂] = σ²QQᵀ, for `sigma2 (...)`."""
        return self._matrix(sigma2, "covariance")

    def _operand(self, name: str, values: Array, core_ndim: int) -> Operand:
        operand = data(values, core_ndim, self._dtype)
        broadcast_batches(**{"X": self.shape, name: operand.batch})
        return operand

    def _vector(self, v: ArrayLike, name: str, axis: int) -> Operand:
        (values,) = as_arrays(**{name: v})
        return self._operand(name, response(values, self._basis.shape[-2], axis, name), 1)

    def _matrix(self, factor: ArrayLike, kind: str) -> Array:
        n = self._basis.shape[-2]
        remedy = "Use hat(v), residual(v) or leverage, which need no matrix."
        require_memory(32 * n * n * math.prod(self.shape), f"{n:,} × {n:,} matrices", remedy)
        return self._apply(
            _matrix, self._operand("sigma2", as_arrays(sigma2=factor)[0], 0), kind=kind
        )

    def _apply(self, function: Callable, *operands: Operand, **options: Any) -> Any:
        held = Operand(self._basis, len(self.shape), self._dtype)
        own = held, held.holding(self._weights), held.holding(self.status)
        return execute(function, *own, *operands, **options)

    def __repr__(self) -> str:
        return f"Projection(design shape {np.shape(self._basis)})"


def projection(
    X: ArrayLike, *, weights: ArrayLike | None = None, nan_policy: NanPolicy = "propagate"
) -> Projection:
    """The projections on and off the column space of `X (..., n, p)`, of any rank.

    `weights` and `nan_policy` are those of `ols`.

    Examples:
        >>> import hatrix as hx
        >>> hx.projection(hx.add_intercept([0, 1, 2, 3])).leverage.round(3)
        array([0.7, 0.3, 0.3, 0.7])
    """
    problem = read_design(X, weights, nan_policy)
    Q, used, rank, status = prepare_on_rows(_project, solve(problem), problem).value
    return Projection(Q, used, rank, status, problem.dtype)


def _project(design: Solution, block: Block) -> tuple[Array, ...]:
    return orthonormal_basis(block, design), block.row_weights, design.rank, design.status & FAILED


def _leverage(Q: Array, weights: Array, status: Array) -> Array:
    return only((status[:, None] == 0) & (weights > 0), weights * total(Q * Q, -1))


def _hat(Q: Array, weights: Array, status: Array, v: Array) -> Array:
    defined = (status == 0) & (xp.isfinite(v) | (weights == 0)).all(-1)
    fitted = row_products(Q, column_products(Q, weights * finite(v)))
    return only(defined[:, None] & (weights > 0), fitted)


def _residual(Q: Array, weights: Array, status: Array, v: Array) -> Array:
    once = v - _hat(Q, weights, status, v)
    return once - _hat(Q, weights, status, once)  # the first pass leaves rounding of the size of Hv


def _sum_of_squares(Q: Array, weights: Array, status: Array, y: Array) -> tuple[Array, ...]:
    fitted = _hat(Q, weights, status, y)
    defined = (status == 0) & (xp.isfinite(fitted) | (weights == 0)).all(-1)
    parts = y, fitted, _residual(Q, weights, status, y)
    return tuple(only(defined, xp.sum(weights * finite(a) ** 2, -1)) for a in parts)


def _matrix(Q: Array, weights: Array, status: Array, factor: Array, *, kind: str) -> Array:
    matrix = ops.einsum("bik,bjk->bij", Q, Q) * (1 if kind == "covariance" else weights[:, None])
    matrix = xp.eye(Q.shape[1]) - matrix if kind == "residual" else matrix
    defined = ((status == 0) & (factor >= 0))[:, None] & (weights > 0)
    return only(defined[..., None], finite(factor)[:, None, None] * matrix)
