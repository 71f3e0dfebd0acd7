"""Sums and products over the few columns of many models."""

import functools

import numpy as np

from hatrix._execution import Array, ops, xp

FUSED = 7
"""Up to this many columns, the products of all pairs can be summed in one loop, in registers."""


def finite(values: Array) -> Array:
    """Zero in place of NaN and infinity."""
    return xp.where(xp.isfinite(values), values, 0)


def trailing(values: Array, ndim: int) -> Array:
    """The values, with axes of length 1 after their own, up to `ndim`."""
    return values.reshape(values.shape + (1,) * (ndim - values.ndim))


def total(values: Array, axis: int = 0) -> Array:
    return ops.fold("add", values, axis)


def every(conditions: Array, axis: int = 0) -> Array:
    return ops.fold("logical_and", conditions, axis)


def is_fused(p: int) -> bool:
    return ops.FUSES and p <= FUSED


def diagonal(matrix: Array) -> Array:
    """`(q, b)` from `(q, q, b)`."""
    q, _, models = matrix.shape
    return matrix.reshape(q * q, models)[:: q + 1] if ops.FUSES else matrix.diagonal().T


def times(matrix: Array, vector: Array, axis: int) -> Array:
    """Contract `vector (p, b)` with one axis of `matrix (p, p, b)`, which may be shared."""
    if matrix.shape[-1] == 1:
        subscripts = "ji,jb->ib" if axis == 0 else "ij,jb->ib"
        return ops.models_last(ops.einsum(subscripts, matrix[..., 0], vector))
    return ops.contract(matrix if axis else matrix.swapaxes(0, 1), vector[None])


def is_narrow(X: Array, other: Array) -> bool:
    """Whether to write out a product of `X (..., m, p)` with a vector for each model."""
    return X.shape[-1] <= ops.UNROLLED and X.shape[:-2] == other.shape[:-1]


def row_products(X: Array, vector: Array) -> Array:
    """X·vector, for `X (..., m, p)` with the model axes first."""
    if is_narrow(X, vector):
        terms = (X[..., j] * vector[..., j : j + 1] for j in range(X.shape[-1]))
        return functools.reduce(xp.add, terms)
    return ops.einsum("...mp,...p->...m", X, vector)


def column_products(X: Array, values: Array) -> Array:
    """Xᵀ·values, for `X (..., m, p)` with the model axes first."""
    if is_narrow(X, values):
        return xp.sum(X * values[..., None], -2)
    return ops.einsum("...mp,...m->...p", X, values)


def symmetric(entries: Array, pairs: list[tuple[int, int]]) -> Array:
    """The matrix whose entries (i, j) and (j, i) are listed once, on the first axis."""
    rows, columns = np.transpose(pairs)
    index = np.empty((rows.max() + 1,) * 2, np.int32)
    index[rows, columns] = index[columns, rows] = np.arange(len(pairs))
    return entries[index]


def weighted_sums(Q: Array, linear: Array, *quadratic: Array) -> list[Array]:
    """Qᵀ·linear `(b, p)` and each Qᵀ·diag(quadratic)·Q `(b, p, p)`, for `Q (b, m, p)`."""
    p = Q.shape[-1]
    if not is_fused(p):
        grams = [ops.einsum("bmi,bmj->bij", Q * factors[..., None], Q) for factors in quadratic]
        return [column_products(Q, linear), *grams]
    q, pairs = xp.unstack(Q, axis=-1), [(i, j) for i in range(p) for j in range(i + 1)]
    terms = [q[i] * factors * q[j] for factors in quadratic for i, j in pairs]
    sums = ops.sums([column * linear for column in q] + terms)
    grams = [xp.stack(sums[k : k + len(pairs)]) for k in range(p, len(sums), len(pairs))]
    return [xp.stack(sums[:p], -1), *(symmetric(gram, pairs).T for gram in grams)]
