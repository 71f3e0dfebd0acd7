"""Covariances of the errors: how each changes the factor of [X y], and how θ is estimated.

The plain problem is solved first, which decides the rank and takes out large means. V then meets
only that fit's orthonormal basis and residuals.
"""

from hatrix._errors.autoregressive import AR1
from hatrix._errors.columns import Columns, empty_columns, join, read_columns, root_of
from hatrix._errors.compose import compose
from hatrix._errors.custom import CustomErrors
from hatrix._errors.directions import contains, fingerprint, is_identified
from hatrix._errors.factor import filled, inverse_factor, product
from hatrix._errors.kinship import Kinship
from hatrix._errors.known import Whitener, known_factor, read_matrix, whiten_known
from hatrix._errors.likelihood import Likelihood, Method
from hatrix._errors.optimize import maximize
from hatrix._errors.random import RandomEffects
from hatrix._errors.reading import Structures, is_structure, read_structure, without_idle_omit
from hatrix._errors.structure import Errors, Structure, read_numbers
from hatrix._errors.variances import UnequalVariances

__all__ = [
    "AR1",
    "Columns",
    "CustomErrors",
    "Errors",
    "Kinship",
    "Likelihood",
    "Method",
    "RandomEffects",
    "Structure",
    "Structures",
    "UnequalVariances",
    "Whitener",
    "compose",
    "contains",
    "empty_columns",
    "filled",
    "fingerprint",
    "inverse_factor",
    "is_identified",
    "is_structure",
    "join",
    "known_factor",
    "maximize",
    "product",
    "read_columns",
    "read_matrix",
    "read_numbers",
    "read_structure",
    "root_of",
    "whiten_known",
    "without_idle_omit",
]
