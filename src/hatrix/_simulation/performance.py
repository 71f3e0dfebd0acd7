"""The performance measures of Morris, White and Crowther (2019), with Monte Carlo errors."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._execution import ArrayLike
from hatrix._inference.describe import text_table
from hatrix._simulation.averages import Measure, Source, Tally, tidy
from hatrix._simulation.conditions import Conditions, Grid, read_conditions, unused_name
from hatrix._simulation.outcomes import MEASURES, OUTCOMES, QUANTITY, MeasureName, tally_outcomes
from hatrix._simulation.plot import plot_measure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Performance:
    """Each measure is a `Measure` with an axis for each of the `conditions`, or None."""

    conditions: dict[str, list[Any]]
    """The labels along each axis: the study's own, then any `method`, then a numbered `term`."""
    bias: Measure | None = None
    empirical_stderr: Measure | None = None
    """The standard deviation of the estimates about their truth."""
    model_stderr: Measure | None = None
    """The root mean square of the reported standard errors."""
    mse: Measure | None = None
    coverage: Measure | None = None
    rejection: Measure | None = None
    relative_precision: Measure | None = None
    """The variance of the first method's estimates over that of each method's."""
    quantities: dict[str, Measure] = dataclasses.field(default_factory=dict)
    """The mean of everything else that the replicate returned, by name."""
    _origin: Source | None = None

    def table(self) -> dict[str, list[Any]]:
        """Tidy columns for a data frame, with a row for each condition, method and measure."""
        return tidy(self.conditions, self._measures(), "measure")

    def plot(
        self,
        measure: MeasureName | str = "rejection",
        x: str | None = None,
        *,
        nominal: float | None = None,
        where: Mapping[str, Any] | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw a measure or quantity with 95% Monte Carlo intervals, and return matplotlib's axes.

        Condition `x`, by default the first, runs along the axis. Each combination of the others
        is a line. `nominal` adds a level to compare with, such as 0.95. `where` keeps a part of
        the study, such as `{"n": 50}`.
        """
        measures = self._measures()
        if measure not in measures:
            raise ValueError(f"measure must be one of {list(measures)}, not {measure!r}.")
        return plot_measure(measures[measure], measure, self.conditions, x, nominal, where, ax)

    def _measures(self) -> dict[str, Measure]:
        own = {name: getattr(self, name) for name in MEASURES}
        return {name: found for name, found in own.items() if found is not None} | self.quantities

    def __repr__(self) -> str:
        table = self.table()
        columns = (c if name in ("value", "mcse") else map(str, c) for name, c in table.items())
        return text_table(list(map(str, table)), list(zip(*columns, strict=True)))


def performance(
    estimate: ArrayLike | Mapping[str, Any] | None = None,
    truth: ArrayLike | None = None,
    *,
    stderr: ArrayLike | None = None,
    interval: tuple[ArrayLike, ArrayLike] | None = None,
    pvalue: ArrayLike | None = None,
    alpha: ArrayLike = 0.05,
    conditions: Conditions | None = None,
) -> Performance:
    """Every measure that can be had from these results, which have replicates on the first axis.

    A replicate fails where any of its results is NaN, or its estimate or standard error is
    infinite. It then counts in `failed`, and in no measure of that method.

    Args:
        estimate: `(reps, ...)`, for the empirical standard error. Or the whole dict that
            `simulate` stacked, which may hold several methods and further quantities.
        truth: `(...)` or `(reps, ...)`, for the bias, the mean squared error and coverage.
        stderr: `(reps, ...)`, for the model standard error.
        interval: `(lower, upper)`, each `(reps, ...)`, for coverage.
        pvalue: `(reps, ...)`, for the rate of p ≤ `alpha`.
        conditions: Names and labels for the axes after the first, as in `simulate`.
    """
    if isinstance(estimate, Mapping):
        if any(a is not None for a in (truth, stderr, interval, pvalue)) or np.ndim(alpha):
            raise TypeError("Beside a dict of results, give only conditions and a single alpha.")
        tallies = tally_outcomes({"alpha": alpha, **estimate})
    else:
        given = estimate, truth, stderr, interval, pvalue, alpha
        tallies = tally_outcomes(dict(zip(OUTCOMES, given, strict=True)), stacked=False)
    return from_tallies(Source(tallies, read_conditions(conditions)))


def from_tallies(source: Source) -> Performance:
    methods = list(dict.fromkeys(method for method, _ in source.tallies))
    shape = np.shape(next(iter(source.tallies.values())).reps)
    labels = _labels(source.grid, methods, shape)
    tallies = {}
    for name in dict.fromkeys(name for _, name in source.tallies):
        each = [source.tallies.get((method, name), Tally.empty(shape)) for method in methods]
        tallies[name] = each[0] if methods == [None] else Tally.stack(each, len(source.grid))

    found: dict[str, Any] = {}
    if error := tallies.get("error"):
        spread = error.sd / np.sqrt(2 * np.maximum(error.reps - 1, 1))
        found["empirical_stderr"] = error.measure(error.sd, spread)
        if mse := tallies.get("mse"):
            # Without a truth, a method's mean error is its mean estimate and no bias.
            known = Tally(*(np.where(mse.reps + mse.failed > 0, f, 0) for f in error))
            found["bias"], found["mse"] = known.average(), mse.average()
    if gap := tallies.get("gap"):
        found["relative_precision"] = _precision(tallies["paired"], tallies["reference"], gap)
    if variance := tallies.get("variance"):
        mean = variance.average()
        root = np.sqrt(mean.value)
        found["model_stderr"] = variance.measure(root, mean.mcse / np.where(root > 0, 2 * root, 1))
    for name in ("coverage", "rejection"):
        if tally := tallies.get(name):
            rate = np.clip(tally.average().value, 0, 1)
            found[name] = tally.measure(rate, np.sqrt(rate * (1 - rate) / tally.reps))
    quantities = {
        name.removeprefix(QUANTITY): tally.average()
        for name, tally in tallies.items()
        if name.startswith(QUANTITY)
    }
    return Performance(labels, **found, quantities=quantities, _origin=source)


def _precision(own: Tally, reference: Tally, gap: Tally) -> Measure:
    """The ratio of two variances that were estimated from the same replicates.

    For normal estimates with correlation ρ, the log of the ratio has variance 4(1 − ρ²)/(n − 1).
    Their covariance follows from var(a − b) = var a + var b − 2 cov(a, b).
    """
    a, b = (np.where(t.squares > 0, t.squares, np.nan) for t in (reference, own))
    correlation = (a + b - gap.squares) / (2 * np.sqrt(a) * np.sqrt(b))
    spread = 2 * np.sqrt(np.maximum(1 - correlation**2, 0) / np.maximum(gap.reps - 1, 1))
    return gap.measure(a / b, a / b * np.where(gap.squares > 0, spread, 0))


def _labels(grid: Grid, methods: list[Any], shape: tuple[int, ...]) -> Grid:
    lengths = tuple(map(len, grid.values()))
    if shape[: len(grid)] != lengths:
        raise ValueError(
            f"conditions have lengths {lengths}, but each replicate has shape {shape}."
        )
    labels, names = dict(grid), (f"term{i + 1 if i else ''}" for i in itertools.count())
    if methods != [None]:
        labels[unused_name("method", grid)] = methods
    for length in shape[len(grid) :]:
        labels[next(n for n in names if unused_name(n, labels) == n)] = list(range(length))
    return labels
