"""Means and variances over replicates, gathered tile by tile in float64."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Measure(NamedTuple):
    """What a study says about one quantity."""

    value: np.ndarray
    mcse: np.ndarray
    """The Monte Carlo standard error of `value`."""
    reps: np.ndarray
    """The number of replicates behind it."""
    failed: np.ndarray
    """The number left out because they were NaN or infinite."""


@dataclasses.dataclass(frozen=True)
class Tally:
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

    def __add__(self, other: "Tally") -> "Tally":
        reps, gap = self.reps + other.reps, other.mean - self.mean
        share = other.reps / np.maximum(reps, 1)
        squares = self.squares + other.squares + gap * gap * self.reps * share
        return Tally(reps, self.mean + gap * share, squares, self.failed + other.failed)

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Tally":
        return cls(*(np.zeros(shape, t) for t in (np.int64, np.float64, np.float64, np.int64)))

    @classmethod
    def stack(cls, tallies: Sequence["Tally"], axis: int = 0) -> "Tally":
        return cls(*(np.stack(f, axis) for f in zip(*(t.fields for t in tallies), strict=True)))

    @property
    def fields(self) -> tuple[np.ndarray, ...]:
        return self.reps, self.mean, self.squares, self.failed

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(self.squares / np.where(self.reps > 1, self.reps - 1, np.nan))

    def average(self) -> Measure:
        mean = np.where(self.reps > 0, self.mean, np.nan)
        return self.measure(mean, self.sd / np.sqrt(np.maximum(self.reps, 1)))

    def measure(self, value: np.ndarray, mcse: np.ndarray) -> Measure:
        return Measure(*(np.asarray(a)[()] for a in (value, mcse, self.reps, self.failed)))


@dataclasses.dataclass(frozen=True)
class Source:
    """What a result was computed from, which lets it be merged with others."""

    tallies: dict[Any, Tally]
    grid: dict[str, list[Any]]
    runs: tuple[tuple[int, range], ...] = ()
    """The seed and the replicates of each part, where these are known."""
