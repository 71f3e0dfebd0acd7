"""What a `Fit` holds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hatrix._execution import Array
from hatrix._inference.numerics import positive
from hatrix._kernel import Solution, total


class Sandwich(NamedTuple):
    """A robust covariance, in the design's orthonormal basis Q."""

    meat: Array
    """`(..., p, p)`: the covariance of the effects."""
    blind: Array
    """`(..., p, p)`: a projector on the directions whose variance the residuals cannot show."""
    constant: Array
    """`(..., p)`: QᵀW1."""


class Estimate(NamedTuple):
    solution: Solution
    sandwich: Sandwich | None = None

    @property
    def rank(self) -> jax.Array:
        live = total((~self.solution.aliased).astype(jnp.int32), -1)
        return jnp.where(self.solution.failed, 0, live)

    @property
    def df(self) -> jax.Array:
        """The residual degrees of freedom, and 0 for a failed model."""
        return jnp.where(self.solution.failed, 0, self.solution.nobs - self.rank)

    @property
    def variance(self) -> jax.Array:
        """σ̂² over `scale`², and finite where it is undefined."""
        return self.solution.rss / positive(self.df)
