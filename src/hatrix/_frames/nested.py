"""Tests between two models, if one is a special case of the other."""

import dataclasses
from typing import Any

import numpy as np

from hatrix._distributions import chi2_pvalue, f_log_pvalue
from hatrix._errors import AR1, Kinship, RandomEffects
from hatrix._fitting.fit import Fit
from hatrix._fitting.ols import ols
from hatrix._frames.errors import Errors, effect_columns
from hatrix._frames.estimates import Columns, elementwise, once
from hatrix._frames.fitted import Fitted
from hatrix._frames.groups import determines
from hatrix._frames.sample import Sample
from hatrix._frames.table import Frame
from hatrix._inference.compare import compare as compare_fits
from hatrix._inference.robust import Robust


def compare(one: Fitted, two: Fitted) -> Frame:
    a, b = one.sample, two.sample
    for name, own in _identity(a).items():
        if not np.array_equal(own, _identity(b)[name], equal_nan=True):
            raise ValueError(f"To be compared, models must have the same {name}.")
    absorbed, structured = a.absorbed | b.absorbed, a.errors or b.errors
    if absorbed and structured:
        raise ValueError("A model with absorbed effects cannot be compared with a mixed one.")
    test = vars(compare_fits(one.fit, two.fit))
    if absorbed:
        test = _by_sums_of_squares(one.fit, two.fit)
    # Least squares tells the spans of the designs, whatever the errors are.
    plain = dataclasses.replace(a, errors=None, absorbed=absorbed, robust=Robust("classical", None))
    rank, used = plain.fit(np.concatenate([one.X, two.X], -1)).rank, np.asarray(a.used.any(0))
    nested = (rank == two.fit.rank) & _is_within(a.errors, b.errors, used)
    nested |= (rank == one.fit.rank) & _is_within(b.errors, a.errors, used)
    values: Columns = {"df": test["df"], "df_resid": np.minimum(one.fit.df_resid, two.fit.df_resid)}
    for name in ("fvalue", "pvalue", "lr", "lr_pvalue"):
        values[name] = np.where(nested, test[name], np.nan)
    values["nested"] = nested
    if structured:
        values["df_den"] = np.where(np.isnan(values["fvalue"]), np.nan, test["df_resid"])
    return one.frame({}, once(values))


def _identity(sample: Sample) -> Columns:
    return {
        "responses": sample.y,
        "groups": sample.groups.codes if sample.groups else 0,
        "weights": 1 if sample.weights is None else sample.weights,
        "offset": 0 if sample.offset is None else sample.offset,
        "complete rows. Drop those that lack a column of either before fitting": sample.used,
    }


def _by_sums_of_squares(a: Fit, b: Fit) -> Columns:
    """Fits that absorb different effects cannot tell that they are of the same response."""
    df, df_resid = np.abs(a.rank - b.rank), np.minimum(a.df_resid, b.df_resid)
    with np.errstate(all="ignore"):
        gain: Any = np.maximum(np.where(a.rank > b.rank, b.rss / a.rss, a.rss / b.rss) - 1, 0)
        gain = np.where((df > 0) & (df_resid > 0) & np.isfinite(gain), gain, np.nan)
        F, lr = gain * df_resid / df, a.nobs * np.log1p(gain)
    values = {"df": df, "fvalue": F, "pvalue": np.exp(elementwise(f_log_pvalue, F, df, df_resid))}
    return values | {"lr": lr, "lr_pvalue": elementwise(chi2_pvalue, lr, df)}


def _is_within(small: Errors | None, large: Errors | None, used: np.ndarray) -> bool:
    """Whether every covariance that one allows on the `used (n,)` rows, the other does too."""
    if small is None or large is None:
        return small is None
    if small.needs_all_rows or large.needs_all_rows:
        return True  # only its author can know
    return all(
        any(_covers(outer.structure, inner.structure, used) for outer in large.parts)
        for inner in small.parts
    )


def _covers(outer: Any, inner: Any, used: np.ndarray) -> bool:
    def refines(*codes: Any) -> bool:
        return determines(
            *(np.broadcast_to(0 if a is None else a, used.shape)[used] for a in codes)
        )

    def spans(wide: np.ndarray, narrow: np.ndarray) -> bool:
        return bool(
            ols(np.c_[wide, narrow][used], used[used]).rank == ols(wide[used], used[used]).rank
        )

    if type(outer) is not type(inner):
        return False
    if isinstance(outer, Kinship):
        return np.array_equal(outer.K, inner.K)
    same = refines(outer.groups, inner.groups) and refines(inner.groups, outer.groups)
    if isinstance(outer, AR1):
        return same and np.ptp((outer.time - inner.time)[used]) == 0
    if isinstance(outer, RandomEffects):
        return same and spans(effect_columns(outer), effect_columns(inner))
    if outer.groups is not None and inner.groups is not None:
        return refines(outer.groups, inner.groups)
    wide, narrow = (
        np.c_[np.ones(len(used)), a.log_linear]
        if a.groups is None
        else a.groups[:, None] == np.unique(a.groups)
        for a in (outer, inner)
    )
    return spans(wide, narrow)
