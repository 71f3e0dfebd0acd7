"""Multivariate analysis of variance."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hatrix._distributions import f_pvalue
from hatrix._execution import Array, ArrayLike, Operand, as_arrays, choice, data, einsum, execute
from hatrix._inference.anova import effects_along
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import dimension
from hatrix._inference.numerics import only, positive
from hatrix._inference.tables import describe_terms
from hatrix._inference.terms import TermTest, plan_tests, read_terms, term_bases
from hatrix._kernel import Solution
from hatrix._layouts import solve
from hatrix._layouts.problem import design, read_problem, response

TESTS = ("pillai", "wilks", "hotelling_lawley", "roy")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Manova:
    """A MANOVA table for each model. Arrays are `(..., terms)`, but for `df_resid (...)`."""

    terms: tuple = dataclasses.field(metadata={"static": True})
    df: Array
    statistic: Array
    fvalue: Array
    """The usual approximation, on `df_num` and `df_den`. For Roy's root it is an upper bound."""
    df_num: Array
    df_den: Array
    pvalue: Array
    ambiguous: Array
    df_resid: Array

    def __repr__(self) -> str:
        return describe_terms(self, ("df", "statistic", "fvalue", "df_num", "df_den", "pvalue"))


def manova(
    X: ArrayLike,
    Y: ArrayLike,
    terms: Mapping[Hashable, Any],
    type: int = 2,
    *,
    test: str = "pillai",
    weights: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
) -> Manova:
    """Test each term against k responses jointly.

    Args:
        X: `(..., n, p)`.
        Y: `(..., k, n)`, or `(n, k)` with `axis=0`.
        terms: As for `anova`.
        type: As for `anova`.
        test: `"pillai"`, `"wilks"`, `"hotelling_lawley"` or `"roy"`.
        weights: `(..., n)`.
        nan_policy: With `"omit"`, a row that lacks any response is dropped for all of them.
        axis: The observation axis of `Y`.

    The tests are NaN where the residuals of the responses are linearly dependent.
    """
    choice("test", test, TESTS)
    X, Y = as_arrays(X=X, Y=Y)
    n, p = design(X)
    Y = response(Y, n, axis, "Y")
    if Y.ndim < 2:
        raise ValueError(
            f"Y must have shape (..., k, n), but got {Y.shape}. For one, use hx.anova."
        )
    columns = read_terms(terms, p)
    problem = read_problem(X, Y.max(-2), weights, None, nan_policy)  # NaN where any response is
    dtype = problem.X.dtype
    both, rows = execute(_join, problem.X, data(Y, 2, dtype), problem.weights, omit=problem.omit)
    # The factor of [X Y] ends in that of the residuals.
    joint = solve(data(both, 2, dtype), weights=data(rows, 1, dtype))
    responses = data(both[..., p:].swapaxes(-1, -2), 1, dtype)
    each = solve(
        data(both[..., None, :, :p], 2, dtype), responses, data(rows[..., None, :], 1, dtype)
    )
    solutions = Operand(joint, joint.status.ndim), Operand(each, joint.status.ndim)
    table = execute(_table, *solutions, plan=plan_tests(columns, p, type), test=test)
    return Manova(tuple(columns), *table)


def _join(X: Any, Y: Any, weights: Any, *, omit: bool) -> tuple[jax.Array, jax.Array]:
    size = jnp.broadcast_shapes(X.shape[:1], Y.shape[:1])
    both = jnp.concatenate(
        [jnp.broadcast_to(a, size + a.shape[1:]) for a in (X, Y.swapaxes(1, 2))], -1
    )
    weights = jnp.ones_like(X[..., 0]) if weights is None else weights.astype(X.dtype)
    return both, jnp.where(omit & (jnp.isnan(both).any(-1) | jnp.isnan(weights)), 0, weights)


def _table(joint: Solution, each: Solution, *, plan: tuple[TermTest, ...], test: str) -> tuple:
    k, p = each.coef.shape[1:]
    each = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(a), k, *a.shape[2:])), each)
    first = jax.tree.map(lambda a: a[:, 0], each)
    bases, ambiguous = term_bases(first, plan)
    along = jax.vmap(effects_along, (1, None), -1)(each, bases) * each.scale[:, None, None]
    white = einsum("btwk,bkl->btwl", along, joint.live_inverse[:, p:, p:])
    ratio = einsum("btwk,btwl->btkl", white, white)  # similar to E⁻¹H

    df, df_resid = dimension(bases), Estimate(first).df
    counts = (positive(a).astype(ratio.dtype) for a in (df, df_resid[:, None]))
    statistic, odds, df_num, df_den = _approximate(test, ratio, *counts)
    sound = ~joint.failed & ~joint.aliased[:, p:].any(-1)
    F = only(sound[:, None] & (df > 0) & (df_den > 0), odds * df_den / df_num)
    shown = (only(sound[:, None] & (df > 0), a) for a in (statistic, F, df_num, df_den))
    return df, *shown, f_pvalue(F, df_num, df_den), ambiguous, df_resid


def _approximate(test: str, ratio: jax.Array, q: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    """The statistic, F·df_num/df_den, and the two df, for q hypothesis and v residual df."""
    k = ratio.shape[-1]
    s, larger = jnp.minimum(k, q), jnp.maximum(k, q)
    if test == "roy":
        root = jnp.linalg.eigvalsh(ratio)[..., -1]
        return root, root, larger, v - larger + q
    if test == "hotelling_lawley":
        trace = jnp.trace(ratio, axis1=-2, axis2=-1)
        return trace, trace / s, s * larger, s * (v - k - 1) + 2
    identity = jnp.broadcast_to(jnp.eye(k, dtype=ratio.dtype), ratio.shape)
    lower = jnp.linalg.cholesky(identity + ratio)
    if test == "pillai":
        inverse = jax.lax.linalg.triangular_solve(lower, identity, lower=True)
        trace = einsum("btij,btjk,btik->bt", inverse, ratio, inverse)
        return trace, trace / (s - trace), s * larger, s * (v - k + s)
    log_det = 2 * jnp.log(jnp.diagonal(lower, axis1=-2, axis2=-1)).sum(-1)
    power = jnp.where(k * k + q * q > 5, jnp.sqrt(((k * q) ** 2 - 4) / (k * k + q * q - 5)), 1)
    df_den = (v - (k - q + 1) / 2) * power - (k * q - 2) / 2
    return jnp.exp(-log_det), jnp.expm1(log_det / power), k * q, df_den
