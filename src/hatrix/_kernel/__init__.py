"""Rows in, one triangular factor and solution per model out.

Inside the kernel, rows have the model axis first and every small vector or matrix has it last, so
that the p×p algebra vectorises across models. A `Solution` leaves with the model axis first.
"""

from hatrix._kernel.basis import (
    MAGNIFIED,
    Basis,
    fitted_rows,
    magnification,
    make_basis,
    orthonormal_basis,
    read_fitted,
    solve_on_basis,
)
from hatrix._kernel.careful import solve_carefully
from hatrix._kernel.columns import (
    column_products,
    every,
    finite,
    is_fused,
    row_products,
    symmetric,
    total,
    trailing,
    weighted_sums,
)
from hatrix._kernel.derivative import (
    Perturbation,
    dense_perturbation,
    solution_tangent,
    valid_weights,
)
from hatrix._kernel.digest import Digest, digest_quickly, digest_stably, merge, solve_digest
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.limits import EPSILON, TOLERANCE, rank_tolerance
from hatrix._kernel.moments import Moments, Totals
from hatrix._kernel.quick import solve_moments, solve_quickly
from hatrix._kernel.ragged import RaggedRows
from hatrix._kernel.rows import Block, DenseRows, Rows, TallRows, read_block, row_failures
from hatrix._kernel.solution import DESIGN_FIELDS, FAILED, Absorbed, Solution, Status, fail, flag
from hatrix._kernel.subspace import (
    added_bases,
    decorrelate,
    length,
    null_basis,
    orthonormalize,
    over_triangle,
    triangular_factor,
    whitener,
)

__all__ = [
    "DESIGN_FIELDS",
    "EPSILON",
    "FAILED",
    "MAGNIFIED",
    "TOLERANCE",
    "Absorbed",
    "Basis",
    "Block",
    "DenseRows",
    "Digest",
    "Moments",
    "Perturbation",
    "RaggedRows",
    "Rows",
    "Solution",
    "Status",
    "TallRows",
    "Totals",
    "added_bases",
    "column_products",
    "decorrelate",
    "dense_perturbation",
    "digest_quickly",
    "digest_stably",
    "every",
    "fail",
    "finite",
    "fitted_rows",
    "flag",
    "is_fused",
    "length",
    "magnification",
    "make_basis",
    "merge",
    "null_basis",
    "orthonormal_basis",
    "orthonormalize",
    "over_triangle",
    "power_of_two",
    "rank_tolerance",
    "read_block",
    "read_fitted",
    "row_failures",
    "row_products",
    "solution_tangent",
    "solve_carefully",
    "solve_digest",
    "solve_moments",
    "solve_on_basis",
    "solve_quickly",
    "symmetric",
    "total",
    "trailing",
    "triangular_factor",
    "valid_weights",
    "weighted_sums",
    "whitener",
]
