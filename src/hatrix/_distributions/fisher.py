"""F and χ² tails, by one fixed quadrature of the density of z = log F.

With a = df1/2 and b = df2/2 that density is proportional to e^(az) / (b + a·eᶻ)^(a+b). It is
smooth and log-concave with its mode at 0, and exchanging a and b mirrors it. So the tail that
leads away from the mode is the density at z times the integral of a function that falls
steadily from 1. Scaled to where it has fallen to nothing, that function has much the same
shape for all z, a and b, and the cost does not depend on them. χ²/df is F with b = ∞.
"""

import math
from typing import NamedTuple

from jax.typing import ArrayLike

from hatrix._execution import Array, ops, xp

from . import rules
from .special import exp_remainder, half_line_rule, log_ratio, stirling_remainder

# The fall in log density at which the integral stops, and its rule. The worst error measured for
# df ≥ 1 is 4e-12, at df = 1. With 24 nodes it is 1e-10.
_DEPTH, _RULE = 30.0, half_line_rule(28, 2.0)


class Descent(NamedTuple):
    """The log density to the right of a point z ≥ 0, where y = a·eᶻ / (b + a·eᶻ) and x = 1 − y."""

    slope: Array
    total: Array
    x: Array
    y: Array

    @classmethod
    def at(cls, z: Array, a: Array, b: Array) -> "Descent":
        """The descent that starts at z."""
        shrunk = b * xp.exp(-z)
        y = a / (a + shrunk)
        return cls(b * y * -xp.expm1(-z), a + b, shrunk / (a + shrunk), y)

    def fall(self, s: Array) -> Array:
        """log density(z) − log density(z + s) = slope·s + (a + b)·log(x·e⁻ʸˢ + y·eˣˢ).

        The terms linear in s cancel inside the logarithm. Removing them by hand leaves a sum of
        positive terms, which stays accurate however large the df.
        """
        rise = self.x * s
        bounded = xp.minimum(rise, rules.LOG_LIMIT)
        curve = self.x * exp_remainder(-self.y * s) + self.y * exp_remainder(bounded)
        return self.slope * s + self.total * (xp.log1p(curve) + (rise - bounded))

    def reach(self, depth: Array | float, steps: int = 2) -> Array:
        """Roughly the s with fall(s) = depth: a parabola, then Newton's method on log–log axes."""
        curvature = self.total * self.x * self.y
        start = 2 * depth / (self.slope + xp.sqrt(self.slope**2 + 2 * depth * curvature))

        def improve(_: int, s: Array) -> Array:
            fall, shrunk = self.fall(s), xp.exp(-s)
            bend = self.total * self.x * self.y * -xp.expm1(-s) / (self.y + self.x * shrunk)
            return s * xp.exp(xp.log(depth / fall) * fall / (s * (self.slope + bend)))

        return ops.fori_loop(0, steps, improve, start)


def _log_mode_density(a: Array, b: Array) -> Array:
    """The log density of z at 0: aᵃbᵇ / ((a + b)^(a+b)·B(a, b)), through Stirling's formula."""
    remainder = stirling_remainder(a + b) - stirling_remainder(a) - stirling_remainder(b)
    return xp.log(a * b / (2 * math.pi * (a + b))) / 2 + remainder


def log_tail_and_slope(z: Array, df1: Array, df2: Array) -> tuple[Array, list[Array]]:
    """log P(log F > z) and its slope in z."""
    right = z >= 0
    a, b = xp.where(right, df1, df2) / 2, xp.where(right, df2, df1) / 2
    distance = xp.where(right, z, -z)
    drop = Descent.at(xp.zeros_like(distance), a, b).fall(distance)
    log_density = _log_mode_density(df1 / 2, df2 / 2) - drop

    descent = Descent.at(distance, a, b)
    # The integral does not depend on where it is cut off, so neither does its derivative.
    length = ops.stop_gradient(descent).reach(_DEPTH)

    def term(node: Array) -> Array:
        return node[1] * xp.exp(-descent.fall(length * node[0]))

    width = length * ops.sum_over(term, _RULE, length)
    density = xp.where(right, 0, xp.exp(log_density))
    log_p = xp.where(right, log_density + xp.log(width), xp.log1p(-density * width))
    return log_p, [xp.where(right, -1 / width, density / (density * width - 1))]


_log_tail = rules.differentiable(log_tail_and_slope)
_tail = rules.differentiable(rules.exponentiated(log_tail_and_slope))


def _guess(log_alpha: Array, df1: Array, df2: Array) -> Array:
    """Chernoff's bound on the smaller tail: the z at which the density has fallen by as much."""
    right = log_alpha < -math.log(2)
    a, b = xp.where(right, df1, df2) / 2, xp.where(right, df2, df1) / 2
    depth = -xp.where(right, log_alpha, xp.log(-xp.expm1(log_alpha)))
    distance = Descent.at(xp.zeros_like(a), a, b).reach(depth - 0.6, steps=5)
    return xp.where(right, distance, -distance)


_log_critical = rules.inverse(log_tail_and_slope, _guess)


def _f_tail(f: ArrayLike, df1: ArrayLike, df2: ArrayLike, *, log: bool) -> Array:
    f = rules.as_float(f)
    valid, dfs = rules.degrees(df1, df2)
    tail = _log_tail if log else _tail
    return rules.upper_tail(lambda f: tail(xp.log(f), *dfs), f, valid, log=log)


def _chi2_tail(x: ArrayLike, df: ArrayLike, *, log: bool) -> Array:
    x = rules.as_float(x)
    valid, dfs = rules.degrees(df, math.inf)
    tail = _log_tail if log else _tail
    return rules.upper_tail(lambda x: tail(log_ratio(x, dfs[0]), *dfs), x, valid, log=log)


def f_pvalue(f: ArrayLike, df1: ArrayLike, df2: ArrayLike) -> Array:
    """P(F > f). It is 1, with gradient 0, for f ≤ 0."""
    return _f_tail(f, df1, df2, log=False)


def f_log_pvalue(f: ArrayLike, df1: ArrayLike, df2: ArrayLike) -> Array:
    """The natural log of `f_pvalue`, accurate where that underflows or rounds to 1."""
    return _f_tail(f, df1, df2, log=True)


def f_critical(alpha: ArrayLike, df1: ArrayLike, df2: ArrayLike) -> Array:
    """The f whose upper tail is `alpha`."""
    alpha = rules.as_float(alpha)
    valid, dfs = rules.degrees(df1, df2)
    return rules.critical_value(lambda log_alpha: _log_critical(log_alpha, *dfs), alpha, valid)


def chi2_pvalue(x: ArrayLike, df: ArrayLike) -> Array:
    """P(χ² > x). It is 1, with gradient 0, for x ≤ 0."""
    return _chi2_tail(x, df, log=False)


def chi2_log_pvalue(x: ArrayLike, df: ArrayLike) -> Array:
    """The natural log of `chi2_pvalue`, accurate where that underflows or rounds to 1."""
    return _chi2_tail(x, df, log=True)
