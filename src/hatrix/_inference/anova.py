"""Analysis of variance and covariance, from a fit alone."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hatrix._distributions import f_log_pvalue, f_pvalue
from hatrix._execution import Array, einsum
from hatrix._fitting.fit import Fit, apply, require_fit
from hatrix._inference import summaries
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import dimension, f_statistic
from hatrix._inference.numerics import only, positive
from hatrix._inference.tables import describe_terms
from hatrix._inference.terms import TermTest, plan_tests, read_terms, term_bases
from hatrix._kernel import Solution, error_tolerance, length, row_products, triangular_factor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Anova:
    """An ANOVA table for each model. Arrays are `(..., terms)` unless they say otherwise."""

    terms: tuple = dataclasses.field(metadata={"static": True})
    df: Array
    """The rank that the term adds. With 0 there is no test."""
    sum_sq: Array
    fvalue: Array
    pvalue: Array
    log_pvalue: Array
    partial_eta2: Array
    """`sum_sq / (sum_sq + rss)`."""
    ambiguous: Array
    """Where Type III has no single meaning, as with an empty cell. `df` is 0 and the rest NaN."""
    df_resid: Array
    """`(...)`."""
    rss: Array
    """`(...)`."""

    def __repr__(self) -> str:
        return describe_terms(self, ("df", "sum_sq", "fvalue", "pvalue", "partial_eta2"))


def anova(fit: Fit, terms: Mapping[Hashable, Any], type: int = 2) -> Anova:
    """An F test of each term, with degrees of freedom from each model's own ranks.

    Args:
        fit: With a robust covariance, F is the Wald statistic for the same hypotheses.
        terms: Names and their columns, as `{"a": [1, 2], "x": [3], "a:x": [4, 5]}`. A name lists
            its factors, joined by colons or as a tuple. Columns in no term stay in every model.
        type: 1 adds the terms in order. 2 adds each to all that do not contain it. 3 adds each to
            all the others, which tests main effects only if factors have sum-to-zero coding.

    Examples:
        >>> import hatrix as hx
        >>> X = hx.add_intercept([[0], [0], [0], [1], [1], [1]])
        >>> hx.anova(hx.ols(X, [1, 3, 2, 5, 4, 7]), {"group": [1]}).fvalue.round(6)
        array([10.])
    """
    p = require_fit(fit).num_columns
    columns = read_terms(terms, p)
    plan = plan_tests(columns, p, type)
    return Anova(tuple(columns), *apply(fit, _table, scratch=_scratch(fit, plan), plan=plan))


def _scratch(fit: Fit, plan: tuple[TermTest, ...]) -> int:
    own_designs = fit._state.solution.inverse.size > fit.num_columns**2
    return 16 * len(plan) * fit.num_columns * (fit.num_columns if own_designs else 1)


def effects_along(solution: Solution, bases: jax.Array) -> jax.Array:
    """`(b, terms, width)`: the response's coordinates in each term's basis, over `scale`.

    The stored effects leave out the mean, which may dwarf them. It is added back only for a term
    whose base does not span the constant.
    """
    whole = row_products(
        triangular_factor(solution), solution.finite_coef / solution.scale[:, None]
    )
    about = einsum("btkp,bp->btk", bases, solution.effects)
    mean = einsum("btkp,bp->btk", bases, whole - solution.effects)
    noise = 16 * error_tolerance(whole.dtype) * length(whole)[:, None]
    return about + jnp.where(
        (length(mean) > noise)[..., None] & solution.centered[:, None, None], mean, 0
    )


def _table(state: Estimate, *, plan: tuple[TermTest, ...]) -> tuple[jax.Array, ...]:
    solution = state.solution
    bases, ambiguous = term_bases(solution, plan)
    along, good = effects_along(solution, bases), ~solution.failed[:, None]
    F = jax.vmap(f_statistic, (None, 1, 1), 1)(state, bases, along)
    df, df_resid = jnp.where(good, dimension(bases), 0), state.df[:, None]
    squares, scale = jnp.sum(along * along, -1), solution.scale[:, None]
    both = squares + solution.rss[:, None]
    return (
        df,
        only(good & ~ambiguous, squares * scale * scale),
        F,
        f_pvalue(F, df, df_resid),
        f_log_pvalue(F, df, df_resid),
        only((df > 0) & (both > 0) & (solution.rss[:, None] > 0), squares / positive(both)),
        ambiguous & good,
        state.df,
        summaries.rss(state),
    )
