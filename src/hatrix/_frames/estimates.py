"""Coefficients, the statistics of each model, and tests of hypotheses and nested models."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._fitting.fit import Fit
from hatrix._frames.fitted import Fitted
from hatrix._frames.hypotheses import read_hypotheses
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame, Repeated
from hatrix._inference.compare import compare as compare_fits
from hatrix._inference.describe import status_in_words
from hatrix._layouts import encode

Columns = dict[str, Any]
_STATISTICS = ["rank", "df_resid", "rss", "r2", "adj_r2", "fvalue", "df_model", "f_pvalue"]
_STATISTICS += ["loglik", "aic", "bic", "status", "df_den"]


def coefficients(fitted: Fitted, level: float) -> Columns:
    """`(..., p)` columns, with NaN for an aliased coefficient, as in R.

    In a model that lacks a level, the others may be measured from another baseline than their
    names say. There, every coefficient that is not estimable is NaN.
    """
    fit = fitted.fit
    lower, upper = fit.conf_int(level)
    values: Columns = {"estimate": fit.coef, "stderr": fit.stderr, "tvalue": fit.tvalue}
    values |= {"pvalue": fit.pvalue, "lower": lower, "upper": upper, "df": fit.df}
    if np.any(fit.status):
        present = map(fitted.sample.has_levels, fitted.design.factors.values())
        whole = math.prod(a.all(-1, keepdims=True) for a in present) > 0
        shown = ~fit.aliased & (fit.estimable | whole)
        values = {name: np.where(shown, column, np.nan) for name, column in values.items()}
    df = values.pop("df")
    return values | {"aliased": fit.aliased, "estimable": fit.estimable, "df": df}


def statistics(fitted: Fitted) -> Frame:
    fit = fitted.fit
    values = _once({"nobs": fit.nobs, "dropped": fitted.sample.dropped()} | measures(fit))
    values["status"] = statuses(values["status"])
    return fitted.frame({}, values)


def measures(fit: Fit) -> Columns:
    """`(...)` columns that describe each model."""
    return {"sigma": np.sqrt(fit.sigma2)} | {name: getattr(fit, name) for name in _STATISTICS}


def statuses(status: np.ndarray) -> Repeated:
    flags, index = encode(status, "status")
    return Repeated(list(map(status_in_words, flags)), index)


def _once(values: Columns) -> Columns:
    """`(...)` columns as `(..., 1)`: one row for each model."""
    return {name: np.asarray(column)[..., None] for name, column in values.items()}


def linear(fit: Fit, L: np.ndarray, level: float | None, value: Any = 0.0) -> Columns:
    """`(..., k)` columns for the rows of `L (..., k, p)`, with intervals if there is a `level`."""
    test = fit.contrast(L, value)
    values = {
        name: getattr(test, name) for name in ("estimate", "stderr", "df", "tvalue", "pvalue")
    }
    if level is not None:
        values["lower"], values["upper"] = fit.predict_interval(L, level=level)
    return values | {"estimable": test.estimable}


def contrast(fitted: Fitted, hypotheses: str | Sequence[str], level: float) -> Frame:
    labels, L, value = read_hypotheses(hypotheses, fitted.design.names)
    return fitted.frame(
        {"hypothesis": labels}, linear(fitted.fit, L, level, value) | {"value": value}
    )


def f_test(fitted: Fitted, hypotheses: str | Sequence[str]) -> Frame:
    labels, L, value = read_hypotheses(hypotheses, fitted.design.names)
    test = fitted.fit.f_test(L, value)
    values = {"df": test.df, "df_resid": fitted.fit.df_resid, "fvalue": test.fvalue}
    values |= {"pvalue": test.pvalue, "estimable": fitted.fit.contrast(L).estimable.all(-1)}
    values["df_den"] = test.df_den
    return fitted.frame({"hypothesis": [", ".join(labels)]}, _once(values))


def compare(one: Fitted, two: Fitted) -> Frame:
    a, b = one.sample, two.sample
    for name, own in _identity(a).items():
        if not np.array_equal(own, _identity(b)[name], equal_nan=True):
            raise ValueError(f"To be compared, models must have the same {name}.")
    test = compare_fits(one.fit, two.fit)
    both = a.fit(np.concatenate([one.X, two.X], -1))
    nested = both.rank == np.maximum(one.fit.rank, two.fit.rank)
    tests = ("fvalue", "pvalue", "lr", "lr_pvalue")
    values: Columns = {"df": test.df, "df_resid": test.df_resid}
    values |= {name: np.where(nested, getattr(test, name), np.nan) for name in tests}
    return one.frame({}, _once(values | {"nested": nested}))


def _identity(sample: Sample) -> Columns:
    return {
        "responses": sample.y,
        "groups": sample.groups.codes if sample.groups else 0,
        "weights": 1 if sample.weights is None else sample.weights,
        "offset": 0 if sample.offset is None else sample.offset,
        "complete rows. Drop those that lack a column of either before fitting": sample.used,
    }
