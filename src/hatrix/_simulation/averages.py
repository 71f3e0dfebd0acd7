"""Means and variances over replicates, gathered tile by tile in float64, and their table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatrix._simulation.conditions import Grid, combinations, label, unused_name


class Measure(NamedTuple):
    """What a study says about one quantity."""

    value: np.ndarray
    mcse: np.ndarray
    """The Monte Carlo standard error of `value`."""
    reps: np.ndarray
    """The number of replicates behind it."""
    failed: np.ndarray
    """The number left out because they were NaN or infinite."""


class Tally(NamedTuple):
    """The finite values so far: their number, mean and sum of squared deviations."""

    reps: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    failed: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Tally":
        """Over the first axis."""
        values = np.array(np.moveaxis(values, 0, -1), np.float64, order="C")
        bad = ~np.isfinite(values)
        failed = bad.sum(-1) if bad.any() else np.zeros(values.shape[:-1], np.int64)
        reps = values.shape[-1] - failed
        np.copyto(values, 0, where=bad)
        mean = values.sum(-1) / np.maximum(reps, 1)
        values -= mean[..., None]
        np.copyto(values, 0, where=bad)
        return cls(reps, mean, np.einsum("...i,...i", values, values), failed)

    def __add__(self, other: "Tally") -> "Tally":  # type: ignore[override]
        reps, gap = self.reps + other.reps, other.mean - self.mean
        share = other.reps / np.maximum(reps, 1)
        squares = self.squares + other.squares + gap * gap * self.reps * share
        return Tally(reps, self.mean + gap * share, squares, self.failed + other.failed)

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Tally":
        return cls(*(np.zeros(shape, t) for t in (np.int64, np.float64, np.float64, np.int64)))

    @classmethod
    def stack(cls, tallies: Sequence["Tally"], axis: int = 0) -> "Tally":
        return cls(*(np.stack(f, axis) for f in zip(*tallies, strict=True)))

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.squares / np.where(self.reps > 1, self.reps - 1, np.nan))

    def average(self) -> Measure:
        mean = np.where(self.reps > 0, self.mean, np.nan)
        return self.measure(mean, self.sd / np.sqrt(np.maximum(self.reps, 1)))

    def measure(self, value: np.ndarray, mcse: np.ndarray) -> Measure:
        return Measure(*(np.asarray(a)[()] for a in (value, mcse, self.reps, self.failed)))


class Source(NamedTuple):
    """What a result was computed from, which lets it be merged with others."""

    tallies: dict[Any, Tally]
    grid: Grid
    runs: tuple[tuple[int, range], ...] = ()
    """The seed and the replicates of each part, where these are known."""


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
