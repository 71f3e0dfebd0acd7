"""A study's conditions. Floats are passed to compiled code, and anything else is compiled in."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hatrix._execution import is_traced
from hatrix._simulation.program import Program


class Frame(Protocol):
    """A pandas or polars data frame, or an Arrow table."""

    @property
    def columns(self) -> Any: ...


Conditions = Mapping[str, Any] | Sequence[Mapping[str, Any]] | Frame
Grid = dict[str, list[Any]]
"""The values along each axis of a study."""


class Scenario(dict[str, Any]):
    """A value on an axis that sets several conditions at once."""


class Cell(NamedTuple):
    """One combination of conditions: its program, and the floats that are passed to it."""

    program: Program
    numbers: tuple


def read_conditions(conditions: Conditions | None) -> Grid:
    if conditions is not None and not isinstance(conditions, Mapping):
        return {"scenario": _read_scenarios(conditions)}
    grid = {}
    for name, values in (conditions or {}).items():
        listed = isinstance(values, Iterable) and not isinstance(values, str | set | Mapping)
        if not listed or getattr(values, "ndim", 1) == 0:
            raise TypeError(f"conditions[{name!r}] must be a list of values, but got {values!r}.")
        if isinstance(values, np.ndarray | jax.Array) and values.ndim == 1:
            values = values if is_traced(values) else values.tolist()
        grid[name] = list(values)
        if not grid[name]:
            raise ValueError(f"conditions[{name!r}] is empty. Give it at least one value.")
    return grid


def _read_scenarios(rows: Any) -> list[Scenario]:
    if hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
    elif hasattr(rows, "to_dicts"):
        rows = rows.to_dicts()
    elif hasattr(rows, "columns") and hasattr(rows, "to_dict"):
        rows = rows.to_dict("records")
    if not isinstance(rows, Sequence) or not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            'conditions must be a grid like {"n": [20, 50]}, a list of scenarios like '
            f'[{{"n": 20}}, {{"n": 50}}] or a data frame, but got {rows!r}.'
        )
    if not rows:
        raise ValueError("conditions is empty. Give it at least one scenario.")
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(
                f"Every scenario must set the same conditions, but one sets {list(rows[0])} and "
                f"another {list(row)}."
            )
    return [Scenario({name: row[name] for name in rows[0]}) for row in rows]


def combinations(grid: Grid) -> list[dict[str, Any]]:
    """The value of every condition in each cell, the last axis varying fastest."""
    axes = ([v if isinstance(v, Scenario) else {name: v} for v in grid[name]] for name in grid)
    return [{k: v for part in cell for k, v in part.items()} for cell in itertools.product(*axes)]


def label(value: Any) -> Any:
    """A condition's value as it is shown: a function by its name."""
    return getattr(value, "__name__", value)


def unused_name(name: str, grid: Grid) -> str:
    """A name for a new axis or column, with underscores added if a condition has it."""
    taken = {*grid, *combinations({axis: values[:1] for axis, values in grid.items()})[0]}
    while name in taken:
        name += "_"
    return name


def trace_cells(replicate: Callable, grid: Grid) -> list[Cell]:
    """A cell for each combination. Those that differ only in their floats share a program."""
    rows = combinations(grid)
    floats = tuple(name for name in rows[0] if _are_floats([row[name] for row in rows]))
    programs: dict[tuple, Program] = {}
    cells = []
    for row in rows:
        fixed = {name: value for name, value in row.items() if name not in floats}
        key = tuple(map(identity, fixed.values()))
        if key not in programs:
            programs[key] = Program(functools.partial(replicate, **fixed), floats)
        numbers = (row[name] if is_traced(row[name]) else float(row[name]) for name in floats)
        cells.append(Cell(programs[key], tuple(numbers)))
    layouts = [jax.tree.map(lambda a: a.shape, program.shapes) for program in programs.values()]
    for layout in layouts:
        if repr(jax.tree.flatten(layout)) != repr(jax.tree.flatten(layouts[0])):
            raise ValueError(
                f"replicate must return the same shapes under every condition, but gave "
                f"{layouts[0]} and {layout}. Return summaries, or run a study for each."
            )
    return cells


def identity(value: Any) -> tuple | int:
    """Equal for conditions that are surely the same. 1 and True are not."""
    if isinstance(value, tuple | list):
        return type(value), *map(identity, value)
    plain = isinstance(value, str | int | float | np.generic)
    return (type(value), value) if plain else id(value)


def _are_floats(values: list[Any]) -> bool:
    """Whether all are single real numbers, and not all of them integers."""
    if not all(isinstance(v, int | float | np.number | jax.Array) for v in values):
        return False
    floats = [is_traced(v) or np.asarray(v).dtype.kind == "f" for v in values]
    return any(floats) and all(np.ndim(v) == 0 for v in values)
