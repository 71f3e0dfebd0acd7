"""The four plots that check the assumptions of one model."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from hatrix._frames import rows
from hatrix._frames.model import Model
from hatrix._plots.canvas import GUIDE, Axes, literal, new_grid, scatter, unwrap


def diagnostics(model: Model, axes: Sequence[Axes] | np.ndarray | None = None) -> np.ndarray:
    """Residuals against fitted values, a normal QQ plot, scale against location, and leverage.

    The three most extreme rows of each are labelled with their index or position. `axes` are four,
    in any arrangement. Residuals are multiplied by the square roots of the weights.
    """
    fitted = unwrap(model, single=True)
    fitted.require_every_effect("This plot's leverage")
    fitted.require_independent("This plot", "Plot fitted and residual from model.diagnostics().")
    axes = np.asarray(new_grid(2, (9, 7)) if axes is None else axes)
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
        residual = residual * np.sqrt(abs(fitted.sample.weights.ravel()[used]))

    def panel(ax: Axes, x: np.ndarray, y: np.ndarray, extreme: np.ndarray, *texts: str) -> None:
        scatter(ax, x, y)
        ax.set(**dict(zip(("title", "xlabel", "ylabel"), texts, strict=True)))
        ax.margins(0.08)
        for i in np.argsort(-abs(extreme))[:3]:
            if np.isfinite(extreme[i]):
                place: dict[str, Any] = {
                    "xytext": (4, 2),
                    "textcoords": "offset points",
                    "fontsize": 8,
                }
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
    """A local linear smoother, as lowess is, with tricube weights on two thirds of the points."""
    known = np.flatnonzero(np.isfinite(x + y))
    if len(known) < 10 or np.ptp(x[known]) <= 1e-12 * abs(x[known]).max():
        return
    # A crowd is first averaged in small bins, which the wide windows cannot tell from its points.
    known = known[np.argsort(x[known])]
    edges = np.linspace(0, len(known), min(len(known), 1000) + 1).astype(int)
    along = np.linspace(x[known[0]], x[known[-1]], 100)
    x, y = (np.add.reduceat(a[known], edges[:-1]) / np.diff(edges) for a in (x, y))
    gap = (x - along[:, None]) / np.ptp(along)
    # The distance to the nearest two thirds turns sharply along x, so it is averaged too.
    width = np.quantile(abs(gap), 2 / 3, 1)
    width = np.convolve(np.pad(width, 20, "edge"), np.hanning(41) / 20, "valid")
    width = np.maximum(width, 1.5 * abs(gap).min(1)) + 0.01
    weights = np.maximum(1 - (abs(gap) / width[:, None]) ** 3, 0) ** 3
    weights /= weights.sum(1, keepdims=True)
    center = np.sum(weights * gap, 1, keepdims=True)
    # The small addition keeps the line level where a window holds one distinct x.
    spread = np.sum(weights * (gap - center) ** 2, 1) + 1e-3 * width**2
    slope = weights * (gap - center) @ y / spread
    ax.plot(along, weights @ y - slope * center[:, 0], color="C3")


def _cook_contours(ax: Axes, rank: int) -> None:
    """They are named in the margin, where no point can be."""
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    ax.axhline(0, **GUIDE)
    (low, high), h = ax.get_ylim(), np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    shown = []
    for distance, style, word in ((0.5, ":", "dotted"), (1, "--", "dashed")):
        z = np.sqrt(distance * rank * (1 - h) / h)
        if z[-1] < max(-low, high):
            ax.plot(np.r_[h, np.nan, h], np.r_[z, np.nan, -z], style, color="C3", linewidth=1)
            shown.append(f"{distance} {word}")
    if shown:
        ax.set_xlabel(f"Leverage (Cook's distance: {', '.join(shown)})")
