"""The performance measures of Morris, White and Crowther (2019), with Monte Carlo errors.

Each is a function of the mean and variance of something that one replicate gives, so a study can
gather them as it goes.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from hatrix._execution import ArrayLike, as_arrays, concrete
from hatrix._inference.describe import text_table
from hatrix._simulation.averages import Measure, Tally
from hatrix._simulation.conditions import Conditions, read_conditions
from hatrix._simulation.plot import label, plot_measure

_MEASURES = ("bias", "empirical_stderr", "model_stderr", "mse", "coverage", "rejection")
_OUTCOMES = ("estimate", "truth", "stderr", "interval", "pvalue", "alpha")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Performance:
    """Each measure is a `Measure` with an axis for each of the `conditions`, or None."""

    conditions: dict[str, list[Any]]
    """The labels along each axis. An axis that was given none is a numbered `term`."""
    bias: Measure | None = None
    empirical_stderr: Measure | None = None
    """The standard deviation of the estimates about their truth."""
    model_stderr: Measure | None = None
    """The root mean square of the reported standard errors."""
    mse: Measure | None = None
    coverage: Measure | None = None
    rejection: Measure | None = None

    def table(self) -> dict[str, list[Any]]:
        """Tidy columns for a data frame, with a row for each condition and measure."""
        cells = itertools.product(*self.conditions.values())
        places = np.ndindex(*map(len, self.conditions.values()))
        rows = [
            (*map(label, cell), name, *(field[place].item() for field in measure))
            for cell, place in zip(cells, places, strict=True)
            for name, measure in self._measures().items()
        ]
        own = ["measure", *Measure._fields]
        names = [f"{name}_" if name in own else name for name in self.conditions] + own
        return {name: [row[i] for row in rows] for i, name in enumerate(names)}

    def plot(
        self,
        measure: str = "rejection",
        x: str | None = None,
        *,
        nominal: float | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw a measure with 95% Monte Carlo intervals, and return the matplotlib axes.

        Condition `x`, by default the first, runs along the axis. Each combination of the others
        is a line. `nominal` adds a level to compare with, such as 0.95.
        """
        if measure not in self._measures():
            raise ValueError(f"measure must be one of {list(self._measures())}, not {measure!r}.")
        x = next(iter(self.conditions), None) if x is None else x
        if x not in self.conditions:
            raise ValueError(f"x must be one of the conditions {list(self.conditions)}, not {x!r}.")
        return plot_measure(getattr(self, measure), measure, self.conditions, x, nominal, ax)

    def _measures(self) -> dict[str, Measure]:
        return {name: getattr(self, name) for name in _MEASURES if getattr(self, name) is not None}

    def __repr__(self) -> str:
        table = self.table()
        columns = [
            column if name in ("value", "mcse") else [str(item) for item in column]
            for name, column in table.items()
        ]
        return text_table(list(map(str, table)), list(zip(*columns, strict=True)))


def performance(
    estimate: ArrayLike = None,
    truth: ArrayLike = None,
    *,
    stderr: ArrayLike = None,
    interval: tuple[ArrayLike, ArrayLike] | None = None,
    pvalue: ArrayLike = None,
    alpha: ArrayLike = 0.05,
    conditions: Conditions | None = None,
) -> Performance:
    """Every measure that can be had from these results, which have replicates on the first axis.

    A replicate fails where any of its results is NaN, or its estimate or standard error is
    infinite. It then counts in `failed`, and in no measure.

    Args:
        estimate: `(reps, ...)`, for the empirical standard error.
        truth: `(...)` or `(reps, ...)`, for the bias, the mean squared error and coverage.
        stderr: `(reps, ...)`, for the model standard error.
        interval: `(lower, upper)`, each `(reps, ...)`, for coverage.
        pvalue: `(reps, ...)`, for the rate of p ≤ `alpha`.
        conditions: Names and labels for the axes after the first, as in `simulate`.
    """
    outcomes = dict(zip(_OUTCOMES, (estimate, truth, stderr, interval, pvalue, alpha), strict=True))
    return from_tallies(_tally(outcomes, stacked=False), read_conditions(conditions))


