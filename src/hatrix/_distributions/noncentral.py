"""The noncentral F tail, as a Poisson mixture of central ones.

With μ = ncp/2 and j ~ Poisson(μ), the numerator is a central χ² on df1 + 2j df. For small μ
the first terms are summed. For large μ the terms vary smoothly on the scale √μ, so the sum
equals a trapezoid rule with a stride of a fraction of √μ, to rounding. Either way the number
of terms is fixed.
"""

import math

import numpy as np
from jax.typing import ArrayLike

from hatrix._execution import Array, ops, xp

from . import rules
from .fisher import log_tail_and_slope
from .special import exp_remainder, stirling_remainder

# With a stride of ⌈√μ/5⌉ these span 8 standard deviations below μ and at least 9.4 above.
# A stride of ⌈√μ/4⌉ measured 6e-10 off, just where it first becomes 2.
_TERMS = 88


def _poisson(j: Array, excess: Array, mean: Array) -> Array:
    """The Poisson weight of j = mean + excess. Given apart, `excess` survives a huge mean."""
    # The first two are written out, which keeps the derivative right at mean = 0.
    first = xp.exp(-mean) * xp.where(j < 1, 1, mean)
    general = (j >= 2) & (mean > rules.EPSILON**2)
    count = xp.where(general, j, 2)
    log_ratio = xp.log1p(xp.where(general, excess, 1) / xp.where(general, mean, 1))
    exponent = count * exp_remainder(-log_ratio) + stirling_remainder(count)
    weight = xp.exp(-exponent) / xp.sqrt(2 * math.pi * count)
    return xp.where(general, weight, xp.where(j < 2, first, 0))


def _kernel(z: Array, mean: Array, df1: Array, df2: Array) -> tuple[Array, list[Array]]:
    """P(log F > z), and its slopes in z and in the Poisson mean."""
    centre = ops.stop_gradient(mean)
    stride = xp.maximum(1, xp.ceil(xp.sqrt(centre) / 5))
    below = xp.minimum(centre, 8 * xp.sqrt(centre))

    def terms(index: Array) -> list[Array]:
        j = (centre - below) + index * stride
        weight = _poisson(j, index * stride - below - (mean - centre), mean)
        log_p, (slope,) = log_tail_and_slope(z - xp.log1p(2 * j / df1), df1 + 2 * j, df2)
        p = weight * xp.exp(log_p)
        # The tail of term j + 1 exceeds that of term j by the density of z over df1/2 + j.
        return [weight + 0 * p, p, p * slope, -p * slope / (df1 / 2 + j)]

    total, p, *slopes = ops.sum_over(terms, np.arange(float(_TERMS)), z + mean + df1 + df2)
    return p / total, [slope / total for slope in slopes]


_tail = rules.differentiable(_kernel)


def noncentral_f_sf(f: ArrayLike, df1: ArrayLike, df2: ArrayLike, ncp: ArrayLike) -> Array:
    """P(F > f) at noncentrality `ncp` ≥ 0: the power of the F test whose critical value is f."""
    f = rules.as_float(f)
    valid, dfs = rules.degrees(df1, df2)
    ncp = rules.as_float(ncp)
    mean = xp.where(ncp >= 0, xp.minimum(ncp, rules.LARGEST_DF), 0) / 2
    return rules.upper_tail(lambda f: _tail(xp.log(f), mean, *dfs), f, valid & (ncp >= 0))
