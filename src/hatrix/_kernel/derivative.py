"""The one derivative rule, from the normal equations at constant rank.

No factorisation is differentiated, so repeated singular values and aliased columns are harmless.
With G = XᵀWX, e = y − Xβ, and T the live columns of the inverse factor:

    dβ   = TTᵀ s,   s = dXᵀWe + XᵀdW e + XᵀW(dy − dX β)     from XᵀWe = 0
    dRSS = 2 eᵀW(dy − dX β) + eᵀdW e
    dT   = −TΦ,     Φ the upper half of S = Tᵀ dG T          from TᵀGT = I, T triangular
    du   = −TTᵀ dG u                                         from Gu = 0, u a null vector

The rule uses only the rows and the solution itself, so it can be differentiated again.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hatrix._execution import Array, einsum
from hatrix._kernel.columns import FUSED, column_products, finite, is_narrow, row_products
from hatrix._kernel.rows import Block
from hatrix._kernel.solution import Solution
from hatrix._kernel.subspace import null_basis


class Perturbation(NamedTuple):
    """Sums over each model's rows of how they change. Responses are in units of `scale`.

    v is the response about its baseline. Terms that need a change in X or W are None without one.
    """

    score: jax.Array
    """`(..., p)`: s, without its first term."""
    tilt: jax.Array | None
    """`(..., p)`: dXᵀWe."""
    rss: jax.Array
    tss: jax.Array
    cross: jax.Array
    """`(..., p)`: d(XᵀWv)."""
    half_gram: jax.Array | None
    """`(..., p, p)`: XᵀW dX + XᵀdW X/2, which with its transpose makes dG."""
    log_weight: jax.Array | None


def dense_perturbation(
    rows: Block,
    changes: Block,
    solution: Solution,
    total: Callable[[jax.Array], jax.Array] = lambda sums: sums,
    spread: Callable[[jax.Array], jax.Array] = lambda values: values,
) -> Perturbation:
    """The perturbation of blocks `(..., m, p)`, for `changes` in which None means zero.

    Where a model has several blocks, `total` adds them up and `spread` hands them its values.
    """
    # A value that is not finite is in an unused row or a failed model, and gets no gradient.
    X, y = finite(rows.X), finite(rows.y)
    if is_narrow(X, y) and X.shape[-1] > FUSED:  # column by column, or XLA stores a copy of X
        X = jnp.stack([finite(column) for column in jnp.unstack(rows.X, axis=-1)], -1)
    dX, dy, dw, _ = changes
    w: Array = rows.weights
    if w is not None:
        w = jnp.where(jnp.isfinite(w) & (w > 0), w, 0).astype(X.dtype)
        dw = None if dw is None else jnp.where(w > 0, dw, 0)

    def weighted(values: jax.Array) -> jax.Array:
        return values if w is None else w * values

    def add_up(values: jax.Array) -> jax.Array:
        return total(values.sum(-1))

    scale = spread(solution.scale)[..., None]
    coef = spread(solution.finite_coef) / scale
    y = y / scale
    dy = jnp.zeros_like(y) if dy is None else dy / scale
    e = y - row_products(X, coef)
    moved = weighted(dy if dX is None else dy - _moved_means(dX, coef))

    weight = add_up(weighted(jnp.ones_like(y)))
    share = jnp.where(solution.centered, 1 / jnp.where(weight > 0, weight, 1), 0)
    v = y - spread(add_up(weighted(y)) * share)[..., None]
    pushed, squared, total_squared = weighted(dy), 2 * e * moved, 2 * v * weighted(dy)
    half_gram = tilt = log_weight = None
    if dw is not None:
        moved, pushed = moved + dw * e, pushed + dw * v
        squared, total_squared = squared + dw * e * e, total_squared + dw * v * v
        log_weight = add_up(dw / jnp.where(w > 0, w, 1))
    pushed -= weighted(spread(add_up(pushed) * share)[..., None] * jnp.ones_like(y))
    cross = _moved_sums(X, pushed)
    if dX is not None:
        tilt = total(_tilted(dX, weighted(e)))
        cross += _tilted(dX, weighted(v))
    if dX is not None or dw is not None:
        parts = [] if dX is None else [dX if w is None else w[..., None] * dX]
        parts += [] if dw is None else [dw[..., None] / 2 * X]
        half_gram = total(_moved_gram(X, sum(parts[1:], parts[0])))
    return Perturbation(
        total(_moved_sums(X, moved)),
        tilt,
        add_up(squared),
        add_up(total_squared),
        total(cross),
        half_gram,
        log_weight,
    )


# With few columns, each product below is written so that its transpose is elementwise. Reverse mode
# then writes the gradient of X in one loop, and stores nothing else of that size.


def _times(change: jax.Array, factor: jax.Array) -> jax.Array:
    return change * jnp.broadcast_to(factor, change.shape)


def _moved_means(dX: jax.Array, coef: jax.Array) -> jax.Array:
    """dX·coef."""
    narrow = is_narrow(dX, coef)
    return _times(dX, coef[..., None, :]).sum(-1) if narrow else row_products(dX, coef)


def _tilted(dX: jax.Array, values: jax.Array) -> jax.Array:
    """dXᵀ·values."""
    narrow = is_narrow(dX, values)
    return _times(dX, values[..., None]).sum(-2) if narrow else column_products(dX, values)


def _moved_sums(X: jax.Array, change: jax.Array) -> jax.Array:
    """Xᵀ·change."""
    if not is_narrow(X, change):
        return column_products(X, change)
    return jnp.stack([(column * change).sum(-1) for column in jnp.unstack(X, axis=-1)], -1)


def _moved_gram(X: jax.Array, change: jax.Array) -> jax.Array:
    """Xᵀ·change, for a change of X's shape."""
    if not is_narrow(X, change[..., 0]):
        return einsum("...mi,...mj->...ij", X, change)
    return jnp.stack([_tilted(change, column) for column in jnp.unstack(X, axis=-1)], -2)


