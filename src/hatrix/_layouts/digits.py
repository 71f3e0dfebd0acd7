"""Products of bytes with a table of floats, as exact products of bytes with the table's digits.

A CPU multiplies bytes so much faster than floats that seven such products take a fifth to a half
of the time of one in float64, and the bytes need no cast.
"""

from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, xp
from hatrix._kernel import finite, power_of_two

PLACES = 7
RUN = 1 << 16  # rows whose sum fits in 32 bits


class Digits(NamedTuple):
    """A table `(n, k)` in base 256, to a quarter of the last bit of each column's largest entry."""

    digits: Array
    """`(b, n, PLACES·k)`, from -128 to 127, the lowest place first."""
    totals: Array
    """`(b, runs, PLACES·k)`: their sums over each run of rows."""
    unit: Array
    """`(b, k)`: what 1 in the lowest place stands for."""


def to_digits(table: Array) -> Digits:
    unit = power_of_two(xp.abs(finite(table)).max(1))
    whole = xp.round(finite(table) / unit[:, None] * 2.0**53).astype(np.int64) + 0x80808080808080
    digits = xp.concatenate([((whole >> 8 * i) - 128).astype(np.int8) for i in range(PLACES)], -1)
    runs = (digits[:, i : i + RUN] for i in range(0, table.shape[1], RUN))
    return Digits(digits, xp.stack([run.sum(1, dtype=np.int32) for run in runs], 1), unit / 2**53)


def times_digits(values: Array, origin: Array, table: Digits) -> Array:
    """`(b, k)`: bytes `values (b, n)` less one of them, `origin (b, 1)`, times one table."""
    bias = 128 * (values.dtype == np.uint8)
    found: Array = xp.zeros(())
    values, origin = (
        (values.astype(np.int32) - bias).astype(np.int8),
        origin.astype(np.int32) - bias,
    )
    for i, start in enumerate(range(0, values.shape[1], RUN)):
        run = values[:, start : start + RUN], table.digits[0, start : start + RUN]
        sums = xp.dot(*run, preferred_element_type=np.int32) - origin * table.totals[:, i]
        found = found + sum(
            256.0**j * a.astype(float) for j, a in enumerate(xp.split(sums, PLACES, -1))
        )
    return found * table.unit
