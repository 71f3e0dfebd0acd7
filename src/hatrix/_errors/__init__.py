"""Covariances of the errors: how each changes the factor of [X y], and how θ is estimated.

The plain problem is solved first, which decides the rank and takes out large means. V then meets
only that fit's orthonormal basis and residuals.
"""

from hatrix._errors.columns import Columns, empty_columns, read_columns
from hatrix._errors.compose import compose
from hatrix._errors.known import known_factor, whiten_known

__all__ = ["Columns", "compose", "empty_columns", "known_factor", "read_columns", "whiten_known"]
