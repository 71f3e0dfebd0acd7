"""The order of each group's rows in time."""

import numpy as np

from hatrix._frames.extras import pd
from hatrix._frames.formula import Formula
from hatrix._frames.groups import Groups
from hatrix._frames.table import Series, Table, as_numbers, as_series, examples, is_quantity
from hatrix._layouts import encode


def order_in_time(table: Table, time: str, groups: Groups | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows by group and time, followed by those that lack either; and which lack a time."""
    if not isinstance(time, str):
        raise TypeError(f"time must name a column, but got {type(time).__name__}.")
    column = table.column(time)
    ranks = _ranks(column, f"The time column {time!r}")
    keys, lost, steps = ranks.astype(np.int64), ranks < 0, int(ranks.max(initial=0)) + 1
    if groups:
        keys += groups.codes * np.int64(steps)
        lost = lost | (groups.codes < 0)
    keys[lost] = keys.max(initial=0) + 1 + np.arange(np.count_nonzero(lost))
    if keys.max(initial=0) > 4 * len(keys):
        keys = encode(keys, "time")[1]
    slots = examples(keys, int(keys.max(initial=0)) + 1)  # a sort by counting
    order = slots[slots >= 0]
    if len(order) < len(keys):
        row = np.argmax(slots[keys] != np.arange(len(keys)))
        group = [str(key.iloc[groups.codes[row]]) for key in groups.keys] if groups else []
        raise ValueError(
            f"Several rows{' of the group ' * bool(group)}{', '.join(group)} have {time} = "
            f"{column.iloc[row]}, so they have no order. Drop the repeats, or name the columns "
            "that tell the series apart in by=."
        )
    return order, ranks < 0


def _ranks(column: Series, what: str) -> np.ndarray:
    """Integers that rise with time, and −1 where it is missing."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        return column.array.codes
    if column.dtype.kind in "iu" and not column.hasnans:
        return encode(column.to_numpy(), "time")[1]
    if column.dtype.kind not in "iumM":  # as floats, those would lose nanoseconds
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = as_series(column.astype(object))
        if not is_quantity(column) and column.notna().any():
            raise TypeError(
                f"{what} must hold numbers, dates or ordered categories, but holds "
                f"{column.dropna().iloc[0]!r}. If it is text, convert it."
            )
        column = as_numbers(column, what)
    return pd.factorize(column, sort=True)[0]


def require_ordered_lags(
    formula: Formula, order: np.ndarray, untimed: np.ndarray, groups: Groups | None
) -> None:
    """Code such as `x.shift(1)` reads the rows as they stand, so they must stand in time order."""
    for expression in formula.expressions:
        if expression.lags:
            codes = groups.codes if groups else np.zeros(len(order), int)
            rows = order[~untimed[order] & (codes[order] >= 0)]
            if np.any((np.diff(rows) < 0) & (np.diff(codes[rows]) == 0)):
                raise ValueError(
                    f"{expression.name} reads neighbouring rows of data, which are not in the "
                    "order of time. Sort data first."
                )
            return
