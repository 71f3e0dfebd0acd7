"""Geometry on a solution's p×p matrices, with the model axes first. All of it is differentiable."""

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._kernel.columns import column_products, diagonal, fold, row_products, total
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.solution import Solution


def length(vectors: jax.Array) -> jax.Array:
    """The norm over the last axis, without overflow, and with gradient 0 at 0."""
    unit = power_of_two(fold(jnp.maximum, jnp.abs(lax.stop_gradient(vectors)), -1))
    square = total((vectors * (1 / unit)[..., None]) ** 2, -1)
    return jnp.where(square == 0, 0, unit * jnp.sqrt(jnp.where(square == 0, 1, square)))


def orthonormalize(
    vectors: jax.Array, tolerance: jax.Array | float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """Gram–Schmidt on the rows of `vectors (..., k, p)`, in order.

    Returns orthonormal rows, and the length of what was left of each. By the kernel's rule, a row
    becomes 0 if that is at most `tolerance (...)` times the lengths of the terms that explain it.
    """
    k, p = vectors.shape[-2:]
    # Each row carries along the terms of which it is made.
    terms = lax.stop_gradient(length(vectors))[..., None] * jnp.eye(k, dtype=vectors.dtype)
    rows = jnp.moveaxis(jnp.concatenate([vectors, terms], -1), -2, 0)

    def step(basis: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        j, row = item
        for _ in range(2):  # twice is enough
            row = row - column_products(basis, row_products(basis[..., :p], row[..., :p]))
        left = length(row[..., :p])
        kept = left > tolerance * jnp.abs(row[..., p:]).sum(-1)
        row = jnp.where(kept[..., None], row / jnp.where(kept, left, 1)[..., None], 0)
        return lax.dynamic_update_index_in_dim(basis, row, j, -2), jnp.where(kept, left, 0)

    start = jnp.zeros_like(jnp.moveaxis(rows, 0, -2))
    basis, lengths = lax.scan(step, start, (jnp.arange(k), rows))
    return basis[..., :p], jnp.moveaxis(lengths, 0, -1)


def whitener(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """L⁻¹ and the squared diagonal of L, for small matrices `gram (b, k, k)` = LLᵀ.

    Where a pivot is lost in rounding it is given as 0, and L⁻¹ is finite but has no meaning.
    """
    gram = jnp.moveaxis(gram, 0, -1)
    found = eliminate(gram, diagonal(gram), len(gram))
    inverse = found.vectors * lax.rsqrt(jnp.where(found.skipped, 1, found.pivots))[:, None]
    return jnp.moveaxis(inverse, -1, 0), jnp.where(found.skipped, 0, found.pivots).T


def null_basis(solution: Solution) -> jax.Array:
    """`(..., p, p)`: orthonormal columns that span the null space of X, and zero columns."""
    null = solution.null_vectors.swapaxes(-1, -2)
    basis = lax.cond(solution.aliased.any(), lambda a: orthonormalize(a)[0], jnp.zeros_like, null)
    return basis.swapaxes(-1, -2)


def over_triangle(rows: jax.Array, upper: jax.Array) -> jax.Array:
    """`rows (..., k, p)` times the inverse of `upper (..., p, p)`, by substitution."""

    def step(found: jax.Array, item: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        place, target, column, pivot = item
        new = (target - row_products(found, column)) / pivot[..., None]
        return jnp.where(place, new[..., None], found), None

    own = rows, upper, jnp.diagonal(upper, axis1=-2, axis2=-1)
    columns = jnp.eye(upper.shape[-1], dtype=bool), *(jnp.moveaxis(a, -1, 0) for a in own)
    return lax.scan(step, jnp.zeros_like(rows * upper[..., :1, :]), columns)[0]


def triangular_factor(solution: Solution) -> jax.Array:
    """`(..., p, p)`: R = QᵀWX, whose columns are those of X in the orthonormal basis."""
    inverse = solution.inverse
    identity = jnp.eye(inverse.shape[-1], dtype=inverse.dtype)
    inverse = jnp.where(inverse[..., :1, :1] == 0, identity, inverse)  # a failed design
    # R·inverse is the identity on the live columns, and 0 on the null vectors.
    return over_triangle(jnp.where(solution.aliased[..., None], 0, identity), inverse)
