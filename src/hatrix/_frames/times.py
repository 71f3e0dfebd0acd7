"""Dates, periods, durations and times of day, of any library, as numbers of days."""

import datetime
from typing import Any

import numpy as np

from hatrix._frames.extras import pd

_DAY = datetime.timedelta(days=1)
_EPOCH = {"year": 1970, "month": 1, "day": 1, "hour": 0, "minute": 0, "second": 0, "microsecond": 0}


def time_kind(series: Any) -> str | None:
    """In words, the kind of time in a pandas series. Days of two kinds cannot be compared."""
    if series.dtype.kind not in "OMm" or isinstance(
        series.dtype, pd.CategoricalDtype | pd.StringDtype
    ):
        return None
    present = series.notna().to_numpy()
    first: Any = series.iloc[present.argmax()] if present.any() else None
    if isinstance(first, datetime.date | np.datetime64 | pd.Period) or series.dtype.kind == "M":
        return "dates with a time zone" if getattr(first, "tzinfo", None) else "dates"
    if isinstance(first, datetime.timedelta | np.timedelta64 | pd.DateOffset | pd.offsets.Day):
        return "durations"
    if isinstance(first, datetime.time):
        return "times of day"
    if type(first).__module__.startswith("cftime"):
        return f"dates of the {first.calendar} calendar"
    return "durations" if series.dtype.kind == "m" else None


def days(series: Any, what: str) -> np.ndarray:
    """Since 1970 for dates, with a period at its start, and since midnight for times of day."""
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.start_time
    if series.dtype.kind in "mM" and not isinstance(series.dtype, pd.ArrowDtype):
        values = (series.dt.tz_convert(None) if hasattr(series.dtype, "tz") else series).to_numpy()
        elapsed = values - np.datetime64(0, "s") if series.dtype.kind == "M" else values
        return elapsed / np.timedelta64(1, "D")
    codes, distinct = pd.factorize(series)
    return np.array([_days(value, what) for value in distinct] + [np.nan])[codes]


def _days(value: Any, what: str) -> float:
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, datetime.date | np.datetime64):
        return (pd.Timestamp(value).asm8 - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return pd.Timedelta(value).asm8 / np.timedelta64(1, "D")
    if isinstance(value, datetime.time):
        return _days(datetime.datetime.combine(datetime.date(1970, 1, 1), value), what)
    if type(value).__module__.startswith("cftime"):
        return (value - value.replace(**_EPOCH)) / _DAY
    if isinstance(value, pd.DateOffset | pd.offsets.Day):
        starts = map(pd.Timestamp, ("1970-01-01", "1972-02-05"))
        one, other = ((start + value) - start for start in starts)
        if one == other:
            return one / _DAY
        raise TypeError(f"{what} holds {value!r}, which has no fixed length. Convert it to days.")
    raise TypeError(f"{what} holds {value!r} among dates or times. Correct it, or make it null.")


def require_same_kind(fitted: Any, new: Any, name: str) -> None:
    """A year must not be read as days since 1970, nor a local time as UTC."""
    before, now = time_kind(fitted), time_kind(new)
    if before != now and new.notna().any():
        raise TypeError(
            f"{name!r} was fitted as {before or fitted.dtype}, but now holds {now or new.dtype} "
            f"values such as {new.dropna().tolist()[0]!r}. Convert it."
        )
