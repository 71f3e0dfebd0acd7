"""What users pass becomes NumPy or JAX arrays, with the precision that their results will have.

All-NumPy calls stay NumPy, uncast and uncopied, whatever JAX's x64 flag says. One JAX array or
tracer makes the whole call follow JAX's rules.
"""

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
    items = jax.tree.leaves(value) if isinstance(value, list | tuple) else []
    kinds = dict(zip(map(type, items), items, strict=True)).values()  # an item of each type
    if any(isinstance(item, np.ma.MaskedArray) for item in kinds):  # stacking drops their masks
        value = jax.tree.map(_unmasked, value)
    if any(isinstance(item, jax.Array) for item in (value, *kinds)):
        array: Any = value if isinstance(value, jax.Array) else jnp.asarray(value)
    elif isinstance(value, np.ma.MaskedArray):
        array = _unmasked(value)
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


def _unmasked(value: Any) -> Any:
    if not isinstance(value, np.ma.MaskedArray):
        return value
    return np.where(np.ma.getmaskarray(value), np.nan, np.asarray(value))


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
