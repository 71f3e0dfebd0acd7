"""Empirical-Bayes moderated t tests.

Smyth (2004), "Linear models and empirical Bayes methods for assessing differential expression in
microarray experiments". Each model's σ² is drawn from a scaled inverse χ² prior, so its estimate
s² follows s₀²·F(d, d₀). The prior comes from the mean and variance of log s² over the batch.
"""

from hatrix._distributions import polygamma
from hatrix._execution import ABSENT, Array, ArrayLike, Result, common, ops, prepare, rounded, xp
from hatrix._inference import linear
from hatrix._inference.batch import Estimates, apply, linear_rows, operand_of, require_fit
from hatrix._inference.estimate import Estimate, GivenVariance
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite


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
    """A scalar."""

    _batched_like = "s2_post", 0


def moderate(fit: Estimates, L: ArrayLike | None = None) -> Moderated:
    """t tests that borrow strength across all the models of a batch, as limma's `eBayes`.

    They test the coefficients, or the contrasts `L (k, p)`. A model without residual variance does
    not inform the prior, and with fewer than two that do, everything is NaN.
    """
    if require_fit(fit).cov_type != "classical":
        raise ValueError(f'moderate needs a classical fit, but got cov="{fit.cov_type}".')
    if not fit.shape:
        raise ValueError("moderate needs a batch of models to estimate its prior, but got one.")
    evidence = prepare(_evidence, operand_of(fit))
    prior = prepare(_prior, evidence.holding(evidence.value, 0))
    rows = ABSENT if L is None else linear_rows(fit, L, "L")
    tests = apply(fit, _moderate, prior, rows, min_norm=fit.ginv == "min_norm")
    return Moderated(*tests, *(rounded(a, prior.dtype)[()] for a in prior.value[:2]))


def _evidence(estimate: Estimate) -> tuple[Array, ...]:
    """log s², its df, and the mean and variance of log χ²/df."""
    solution, log_s2 = estimate.solution, 2 * xp.log(positive(estimate.sigma))
    df = 1.0 * solution.df_resid
    half = positive(ops.alike(df)) / 2
    informs = (df > 0) & (solution.rss > 0)
    return only(informs, log_s2), df, polygamma(0, half) - xp.log(half), polygamma(1, half)


def _prior(evidence: tuple[Array, ...]) -> tuple[Array, ...]:
    """d₀, s₀², log s₀², and the pooled df."""
    log_s2, df, bias, noise = (a.reshape(len(a), -1) for a in evidence)
    informs, log_s2 = ~xp.isnan(log_s2), finite(log_s2)
    count = informs.sum(-1).astype(df.dtype)

    def mean(values: Array) -> Array:
        return xp.where(informs, values, 0).sum(-1) / positive(count)

    center = mean(log_s2 - bias)
    spread = mean((log_s2 - bias - center[:, None]) ** 2) * count / positive(count - 1)
    excess = spread - mean(noise)
    half = _inverse_trigamma(positive(excess))
    pooled = xp.log(positive(mean(xp.exp(xp.where(informs, log_s2 - center[:, None], 0)))))
    log_s2_prior = center + xp.where(excess > 0, polygamma(0, half) - xp.log(half), pooled)
    df_prior = xp.where(excess > 0, 2 * half, xp.inf)
    prior = df_prior, xp.exp(log_s2_prior), log_s2_prior
    return *(only(count > 1, a) for a in prior), df.sum(-1)


def _inverse_trigamma(x: Array) -> Array:
    """Newton's method on 1/trigamma, which is nearly linear, from the root's two asymptotes."""

    def step(_: int, y: Array) -> Array:
        value = polygamma(1, y)
        return y + value * (1 - value / x) / polygamma(2, y)

    return ops.fori_loop(0, 8, step, 1 / x + xp.minimum(0.5, 1 / xp.sqrt(x)))


def _moderate(estimate: Estimate, prior: tuple, L: Array | None, *, min_norm: bool) -> tuple:
    solution, (df_prior, _, log_s2_prior, pooled_df) = estimate.solution, prior
    defined, df = (~solution.failed | (solution.nobs == 0)) & ~xp.isnan(df_prior), solution.df_resid
    own = xp.where(xp.isfinite(df_prior), df / positive(finite(df_prior) + df), 0)
    # In units of the prior's standard deviation, where nothing overflows.
    unit = xp.exp(finite(log_s2_prior) / 2)
    sigma = unit * xp.sqrt(1 - own + own * (estimate.sigma / unit) ** 2)
    df = only(defined, xp.minimum(df + df_prior, pooled_df))
    test = linear.contrast(Estimate(solution, GivenVariance(sigma, df)), L, min_norm=min_norm)
    tests = test.estimate, test.stderr, test.tvalue, test.pvalue, test.log_pvalue
    return *tests, only(defined, sigma * sigma), df