def solution_tangent(solution: Solution, change: Perturbation, min_norm: bool) -> Solution:
    """The tangent of a solution, with None for zero."""
    T, good = solution.live_inverse, ~solution.failed
    score, tilt, rss = change.score, change.tilt, change.rss
    if tilt is not None and min_norm:
        # Ignore the part of dX that would raise the rank, as the pseudoinverse's derivative does.
        N = null_basis(solution)
        lost = row_products(N, column_products(N, tilt))
        tilt, rss = tilt - lost, rss + 2 * jnp.sum(lost * solution.finite_coef, -1) / solution.scale
    score = score if tilt is None else score + tilt
    coef = row_products(T, column_products(T, score)) * solution.scale[..., None]
    effects, inverse = column_products(T, change.cross), None
    if change.half_gram is not None:
        both = change.half_gram + change.half_gram.swapaxes(-1, -2)
        S = einsum("...ki,...kj->...ij", T, einsum("...kl,...lj->...kj", both, solution.inverse))
        p = T.shape[-1]
        half = jnp.triu(jnp.ones((p, p), T.dtype)) - jnp.eye(p, dtype=T.dtype) / 2
        turn = S * half
        inverse = -einsum("...ki,...ij->...kj", T, turn)
        effects -= jnp.where(solution.aliased, 0, column_products(turn, solution.effects))
    return Solution(
        inverse=inverse,
        aliased=None,
        centered=None,
        coef=jnp.where(good[..., None], coef, 0),
        effects=jnp.where(good[..., None], effects, 0),
        rss=jnp.where(good, rss, 0),
        mss=jnp.where(good, change.tss - rss, 0),
        scale=None,
        nobs=None,
        log_weight=change.log_weight,
        status=None,
    )
