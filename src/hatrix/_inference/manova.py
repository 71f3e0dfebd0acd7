"""Multivariate analysis of variance."""

from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from hatrix._distributions import f_pvalue
from hatrix._execution import (
    Array,
    ArrayLike,
    Result,
    as_arrays,
    choice,
    data,
    execute,
    ops,
    prepare,
    same_rows,
    static,
    xp,
)
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import dimension
from hatrix._inference.numerics import only, positive
from hatrix._inference.tables import describe_terms
from hatrix._inference.terms import (
    AnovaType,
    Terms,
    TermTest,
    effects_along,
    plan_tests,
    read_terms,
    term_bases,
)
from hatrix._kernel import Solution, whitener
from hatrix._layouts import NanPolicy, Problem, design, read_problem, response, solve

ManovaTest: TypeAlias = Literal["pillai", "wilks", "hotelling_lawley", "roy"]


class Manova(Result):
    """A MANOVA table for each model. Arrays are `(..., terms)`, but for `df_resid (...)`."""

    terms: tuple = static()
    df: Array
    statistic: Array
    fvalue: Array
    """The usual approximation, on `df_num` and `df_den`. For Roy's root it is an upper bound."""
    df_num: Array
    df_den: Array
    pvalue: Array
    ambiguous: Array
    df_resid: Array

    _batched_like = "pvalue", 1

    def __repr__(self) -> str:
        return describe_terms(self, ("df", "statistic", "fvalue", "df_num", "df_den", "pvalue"))


def manova(
    X: ArrayLike,
    Y: ArrayLike,
    terms: Terms,
    type: AnovaType = 2,
    *,
    test: ManovaTest = "pillai",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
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
        offset: `(..., n)`, a known part of the mean of every response.
        nan_policy: With `"omit"`, a row that lacks any response is dropped for all of them.
        axis: The observation axis of `Y`.

    The tests are NaN where the residuals of the responses are linearly dependent.
    """
    choice("test", test, get_args(ManovaTest))
    same_rows(axis, X=X, Y=Y, weights=weights, offset=offset)
    rows, responses = as_arrays(X=X, Y=Y)
    n, p = design(rows)
    responses = response(responses, n, axis, "Y")
    if responses.ndim < 2:
        raise ValueError(
            f"Y must have shape (..., k, n), but got {responses.shape}. For one, use hx.anova."
        )
    columns = read_terms(terms, p)
    problem = read_problem(rows, responses.max(-2), weights, offset, nan_policy)  # NaN if any is
    if n == 0:  # the problem then has one row, which is not in use
        responses = np.zeros((*responses.shape[:-1], 1))
    operands = problem.X, data(responses, 2, problem.dtype), problem.weights, problem.offset
    joined = prepare(_join, *operands, omit=problem.omit)
    (both, used), ndim = joined.value, joined.ndim
    # The factor of [X Y] ends in that of the residuals.
    joint = solve(Problem(joined.holding(both), weights=joined.holding(used)))
    parts = both[..., None, :, :p], both[..., p:].swapaxes(-1, -2), used[..., None, :]
    design_rows, observed, precisions = (joined.holding(part, ndim + 1) for part in parts)
    each = solve(Problem(design_rows, observed, precisions))
    plan = plan_tests(columns, p, type)
    table = execute(_table, joint, each.holding(each.value, ndim), plan=plan, test=test)
    return Manova(tuple(columns), *table)


def _join(X: Any, Y: Any, weights: Any, offset: Any, *, omit: bool) -> tuple[Array, Array]:
    Y = Y if offset is None else Y - offset[:, None]
    size = np.broadcast_shapes(X.shape[:1], Y.shape[:1])
    both = xp.concatenate(
        [xp.broadcast_to(a, size + a.shape[1:]) for a in (X, Y.swapaxes(1, 2))], -1
    )
    weights = xp.ones_like(X[..., 0]) if weights is None else 1.0 * weights
    return both, xp.where(omit & (xp.isnan(both).any(-1) | xp.isnan(weights)), 0, weights)


def _table(joint: Solution, each: Solution, *, plan: tuple[TermTest, ...], test: str) -> tuple:
    k, p = each.coef.shape[1:]
    each = jax.tree.map(lambda a: xp.broadcast_to(a, (len(a), k, *a.shape[2:])), each)
    first = jax.tree.map(lambda a: a[:, 0], each)
    bases, ambiguous = term_bases(first, plan)
    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), each)
    along = effects_along(Estimate(flat), xp.repeat(bases, k, 0))
    along = xp.moveaxis(along.reshape(-1, k, *along.shape[1:]), 1, -1)
    white = ops.einsum("btwk,bkl->btwl", along, joint.live_inverse[:, p:, p:])
    ratio = ops.einsum("btwk,btwl->btkl", white, white)  # similar to E⁻¹H

    df, df_resid = dimension(bases), first.df_resid
    counts = (1.0 * positive(a) for a in (df, df_resid[:, None]))
    statistic, odds, df_num, df_den = _approximate(test, ratio, *counts)
    sound = ~joint.failed & ~joint.aliased[:, p:].any(-1)
    F = only(sound[:, None] & (df > 0) & (df_den > 0), odds * df_den / df_num)
    shown = (only(sound[:, None] & (df > 0), a) for a in (statistic, F, df_num, df_den))
    return df, *shown, f_pvalue(F, df_num, df_den), ambiguous, df_resid


def _approximate(test: str, ratio: Array, q: Array, v: Array) -> tuple[Array, ...]:
    """The statistic, F·df_num/df_den, and the two df, for q hypothesis and v residual df."""
    k = ratio.shape[-1]
    s, larger = xp.minimum(k, q), xp.maximum(k, q)
    if test == "roy":
        root = ops.each_matrix(xp.linalg.eigvalsh, ratio.reshape(-1, k, k))[:, -1].reshape(
            ratio.shape[:2]
        )
        return root, root, larger, v - larger + q
    if test == "hotelling_lawley":
        trace = xp.trace(ratio, axis1=-2, axis2=-1)
        return trace, trace / s, s * larger, s * (v - k - 1) + 2
    inverse, pivots = whitener((xp.eye(k) + ratio).reshape(-1, k, k))
    if test == "pillai":
        inverse = inverse.reshape(ratio.shape)
        trace = xp.sum(ops.einsum("btij,btjk->btik", inverse, ratio) * inverse, (-2, -1))
        return trace, trace / (s - trace), s * larger, s * (v - k + s)
    log_det = xp.log(positive(pivots)).sum(-1).reshape(ratio.shape[:2])
    power = xp.where(k * k + q * q > 5, xp.sqrt(((k * q) ** 2 - 4) / (k * k + q * q - 5)), 1)
    df_den = (v - (k - q + 1) / 2) * power - (k * q - 2) / 2
    return xp.exp(-log_det), xp.expm1(log_det / power), k * q, df_den
