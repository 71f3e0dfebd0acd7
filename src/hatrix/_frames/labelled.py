"""Fits along a named dimension of xarray data, in memory or chunked with Dask."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, cast, get_args

import numpy as np

from hatrix._errors import AR1, Method, Structure, Structures
from hatrix._execution import choice, import_extra, precision_of
from hatrix._fitting.fit import Ginv
from hatrix._fitting.ols import ols
from hatrix._frames.components import Component, components, estimates
from hatrix._frames.errors import Errors, Reading, as_structures
from hatrix._frames.matching import require_order
from hatrix._frames.table import Table, as_numbers, as_series, factorize, unknown
from hatrix._frames.text import require_labels
from hatrix._frames.times import time_kind
from hatrix._inference.robust import Cov, read_covariance
from hatrix._layouts import NanPolicy

if TYPE_CHECKING:
    from xarray import DataArray, Dataset
else:
    DataArray = Dataset = Any

_PER_TERM = ("coef", "stderr", "tvalue", "pvalue", "df")
_PER_MODEL = ("rss", "r2")
_COUNTS = ("nobs", "df_resid", "status")


def ols_xarray(
    X: Dataset | None,
    y: DataArray,
    dim: Hashable,
    *,
    weights: DataArray | None = None,
    offset: DataArray | None = None,
    nan_policy: NanPolicy = "omit",
    ginv: Ginv = "drop",
    cov: Cov | None = None,
    clusters: DataArray | str | None = None,
    lags: int | None = None,
    errors: Structures | None = None,
    method: Method = "reml",
) -> Dataset:
    """Fit a model along `dim` at every other position of `y`. Chunked input gives a lazy result.

    Args:
        X: A Dataset with a variable for each column, to which no intercept is added. Or None, for
            an intercept and a trend in the coordinate of `dim`. A trend in dates or times counts
            days since the earliest, and dates in a Dataset are days since 1970.
        y: A DataArray.
        dim: The dimension of the observations.
        weights: A DataArray. Like X, it must have the labels that `y` has, in any order.
        offset: Likewise.
        clusters: Likewise, or the name of a coordinate of `y`, such as `"time.year"`.
        errors: A structure as for `gls`. Its columns lie along `dim` alone, and may be the names of
            coordinates of `y` or variables of X, as in `hx.AR1("time")`.
        method: `"reml"` or `"ml"`, for `errors`.

    The other arguments are those of `ols`, but gaps are omitted by default, as in xarray.
    `cov="HAC"` takes the observations in the order of their coordinate, if it tells them apart.

    Returns:
        A Dataset of `coef`, `stderr`, `tvalue`, `pvalue` and `df`, with a dimension `term`, and
        of `rss`, `r2`, `nobs`, `df_resid` and `status`. With `errors`, the structure's parameters,
        such as `rho` and `sigma2`, take the place of `rss` and `r2`.
    """
    xr, robust = import_extra("xarray", "xarray"), read_covariance(cov, clusters, lags)
    choice("nan_policy", nan_policy, get_args(NanPolicy))
    choice("ginv", ginv, get_args(Ginv))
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

    X = X.assign({name: _numbers(a, f"The variable {name!r} of X") for name, a in X.items()})
    arrays = {"X": _aligned(X.to_dataarray("term"), y, "X"), "y": _numbers(y, "y")}
    labels = y[clusters] if isinstance(clusters, str) else clusters
    for name, given in {"weights": weights, "offset": offset, "clusters": labels}.items():
        if given is not None:
            if not isinstance(given, xr.DataArray):
                raise TypeError(f"{name} must be a DataArray, but got {type(given).__name__}.")
            values = _codes(given, nan_policy) if name == "clusters" else _numbers(given, name)
            arrays[name] = _aligned(values, y, name)
    for name, array in arrays.items():
        if dim not in array.dims:
            raise ValueError(f"{name} must have the dimension {dim!r}, but has {array.dims}.")
    index = y.get_index(dim)
    ordered = index.dtype.kind in "iuf" or time_kind(as_series(index.to_flat_index()))
    if robust.lags and ordered and index.is_unique and not index.is_monotonic_increasing:
        arrays = {name: a.isel({dim: index.argsort()}) for name, a in arrays.items()}
    arrays = {k: a if a.chunks is None else a.chunk(_whole(a, dim)) for k, a in arrays.items()}
    options: dict[str, Any] = {"nan_policy": nan_policy, "ginv": ginv}
    per_model: tuple[str, ...] = _PER_MODEL
    if not (structures := as_structures(errors, method)):
        options |= {"cov": cov, "lags": lags}
    elif robust.kind != "classical":
        raise ValueError("errors models the covariance itself, so it excludes cov and clusters.")
    else:
        rank = index.argsort().argsort() if ordered and index.is_unique else None
        found, complete = _read_errors(structures, method, X, y, dim, rank)
        if nan_policy != "omit" and not complete.all():
            raise ValueError(
                'errors has a missing value. To drop its rows, pass nan_policy="omit".'
            )
        options |= {"errors": found, "complete": complete}
        per_model = tuple(map(_variable, components(found)))
    dtype = precision_of(*(np.empty(0, a.dtype) for k, a in arrays.items() if k != "clusters"))
    results = xr.apply_ufunc(
        _fit_block,
        *arrays.values(),
        kwargs={"names": tuple(arrays), **options},
        input_core_dims=[[dim, "term"]] + [[dim]] * (len(arrays) - 1),
        output_core_dims=[["term"]] * len(_PER_TERM) + [[]] * len(per_model + _COUNTS),
        dask="parallelized",
        output_dtypes=[dtype] * len(_PER_TERM + per_model) + [np.int32] * len(_COUNTS),
        keep_attrs=False,
    )
    return xr.Dataset(dict(zip(_PER_TERM + per_model + _COUNTS, results, strict=True)))


def _read_errors(
    structures: list[Structure], method: Method, X: Any, y: Any, dim: Hashable, rank: Any
) -> tuple[Errors, np.ndarray]:
    """And which observations have all their columns. `rank` orders them, if a coordinate does."""
    columns = {"": np.zeros(y.sizes[dim])}

    def along(array: Any, what: str) -> np.ndarray:
        if array.dims[:1] != (dim,) or set(array.dims[1:]) & set(y.dims):
            raise ValueError(f"{what} must vary along {dim!r} alone, but has {array.dims}.")
        return _aligned(array, y, what).to_numpy()

    def read(value: Any, _: str) -> Any:
        return along(value, "A column of errors") if hasattr(value, "dims") else value

    for name in [name for structure in structures for name in structure.columns]:
        try:
            array = X[name] if name in X.data_vars else y[name]
        except (KeyError, AttributeError):
            raise unknown("coordinate", name, [*y.coords, *X.data_vars], "y or X") from None
        columns[name] = along(array, f"{name!r} in errors")
    structures = [structure.with_columns(read) for structure in structures]
    first = structures[0]
    if isinstance(first, AR1) and first.time is None and first.groups is None:
        structures = [AR1(rank)]
    reading = Reading(Table(columns, "y"), [], structures)
    complete = ~np.any([np.zeros(y.sizes[dim], bool), *reading.gaps.values()], 0)
    if not complete.any():
        raise ValueError("No observation has all the columns of errors.")
    return cast(Errors, reading.errors(complete, method)), complete


def _variable(component: Component) -> str:
    """Such as `rho`, `sigma2` or `variance[subject, Intercept]`."""
    if not component.place:
        return component.key
    return f"{component.parameter}[{component.group}, {component.term}]"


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


def _codes(clusters: DataArray, nan_policy: NanPolicy) -> DataArray:
    """Labels as integers, and −1 where one is missing."""
    codes, levels = factorize(as_series(clusters.values.ravel()))
    require_labels("clusters", levels, "To take it as it stands, pass integer codes.")
    if nan_policy != "omit" and np.any(codes < 0):
        raise ValueError('clusters has a missing label. To drop its rows, pass nan_policy="omit".')
    return type(clusters)(codes.reshape(clusters.shape), clusters.coords, clusters.dims)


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


def _fit_block(*arrays: np.ndarray, names: tuple[str, ...], **options: Any) -> tuple:
    given: dict[str, Any] = dict(zip(names, arrays, strict=True))
    if "clusters" in given and np.any(lacking := given["clusters"] < 0):
        given["weights"] = np.where(lacking, False, given.get("weights", True))
    if "errors" not in options:
        fit = ols(**given, **options)
        return tuple(np.array(getattr(fit, name)) for name in _PER_TERM + _PER_MODEL + _COUNTS)
    errors, complete = options.pop("errors"), options.pop("complete")
    if not complete.all():
        given["weights"] = np.where(complete, given.get("weights", True), False)
    fit = errors.fit(None, **given, **options)
    terms, counts = ([np.array(getattr(fit, a)) for a in own] for own in (_PER_TERM, _COUNTS))
    return *terms, *np.moveaxis(estimates(fit, components(errors)), -1, 0), *counts
