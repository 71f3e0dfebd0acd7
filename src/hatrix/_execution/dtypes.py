"""How float64 arithmetic meets arrays of other types.

Without its x64 mode JAX holds no float64. What one call hands to the next, such as the state of a
`Fit`, then travels as complex64: the real part is the value in float32, and the imaginary part is
what that rounding lost. JAX can index, batch and differentiate such pairs like any other array.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._execution.arrays import Array, namespace

SINGLE, DOUBLE, PAIR = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.complex64)


def is_inexact(values: Any) -> bool:
    return values.dtype.kind in "fc" or jnp.issubdtype(values.dtype, jnp.floating)


def widest() -> np.dtype:
    """The type in which JAX, as the caller has set it, can keep a float64."""
    return DOUBLE if jax.dtypes.canonicalize_dtype(DOUBLE) == DOUBLE else PAIR


def widen(values: Array) -> Array:
    """Floats and pairs as float64. Integers and booleans stay as they are."""
    if values.dtype.kind == "c":
        return values.real.astype(DOUBLE) + values.imag.astype(DOUBLE)
    return values.astype(DOUBLE) if values.dtype != DOUBLE and is_inexact(values) else values


def store(values: Array, dtype: np.dtype, bits: int = 23) -> Array:
    """Float64 as `dtype`, and integers in at most 32 bits. A pair's first part keeps `bits`."""
    if values.dtype == np.int64:
        return values.astype(np.int32)
    if values.dtype == dtype or not is_inexact(values):
        return values
    xp = namespace(values)
    with np.errstate(all="ignore"):
        if dtype != PAIR:
            return values.astype(dtype)
        # XLA may drop a conversion to float32 and back, but must keep this rounding.
        high = values.astype(SINGLE) if xp is np else lax.reduce_precision(widen(values), 8, bits)
        low = xp.where(xp.isfinite(high), values - high, 0).astype(SINGLE)
        if xp is np:
            return np.stack([high, low], -1).view(PAIR)[..., 0]
        return lax.complex(high.astype(SINGLE), low)


def rounded(values: Array, dtype: np.dtype) -> Array:
    """What was kept between calls, as a result in the user's precision."""
    if values.dtype == PAIR:
        return values.real
    return store(values, dtype if namespace(values) is np else jax.dtypes.canonicalize_dtype(dtype))
