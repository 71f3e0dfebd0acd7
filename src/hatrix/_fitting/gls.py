"""Generalized least squares, by whitening the rows."""

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import (
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    namespace,
    precision_of,
    require_memory,
)
from hatrix._fitting.fit import Fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only
from hatrix._kernel import finite, length
from hatrix._layouts import solve
from hatrix._layouts.problem import read_problem


def gls(
    X: ArrayLike, y: ArrayLike, covariance: ArrayLike, *, axis: int = -1, ginv: str = "drop"
) -> Fit:
    """Fit y = Xβ + ε where ε has covariance σ² times a known `covariance (..., n, n)`.

    A shared covariance is factored once. One that is not symmetric and positive definite gives
    `Status.INVALID_WEIGHTS`. `rss` is that of the whitened rows, and R² and F are taken about the
    generalized mean. The other arguments are those of `ols`.
    """
    min_norm, problem = is_min_norm(ginv), read_problem(X, y, axis=axis)
    (V,), (n, _) = as_arrays(covariance=covariance), problem.shape
    if V is None or V.shape[-2:] != (n, n):
        raise ValueError(
            f"covariance must have shape (..., {n}, {n}), but got {jnp.shape(V)}. For independent "
            "errors, use hx.ols with weights=1/variances."
        )
    dtype = precision_of(problem.X.value, problem.y.value, V)
    require_memory(4 * n * n * dtype.itemsize, "Factoring the covariance", "Use fewer rows.")
    if namespace(problem.rows) is jnp:
        V = jnp.asarray(V)
    errors = data(V, 2, dtype)
    broadcast_batches(X=problem.X.batch, y=problem.y.batch, covariance=errors.batch)
    matrix, weights, correction = execute(_whitener, errors)
    whitener = data(matrix, 2)
    design = execute(_whiten, whitener, data(problem.X.value.swapaxes(-1, -2), 2, dtype))
    observed = execute(_whiten, whitener, data(problem.y.value[..., None, :], 2, dtype))
    rows = data(design.swapaxes(-1, -2), 2, dtype), data(observed[..., 0, :], 1, dtype)
    solution = solve(*rows, data(weights, 1, dtype), min_norm=min_norm)
    log_weight = execute(
        _add, Operand(solution.log_weight, solution.status.ndim), data(correction, 0)
    )
    return Fit(Estimate(solution._replace(log_weight=log_weight)), ginv)


def _whitener(V: jax.Array) -> tuple[jax.Array, ...]:
    """A matrix A and equal weights w with wAᵀA = V⁻¹, and what w lacks of log det V⁻¹.

    Any rotation of L⁻¹ whitens. This one keeps constants constant, so that the kernel still
    recognises an intercept and large means still cancel exactly.
    """
    n, fixed = V.shape[-1], lax.stop_gradient(V)
    identity = jnp.broadcast_to(jnp.eye(n, dtype=V.dtype), V.shape)
    spread = jnp.sqrt(jnp.diagonal(fixed, axis1=1, axis2=2))
    slack = epsilon(V.dtype) ** 0.25 * spread[:, None] * spread[..., None]
    pivots = jnp.diagonal(jnp.linalg.cholesky(fixed), axis1=1, axis2=2)
    valid = jnp.all(jnp.abs(fixed - fixed.swapaxes(1, 2)) <= slack, (1, 2))
    valid &= jnp.all(pivots > 4 * epsilon(V.dtype) ** 0.5 * spread, -1)
    L = jnp.linalg.cholesky(jnp.where(valid[:, None, None], V, identity))
    inverse = lax.linalg.triangular_solve(L, identity, lower=True)

    # Reflect the whitened constant onto the diagonal, from whichever side is stable.
    constant = inverse.sum(-1)
    size = length(constant) / n**0.5
    sign = jnp.where(constant.sum(-1) >= 0, 1, -1)
    mirror = constant / size[:, None] + sign[:, None]
    mirror = mirror / length(mirror)[:, None]
    reflected = inverse - 2 * mirror[..., None] * einsum("bi,bij->bj", mirror, inverse)[:, None]
    log_det = 2 * jnp.log(jnp.diagonal(L, axis1=1, axis2=2)).sum(-1)
    weights = only(valid[:, None], jnp.broadcast_to(size[:, None] ** 2, constant.shape))
    return reflected / (-sign * size)[:, None, None], weights, -log_det - 2 * n * jnp.log(size)


def _whiten(matrix: jax.Array, columns: jax.Array) -> jax.Array:
    clean = finite(columns)
    origin = clean[..., :1]
    whitened = einsum("bij,bkj->bki", matrix, clean - origin) + origin
    return only(jnp.isfinite(columns).all(-1, keepdims=True), whitened)


def _add(left: jax.Array, right: jax.Array) -> jax.Array:
    return left + right
