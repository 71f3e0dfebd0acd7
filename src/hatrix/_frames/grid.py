"""The linear functions of the coefficients that are marginal means, or marginal slopes.

A marginal mean averages the predictions over a grid of the variables that it does not name. Each
column of the design is a product of variables, and the axes of the grid vary independently, so its
average is the product of their averages: the grid itself is never built.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatrix._execution import require_memory
from hatrix._frames import axes
from hatrix._frames.design import Design, Product
from hatrix._frames.expressions import Expression
from hatrix._frames.extras import pd
from hatrix._frames.fitted import Fitted
from hatrix._frames.groups import determines
from hatrix._frames.responses import from_formula
from hatrix._frames.sample import as_names
from hatrix._frames.table import factorize, unknown

Names = str | Sequence[str]


class Cells(NamedTuple):
    """Combinations of levels. The first factor varies fastest, and those of `by` last."""

    labels: dict[str, list[Any]]
    L: np.ndarray
    """`(..., cells, p)`."""
    offset: np.ndarray
    """`(..., cells)`: what is added to Lβ."""
    present: np.ndarray
    """`(..., cells)`: whether each model has the levels of each cell."""
    compared: list[str]
    families: list[np.ndarray]
    """The cells that share each level of `by`."""
    slopes: bool

    @property
    def within(self) -> list[str]:
        return [name for name in self.labels if name not in self.compared]

    @property
    def names(self) -> list[str]:
        """The levels of the compared factors in each cell."""
        compared = zip(*(self.labels[name] for name in self.compared), strict=True)
        return [" ".join(map(str, levels)) for levels in compared]


def build_cells(
    fitted: Fitted,
    factor: Names | None,
    by: Names | None,
    at: Mapping[str, Any] | None,
    var: str | None = None,
) -> Cells:
    """The means in each cell or, given `var`, their slopes in that column."""
    design, parents = fitted.design, axes.nesting(fitted)
    settings = _read_at(fitted, at or {})
    compared = {variable_named(design, name): name for name in as_names(factor, "factor")}
    within = {variable_named(design, name): name for name in as_names(by, "by")}
    if (not compared and var is None) or compared.keys() & within.keys():
        raise ValueError("Name at least one factor to compare, and none both there and in by.")
    for named in (within, compared):  # a nested level means nothing without its parent
        for parent in [p for name in named for p in parents.get(name, [])]:
            if parent not in compared | within:
                named[parent] = design.formula.variables[parent].columns[0]
    shown = compared | within
    for name in [name for name in shown if name not in design.factors and name not in settings]:
        settings[name] = _both_values(fitted, name)
    # An offset is held at its mean, unless it reads a column that is being set or varied.
    offsets = [e for e in design.formula.offsets if {*settings, var} & set(e.columns)]
    grid = _axes(fitted, parents, settings, offsets, var)
    if var is not None and fitted.sample.absorbed:
        require_unabsorbed(fitted, var, f"A slope in {var}")

    # Each axis has some combinations of the shown variables, and a cell takes one from each axis.
    parts = [_combinations(axis, shown) for axis in grid]
    sizes = [weights.shape[-2] for _, weights, _ in parts]
    shape = (*fitted.sample.tally().shape[:-1], math.prod(sizes))
    what = f"{shape[-1]:,} means for each model"
    require_memory(24 * math.prod(shape) * len(design.names), what, "Name fewer factors.")
    picks = axes.crossing(sizes)
    codes: dict[str, np.ndarray] = {}
    ranks, labels = {}, {}
    for (own, _, _), pick in zip(parts, picks, strict=True):
        codes |= {name: column[pick] for name, column in own.items()}
    for name in shown:
        listed = name in design.factors and name in settings
        ranks[name] = pd.Index(settings[name]).get_indexer(codes[name]) if listed else codes[name]
    order = np.lexsort([np.zeros(shape[-1]), *ranks.values()])
    for name, label in shown.items():
        values = design.factors[name].levels if name in design.factors else settings[name]
        labels[label] = values.take(codes[name][order]).tolist()
    picks = picks[:, order]
    moving = [axis for axis in grid if var in axis.codes and var not in design.factors]

    def average(block: Product) -> np.ndarray:
        """`(..., cells, columns)`. The first variable varies fastest, as in the design."""
        widths = [design.width([(part,)]) if part[0] in design.values else 1 for part in block]
        flat = not any(name in axis.variables for axis in moving for name, _ in block)
        result = np.full((*shape, *widths[::-1]), float(var is None or not flat))
        for axis, (_, weights, _), pick in zip(grid, parts, picks, strict=True):
            mine = [part[0] in axis.variables for part in block[::-1]]
            if any(mine):
                mean = weights @ axis.products(tuple(itertools.compress(block[::-1], mine)))
                spread = np.where(mine, widths[::-1], 1)
                result *= mean[..., pick, :].reshape(*mean.shape[:-2], len(pick), *spread)
        return result.reshape(*shape, -1)

    L = np.concatenate(list(map(average, itertools.chain(*design.blocks.values()))), -1)
    present, offset = np.ones(shape, bool), np.zeros(shape)
    for (_, _, has), pick in zip(parts, picks, strict=True):
        present &= has[..., pick]
    if var is not None and np.any(fitted.fit.aliased):
        L = _within_rows(L, fitted.X[fitted.sample.used.any(0)])
    L[~present] = np.nan
    for expression in offsets:
        offset += average(((expression.name, False),))[..., 0]
    if fitted.sample.offset is not None and var is None:
        varied = from_formula(offsets, design.data, "offset")[0].sum(0)
        offset += fitted.sample.mean(fitted.sample.offset - varied)
    changes = np.any([np.diff(ranks[name][order]) for name in within], 0)
    families = np.split(np.arange(shape[-1]), np.flatnonzero(changes) + 1)
    return Cells(labels, L, offset, present, list(compared.values()), families, var is not None)


def require_unabsorbed(fitted: Fitted, name: str, what: str) -> None:
    """Refuse a variable that cannot change while the absorbed levels stay the same."""
    design, rows = fitted.design, fitted.sample.used.any(0)
    variable = variable_named(design, name)
    if variable in design.factors:
        columns, own = design.formula.variables[variable].columns, design.factors[variable].codes
    else:
        columns, own = [variable], factorize(design.data[variable])[0]
    read = {c for factor in design.formula.absorbed for e in factor for c in e.columns}
    absorbed = fitted.sample.absorbed.values()
    if read & set(columns) or any(determines(codes[rows], own[rows]) for codes in absorbed):
        fitted.require_every_effect(what)


def _within_rows(L: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Slopes without the part of their rounding that lies in the null space of X.

    A difference quotient is good to about 1e-10, and that much would make it not estimable.
    """
    X = X[np.isfinite(X).all(1)]
    scale = np.where(X.any(0), np.linalg.norm(X, axis=0), 1)
    _, singular, vectors = np.linalg.svd(np.linalg.qr(X / scale, "r"))
    null = vectors[np.count_nonzero(singular > 1e-13) :]
    rows = (L / scale).reshape(-1, len(scale))
    supports, which = np.unique(rows != 0, axis=0, return_inverse=True)
    for i, support in enumerate(supports):  # a 0 is exact, and stays
        _, singular, vectors = np.linalg.svd(null * support, full_matrices=False)
        basis, own = vectors[singular > 1e-8] * support, rows[which.ravel() == i]
        stray = own @ basis.T @ basis
        small = np.linalg.norm(stray, axis=1) < 1e-7 * np.linalg.norm(own, axis=1)
        rows[which.ravel() == i] = np.where(small[:, None], own - stray, own)
    return rows.reshape(L.shape) * scale


