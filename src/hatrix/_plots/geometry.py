"""The picture of least squares: y, its projection ŷ on the column space, and e between them."""

from typing import Any

import numpy as np

from hatrix._execution import ArrayLike
from hatrix._fitting.projection import projection
from hatrix._frames.model import Model
from hatrix._plots.canvas import Axes, literal, new_axes, unwrap

_DEPTH = np.array([0.5, 0.4])  # where a unit step into the page lands


def geometry(
    model: Model | ArrayLike,
    y: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    center: bool = False,
) -> Axes:
    """y = ŷ + e for one model from `lm`, or for `X (n, p)` and `y (n,)`.

    The right triangle of y, ŷ and e lies in the page, with its true lengths and angles. Behind it
    recedes the plane of the column space that holds ŷ and the first column that is not parallel to
    ŷ, with the direction of each column that lies in that plane.

    With `center`, the mean is taken off y and every column, so that the squared cosine between y
    and ŷ is R². Rows are multiplied by the square roots of their weights.
    """
    X, y, names = _vectors(model, y, center)
    fitted = np.asarray(projection(X).hat(y), float)
    if not np.isfinite(fitted).all() or not y.any():
        raise ValueError("There is nothing to draw: y is 0, or the data are not finite.")
    length, height = np.linalg.norm(fitted), np.linalg.norm(y - fitted)
    size, ax = np.hypot(length, height), new_axes(ax)

    def place(along: float, behind: float) -> np.ndarray:
        return np.array([along, 0]) + behind * _DEPTH

    def arrow(start: Any, end: Any, color: str, width: float = 2) -> None:
        style = {"arrowstyle": "-|>", "color": color, "lw": width, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", end, start, arrowprops=style, annotation_clip=False)

    def label(text: str, where: Any, shift: tuple[int, int], color: str, **style: Any) -> None:
        ax.annotate(text, where, shift, textcoords="offset points", color=color, **style)

    reach = 0.4 * size
    left, right = -1.1 * reach, length + 0.8 * reach
    sides = [(left, -1.1), (right, -1.1), (right, 1.1), (left, 1.1)]
    corners = np.array([place(along, behind * reach) for along, behind in sides])
    ax.fill(*corners.T, facecolor="0.93", edgecolor="0.75")
    label("column space of X", corners[1], (-6, 5), "0.4", ha="right")
    for name, (along, behind) in _in_plane(X, fitted, names).items():
        tip = place(along * reach, behind * reach)
        arrow((0, 0), tip, "0.5", 1)
        label(literal(name), tip, (2, 3 if behind >= 0 else -11), "0.4", fontsize=9)
    arrow((0, 0), (length, 0), "C0")
    arrow((length, 0), (length, height), "C3")
    arrow((0, 0), (length, height), "black")
    corner = min(0.04 * size, length / 2, height / 2)
    ax.plot([length - corner, length - corner, length], [0, corner, corner], "0.4", linewidth=0.8)
    label("y", (length, height), (-12, 3), "black", fontsize=13)
    label("ŷ = Hy", (length, 0), (0, -16), "C0", fontsize=13, ha="center")
    label("e = My", (length, height / 2), (6, 0), "C3", fontsize=13, va="center")
    ax.update_datalim([(length, height + 0.08 * size)])
    ax.autoscale_view()
    squares = f"‖y‖² = ‖ŷ‖² + ‖e‖²:  {size**2:.5g} = {length**2:.5g} + {height**2:.5g}"
    ax.set(aspect="equal", title=squares + (", about the mean" if center else ""))
    ax.set_axis_off()
    return ax


def _vectors(model: Any, y: Any, center: bool) -> tuple[np.ndarray, np.ndarray, list[str]]:
    if isinstance(model, Model):
        fitted = unwrap(model, single=True)
        fitted.require_every_effect("This plot")
        fitted.require_independent("This plot", "Fit the model without them to see it.")
        sample, names = fitted.sample, model.names
        used = sample.used[0]
        X, y = (
            model.X[used],
            (sample.y.ravel() - (0 if sample.offset is None else sample.offset))[used],
        )
        weights = np.ones(len(y)) if sample.weights is None else sample.weights.ravel()[used]
    else:
        X, y = np.asarray(model, float), np.asarray(y, float)
        if X.ndim != 2 or y.shape != X.shape[:1]:
            raise ValueError(f"Give a model, or X (n, p) and y (n,), not {X.shape} and {y.shape}.")
        names, weights = [f"x{j}" for j in range(X.shape[1])], np.ones(len(y))
    if center:
        if not np.allclose(projection(X).hat(np.ones(len(y))), 1):
            raise ValueError("center needs a design that spans a constant.")
        X, y = ((a - a[0]) - np.average(a - a[0], 0, weights) for a in (X, y))
    return X * np.sqrt(weights)[:, None], y * np.sqrt(weights), names


def _in_plane(
    X: np.ndarray, fitted: np.ndarray, names: list[str]
) -> dict[str, tuple[float, float]]:
    """The unit coordinates, along ŷ and behind it, of each column in the plane that is drawn."""
    forward = fitted / (np.linalg.norm(fitted) or 1)
    found, back = {}, None
    for name, column in zip(names, X.T, strict=True):
        if column.any():
            unit = column / np.linalg.norm(column)
            rest = unit - (unit @ forward) * forward
            if back is None and np.linalg.norm(rest) > 1e-8:
                back = rest / np.linalg.norm(rest)
            along, behind = unit @ forward, 0 if back is None else unit @ back
            if np.hypot(along, behind) > 1 - 1e-9:
                found[name] = (along, behind)
    return found
