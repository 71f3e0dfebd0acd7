"""A study's measures as tidy columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._inference.describe import text_table
from hatrix._simulation.averages import Measure
from hatrix._simulation.conditions import Grid, combinations, unused_name


def label(value: Any) -> Any:
    """A condition's value as it is shown: a function by its name."""
    return getattr(value, "__name__", value)


def tidy(grid: Grid, measures: Mapping[str, Measure], heading: str) -> dict[str, list[Any]]:
    """A row for each cell and measure, but none for a measure that a method does not give."""
    cells = combinations(grid)
    flat = {name: [np.ravel(field).tolist() for field in m] for name, m in measures.items()}
    rows = [
        (*map(label, cell.values()), name, value[i], mcse[i], reps[i], failed[i])
        for i, cell in enumerate(cells)
        for name, (value, mcse, reps, failed) in flat.items()
        if reps[i] + failed[i]
    ]
    own = [heading, *Measure._fields]
    names = [unused_name(name, grid) if name in own else name for name in cells[0]] + own
    return {name: [row[i] for row in rows] for i, name in enumerate(names)}


def as_text(table: dict[str, list[Any]]) -> str:
    columns = [
        column if name in ("value", "mcse") else [str(item) for item in column]
        for name, column in table.items()
    ]
    return text_table(list(map(str, table)), list(zip(*columns, strict=True)))
