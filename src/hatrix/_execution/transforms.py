"""Makes a function of whole batches behave well under `jit`, `vmap` and differentiation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from hatrix._execution.operands import Operand
from hatrix._execution.sharding import vary_like


@functools.lru_cache(maxsize=1024)
def transformable(function: Callable, derivative: Callable) -> Callable:
    """Wrap `function(*operands)`, whose results have batch axes that broadcast like its operands'.

    `vmap` calls it again with one more batch axis, so that its loops and branches see the whole
    batch. It is never differentiated: `derivative(operands, tangents, results)` gives the tangents
    of its results, with None wherever a tangent is zero, both going in and coming out.
    """
    batched = custom_vmap(function)

    @batched.def_vmap
    def _(size: int, mapped: Any, *operands: Operand) -> tuple[Any, Any]:
        ndim = max(operand.ndim for operand in operands)

        def lift(operand: Operand, flags: Operand) -> Operand:
            def one(leaf: jax.Array, is_mapped: bool) -> jax.Array:
                leaf = leaf if is_mapped else leaf[None]
                return jnp.expand_dims(leaf, range(1, 1 + ndim - operand.ndim))

            return Operand(jax.tree.map(one, operand.value, flags.value), ndim + 1, operand.dtype)

        results = batched(*map(lift, operands, mapped))
        flags = jax.tree.map(lambda leaf: leaf.shape[0] == size, results)
        return jax.tree.map(lambda leaf, flag: leaf if flag else leaf[0], results, flags), flags

    differentiable = jax.custom_jvp(lambda *operands: batched(*operands))

    @functools.partial(differentiable.defjvp, symbolic_zeros=True)
    def _(operands: Any, tangents: Any) -> tuple[Any, Any]:
        results = differentiable(*operands)
        tangents = jax.tree.map(lambda t: None if _is_zero(t) else t, tangents)
        changes = derivative(operands, tangents, results)
        return results, jax.tree.map(_tangent, results, changes)

    return jax.jit(differentiable)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def _tangent(result: jax.Array, change: jax.Array | None) -> Any:
    if change is None or not jnp.issubdtype(result.dtype, jnp.floating):
        return SymbolicZero(jax.typeof(result).to_tangent_aval())
    return vary_like(jnp.broadcast_to(change, result.shape), result)
