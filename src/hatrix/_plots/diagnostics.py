"""The four plots that check the assumptions of one model."""

from statistics import NormalDist
from typing import Any

import numpy as np

from hatrix._frames import rows
from hatrix._frames.model import Model
from hatrix._plots.canvas import GUIDE, Axes, literal, new_axes, scatter, unwrap


def diagnostics(model: Model, axes: Any = None) -> np.ndarray:
    """Residuals against fitted values, a normal QQ plot, scale against location, and leverage.

    The three most extreme rows of each are labelled with their index or position. `axes` are four,
    in any arrangement. Residuals are multiplied by the square roots of the weights.
    """
    fitted = unwrap(model, single=True)
    axes = np.asarray(new_axes(axes, 2, 2, size=(9, 7)))
    if axes.size != 4:
        raise ValueError(f"axes must be four, as from plt.subplots(2, 2), but got {axes.size}.")
    values = {name: column.ravel() for name, column in rows.diagnostics(fitted).items()}
    used, index = np.flatnonzero(values["used"]), fitted.writer.row_index
    names = used if index is None else index[used]
    mean, residual, z, leverage, cook = (
        values[name][used]
        for name in ("fitted", "residual", "rstandard", "leverage", "cooks_distance")
    )
    if fitted.sample.weights is not None:
        residual = residual * np.sqrt(abs(fitted.sample.weights[used]))

    def panel(ax: Axes, x: np.ndarray, y: np.ndarray, extreme: np.ndarray, *texts: str) -> None:
        scatter(ax, x, y)
        ax.set(**dict(zip(("title", "xlabel", "ylabel"), texts, strict=True)))
        ax.margins(0.08)
        for i in np.argsort(-abs(extreme))[:3]:
            if np.isfinite(extreme[i]):
                place = {"xytext": (4, 2), "textcoords": "offset points", "fontsize": 8}
                ax.annotate(literal(names[i]), (x[i], y[i]), **place)

    first, second, third, fourth = axes.flat
    standard, spread = "Standardized residual", np.sqrt(abs(z))
    panel(first, mean, residual, residual, "Residuals and fitted values", "Fitted", "Residual")
    first.axhline(0, **GUIDE)
    _trend(first, mean, residual)
    panel(second, _normal_scores(z), z, z, "Normal QQ", "Normal quantile", standard)
    second.axline((0, 0), slope=1, **GUIDE)
    panel(third, mean, spread, z, "Scale and location", "Fitted", f"√|{standard}|")
    _trend(third, mean, spread)
    panel(fourth, leverage, z, cook, "Residuals and leverage", "Leverage", standard)
    _cook_contours(fourth, model.fit.rank.item())
    return axes


def _normal_scores(z: np.ndarray) -> np.ndarray:
    """The normal quantile at each value's rank, by Blom's rule."""
    n, scores = np.count_nonzero(~np.isnan(z)), np.full(len(z), np.nan)
    shares = (np.arange(n) + 0.625) / (n + 0.25)
    scores[np.argsort(z)[:n]] = list(map(NormalDist().inv_cdf, shares.tolist()))
    return scores


def _trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """A line through the means of bins with equal numbers of points."""
    known = np.flatnonzero(np.isfinite(x + y))
    if len(known) >= 10:
        bins = np.array_split(known[np.argsort(x[known])], min(int(len(known) ** 0.4), 30))
        ax.plot([x[b].mean() for b in bins], [y[b].mean() for b in bins], color="C3")


def _cook_contours(ax: Axes, rank: int) -> None:
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    ax.axhline(0, **GUIDE)
    h = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance, style in ((0.5, ":"), (1, "--")):
        z = np.sqrt(distance * rank * (1 - h) / h)
        if z[-1] < max(map(abs, ax.get_ylim())):
            curve = np.r_[h, np.nan, h], np.r_[z, np.nan, -z]
            ax.plot(*curve, style, color="C3", linewidth=1, label=f"Cook's distance {distance}")
            ax.legend(loc="upper left", fontsize=8, frameon=False)
