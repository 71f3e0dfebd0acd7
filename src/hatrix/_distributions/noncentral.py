"""The tails of noncentral F and t.

F is a Poisson mixture of central ones. With μ = ncp/2 and j ~ Poisson(μ), the numerator is a
central χ² on df1 + 2j df. For small μ the first terms are summed. For large μ the terms vary
smoothly on the scale √μ, so the sum equals a trapezoid rule with a stride of a fraction of √μ, to
rounding. Either way the number of terms is fixed.

t is (z + δ)/s, for z normal and s² = χ²/df. Its tails are normal ones, averaged over s.
"""

import math
from collections.abc import Callable

import numpy as np
from jax.typing import ArrayLike

from hatrix._execution import Array, ops, xp

from . import rules
from .fisher import log_tail_and_slope
from .special import erfcx, exp_remainder, stirling_remainder

# With a stride of ⌈√μ/5⌉ these span 8 standard deviations below μ and at least 9.4 above.
# A stride of ⌈√μ/4⌉ measured 6e-10 off, just where it first becomes 2.
_TERMS = 88
_RULE = np.stack(np.polynomial.legendre.leggauss(48), -1)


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


def mean_over_chi(function: Callable[[Array], Array], df: Array, *edges: Array) -> Array:
    """∫ function(s) dP(s) for s² = χ²/df on whole df, from 0 to the last of the `edges`.

    The edges ascend, and have the shape of the result. Between them the function must be smooth.
    """
    a, width = df / 2, 7.5 / xp.sqrt(df)  # s is this close to 1 but for a chance of 1e-15
    low = xp.maximum(-1, -width)
    ends = xp.stack([xp.clip(edge - 1, low, width) for edge in (xp.zeros_like(edges[0]), *edges)])
    half = (ends[1:] - ends[:-1]) / 2

    def term(node: Array) -> Array:
        gap = xp.where(half > 0, ends[:-1] + half * (1 + node[0]), 0)
        density = xp.exp(-a * exp_remainder(2 * xp.log1p(gap))) / (1 + gap)
        return node[1] * half * density * function(1 + gap)

    constant = xp.sqrt(2 * a / math.pi) * xp.exp(-stirling_remainder(a))
    return constant * ops.sum_over(term, _RULE, half).sum(0)


def _normal_cdf(x: Array) -> Array:
    size = xp.minimum(xp.where(x < 0, -x, x), 40)
    tail = erfcx(size / math.sqrt(2)) * xp.exp(-size * size / 2) / 2
    return xp.where(x < 0, tail, 1 - tail)


def noncentral_t_sf(t: Array, df: Array, delta: Array, other: Array | None = None) -> Array:
    """P((z + delta)/s > t), for finite arguments and whole df.

    With `other` ≥ `delta`, the chance that (other − z)/s > t as well, which is Owen's Q.
    """
    t, df, delta = xp.broadcast_arrays(t, df, delta)
    divisor = xp.where(xp.abs(t) < 1e-9, 1e-9, t)
    last = 10.0 if other is None else xp.where(t > 0, (delta + other) / (2 * divisor), 10)

    def chance(s: Array) -> Array:
        return _normal_cdf(delta - t * s) - (0 if other is None else _normal_cdf(t * s - other))

    # The chance falls from 1 to 0 between these, which may be a small part of the range of s.
    edges = (xp.minimum(delta / divisor + z / xp.abs(divisor), last) for z in (-8, 8))
    return xp.clip(mean_over_chi(chance, df, *edges, last + 0 * t), 0, 1)
