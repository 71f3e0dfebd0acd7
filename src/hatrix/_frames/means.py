"""Estimated marginal means and their pairwise differences.

A marginal mean averages the predictions over the levels of the other factors with equal weights,
with each covariate at its mean. Each column of the design is a product of variables, and these
vary independently over that grid, so its average is the product of theirs: no grid is built.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from hatrix._distributions import tukey_critical, tukey_pvalue
from hatrix._execution import data, execute, require_memory
from hatrix._frames.design import Design
from hatrix._frames.estimates import Columns, linear
from hatrix._frames.expressions import Expression, Numbers
from hatrix._frames.extras import pd
from hatrix._frames.fitted import Fitted, free_name
from hatrix._frames.sample import as_names, pad, padded_size
from hatrix._frames.table import Frame, as_numbers, as_series, is_quantity, unknown

Names = str | Sequence[str]


class Cells(NamedTuple):
    """Every combination of some levels. The first factor varies fastest, and those of `by` last."""

    labels: dict[str, list[Any]]
    L: np.ndarray
    """`(..., cells, p)`."""
    family: np.ndarray
    """`(..., 1)`: how many combinations of the compared factors each model has levels for."""
    compared: list[str]
    size: int
    """How many cells share each level of `by`."""

    @property
    def names(self) -> list[str]:
        """The levels of the compared factors in each cell."""
        compared = zip(*(self.labels[name] for name in self.compared), strict=True)
        return [" ".join(map(str, levels)) for levels in compared]


def means(
    fitted: Fitted, factor: Names, by: Names | None, at: Mapping | None, level: float
) -> tuple[Cells, Columns]:
    cells, sample = _cells(fitted, factor, by, at or {}), fitted.sample
    values = linear(fitted.fit, cells.L, level)
    offset = 0 if sample.offset is None else sample.mean(sample.offset)
    return cells, {
        "estimate": values["estimate"] + offset,
        "stderr": values["stderr"],
        "df": np.asarray(fitted.fit.df_resid)[..., None],
        "lower": values["lower"] + offset,
        "upper": values["upper"] + offset,
        "estimable": values["estimable"],
    }


def pairs(
    fitted: Fitted, factor: Names, by: Names | None, at: Mapping | None, level: float
) -> Frame:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
    cells, fit = _cells(fitted, factor, by, at or {}), fitted.fit
    if cells.size < 2:
        raise ValueError(f"{', '.join(cells.compared)} has one level, so there are no pairs.")
    count = cells.L.shape[-2] * (cells.size - 1) // 2
    each = 24 * fit.num_columns * math.prod(cells.L.shape[:-2]) + 256 * math.prod(fit.shape)
    require_memory(count * each, f"{count:,} pairs for each model", "Compare fewer levels.")
    starts = np.arange(0, cells.L.shape[-2], cells.size)[:, None]
    first, second = ((starts + index).ravel() for index in np.triu_indices(cells.size, 1))
    values = linear(fit, cells.L[..., first, :] - cells.L[..., second, :], None)
    pvalue, critical = _tukey(values["tvalue"], cells.family, fit.df_resid, 1 - level)

    names = cells.names
    within = {
        free_name(name, {"contrast"}): [levels[i] for i in first]
        for name, levels in cells.labels.items()
        if name not in cells.compared
    }
    contrasts = [f"{names[i]} - {names[j]}" for i, j in zip(first, second, strict=True)]
    estimate, stderr = values["estimate"], values["stderr"]
    return fitted.frame(
        within | {"contrast": contrasts},
        {
            "estimate": estimate,
            "stderr": stderr,
            "df": np.asarray(fit.df_resid)[..., None],
            "tvalue": values["tvalue"],
            "pvalue": pvalue,
            "lower": estimate - critical * stderr,
            "upper": estimate + critical * stderr,
            "unadjusted_pvalue": values["pvalue"],
            "estimable": values["estimable"],
        },
    )


def _tukey(t: np.ndarray, family: np.ndarray, df: Any, alpha: float) -> tuple[np.ndarray, ...]:
    """p-values `(..., m)` and critical values of |t|. Each family size is one call."""
    df, family = (np.broadcast_to(a, t.shape) for a in (np.asarray(df)[..., None], family))
    pvalue, critical = np.full((2, *t.shape), np.nan)
    for k in np.unique(family[family > 1]):
        chosen = family == k
        distinct, index = np.unique(df[chosen], return_inverse=True)
        pvalue[chosen] = _elementwise(tukey_pvalue, np.sqrt(2) * abs(t[chosen]), k, df[chosen])
        q = _elementwise(tukey_critical, np.full(len(distinct), alpha), k, distinct)
        critical[chosen] = q[index] / np.sqrt(2)
    return pvalue, critical


def _elementwise(function: Any, x: np.ndarray, k: int, df: np.ndarray) -> np.ndarray:
    size = padded_size(len(x), 64) if len(x) < 1 << 16 else len(x)
    operands = (
        data(np.asarray(a), 0, np.dtype(float)) for a in (pad(x, size, 0.5), k, pad(df, size, 1))
    )
    return execute(function, *operands, scratch=256)[: len(x)]


def _cells(fitted: Fitted, factor: Names, by: Names | None, at: Mapping[str, Any]) -> Cells:
    design, sample = fitted.design, fitted.sample
    compared = {_factor_named(design, name): name for name in as_names(factor, "factor")}
    within = {_factor_named(design, name): name for name in as_names(by, "by")}
    if not compared or compared.keys() & within.keys():
        raise ValueError("Name at least one factor to compare, and none both there and in by.")
    _require_independent(design)
    shown = compared | within
    sizes = {name: len(design.factors[name].levels) for name in shown}
    count = math.prod(sizes.values())
    require_memory(8 * count * len(design.names), f"{count:,} means", "Name fewer factors.")
    codes = dict(
        zip(shown, np.unravel_index(np.arange(count), [*sizes.values()], "F"), strict=True)
    )
    present = {name: sample.has_levels(values) for name, values in design.factors.items()}
    batch = sample.tally().shape[:-1]
    covariates = _covariates(fitted, at, batch)

    def columns(name: str, reduced: bool) -> Sequence[np.ndarray]:
        if name in covariates:
            return covariates[name]
        matrix = design.coding(name, reduced).matrix
        if name in shown:
            return list(matrix[:, codes[name]])
        weights = present[name] / np.maximum(present[name].sum(-1, keepdims=True), 1)
        return [(weights @ column)[..., None] for column in matrix]

    return Cells(
        {label: design.factors[name].levels[codes[name]].tolist() for name, label in shown.items()},
        design.multiply(columns, (*batch, count)),
        np.prod([present[name].sum(-1, keepdims=True) for name in compared], 0),
        list(compared.values()),
        math.prod(sizes[name] for name in compared),
    )


def _covariates(
    fitted: Fitted, at: Mapping[str, Any], batch: tuple[int, ...]
) -> dict[str, list[np.ndarray]]:
    """The columns `(..., 1)` of each covariate, with the data that it reads at their means."""
    design, sample = fitted.design, fitted.sample
    expressions = [e for name, e in design.formula.variables.items() if name not in design.factors]
    read = {column: design.data[column] for e in expressions for column in e.columns}
    settings = {}
    for name, value in at.items():
        if name not in read:
            raise unknown("covariate", name, read, "the model")
        if np.ndim(value):
            raise ValueError(
                f"at takes one value for each covariate, but got several for {name!r}."
            )
        settings[name] = as_series([value] * math.prod(batch))
    for name, column in read.items():
        if name not in at and column.dtype.kind not in "mM" and is_quantity(column):
            settings[name] = pd.Series(sample.mean(as_numbers(column, name)).ravel())

    def columns(expression: Expression) -> list[np.ndarray]:
        if settings.keys() >= set(expression.columns):
            value = cast(Numbers, design.evaluate(expression, settings))
            return [column.reshape(*batch, 1) for column in value.columns]
        lacking = [name for name in expression.columns if name not in settings]
        if at.keys() & set(expression.columns):
            raise ValueError(f"To evaluate {expression.name}, give {lacking[0]!r} in at too.")
        # Dates and text have no numeric mean, so what is made of them is averaged instead.
        return list(map(sample.mean, cast(Numbers, design.values[expression.name]).columns))

    return {expression.name: columns(expression) for expression in expressions}


def _factor_named(design: Design, name: str) -> str:
    """`block` also names `C(block)`."""
    variables = design.formula.variables
    found = [f for f in design.factors if name == f or variables[f].columns == [name]]
    if found:
        return found[0]
    if any(name in (v.name, *v.columns) for v in variables.values()):
        raise ValueError(f"{name!r} is a covariate. To make it a factor, fit it as C({name}).")
    raise unknown("factor", name, design.factors, "the model")


def _require_independent(design: Design) -> None:
    variables = design.formula.variables
    for name in design.factors:
        for other in variables.values():
            if other.name != name and set(other.columns) & set(variables[name].columns):
                raise ValueError(
                    f"{name} and {other.name} read the same column, so one cannot vary while the "
                    "other is held fixed, and marginal means are undefined. Use predictions."
                )
