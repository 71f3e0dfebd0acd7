"""Coefficients, the statistics of each model, and tests of hypotheses and nested models."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hatrix._distributions import t_critical
from hatrix._execution import data, execute
from hatrix._fitting.fit import Fit
from hatrix._frames.fitted import Fitted
from hatrix._frames.hypotheses import read_hypotheses
from hatrix._frames.table import Frame, Repeated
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
    values = once({"nobs": fit.nobs, "dropped": fitted.sample.dropped()} | measures(fit))
    if fitted.sample.absorbed:
        values |= once({"within_r2": fit.within_r2})
    if fitted.sample.errors:  # sums of squares of whitened rows would pass for those of the data
        values = {name: a for name, a in values.items() if name not in ("rss", "r2", "adj_r2")}
        values |= once({"loglik": loglik(fit)})
    values["status"] = statuses(values["status"])
    return fitted.frame({}, values)


def loglik(fit: Fit) -> Any:
    """The one that was maximised."""
    return fit.loglik_reml if fit.cov_type == "reml" else fit.loglik


def measures(fit: Fit) -> Columns:
    """`(...)` columns that describe each model."""
    return {"sigma": np.sqrt(fit.sigma2)} | {name: getattr(fit, name) for name in _STATISTICS}


def statuses(status: np.ndarray) -> Repeated:
    flags, index = encode(status, "status")
    return Repeated(list(map(status_in_words, flags)), index)


def once(values: Columns) -> Columns:
    """`(...)` columns as `(..., 1)`: one row for each model."""
    return {name: np.asarray(column)[..., None] for name, column in values.items()}


def linear(
    fit: Fit, L: np.ndarray, level: float | None, value: Any = 0.0, last: str = "estimable"
) -> Columns:
    """`(..., k)` columns for the rows of `L (..., k, p)`, with intervals if there is a `level`."""
    test, fields = fit.contrast(L, value), ("estimate", "stderr", "df", "tvalue", "pvalue")
    values = {name: getattr(test, name) for name in fields}
    if level is not None:
        require_level(level)
        margin = elementwise(t_critical, 1 - level, test.df) * test.stderr
        values["lower"], values["upper"] = test.estimate - margin, test.estimate + margin
    return values | {last: getattr(test, last)}


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")


def elementwise(function: Callable, *arguments: Any) -> np.ndarray:
    return execute(function, *(data(np.asarray(a), 0, np.dtype(float)) for a in arguments))


def contrast(fitted: Fitted, hypotheses: str | Sequence[str], level: float) -> Frame:
    labels, L, value = read_hypotheses(hypotheses, fitted.design.names)
    return fitted.frame(
        {"hypothesis": labels}, linear(fitted.fit, L, level, value) | {"value": value}
    )


def f_test(fitted: Fitted, hypotheses: str | Sequence[str]) -> Frame:
    labels, L, value = read_hypotheses(hypotheses, fitted.design.names)
    test = fitted.fit.f_test(L, value)
    values = {"df": test.df, "df_resid": fitted.fit.df_resid, "fvalue": test.fvalue}
    values |= {
        "pvalue": test.pvalue,
        "estimable": np.asarray(fitted.fit.contrast(L).estimable.all(-1)),
    }
    values["df_den"] = test.df_den
    return fitted.frame({"hypothesis": [", ".join(labels)]}, once(values))
