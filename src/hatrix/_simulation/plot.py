"""A performance measure across conditions, as lines."""

import itertools
from typing import Any

import numpy as np

from hatrix._execution import import_extra
from hatrix._simulation.averages import Measure

_TITLES = {
    "empirical_stderr": "empirical standard error",
    "model_stderr": "model standard error",
    "mse": "mean squared error",
    "rejection": "rejection rate",
}


def label(value: Any) -> Any:
    """A condition's value as it is shown: a function by its name."""
    return getattr(value, "__name__", value)


def _text(value: Any) -> str:
    """Plain text, which matplotlib will not read as mathematics."""
    return (f"{value:g}" if isinstance(value, float) else str(label(value))).replace("$", r"\$")


def plot_measure(
    measure: Measure,
    name: str,
    conditions: dict[str, list[Any]],
    x: str,
    nominal: float | None,
    ax: Any,
) -> Any:
    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    levels, others = conditions[x], {k: v for k, v in conditions.items() if k != x}
    numeric = all(isinstance(v, int | float | np.number) and type(v) is not bool for v in levels)
    places = np.asarray(levels if numeric else range(len(levels)), float)
    order = np.argsort(places)
    value, mcse, _, failed = (
        np.moveaxis(field, list(conditions).index(x), -1).reshape(-1, len(levels))[:, order]
        for field in measure
    )
    lines, names = [], []
    for i, cell in enumerate(itertools.product(*others.values())):
        style = "os^D"[i // 10 % 4] + ("-" if numeric else "")  # the colours repeat after ten
        shift = 0 if numeric else 0.4 * ((i + 0.5) / len(value) - 0.5)
        lines.append(
            ax.errorbar(places[order] + shift, value[i], 1.96 * mcse[i], fmt=style, ms=4, capsize=2)
        )
        parts = [f"{_text(key)} = {_text(level)}" for key, level in zip(others, cell, strict=True)]
        names.append(", ".join(parts + [f"{failed[i].sum():,} failed"] * bool(failed[i].any())))
    if nominal is not None:
        ax.axhline(nominal, color="0.5", linestyle="--", linewidth=1, zorder=0)
    if not numeric:
        ax.set_xticks(places, [_text(level) for level in levels])
    if any(names):
        legend = ax.legend(lines, ["line"] * len(lines), frameon=False)
        for entry, text in zip(legend.get_texts(), names, strict=True):
            entry.set_text(text)  # as a label, text that starts with an underscore would be hidden
    ax.set(xlabel=_text(x), ylabel=_TITLES.get(name, name))
    return ax
