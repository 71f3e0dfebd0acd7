"""Checks of the options that are plain Python values."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if not isinstance(value, str | int | np.integer) or value not in allowed:
        listed = ", ".join(map(repr, allowed))
        raise ValueError(f"{name} must be one of {listed}, but got {value!r}.")


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number that sets a shape."""
    if isinstance(value, bool | jax.core.Tracer) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a Python integer (static under jit), but got {value!r}.")
    if operator.index(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}.")
    return operator.index(value)


def round_down(number: int) -> int:
    """To a power of two, and at least 1. Few distinct sizes mean few compiled programs."""
    return 1 << max(number, 1).bit_length() - 1


def round_up(number: int) -> int:
    return round_down(2 * number - 1)
