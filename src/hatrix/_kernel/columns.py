"""Sums and products over the few columns of many models."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._execution import einsum, fused_sums, once

UNROLLED = 11
"""Up to this many columns, loops over columns are written out; past it a matrix product wins."""

FUSED = 7
"""Up to this many columns, the products of all pairs can be summed in one loop, in registers."""


def finite(values: jax.Array) -> jax.Array:
    """Zero in place of NaN and infinity."""
    return jnp.where(jnp.isfinite(values), values, 0)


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


def is_narrow(X: jax.Array, other: jax.Array) -> bool:
    """Whether to write out a product of `X (..., m, p)` with a vector for each model."""
    return X.shape[-1] <= UNROLLED and X.shape[:-2] == other.shape[:-1]


def row_products(X: jax.Array, vector: jax.Array) -> jax.Array:
    """X·vector, for `X (..., m, p)` with the model axes first."""
    if is_narrow(X, vector):
        terms = (X[..., j] * vector[..., j : j + 1] for j in range(X.shape[-1]))
        return functools.reduce(jnp.add, terms)
    return einsum("...mp,...p->...m", X, vector)


def column_products(X: jax.Array, values: jax.Array) -> jax.Array:
    """Xᵀ·values, for `X (..., m, p)` with the model axes first."""
    if is_narrow(X, values):
        return jnp.sum(X * values[..., None], -2)
    return einsum("...mp,...m->...p", X, values)


def symmetric(entries: jax.Array, pairs: list[tuple[int, int]]) -> jax.Array:
    """The matrix whose entries (i, j) and (j, i) are listed once, on the first axis."""
    rows, columns = np.transpose(pairs)
    index = np.empty((rows.max() + 1,) * 2, np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(pairs))
    return entries[index]


def weighted_sums(Q: jax.Array, linear: jax.Array, *quadratic: jax.Array) -> list[jax.Array]:
    """Qᵀ·linear `(b, p)` and each Qᵀ·diag(quadratic)·Q `(b, p, p)`, for `Q (b, m, p)`."""
    p = Q.shape[-1]
    if p > FUSED:
        grams = [einsum("bmi,bmj->bij", Q * factors[..., None], Q) for factors in quadratic]
        return [column_products(Q, linear), *grams]
    q, pairs = jnp.unstack(Q, axis=-1), [(i, j) for i in range(p) for j in range(i + 1)]
    terms = [q[i] * factors * q[j] for factors in quadratic for i, j in pairs]
    sums = fused_sums([column * linear for column in q] + terms)
    grams = [jnp.stack(sums[k : k + len(pairs)]) for k in range(p, len(sums), len(pairs))]
    return [jnp.stack(sums[:p], -1), *(symmetric(gram, pairs).T for gram in grams)]
