"""Empirical-Bayes moderated t tests.

Smyth (2004), "Linear models and empirical Bayes methods for assessing differential expression in
microarray experiments". Each model's σ² is drawn from a scaled inverse χ² prior, so its estimate
s² follows s₀²·F(d, d₀). The prior comes from the mean and variance of log s² over the batch.
With a trend, that mean is a natural cubic spline in a covariate (Law, Chen, Shi and Smyth, 2014).
"""

import dataclasses
from typing import Any, Self

from hatrix._distributions import polygamma
from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    common,
    data,
    index_batch,
    ops,
    prepare,
    rounded,
    xp,
)
from hatrix._inference import linear
from hatrix._inference.batch import Estimates, apply, linear_rows, operand_of, require_fit
from hatrix._inference.estimate import Estimate, GivenVariance
from hatrix._inference.numerics import only, positive
from hatrix._kernel import Solution, finite
from hatrix._layouts import Problem, solve


class Moderated(Result):
    """Moderated tests, `(..., p)` or for contrasts `(..., k)`, unless a field says otherwise."""

    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    s2_post: Array
    """`(...)`: each model's variance, shrunk towards the prior."""
    df_total: Array
    """`(...)`: its degrees of freedom."""
    df_prior: Array = common()
    """A scalar, infinite if the variances differ no more than chance would have them."""
    s2_prior: Array = common()
    """A scalar, or with a trend `(...)`."""

    _batched_like = "s2_post", 0

    def __getitem__(self, key: Any) -> Self:
        part = super().__getitem__(key)
        if not self.s2_prior.ndim:
            return part
        return dataclasses.replace(part, s2_prior=index_batch(self.s2_prior, self.shape, key))


def moderate(
    fit: Estimates, L: ArrayLike | None = None, *, trend: ArrayLike | None = None
) -> Moderated:
    """t tests that borrow strength across all the models of a batch, as limma's `eBayes`.

    They test the coefficients, or the contrasts `L (k, p)`. A model without residual variance does
    not inform the prior, and with fewer than two that do, everything is NaN. Given `trend (...)`,
    such as each model's mean response, the prior variance is a smooth function of it.
    """
    shrunk, prior = with_moderated_variance(fit, trend)
    rows = ABSENT if L is None else linear_rows(fit, L, "L")
    tests = apply(shrunk, _tests, rows, min_norm=fit.ginv == "min_norm")
    return Moderated(*tests, *(rounded(a, prior.dtype)[()] for a in prior.value[:2]))


def with_moderated_variance[AnyFit: Estimates](
    fit: AnyFit, trend: ArrayLike | None = None, apart: int = 0
) -> tuple[AnyFit, Operand]:
    """The fit with every test and interval moderated, and its prior.

    With `apart=1`, a batch `(models, families)` has a prior for each family.
    """
    if require_fit(fit).cov_type != "classical":
        raise ValueError(f'Moderated tests need a classical fit, but got cov="{fit.cov_type}".')
    if not fit.shape:
        raise ValueError("Moderated tests need a batch of models for their prior, but got one.")

    def turned(values: Array) -> Array:
        return values.T if apart else values

    evidence = prepare(_evidence, operand_of(fit)).map(turned, apart)
    if trend is None:
        prior = prepare(_prior, evidence, ABSENT, ABSENT)
    else:
        (covariate,) = as_arrays(trend=trend)
        if covariate.shape != fit.shape:
            raise ValueError(
                f"trend must hold a number for each model, such as its mean response, in shape "
                f"{fit.shape}, but has shape {covariate.shape}."
            )
        along = data(turned(covariate), len(fit.shape) - apart, evidence.dtype)
        rows = prepare(_regression, evidence, along)
        splines, response, informs = map(rows.holding, rows.value)
        prior = prepare(_prior, evidence, rows, solve(Problem(splines, response, informs)))
    parts = (prior.holding(turned(a), a.ndim) for a in prior.value)
    covariance = prepare(_posterior, operand_of(fit), *parts).value
    return dataclasses.replace(fit, _estimate=fit._estimate._replace(covariance=covariance)), prior


def _evidence(estimate: Estimate) -> tuple[Array, ...]:
    """log s², its df, and the mean and variance of log χ²/df."""
    solution, log_s2 = estimate.solution, 2 * xp.log(positive(estimate.sigma))
    df = 1.0 * solution.df_resid
    half = positive(ops.alike(df)) / 2
    informs = (df > 0) & (solution.rss > 0)
    return only(informs, log_s2), df, polygamma(0, half) - xp.log(half), polygamma(1, half)


