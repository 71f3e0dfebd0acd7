"""Tests that allow for θ having been estimated.

The variance of a unit direction l among the effects changes with θ, through V and through σ̂². Let
Dⱼ be the relative change of their covariance along the j-th of k independent errors of θ̂, scaled
so that lᵀDⱼl has half the variance of its share. Satterthwaite's df for l are then

    1 / (1/ν + Σⱼ (lᵀDⱼl)²),

where ν is the df that σ̂² would have if θ were known.
"""

from typing import NamedTuple

from hatrix._execution import Array, ops, static, xp
from hatrix._inference.estimate import Covariance, Estimate
from hatrix._inference.hypotheses import dimension
from hatrix._inference.numerics import positive, root
from hatrix._kernel import Solution, length


class Lengths(NamedTuple):
    """What tells whether two fits are of the same response, rows and weights."""

    explained: Array
    residual: Array
    mean: Array
    log_weight: Array

    @classmethod
    def of(cls, estimate: Estimate) -> "Lengths":
        sizes = estimate.explained_length, estimate.residual_length, estimate.mean_effect
        return cls(*sizes, estimate.solution.log_weight)


class Evidence(NamedTuple):
    """What `compare` needs of a fit with a structure."""

    plain: Lengths
    """Those of the fit with V = I."""
    gain: Array
    """Twice the log-likelihood that the structure adds to that fit."""
    parameters: Array
    signature: Array
    """log det V at one fixed θ, which tells most structures apart."""
    sketch: Array | None
    """`(..., r, p)`: fixed combinations of the rows of the basis, to find a smaller design in."""
    fingerprint: Array | None = None
    """What tells whether it contains another structure, for those that have one."""


class Estimated(Covariance):
    """σ̂²I, on Satterthwaite's df."""

    changes: Array
    """`(..., k, p, p)`: D."""
    degrees: Array
    constant: Array
    between: Array
    within: Array
    evidence: Evidence
    kind: str = static()

    def sigma(self, solution: Solution) -> tuple[Array, Array]:
        return root(solution.rss / positive(self.degrees)) * solution.scale, solution.df_resid > 0

    def df(self, solution: Solution, loadings: Array) -> Array:
        unit = loadings / positive(length(loadings))[..., None]
        moved = xp.sum(ops.einsum("bki,bjil->bjkl", unit, self.changes) * unit[:, None], -1)
        return self._inverted(solution, xp.sum(moved * moved, 1))

    def joint_df(self, solution: Solution, basis: Array) -> tuple[Array, float]:
        """The df whose F distribution has the right 95% point, to first order.

        With Mⱼ the part of Dⱼ in the q tested directions, A₁ = Σ(tr Mⱼ)² and A₂ = Σ tr Mⱼ², the
        quantile x of χ² grows by x·[2A₂ − A₁ + (A₁ + 2A₂)x/(q + 2)]/2q, as in James's test. That of
        qF on m df is larger than x by x·(x − q + 2)/2m. For q = 1 this gives Satterthwaite's df,
        and in a balanced design the df of the error stratum. It does not depend on the coding.
        """
        half = ops.einsum("btki,bjil->btjkl", basis, self.changes)
        M = ops.einsum("btjkl,btml->btjkm", half, basis)
        first, second = xp.sum(xp.trace(M, axis1=3, axis2=4) ** 2, 2), xp.sum(M * M, (2, 3, 4))
        q = 1.0 * positive(dimension(basis))
        x = q * (1 - 2 / (9 * q) + 1.645 * xp.sqrt(2 / (9 * q))) ** 3  # Wilson and Hilferty
        growth = 2 * second - first + (first + 2 * second) * x / (q + 2)
        return self._inverted(solution, growth / (q * (x - q + 2))), 1.0

    def _inverted(self, solution: Solution, share: Array) -> Array:
        df = 1 / (1 / positive(self.degrees)[:, None] + share)
        return xp.where(solution.df_resid[:, None] > 0, df, 0)

    def constant_effects(self, solution: Solution) -> Array:
        return self.constant

    def new_row(self, solution: Solution) -> Array:
        return self.within[:, None]

    def new_group(self, solution: Solution) -> Array:
        return self.between[:, None]
