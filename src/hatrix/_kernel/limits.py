"""The kernel's tolerances, and the model of rounding error that they are compared with.

All arithmetic is float64. `docs/accuracy.md` derives the error estimate, and `bench/accuracy.py`
checks the outcome against exact arithmetic.
"""

import math

import numpy as np

from hatrix._execution import Array, precision, xp

EPSILON = float(np.finfo(float).eps)

TOLERANCE = 2e-12
"""The estimated relative error above which a model gets more work."""

PIVOT_NOISE = 64 * EPSILON
"""A pivot this small beside the squares that cancelled in it may be rounding alone."""

EXACT_RANK_TOLERANCE = 16 * EPSILON
"""Covers a derived column saved with 15 digits, and keeps millisecond timestamps one apart."""


MARGIN = 4
"""The quick solver decides nothing that lies within this factor of the rank tolerance."""

CHANCE = 16
"""A cross-product counts as 0 if it is within this many times its estimated rounding error."""


def is_single() -> bool:
    """Whether the user's data were stored in float32."""
    return precision() == np.float32


def rank_tolerance() -> float:
    """A column is aliased if what is left of it is this small beside the terms that explain it.

    It stands for the rounding in the stored data. Float32 has no digits to spare.
    """
    return 2 * float(np.finfo(np.float32).eps) if is_single() else EXACT_RANK_TOLERANCE


def sum_error(terms: int) -> float:
    """The relative rounding error of a cross-product summed over `terms` rows at a time."""
    return EPSILON * (0.5 + math.sqrt(terms) / 32)


def in_range(squares: Array) -> Array:
    """Whether a sum of squares is far enough from underflow and overflow to factor and keep."""
    limit = 1e28 if is_single() else 1e260
    return (squares > 1 / limit) & (squares < limit)


def coef_size(coef: Array, stderr: Array, condition: Array) -> Array:
    """What a coefficient's error is relative to.

    A coefficient can be near 0 by chance, and is then judged by its standard error. Collinearity
    inflates that, so it counts for less as the condition number grows, and then for nothing.
    """
    share = xp.where(condition < 128, xp.minimum(1, 4 / condition), 0)
    return xp.maximum(xp.abs(coef), stderr * share)
