"""An `Estimate` is a model's effects, their covariance, and the df of any function of them.

The effects are the response's coordinates in the design's orthonormal basis Q = XT. An estimate of
Lβ is LT times the effects, so everything follows from its `loadings` LT. Classical, robust,
clustered, moderated and mixed fits differ only in their `Covariance`.
"""

from typing import NamedTuple

from hatrix._execution import Array, Tree, ops, xp
from hatrix._inference.numerics import positive, root
from hatrix._kernel import Solution, finite, length, row_products


class Covariance(Tree):
    """That of the effects. This is the classical σ̂²I on n − rank df, which others override.

    Results are finite even where they are undefined. Loadings are `(b, k, p)`. A `basis`
    `(b, t, k, p)` has orthonormal or zero rows, for each of t hypotheses.
    """

    def sigma(self, solution: Solution) -> tuple[Array, Array]:
        """`(b,)`: the σ to which the other methods are relative, and where it is known."""
        variance = solution.rss / positive(solution.df_resid)
        return root(variance) * solution.scale, solution.df_resid > 0

    def spread(self, solution: Solution, loadings: Array) -> tuple[Array, Array | bool]:
        """`(b, k)`: standard errors over σ, and where they are known."""
        return length(loadings), True

    def matrix(self, solution: Solution, loadings: Array) -> Array:
        """`(b, k, k)`: their covariance over σ²."""
        return ops.einsum("bik,bjk->bij", loadings, loadings)

    def df(self, solution: Solution, loadings: Array) -> Array:
        """`(b, k)` or `(b, 1)`: the df of their t tests."""
        return solution.df_resid[:, None]

    def wald(self, solution: Solution, basis: Array, along: Array) -> tuple[Array, Array | bool]:
        """`(b, t)`: χ² for the effects `along` a basis, over σ; and where it is known."""
        return xp.sum(along * along, -1), True

    def joint_df(self, solution: Solution, basis: Array) -> tuple[Array, Array | float]:
        """`(b, t)` or `(b, 1)`: the denominator df of that over its df, and a factor for it."""
        return solution.df_resid[:, None], 1.0

    def constant_effects(self, solution: Solution) -> Array | None:
        """`(b, p)`: QᵀW1, which the overall F test leaves out. None if that test is classical."""
        return None

    def num_clusters(self, solution: Solution) -> Array | None:
        """`(b,)`, or None if the errors are not clustered."""
        return None

    def new_row(self, solution: Solution) -> Array | float:
        """`(b, 1)`: the variance over σ² of a new observation that is given no weight."""
        return 1.0

    def new_group(self, solution: Solution) -> Array | float:
        """`(b, 1)`: what random effects add to that, whatever its weight."""
        return 0.0


class GivenVariance(Covariance):
    """Independent errors whose σ `(...)` comes from elsewhere, on `degrees (...)` of freedom."""

    given: Array
    degrees: Array

    def sigma(self, solution: Solution) -> tuple[Array, Array]:
        return finite(self.given), self.degrees > 0

    def df(self, solution: Solution, loadings: Array) -> Array:
        return self.degrees[:, None]

    def joint_df(self, solution: Solution, basis: Array) -> tuple[Array, float]:
        return self.degrees[:, None], 1.0


class Estimate(NamedTuple):
    """What a `Fit` holds for each model. `L (b, k, p)` is None for the coefficients themselves."""

    solution: Solution
    covariance: Covariance = Covariance()

    @property
    def effects(self) -> Array:
        """`(b, p)`, of y about its mean if X spans a constant."""
        return self.solution.effects * self.solution.scale[:, None]

    @property
    def mean_effect(self) -> Array:
        """`(b,)`: the length of that mean, with its sign."""
        return self.solution.baseline * self.solution.scale

    @property
    def explained_length(self) -> Array:
        """`(b,)`: the length of the `effects`. Unlike a sum of squares, it never overflows."""
        return root(self.solution.mss) * self.solution.scale

    @property
    def residual_length(self) -> Array:
        """`(b,)`: √RSS."""
        return root(self.solution.rss) * self.solution.scale

    @property
    def rss(self) -> Array:
        return self.solution.rss * self.solution.scale * self.solution.scale

    @property
    def sigma(self) -> Array:
        return self.covariance.sigma(self.solution)[0]

    def loadings(self, L: Array | None) -> Array:
        T = self.solution.live_inverse
        return T if L is None else ops.einsum("bki,bij->bkj", finite(L), T)

    def value(self, L: Array | None) -> Array:
        """`(b, k)`: Lβ̂, finite even where it is not estimable."""
        coef = self.solution.finite_coef
        return coef if L is None else row_products(finite(L), coef)

    def stderr(self, L: Array | None) -> tuple[Array, Array]:
        """`(b, k)`: finite standard errors, and where they are known, estimability apart."""
        sigma, has_sigma = self.covariance.sigma(self.solution)
        spread, known = self.covariance.spread(self.solution, self.loadings(L))
        return spread * sigma[:, None], has_sigma[:, None] & known

    def df(self, L: Array | None) -> Array:
        """`(b, k)`, or with axes of length 1 where it does not vary."""
        return ops.alike(self.covariance.df(self.solution, self.loadings(L)))
