"""What `lm` returns for a `window`: a fit that ends at each row of the frame."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from hatrix._execution import choice, cores, count, for_each
from hatrix._fitting.fit import Fit
from hatrix._fitting.rolling import ols_rolling, rolling_coefficients
from hatrix._frames.design import Design
from hatrix._frames.estimates import Columns, measures, statuses
from hatrix._frames.fitted import tidy
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame, Repeated, Writer
from hatrix._inference.robust import Robust
from hatrix._kernel import Status
from hatrix._layouts import read_problem

Window: TypeAlias = int | Literal["expanding"]
Extra: TypeAlias = Literal["stderr", "df", "tvalue", "pvalue", "lower", "upper"]


def require_window(window: Window | None, min_rows: object, time: object, robust: Robust) -> None:
    if isinstance(window, str) and window != "expanding":
        raise ValueError(f'window must be a number of rows or "expanding", but got {window!r}.')
    if window is not None and window != "expanding":
        count("window", window)
    if window is None and min_rows is not None:
        raise ValueError("min_rows is only used with window.")
    if window is None and time is not None and robust.lags is None:
        raise ValueError('time is only used with window or with cov="HAC".')


class Rows(NamedTuple):
    """A frame, as `lm` has read it."""

    sample: Sample
    X: np.ndarray
    placed: np.ndarray
    """`(n,)`: the rows that have a group and a time, and so belong to a series."""
    labels: dict[str, Any]
    """The columns of `by` and `time`."""
    responses: Sequence[Any]
    writer: Writer


class RollingModel:
    """A linear model for the window that ends at each row, within that row's group.

    Tables have a row for each row of the data, in its order and with its index, and begin with the
    `by` and `time` columns. Several responses follow one another. Windows are fitted when a table
    first needs them.
    """

    def __init__(
        self, formula: str, design: Design, rows: Rows, window: Window, min_rows: int | None
    ) -> None:
        self.formula, self.window, self._design, self._rows = formula, window, design, rows
        size = None if window == "expanding" else int(window)
        self._options: dict[str, Any] = {"window": size, "min_rows": min_rows}
        self._batches = _batches(rows.sample, rows.placed, size, min_rows is None)
        ols_rolling(**self._arguments(self._batches[0]), **self._options)  # checks the options
        self._places, done = np.zeros(rows.sample.size, np.intp), 0
        for batch in self._batches:
            self._places[batch.rows[batch.ends]] = np.flatnonzero(batch.ends) + done
            done += batch.rows.size

    def _arguments(self, batch: "_Batch") -> dict[str, Any]:
        arguments = self._rows.sample.arguments(self._rows.X, batch.rows)
        if batch.present is not None:
            weights = True if arguments["weights"] is None else arguments["weights"]
            arguments["weights"] = np.where(batch.present, weights, False)
        return arguments

    @functools.cached_property
    def _fits(self) -> list[Fit]:
        return [ols_rolling(**self._arguments(batch), **self._options) for batch in self._batches]

    @functools.cached_property
    def _estimates(self) -> list[Columns]:
        """Alone they take half the time of the `_fits`, and a fraction of the memory."""

        def solve(batch: _Batch) -> Columns:
            arguments = self._arguments(batch)
            problem = read_problem(*(arguments[a] for a in ("X", "y", "weights", "offset")))
            columns = rolling_coefficients(problem, **self._options)
            return dict(zip(self.names, columns, strict=True))

        return list(map(solve, self._batches))

    @property
    def names(self) -> list[str]:
        """The names of the p coefficients."""
        return list(self._design.names)

    def coefficients(self, *extras: Extra, level: float = 0.95) -> Frame:
        """A column of estimates for each coefficient, NaN where its window cannot estimate it.

        Each of the `extras` adds further columns, such as `stderr[x]` for `"stderr"`. `"lower"`
        and `"upper"` are the ends of intervals at this `level`.
        """
        for extra in extras:
            choice("Each extra", extra, get_args(Extra))

        if not extras:
            return self._frame(self._gather(self._estimates))

        def read(fit: Fit) -> Columns:
            ends = fit.conf_int(level) if {"lower", "upper"} & set(extras) else ()
            known = dict(zip(("lower", "upper"), ends, strict=False))
            values = {e: known[e] if e in known else getattr(fit, e) for e in ("coef", *extras)}
            if np.any(fit.status & int(Status.RANK_DEFICIENT)):
                values = {name: np.where(fit.estimable, a, np.nan) for name, a in values.items()}
            return {
                name if kind == "coef" else f"{kind}[{name}]": columns[..., j]
                for kind, columns in values.items()
                for j, name in enumerate(self.names)
            }

        return self._frame(self._gather(list(map(read, self._fits))))

    def statistics(self) -> Frame:
        """Each window's `nobs`, `sigma`, `r2`, …, and its last row's `fitted` and `residual`."""
        sample, X = self._rows.sample, self._rows.X

        def read(fit: Fit, batch: _Batch) -> Columns:
            mean = fit.predict(X[batch.rows][..., None, :])[..., 0]
            return {"nobs": fit.nobs} | measures(fit) | {"fitted": mean}

        values = self._gather(list(map(read, self._fits, self._batches)))
        values["fitted"] += 0 if sample.offset is None else sample.offset
        values |= {"residual": sample.y - values["fitted"], "status": statuses(values["status"])}
        return self._frame(values)

    def _gather(self, parts: list[Columns]) -> Columns:
        """The columns of each batch, `([k], series, m)`, as `([k], n)`."""
        columns = dict.fromkeys(parts[0])

        def join(name: str, _: int) -> None:
            flat = [part[name].reshape(*part[name].shape[:-2], -1) for part in parts]
            columns[name] = np.concatenate(flat, -1).take(self._places, -1)

        for_each(join, parts[0], cores())
        return columns

    def _frame(self, values: Columns) -> Frame:
        sample, _, _, labels, responses, writer = self._rows
        which = {"response": Repeated(responses, np.arange(len(responses))[:, None])}
        parts = labels, which if sample.y.ndim > 1 else {}, values
        return tidy(writer, sample.y.shape, *parts, aligned=True)

    def __repr__(self) -> str:
        sample = self._rows.sample
        fitted = np.count_nonzero(~np.isnan([*self._gather(self._estimates).values()]).all(0))
        kind = (
            "Expanding windows" if self.window == "expanding" else f"Windows of {self.window} rows"
        )
        within = f" within {sample.groups.size:,} groups" if sample.groups else ""
        return (
            f"Rolling linear models: {self.formula}\n"
            f"{kind}{within}: {fitted:,} of {sample.y.size:,} have estimates\n"
            "coefficients() and statistics() have a row for each."
        )


class _Batch(NamedTuple):
    """Rows of the frame, laid out as `(series, m)`."""

    rows: np.ndarray
    ends: np.ndarray
    """Where the window that ends there is that row's own."""
    present: np.ndarray | None = None
    """Where the row is no filler, if there are any."""


