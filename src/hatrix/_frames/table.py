"""Reads the columns of any frame as pandas series, and writes frames of the same library."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hatrix._execution import cores, for_each
from hatrix._frames.extras import nw, pd
from hatrix._frames.matching import Order, is_key, is_numbering, match_rows, require_order
from hatrix._frames.times import days, time_kind
from hatrix._layouts.labels import encode

Frame: TypeAlias = Any
"""A pandas or polars data frame, an Arrow table, or as input a dict of columns."""

Series: TypeAlias = Any
"""A pandas series with a default index: the one form in which columns are read."""


class Table:
    """A caller's frame."""

    def __init__(self, data: Frame, name: str = "data") -> None:
        if isinstance(data, Mapping):
            data = _from_columns(data, name)
        self.frame, self.name = nw.from_native(data, eager_only=True, pass_through=True), name
        if not isinstance(self.frame, nw.DataFrame):
            raise TypeError(
                f"{name} must be a pandas or polars data frame, an Arrow table or a dict of "
                f"columns, but got {type(data).__name__}. Collect a lazy frame first."
            )
        self.names, self.size = self.frame.columns, len(self.frame)
        self.writer = Writer(self.frame.implementation, nw.maybe_get_index(self.frame))

    def column(self, name: str) -> Series:
        if name not in self.names:
            if name in getattr(self.writer.row_index, "names", ()):
                raise ValueError(f"{name!r} is in the index. Pass {self.name}.reset_index().")
            raise unknown("column", name, self.names, self.name)
        if self.frame.implementation.is_pandas():
            return as_series(self.frame.to_native()[name])
        series = self.frame.get_column(name)
        if series.dtype.is_integer() and series.null_count():  # as floats, long labels would merge
            whole, null = series.fill_null(0).to_numpy(), series.is_null().to_numpy()
            return pd.Series(pd.arrays.IntegerArray(whole, null))
        if series.dtype == nw.Date and not series.implementation.is_polars():
            series = series.cast(nw.Datetime("ms"))  # or each would become a Python object
        is_polars = series.implementation.is_polars()
        return as_series(_from_polars(series) if is_polars else series.to_native().to_pandas())

    def read(self, names: Iterable[str]) -> dict[str, Series]:
        return {name: self.column(name) for name in dict.fromkeys(names)}

    def is_text(self, name: str) -> bool:
        return self.frame.get_column(name).dtype in (nw.String, nw.Object)

    def beside(self, given: Any, what: str) -> Series:
        """A column by its name, or a value for each row."""
        if isinstance(given, str):
            return self.column(given)
        given = from_xarray(given)
        if isinstance(given, pd.Series):
            others = [name for name in self.names if not is_key(name)]
            given = given.iloc[self.order_of(given.index, what, others)]
        if np.shape(given) != (self.size,):
            raise ValueError(
                f"{what} must name a column or hold a value for each of the {self.size} rows, "
                f"but has shape {np.shape(given)}."
            )
        return as_series(given)

    def order_of(self, labels: Any, what: str, numbers: Collection[str]) -> Order:
        """Where each row is among `labels`, an index. Integers in `numbers` name no rows."""
        index = self.writer.row_index
        if index is not None and labels.equals(index):
            return slice(None)
        kinds = {} if is_numbering(labels) else self.frame.schema
        counted = labels.dtype.kind in "iu"
        columns = {
            name: self.column(name)
            for name, kind in kinds.items()
            if not kind.is_float()
            and not kind.is_nested()
            # An integer index is most often what is left of row numbers, and no name.
            and not (counted and (name in numbers or not kind.is_integer()))
        }
        return match_rows(labels, index, columns, what)


def from_xarray(given: Any) -> Any:
    """A DataArray as a pandas series or frame, which keeps its labels."""
    return given.to_pandas() if hasattr(given, "coords") and given.ndim in (1, 2) else given


def _from_columns(data: Mapping[str, Any], name: str) -> Frame:
    """pandas would join series on all their labels, sort them, and put lists beside the result."""
    if all(map(pd.api.types.is_scalar, data.values())):
        return pd.DataFrame([dict(data)])
    columns = {key: from_xarray(values) for key, values in data.items()}
    labelled = [key for key, values in columns.items() if isinstance(values, pd.Series)]
    index = columns[labelled[0]].index if labelled else None
    for key in labelled[1:]:
        places = f"{name}[{key!r}]", f"{name}[{labelled[0]!r}]"
        order = require_order(columns[key].index, index, *places, "Join them in a frame first.")
        columns[key] = columns[key].iloc[order].set_axis(index)
    return pd.DataFrame(columns, index)


def _from_polars(series: Any) -> Any:
    """Without Arrow, which `to_pandas` needs, and without making a Python string for each row."""
    if series.dtype == nw.Datetime and series.dtype.time_zone:
        return pd.to_datetime(series.to_numpy(), utc=True).tz_convert(series.dtype.time_zone)
    if series.dtype not in (nw.String, nw.Categorical, nw.Enum):
        return series.to_numpy()
    coded = series.cast(nw.Categorical) if series.dtype == nw.String else series
    ids, codes = encode(coded.to_native().to_physical().cast(int).fill_null(-1).to_numpy(), "")
    labels = series[examples(codes, len(ids))].to_list()
    order = [label for label in labels if label is not None] if series.dtype == nw.Enum else None
    return pd.Categorical(labels, order, ordered=order is not None).take(codes)


