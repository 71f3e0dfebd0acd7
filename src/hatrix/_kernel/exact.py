"""Products and sums with more than the working precision, from ordinary floating-point operations.

Numbers are split into a coarse part, whose products and sums are exact, and a small remainder.
Only exact products are ever subtracted, so fused multiply-adds and the order of a sum are harmless.
"""

import math

import numpy as np

from hatrix._execution import Array, ops, xp

MANTISSA, TINY = 52, float(np.finfo(float).tiny)


def power_of_two(magnitude: Array) -> Array:
    """The power of two at or below a magnitude, kept where its reciprocal is a normal number."""
    clipped = xp.clip(ops.stop_gradient(magnitude), 4 * TINY, 1 / (4 * TINY))
    return (clipped.view(np.int64) >> MANTISSA << MANTISSA).view(np.float64)


def _on_grid(values: Array, bound: Array, bits: int) -> Array:
    """Values below twice the power of two `bound`, rounded to multiples of `bound` / 2^bits."""
    step = xp.maximum(bound * 2.0**-bits, TINY)
    return xp.rint(values * (1 / step)) * step


def _split_factors(A: Array, U: Array, bound: Array) -> tuple[Array, Array]:
    """The coarse parts of `A (b, m, q)` and `U (b, k, q)`, for |A| ≤ `bound (b, q)`.

    All q terms of a product lie on one grid, so they add up exactly.
    """
    bits = (MANTISSA - 1 - math.ceil(math.log2(A.shape[-1]))) // 2
    unit = power_of_two(bound)[:, None]
    largest = power_of_two(xp.max(xp.abs(U) * unit, -1, keepdims=True))
    return _on_grid(A, unit, bits), _on_grid(U * unit, largest, bits) / unit


def accurate_product(A: Array, U: Array, bound: Array) -> Array:
    """`(b, m, k)`: AUᵀ, with half as many digits again before cancellation shows."""
    coarse_A, coarse_U = _split_factors(A, U, bound)
    exact, cross, small = (
        ops.einsum("bmq,bkq->bmk", left, right)
        for left, right in [(coarse_A, coarse_U), (coarse_A, U - coarse_U), (A - coarse_A, U)]
    )
    return exact + (cross + small)


def accurate_residual(X: Array, y: Array, coef: Array, bound: Array) -> Array:
    """`(b, m)`: y − Xβ for `coef (b, p)`, as accurately as `accurate_product`."""
    coef = coef[:, None]
    coarse_X, coarse_coef = _split_factors(X, coef, bound)
    if len(coarse_X) == 1 < len(coef):
        exact = ops.einsum("mp,bp->bm", coarse_X[0], coarse_coef[:, 0])
        left = xp.concatenate([coarse_X, X - coarse_X], -1)[0]
        rest = ops.einsum("mp,bp->bm", left, xp.concatenate([coef - coarse_coef, coef], -1)[:, 0])
    elif not ops.FUSES:
        exact = ops.einsum("bmp,bp->bm", coarse_X, coarse_coef[:, 0])
        rest = ops.einsum("bmp,bp->bm", coarse_X, (coef - coarse_coef)[:, 0])
        rest = rest + ops.einsum("bmp,bp->bm", X - coarse_X, coef[:, 0])
    else:
        rest = coarse_X * (coef - coarse_coef) + (X - coarse_X) * coef
        exact, rest = ops.sums([coarse_X * coarse_coef, rest])
    return (y - exact) - rest


def _halves(values: Array) -> tuple[Array, Array]:
    high = ops.leading_half(values)
    return high, values - high


def exact_terms(a: Array, b: Array, bound: Array) -> tuple[Array, Array]:
    """a·b in twice the precision, as (high, low). High parts add exactly while Σ|ab| ≤ `bound`."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    leading, middle = a_high * b_high, a_high * b_low + a_low * b_high
    unit, bits = power_of_two(bound), MANTISSA - 1
    first, second = _on_grid(leading, unit, bits), _on_grid(middle, unit, bits)
    return first + second, (leading - first) + (middle - second) + a_low * b_low
