"""Results for each row: predictions at new ones, and diagnostics of the fitted ones."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from hatrix._execution import choice, require_memory
from hatrix._fitting.fit import Fit
from hatrix._fitting.mixed import MixedFit
from hatrix._frames import components
from hatrix._frames.estimates import Columns
from hatrix._frames.fitted import Fitted, tidy
from hatrix._frames.sample import read_numbers, read_offset
from hatrix._frames.table import Frame, Table

Interval: TypeAlias = Literal["mean", "observation"]


def _by_row(
    fit: Fit, codes: np.ndarray | None, function: Callable[..., tuple], X: np.ndarray, *rows: Any
) -> list[np.ndarray]:
    """`function(fit, X, *rows)` in chunks. With `codes`, each row goes to its own group's model."""
    if isinstance(fit, MixedFit):  # no row needs a copy of the random effects
        fit = MixedFit(
            fit._estimate, fit._dtype, fit.ginv, fit.cov_type, _one_variance=fit._one_variance
        )
    m, p = X.shape
    batch = fit.shape if codes is None else fit.shape[:-1]
    models = math.prod(batch)
    require_memory(64 * models * m, f"{m:,} rows for each of {models:,} models", "Take fewer.")
    # Each row takes a copy of its group's fit, so a chunk holds about 2²² numbers.
    held = sum(math.prod(leaf.shape[len(fit.shape) :]) for leaf in jax.tree.leaves(fit))
    size = max((1 << 22) // (models * (p if codes is None else held)), 1)
    parts: list[Any] = []
    for chunk in (slice(start, start + size) for start in range(0, max(m, 1), size)):
        given = [a[chunk] for a in (X, *rows)]
        if codes is None:
            parts.append(function(fit, *given))
        else:
            own = fit[..., codes[chunk]]
            parts.append([a[..., 0] for a in function(own, *(a[:, None] for a in given))])
    return [np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)]


def _mean(fit: Fit, X: np.ndarray) -> tuple:
    return (fit.predict(X),)


def _new_rows(fitted: Fitted, table: Table, offset: Any) -> tuple[np.ndarray, Any, Any]:
    """The design, offset and group codes of new rows. There are no codes without the by columns."""
    fitted.require_every_effect("A prediction")
    design, groups = fitted.design, fitted.sample.groups
    X, known = (
        design.at(table),
        read_offset(table, _source(fitted, "offset", offset), design.formula),
    )
    codes = None
    if groups and any(name in table.names for name in groups.labels):
        codes = groups.match(table)
        X[codes < 0] = np.nan
    return X, 0 if known is None else known, codes


def _source(fitted: Fitted, role: str, given: Any) -> Any:
    if given is not None or role not in fitted.sources:
        return given
    if fitted.sources[role] is None:
        raise ValueError(f"The model was given values for its {role}, so pass {role}= here too.")
    return fitted.sources[role]


def predict(fitted: Fitted, new_data: Frame, offset: Any, random_effects: bool) -> np.ndarray:
    table = Table(new_data, "new_data")
    X, known, codes = _new_rows(fitted, table, offset)
    mean = _by_row(fitted.fit, codes, _mean, X)[0] + known
    return mean + components.at_new_rows(fitted, table, codes) if random_effects else mean


def predictions(
    fitted: Fitted, new_data: Frame, kind: Interval, level: float, weights: Any, offset: Any
) -> Frame:
    choice("kind", kind, get_args(Interval))
    table, groups = Table(new_data, "new_data"), fitted.sample.groups
    X, known, codes = _new_rows(fitted, table, offset)
    given = _source(fitted, "weights", weights) if kind == "observation" else None
    precisions = np.ones(table.size) if given is None else read_numbers(table, given, "weights")

    def compute(fit: Fit, X: np.ndarray, weights: np.ndarray) -> tuple:
        test = fit.contrast(X)
        return test.estimate, test.stderr, *fit.predict_interval(X, kind, level, weights=weights)

    estimate, stderr, lower, upper = _by_row(fitted.fit, codes, compute, X, precisions)
    values = {"estimate": estimate + known, "stderr": stderr}
    values |= {"lower": lower + known, "upper": upper + known}
    values["estimable"] = ~np.isnan(values["estimate"])
    labels = fitted.group_labels()
    if groups and codes is not None:
        labels = {name: table.frame.get_column(name) for name in groups.labels}
    # A dict has no library of its own.
    writer = fitted.writer._replace(row_index=None) if isinstance(new_data, dict) else table.writer
    responses = fitted.response_labels(estimate.ndim)
    return tidy(writer, estimate.shape, labels, responses, values, aligned=True)


def diagnostics(fitted: Fitted, dfbetas: bool = False) -> Columns:
    """`([k], n)` columns. A row of weight 0 has a fitted value and a residual, as in R."""
    sample, codes = fitted.sample, fitted.sample.groups.codes if fitted.sample.groups else None
    if dfbetas:
        fitted.require_every_effect("dfbetas")
        fitted.require_independent("dfbetas", "Refit without the rows in question.")
    used, known = sample.used.reshape(sample.y.shape), 0 if sample.offset is None else sample.offset
    if sample.absorbed:
        coef = np.asarray(fitted.fit.coef)
        fit = coef @ fitted.X.T if codes is None else np.vecdot(coef[..., codes, :], fitted.X)
        residual = sample.less_absorbed(sample.y - known - fit)
        return {"fitted": sample.y - residual, "residual": residual, "used": used}
    mean = _by_row(fitted.fit, codes, _mean, fitted.X)[0] + known
    if sample.errors:
        population = np.where(used, mean, np.nan)
        mean = population + components.at_fitted_rows(fitted)
        return {"fitted": mean, "residual": sample.y - mean, "population": population, "used": used}
    shown = used | (False if sample.weights is None else sample.weights == 0)
    mean = np.where(shown & ~np.isnan(sample.y) & (codes is None or codes >= 0), mean, np.nan)
    *measures, (_, each) = vars(sample.influence(fitted.X, fitted.fit)).items()
    values = {"fitted": mean, "residual": sample.y - mean} | dict(measures)
    if dfbetas:
        values |= {f"dfbetas[{name}]": each[..., j] for j, name in enumerate(fitted.design.names)}
    return values | {"used": used}


def diagnostics_frame(fitted: Fitted, dfbetas: bool) -> Frame:
    sample = fitted.sample
    labels = sample.groups.columns if sample.groups else {}
    parts = labels, fitted.response_labels(2), diagnostics(fitted, dfbetas)
    return tidy(fitted.writer, sample.y.shape, *parts, aligned=True)