def _combinations(
    axis: axes.Axis, shown: Mapping[str, str]
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Codes `(s,)` of the shown variables, weights `(..., s, m)`, and which each model has."""
    names = [name for name in axis.codes if name in shown]
    m = axis.weights.shape[-1]
    points = np.array([np.zeros(m, int), *(axis.codes[name] for name in names)])
    distinct, which = np.unique(points, axis=1, return_inverse=True)
    member = which.ravel() == np.arange(distinct.shape[1])[:, None]
    weights = np.where(member, axis.weights[..., None, :], 0)
    has = np.asarray((weights > 0).any(-1))
    weights /= np.where(has, weights.sum(-1), 1)[..., None]
    kept = has.reshape(-1, has.shape[-1]).any(0) | (not names)
    codes = dict(zip(names, distinct[1:, kept], strict=True))
    return codes, weights[..., kept, :], has[..., kept]


def _axes(
    fitted: Fitted,
    parents: Mapping[str, list[str]],
    settings: Mapping[str, Any],
    offsets: list[Expression],
    var: str | None,
) -> list[axes.Axis]:
    design, covariates = fitted.design, [*_covariates(fitted.design), *offsets]
    if var is not None:
        columns = [column for e in covariates for column in e.columns]
        if var not in columns:
            raise unknown("covariate", var, dict.fromkeys(columns), "the model")
        if not axes.is_numeric(fitted, var, covariates):
            raise ValueError(f"The formula does not use {var!r} as a number, so it has no slope.")
    families = axes.connected([name, *parents[name]] for name in parents)
    variables = design.formula.variables
    for family in families:
        for name, other in itertools.product(family, variables.values()):
            if other.name not in family and set(other.columns) & set(variables[name].columns):
                raise ValueError(
                    f"{name} and {other.name} read the same column, so one cannot vary while the "
                    "other is held fixed, and marginal means are undefined. Use predictions."
                )
    grid = [axes.factor_axis(fitted, {f: parents[f] for f in fs}, settings) for fs in families]
    for columns in axes.connected(e.columns for e in covariates):
        expressions = [e for e in covariates if e.columns[0] in columns]
        grid.append(axes.covariate_axis(fitted, expressions, settings, var))
    return grid


def _covariates(design: Design) -> list[Expression]:
    return [e for name, e in design.formula.variables.items() if name not in design.factors]


def _read_at(fitted: Fitted, at: Mapping[str, Any]) -> dict[str, Any]:
    """The codes of the chosen levels of each factor, and a series for each column."""
    settings = {}
    for label, given in at.items():
        name = variable_named(fitted.design, label)
        values = list(dict.fromkeys(given if pd.api.types.is_list_like(given) else [given]))
        if not values or any(map(pd.isna, values)):
            raise ValueError(f"at must give values for {label!r}, and none missing: got {given!r}.")
        read = axes.level_codes if name in fitted.design.factors else axes.read_values
        settings[name] = read(fitted, name, values)
    return settings


def _both_values(fitted: Fitted, column: str) -> Any:
    """A covariate with two values, such as a 0/1 treatment, can be compared like a factor."""
    levels = factorize(fitted.design.data[column][fitted.sample.used.any(0)])[1]
    if len(levels) != 2:
        raise ValueError(
            f"{column!r} is a covariate. Give its values, as in at={{{column!r}: [1, 2]}}, or make "
            f"it a factor by fitting it as C({column})."
        )
    return pd.Series(levels)


def variable_named(design: Design, name: str) -> str:
    """A factor, or a column that covariates or offsets read. `block` also names `C(block)`."""
    variables = design.formula.variables
    found = [f for f in design.factors if name == f or variables[f].columns == [name]]
    columns = [c for e in (*_covariates(design), *design.formula.offsets) for c in e.columns]
    if found or name in columns:
        return found[0] if found else name
    known = dict.fromkeys([*design.factors, *columns])
    raise unknown("factor or covariate", name, known, "the model")
