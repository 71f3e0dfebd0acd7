"""Student's t: one branch-free formula for every t and every df.

With a = df/2, x = df/(df + t²), y = 1 − x and u = −log x, the two-sided tail is the incomplete
beta function I(a) = Iₓ(a, ½). Raising a by one removes one term of its series, so

    I(a) = xᵃ√y / (a·B(a, ½)) · Σ_{n<N} rₙxⁿ  +  I(a + N),        rₙ = (a + ½)ₙ / (a + 1)ₙ.

Substituting x = e⁻ˢ in the beta integral gives, with T = a + N − ¼,

    B(a + N, ½)·I(a + N) = ∫ᵤ^∞ e⁻ᵀˢ (2·sinh(s/2))^−½ ds = Σₘ cₘ ∫ᵤ^∞ e⁻ᵀˢ s^(2m−½) ds,

where cₘ are the Taylor coefficients of (sinh(s/2) / (s/2))^−½ (DiDonato and Morris, 1992, §9).
That series is poor for small T or large u. The shift keeps T large, and where u is large
I(a + N) is a share of only e⁻ᴺᵘ of the whole. Both parts are positive, so nothing cancels.
"""

import math

from jax.typing import ArrayLike

from hatrix._execution import Array, xp

from . import rules
from .special import erfcx, log1p_square, polynomial

# N = 7 with 7 coefficients cₘ was measured to leave a relative error below 1e-12.
_SHIFT = 7


def _sinh_coefficients(count: int) -> list[float]:
    """cₘ, by the recurrence for a power of a power series."""
    base = [0.25**m / math.factorial(2 * m + 1) for m in range(count)]
    power = [1.0]
    for m in range(1, count):
        power.append(sum((j / 2 - m) * base[j] * power[m - j] for j in range(1, m + 1)) / m)
    return power


_SINH = _sinh_coefficients(7)
# The same expansion at u = 0 gives B(a + N, ½) = √(π/T) · Σₘ _BETA[m] / T²ᵐ.
_BETA = [c * math.gamma(2 * m + 0.5) / math.sqrt(math.pi) for m, c in enumerate(_SINH)]


def _expansion(u: Array, rate: Array) -> Array:
    """√T·eᵀᵘ · Σₘ cₘ ∫ᵤ^∞ e⁻ᵀˢ s^(2m−½) ds for T = `rate`, by repeated integration by parts."""
    inverse = 1 / rate
    power = xp.sqrt(rate * u)
    total = integral = math.sqrt(math.pi) * erfcx(power)
    for k in range(2 * len(_SINH) - 2):
        integral = ((k + 0.5) * integral + power) * inverse
        power = power * u
        if k % 2:
            total = total + _SINH[(k + 1) // 2] * integral
    return total


def _kernel(t: Array, df: Array) -> tuple[Array, list[Array]]:
    """log p and its slope, for t > 0."""
    a = df / 2
    rate = a + (_SHIFT - 0.25)
    inverse = 1 / rate
    root_df = xp.sqrt(df)
    tangent = t / root_df
    u = log1p_square(tangent)
    bounded = xp.minimum(tangent, 1 / rules.EPSILON)
    x = 1 / (1 + bounded * bounded)
    root_x = xp.sqrt(x)
    root_y = bounded * root_x

    # Σ rₙxⁿ = head / below and r_N = above / below. Each factor is over T, against overflow.
    head = xp.zeros_like(a)
    above = below = term = xp.ones_like(a)
    for n in range(_SHIFT):
        upper, lower = (a + (n + 0.5)) * inverse, (a + (n + 1)) * inverse
        head, term = (head + term) * lower, term * upper * x
        above, below = above * upper, below * lower

    # Near p = 1, log p needs 1 − p itself: t · density · ₂F₁(a + ½, 1; 3/2; y).
    y = root_y * root_y
    central = (a + 1) * y < 0.02
    series = xp.ones_like(y)
    for n in range(6, -1, -1):
        series = 1 + series * (a + (n + 0.5)) * y * (1 / (n + 1.5))

    # p = xᵃ · unit · body, with unit·a·below = 1 / B(a, ½).
    root_rate = xp.sqrt(rate)
    weight = above * (a + _SHIFT)
    unit = root_rate / (math.sqrt(math.pi) * polynomial(_BETA, inverse * inverse) * weight)
    rest = xp.exp((0.25 - _SHIFT) * u) * _expansion(xp.where(central, 1, u), rate)
    body = root_y * head + weight / root_rate * rest
    peak = unit * below * xp.exp(-a * u)
    complement = xp.where(central, df * root_y * peak * series, 0)
    log_p = xp.where(central, xp.log1p(-complement), xp.log(unit * body) - a * u)

    # density / p, with xᵃ cancelled so that it survives where both underflow.
    ratio = xp.where(central, peak / (1 - complement), below / body)
    far = tangent > bounded
    return log_p, [-root_df * ratio * xp.where(far, 1 / xp.where(far, tangent, 1), root_x)]


_log_tail = rules.differentiable(_kernel)
_tail = rules.differentiable(rules.exponentiated(_kernel))


def rough_log_critical(log_alpha: Array, df: Array) -> Array:
    """log t from the bound p ≤ xᵃ, lowered near α = 1, where t is proportional to 1 − α."""
    u = -2 * log_alpha / df
    return (u + xp.log(df * -xp.expm1(-u) * log_alpha / (log_alpha - 1))) / 2


_log_critical = rules.inverse(rules.of_log(_kernel), rough_log_critical)


def _two_sided(t: ArrayLike, df: ArrayLike, *, log: bool) -> Array:
    t = rules.as_float(t)
    valid, (df,) = rules.degrees(df)
    tail = _log_tail if log else _tail
    return rules.upper_tail(lambda size: tail(size, df), xp.abs(t), valid, log=log)


def t_pvalue(t: ArrayLike, df: ArrayLike) -> Array:
    """P(|T| > |t|) for Student's T. At the kink t = 0 the gradient is 0."""
    return _two_sided(t, df, log=False)


def t_log_pvalue(t: ArrayLike, df: ArrayLike) -> Array:
    """The natural log of `t_pvalue`, accurate where that underflows or rounds to 1."""
    return _two_sided(t, df, log=True)


def t_critical(alpha: ArrayLike, df: ArrayLike) -> Array:
    """The t ≥ 0 whose two-sided tail is `alpha`."""
    alpha = rules.as_float(alpha)
    valid, (df,) = rules.degrees(df)
    return rules.critical_value(lambda log_alpha: _log_critical(log_alpha, df), alpha, valid)
