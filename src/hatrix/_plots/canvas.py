"""What the plots share: axes, literal labels, and scatters that stay quick."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hatrix._execution import import_extra
from hatrix._frames.fitted import Fitted
from hatrix._frames.model import Model
from hatrix._frames.table import unknown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 1}
CROWD = 5000


def new_axes(ax: Axes | None) -> Axes:
    return new_grid(1, (6, 4)) if ax is None else ax


def new_grid(side: int, size: tuple[float, float]) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot")
    return pyplot.subplots(side, side, figsize=size, layout="constrained")[1]


def literal(text: Any) -> str:
    """Matplotlib would typeset what lies between two dollar signs."""
    return str(text).replace("$", r"\$")


def scatter(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> Any:
    """Of a crowd, one point is drawn in each cell of a grid finer than the markers."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    crowded = len(x) > CROWD
    if crowded:
        across, up = (((a - a.min()) / (np.ptp(a) or 1) * 511).astype(np.intp) for a in (x, y))
        cells = np.full(512 * 512, -1)
        cells[across * 512 + up] = np.arange(len(x))
        kept = cells[cells >= 0]
        x, y = x[kept], y[kept]
    style = {"markersize": 2.5 if crowded else 4, "alpha": 0.7, "markeredgewidth": 0} | style
    return ax.plot(x, y, "o", rasterized=crowded, **style)[0]


def legend(ax: Axes, lines: list[Any], labels: list[str]) -> None:
    """Beside the axes, where it covers nothing."""
    if len(lines) > 1:  # the space keeps a label that starts with an underscore from being hidden
        texts = [" " + literal(label) for label in labels]
        ax.legend(lines, texts, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def unwrap(model: Any, single: bool = False) -> Fitted:
    if not isinstance(model, Model):
        raise TypeError(
            f"model must come from hx.lm without window, but got {type(model).__name__}."
        )
    if single and model.fit.status.size > 1:
        raise ValueError(
            f"This plot shows one model, but got {model.fit.status.size:,}. Fit the group and "
            "response that you want to see."
        )
    return model._fitted


def column_of(names: list[str], term: str | int | None) -> int:
    """The position of a coefficient. It need not be named if it is the only slope."""
    slopes = [name for name in names if name != "Intercept"] or names
    if term is None and len(slopes) > 1:
        raise ValueError(f"Name the coefficient to plot: one of {slopes}.")
    if isinstance(term, int) and -len(names) <= term < len(names):
        return term
    if term is not None and term not in names:
        raise unknown("coefficient", term, names, "the model")
    return names.index(str(term or slopes[0]))
