"""Linear functions Lβ: coefficients, contrasts and predictions are all estimated here.

`L (b, k, p)` is None for the coefficients themselves. The estimate of Lβ is LT times the effects,
which are uncorrelated with variance σ², so everything follows from the `loadings` LT.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._distributions import t_critical, t_log_pvalue, t_pvalue
from hatrix._execution import Array, einsum
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import (
    Solution,
    column_products,
    epsilon,
    every,
    finite,
    is_double,
    length,
    null_basis,
    rank_tolerance,
    row_products,
    total,
)


class Contrast(NamedTuple):
    """t tests of linear functions. Each field is `(..., k)`, and NaN where not `estimable`."""

    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    estimable: Array


def loadings(solution: Solution, L: jax.Array | None) -> jax.Array:
    T = solution.live_inverse
    return T if L is None else einsum("bki,bij->bkj", finite(L), T)


def is_estimable(solution: Solution, L: jax.Array | None) -> jax.Array:
    """`(b, k)`: whether each row of L is orthogonal to the null space of X, up to rounding."""
    solution, L = lax.stop_gradient((solution, L))
    dtype = solution.inverse.dtype
    rows = jnp.eye(solution.inverse.shape[-1], dtype=dtype)[None] if L is None else finite(L)
    shape = jnp.broadcast_shapes(rows.shape[:2], (len(solution.inverse), 1))

    def check() -> jax.Array:
        null = solution.null_vectors
        along = jnp.abs(einsum("bki,bij->bkj", rows, null))
        # The rounding in a null vector, as L sees it, and the rounding in L itself.
        slack = length(loadings(solution, L))[..., None]
        slack += 8 * einsum("bki,bij->bkj", jnp.abs(rows), jnp.abs(null))
        return every(along <= 2 * rank_tolerance(dtype) * slack, -1)

    def everything() -> jax.Array:
        return jnp.broadcast_to(jnp.isfinite(rows[..., 0] * solution.inverse[:, :1, 0] * 0), shape)

    estimable = lax.cond(solution.aliased.any(), check, everything)
    usable = ~solution.failed[:, None]
    return estimable & (usable if L is None else usable & every(jnp.isfinite(L), -1))


def is_visible(state: Estimate, directions: jax.Array) -> jax.Array:
    """`(b, k)`: whether the covariance knows the variance of these unit `directions (b, k, p)`."""
    known = (state.df > 0)[:, None]
    if state.sandwich is None:
        return known
    hidden = total(einsum("bki,bij->bkj", directions, state.sandwich.blind) * directions, -1)
    return known & (hidden <= (1e-12 if is_double(hidden.dtype) else 1e-5))


def standard_errors(state: Estimate, L: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Finite standard errors `(b, k)`, and where they are defined, estimability apart."""
    solution = state.solution
    load = loadings(solution, L)
    size = length(load)
    if state.sandwich is None:
        return size * (root(state.variance) * solution.scale)[:, None], (state.df > 0)[:, None]
    unit, meat = load / positive(size)[..., None], state.sandwich.meat
    variance = total(einsum("bki,bij->bkj", unit, meat) * unit, -1)
    # Clusters can cancel a variance exactly, and rounding must not pass for a tiny one.
    noise = (
        16
        * epsilon(meat.dtype)
        * total(einsum("bki,bij->bkj", abs(unit), abs(meat)) * abs(unit), -1)
    )
    variance = jnp.where(
        variance > noise + 1e-6 * epsilon(meat.dtype) * state.variance[:, None], variance, 0
    )
    return size * root(variance) * solution.scale[:, None], is_visible(state, unit)


def point_estimates(solution: Solution, L: jax.Array | None) -> jax.Array:
    return solution.finite_coef if L is None else row_products(finite(L), solution.finite_coef)


def reported(solution: Solution, L: jax.Array | None, min_norm: bool) -> jax.Array:
    """Like R, "drop" reports each coefficient of the model without its aliased columns."""
    if L is None and not min_norm:
        return ~solution.aliased & ~solution.failed[:, None]
    return is_estimable(solution, L)


def aliased(state: Estimate) -> jax.Array:
    return state.solution.aliased & ~state.solution.failed[:, None]


