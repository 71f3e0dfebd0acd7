"""What XLA is to compute together, and what apart."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum` at full precision. By default a GPU rounds float32 factors to 10 bits."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def once(values: jax.Array) -> jax.Array:
    """The same values, computed once and not again for each element that uses them.

    XLA copies any chain of cheap operations into all its consumers, but stops at a division. JAX
    0.10 removes `optimization_barrier` before that is decided. Integers must be below 2**24.
    """
    if jnp.issubdtype(values.dtype, jnp.floating):
        return values / jnp.where(jnp.isnan(values), 2, 1).astype(values.dtype)
    return once(values.astype(jnp.float32)).astype(values.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def fused_sums(terms: Sequence[jax.Array], axis: int = -1) -> list[jax.Array]:
    """The sum of each term, in one loop that reads their common inputs once and stores no term."""
    terms = list(jnp.broadcast_arrays(*terms))
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(
        terms,
        zeros,
        lambda left, right: [a + b for a, b in zip(left, right, strict=True)],
        [axis % terms[0].ndim],
    )


@fused_sums.defjvp
def _(axis: int, primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    return fused_sums(*primals, axis), [t.sum(axis) for t in jnp.broadcast_arrays(*tangents[0])]
