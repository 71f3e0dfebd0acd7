"""Rows in, one triangular factor and solution per model out.

Inside the kernel, rows have the model axis first and every small vector or matrix has it last, so
that the p×p algebra vectorises across models. A `Solution` leaves with the model axis first.
"""

from hatrix._kernel.basis import Basis, make_basis, orthonormal_columns, solve_on_basis
from hatrix._kernel.careful import solve_carefully
from hatrix._kernel.derivative import Perturbation, dense_perturbation, solution_tangent
from hatrix._kernel.exact import accurate_residual, power_of_two
from hatrix._kernel.limits import rank_tolerance
from hatrix._kernel.moments import Moments
from hatrix._kernel.quick import solve_moments, solve_quickly
from hatrix._kernel.ragged import RaggedRows
from hatrix._kernel.rows import Block, DenseRows, Rows, read_block
from hatrix._kernel.solution import Solution, Status

__all__ = [
    "Basis",
    "Block",
    "DenseRows",
    "Moments",
    "Perturbation",
    "RaggedRows",
    "Rows",
    "Solution",
    "Status",
    "accurate_residual",
    "dense_perturbation",
    "make_basis",
    "orthonormal_columns",
    "power_of_two",
    "rank_tolerance",
    "read_block",
    "solution_tangent",
    "solve_carefully",
    "solve_moments",
    "solve_on_basis",
    "solve_quickly",
]
