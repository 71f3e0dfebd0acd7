"""Fits along a named dimension of xarray data, in memory or chunked with Dask."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from hatrix._execution import import_extra, working_dtype
from hatrix._fitting.ols import ols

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
            an intercept and a trend in the coordinate of `dim`. Dates count as days since the
            earliest.
        y: A DataArray.
        dim: The dimension of the observations.
        weights: A DataArray.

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
        time = y[dim]
        time = (time - time.min()) / np.timedelta64(1, "D") if time.dtype.kind in "MmO" else time
        X = xr.Dataset({"intercept": xr.ones_like(time), "trend": time})
    if not isinstance(X, xr.Dataset) or not X.data_vars:
        raise TypeError(
            f"X must be a Dataset with a variable for each column, or None, but got {X!r}."
        )

    design = X.to_dataarray("term")
    arrays = [design, y] if weights is None else [design, y, weights]
    if any(dim not in a.dims for a in arrays):
        raise ValueError(f"X and weights must have the dimension {dim!r}.")
    arrays = [a if a.chunks is None else a.chunk(_whole(a, dim)) for a in arrays]
    options = {"nan_policy": nan_policy, "ginv": ginv, "cov": cov, "lags": lags}
    dtype = working_dtype(*(np.empty(0, a.dtype) for a in arrays))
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


def _whole(array: Any, dim: Hashable) -> dict[Hashable, Any]:
    """Chunks that hold whole models, and that shrink elsewhere if that makes them longer."""
    others = "auto" if len(array.chunksizes[dim]) > 1 else None
    return {name: -1 if name in (dim, "term") else others for name in array.dims}


def _fit_block(X: Any, y: Any, weights: Any = None, **options: Any) -> tuple[np.ndarray, ...]:
    fit = ols(X, y, weights=weights, **options)
    return tuple(np.array(getattr(fit, name)) for name in _PER_TERM + _PER_MODEL + _COUNTS)
