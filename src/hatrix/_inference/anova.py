"""Analysis of variance and covariance, from a fit alone."""

from hatrix._execution import Array, Result, static, xp
from hatrix._inference import summaries
from hatrix._inference.batch import Estimates, apply, require_fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import Hypothesis, f_tests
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
from hatrix._kernel import length


class Anova(Result):
    """An ANOVA table for each model. Arrays are `(..., terms)` unless they say otherwise."""

    terms: tuple = static()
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
    df_den: Array
    """The denominator df of each test: `df_resid` for a classical fit."""
    num_clusters: Array | None = None
    """`(...)`, for a fit with clusters."""

    _batched_like = "pvalue", 1

    def __repr__(self) -> str:
        return describe_terms(self, ("df", "sum_sq", "fvalue", "pvalue", "partial_eta2"))


def anova(fit: Estimates, terms: Terms, type: AnovaType = 2) -> Anova:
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
    return Anova(tuple(columns), *apply(fit, _table, plan=plan))


def _table(estimate: Estimate, *, plan: tuple[TermTest, ...]) -> tuple[Array | None, ...]:
    bases, ambiguous = term_bases(estimate.solution, plan)
    along, good = effects_along(estimate, bases), ~estimate.solution.failed[:, None]
    test = f_tests(estimate, Hypothesis(bases, along))
    df, residual = xp.where(good, test.df, 0), estimate.residual_length[:, None]
    ratio = (length(along) / positive(residual)) ** 2
    return (
        df,
        only(good & ~ambiguous, xp.sum(along * along, -1)),
        test.fvalue,
        test.pvalue,
        test.log_pvalue,
        only((df > 0) & (residual > 0), ratio / (1 + ratio)),
        ambiguous & good,
        summaries.df_resid(estimate),
        summaries.rss(estimate),
        test.df_den,
        summaries.num_clusters(estimate),
    )