def _batches(sample: Sample, placed: np.ndarray, window: int | None, whole: bool) -> list[_Batch]:
    """The first batch is one filler, whose empty fit serves every row that has no window.

    If only `whole` windows count, the groups are joined end to end, and the windows that reach
    across two are not read. Otherwise long groups are joined with a window of fillers between them,
    and the others are batched by length. So no layout has more than twice the rows.
    """
    codes = sample.groups.codes if sample.groups else np.zeros(sample.size, np.int32)
    order = sample.order
    if order is None:
        order = np.argsort(codes.view(np.uint32), kind="stable")  # −1 comes last
    lengths = np.bincount(codes if placed.all() else codes[placed])
    starts = np.cumsum(lengths) - lengths
    batches = [_Batch(np.zeros((1, 1), int), *np.zeros((2, 1, 1), bool))]
    joined = lengths >= (window or np.inf)
    if window and whole:
        early = np.minimum(lengths, window - 1)
        ends = np.repeat(np.tile([False, True], len(early)), np.c_[early, lengths - early].ravel())
        return batches + [_Batch(order[None, : len(ends)], ends[None])] * bool(joined.any())
    if window and joined.any():
        spans = lengths[joined] + window - 1
        position = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - lengths[joined], spans)
        rows = order.take(np.repeat(starts[joined], spans) + position, mode="clip")[None]
        batches.append(_Batch(rows, position[None] >= 0, position[None] >= 0))
    short = (lengths > 0) & ~joined
    kinds = np.frexp(lengths)[1]
    for kind in np.unique(kinds[short]):
        chosen = short & (kinds == kind)
        position, own = np.arange(lengths[chosen].max()), lengths[chosen, None]
        inside = position < own
        batches.append(_Batch(order[starts[chosen, None] + position * inside], inside, inside))
    return batches
