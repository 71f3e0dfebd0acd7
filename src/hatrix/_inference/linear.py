"""Linear functions Lβ: coefficients, contrasts and predictions are all estimated here.

`L (b, k, p)` is None for the coefficients themselves.
"""

from collections.abc import Callable

import numpy as np

from hatrix._distributions import t_critical, t_log_pvalue, t_pvalue
from hatrix._execution import Array, Result, ops, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import from_log, only, positive
from hatrix._kernel import (
    column_products,
    every,
    finite,
    length,
    null_basis,
    rank_tolerance,
    row_products,
)


class Contrast(Result):
    """t tests of linear functions. Each field is `(..., k)`, and NaN where not `estimable`."""

    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    estimable: Array
    df: Array
    """The degrees of freedom of each test."""

    _batched_like = "pvalue", 1


def estimable(estimate: Estimate, L: Array | None = None) -> Array:
    """`(b, k)`: whether each row of L is orthogonal to the null space of X, up to rounding."""
    solution, L = ops.stop_gradient((estimate.solution, L))
    rows = xp.eye(solution.inverse.shape[-1])[None] if L is None else finite(L)
    shape = np.broadcast_shapes(rows.shape[:2], (len(solution.inverse), 1))

    def check() -> Array:
        null = solution.null_vectors
        along = xp.abs(ops.einsum("bki,bij->bkj", rows, null))
        # The rounding in a null vector, as L sees it, and the rounding in L itself.
        slack = length(Estimate(solution).loadings(L))[..., None]
        slack = slack + 8 * ops.einsum("bki,bij->bkj", xp.abs(rows), xp.abs(null))
        return every(along <= 2 * rank_tolerance() * slack, -1)

    def everything() -> Array:  # made from the inputs, so that it lies on the devices that they do
        return xp.broadcast_to(xp.isfinite(rows[..., 0] * solution.inverse[:, :1, 0] * 0), shape)

    found, usable = ops.cond(solution.aliased.any(), check, everything), ~solution.failed[:, None]
    return found & (usable if L is None else usable & every(xp.isfinite(L), -1))


def reported(estimate: Estimate, L: Array | None, min_norm: bool) -> Array:
    """Like R, "drop" reports each coefficient of the model without its aliased columns."""
    if L is None and not min_norm:
        return ~estimate.solution.aliased & ~estimate.solution.failed[:, None]
    return estimable(estimate, L)


def aliased(estimate: Estimate) -> Array:
    return estimate.solution.aliased & ~estimate.solution.failed[:, None]


def min_norm_coef(estimate: Estimate) -> Array:
    N, coef = null_basis(estimate.solution), estimate.value(None)
    shortest = coef - row_products(N, column_products(N, coef))
    return only(~estimate.solution.failed[:, None], shortest)


def gram_inverse(estimate: Estimate, *, min_norm: bool) -> Array:
    T = estimate.loadings(None)
    if min_norm:
        N = null_basis(estimate.solution)
        T = T - ops.einsum("bij,bjk->bik", N, ops.einsum("bij,bik->bjk", N, T))
    return only(~estimate.solution.failed[:, None, None], ops.einsum("bik,bjk->bij", T, T))


def covariance(estimate: Estimate, *, min_norm: bool) -> Array:
    loadings = estimate.loadings(None) * estimate.sigma[:, None, None]
    cov = estimate.covariance.matrix(estimate.solution, loadings)
    defined = reported(estimate, None, min_norm) & estimate.stderr(None)[1]
    return only(defined[:, :, None] & defined[:, None], (cov + cov.swapaxes(1, 2)) / 2)


def stderr(estimate: Estimate, L: Array | None = None, *, min_norm: bool = False) -> Array:
    errors, known = estimate.stderr(L)
    return only(known & reported(estimate, L, min_norm), errors)


def df(estimate: Estimate, *, min_norm: bool) -> Array:
    return only(reported(estimate, None, min_norm), estimate.df(None))


def t_statistic(value: Array, error: Array) -> Array:
    """NaN where the standard error is 0 or NaN: rounding noise is no evidence."""
    return only(error > 0, finite(value) / positive(error))


def tvalue(estimate: Estimate, *, min_norm: bool) -> Array:
    return t_statistic(estimate.value(None), stderr(estimate, min_norm=min_norm))


def pvalue(estimate: Estimate, *, min_norm: bool) -> Array:
    return t_pvalue(tvalue(estimate, min_norm=min_norm), estimate.df(None))


def log_pvalue(estimate: Estimate, *, min_norm: bool) -> Array:
    return t_log_pvalue(tvalue(estimate, min_norm=min_norm), estimate.df(None))


def t_tests(value: Array, error: Array, df: Array, null: Array | float = 0) -> Contrast:
    """Tests of values that are NaN where they are not estimable."""
    t = only(xp.isfinite(value - null), t_statistic(value - null, error))
    log_p, defined = t_log_pvalue(t, df), ~xp.isnan(value)
    fields = xp.broadcast_arrays(
        value, error, t, from_log(log_p), log_p, defined, only(defined, df)
    )
    return Contrast(*fields)


def predict(estimate: Estimate, L: Array, offset: Array | None = None) -> Array:
    means = only(estimable(estimate, L), estimate.value(L))
    return means if offset is None else means + offset


def residuals(
    estimate: Estimate, X: Array, y: Array, offset: Array | None, *, means: Callable = predict
) -> Array:
    return y - means(estimate, X, offset)


def contrast(
    estimate: Estimate, L: Array | None, null: Array | float = 0, *, min_norm: bool = False
) -> Contrast:
    shown, (errors, known) = reported(estimate, L, min_norm), estimate.stderr(L)
    return t_tests(
        only(shown, estimate.value(L)), only(shown & known, errors), estimate.df(L), null
    )


def interval(
    estimate: Estimate,
    alpha: Array,
    L: Array | None = None,
    offset: Array | None = None,
    weights: Array | None = None,
    *,
    observation: bool = False,
    min_norm: bool = False,
) -> tuple[Array, Array]:
    """t intervals for Lβ + offset, or for a new `observation` there with these `weights`."""
    errors, defined = estimate.stderr(L)
    defined = defined & reported(estimate, L, min_norm)
    if observation:
        share = estimate.covariance.new_row(estimate.solution)
        if weights is not None:
            share, defined = 1 / positive(weights), defined & (weights > 0)
        share = share + estimate.covariance.new_group(estimate.solution)
        noise = estimate.sigma[:, None] * xp.sqrt(share)
        errors = length(xp.stack(xp.broadcast_arrays(errors, noise), -1))
    center, degrees = estimate.value(L) + (0 if offset is None else offset), estimate.df(L)
    half, defined = t_critical(alpha[:, None], positive(degrees)) * errors, defined & (degrees > 0)
    return only(defined, center - half), only(defined, center + half)
