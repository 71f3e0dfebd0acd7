"""Sums and products over the few columns of many models."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum, once

UNROLLED = 11
"""Up to this many columns, loops over columns are written out; past it a matrix product wins."""


def fold(operation: Any, values: jax.Array, axis: int = 0) -> jax.Array:
    """Reduce a column axis. Written out, a short one fuses with the arithmetic that feeds it."""
    axis %= values.ndim
    if values.shape[axis] > UNROLLED:
        return operation.reduce(values, axis)
    parts = (lax.index_in_dim(values, i, axis, keepdims=False) for i in range(values.shape[axis]))
    return once(functools.reduce(operation, parts))


def total(values: jax.Array, axis: int = 0) -> jax.Array:
    return fold(jnp.add, values, axis)


def every(conditions: jax.Array, axis: int = 0) -> jax.Array:
    return fold(jnp.logical_and, conditions, axis)


def diagonal(matrix: jax.Array) -> jax.Array:
    """`(q, b)` from `(q, q, b)`."""
    q, _, models = matrix.shape
    return matrix.reshape(q * q, models)[:: q + 1]


def times(matrix: jax.Array, vector: jax.Array, axis: int) -> jax.Array:
    """Contract `vector (p, b)` with one axis of `matrix (p, p, b)`, which may be shared."""
    if matrix.shape[-1] == 1:
        return einsum("ji,jb->ib" if axis == 0 else "ij,jb->ib", matrix[..., 0], vector)
    return total(matrix * jnp.expand_dims(vector, 1 - axis), axis)


def row_products(X: jax.Array, vector: jax.Array) -> jax.Array:
    """X·vector, for `X (..., m, p)` with the model axes first."""
    if X.shape[-1] <= UNROLLED and X.shape[:-2] == vector.shape[:-1]:
        return jnp.sum(X * vector[..., None, :], -1)
    return einsum("...mp,...p->...m", X, vector)


def column_products(X: jax.Array, values: jax.Array) -> jax.Array:
    """Xᵀ·values, for `X (..., m, p)` with the model axes first."""
    if X.shape[-1] <= UNROLLED and X.shape[:-2] == values.shape[:-1]:
        return jnp.sum(X * values[..., None], -2)
    return einsum("...mp,...m->...p", X, values)
