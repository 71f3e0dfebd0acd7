"""The one profiled likelihood, and its first two derivatives.

With G(θ) = AᵀV⁻¹A for the columns A = [Q e], and d₁ … dₘ the pivots of G, the deviance is

    ML:   log det V + n·log dₘ            REML:   log det V + log d₁⋯dₚ + (n − rank)·log dₘ,

up to a constant that makes it 0 for V = I. Autodiff differentiates G and log det V, whatever the
structure. The factorisation of G is not differentiated: if KGKᵀ = I and E = K·dG·Kᵀ, then
d log dⱼ = Eⱼⱼ, which is linear in dG, and the second derivative adds only products of two E.
"""

from typing import Literal, NamedTuple, TypeAlias

import jax

from hatrix._errors.factor import filled, inverse_factor, log_determinant, product
from hatrix._errors.structure import Summary
from hatrix._execution import Array, Tree, always_on_jax, static, xp
from hatrix._kernel import EPSILON

Method: TypeAlias = Literal["reml", "ml"]


class Local(NamedTuple):
    """The likelihood at one θ."""

    deviance: Array
    noise: Array
    """`(b,)`: the rounding error of the deviance."""
    inverse: Array
    """`(b, m, m)`: K."""
    log_det: Array
    gradient: Array
    hessian: Array
    changes: Array
    """`(b, k, m, m)`: E for each parameter."""


@always_on_jax
def _derivatives(summary: Summary, theta: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The gradient and Hessian of log det V + Σ weights·G, and the derivatives of G."""

    def slope(theta: Array) -> tuple[Array, Array]:
        (gram, log_det), pull = jax.vjp(summary.gram, theta)
        return pull((xp.broadcast_to(weights, gram.shape), xp.ones_like(log_det)))[0], gram

    def along(direction: Array) -> tuple:
        return jax.jvp(slope, (theta,), (xp.broadcast_to(direction, theta.shape),))

    (gradient, _), (hessian, moved) = jax.vmap(along, 0, (None, 1))(xp.eye(theta.shape[-1]))
    return gradient, hessian, moved


class Likelihood(Tree):
    summary: Summary
    empty: Array
    """`(b, m)`: the columns that are 0."""
    count: Array
    """`(b,)`: n for ML, and n − rank for REML."""
    restricted: bool = static()

    def factor(self, theta: Array) -> tuple[Array, Array, Array, Array]:
        """The first four fields of `Local`. The deviance is infinite where θ is not allowed."""
        gram, log_det = self.summary.gram(theta)
        gram = filled(gram, self.empty)
        K, pivots = inverse_factor(gram)
        deviance = log_det + self.count * log_determinant(pivots[:, -1:])
        deviance = deviance + (log_determinant(pivots[:, :-1]) if self.restricted else 0)
        allowed = xp.all(pivots > 0, -1) & xp.isfinite(deviance)
        cancelled = xp.sum(K * K * xp.diagonal(gram, axis1=1, axis2=2)[:, None], -1)
        noise = 8 * EPSILON * (self.count * cancelled[:, -1] + cancelled.sum(-1))
        return xp.where(allowed, deviance, xp.inf), noise, K, log_det

    def local(self, theta: Array) -> Local:
        found = self.factor(theta)
        K, m = xp.where(self.empty[:, None], 0, found[2]), self.empty.shape[-1]
        last = xp.arange(m) == m - 1
        shares = xp.where(last, self.count[:, None], 1.0 * self.restricted)
        cotangent = product(K.mT * shares[:, None], K)
        gradient, hessian, moved = _derivatives(self.summary, theta, cotangent)
        E = product(product(K[:, None], moved), K.mT[:, None])
        pairs = xp.where(last | last[:, None], self.count[:, None, None], 1.0 * self.restricted)
        weighted, flat = ((E * w).reshape(*theta.shape, m * m) for w in (pairs[:, None], 1))
        hessian = hessian - product(weighted, flat.mT)
        return Local(*found, gradient, (hessian + hessian.mT) / 2, E)
