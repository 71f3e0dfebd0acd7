"""Elementary pieces that keep their relative accuracy where the textbook formula cancels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from hatrix._execution import Array, xp


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Σ coefficients[i]·xⁱ, as two Horner chains in x² that the processor can overlap."""
    square = x * x

    def chain(terms: Sequence[float]) -> Array | float:
        total: Array | float = terms[-1]
        for term in terms[-2::-1]:
            total = total * square + term
        return total

    return chain(coefficients[::2]) + x * chain(coefficients[1::2])


def exp_remainder(x: Array) -> Array:
    """eˣ − 1 − x."""
    near = xp.abs(x) < 1
    small = xp.where(near, x, 0)
    series = polynomial([1 / math.factorial(n) for n in range(2, 18)], small)
    return xp.where(near, small * small * series, xp.exp(x) - 1 - x)


def log1p_square(x: Array) -> Array:
    """log(1 + x²) for x ≥ 0, finite where x² overflows."""
    far = x > 1 / np.finfo(float).eps
    return xp.log1p(x * xp.where(far, 1, x)) * (1 + far.astype(x.dtype))


def log_ratio(x: Array, y: Array) -> Array:
    """log(x / y) for positive x and y, with a small relative error near x = y."""
    near = xp.abs(x - y) < y / 2
    close = xp.log1p(xp.where(near, x - y, 0) / y)
    return xp.where(near, close, xp.log(x) - xp.log(y))


_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def stirling_remainder(x: Array) -> Array:
    """log Γ(x) − (x − ½)·log x + x − ½·log 2π, for x > 0.

    The asymptotic series is good to 1e-14 from 7 on. Smaller x are moved there by
    Γ(x + 7) = x(x + 1)…(x + 6)·Γ(x), which is several times faster than `lgamma`.
    """
    low = x < 7
    small = xp.where(low, x, 1)
    shifted = small + 7
    rising = math.prod((small + n for n in range(1, 7)), start=small) / shifted**7
    correction = (small - 0.5) * xp.log(shifted / small) - 7 - xp.log(rising)
    inverse = 1 / xp.where(low, shifted, x)
    return inverse * polynomial(_STIRLING, inverse * inverse) + xp.where(low, correction, 0)


def polygamma(order: int, x: Array) -> Array:
    """Derivative number `order` + 1 of log Γ(x), from Stirling's series at x + 10."""
    far, sign = x + 10, (-1) ** order

    def derivative(power: int) -> Array:
        """That of far^−power."""
        return -sign * math.perm(power + order, order + 1) * far ** -(power + order + 1.0)

    leading = xp.log(far) if order == 0 else -sign * math.factorial(order - 1) * far**-order
    series = sum(c * derivative(2 * m + 1) for m, c in enumerate(_STIRLING))
    steps = sum((x + j) ** -(order + 1.0) for j in range(10)) + far ** -(order + 1.0) / 2
    return leading + series - sign * math.factorial(order) * steps


def _erfcx_coefficients() -> list[float]:
    """The polynomial that interpolates (x + 3)·erfcx(x) in (x − 3)/(x + 3) on 0 ≤ x ≤ ∞."""

    def exact(x: float) -> float:
        if x < 2:
            return math.exp(x * x) * math.erfc(x)
        fraction = x  # Laplace's continued fraction
        for n in range(80, 0, -1):
            fraction = x + n / 2 / fraction
        return 1 / (math.sqrt(math.pi) * fraction)

    def scaled(points: Any) -> Any:
        return np.array([(x + 3) * exact(x) for x in 3 * (1 + points) / (1 - points)])

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, 21)).tolist()


_ERFCX = _erfcx_coefficients()


def erfcx(x: Array) -> Array:
    """exp(x²)·erfc(x) for x ≥ 0, to 1e-13, with no branch and no exponential."""
    inverse = 1 / (x + 3)
    return inverse * polynomial(_ERFCX, 1 - 6 * inverse)


def half_line_rule(count: int, stretch: float) -> np.ndarray:
    """Nodes and weights on [0, 1], shape `(count, 2)`, for an integrand that decays from 0.

    This is Gauss–Legendre in v, with node = expm1(stretch·v) / expm1(stretch).
    """
    points, weights = np.polynomial.legendre.leggauss(count)
    exponent = stretch * (points + 1) / 2
    rule = [np.expm1(exponent), stretch * np.exp(exponent) * weights / 2]
    return np.stack(rule, axis=-1) / np.expm1(stretch)
