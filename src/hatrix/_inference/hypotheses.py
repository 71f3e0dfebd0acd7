"""A linear hypothesis says that the effects have mean 0 on some subspace.

F tests, ANOVA, permutation tests and power all start from this one form.
"""

from typing import NamedTuple

import numpy as np

from hatrix._distributions import f_log_pvalue
from hatrix._execution import Array, Operand, Result, ops, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import estimable
from hatrix._inference.numerics import from_log, only, positive
from hatrix._kernel import Solution, finite, length, orthonormalize, over_triangle, rank_tolerance
from hatrix._layouts import Problem, solve


class FTest(Result):
    """An F test on `df` and `df_den` degrees of freedom. Each field is `(...)`."""

    fvalue: Array
    df: Array
    pvalue: Array
    log_pvalue: Array
    df_den: Array
    """The fit's `df_resid` for a classical fit, and otherwise the test's own."""


class Hypothesis(NamedTuple):
    """t hypotheses about each model."""

    basis: Array
    """`(b, t, k, p)`: orthonormal or zero rows that span the subspace."""
    along: Array
    """`(b, t, k)`: the effects along them, less what the hypothesis says they are."""
    testable: Array | bool = True
    """`(b, t)`."""

    @property
    def df(self) -> Array:
        return dimension(self.basis)


def dimension(basis: Array) -> Array:
    """The number of rows that are not 0."""
    return xp.sum(xp.any(basis != 0, -1), -1, dtype=np.int32)


def redundancy(L: Operand) -> Operand:
    """The solution for the design Lᵀ, by which the kernel decides which rows of L are redundant."""
    if L.value.shape[-2] == 0:
        raise ValueError(f"L must have at least one row, but has shape {L.value.shape}.")
    return solve(Problem(L.map(lambda rows: rows.swapaxes(-1, -2))))


def linear_hypothesis(estimate: Estimate, L: Array, value: Array, rows: Solution) -> Hypothesis:
    """Lβ = value, given the `redundancy` of its rows."""
    loadings = xp.where(rows.aliased[..., None], 0, estimate.loadings(L))
    basis, left = orthonormalize(loadings)
    # Rows that mix columns of very different units may differ by no more than their rounding.
    lost = left < 16 * np.finfo(float).eps * length(ops.stop_gradient(loadings))
    # loadings = lower·basis, so the effects along the basis solve a triangular system.
    lower = ops.einsum("bki,bli->bkl", loadings, basis)
    lower = lower + xp.eye(L.shape[1]) * xp.all(basis == 0, -1)[..., None]
    gap = xp.where(rows.aliased, 0, estimate.value(L) - finite(value))
    along = over_triangle(gap[:, None], lower.mT)

    # A redundant row must ask for the value that the others imply.
    implied = rows.null_vectors * value[..., None]
    consistent = xp.abs(implied.sum(1)) <= rank_tolerance() ** 0.5 * xp.abs(implied).sum(1)
    testable = estimable(estimate, L).all(-1) & consistent.all(-1) & ~rows.failed & ~lost.any(-1)
    return Hypothesis(basis[:, None], along, testable[:, None])


def f_statistic(estimate: Estimate, hypothesis: Hypothesis) -> tuple[Array, Array]:
    """`(b, t)`: the Wald statistic over its df, and its denominator df."""
    (solution, covariance), (basis, along, testable) = estimate, hypothesis
    sigma, has_sigma = covariance.sigma(solution)
    wald, known = covariance.wald(solution, basis, along / positive(sigma)[:, None, None])
    df_den, factor = covariance.joint_df(solution, basis)
    defined = (hypothesis.df > 0) & (has_sigma & (sigma > 0))[:, None] & (df_den > 0)
    return only(defined & known & testable, factor * wald / positive(hypothesis.df)), df_den


def f_tests(estimate: Estimate, hypothesis: Hypothesis) -> FTest:
    """With fields `(b, t)`."""
    F, df_den = f_statistic(estimate, hypothesis)
    log_p = f_log_pvalue(F, ops.alike(hypothesis.df), ops.alike(df_den))
    return FTest(*xp.broadcast_arrays(F, hypothesis.df, from_log(log_p), log_p, 1.0 * df_den))


def f_test(estimate: Estimate, L: Array, value: Array, rows: Solution) -> FTest:
    test = f_tests(estimate, linear_hypothesis(estimate, L, value, rows))
    df = xp.sum(~rows.aliased, -1, dtype=np.int32)
    return FTest(test.fvalue[:, 0], df, test.pvalue[:, 0], test.log_pvalue[:, 0], test.df_den[:, 0])
