"""Estimates with their intervals: coefficients and marginal means."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._frames import estimates
from hatrix._frames import means as marginal
from hatrix._frames.means import Names
from hatrix._frames.model import Model
from hatrix._plots.canvas import GUIDE, Axes, column_of, literal, new_axes, scatter, unwrap

_MOST_LABELS, _MOST_INTERVALS, _MOST_LINES = 40, 1000, 10


def coefficients(
    model: Model, term: str | None = None, ax: Axes = None, *, level: float = 0.95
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
    ax: Axes = None,
    *,
    at: Mapping[str, Any] | None = None,
    level: float = 0.95,
) -> Axes:
    """`model.means` with their intervals: a line for each level of `by` and each model, up to ten.

    A mean that is not estimable leaves a gap.
    """
    fitted = unwrap(model)
    cells, values = marginal.means(fitted, factor, by, at, level)
    estimate, upper = (values[name].reshape(-1, cells.size) for name in ("estimate", "upper"))
    if len(estimate) > _MOST_LINES:
        raise ValueError(
            f"This would draw {len(estimate):,} lines, and {_MOST_LINES} can be told apart. Take "
            "fewer models, or fewer levels in by."
        )
    within = [name for name in cells.labels if name not in cells.compared]
    ax, positions, lines, labels = new_axes(ax), np.arange(cells.size), [], []
    for i, (center, end) in enumerate(zip(estimate, upper, strict=True)):
        which, start = divmod(i * cells.size, cells.L.shape[-2])
        parts = [fitted.describe(which)] if model.fit.shape else []
        labels.append(", ".join(parts + [f"{name} {cells.labels[name][start]}" for name in within]))
        dodge = (i - (len(estimate) - 1) / 2) * 0.25 / len(estimate)
        lines.append(ax.errorbar(positions + dodge, center, end - center, fmt="o-", capsize=3))
    ax.set_xticks(positions, [literal(name) for name in cells.names[: cells.size]])
    ax.set_xlim(-0.5, cells.size - 0.5)
    response = fitted.responses[0] if len(fitted.responses) == 1 else "response"
    ax.set_xlabel(literal(", ".join(cells.compared)))
    ax.set_ylabel(literal(f"Mean {response}, with {100 * level:g}% interval"))
    if len(lines) > 1:  # the space keeps a label that starts with an underscore from being hidden
        ax.legend(lines, [" " + literal(label) for label in labels], frameon=False)
    return ax
