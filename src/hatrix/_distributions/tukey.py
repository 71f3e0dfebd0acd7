"""The studentized range Q = R/S, for the range R of k standard normals and S² = χ²(df)/df.

P(Q > q) is the mean over S of P(R > qS). Write P(R > w) = erfc(w/2)·ρ(w): the tail for one
pair, times an effective number of pairs that rises smoothly from 1 to k(k − 1)/2. log ρ is
interpolated once for each element of k, which leaves one integral for each q.

The factor exp(−w²/4) in erfc only rescales the χ² law. With a = df/2, u = log(1 + q²/(2·df))
and S² = e^(s−u),

    P(Q > q) = e⁻ᵃᵘ ∫ g(s)·erfcx(w/2)·ρ(w) ds,        w = qS,

where g is the density of log(χ²/df). The integrand has the same spread however small P is.
"""

import functools
import math

import numpy as np
from jax.typing import ArrayLike

from hatrix._execution import Array, ops, xp

from . import rules, student
from .fisher import Descent
from .special import erfcx, exp_remainder, half_line_rule, log1p_square, stirling_remainder

# log ρ is constant to rounding beyond _WIDEST. It bends most near _CENTRE, so it is expanded in
# Chebyshev polynomials of asinh((w − _CENTRE)/_SPREAD), which runs from _LOW to _HIGH.
_DEGREE, _CENTRE, _SPREAD, _WIDEST = 72, 4.5, 1.5, 20.0
_LOW, _HIGH = math.asinh(-_CENTRE / _SPREAD), math.asinh((_WIDEST - _CENTRE) / _SPREAD)
_DEPTH = 26.0
# Left of its mode g has a long tail. On the right, ρ turns sharply when k is large.
_LEFT, _RIGHT = half_line_rule(26, 2.5), half_line_rule(64, 0.1)


@functools.cache
def _range_table() -> tuple[np.ndarray, np.ndarray]:
    """What ρ needs apart from k, `(steps, 3, _DEGREE)`, and the map from values to coefficients.

    Given that the largest normal is x, the range exceeds w unless all others are above x − w:

        P(R > w) = k ∫ φ(x)·Φ(x)ᵏ⁻¹·(1 − (1 − Φ(x − w)/Φ(x))ᵏ⁻¹) dx.

    The integrand is smooth and lies about w/2, so the trapezoid rule converges geometrically.
    """
    erfc = np.vectorize(math.erfc)
    angles = np.pi * (np.arange(_DEGREE) + 0.5) / _DEGREE
    w = _CENTRE + _SPREAD * np.sinh(_LOW + (_HIGH - _LOW) * (1 + np.cos(angles)) / 2)
    step = 0.125
    x = w / 2 + np.arange(-7, 8, step)[:, None]
    share = erfc((w - x) / math.sqrt(2)) / erfc(-x / math.sqrt(2))
    weight = step * np.exp(-x * x / 2) / math.sqrt(2 * math.pi) / erfc(w / 2)
    log_within = np.log1p(-np.minimum(share, 1 - 1e-16))
    table = np.stack([weight, np.log1p(-erfc(x / math.sqrt(2)) / 2), log_within], axis=1)
    transform = np.cos(np.outer(angles, np.arange(_DEGREE))) * 2 / _DEGREE
    transform[:, 0] /= 2
    return table, transform


def _log_pairs_series(k: Array) -> Array:
    """The Chebyshev coefficients of log ρ, shape `(_DEGREE, *k.shape)`."""
    table, transform = _range_table()
    others = k.reshape(-1, 1) - 1

    weight, log_below, log_within = table.swapaxes(0, 1)[:, :, None]
    total = -xp.sum(weight * xp.exp(others * log_below) * xp.expm1(others * log_within), 0)
    series = ops.einsum("ki,ij->kj", xp.log((others + 1) * total), transform)
    return series.T.reshape(_DEGREE, *k.shape)


