"""The noncentral F tail, as a Poisson mixture of central ones.

With μ = ncp/2 and j ~ Poisson(μ), the numerator is a central χ² on df1 + 2j df. For small μ
the first terms are summed. For large μ the terms vary smoothly on the scale √μ, so the sum
equals a trapezoid rule with a stride of a fraction of √μ, to rounding. Either way the number
of terms is fixed.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import rules
from .fisher import log_tail_and_slope
from .special import exp_remainder, stirling_remainder

# With a stride of ⌈√μ/5⌉ these span 8 standard deviations below μ and at least 9.4 above.
# A stride of ⌈√μ/4⌉ measured 6e-10 off, just where it first becomes 2.
_TERMS = 88


def _poisson(j: Array, excess: Array, mean: Array) -> Array:
    """The Poisson weight of j = mean + excess. Given apart, `excess` survives a huge mean."""
    # The first two are written out, which keeps the derivative right at mean = 0.
    first = jnp.exp(-mean) * jnp.where(j < 1, 1, mean)
    general = (j >= 2) & (mean > jnp.finfo(mean.dtype).eps ** 2)
    count = jnp.where(general, j, 2)
    log_ratio = jnp.log1p(jnp.where(general, excess, 1) / jnp.where(general, mean, 1))
    exponent = count * exp_remainder(-log_ratio) + stirling_remainder(count)
    weight = jnp.exp(-exponent) * lax.rsqrt(2 * math.pi * count)
    return jnp.where(general, weight, jnp.where(j < 2, first, 0))


def _kernel(z: Array, mean: Array, df1: Array, df2: Array) -> tuple[Array, list[Array]]:
    """P(log F > z), and its slopes in z and in the Poisson mean."""
    centre = lax.stop_gradient(mean)
    stride = jnp.maximum(1, jnp.ceil(jnp.sqrt(centre) / 5))
    below = jnp.minimum(centre, 8 * jnp.sqrt(centre))

    def add(sums: list[Array], index: Array) -> tuple[list[Array], None]:
        j = (centre - below) + index * stride
        weight = _poisson(j, index * stride - below - (mean - centre), mean)
        log_p, (slope,) = log_tail_and_slope(z - jnp.log1p(2 * j / df1), df1 + 2 * j, df2)
        p = weight * jnp.exp(log_p)
        # The tail of term j + 1 exceeds that of term j by the density of z over df1/2 + j.
        terms = [weight, p, p * slope, -p * slope / (df1 / 2 + j)]
        return [total + term for total, term in zip(sums, terms, strict=True)], None

    zero = jnp.zeros_like(z + mean + df1 + df2)
    (total, p, *slopes), _ = lax.scan(add, [zero] * 4, jnp.arange(_TERMS, dtype=z.dtype))
    return p / total, [slope / total for slope in slopes]


_tail = rules.differentiable(_kernel)


def noncentral_f_sf(f: ArrayLike, df1: ArrayLike, df2: ArrayLike, ncp: ArrayLike) -> Array:
    """P(F > f) at noncentrality `ncp` ≥ 0: the power of the F test whose critical value is f."""
    f = rules.as_float(f)
    valid, dfs = rules.degrees(f, df1, df2)
    ncp = jnp.asarray(ncp, f.dtype)
    mean = jnp.where(ncp >= 0, jnp.minimum(ncp, rules.largest_df(f.dtype)), 0) / 2
    return rules.upper_tail(lambda f: _tail(jnp.log(f), mean, *dfs), f, valid & (ncp >= 0))
