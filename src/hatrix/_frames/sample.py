"""The rows of a batch of models, and the array functions that read them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._execution import ArrayLike, require_memory, rounded
from hatrix._fitting.fit import Fit
from hatrix._fitting.groups import ols_groups
from hatrix._fitting.ols import ols
from hatrix._frames.errors import Errors, shared
from hatrix._frames.expressions import Categories
from hatrix._frames.extras import pd
from hatrix._frames.formula import Formula
from hatrix._frames.groups import Groups
from hatrix._frames.pieces import in_batches, join
from hatrix._frames.responses import from_formula
from hatrix._frames.table import Table, as_numbers, in_chunks
from hatrix._inference.batch import operand_of
from hatrix._inference.influence import Influence, influence_of
from hatrix._inference.robust import Robust
from hatrix._layouts import read_absorbed, read_groups, read_problem, solve_absorbed


@dataclasses.dataclass(frozen=True)
class Sample:
    """Everything about the rows but the design. The batch is `([responses], [groups])`."""

    y: np.ndarray
    """`(n,)` or `(k, n)`."""
    used: np.ndarray
    """`(k, n)`: the rows that are complete and have weight."""
    weights: np.ndarray | None
    """`(n,)` or `(k, n)`."""
    offset: np.ndarray | None
    groups: Groups | None
    clusters: tuple[np.ndarray, ...]
    """`(n,)` codes for each way of clustering."""
    robust: Robust
    order: np.ndarray | None
    """`(n,)`: the rows by group and then by time, if a time is named. The rest come last."""
    absorbed: dict[str, np.ndarray]
    """`(n,)` codes of each factor."""
    errors: Errors | None

    @property
    def size(self) -> int:
        return self.y.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.y.shape[:-1] + ((self.groups.size,) if self.groups else ())

    def of_responses(self, chosen: Any) -> "Sample":
        weights = self.weights
        if weights is not None and weights.ndim > 1:
            weights = weights[chosen]
        return dataclasses.replace(self, y=self.y[chosen], used=self.used[chosen], weights=weights)

    def jointly(self) -> "Sample":
        """With only the rows that every response has."""
        return dataclasses.replace(self, used=np.broadcast_to(self.used.all(0), self.used.shape))

    def fit(self, X: np.ndarray) -> Fit:
        """The one place where `lm` and its tables fit a design `X (n, p)` to these rows."""
        errors, rows = self.errors, self.order if self.robust.lags is not None else None
        if errors and errors.needs_all_rows:
            return errors.fit(None, X=X, y=self.y, weights=self.precisions, offset=self.offset)
        if errors or self.absorbed:
            # A row that is dropped must not add a level, or make a factor cut across the clusters.
            kept = np.asarray(self.used.any(0))
            rows = np.flatnonzero(kept) if rows is None else rows[kept[rows]]
            return (
                self._fit_groups(X, rows, self.groups) if self.groups else self._fit_rows(X, rows)
            )
        arguments = self.arguments(X, rows)
        if self.groups:
            codes = take(np.maximum(self.groups.codes, 0), rows)
            return ols_groups(groups=codes, num_groups=self.groups.size, **arguments)
        return ols(**arguments)

    def _fit_groups(self, X: np.ndarray, rows: np.ndarray, groups: Groups) -> Fit:
        """Each further batch is compiled anew, which takes as long as some millions of numbers."""
        spare = (1 << 21 if self.errors else 1 << 14) / (len(self.used) + X.shape[-1])
        members, tables = zip(
            *in_batches(rows, groups.codes[rows], groups.size, spare), strict=True
        )
        if self.robust.kind not in ("CR2", "HC2", "HC3"):
            return join([self._fit_rows(X, table) for table in tables], members)
        # Beside absorbed effects, these need labels that all the models of a fit share.
        each = (own[own >= 0] for table in tables for own in table)
        fits = [self._fit_rows(X, own)[..., None] for own in each]
        return join(fits, list(np.concatenate(members)[:, None]))

    def _fit_rows(self, X: np.ndarray, rows: np.ndarray) -> Fit:
        """A model's `rows ([groups], m)` are padded with its first, at weight 0."""
        rows = rows if rows.size else np.array([-1])
        if not (present := rows >= 0).all():
            rows = np.where(present, rows, np.where(present[..., :1], rows[..., :1], self._first))
        whole = rows.shape == (self.size,) and not self.errors and self.order is None
        given = self.arguments(X, None if whole else rows)
        if not present.all():
            given["weights"] = present if given["weights"] is None else given["weights"] * present
        if (
            given["weights"] is not None
            and given["weights"].dtype == bool
            and given["weights"].all()
        ):
            given["weights"] = None
        if not self.errors:
            return ols(
                **given, absorb=[take(a, None if whole else rows) for a in self.absorbed.values()]
            )
        given = {name: given[name] for name in ("y", "weights", "offset")}
        return self.errors.fit(rows, X=shared(X[rows], rows), **given)

    @functools.cached_property
    def _first(self) -> int:
        return int(np.argmax(self.used.any(0)))

    def rows_by_model(self, width: int = 1) -> np.ndarray:
        """`([groups], m)`: the rows that some response uses, padded with −1."""
        rows = np.flatnonzero(self.used.any(0))
        if not self.groups:
            return rows if rows.size else np.array([-1])
        codes = self.groups.codes[rows]
        counts = np.bincount(codes, minlength=self.groups.size)
        longest = max(int(counts.max()), 1)
        what = f"{len(counts):,} groups padded to the {longest:,} rows of the largest"
        require_memory(32 * len(counts) * longest * width, what, "Take the large groups apart.")
        padded = np.full((len(counts), longest), -1)
        padded[np.arange(longest) < counts[:, None]] = rows[np.argsort(codes, kind="stable")]
        return padded

    def less_absorbed(self, values: np.ndarray) -> np.ndarray:
        """`([k], n)`: the residuals of such `values` on the absorbed effects."""
        used = self.used & np.isfinite(values)  # a group may have failed
        sound, weights = used.reshape(self.y.shape), dataclasses.replace(self, used=used).precisions
        problem = read_problem(np.zeros((self.size, 1)), values, weights)
        within, _ = solve_absorbed(problem, read_absorbed([*self.absorbed.values()], problem))
        return np.where(sound, rounded(within.y.value, problem.dtype), np.nan)

    def arguments(self, X: np.ndarray, rows: np.ndarray | None = None) -> dict[str, Any]:
        """Those of `ols`, for all rows or for some. `rows (..., m)` give a batch of models."""
        columns = {"y": self.y, "weights": self.precisions, "offset": self.offset}
        arguments = {name: take(column, rows) for name, column in columns.items()}
        ways = tuple(take(codes, rows) for codes in self.clusters)
        arguments["clusters"] = ways[0] if len(ways) == 1 else ways or None
        return {
            "X": take(X, rows, 0),
            "cov": self.robust.kind,
            "lags": self.robust.lags,
        } | arguments

    @functools.cached_property
    def precisions(self) -> np.ndarray | None:
        """Weights, or a mask, that are 0 for a row out of use, whatever the row holds."""
        if self.used.all():
            return self.weights
        used = self.used[0] if self._same_rows() else self.used
        return used if self.weights is None else np.where(used, self.weights, 0)

    def influence(self, X: np.ndarray, fit: Fit) -> Influence:
        problem = read_problem(X, self.y, self.precisions, self.offset)
        solved = operand_of(fit).holding(fit._estimate.solution)
        if not self.groups:
            return influence_of(solved, problem)
        grouping = read_groups(np.maximum(self.groups.codes, 0), self.groups.size, problem)
        return influence_of(solved, problem, grouping)

    def _same_rows(self) -> bool:
        """Whether all responses use the same rows, so that they can share a design's factor."""
        return bool((self.used == self.used[0]).all())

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
        used = self.used[:1] if self._same_rows() else self.used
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

    def has_levels(self, *factors: Categories) -> np.ndarray:
        """`(..., cells)`: whether each model has a row of each combination of their levels."""
        sizes = [len(factor.levels) for factor in factors]
        cells = np.ravel_multi_index([factor.codes for factor in factors], sizes, "clip")
        return self.tally(cells, math.prod(sizes)) > 0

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

    def count_levels(self, codes: np.ndarray) -> np.ndarray:
        """The number of levels in each model. Those that use the same rows share an entry."""
        used, model, batch = self._models()
        size = self.size  # no code is as large
        pairs = pd.unique((model * size + codes)[used])
        return np.bincount(pairs // size, minlength=math.prod(batch))

    def mean_response(self) -> np.ndarray:
        """`(...)`: the unweighted mean of each model's response."""
        y = np.where(self.used, self.y, 0)
        if self.groups:
            codes = np.maximum(self.groups.codes, 0)
            sums = np.array([np.bincount(codes, row, self.groups.size) for row in y])
        else:
            sums = y.sum(-1)
        with np.errstate(invalid="ignore"):
            return sums.reshape(self.shape) / self.tally()[..., 0]


def take(values: Any, rows: np.ndarray | None, axis: int = -1) -> Any:
    if values is None or rows is None:
        return values
    if axis % values.ndim:
        return values.take(rows, axis)
    flat, taken = rows.ravel(), np.empty((rows.size, *values.shape[1:]), values.dtype)
    values = np.ascontiguousarray(values)
    in_chunks(lambda part: values.take(flat[part], 0, taken[part], "wrap"), rows.size)
    return taken.reshape(rows.shape + values.shape[1:])


def as_names(given: str | Sequence[str] | None, what: str) -> list[str]:
    names = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name or a list of names, not {type(given).__name__}.")
    return list(dict.fromkeys(names))


def read_numbers(table: Table, given: str | ArrayLike | None, what: str) -> np.ndarray | None:
    if given is None:
        return None
    label = f"The {what} column {given!r}" if isinstance(given, str) else what
    return as_numbers(table.beside(given, what), label).copy()


def read_offset(table: Table, given: str | ArrayLike | None, formula: Formula) -> np.ndarray | None:
    """The sum of the argument and of the formula's offsets."""
    offset = read_numbers(table, given, "offset")
    if not formula.offsets:
        return offset
    data = table.read(name for expression in formula.offsets for name in expression.columns)
    own = from_formula(formula.offsets, data, "offset")[0].sum(0)
    return own if offset is None else own + offset
