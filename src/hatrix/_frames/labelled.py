"""Fits along a named dimension of xarray data, in memory or chunked with Dask."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from hatrix._execution import import_extra, precision_of
from hatrix._fitting.ols import ols
from hatrix._frames.matching import require_order
from hatrix._frames.table import as_numbers, as_series
from hatrix._frames.times import time_kind

_PER_TERM = ("coef", "stderr", "tvalue", "pvalue")
_PER_MODEL = ("rss", "r2")
_COUNTS = ("nobs", "df_resid", "status")


def ols_xarray(
    X: Any,
    y: Any,
    dim: Hashable,
    *,
    weights: Any = None,
    nan_policy: str = "omit",
    ginv: str = "drop",
    cov: str = "classical",
    lags: int | None = None,
) -> Any:
    """Fit a model along `dim` at every other position of `y`. Chunked input gives a lazy result.

    Args:
        X: A Dataset with a variable for each column, to which no intercept is added. Or None, for
            an intercept and a trend in the coordinate of `dim`. A trend in dates or times counts
            days since the earliest, and dates in a Dataset are days since 1970.
        y: A DataArray.
        dim: The dimension of the observations.
        weights: A DataArray. Like X, it must have the labels that `y` has, in any order.

    The other arguments are those of `ols`, but gaps are omitted by default, as in xarray.

    Returns:
        A Dataset of `coef`, `stderr`, `tvalue` and `pvalue`, with a dimension `term`, and of
        `rss`, `r2`, `nobs`, `df_resid` and `status`.
    """
    xr = import_extra("xarray", "xarray")
    if not isinstance(y, xr.DataArray):
        raise TypeError(f"y must be a DataArray, but got {type(y).__name__}. Select one variable.")
    if dim not in y.dims or "term" in y.dims:
        raise ValueError(
            f"y must have the dimension {dim!r} and none named 'term', but has {y.dims}."
        )
    if X is None:
        time = _numbers(y[dim], f"The coordinate {dim!r}")
        time = time - time.min() if time_kind(as_series(y.get_index(dim))) else time
        X = xr.Dataset({"intercept": xr.ones_like(time), "trend": time})
    if not isinstance(X, xr.Dataset) or not X.data_vars:
        raise TypeError(
            f"X must be a Dataset with a variable for each column, or None, but got {X!r}."
        )

    if weights is not None and not isinstance(weights, xr.DataArray):
        raise TypeError(f"weights must be a DataArray, but got {type(weights).__name__}.")
    X = X.assign({name: _numbers(a, f"The variable {name!r} of X") for name, a in X.items()})
    arrays = [_aligned(X.to_dataarray("term"), y, "X"), _numbers(y, "y")]
    if weights is not None:
        arrays.append(_aligned(_numbers(weights, "weights"), y, "weights"))
    if any(dim not in a.dims for a in arrays):
        raise ValueError(f"X and weights must have the dimension {dim!r}.")
    arrays = [a if a.chunks is None else a.chunk(_whole(a, dim)) for a in arrays]
    options = {"nan_policy": nan_policy, "ginv": ginv, "cov": cov, "lags": lags}
    dtype = precision_of(*(np.empty(0, a.dtype) for a in arrays))
    _fit_block(np.empty((0, 1, 1)), np.empty((0, 1)), **options)  # bad options raise now, not later
    results = xr.apply_ufunc(
        _fit_block,
        *arrays,
        kwargs=options,
        input_core_dims=[[dim, "term"], [dim], [dim]][: len(arrays)],
        output_core_dims=[["term"]] * len(_PER_TERM) + [[]] * len(_PER_MODEL + _COUNTS),
        dask="parallelized",
        output_dtypes=[dtype] * len(_PER_TERM + _PER_MODEL) + [np.int32] * len(_COUNTS),
        keep_attrs=False,
    )
    return xr.Dataset(dict(zip(_PER_TERM + _PER_MODEL + _COUNTS, results, strict=True)))


def _numbers(array: Any, what: str) -> Any:
    """With dates and times as days. Text is refused."""
    if isinstance(array.dtype, np.dtype) and array.dtype.kind in "biuf":
        return array

    def convert(values: np.ndarray) -> np.ndarray:
        return as_numbers(as_series(values.ravel()), what).reshape(values.shape)

    xr = import_extra("xarray", "xarray")
    if not array.chunks:
        return xr.DataArray(convert(np.asarray(array.data)), array.coords, array.dims)
    values = array.data.map_blocks(convert, dtype=float)
    return xr.DataArray(values, array.coords, array.dims)


def _aligned(array: Any, y: Any, what: str) -> Any:
    """In the order of y. xarray itself would drop a coordinate that disagrees but is no index."""
    remedy = "Select the same labels in both or, to go by position, drop the coordinate."
    shared = [name for name in y.coords if name in array.coords and y[name].ndim]
    for name in sorted(shared, key=lambda name: name not in y.dims):  # dimensions first
        own, given = y[name].variable, array[name].variable
        if not given.ndim or own.broadcast_equals(given):
            continue
        settled = any(d in y.indexes and d in array.indexes and d != name for d in own.dims)
        if own.ndim > 1 or own.dims != given.dims or settled:
            raise ValueError(f"The coordinate {name!r} differs between {what} and y. {remedy}")
        labels = given.to_index_variable().to_index(), own.to_index_variable().to_index()
        order = require_order(*labels, what, f"the coordinate {name!r} of y", remedy)
        array = array.isel({own.dims[0]: order})
    return array


def _whole(array: Any, dim: Hashable) -> dict[Hashable, Any]:
    """Chunks that hold whole models, and that shrink elsewhere if that makes them longer."""
    others = "auto" if len(array.chunksizes[dim]) > 1 else None
    return {name: -1 if name in (dim, "term") else others for name in array.dims}


def _fit_block(X: Any, y: Any, weights: Any = None, **options: Any) -> tuple[np.ndarray, ...]:
    fit = ols(X, y, weights=weights, **options)
    return tuple(np.array(getattr(fit, name)) for name in _PER_TERM + _PER_MODEL + _COUNTS)
