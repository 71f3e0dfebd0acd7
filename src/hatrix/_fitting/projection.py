"""The geometry of least squares: H projects on the column space of X, and M = I − H off it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    einsum,
    execute,
    namespace,
    require_memory,
)
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only
from hatrix._inference.sandwich import fitted_block
from hatrix._kernel import FAILED, Solution, column_products, finite, row_products, total
from hatrix._layouts import solve
from hatrix._layouts.problem import read_design


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """H = X(XᵀX)⁻Xᵀ = QQᵀ for a batch of designs, held in O(np) memory. A frozen pytree."""

    basis: Array
    """`(..., n, p)`: Q, whose columns are orthonormal, or 0 where those of X are aliased."""
    rank: Array
    """`(...)`: the trace of H."""
    status: Array
    """`(...)`: `Status.NON_FINITE` for a design whose results are all NaN, and otherwise 0."""

    @property
    def leverage(self) -> Array:
        """`(..., n)`: the diagonal of H."""
        return self._apply(_leverage)

    def hat(self, v: ArrayLike) -> Array:
        """`(..., n)`: Hv, the fitted values of `v (..., n)`."""
        return self._apply(_hat, self._vector(v, "v"))

    def residual(self, v: ArrayLike) -> Array:
        """`(..., n)`: Mv, the residuals of `v (..., n)`."""
        return self._apply(_residual, self._vector(v, "v"))

    def sum_of_squares(self, y: ArrayLike) -> tuple[Array, Array, Array]:
        """`(total, fitted, residual)`, each `(...)`: yᵀy = ŷᵀŷ + eᵀe."""
        return self._apply(_sum_of_squares, self._vector(y, "y"))

    def hat_matrix(self) -> Array:
        """`(..., n, n)`: H."""
        return self._matrix(1.0, complement=False)

    def residual_matrix(self) -> Array:
        """`(..., n, n)`: M."""
        return self._matrix(1.0, complement=True)

    def fitted_covariance(self, sigma2: ArrayLike) -> Array:
        """`(..., n, n)`: Var[μ̂] = σ²H, for `sigma2 (...)`."""
        return self._matrix(sigma2, complement=False)

    def _operand(self, name: str, values: Array, core_ndim: int) -> Operand:
        dtype = self.basis.dtype
        if namespace(values) is jnp:
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        operand = data(values, core_ndim, dtype)
        broadcast_batches(**{"X": self.rank.shape, name: operand.batch})
        return operand

    def _vector(self, v: ArrayLike, name: str) -> Operand:
        (v,) = as_arrays(**{name: v})
        if v.shape[-1:] != self.basis.shape[-2:-1]:
            raise ValueError(
                f"{name} must have shape (..., {self.basis.shape[-2]}), with the rows of X on its "
                f"last axis, but got {v.shape}. Transpose a matrix of columns."
            )
        return self._operand(name, v, 1)

    def _matrix(self, factor: ArrayLike, complement: bool) -> Array:
        n = self.basis.shape[-2]
        each = n * n * self.basis.dtype.itemsize
        remedy = "Use hat(v), residual(v) or leverage, which need no matrix."
        require_memory(2 * each * math.prod(self.rank.shape), f"{n:,} × {n:,} matrices", remedy)
        operand = self._operand("sigma2", as_arrays(sigma2=factor)[0], 0)
        return self._apply(_matrix, operand, scratch=each, complement=complement)

    def _apply(self, function: Callable, *operands: Operand, **options: Any) -> Any:
        return execute(function, data(self.basis, 2), data(self.status, 0), *operands, **options)

    def __repr__(self) -> str:
        return f"Projection(design shape {jnp.shape(self.basis)})"


def projection(X: ArrayLike) -> Projection:
    """The projections on and off the column space of `X (..., n, p)`, of any rank.

    Examples:
        >>> import hatrix as hx
        >>> hx.projection(hx.add_intercept([0, 1, 2, 3])).leverage.round(3)
        array([0.7, 0.3, 0.3, 0.7])
    """
    rows = read_design(X)
    return Projection(*execute(_project, Operand(solve(rows), rows.ndim), rows))


def orthonormal_basis(design: Solution, X: jax.Array) -> jax.Array:
    """Q for one tile, from a solution without a response."""
    no_residuals = design._replace(rss=jnp.full_like(design.rss, jnp.inf))
    return fitted_block(no_residuals, X, None, omit=False)[1]


def _project(design: Solution, X: jax.Array) -> tuple[jax.Array, ...]:
    return orthonormal_basis(design, X), Estimate(design).rank, design.status & FAILED


def _leverage(Q: jax.Array, status: jax.Array) -> jax.Array:
    return only(status[:, None] == 0, total(Q * Q, -1))


def _hat(Q: jax.Array, status: jax.Array, v: jax.Array) -> jax.Array:
    defined = (status == 0) & jnp.isfinite(v).all(-1)
    return only(defined[:, None], row_products(Q, column_products(Q, finite(v))))


def _residual(Q: jax.Array, status: jax.Array, v: jax.Array) -> jax.Array:
    once = v - _hat(Q, status, v)
    return once - _hat(Q, status, once)  # the first pass leaves rounding of the size of Hv


def _sum_of_squares(Q: jax.Array, status: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    parts = y, _hat(Q, status, y), _residual(Q, status, y)
    return tuple(only(jnp.isfinite(a).all(-1), jnp.sum(finite(a) ** 2, -1)) for a in parts)


def _matrix(Q: jax.Array, status: jax.Array, factor: jax.Array, *, complement: bool) -> jax.Array:
    H = einsum("bik,bjk->bij", Q, Q)
    matrix = jnp.eye(Q.shape[1], dtype=Q.dtype) - H if complement else H
    defined = (status == 0) & (factor >= 0)
    return only(defined[:, None, None], finite(factor)[:, None, None] * matrix)
