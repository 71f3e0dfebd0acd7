"""The kernel's tolerances, and the model of rounding error that they are compared with.

Error estimates are statistical: independent roundings add in squares. `bench/accuracy.py` checks
the outcome against exact arithmetic.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def is_double(dtype: Any) -> bool:
    return jnp.finfo(dtype).bits == 64


def rank_tolerance(dtype: Any) -> float:
    """A column is aliased if what is left of it is this small beside the terms that explain it.

    In float64 that covers a derived column saved with 15 digits, and keeps millisecond timestamps
    one apart. Float32 has no digits to spare.
    """
    return epsilon(dtype) * (16 if is_double(dtype) else 2)


def error_tolerance(dtype: Any) -> float:
    """The estimated relative error above which a model gets more work."""
    return 2e-12 if is_double(dtype) else 1e-4


def sum_error(dtype: Any, terms: int) -> float:
    """The relative rounding error of a cross-product summed over `terms` rows at a time."""
    return epsilon(dtype) * (0.5 + math.sqrt(terms) / 32)


def pivot_noise(dtype: Any) -> float:
    """A pivot this small beside the squares that cancelled in it may be rounding alone."""
    return 64 * epsilon(dtype)


def in_range(squares: jax.Array) -> jax.Array:
    """Whether a sum of squares is far enough from underflow and overflow to be factored."""
    tiny, eps = float(jnp.finfo(squares.dtype).tiny), epsilon(squares.dtype)
    return (squares > tiny / eps**3) & (squares < eps / tiny)


def coef_yardstick(coef: jax.Array, stderr: jax.Array, condition: jax.Array) -> jax.Array:
    """What a coefficient's error is relative to.

    A coefficient can be near 0 by chance, and is then judged by its standard error. Collinearity
    inflates that, so it counts for less as the condition number grows, and then for nothing.
    """
    share = jnp.where(condition < 128, jnp.minimum(1, 4 / condition), 0)
    return jnp.maximum(jnp.abs(coef), stderr * share)
