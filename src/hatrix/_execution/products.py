"""The two ways to sum products: a matrix product, and one fused loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum` at full precision. By default a GPU rounds float32 factors to 10 bits."""
    return jnp.einsum(subscripts, *operands, precision="highest")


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
