"""What users pass becomes NumPy or JAX arrays, with the precision that their results will have.

All-NumPy calls stay NumPy, uncast and uncopied, whatever JAX's x64 flag says. One JAX array or
tracer makes the whole call follow JAX's rules.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = np.ndarray | jax.Array
"""Whichever kind the caller passed."""


class _Convertible(Protocol):
    def __array__(self) -> Any: ...


ArrayLike: TypeAlias = Array | _Convertible | Sequence[Any] | float
"""Anything that holds real numbers: an array, nested lists, a data frame or one of its columns."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation in progress."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def concrete(value: ArrayLike, name: str, remedy: str) -> np.ndarray:
    """The values of something that Python must look at, which a traced array does not have."""
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(f"{name} needs concrete values, but got traced ones. {remedy}") from None


def as_arrays(**named: ArrayLike | None) -> list[Any]:
    """Each argument as an array of real numbers or booleans. None stays None."""
    return [None if value is None else _as_array(value, name) for name, value in named.items()]


# The pandas indexes of live arrays that were made from frames, by the arrays' ids.
_indexes: dict[int, Any] = {}


def with_index_of(source: Any, array: Array) -> Array:
    """`array`, unchanged, whose rows `same_rows` now knows by the labels of `source`'s."""
    if _is_pandas(source):
        _indexes[id(array)] = source.index
        weakref.finalize(array, _indexes.pop, id(array), None)
    return array


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "axes")


def same_rows(axis: int = 0, **named: Any) -> None:
    """Refuse pandas objects whose rows have different labels, as they would be matched by position.

    In any frame but `X`, the observations lie on `axis`. Numbered columns count as unlabelled.
    """
    indexes = {}
    for name, value in named.items():
        if id(value) in _indexes:
            indexes[name] = _indexes[id(value)]
        elif _is_pandas(value):
            across = value.ndim == 2 and name != "X" and axis in (1, -1)
            if not across or type(value.columns).__name__ != "RangeIndex":
                indexes[name] = value.axes[across]
    for (first, index), (name, other) in itertools.pairwise(indexes.items()):
        if len(index) == len(other) and not index.equals(other):
            raise ValueError(
                f"The indexes of {first} and {name} differ, so their rows may not be the same "
                f"observations. Put them in one order, as with {name}.loc[index], or pass "
                f"{name}.to_numpy() to match them by position."
            )


def precision_of(*given: Array | None) -> np.dtype:
    """The precision of results from these arrays: float32 or float64. A plain number has no say."""
    arrays = [a for a in given if a is not None and (a.ndim or isinstance(a, jax.Array))]
    dtypes = [array.dtype for array in arrays]
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
    narrow = bool(floats) and all(dtype.itemsize <= 4 for dtype in floats)
    if namespace(arrays) is jnp:
        with jax.numpy_dtype_promotion("standard"):
            promoted = jnp.result_type(*(a for a in arrays if _is_native(a)), float)
        return np.dtype(np.float64 if promoted == np.float64 else np.float32)
    wide_integers = any(dtype.kind in "iu" and dtype.itemsize > 2 for dtype in dtypes)
    return np.dtype(np.float32 if narrow and not wide_integers else np.float64)


def _is_native(array: Array) -> bool:
    return array.dtype.isnative and array.dtype.itemsize <= 8


def _as_array(value: ArrayLike, name: str) -> Array:
    if isinstance(value, jax.Array) or (isinstance(value, list | tuple) and _holds_jax(value)):
        array: Any = value if isinstance(value, jax.Array) else jnp.asarray(value)
    elif isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.nan, np.asarray(value))
    elif hasattr(value, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} is not rectangular. For models with different numbers of rows, "
                "use hx.ols_groups."
            ) from error
    if array.dtype == object:
        return _from_objects(array, name)
    if array.dtype == bool or jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind in "iu":
        return array
    remedy = {
        "c": "Fit the real and imaginary parts separately.",
        "M": "Convert dates to numbers, such as days since the first one.",
        "m": "Divide durations by a unit, such as np.timedelta64(1, 's').",
    }.get(array.dtype.kind, "Convert it to numbers, or use hx.lm for categories.")
    raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}. {remedy}")


def _holds_jax(items: list | tuple) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(items))


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Nullable columns arrive as objects, with None or pandas' NA for a missing value."""

    def number(item: Any) -> float:
        if item is None or type(item).__name__ == "NAType":
            return np.nan
        if isinstance(item, str | bytes) or not hasattr(item, "__float__"):
            raise TypeError(
                f"{name} must hold real numbers, but holds {item!r}. "
                "Convert it to numbers, or use hx.lm for categories."
            )
        return float(item)

    return np.fromiter(map(number, array.flat), np.float64, array.size).reshape(array.shape)
