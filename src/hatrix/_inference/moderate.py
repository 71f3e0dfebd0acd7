"""Empirical-Bayes moderated t tests.

Smyth (2004), "Linear models and empirical Bayes methods for assessing differential expression in
microarray experiments". Each model's σ² is drawn from a scaled inverse χ² prior, so its estimate
s² follows s₀²·F(d, d₀). The prior comes from the mean and variance of log s² over the batch.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import digamma, polygamma

from hatrix._execution import Array, ArrayLike, Operand, data, execute
from hatrix._fitting.fit import Fit, apply, linear_rows, require_fit
from hatrix._inference import linear
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite, length


class Moderated(NamedTuple):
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
    df_prior: Array
    """A scalar, infinite if the variances differ no more than chance would have them."""
    s2_prior: Array
    """A scalar."""


def moderate(fit: Fit, L: ArrayLike = None) -> Moderated:
    """t tests that borrow strength across all the models of a batch, as limma's `eBayes`.

    They test the coefficients, or the contrasts `L (k, p)`. A model without residual variance does
    not inform the prior, and with fewer than two that do, everything is NaN.
    """
    if require_fit(fit).cov_type != "classical":
        raise ValueError(f'moderate needs a classical fit, but got cov="{fit.cov_type}".')
    if not fit.shape:
        raise ValueError("moderate needs a batch of models to estimate its prior, but got one.")
    prior = execute(_prior, Operand(apply(fit, _evidence)))
    rows = data(None, 2) if L is None else linear_rows(fit, L, "L")
    tests = apply(fit, _moderate, Operand(prior), rows, min_norm=fit.ginv == "min_norm")
    return Moderated._make([*tests, prior[0][()], prior[1][()]])


def _evidence(state: Estimate) -> tuple[jax.Array, ...]:
    """log s², its df, and the mean and variance of log χ²/df."""
    solution = state.solution
    df = state.df.astype(solution.rss.dtype)
    log_s2 = jnp.log(positive(state.variance)) + 2 * jnp.log(solution.scale)
    half = positive(df) / 2
    informs = (df > 0) & (solution.rss > 0)
    return only(informs, log_s2), df, digamma(half) - jnp.log(half), polygamma(1, half)


def _prior(evidence: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """d₀, s₀², log s₀², and the pooled df."""
    log_s2, df, bias, noise = (a.reshape(len(a), -1) for a in evidence)
    informs, log_s2 = ~jnp.isnan(log_s2), finite(log_s2)
    count = informs.sum(-1).astype(df.dtype)

    def mean(values: jax.Array) -> jax.Array:
        return jnp.where(informs, values, 0).sum(-1) / positive(count)

    center = mean(log_s2 - bias)
    spread = mean((log_s2 - bias - center[:, None]) ** 2) * count / positive(count - 1)
    excess = spread - mean(noise)
    half = _inverse_trigamma(positive(excess))
    pooled = jnp.log(positive(mean(jnp.exp(jnp.where(informs, log_s2 - center[:, None], 0)))))
    log_s2_prior = center + jnp.where(excess > 0, digamma(half) - jnp.log(half), pooled)
    df_prior = jnp.where(excess > 0, 2 * half, jnp.inf)
    prior = df_prior, jnp.exp(log_s2_prior), log_s2_prior
    return *(only(count > 1, a) for a in prior), df.sum(-1)


def _inverse_trigamma(x: jax.Array) -> jax.Array:
    """Newton's method on 1/trigamma, which is nearly linear, from the root's two asymptotes."""

    def step(_: int, y: jax.Array) -> jax.Array:
        value = polygamma(1, y)
        return y + value * (1 - value / x) / polygamma(2, y)

    return lax.fori_loop(0, 8, step, 1 / x + jnp.minimum(0.5, 1 / jnp.sqrt(x)))


def _moderate(state: Estimate, prior: tuple, L: jax.Array | None, *, min_norm: bool) -> tuple:
    solution, (df_prior, _, log_s2_prior, pooled_df) = state.solution, prior
    defined = (~solution.failed | (solution.nobs == 0)) & ~jnp.isnan(df_prior)
    own = jnp.where(jnp.isfinite(df_prior), state.df / positive(finite(df_prior) + state.df), 0)
    # In units of the prior's standard deviation, where nothing overflows.
    unit = jnp.exp(finite(log_s2_prior) / 2)
    sigma = unit * jnp.sqrt(1 - own + own * state.variance * (solution.scale / unit) ** 2)
    df = only(defined, jnp.minimum(state.df + df_prior, pooled_df))
    reported = linear.reported(solution, L, min_norm)
    estimate = only(reported, linear.point_estimates(solution, L))
    error = only(reported & defined[:, None], length(linear.loadings(solution, L)) * sigma[:, None])
    return *linear.t_tests(estimate, error, df[:, None])[:-1], only(defined, sigma * sigma), df
