"""What every distribution shares: domains, derivative rules and the quantile solver.

A kernel sees valid arguments only. Each invalid element is replaced by a harmless one before
the kernel and its result is overwritten afterwards, so it adds exactly zero to any gradient.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import ArrayLike

from hatrix._execution import Array, elementwise, ops, partial_derivative, xp

Elementwise = Callable[..., Array]
Kernel = Callable[..., tuple[Array, Sequence[Array]]]

EPSILON, LARGEST = float(np.finfo(float).eps), float(np.finfo(float).max)
LOG_LIMIT = 0.9 * math.log(LARGEST)
"""An exponent that leaves room for further arithmetic."""
LARGEST_DF = LARGEST**0.45
"""The stand-in for infinite df, whose square is still finite."""


def as_float(x: ArrayLike) -> Array:
    return xp.asarray(x, float)


def degrees(*dfs: ArrayLike) -> tuple[Array, list[Array]]:
    """Where all `dfs` are valid, and each of them positive and finite."""
    arrays = [as_float(df) for df in dfs]
    valid = functools.reduce(operator.and_, [df > 0 for df in arrays])
    return valid, [xp.where(df > 0, xp.minimum(df, LARGEST_DF), 1) for df in arrays]


def upper_tail(tail: Elementwise, x: Array, valid: Array, *, log: bool = False) -> Array:
    """Extend `tail`, a probability or its log on 0 < x < ∞, to every x. It is flat outside."""
    inside = (x > 0) & (x < xp.inf)
    value = tail(xp.where(inside, x, 1))
    valid = valid & ~xp.isnan(x)
    at_infinity, at_zero = (-xp.inf, 0) if log else (0, 1)
    edge = xp.where(x > 0, xp.full_like(x, at_infinity), at_zero)
    return xp.where(valid, xp.where(inside, value, edge), xp.nan)


def critical_value(log_quantile: Elementwise, alpha: Array, valid: Array) -> Array:
    """Extend `log_quantile`, a function of log α for 0 < α < 1, to every α."""
    inside = (alpha > 0) & (alpha < 1)
    log_x = log_quantile(xp.log(xp.where(inside, alpha, 0.5)))
    inside = inside & (log_x < math.log(LARGEST))
    edge = xp.where(alpha < 1, xp.inf, xp.zeros_like(alpha))
    x = xp.where(inside, xp.exp(xp.where(inside, log_x, 0)), edge)
    return xp.where(valid & (alpha >= 0) & (alpha <= 1), x, xp.nan)


def exponentiated(kernel: Kernel) -> Kernel:
    """The kernel of p, from that of log p."""

    def probability(*arguments: Array) -> tuple[Array, list[Array]]:
        log_p, slopes = kernel(*arguments)
        p = xp.exp(log_p)
        return p, [p * slope for slope in slopes]

    return probability


def differentiable(kernel: Kernel, *, flatten: bool = True) -> Elementwise:
    """The value of an elementwise `kernel(*arguments) -> (value, slopes)`.

    `slopes` are the derivatives in the first few arguments, known from the density. The others
    have no closed form and come from forward differentiation of the kernel.
    """

    def value(*arguments: Array) -> Array:
        return kernel(*arguments)[0]

    def linearize(*arguments: Array) -> tuple[Array, Callable[[int], Array]]:
        result, slopes = kernel(*arguments)
        return (
            result,
            lambda i: slopes[i] if i < len(slopes) else partial_derivative(value, arguments, i),
        )

    return elementwise(value, linearize, flatten)


def of_log(kernel: Kernel) -> Kernel:
    """The kernel of log p(x, ..., df) at x = eᶻ, continued as p ∝ x^−df where x would overflow."""

    def continued(z: Array, *parameters: Array) -> tuple[Array, list[Array]]:
        within, df = xp.where(z > LOG_LIMIT, LOG_LIMIT, z), parameters[-1]
        log_p, (slope,) = kernel(x := xp.exp(within), *parameters)
        return log_p - df * (z - within), [xp.where(z > LOG_LIMIT, -df, x * slope)]

    return continued


def inverse(kernel: Kernel, guess: Elementwise, *, flatten: bool = True) -> Elementwise:
    """The z(log α, *parameters) at which the `kernel` of log p is log α.

    z is the log of the statistic. Newton's method is applied to log(−log p), which is close to
    linear in z at both ends, and falls back on bisection when it leaves the bracket seen so far.
    Derivatives come from the implicit function theorem.
    """

    def log_tail(*arguments: Array) -> Array:
        return kernel(*arguments)[0]

    def solve(log_alpha: Array, *parameters: Array) -> Array:
        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            z, low, high, steps_left = state
            log_p, (slope,) = kernel(z, *parameters)
            low = xp.where(log_p > log_alpha, z, low)
            high = xp.where(log_p > log_alpha, high, z)
            miss = xp.log(log_p / log_alpha)
            newton = z - miss * (log_p / slope)
            middle = xp.where(
                xp.isinf(low), z - 1, xp.where(xp.isinf(high), z + 1, (low + high) / 2)
            )
            trusted = (newton >= low) & (newton <= high) & xp.isfinite(newton)
            # A finished element stays put, so that no result depends on its neighbours.
            moved = xp.where(steps_left > 0, xp.where(trusted, newton, middle), z)
            done = (trusted & (xp.abs(miss) < EPSILON**0.5)) | (moved == z)
            return moved, low, high, xp.where(done, 0, steps_left - 1)

        start = guess(log_alpha, *parameters)
        zero = xp.zeros_like(start)
        state: tuple[Array, ...] = (start, zero - xp.inf, zero + xp.inf, zero + 50)
        return ops.while_loop(lambda state: xp.any(state[-1] > 0), step, state)[0]

    def linearize(log_alpha: Array, *parameters: Array) -> tuple[Array, Callable[[int], Array]]:
        point = (root(log_alpha, *parameters), *parameters)
        slope = partial_derivative(log_tail, point, 0)
        return point[0], lambda i: (-partial_derivative(log_tail, point, i) if i else 1) / slope

    root = elementwise(solve, linearize, flatten)
    return root
