"""The rows of a batch of models, and the array functions that read them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hatrix._fitting.fit import Fit
from hatrix._fitting.groups import ols_groups
from hatrix._fitting.ols import ols
from hatrix._frames.expressions import Categories
from hatrix._frames.formula import Formula
from hatrix._frames.groups import Groups
from hatrix._frames.responses import from_formula
from hatrix._frames.table import Series, Table, as_numbers
from hatrix._inference.influence import Influence, influence


@dataclasses.dataclass(frozen=True)
class Sample:
    """Everything about the rows but the design. The batch is `([responses], [groups])`."""

    y: np.ndarray
    """`(n,)` or `(k, n)`."""
    used: np.ndarray
    """`(k, n)`: the rows that are complete and have weight."""
    weights: np.ndarray | None
    offset: np.ndarray | None
    groups: Groups | None
    clusters: np.ndarray | None
    cov: str
    lags: int | None

    @property
    def size(self) -> int:
        return self.y.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.y.shape[:-1] + ((self.groups.size,) if self.groups else ())

    def of_responses(self, chosen: Any) -> "Sample":
        return dataclasses.replace(self, y=self.y[chosen], used=self.used[chosen])

    def jointly(self) -> "Sample":
        """With only the rows that every response has."""
        return dataclasses.replace(self, used=np.broadcast_to(self.used.all(0), self.used.shape))

    def fit(self, X: np.ndarray) -> Fit:
        X, y, options = self._arguments(X)
        options |= {"cov": self.cov, "lags": self.lags}
        if self.clusters is not None:
            options["clusters"] = pad(self.clusters, len(X), 0)
        if self.groups:
            return ols_groups(X, y, num_groups=self.groups.size, **options)
        return ols(X, y, **options)

    def influence(self, X: np.ndarray) -> Influence:
        """With more than n rows, if they were padded."""
        X, y, options = self._arguments(X)
        return influence(X, y, **options)

    def _arguments(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
        """A row that is out of use, or pads a small sample to a shape seen before, has no y."""
        # Up to this size, reading the padding costs less than the call's own overhead.
        n = padded_size(self.size, 256) if self.y.size <= 4096 else self.size
        y = self.y if self.used.all() else np.where(self.used.reshape(self.y.shape), self.y, np.nan)
        options = {"weights": pad(self.weights, n, 1), "offset": pad(self.offset, n, 0)}
        if self.groups:
            options["groups"] = pad(np.maximum(self.groups.codes, 0), n, 0)
        return pad(X, n, 0, axis=-2), pad(y, n, np.nan), options | {"nan_policy": "omit"}

    def tally(self, codes: Any = 0, size: int = 1, values: np.ndarray | None = None) -> np.ndarray:
        """`(..., size)`: for each model and code, the count of its rows or their sum of `values`.

        Responses that all use the same rows share one entry.
        """
        used, model, batch = self._models()
        amounts = None if values is None else np.broadcast_to(values, used.shape)[used]
        sums = np.bincount((model * size + codes)[used], amounts, math.prod(batch) * size)
        return sums.reshape(*batch, size)

    def _models(self) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
        """The rows in use, the flat position of each one's model, and the shape of the batch."""
        used = self.used[:1] if (self.used == self.used[0]).all() else self.used
        count = self.groups.size if self.groups else 1
        group = self.groups.codes if self.groups else np.zeros(self.size, int)
        batch = (len(used),) * (self.y.ndim - 1) + (count,) * bool(self.groups)
        return used, np.arange(len(used))[:, None] * count + group, batch

    def extremes(self, values: np.ndarray) -> np.ndarray:
        """`(..., 2)`: the least and the greatest value in each model's rows."""
        used, model, batch = self._models()
        ends = np.full((2, math.prod(batch)), [[np.inf], [-np.inf]])
        for end, keep in zip(ends, (np.minimum, np.maximum), strict=True):
            keep.at(end, model[used], np.broadcast_to(values, used.shape)[used])
        return ends.T.reshape(*batch, 2)

    def typical(self, values: np.ndarray) -> np.ndarray:
        """`(..., 1 or 2)`: both values if a model's rows have just two, and otherwise the mean."""
        (_, model, _), ends = self._models(), self.extremes(values)
        low, high = (end.ravel()[model] for end in np.moveaxis(ends, -1, 0))
        two = self.tally(values=(values != low) & (values != high)) == 0
        two &= ends[..., :1] < ends[..., 1:]
        return np.where(two, ends, self.mean(values)) if two.any() else self.mean(values)

    def has_levels(self, factor: Categories) -> np.ndarray:
        """`(..., levels)`: whether each model has a row of each level."""
        return self.tally(factor.codes, len(factor.levels)) > 0

    def mean(self, values: np.ndarray) -> np.ndarray:
        """`(..., 1)`: the unweighted mean over each model's rows."""
        with np.errstate(invalid="ignore"):
            return self.tally(values=values) / self.tally()

    def dropped(self) -> np.ndarray:
        """`(...)`: how many of each model's rows are incomplete. Those of weight 0 do not count."""
        lost = ~self.used & (True if self.weights is None else self.weights != 0)
        if self.groups:
            lost &= self.groups.codes >= 0
        return dataclasses.replace(self, used=lost).tally()[..., 0]


def padded_size(n: int, least: int) -> int:
    """Each new shape is compiled, so sizes are rounded up to a power of two."""
    return max(least, 1 << (n - 1).bit_length())


def pad(values: Any, size: int, fill: float, axis: int = -1) -> Any:
    if values is None or values.shape[axis] == size:
        return values
    shape = list(values.shape)
    shape[axis] = size - shape[axis]
    return np.concatenate([np.ascontiguousarray(values), np.full(shape, fill, values.dtype)], axis)


def as_names(given: str | Sequence[str] | None, what: str) -> list[str]:
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name or a list of names, not {type(given).__name__}.")
    return list(dict.fromkeys(names))


def read_numbers(table: Table, given: Any, what: str) -> np.ndarray | None:
    if given is None:
        return None
    label = f"The {what} column {given!r}" if isinstance(given, str) else what
    return as_numbers(table.beside(given, what), label).copy()


def read_offset(
    table: Table, given: Any, formula: Formula, data: Mapping[str, Series]
) -> np.ndarray | None:
    """The sum of the argument and of the formula's offsets."""
    offset = read_numbers(table, given, "offset")
    if not formula.offsets:
        return offset
    return from_formula(formula.offsets, data, "offset")[0].sum(0) + (
        0 if given is None else offset
    )
