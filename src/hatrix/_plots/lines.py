"""Fitted lines by group, over the data: the picture of an analysis of covariance."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._execution import import_extra
from hatrix._frames import means as marginal
from hatrix._frames.grid import Names, build_cells, variable_named
from hatrix._frames.model import Model
from hatrix._frames.table import as_numbers, as_series
from hatrix._frames.times import time_kind
from hatrix._plots.canvas import Axes, legend, literal, new_axes, scatter, unwrap
from hatrix._plots.estimates import each_line


def lines(
    model: Model,
    x: str,
    by: Names | None = None,
    ax: Axes | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
) -> Axes:
    """The marginal mean along the covariate `x`, with its band and the observations.

    There is a line for each level of `by` and each model, up to ten, over the range of its own
    rows. The other variables are averaged or set by `at`, as in `model.means`.
    """
    fitted = unwrap(model)
    design, sample = fitted.design, fitted.sample
    if variable_named(design, x) in design.factors:
        raise ValueError(f"x must be a covariate, but {x!r} is a factor. Use plot.means.")
    numbers = as_numbers(design.data[x], x)
    kind = time_kind(design.data[x])
    known = np.flatnonzero(sample.used.any(0))
    known = known[np.argsort(numbers[known])]
    steps = np.linspace(numbers[known[0]], numbers[known[-1]], 200)
    if kind:  # times are taken from the column, so that they have its type
        steps = design.data[x].iloc[known[np.searchsorted(numbers[known], steps)]]
    cells = build_cells(fitted, x, by, {x: steps} | dict(at or {}))
    series, values = each_line(fitted, cells), marginal.means(fitted, cells, level)
    along = as_numbers(as_series(cells.labels[x]), x)
    ax, drawn = new_axes(ax), []
    for i, (which, family, _) in enumerate(series):
        response, group = divmod(which, sample.groups.size if sample.groups else 1)
        rows = sample.used[response] & (not sample.groups or sample.groups.codes == group)
        for label in cells.within:
            name, value = variable_named(design, label), cells.labels[label][family[0]]
            if name in design.factors:
                rows &= design.factors[name].codes == design.factors[name].levels.get_loc(value)
            elif label not in (at or {}):
                rows &= (design.data[name] == value).to_numpy(bool, na_value=False)
        own = numbers[rows]
        # The line runs to the first step beyond its rows at either end.
        start = np.searchsorted(along[family], own.min(initial=np.inf), "right") - 1
        stop = np.searchsorted(along[family], own.max(initial=-np.inf)) + 1
        shown = family if x in (at or {}) else family[max(start, 0) : stop]
        center, lower, upper = (
            values[k].reshape(-1, len(along))[which, shown] for k in ("estimate", "lower", "upper")
        )
        ax.fill_between(along[shown], lower, upper, color=f"C{i}", alpha=0.15, linewidth=0)
        scatter(ax, own, np.atleast_2d(sample.y)[response, rows], color=f"C{i}")
        drawn += ax.plot(along[shown], center, color=f"C{i}")
    if design.data[x].dtype.kind == "M":
        ax.xaxis_date()  # matplotlib too counts days since 1970
        dates = import_extra("matplotlib.dates", "plot")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    response_name = fitted.responses[0] if len(fitted.responses) == 1 else "response"
    ax.set(xlabel=literal(x), ylabel=literal(f"{response_name}, with {100 * level:g}% band"))
    legend(ax, drawn, [label for *_, label in series])
    return ax