def estimable(state: Estimate, L: jax.Array | None = None) -> jax.Array:
    return is_estimable(state.solution, L)


def min_norm_coef(state: Estimate) -> jax.Array:
    N, coef = null_basis(state.solution), state.solution.finite_coef
    return only(~state.solution.failed[:, None], coef - row_products(N, column_products(N, coef)))


def gram_inverse(state: Estimate, *, min_norm: bool) -> jax.Array:
    T = state.solution.live_inverse
    if min_norm:
        N = null_basis(state.solution)
        T = T - einsum("bij,bjk->bik", N, einsum("bij,bik->bjk", N, T))
    return only(~state.solution.failed[:, None, None], einsum("bik,bjk->bij", T, T))


def covariance(state: Estimate, *, min_norm: bool) -> jax.Array:
    solution = state.solution
    T = solution.live_inverse * solution.scale[:, None, None]
    if state.sandwich is None:
        left = T * state.variance[:, None, None]
    else:
        left = einsum("bik,bkj->bij", T, state.sandwich.meat)
    cov = einsum("bik,bjk->bij", left, T)
    defined = reported(solution, None, min_norm) & standard_errors(state, None)[1]
    return only(defined[:, :, None] & defined[:, None], (cov + cov.swapaxes(1, 2)) / 2)


def stderr(state: Estimate, L: jax.Array | None = None, *, min_norm: bool = False) -> jax.Array:
    errors, defined = standard_errors(state, L)
    return only(defined & reported(state.solution, L, min_norm), errors)


def t_statistic(estimate: jax.Array, error: jax.Array) -> jax.Array:
    """NaN where the standard error is 0 or NaN: rounding noise is no evidence."""
    return only(error > 0, finite(estimate) / positive(error))


def tvalue(state: Estimate, *, min_norm: bool) -> jax.Array:
    return t_statistic(state.solution.finite_coef, stderr(state, min_norm=min_norm))


def pvalue(state: Estimate, *, min_norm: bool) -> jax.Array:
    return t_pvalue(tvalue(state, min_norm=min_norm), state.df[:, None])


def log_pvalue(state: Estimate, *, min_norm: bool) -> jax.Array:
    return t_log_pvalue(tvalue(state, min_norm=min_norm), state.df[:, None])


def t_tests(estimate: jax.Array, error: jax.Array, df: jax.Array, value: Array = 0) -> Contrast:
    """Tests of estimates that are NaN where they are not estimable."""
    t = only(jnp.isfinite(estimate - value), t_statistic(estimate - value, error))
    return Contrast(estimate, error, t, t_pvalue(t, df), t_log_pvalue(t, df), ~jnp.isnan(estimate))


def predict(state: Estimate, L: jax.Array, offset: jax.Array | None = None) -> jax.Array:
    means = only(is_estimable(state.solution, L), point_estimates(state.solution, L))
    return means if offset is None else means + offset


def residuals(state: Estimate, X: jax.Array, y: jax.Array, offset: jax.Array | None) -> jax.Array:
    return y - predict(state, X, offset)


def contrast(state: Estimate, L: jax.Array, value: jax.Array) -> Contrast:
    estimate, error = jnp.broadcast_arrays(predict(state, L), stderr(state, L))
    return t_tests(estimate, error, state.df[:, None], value)


def interval(
    state: Estimate,
    alpha: jax.Array,
    L: jax.Array | None = None,
    offset: jax.Array | None = None,
    weights: jax.Array | None = None,
    *,
    min_norm: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """t intervals for Lβ + offset or, given their `weights`, for new observations there."""
    solution = state.solution
    errors, defined = standard_errors(state, L)
    defined = defined & reported(solution, L, min_norm)
    if weights is not None:
        noise = (root(state.variance) * solution.scale)[:, None] / jnp.sqrt(positive(weights))
        errors = length(jnp.stack(jnp.broadcast_arrays(errors, noise), -1))
        defined = defined & (weights > 0)
    center = point_estimates(solution, L) + (0 if offset is None else offset)
    half = t_critical(alpha, positive(state.df))[:, None] * errors
    return only(defined, center - half), only(defined, center + half)