def examples(codes: np.ndarray, count: int) -> np.ndarray:
    """`(count,)`: a row that has each code, or −1. Codes of −1 are passed over."""
    rows = np.full(count + 1, -1)
    rows[codes] = np.arange(len(codes))
    return rows[:-1]


def in_chunks(work: Callable[[slice], Any], n: int, size: int = 1 << 14) -> None:
    """Call `work` on consecutive slices of n rows, on every core."""
    starts = range(0, n, size)
    for_each(lambda at, _: work(slice(at, at + size)), starts, min(cores(), len(starts)))


def as_series(values: Any) -> Series:
    """With a proper dtype for numbers, booleans and dates that are held as Python objects."""
    if isinstance(values, pd.Series):
        series = values.reset_index(drop=True)
    else:
        series = pd.Series(values, copy=False)
    if series.dtype != object:
        return series
    held = pd.api.types.infer_dtype(series.dropna())
    if held in ("floating", "mixed-integer-float", "decimal", "empty"):
        return series.where(series.notna(), np.nan).astype(float)
    if held in ("date", "datetime"):
        zones = {getattr(value, "tzinfo", None) for value in series.dropna()}
        return pd.to_datetime(series, utc=len(zones) > 1)
    return series.convert_dtypes() if held in ("boolean", "integer", "timedelta") else series


def is_quantity(series: Series) -> bool:
    numeric = series.dtype.kind in "iuf" or str(series.dtype).startswith("decimal")
    return numeric or time_kind(series) is not None


def as_numbers(series: Series, what: str) -> np.ndarray:
    """Float64, with NaN for null. Dates are days since 1970, and durations are days."""
    if time_kind(series):
        return days(series, what)
    if not is_quantity(series) and series.dtype.kind != "b":
        raise TypeError(
            f"{what} must hold real numbers, but holds {example_of_text(series.dropna())!r}. "
            "If it is a column of numbers that was read as text, convert it."
        )
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy(float)
    return series.to_numpy(float, na_value=np.nan)


def example_of_text(values: Any) -> Any:
    """The first value that is no number, which is likely why a column was read as text."""
    values = pd.Series(np.asarray(values, object))
    odd = values[pd.to_numeric(values.astype(str), errors="coerce").isna()]
    return next(iter(odd if len(odd) else values), None)


def is_numeral(values: Collection[Any]) -> bool:
    """Whether most of these are like "1,5", "$3", "7 kg", "2024-01-31" or "31 Jan 2024"."""
    month = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
    date = rf"(\d+\W*{month}|{month}\W+\d+)\W*\d\d[\d\W]*"
    numeral = re.compile(rf"\W*\d([\d\W]|T\d)*(e[-+]?\d+|Z| [^\W\d]+)?\s*|{date}", re.IGNORECASE)
    return 2 * sum(bool(numeral.fullmatch(str(value))) for value in values) > len(values)


def factorize(series: Series) -> tuple[np.ndarray, Any]:
    """Codes, −1 where missing, and the levels that occur: sorted, or in a categorical's order.

    Blank text is missing: it is how some readers give an empty field.
    """
    codes, levels = _factorize(series)
    if levels.dtype.kind == "O":
        kept = np.array([not isinstance(a, str) or bool(a.strip()) for a in levels.tolist()])
        if not kept.all():
            return np.append(np.where(kept, kept.cumsum() - 1, -1), -1)[codes], levels[kept]
    return codes, levels


def _factorize(series: Series) -> tuple[np.ndarray, Any]:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "iu":
        levels, codes = encode(series.to_numpy(), "labels")
        return codes, pd.Index(levels)
    if isinstance(series.dtype, pd.CategoricalDtype):
        ids, codes = encode(series.array.codes, "labels")
        return codes - np.any(ids < 0), series.dtype.categories[ids[ids >= 0]]
    if series.dtype.kind == "f":  # a nullable column can hold NaN beside null
        series = pd.Series(as_numbers(series, "labels"))
    codes, levels = pd.factorize(series, sort=True)
    return codes, pd.Index(levels.tolist(), tupleize_cols=False)


def unknown(kind: str, name: Any, known: Iterable[Any], where: str) -> ValueError:
    known = list(known)
    folded = {str(other).casefold(): other for other in known}
    close = difflib.get_close_matches(str(name).casefold(), folded, 1)
    listed = ", ".join(map(repr, known[:12])) + (", …" if len(known) > 12 else "")
    hint = f"Did you mean {folded[close[0]]!r}?" if close else f"It has {listed or 'none'}."
    return ValueError(f"There is no {kind} {name!r} in {where}. {hint}")


class Repeated(NamedTuple):
    """A column of labels, `values[positions]`."""

    values: Any
    positions: Any


class Writer(NamedTuple):
    """The library of a caller's frame, and its index if it has one."""

    backend: Any
    row_index: Any

    def write(self, columns: dict[str, Any], rows: Order | None = None) -> Frame:
        """A frame of flat columns. Given the input `rows` that it describes, it has their index."""
        made = {
            name: self._labels(values) if isinstance(values, Repeated) else values
            for name, values in columns.items()
        }
        frame = nw.from_dict(made, backend=self.backend).to_native()
        if rows is not None and self.row_index is not None:
            frame.index = self.row_index[rows]
        return frame

    def _labels(self, labels: Repeated) -> Any:
        values = labels.values
        if not isinstance(values, nw.Series):
            values = nw.new_series("", list(values), backend=self.backend)
        # polars would read narwhals' own series through pyarrow, which may not be installed.
        return nw.maybe_reset_index(values[labels.positions]).to_native()
