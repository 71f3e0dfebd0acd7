"""Elementwise functions: as one long vector loop, and with derivatives that are known."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from hatrix._execution.engine import ops


def elementwise(function: Callable, linearize: Callable, flatten: bool) -> Callable:
    """`function`, with the rule `linearize(*arguments) -> (value, index -> partial derivative)`.

    Only perturbed arguments have their partial computed, and reverse mode stores nothing else.
    """
    traced = jax.custom_jvp(_flattened(function) if flatten else function)

    def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        value, partial = linearize(*primals)
        terms = [
            partial(index) * tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        return value, sum(terms, start=jnp.zeros_like(value))

    traced.defjvp(rule, symbolic_zeros=True)
    return lambda *arguments: (traced if ops.FUSES else function)(*arguments)


def partial_derivative(function: Callable, arguments: Sequence[Any], index: int) -> Array:
    """Elementwise, from a single forward pass."""

    def along(x: Array) -> Array:
        return function(*arguments[:index], x, *arguments[index + 1 :])

    return jax.jvp(along, (arguments[index],), (jnp.ones_like(arguments[index]),))[1]


def _flattened(function: Callable[..., Array]) -> Callable[..., Array]:
    """`function` evaluated on raveled arguments, under `vmap` too. It has no derivative rule.

    XLA's CPU compiler vectorises only the last axis, so a t tail of shape (n, 5) measured three
    to four times slower than one of shape (5n,). It also undoes a plain reshape. A conditional
    that it cannot resolve is a boundary that the reshape does not cross.
    """

    @custom_vmap
    def run(*arguments: Array) -> Array:
        shape = jnp.broadcast_shapes(*(x.shape for x in arguments))
        if len(shape) < 2:
            return function(*arguments)
        flat = [jnp.broadcast_to(x, shape).ravel() if x.ndim else x for x in arguments]
        always = lax.optimization_barrier(jnp.asarray(True))
        return lax.cond(always, function, _same_type, *flat).reshape(shape)

    @run.def_vmap
    def _(size: int, batched: Sequence[bool], *arguments: Array) -> tuple[Array, bool]:
        rank = max(x.ndim - mapped for x, mapped in zip(arguments, batched, strict=True))
        aligned = [
            jnp.expand_dims(x, range(1, rank + 2 - x.ndim)) if mapped else x
            for x, mapped in zip(arguments, batched, strict=True)
        ]
        return run(*aligned), any(batched)

    return run


def _same_type(*arguments: Array) -> Array:
    return functools.reduce(operator.add, arguments)
