"""NaN for what is undefined, without NaN in the gradients of what is defined."""

import jax
import jax.numpy as jnp


def only(defined: jax.Array, values: jax.Array) -> jax.Array:
    """The values where they are defined, and NaN elsewhere."""
    return jnp.where(defined, values, jnp.nan)


def positive(values: jax.Array) -> jax.Array:
    """The values, with 1 for those that cannot be divided by, rooted or logged."""
    return jnp.where(values > 0, values, 1)


def root(values: jax.Array) -> jax.Array:
    """The square root, and 0 with gradient 0 from 0 down."""
    return jnp.where(values > 0, jnp.sqrt(positive(values)), 0)
