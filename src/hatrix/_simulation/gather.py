"""What a study has finished so far: the same replicates under every condition.

Ctrl-C may arrive between any two statements, so each class counts a round of tiles in one
assignment, after all the work on it is done.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._simulation.averages import Tally
from hatrix._simulation.conditions import Cell

Summarise = Callable[[Any], dict[Any, Tally]]


class Stacked:
    """Every result of every replicate."""

    def __init__(self, cells: list[Cell], reps: int) -> None:
        self.finished = 0
        alike = zip(*(jax.tree.leaves(cell.program.shapes) for cell in cells), strict=True)
        self._arrays = [
            np.empty((len(cells), reps, *each[0].shape), np.result_type(*{a.dtype for a in each}))
            for each in alike
        ]

    def add(self, finished: int, tiles: Sequence[Sequence[list[np.ndarray]]]) -> None:
        """Take each cell's tiles, which bring it to `finished` replicates."""
        for cell, own in enumerate(tiles):
            for array, parts in zip(self._arrays, zip(*own, strict=True), strict=True):
                np.concatenate(parts, out=array[cell, self.finished : finished])
        self.finished = finished

    def arrays(self) -> list[np.ndarray]:
        """`(cells, finished, ...)` for each result."""
        return [array[:, : self.finished] for array in self._arrays]

    def restore(self, finished: int, arrays: list[np.ndarray]) -> None:
        for array, saved in zip(self._arrays, arrays, strict=True):
            array[:, :finished] = saved[:, :finished].view(array.dtype)  # NumPy forgets bfloat16
        self.finished = finished


class Tallied:
    """The tallies that `summarise` makes of the results, in constant memory."""

    def __init__(self, cells: list[Cell], summarise: Summarise) -> None:
        # Summarising a made-up replicate refuses bad results before anything is compiled.
        program = cells[0].program
        made_up = [np.full((1, *a.shape), 0.5) for a in jax.tree.leaves(program.shapes)]
        found = summarise(program.unflatten(made_up))
        self._names = list(found)
        empty = [Tally.empty((len(cells), *np.shape(t.reps))) for t in found.values()]
        self._state = 0, empty

    @property
    def finished(self) -> int:
        return self._state[0]

    def add(self, finished: int, tiles: Sequence[Sequence[dict[Hashable, Tally]]]) -> None:
        """Take each cell's tiles, which bring it to `finished` replicates."""
        fresh = (
            Tally.stack([functools.reduce(operator.add, (t[name] for t in own)) for own in tiles])
            for name in self._names
        )
        self._state = finished, list(map(operator.add, self._state[1], fresh))

    def arrays(self) -> list[np.ndarray]:
        """`(cells, ...)` for each field of each tally."""
        return [field for tally in self._state[1] for field in tally]

    def restore(self, finished: int, arrays: list[np.ndarray]) -> None:
        self._state = finished, [Tally(*arrays[i : i + 4]) for i in range(0, len(arrays), 4)]

    def tallies(self, grid: tuple[int, ...]) -> dict[Any, Tally]:
        """`(*grid, ...)` for each name."""
        return {
            name: Tally(*(field.reshape(grid + field.shape[1:]) for field in tally))
            for name, tally in zip(self._names, self._state[1], strict=True)
        }
