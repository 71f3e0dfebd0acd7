"""ANOVA and MANOVA tables that do not depend on how the formula codes its factors.

Types I and II compare the spans of sets of terms, which no coding changes, provided that a term
does not leave part of its span to another that it does not contain (as in `0 + a + b`). Type III
also needs contrasts that sum to zero over the levels that each model has.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hatrix._execution import choice
from hatrix._frames.design import Product
from hatrix._frames.fitted import Fitted, tidy
from hatrix._frames.formula import Term
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame, Repeated
from hatrix._inference.anova import anova as anova_of_fit
from hatrix._inference.manova import ManovaTest
from hatrix._inference.manova import manova as manova_of_rows
from hatrix._inference.terms import AnovaType

NOTES = (
    "",
    "aliased",
    "no unique Type III test: a cell is empty",
    "no error estimate",
    "no unique Type III test: the columns of an interaction span it too",
    "not fitted",
)


def anova(fitted: Fitted, type: AnovaType) -> Frame:
    blocks, terms = _terms(fitted, type)
    fit = fitted.fit
    fills = dict.fromkeys(("df", "sum_sq", "fvalue", "pvalue", "partial_eta2", "df_den"), np.nan)
    fills |= {"df": 0, "ambiguous": False}
    values = {name: np.full((*fit.shape, len(terms) + 1), fill) for name, fill in fills.items()}
    for chosen, sample, X in _recoded(fitted, fitted.sample, blocks, type):
        table = anova_of_fit(fit if X is fitted.X else sample.fit(X), terms, type)
        for name, column in values.items():
            column[..., :-1][chosen] = getattr(table, name)
    values["df"][..., -1], values["sum_sq"][..., -1] = fit.df_resid, fit.rss
    if fitted.sample.errors:  # each term is measured against its own error
        explained = values["fvalue"] * values["df"]
        values["partial_eta2"] = explained / (explained + values["df_den"])
    failed = np.isnan(np.asarray(fit.rss))
    notes = _notes(values, failed, _empty_cells(fitted, fitted.sample, [*terms, ()]))
    notes.positions[..., -1] = np.where(failed, len(NOTES) - 1, 0)
    df_den = values.pop("df_den")
    last = {"note": notes, "df_den": np.where(np.isnan(values["pvalue"]), np.nan, df_den)}
    return fitted.frame({"term": [*map(":".join, terms), "Residuals"]}, values | last)


def manova(fitted: Fitted, type: AnovaType, test: ManovaTest) -> Frame:
    sample = fitted.sample
    fitted.require_independent("manova", "Use anova, which tests each response.")
    fitted.require_every_effect("manova")
    if sample.y.ndim == 1 or sample.robust.kind != "classical":
        raise ValueError(
            'manova needs several responses, as in "y1 + y2 ~ x", and cov="classical".'
        )
    if sample.weights is not None and sample.weights.ndim > 1:
        raise ValueError("manova needs the same weights for every response, but got a matrix.")
    blocks, terms = _terms(fitted, type)
    jointly = sample.jointly()
    ((_, _, X),) = _recoded(fitted, jointly, blocks, type)
    rows = jointly.rows_by_model(len(sample.y) + X.shape[-1])
    Y = sample.y if sample.offset is None else sample.y - sample.offset
    weights = (rows >= 0) * (1 if sample.weights is None else sample.weights[rows])
    Y, weights = np.moveaxis(Y[:, rows], 0, -2), np.where(rows >= 0, weights, 0)
    table = manova_of_rows(X[rows], Y, terms, type, test=test, weights=weights)
    fields = ("df", "statistic", "fvalue", "df_num", "df_den", "pvalue", "ambiguous")
    values = {name: getattr(table, name) for name in fields}
    nobs = jointly.tally()[0]
    notes = _notes(values, nobs[..., 0] == 0, _empty_cells(fitted, jointly, list(terms))[0])
    values |= {"nobs": nobs, "note": notes}
    term = Repeated(list(map(":".join, terms)), np.arange(len(terms)))
    return tidy(fitted.writer, table.df.shape, fitted.group_labels(), {"term": term}, values)


def _notes(values: dict[str, Any], failed: np.ndarray, empty: np.ndarray) -> Repeated:
    """Why each term has no test. This takes `ambiguous` out of the values."""
    ambiguous = values.pop("ambiguous")
    reasons = [failed[..., None], ambiguous & empty, ambiguous, values["df"] == 0]
    return Repeated(NOTES, np.select([*reasons, np.isnan(values["pvalue"])], [5, 2, 4, 1, 3]))


def _empty_cells(fitted: Fitted, sample: Sample, terms: list[Term]) -> np.ndarray:
    """`(..., terms)`: whether each model lacks a cell of an interaction that contains the term."""
    factors = fitted.design.factors
    empty = np.zeros((*sample.tally().shape[:-1], len(terms)), bool)
    for term in terms:
        crossed = [factors[name] for name in term if name in factors]
        if len(crossed) > 1:
            filled = sample.has_levels(*crossed).sum(-1)
            lacks = filled < math.prod(sample.has_levels(factor).sum(-1) for factor in crossed)
            empty |= np.asarray(lacks)[..., None] & [set(other) < set(term) for other in terms]
    return empty


def _terms(fitted: Fitted, type: AnovaType) -> tuple[dict[Term, list[Product]], dict[Any, Any]]:
    """The blocks of each term, and the columns of each but the intercept."""
    choice("type", type, (1, 2, 3))
    blocks = fitted.design.code_terms(share=False)
    ends = np.cumsum([0, *map(fitted.design.width, blocks.values())]).tolist()
    terms = {term: slice(*ends[i : i + 2]) for i, term in enumerate(blocks) if term}
    if not terms:
        raise ValueError(f"{fitted.formula!r} has no term to test besides the intercept.")
    return blocks, terms


def _recoded(
    fitted: Fitted, sample: Sample, blocks: dict[Term, list[Product]], type: AnovaType
) -> Iterator[tuple[Any, Sample, np.ndarray]]:
    """An index of responses that share a design for these tests, their sample, and that design."""
    design = fitted.design
    crossed = [name for name in design.factors if any(name in t and len(t) > 1 for t in blocks)]
    if type != 3 or not crossed:
        same = blocks == design.blocks
        yield ..., sample, fitted.X if same else design.matrix(design.values, sample.size, blocks)
        return
    present = {name: sample.has_levels(design.factors[name]) for name in crossed}
    patterns = np.concatenate(list(present.values()), -1)
    patterns = patterns.reshape(len(patterns) if sample.y.ndim > 1 else 1, -1)
    _, firsts, which = np.unique(patterns, axis=0, return_index=True, return_inverse=True)
    for i, first in enumerate(firsts):

        def columns(name: str, reduced: bool, first: Any = first) -> Sequence[np.ndarray]:
            if not reduced or name not in present:
                return design.columns(design.values, name, reduced)
            has = present[name][first] if sample.y.ndim > 1 else present[name]
            has = has[sample.groups.codes] if sample.groups else has
            return _sum_coded(design.factors[name].codes, has)

        chosen = ... if len(firsts) == 1 else np.flatnonzero(which == i)
        yield chosen, sample.of_responses(chosen), design.multiply(columns, sample.size, blocks)


def _sum_coded(codes: np.ndarray, present: np.ndarray) -> list[np.ndarray]:
    """Each level against the last that is `present ([n], levels)`. An absent one gives zeros."""
    k = present.shape[-1]
    last = codes == k - 1 - np.argmax(present[..., ::-1], -1)
    return [1.0 * (codes == j) - (last & present[..., j]) for j in range(max(k - 1, 1))]
