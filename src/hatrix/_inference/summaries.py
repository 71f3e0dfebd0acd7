"""The statistics of which each model has one."""

import math

import jax
import jax.numpy as jnp

from hatrix._distributions import f_pvalue as f_tail
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import f_statistic
from hatrix._inference.numerics import only, positive
from hatrix._kernel import orthonormalize


def nobs(state: Estimate) -> jax.Array:
    return state.solution.nobs


def rank(state: Estimate) -> jax.Array:
    return state.rank


def df_resid(state: Estimate) -> jax.Array:
    return state.df


def rss(state: Estimate) -> jax.Array:
    solution = state.solution
    return only(~solution.failed, solution.rss * solution.scale * solution.scale)


def sigma2(state: Estimate) -> jax.Array:
    return only(state.df > 0, state.variance * state.solution.scale * state.solution.scale)


def r2(state: Estimate) -> jax.Array:
    tss = state.solution.mss + state.solution.rss
    return only(tss > 0, jnp.where(df_model(state) > 0, state.solution.mss / positive(tss), 0))


def df_model(state: Estimate) -> jax.Array:
    return jnp.maximum(state.rank - state.solution.centered, 0)


def adj_r2(state: Estimate) -> jax.Array:
    penalty = df_model(state).astype(state.solution.rss.dtype) / positive(state.df)
    explained = r2(state)
    defined = (state.df > 0) & ~jnp.isnan(explained)
    return only(defined, explained - (1 - explained) * penalty)


def fvalue(state: Estimate) -> jax.Array:
    """The test of every coefficient, or of all but the constant if X spans one."""
    solution, df = state.solution, df_model(state)
    if state.sandwich is None:
        F = solution.mss / positive(df) / positive(state.variance)
        F = jnp.where(solution.rss > 0, F, jnp.inf)
        return only((df > 0) & (state.df > 0) & (solution.mss + solution.rss > 0), F)
    constant = jnp.where(solution.centered[:, None], state.sandwich.constant, 0)[:, None]
    live = jnp.eye(constant.shape[-1], dtype=constant.dtype) * ~solution.aliased[..., None]
    rows = jnp.concatenate([constant, jnp.broadcast_to(live, (len(constant), *live.shape[1:]))], 1)
    basis = orthonormalize(rows, 1e-4)[0][:, 1:]
    return f_statistic(state, basis, jnp.sum(basis * solution.effects[:, None], -1))


def f_pvalue(state: Estimate) -> jax.Array:
    return f_tail(fvalue(state), df_model(state), state.df)


def _profile(state: Estimate, count: jax.Array) -> jax.Array:
    """The Gaussian log-likelihood of `count` observations, at σ² = RSS / count."""
    solution = state.solution
    count = positive(count).astype(solution.rss.dtype)
    log_variance = jnp.log(positive(solution.rss) / count) + 2 * jnp.log(solution.scale)
    value = (solution.log_weight - count * (math.log(2 * math.pi) + 1 + log_variance)) / 2
    return only(~solution.failed, jnp.where(solution.rss > 0, value, jnp.inf))


def loglik(state: Estimate) -> jax.Array:
    return _profile(state, state.solution.nobs)


def loglik_reml(state: Estimate) -> jax.Array:
    diagonal = jnp.diagonal(state.solution.live_inverse, axis1=-2, axis2=-1)
    return only(state.df > 0, _profile(state, state.df) + jnp.log(positive(diagonal)).sum(-1))


def aic(state: Estimate) -> jax.Array:
    return -2 * loglik(state) + 2 * (state.rank + 1)


def bic(state: Estimate) -> jax.Array:
    count = positive(state.solution.nobs).astype(state.solution.rss.dtype)
    return -2 * loglik(state) + jnp.log(count) * (state.rank + 1)