def tally_outcomes(outcomes: Any) -> dict[str, Tally]:
    """The tallies of one tile of a study."""
    if not isinstance(outcomes, dict) or not set(outcomes) <= set(_OUTCOMES):
        got = list(outcomes) if isinstance(outcomes, dict) else f"a {type(outcomes).__name__}"
        raise TypeError(
            f'With reduce="performance", replicate must return a dict with keys among {_OUTCOMES}, '
            f"but gave {got}."
        )
    return _tally(outcomes, stacked=True)


def _read(outcomes: dict[str, Any], stacked: bool) -> dict[str, np.ndarray]:
    """Arrays of one shape. If `stacked`, truth and alpha have an axis of replicates too."""
    given = {name: value for name, value in outcomes.items() if value is not None}
    if "interval" in given:
        interval = given.pop("interval")
        if not isinstance(interval, tuple | list) or len(interval) != 2 or "truth" not in given:
            raise ValueError("interval must be a pair (lower, upper), and needs truth.")
        given["lower"], given["upper"] = interval
    remedy = "Compute performance outside jit."
    arrays = {
        name: concrete(array, name, remedy).astype(np.float64, copy=False)
        for name, array in zip(given, as_arrays(**given), strict=True)
    }
    shapes = {name: a.shape for name, a in arrays.items() if name not in ("truth", "alpha")}
    shape = next(iter(shapes.values()), ())
    if len(set(shapes.values())) != 1 or not shape or not shape[0]:
        raise ValueError(
            "performance needs an estimate, stderr, interval or pvalue, all of one shape "
            f"(reps, ...), but got {shapes}."
        )
    for name in {"truth", "alpha"} & set(arrays):
        array = arrays[name]
        if stacked:
            array = np.expand_dims(array, tuple(range(1, 1 + len(shape) - array.ndim)))
        try:
            arrays[name] = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(f"{name} has shape {array.shape}, and the results {shape}.") from None
    return arrays


def _tally(outcomes: dict[str, Any], stacked: bool) -> dict[str, Tally]:
    found = _read(outcomes, stacked)
    alpha = found.get("alpha", 0.05)
    if not np.all((alpha > 0) & (alpha < 1)):
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05, but got {np.max(alpha)}.")
    failed = functools.reduce(
        np.logical_or,
        (~np.isfinite(a) if n in ("estimate", "stderr") else np.isnan(a) for n, a in found.items()),
    )
    values = {}
    if "estimate" in found:
        values["error"] = found["estimate"] - found.get("truth", 0)
        if "truth" in found:
            values["mse"] = values["error"] ** 2
    if "stderr" in found:
        values["variance"] = found["stderr"] ** 2
    if "lower" in found:
        values["coverage"] = (found["lower"] <= found["truth"]) & (found["truth"] <= found["upper"])
    if "pvalue" in found:
        values["rejection"] = found["pvalue"] <= alpha
    return {name: Tally.of(np.where(failed, np.nan, value)) for name, value in values.items()}


def from_tallies(tallies: dict[str, Tally], grid: dict[str, list[Any]]) -> Performance:
    found = {}
    if error := tallies.get("error"):
        spread = error.sd / np.sqrt(2 * np.maximum(error.reps - 1, 1))
        found["empirical_stderr"] = error.measure(error.sd, spread)
        if "mse" in tallies:
            found["bias"], found["mse"] = error.average(), tallies["mse"].average()
    if variance := tallies.get("variance"):
        mean = variance.average()
        root = np.sqrt(mean.value)
        found["model_stderr"] = variance.measure(root, mean.mcse / np.where(root > 0, 2 * root, 1))
    for name in ("coverage", "rejection"):
        if tally := tallies.get(name):
            rate = np.clip(tally.average().value, 0, 1)
            found[name] = tally.measure(rate, np.sqrt(rate * (1 - rate) / tally.reps))
    return Performance(_labels(grid, np.shape(next(iter(tallies.values())).reps)), **found)


def _labels(grid: dict[str, list[Any]], shape: tuple[int, ...]) -> dict[str, list[Any]]:
    lengths = tuple(map(len, grid.values()))
    if shape[: len(grid)] != lengths:
        raise ValueError(
            f"conditions have lengths {lengths}, but each replicate has shape {shape}."
        )
    labels, names = dict(grid), (f"term{i + 1 if i else ''}" for i in itertools.count())
    for length in shape[len(grid) :]:
        labels[next(name for name in names if name not in labels)] = list(range(length))
    return labels
