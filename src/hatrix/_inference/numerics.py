"""NaN for what is undefined, without NaN in the gradients of what is defined."""

import numpy as np

from hatrix._execution import Array, xp


def only(defined: Array, values: Array) -> Array:
    """The values where they are defined, and NaN elsewhere."""
    return xp.where(defined, values, xp.nan)


def positive(values: Array) -> Array:
    """The values, with 1 for those that cannot be divided by, rooted or logged.

    Counts become float64, as JAX would divide them, or take their logarithms, in float32.
    """
    return xp.where(values > 0, values, np.float64(1))


def root(values: Array) -> Array:
    """The square root, and 0 with gradient 0 from 0 down."""
    return xp.where(values > 0, xp.sqrt(positive(values)), 0)


def from_log(log_pvalue: Array) -> Array:
    """The p-value, at no cost of a second tail."""
    defined = ~xp.isnan(log_pvalue)
    return only(defined, xp.exp(xp.where(defined, log_pvalue, 0)))
