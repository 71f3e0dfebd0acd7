"""A performance measure across conditions, as lines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._execution import import_extra
from hatrix._simulation.averages import Measure
from hatrix._simulation.conditions import Grid, combinations, identity, label

_TITLES = {
    "empirical_stderr": "empirical standard error",
    "model_stderr": "model standard error",
    "relative_precision": "relative precision",
    "mse": "mean squared error",
    "rejection": "rejection rate",
}


def _text(value: Any) -> str:
    """Plain text, which matplotlib will not read as mathematics."""
    return (f"{value:g}" if isinstance(value, float) else str(label(value))).replace("$", r"\$")


def plot_measure(
    measure: Measure,
    name: str,
    grid: Grid,
    x: str | None,
    nominal: float | None,
    where: Mapping[str, Any] | None,
    ax: Any,
) -> Any:
    cells, where = combinations(grid), where or {}
    value, mcse, reps, failed = map(np.ravel, measure)
    x = next((key for key in cells[0] if key not in where), None) if x is None else x
    for argument, key in [("x", x), *(("where", key) for key in where)]:
        if key not in cells[0]:
            raise ValueError(
                f"{argument} must be one of the conditions {list(cells[0])}, not {key!r}."
            )
    assert x is not None
    shown = [
        i
        for i, cell in enumerate(cells)
        if reps[i] + failed[i]
        and all(np.array_equal(label(cell[key]), label(level)) for key, level in where.items())
    ]
    if not shown:
        raise ValueError(f"No condition with a measure of {name} has {dict(where)}.")
    others = [key for key in cells[0] if key != x and key not in where]
    groups: dict[tuple, list[int]] = {}
    for i in shown:
        groups.setdefault(tuple(identity(cells[i][key]) for key in others), []).append(i)
    levels = {identity(cells[i][x]): cells[i][x] for i in shown}
    numeric = all(
        isinstance(v, int | float | np.number) and type(v) is not bool for v in levels.values()
    )
    place = levels if numeric else {level: i for i, level in enumerate(levels)}

    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    lines, names = [], []
    for number, group in enumerate(groups.values()):
        places, points = zip(*sorted((place[identity(cells[i][x])], i) for i in group), strict=True)
        at = list(points)
        style = "os^D"[number // 10 % 4] + ("-" if numeric else "")  # the colours repeat after ten
        shift = 0 if numeric else 0.4 * ((number + 0.5) / len(groups) - 0.5)
        lines.append(
            ax.errorbar(
                np.add(places, shift), value[at], 1.96 * mcse[at], fmt=style, ms=4, capsize=2
            )
        )
        parts = [f"{_text(key)} = {_text(cells[at[0]][key])}" for key in others]
        names.append(", ".join(parts + [f"{failed[at].sum():,} failed"] * bool(failed[at].any())))
    if nominal is not None:
        ax.axhline(nominal, color="0.5", linestyle="--", linewidth=1, zorder=0)
    if not numeric:
        ax.set_xticks(range(len(levels)), [_text(level) for level in levels.values()])
    if any(names):
        legend = ax.legend(lines, ["line"] * len(lines), frameon=False)
        for entry, text in zip(legend.get_texts(), names, strict=True):
            entry.set_text(text)  # as a label, text that starts with an underscore would be hidden
    ax.set(xlabel=_text(x), ylabel=_text(_TITLES.get(name, name)))
    return ax
