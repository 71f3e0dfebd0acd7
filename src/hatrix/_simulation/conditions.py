"""A grid of conditions. Floats are passed to compiled code, and anything else is compiled in."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from hatrix._execution import is_traced
from hatrix._simulation.program import Program

Conditions = Mapping[str, Iterable[Any]]


def read_conditions(conditions: Conditions | None) -> dict[str, list[Any]]:
    if conditions is not None and not isinstance(conditions, Mapping):
        raise TypeError(f'conditions must be like {{"n": [20, 50]}}, but got {conditions!r}.')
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


def trace_cells(replicate: Callable, grid: dict[str, list[Any]]) -> list[tuple[Program, tuple]]:
    """The program and its numbers for each combination, the last condition varying fastest."""
    numeric = tuple(name for name, values in grid.items() if _are_floats(values))

    @functools.cache
    def program(*fixed: tuple[str, int]) -> Program:
        return Program(functools.partial(replicate, **{n: grid[n][i] for n, i in fixed}), numeric)

    cells = []
    for cell in itertools.product(*([(n, i) for i in range(len(v))] for n, v in grid.items())):
        numbers = (grid[name][i] for name, i in cell if name in numeric)
        cells.append(
            (
                program(*(pair for pair in cell if pair[0] not in numeric)),
                tuple(number if is_traced(number) else float(number) for number in numbers),
            )
        )
    layouts = [jax.tree.map(lambda a: a.shape, program.shapes) for program, _ in cells]
    for layout in layouts:
        if repr(jax.tree.flatten(layout)) != repr(jax.tree.flatten(layouts[0])):
            raise ValueError(
                f"replicate must return the same shapes under every condition, but gave "
                f"{layouts[0]} and {layout}. Return summaries, or run a study for each."
            )
    return cells


def _are_floats(values: list[Any]) -> bool:
    """Whether all are single real numbers, and not all of them integers."""
    if not all(isinstance(v, int | float | np.number | jax.Array) for v in values):
        return False
    floats = [is_traced(v) or np.asarray(v).dtype.kind == "f" for v in values]
    return any(floats) and all(np.ndim(v) == 0 for v in values)
