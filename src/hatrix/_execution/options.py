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
