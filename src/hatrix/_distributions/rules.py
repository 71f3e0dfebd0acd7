"""What every distribution shares: domains, derivative rules and the quantile solver.

A kernel sees valid arguments only. Each invalid element is replaced by a harmless one before
the kernel and its result is overwritten afterwards, so it adds exactly zero to any gradient.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from .layout import flattened

Elementwise = Callable[..., Array]
Kernel = Callable[..., tuple[Array, Sequence[Array]]]


def as_float(x: ArrayLike) -> Array:
    """`x` in its own float dtype, or the default one for integers."""
    return jnp.asarray(x, dtype=jnp.result_type(x, float))


def largest_df(dtype: DTypeLike) -> float:
    """The stand-in for infinite df: 5e138 or 2e17, so that its square is still finite.

    In float32 it shows in the fourth digit of log p once log p is below −1e13.
    """
    return float(jnp.finfo(dtype).max) ** 0.45


def degrees(like: Array, *dfs: ArrayLike) -> tuple[Array, list[Array]]:
    """Where all `dfs` are valid, and each of them positive, finite and in `like`'s dtype."""
    arrays = [jnp.asarray(df, like.dtype) for df in dfs]
    valid = functools.reduce(operator.and_, [df > 0 for df in arrays])
    return valid, [jnp.where(df > 0, jnp.minimum(df, largest_df(like.dtype)), 1) for df in arrays]


def upper_tail(tail: Elementwise, x: Array, valid: Array, *, log: bool = False) -> Array:
    """Extend `tail`, a probability or its log on 0 < x < ∞, to every x. It is flat outside."""
    inside = (x > 0) & (x < jnp.inf)
    value = tail(jnp.where(inside, x, 1))
    valid = valid & ~jnp.isnan(x)
    at_infinity, at_zero = (-jnp.inf, 0) if log else (0, 1)
    edge = jnp.where(x > 0, jnp.full_like(x, at_infinity), at_zero)
    return jnp.where(valid, jnp.where(inside, value, edge), jnp.nan)


def critical_value(log_quantile: Elementwise, alpha: Array, valid: Array) -> Array:
    """Extend `log_quantile`, a function of log α for 0 < α < 1, to every α."""
    inside = (alpha > 0) & (alpha < 1)
    log_x = log_quantile(jnp.log(jnp.where(inside, alpha, 0.5)))
    inside = inside & (log_x < jnp.log(jnp.finfo(alpha.dtype).max))
    edge = jnp.where(alpha < 1, jnp.inf, jnp.zeros_like(alpha))
    x = jnp.where(inside, jnp.exp(jnp.where(inside, log_x, 0)), edge)
    return jnp.where(valid & (alpha >= 0) & (alpha <= 1), x, jnp.nan)


def _partial(function: Elementwise, arguments: Sequence[Array], index: int) -> tuple[Array, Array]:
    """The value and, elementwise, one partial derivative, from a single forward pass."""

    def along(x: Array) -> Array:
        return function(*arguments[:index], x, *arguments[index + 1 :])

    return jax.jvp(along, (arguments[index],), (jnp.ones_like(arguments[index]),))


def _with_partials(function: Elementwise, linearize: Callable[..., Any]) -> Elementwise:
    """Give `function` the rule `linearize(*arguments) -> (value, index -> partial derivative)`.

    Only perturbed arguments have their partial computed, and reverse mode stores nothing else.
    """
    wrapped = jax.custom_jvp(function)

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        value, partial = linearize(*primals)
        terms = [
            partial(index) * tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        return value, sum(terms, start=jnp.zeros_like(value))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def exponentiated(kernel: Kernel) -> Kernel:
    """The kernel of p, from that of log p."""

    def probability(*arguments: Array) -> tuple[Array, list[Array]]:
        log_p, slopes = kernel(*arguments)
        p = jnp.exp(log_p)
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
        return result, lambda i: slopes[i] if i < len(slopes) else _partial(value, arguments, i)[1]

    return _with_partials(flattened(value) if flatten else value, linearize)


def of_log(log_tail: Elementwise) -> Elementwise:
    """`log_tail(x, ..., df)` at x = eᶻ, continued as p ∝ x^−df where x would overflow."""

    def continued(z: Array, *parameters: Array) -> Array:
        limit = 0.9 * math.log(jnp.finfo(z.dtype).max)
        within = jnp.where(z > limit, limit, z)
        return log_tail(jnp.exp(within), *parameters) - parameters[-1] * (z - within)

    return continued


def inverse(log_tail: Elementwise, guess: Elementwise, *, flatten: bool = True) -> Elementwise:
    """The z(log α, *parameters) that solves `log_tail(z, *parameters)` = log α.

    z is the log of the statistic. Newton's method is applied to log(−log p), which is close to
    linear in z at both ends, and falls back on bisection when it leaves the bracket seen so far.
    Derivatives come from the implicit function theorem.
    """

    def solve(log_alpha: Array, *parameters: Array) -> Array:
        tolerance = float(jnp.finfo(log_alpha.dtype).eps) ** 0.5

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            z, low, high, steps_left = state
            log_p, slope = _partial(log_tail, (z, *parameters), 0)
            low = jnp.where(log_p > log_alpha, z, low)
            high = jnp.where(log_p > log_alpha, high, z)
            miss = jnp.log(log_p / log_alpha)
            newton = z - miss * (log_p / slope)
            middle = jnp.where(
                jnp.isinf(low), z - 1, jnp.where(jnp.isinf(high), z + 1, (low + high) / 2)
            )
            trusted = (newton >= low) & (newton <= high) & jnp.isfinite(newton)
            # A finished element stays put, so that no result depends on its neighbours.
            moved = jnp.where(steps_left > 0, jnp.where(trusted, newton, middle), z)
            done = (trusted & (jnp.abs(miss) < tolerance)) | (moved == z)
            return moved, low, high, jnp.where(done, 0, steps_left - 1)

        start = guess(log_alpha, *parameters)
        zero = jnp.zeros_like(start)
        state: tuple[Array, ...] = (start, zero - jnp.inf, zero + jnp.inf, zero + 50)
        return lax.while_loop(lambda state: jnp.any(state[-1] > 0), step, state)[0]

    def linearize(log_alpha: Array, *parameters: Array) -> tuple[Array, Callable[[int], Array]]:
        point = (root(log_alpha, *parameters), *parameters)
        slope = _partial(log_tail, point, 0)[1]
        return point[0], lambda i: (-_partial(log_tail, point, i)[1] if i else 1) / slope

    root = _with_partials(flattened(solve) if flatten else solve, linearize)
    return root
