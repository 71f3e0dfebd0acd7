"""Rows in, one triangular factor and solution per model out.

Inside the kernel, rows have the model axis first and every small vector or matrix has it last, so
that the p×p algebra vectorises across models. A `Solution` leaves with the model axis first.
"""

from hatrix._kernel.basis import Basis, fitted_rows, make_basis, solve_on_basis
from hatrix._kernel.careful import solve_carefully
from hatrix._kernel.columns import (
    FUSED,
    column_products,
    every,
    finite,
    row_products,
    total,
    weighted_sums,
)
from hatrix._kernel.derivative import Perturbation, dense_perturbation, solution_tangent
from hatrix._kernel.digest import Digest, digest_quickly, digest_stably, merge, solve_digest
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.limits import epsilon, error_tolerance, is_double, rank_tolerance
from hatrix._kernel.moments import Moments, Totals
from hatrix._kernel.quick import solve_moments, solve_quickly
from hatrix._kernel.ragged import RaggedRows
from hatrix._kernel.rows import Block, DenseRows, Rows, read_block, row_failures
from hatrix._kernel.solution import FAILED, Solution, Status, fail, flag
from hatrix._kernel.subspace import (
    length,
    null_basis,
    orthonormalize,
    over_triangle,
    triangular_factor,
    whitener,
)

__all__ = [
    "FAILED",
    "FUSED",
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
    "Totals",
    "column_products",
    "dense_perturbation",
    "digest_quickly",
    "digest_stably",
    "epsilon",
    "error_tolerance",
    "every",
    "fail",
    "finite",
    "fitted_rows",
    "flag",
    "is_double",
    "length",
    "make_basis",
    "merge",
    "null_basis",
    "orthonormalize",
    "over_triangle",
    "power_of_two",
    "rank_tolerance",
    "read_block",
    "row_failures",
    "row_products",
    "solution_tangent",
    "solve_carefully",
    "solve_digest",
    "solve_moments",
    "solve_on_basis",
    "solve_quickly",
    "total",
    "triangular_factor",
    "weighted_sums",
    "whitener",
]