def _log_pairs(series: Array, w: Array) -> Array:
    """log ρ(w), by Clenshaw's recurrence."""
    offset = (xp.minimum(w, _WIDEST) - _CENTRE) / _SPREAD
    x = (xp.log(offset + xp.sqrt(1 + offset * offset)) - _LOW) * (2 / (_HIGH - _LOW)) - 1

    def step(pair: tuple[Array, Array], coefficient: Array) -> tuple[tuple[Array, Array], None]:
        return ((coefficient - pair[1]) + 2 * x * pair[0], pair[0]), None

    zero = xp.zeros_like(x + series[0])
    (last, before), _ = ops.scan(step, (zero, zero), series, reverse=True, unroll=12)
    return last - x * before


def _kernel(q: Array, k: Array, df: Array) -> tuple[Array, list[Array]]:
    """log P(Q > q) for q > 0."""
    a = df / 2
    u = log1p_square(q / xp.sqrt(2 * df))
    half_width = q * xp.exp(-u / 2) / 2
    series = _log_pairs_series(k)

    # ρ can lift the integrand by k², so g is followed down that much further on either side.
    depth = _DEPTH + 2 * xp.log(k)
    # For placing the ends, an F with a far larger denominator df stands in for χ².
    zero, larger = xp.zeros_like(a), 1e4 * a
    left = ops.stop_gradient(Descent.at(zero, larger, a).reach(depth))
    right = ops.stop_gradient(Descent.at(zero, a, larger).reach(depth))

    def term(node: Array) -> Array:
        length = xp.where(node[0] < 0, left, right)
        s = length * node[0]
        half = half_width * xp.exp(s / 2)
        log_pairs = _log_pairs(series, 2 * half)
        return length * node[1] * erfcx(half) * xp.exp(log_pairs - a * exp_remainder(s))

    total = ops.sum_over(term, np.concatenate([_LEFT * [-1, 1], _RIGHT]), half_width + k)
    return xp.log(total * xp.sqrt(a / (2 * math.pi))) - stirling_remainder(a) - a * u, []


def _with_rough_slope(q: Array, k: Array, df: Array) -> tuple[Array, list[Array]]:
    """A difference quotient is slope enough for Newton's method."""
    q = xp.broadcast_to(q, np.broadcast_shapes(q.shape, k.shape, df.shape))
    log_p, beside = _kernel(xp.stack([q, q * (1 + 1e-6)]), k, df)[0]
    return log_p, [(beside - log_p) / (1e-6 * q)]


def _guess(log_alpha: Array, k: Array, df: Array) -> Array:
    """Roughly the log of Bonferroni's critical value."""
    return student.rough_log_critical(log_alpha - xp.log(k * (k - 1) / 2), df) + math.log(2) / 2


# k keeps its own shape, because the work on ρ is proportional to its size.
_log_tail = rules.differentiable(_kernel, flatten=False)
_log_critical = rules.inverse(rules.of_log(_with_rough_slope), _guess, flatten=False)


def _parameters(k: ArrayLike, df: ArrayLike) -> tuple[Array, Array, Array]:
    k = rules.as_float(k)
    enough = (k >= 2) & (k < xp.inf)
    valid, (df,) = rules.degrees(df)
    return valid & enough, xp.where(enough, k, 2), df


def tukey_pvalue(q: ArrayLike, k: ArrayLike, df: ArrayLike) -> Array:
    """P(Q > q) for the studentized range of k ≥ 2 means. Two means with statistic t have q = √2|t|.

    The work that depends on k alone is done for each of its elements, so leave it unbroadcast.
    """
    q = rules.as_float(q)
    valid, k, df = _parameters(k, df)
    return rules.upper_tail(lambda q: xp.exp(xp.minimum(_log_tail(q, k, df), 0)), q, valid)


def tukey_critical(alpha: ArrayLike, k: ArrayLike, df: ArrayLike) -> Array:
    """The q whose `tukey_pvalue` is `alpha`."""
    alpha = rules.as_float(alpha)
    valid, k, df = _parameters(k, df)
    return rules.critical_value(lambda log_alpha: _log_critical(log_alpha, k, df), alpha, valid)
