"""What `lm` returns for a `window`: a fit that ends at each row of the frame."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from hatrix._execution import choice, count, require_memory
from hatrix._fitting.fit import Fit
from hatrix._fitting.rolling import ols_rolling
from hatrix._frames.design import Design
from hatrix._frames.estimates import Columns, measures, statuses
from hatrix._frames.fitted import tidy
from hatrix._frames.rows import each_row
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame, Repeated, Writer
from hatrix._inference.robust import Robust
from hatrix._kernel import Status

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
    `by` and `time` columns. Several responses follow one another.
    """

    def __init__(
        self, formula: str, design: Design, rows: Rows, window: Window, min_rows: int | None
    ) -> None:
        self.formula, self.window, self._design, self._rows = formula, window, design, rows
        sample, size = rows.sample, None if window == "expanding" else int(window)
        nbytes = 8 * sample.y.size * (len(design.names) + 2) ** 2
        require_memory(nbytes, f"The fits of {sample.y.size:,} windows", "Fit fewer at a time.")
        self._fits: list[tuple[Fit, np.ndarray]] = []
        self._places, done = np.zeros(sample.size, np.intp), 0
        for batch in _batches(sample, rows.placed, size, min_rows is None):
            arguments = sample.arguments(rows.X, batch.rows)
            if batch.present is not None:
                weights = True if arguments["weights"] is None else arguments["weights"]
                arguments["weights"] = np.where(batch.present, weights, False)
            fit = ols_rolling(window=size, min_rows=min_rows, **arguments)
            self._fits.append((fit, batch.rows))
            places = np.flatnonzero(batch.ends)
            self._places[batch.rows.take(places)] = places + done
            done += batch.rows.size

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

        def read(fit: Fit, _: np.ndarray) -> Columns:
            ends = fit.conf_int(level) if {"lower", "upper"} & set(extras) else ()
            known = dict(zip(("lower", "upper"), ends, strict=False))
            values = {e: known[e] if e in known else getattr(fit, e) for e in ("coef", *extras)}
            deficient = np.nonzero(fit.status & int(Status.RANK_DEFICIENT))
            if deficient[0].size:
                shown = np.ones(fit.coef.shape, bool)
                shown[deficient] = fit[deficient].estimable
                values = {name: np.where(shown, a, np.nan) for name, a in values.items()}
            return values

        columns = {
            name if kind == "coef" else f"{kind}[{name}]": values[..., j]
            for kind, values in self._gather(read).items()
            for j, name in enumerate(self.names)
        }
        return self._frame(columns)

    def statistics(self) -> Frame:
        """Each window's `nobs`, `sigma`, `r2`, …, and its last row's `fitted` and `residual`."""
        sample, X = self._rows.sample, self._rows.X

        def read(fit: Fit, rows: np.ndarray) -> Columns:
            mean = fit.predict(X[rows][..., None, :])[..., 0]
            return {"nobs": fit.nobs} | measures(fit) | {"fitted": mean}

        values = self._gather(read)
        values["fitted"] += 0 if sample.offset is None else sample.offset
        values |= {"residual": sample.y - values["fitted"], "status": statuses(values["status"])}
        return self._frame(values)

    def _gather(self, read: Callable[[Fit, np.ndarray], Columns]) -> Columns:
        """What is read from each batch, `([k], series, m, ...)`, as `([k], n, ...)`."""
        axis, parts = self._rows.sample.y.ndim - 1, [read(*batch) for batch in self._fits]

        def join(name: str) -> np.ndarray:
            arrays = (part[name] for part in parts)
            flat = [a.reshape(*a.shape[:axis], -1, *a.shape[axis + 2 :]) for a in arrays]
            return np.concatenate(flat, axis).take(self._places, axis)

        return {name: join(name) for name in parts[0]}

    def _frame(self, values: Columns) -> Frame:
        sample, _, _, labels, responses, writer = self._rows
        which = {"response": Repeated(responses, np.arange(len(responses))[:, None])}
        parts = each_row(labels), which if sample.y.ndim > 1 else {}, values
        return tidy(writer, sample.y.shape, *parts, aligned=True)

    def __repr__(self) -> str:
        sample = self._rows.sample
        fitted = np.count_nonzero(self._gather(lambda fit, _: {"rank": fit.rank})["rank"])
        kind = (
            "Expanding windows" if self.window == "expanding" else f"Windows of {self.window} rows"
        )
        within = f" within {sample.groups.size:,} groups" if sample.groups else ""
        return (
            f"Rolling linear models: {self.formula}\n"
            f"{kind}{within}: {fitted:,} of {sample.y.size:,} are fitted\n"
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
    size = sample.groups.size if sample.groups else 1
    codes = np.where(placed, sample.groups.codes if sample.groups else 0, size)
    order = np.argsort(codes, kind="stable") if sample.order is None else sample.order
    lengths = np.bincount(codes, minlength=size)[:size]
    starts = np.cumsum(lengths) - lengths
    batches = [_Batch(np.zeros((1, 1), int), *np.zeros((2, 1, 1), bool))]
    joined = lengths >= (window or np.inf)
    if window and joined.any():
        gap = 0 if whole else window - 1
        spans = lengths[joined] + gap
        position = np.arange(spans.sum()) - np.repeat(np.cumsum(spans) - spans + gap, spans)
        rows = order.take(np.repeat(starts[joined], spans) + position, mode="clip")[None]
        ends = position[None] >= window - 1 - gap
        batches.append(_Batch(rows, ends, None if whole else ends))
    short = (lengths > 0) & ~joined & (window is None or not whole)
    kinds = np.frexp(lengths)[1]
    for kind in np.unique(kinds[short]):
        chosen = short & (kinds == kind)
        position, own = np.arange(lengths[chosen].max()), lengths[chosen, None]
        inside = position < own
        batches.append(_Batch(order[starts[chosen, None] + position * inside], inside, inside))
    return batches
