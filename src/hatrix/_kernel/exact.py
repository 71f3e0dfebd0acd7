"""Products and sums with more than the working precision, from ordinary floating-point operations.

Numbers are split into a coarse part, whose products and sums are exact, and a small remainder.
Only exact products are ever subtracted, so fused multiply-adds and the order of a sum are harmless.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum, fused_sums


def power_of_two(magnitude: jax.Array) -> jax.Array:
    """The power of two at or below a magnitude, kept where its reciprocal is a normal number."""
    info = jnp.finfo(magnitude.dtype)
    clipped = jnp.clip(lax.stop_gradient(magnitude), info.tiny * 4, 1 / (info.tiny * 4))
    bits = lax.bitcast_convert_type(clipped, jnp.dtype(f"int{info.bits}"))
    return lax.bitcast_convert_type(bits >> info.nmant << info.nmant, magnitude.dtype)


def _on_grid(values: jax.Array, bound: jax.Array, bits: int) -> jax.Array:
    """Values below twice the power of two `bound`, rounded to multiples of `bound` / 2^bits."""
    step = jnp.maximum(bound * 2.0**-bits, jnp.finfo(values.dtype).tiny)
    return lax.round(values * (1 / step), lax.RoundingMethod.TO_NEAREST_EVEN) * step


def _split_factors(A: jax.Array, U: jax.Array, bound: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The coarse parts of `A (b, m, q)` and `U (b, k, q)`, for |A| ≤ `bound (b, q)`.

    All q terms of a product lie on one grid, so they add up exactly.
    """
    bits = (jnp.finfo(A.dtype).nmant - 1 - math.ceil(math.log2(A.shape[-1]))) // 2
    unit = power_of_two(bound)[:, None]
    largest = power_of_two(jnp.max(jnp.abs(U) * unit, -1, keepdims=True))
    return _on_grid(A, unit, bits), _on_grid(U * unit, largest, bits) / unit


def accurate_product(A: jax.Array, U: jax.Array, bound: jax.Array) -> jax.Array:
    """`(b, m, k)`: AUᵀ, with half as many digits again before cancellation shows."""
    coarse_A, coarse_U = _split_factors(A, U, bound)
    exact, cross, small = (
        einsum("bmq,bkq->bmk", left, right)
        for left, right in [(coarse_A, coarse_U), (coarse_A, U - coarse_U), (A - coarse_A, U)]
    )
    return exact + (cross + small)


def accurate_residual(X: jax.Array, y: jax.Array, coef: jax.Array, bound: jax.Array) -> jax.Array:
    """`(b, m)`: y − Xβ for `coef (b, p)`, as accurately as `accurate_product`."""
    coef = coef[:, None]
    coarse_X, coarse_coef = _split_factors(X, coef, bound)
    if len(coarse_X) == 1 < len(coef):
        exact = einsum("mp,bp->bm", coarse_X[0], coarse_coef[:, 0])
        left = jnp.concatenate([coarse_X, X - coarse_X], -1)[0]
        rest = einsum("mp,bp->bm", left, jnp.concatenate([coef - coarse_coef, coef], -1)[:, 0])
    else:
        rest = coarse_X * (coef - coarse_coef) + (X - coarse_X) * coef
        exact, rest = fused_sums([coarse_X * coarse_coef, rest])
    return (y - exact) - rest


def _halves(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    info = jnp.finfo(values.dtype)
    high = lax.reduce_precision(values, info.nexp, (info.nmant - 1) // 2)
    return high, values - high


def exact_terms(a: jax.Array, b: jax.Array, bound: jax.Array) -> tuple[jax.Array, jax.Array]:
    """a·b in twice the precision, as (high, low). High parts add exactly while Σ|ab| ≤ `bound`."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    leading, middle = a_high * b_high, a_high * b_low + a_low * b_high
    unit, bits = power_of_two(bound), jnp.finfo(a.dtype).nmant - 1
    first, second = _on_grid(leading, unit, bits), _on_grid(middle, unit, bits)
    return first + second, (leading - first) + (middle - second) + a_low * b_low
