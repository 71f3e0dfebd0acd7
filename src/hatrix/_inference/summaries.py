"""The statistics of which each model has one."""

import math

from hatrix._distributions import f_pvalue as f_tail
from hatrix._execution import Array, ops, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import Hypothesis, f_statistic
from hatrix._inference.numerics import only, positive
from hatrix._kernel import length, orthonormalize


def nobs(estimate: Estimate) -> Array:
    return estimate.solution.nobs


def rank(estimate: Estimate) -> Array:
    return estimate.solution.rank


def df_resid(estimate: Estimate) -> Array:
    return estimate.solution.df_resid


def num_clusters(estimate: Estimate) -> Array | None:
    return estimate.covariance.num_clusters(estimate.solution)


def df_model(estimate: Estimate) -> Array:
    return xp.maximum(estimate.solution.live - estimate.solution.centered, 0)


def rss(estimate: Estimate) -> Array:
    return only(~estimate.solution.failed, estimate.rss)


def sigma2(estimate: Estimate) -> Array:
    return only(df_resid(estimate) > 0, estimate.rss / positive(df_resid(estimate)))


def r2(estimate: Estimate) -> Array:
    solution = estimate.solution
    if solution.absorbed is None:
        return within_r2(estimate)
    tss = solution.absorbed.tss
    return only(tss > 0, xp.maximum(1 - solution.rss / positive(tss), 0))


def within_r2(estimate: Estimate) -> Array:
    tss = estimate.solution.mss + estimate.solution.rss
    return only(tss > 0, xp.where(df_model(estimate) > 0, estimate.solution.mss / positive(tss), 0))


def adj_r2(estimate: Estimate) -> Array:
    spent = df_model(estimate) if estimate.solution.absorbed is None else rank(estimate) - 1
    penalty, explained = spent / positive(df_resid(estimate)), r2(estimate)
    defined = (df_resid(estimate) > 0) & ~xp.isnan(explained)
    return only(defined, explained - (1 - explained) * penalty)


def _overall_test(estimate: Estimate) -> tuple[Array, Array]:
    """F and its denominator df, for every coefficient or, if X spans a constant, all but that."""
    solution, df, df_den = estimate.solution, df_model(estimate), df_resid(estimate)
    constant = estimate.covariance.constant_effects(solution)
    if constant is None:
        F = solution.mss / positive(df) / positive(solution.rss / positive(df_den))
        defined = (df > 0) & (df_den > 0) & (solution.mss + solution.rss > 0)
        return only(defined, xp.where(solution.rss > 0, F, xp.inf)), df_den
    constant = xp.where(solution.centered[:, None], constant, 0)[:, None]
    live = xp.eye(constant.shape[-1]) * ~solution.aliased[..., None]
    rows = xp.concatenate([constant, xp.broadcast_to(live, (len(constant), *live.shape[1:]))], 1)
    basis = orthonormalize(rows, 1e-4 * length(rows))[0][:, None, 1:]
    along = xp.sum(basis * estimate.effects[:, None, None], -1)
    F, df_den = f_statistic(estimate, Hypothesis(basis, along))
    return F[:, 0], df_den[:, 0]


def fvalue(estimate: Estimate) -> Array:
    return _overall_test(estimate)[0]


def f_df_den(estimate: Estimate) -> Array:
    return 1.0 * _overall_test(estimate)[1]


def f_pvalue(estimate: Estimate) -> Array:
    F, df_den = _overall_test(estimate)
    return f_tail(F, ops.alike(df_model(estimate)), ops.alike(df_den))


def _profile(estimate: Estimate, count: Array) -> Array:
    """The Gaussian log-likelihood of `count` observations, at σ² = RSS / count."""
    solution, count, residual = estimate.solution, positive(count), estimate.residual_length
    log_variance = 2 * xp.log(positive(residual)) - xp.log(count)
    value = (solution.log_weight - count * (math.log(2 * math.pi) + 1 + log_variance)) / 2
    return only(~solution.failed, xp.where(residual > 0, value, xp.inf))


def loglik(estimate: Estimate) -> Array:
    return _profile(estimate, nobs(estimate))


def loglik_reml(estimate: Estimate) -> Array:
    diagonal, df = xp.diagonal(estimate.loadings(None), axis1=-2, axis2=-1), df_resid(estimate)
    return only(df > 0, _profile(estimate, df) + xp.log(positive(diagonal)).sum(-1))


def aic(estimate: Estimate) -> Array:
    return -2 * loglik(estimate) + 2 * (rank(estimate) + 1)


def bic(estimate: Estimate) -> Array:
    return -2 * loglik(estimate) + xp.log(positive(nobs(estimate))) * (rank(estimate) + 1)
