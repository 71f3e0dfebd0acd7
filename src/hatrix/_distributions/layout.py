"""Run an elementwise function as one long vector loop, whatever the shape of its arguments."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap


def flattened(function: Callable[..., Array]) -> Callable[..., Array]:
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
