"""From what replicates return to the tallies behind each performance measure.

Each measure is a function of the mean and variance of something that one replicate gives, so a
study can gather them as it goes.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, Literal, get_args

import numpy as np

from hatrix._execution import as_arrays, concrete
from hatrix._simulation.averages import Tally

MeasureName = Literal[
    "bias", "empirical_stderr", "relative_precision", "model_stderr", "mse", "coverage", "rejection"
]
MEASURES = get_args(MeasureName)
OUTCOMES = ("estimate", "truth", "stderr", "interval", "pvalue", "alpha")
_RESULTS = ("estimate", "stderr", "interval[0]", "interval[1]", "pvalue")
QUANTITY = "mean of "  # sets the tallies of a user's quantities apart from ours


def tally_outcomes(outcomes: Any, stacked: bool = True) -> dict[tuple[Hashable, str], Tally]:
    """Tallies by method and name. The method of a study that compares none is None."""
    if not isinstance(outcomes, Mapping):
        raise TypeError(
            f'With reduce="performance", replicate must return a dict with keys such as '
            f"{OUTCOMES}, or such a dict for each method, but gave a {type(outcomes).__name__}."
        )
    shared = {name: value for name, value in outcomes.items() if not isinstance(value, Mapping)}
    methods = {name: shared | dict(own) for name, own in outcomes.items() if name not in shared}
    found = {name: _values(own, stacked) for name, own in (methods or {None: shared}).items()}
    shapes = {method: next(iter(values.values())).shape for method, values in found.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"All methods must give results of one shape, but gave {shapes}.")
    compared = [values for values in found.values() if "error" in values]
    if len(compared) > 1:
        # Precision is compared on the replicates in which both methods gave an estimate.
        for values in compared:
            gap = values["error"] - compared[0]["error"]
            values["gap"] = gap
            values["paired"] = np.where(np.isnan(gap), np.nan, values["error"])
            values["reference"] = np.where(np.isnan(gap), np.nan, compared[0]["error"])
    return {
        (method, name): Tally.of(value)
        for method, values in found.items()
        for name, value in values.items()
    }


def _values(outcomes: dict[str, Any], stacked: bool) -> dict[str, np.ndarray]:
    """What each replicate of one method adds to each tally: NaN if it failed."""
    if taken := [name for name in outcomes if name in MEASURES or not isinstance(name, str)]:
        raise ValueError(f"A quantity's name must be text other than {MEASURES}, not {taken[0]!r}.")
    found = _read(outcomes, stacked)
    further = {n: found.pop(n) for n in outcomes if n not in OUTCOMES and n in found}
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
    if "interval[0]" in found:
        truth = found["truth"]
        values["coverage"] = (found["interval[0]"] <= truth) & (truth <= found["interval[1]"])
    if "pvalue" in found:
        # A resampling test can give alpha exactly, which float32 may have rounded upwards.
        values["rejection"] = found["pvalue"] <= alpha * (1 + float(np.finfo(np.float32).eps))
    kept = {name: np.where(failed, np.nan, value) for name, value in values.items()}
    return kept | {QUANTITY + name: value for name, value in further.items()}


def _read(outcomes: dict[str, Any], stacked: bool) -> dict[str, np.ndarray]:
    """Arrays of one shape. If `stacked`, truth and alpha have an axis of replicates too.

    The same goes for further quantities, which may also be shared by all terms.
    """
    given = {name: value for name, value in outcomes.items() if value is not None}
    if "interval" in given:
        interval = given.pop("interval")
        if not isinstance(interval, tuple | list) or len(interval) != 2 or "truth" not in given:
            raise ValueError("interval must be a pair (lower, upper), and needs truth.")
        given["interval[0]"], given["interval[1]"] = interval
    for name, value in given.items():
        if stacked and isinstance(value, Mapping | tuple | list):
            raise TypeError(f"{name} must be one array, but is a {type(value).__name__}.")
    remedy = "Compute performance outside jit."
    arrays = {
        name: concrete(array, name, remedy).astype(np.float64, copy=False)
        for name, array in zip(given, as_arrays(**given), strict=True)
    }
    shapes = {name: a.shape for name, a in arrays.items() if name in _RESULTS}
    shape = next(iter(shapes.values()), ())
    if len(set(shapes.values())) != 1 or not shape or not shape[0]:
        raise ValueError(
            "performance needs an estimate, stderr, interval or pvalue, all of one shape "
            f"(reps, ...), but got {shapes}."
        )
    for name in set(arrays) - set(shapes):
        array = arrays[name]
        if stacked and array.ndim:
            array = np.expand_dims(array, tuple(range(1, 1 + len(shape) - array.ndim)))
        try:
            arrays[name] = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(f"{name} has shape {array.shape}, and the results {shape}.") from None
    return arrays
