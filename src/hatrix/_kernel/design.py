"""The factor of a well-conditioned design, from its moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._kernel.columns import diagonal, every, fold, total
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.limits import error_tolerance, in_range, rank_tolerance
from hatrix._kernel.moments import Moments, Totals


class Design(NamedTuple):
    """All that solving for a response needs to know about X. The model axis is last."""

    vectors: jax.Array
    """`(p, p, b)`: Tᵀ, where Q = XT is orthonormal."""
    centered: jax.Array
    """`(b,)`: whether X spans the constant."""
    constant_coef: jax.Array
    """`(p, b)`: h, the regression of the constant on X."""
    constant_effects: jax.Array
    """`(p, b)`: Qᵀ1."""
    constant_rss: jax.Array
    """`(b,)`: ‖1 − Xh‖², and 0 if `centered`."""
    lengths: jax.Array
    """`(p, b)`: the length of each column."""
    spread: jax.Array
    """`(p, b)`: the squared lengths to which the rounding in cross-products is relative."""
    condition: jax.Array
    """`(b,)`: the condition number of the scaled columns, means apart."""
    totals: Totals
    trusted: jax.Array


def factor_design(moments: Moments, origin: jax.Array, error: float) -> Design:
    """Factor XᵀX = C + N·x̄x̄ᵀ without forming the sum, which would round the centred part C away.

    Eliminating in C gives combinations u of the columns whose centred parts are orthogonal, with
    squared length d and mean μ. Only the constant still ties them together. If the earlier columns
    fit it with coefficients h and residual sum of squares s, then u − μh is orthogonal to them
    all, with squared length d + μ²s. An intercept, wherever it stands, has d = 0 and leaves s = 0.
    """
    sums, products, weight = moments.sums[:-1], moments.products[:-1, :-1], moments.totals.weight
    shift, spread = sums / weight, diagonal(products)
    mean, central = origin + shift, products - sums[:, None] * shift[None]
    found = eliminate(central, spread, len(sums))

    def step(fit: tuple[jax.Array, jax.Array], column: tuple[jax.Array, ...]) -> tuple:
        (h, s), (u, d, mu) = fit, column
        u, square = u - mu * h, d + mu * mu * s
        length = jnp.sqrt(square)
        return (h + u * (mu * s / square), s * (d / square)), (u / length, mu * s / length, square)

    pivots = jnp.where(found.skipped, 0, found.pivots)
    columns = found.vectors, pivots, total(found.vectors * mean[None], 1)
    start = jnp.zeros_like(mean), weight + jnp.zeros_like(mean[0])
    (h, s), (vectors, effects, squares) = lax.scan(step, start, columns)

    centered = ~every(~found.skipped)
    cancelled = total(vectors * vectors * spread[None], 1)
    # Where dummies add up to the constant, means enter only through h, hence to first order.
    cancelled = jnp.where(centered, jnp.sqrt(cancelled * found.cancelled / squares), cancelled)
    condition = jnp.sqrt(jnp.maximum(fold(jnp.maximum, cancelled), 1))
    lengths = jnp.sqrt(jnp.maximum(diagonal(central), 0) + weight * mean * mean)
    noise = (16 * error) ** 2 * found.cancelled[:, None] * spread[None]
    sound = (
        in_range(lengths * lengths)
        & (error * cancelled < error_tolerance(sums.dtype) / 2)
        & (total(jnp.abs(vectors) * lengths[None], 1) < 0.25 / rank_tolerance(sums.dtype))
        & (~found.skipped | every(found.cross * found.cross <= noise, 1))
    )
    trusted = every(sound) & in_range(weight) & jnp.isfinite(moments.totals.log_weight)
    return Design(
        vectors, centered, h, effects, s, lengths, spread, condition, moments.totals, trusted
    )
