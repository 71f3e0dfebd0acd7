"""Estimates with their intervals: coefficients and marginal means."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._frames import estimates
from hatrix._frames import means as marginal
from hatrix._frames.fitted import Fitted
from hatrix._frames.grid import Cells, Names, build_cells
from hatrix._frames.model import Model
from hatrix._plots.canvas import GUIDE, Axes, column_of, legend, literal, new_axes, scatter, unwrap

_MOST_LABELS, _MOST_INTERVALS, _MOST_LINES = 40, 1000, 10


def coefficients(
    model: Model, term: str | None = None, ax: Axes | None = None, *, level: float = 0.95
) -> Axes:
    """One coefficient across a batch, in order of size, or all the slopes of one model.

    What is not estimable is left out and counted. Beyond 1,000 models, the intervals are those
    of evenly spaced ranks.
    """
    fitted, names = unwrap(model), model.names
    values = estimates.coefficients(fitted, level)
    across = bool(model.fit.shape)
    columns: Any = [j for j, name in enumerate(names) if name != "Intercept"] or [0]
    if across or term is not None:
        columns = [column_of(names, term)]
    estimate, lower, upper, known = (
        values[name][..., columns].ravel() for name in ("estimate", "lower", "upper", "estimable")
    )
    shown = np.flatnonzero(known)
    shown = shown[np.argsort(estimate[shown])] if across else shown[::-1]
    ax, rank = new_axes(ax), np.arange(len(shown))
    some = rank[:: math.ceil(len(rank) / _MOST_INTERVALS) or 1]
    few = len(shown) <= _MOST_LABELS
    ax.hlines(some, lower[shown[some]], upper[shown[some]], "C0", alpha=1 if few else 0.15)
    scatter(ax, estimate[shown], rank, color="C0", alpha=1, markersize=6 if few else 2)
    ax.axvline(0, **GUIDE)
    if few:
        labels = [fitted.describe(i) if across else names[columns[i]] for i in shown.tolist()]
        ax.set_yticks(rank, list(map(literal, labels)))
    else:
        ax.set_ylabel("Models, in order of estimate" if across else "Coefficient")
    subject = literal(names[columns[0]]) if across else "Estimate"
    left_out = "" if known.all() else f" ({np.sum(~known):,} not estimable)"
    ax.set_xlabel(f"{subject}, with {100 * level:g}% interval{left_out}")
    return ax


def means(
    model: Model,
    factor: str,
    by: Names | None = None,
    ax: Axes | None = None,
    *,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
) -> Axes:
    """`model.means` with their intervals: a line for each level of `by` and each model, up to ten.

    A mean that is not estimable leaves a gap.
    """
    fitted = unwrap(model)
    cells = build_cells(fitted, factor, by, at)
    series, values = each_line(fitted, cells), marginal.means(fitted, cells, level)
    estimate, upper = (values[k].reshape(-1, len(cells.names)) for k in ("estimate", "upper"))
    ticks = list(dict.fromkeys(cells.names))
    ax, positions, lines = new_axes(ax), np.array(list(map(ticks.index, cells.names))), []
    for i, (which, family, _) in enumerate(series):
        center, end = estimate[which, family], upper[which, family]
        x = positions[family] + (i - (len(series) - 1) / 2) * 0.25 / len(series)
        lines.append(ax.errorbar(x, center, end - center, fmt="o-", capsize=3))
    ax.set_xticks(range(len(ticks)), list(map(literal, ticks)))
    ax.set_xlim(-0.5, len(ticks) - 0.5)
    response = fitted.responses[0] if len(fitted.responses) == 1 else "response"
    ax.set_xlabel(literal(", ".join(cells.compared)))
    ax.set_ylabel(literal(f"Mean {response}, with {100 * level:g}% interval"))
    legend(ax, lines, [label for *_, label in series])
    return ax


def each_line(fitted: Fitted, cells: Cells) -> list[tuple[int, np.ndarray, str]]:
    """For each model and each level of `by`: the model's flat position, the cells and a label."""
    models = math.prod(fitted.fit.shape)
    if models * len(cells.families) > _MOST_LINES:
        raise ValueError(
            f"This would draw {models * len(cells.families):,} lines, and {_MOST_LINES} can be "
            "told apart. Take fewer models, or fewer levels in by."
        )
    series = []
    for which, family in itertools.product(range(models), cells.families):
        parts = [fitted.describe(which)] if fitted.fit.shape else []
        parts += [f"{name} {cells.labels[name][family[0]]}" for name in cells.within]
        series.append((which, family, ", ".join(parts)))
    return series