def _regression(evidence: tuple[Array, ...], covariate: Array) -> tuple[Array, Array, Array]:
    """For each model of a family: 4 splines, unbiased log s², and whether it informs the prior.

    The knots ξ lie at even quantiles, and as in limma there are fewer of them below 30 models.
    With dⱼ = ((x − ξⱼ)₊³ − (x − ξ_last)₊³)/(ξ_last − ξⱼ), each dⱼ − d₀ is linear beyond the ends.
    """
    log_s2, _, bias, _, x = (a.reshape(len(a), -1) for a in (*evidence, covariate))
    known = xp.isfinite(x)
    informs = ~xp.isnan(log_s2) & known
    count = informs.sum(-1, keepdims=True)
    intervals = 1.0 * (count >= 3) + (count >= 6) + (count >= 30)
    place = xp.minimum(xp.arange(4) / positive(intervals), 1) * xp.maximum(count - 1, 0)
    ordered = finite(xp.sort(xp.where(informs, x, xp.inf), -1))
    below, above = (
        xp.take_along_axis(ordered, end(place).astype(int), -1) for end in (xp.floor, xp.ceil)
    )
    knots = below + (above - below) * (place - xp.floor(place))

    start, span = knots[:, :1], knots[:, 3:] - knots[:, :1]
    x, knots = (finite(x) - start) / positive(span), ((knots - start) / positive(span))[:, None, :3]
    cubes = xp.maximum(x[..., None] - knots, 0) ** 3 - xp.maximum(x[..., None] - 1, 0) ** 3
    d = cubes / positive(1 - knots)
    bends = xp.where(knots[..., 1:] < 1, d[..., 1:] - d[..., :1], 0)
    splines = xp.concatenate([xp.stack([1 + 0 * x, x * (intervals > 0)], -1), bends], -1)
    return only(known[..., None], splines), finite(log_s2) - bias, informs


def _prior(
    evidence: tuple[Array, ...], rows: tuple[Array, ...] | None, trend: Solution | None
) -> tuple[Array, ...]:
    """d₀, s₀², log s₀², and the pooled df. With a `trend` in the `rows`, each model has its s₀²."""
    log_s2, df, bias, noise = (a.reshape(len(a), -1) for a in evidence)
    informs, log_s2 = ~xp.isnan(log_s2) if rows is None else rows[2], finite(log_s2)
    count = informs.sum(-1, keepdims=True).astype(df.dtype)

    def mean(values: Array) -> Array:
        return xp.where(informs, values, 0).sum(-1, keepdims=True) / positive(count)

    # `even` is log s₀² for variances that differ no more than chance would have them.
    if rows is None or trend is None:
        center, left, shape = mean(log_s2 - bias), count - 1, df.shape[:1]
        even = center + xp.log(positive(mean(xp.exp(xp.where(informs, log_s2 - center, 0)))))
        defined = left > 0
    else:
        center = even = ops.einsum("bmj,bj->bm", finite(rows[0]), trend.finite_coef)
        left, shape = trend.df_resid[:, None], evidence[0].shape
        defined = (left > 0) & ~xp.isnan(rows[0][..., 0])
    excess = mean((log_s2 - bias - center) ** 2) * count / positive(left) - mean(noise)
    half = _inverse_trigamma(positive(excess))
    log_s2_prior = xp.where(excess > 0, center + polygamma(0, half) - xp.log(half), even)
    df_prior = only(left > 0, xp.where(excess > 0, 2 * half, xp.inf))[:, 0]
    scales = (only(defined, a).reshape(shape) for a in (xp.exp(log_s2_prior), log_s2_prior))
    return df_prior, *scales, df.sum(-1)


def _inverse_trigamma(x: Array) -> Array:
    """Newton's method on 1/trigamma, which is nearly linear, from the root's two asymptotes."""

    def step(_: int, y: Array) -> Array:
        value = polygamma(1, y)
        return y + value * (1 - value / x) / polygamma(2, y)

    return ops.fori_loop(0, 8, step, 1 / x + xp.minimum(0.5, 1 / xp.sqrt(x)))


def _posterior(
    estimate: Estimate, df_prior: Array, _: Array, log_s2_prior: Array, pooled_df: Array
) -> GivenVariance:
    solution, df = estimate.solution, estimate.solution.df_resid
    defined = (~solution.failed | (solution.nobs == 0)) & ~xp.isnan(log_s2_prior)
    own = xp.where(xp.isfinite(df_prior), df / positive(finite(df_prior) + df), 0)
    # In units of the prior's standard deviation, where nothing overflows.
    unit = xp.exp(finite(log_s2_prior) / 2)
    sigma = unit * xp.sqrt(1 - own + own * (estimate.sigma / unit) ** 2)
    return GivenVariance(sigma, only(defined, xp.minimum(df + df_prior, pooled_df)))


def _tests(estimate: Estimate, L: Array | None, *, min_norm: bool) -> tuple[Array, ...]:
    test, df = linear.contrast(estimate, L, min_norm=min_norm), estimate.df(L)[:, 0]
    tests = test.estimate, test.stderr, test.tvalue, test.pvalue, test.log_pvalue
    return *tests, only(df > 0, estimate.sigma**2), df
