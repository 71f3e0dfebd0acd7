"""Sums over sliding windows, and the derivative of a rolling fit in terms of them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import Array, einsum, namespace
from hatrix._kernel import Perturbation, Solution, solution_tangent
from hatrix._layouts.dense import moving_rows


def cut(values: Array, axis: int, window: int) -> tuple[Array, Array]:
    """The stretch before each stretch, and the stretches, with zeros outside the rows."""
    n, widths = values.shape[axis], [(0, 0)] * values.ndim
    widths[axis] = (window, -n % window)
    shape = (*values.shape[:axis], -(-n // window) + 1, window, *values.shape[axis + 1 :])
    padded, before = namespace(values).pad(values, widths).reshape(shape), (slice(None),) * axis
    return padded[(*before, slice(-1))], padded[(*before, slice(1, None))]


def window_sums(before: jax.Array, current: jax.Array, axis: int = 1) -> jax.Array:
    """The sums over the windows that end in the current stretch."""
    tails = lax.cumsum(before, axis, reverse=True)
    widths = [(-1, 1, 0) if i == axis else (0, 0, 0) for i in range(tails.ndim)]
    return lax.pad(tails, jnp.zeros((), tails.dtype), widths) + lax.cumsum(current, axis)


def window_tangent(
    operands: Any,
    tangents: Any,
    solution: Solution,
    window: int,
    omit: bool,
    min_norm: bool,
    **options: int,
) -> Solution:
    """The kernel's `Perturbation`, from window sums of how each row's cross-products change.

    With B = [1, X − origin, y − origin], every column that the rule needs is B times a vector.
    """
    rows, (dX, dy, dw, _) = moving_rows(operands, tangents, omit)
    *batch, n, p = solution.coef.shape
    dtype, axis = solution.coef.dtype, len(batch)

    def join(X: Any, y: Any) -> jax.Array:
        X, y = (jnp.zeros((), dtype) if a is None else a for a in (X, y))
        parts = jnp.broadcast_to(X, (*batch, n, p)), jnp.broadcast_to(y, (*batch, n))[..., None]
        return jnp.concatenate(parts, -1)

    A, dA = join(rows.X, rows.y), join(dX, dy)
    w = jnp.broadcast_to(1 if rows.weights is None else rows.weights, (*batch, n)).astype(dtype)
    w = jnp.where(jnp.isfinite(w) & (w > 0) & jnp.isfinite(A).all(-1), w, 0)
    A = jnp.where(w[..., None] > 0, A, 0)
    dw = jnp.zeros_like(w) if dw is None else jnp.where(w > 0, dw, 0)
    origin = lax.stop_gradient(cut(A, axis, window)[1][..., :1, :])

    def terms(A: Any, dA: Any, w: Any, dw: Any) -> tuple[jax.Array, ...]:
        B = jnp.concatenate([jnp.ones_like(A[..., :1]), A - origin], -1)
        outer = B[..., :, None] * (w[..., None] * dA)[..., None, :]
        reweighted = B[..., :, None] * (dw[..., None] * B)[..., None, :]
        return w[..., None] * B, outer, reweighted, dw / jnp.where(w > 0, w, 1)

    def by_window(a: jax.Array) -> jax.Array:
        return lax.slice_in_dim(a.reshape(*batch, -1, *a.shape[axis + 2 :]), 0, n, axis=axis)

    pairs = zip(*(cut(a, axis, window) for a in (A, dA, w, dw)), strict=True)
    halves = [terms(*pair) for pair in pairs]
    sums = jax.tree.map(lambda a, b: by_window(window_sums(a, b, axis + 1)), *halves)
    origin = by_window(jnp.repeat(origin, window, -2))
    return solution_tangent(solution, _perturbation(solution, origin, *sums), min_norm)


def _perturbation(
    solution: Solution, origin: Any, means: Any, moved: Any, reweighted: Any, log_weight: Any
) -> Perturbation:
    """From BᵀW1, BᵀW d[X y] and BᵀdW B."""

    def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
        return einsum("...ij,...j->...i", matrix, vector)

    def of_columns(products: jax.Array) -> jax.Array:
        """Cross-products with X, from those with B."""
        return products[..., 1:-1] + origin[..., :-1] * products[..., :1]

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(a * b, -1)

    scale = solution.scale[..., None]
    combination = jnp.concatenate([-solution.finite_coef, jnp.ones_like(scale)], -1) / scale
    e = jnp.concatenate([dot(origin, combination)[..., None], combination], -1)
    weight = jnp.where(means[..., :1] > 0, means[..., :1], 1)
    baseline = jnp.where(solution.centered[..., None], means[..., -1:] / weight, -origin[..., -1:])
    v = (
        jnp.concatenate([-baseline, jnp.zeros_like(origin[..., 1:]), jnp.ones_like(scale)], -1)
        / scale
    )

    de, dv, dX = times(moved, combination), moved[..., -1] / scale, moved[..., :-1].swapaxes(-1, -2)
    pushed = dv + times(reweighted, v)
    pushed -= jnp.where(solution.centered[..., None], pushed[..., :1] / weight, 0) * means
    half = dX + jax.vmap(of_columns, -2, -1)(reweighted) / 2
    return Perturbation(
        score=of_columns(de + times(reweighted, e)),
        tilt=times(dX, e),
        rss=dot(e, 2 * de + times(reweighted, e)),
        tss=dot(v, 2 * dv + times(reweighted, v)),
        cross=of_columns(pushed) + times(dX, v),
        half_gram=jax.vmap(of_columns, -2, -1)(half),
        log_weight=log_weight,
    )
