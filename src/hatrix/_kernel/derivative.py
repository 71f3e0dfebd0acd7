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
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, on_cpu, ops, precision, xp
from hatrix._kernel.columns import FUSED, column_products, finite, is_fused, is_narrow, row_products
from hatrix._kernel.limits import rank_tolerance
from hatrix._kernel.rows import Block
from hatrix._kernel.solution import Solution
from hatrix._kernel.subspace import null_basis


class Perturbation(NamedTuple):
    """Sums over each model's rows of how they change. Responses are in units of `scale`.

    v is the response about its baseline. Terms that need a change in X or W are None without one.
    """

    score: Array
    """`(..., p)`: s, without its first term."""
    tilt: Array | None
    """`(..., p)`: dXᵀWe."""
    rss: Array
    tss: Array
    cross: Array
    """`(..., p)`: d(XᵀWv)."""
    half_gram: Array | None
    """`(..., p, p)`: XᵀW dX + XᵀdW X/2, which with its transpose makes dG."""
    log_weight: Array | None


def valid_weights(rows: Block, change: Array | None) -> tuple[Array, Any]:
    """The weights and their change, with 0 for a row that cannot be used.

    A usable row of weight 0 keeps its change, which gives the one-sided derivative.
    """
    weights = xp.asarray(rows.weights, float)
    valid = xp.isfinite(weights) & (weights >= 0)
    if change is not None:
        valid = valid & xp.isfinite(rows.X).all(-1) & xp.isfinite(rows.y)
    return xp.where(valid, weights, 0), None if change is None else xp.where(valid, change, 0)


def _itself(values: Array) -> Array:
    return values


def dense_perturbation(
    rows: Block,
    changes: Block,
    solution: Solution,
    total: Callable[[Array], Array] = _itself,
    spread: Callable[[Array], Array] = _itself,
) -> Perturbation:
    """The perturbation of blocks `(..., m, p)`, for `changes` in which None means zero.

    Where a model has several blocks, `total` adds them up and `spread` hands them its values.
    """
    # A value that is not finite is in an unused row or a failed model, and gets no gradient.
    X, y = finite(rows.X), finite(rows.y)
    if is_narrow(X, y) and X.shape[-1] > FUSED:  # column by column, or XLA stores a copy of X
        X = xp.stack([finite(column) for column in xp.unstack(rows.X, axis=-1)], -1)
    dX, dy, dw, _ = changes
    w: Any = rows.weights
    if w is not None:
        # Responses that share X and the weights share the change in their factor too.
        sizes = np.broadcast_shapes(X.shape[:-1], w.shape)
        shared = tuple(-i for i in range(2, min(len(sizes), y.ndim) + 1) if sizes[-i] == 1)
        seen = xp.where(xp.isfinite(rows.y).any(shared, keepdims=True), 0, xp.nan)
        w, dw = valid_weights(rows._replace(y=seen), dw)
    if dw is not None:  # at constant rank, a row that would raise the rank cannot enter
        outside = xp.abs(ops.einsum("...mi,...ij->...mj", X, spread(solution.null_vectors)))
        dw = xp.where((w > 0) | (outside.max(-1) <= rank_tolerance() ** 0.5), dw, 0)

    def weighted(values: Array) -> Array:
        return values if w is None else w * values

    def add_up(values: Array) -> Array:
        return total(values.sum(-1))

    scale = spread(solution.scale)[..., None]
    coef = spread(solution.finite_coef) / scale
    y = y / scale
    dy = xp.zeros_like(y) if dy is None else dy / scale
    e = y - row_products(X, coef)
    moved = weighted(dy if dX is None else dy - _moved_means(dX, coef))

    weight = add_up(weighted(xp.ones_like(y)))
    share = xp.where(solution.centered, 1 / xp.where(weight > 0, weight, 1), 0)
    v = y - spread(add_up(weighted(y)) * share)[..., None]
    pushed, squared, total_squared = weighted(dy), 2 * e * moved, 2 * v * weighted(dy)
    half_gram = tilt = log_weight = None
    if dw is not None:
        own = xp.where(xp.isfinite(rows.y), dw, 0)
        moved, pushed = moved + own * e, pushed + own * v
        squared, total_squared = squared + own * e * e, total_squared + own * v * v
        log_weight = add_up(xp.where(w > 0, dw, 0) / xp.where(w > 0, w, 1))
    pushed = pushed - weighted(spread(add_up(pushed) * share)[..., None] * xp.ones_like(y))
    cross = _moved_sums(X, pushed)
    if dX is not None:
        tilt = total(_tilted(dX, weighted(e)))
        cross = cross + _tilted(dX, weighted(v))
    if dX is not None or dw is not None:
        parts = [] if dX is None else [dX if w is None else w[..., None] * dX]
        parts = parts + ([] if dw is None else [dw[..., None] / 2 * X])
        half_gram = total(_moved_gram(X, sum(parts[1:], parts[0])))
    change = Perturbation(
        total(_moved_sums(X, moved)),
        tilt,
        add_up(squared),
        add_up(total_squared),
        total(cross),
        half_gram,
        log_weight,
    )
    if on_cpu() or dX is None or dw is not None or total is not _itself:
        return change
    if not is_fused(X.shape[-1]) or not dX.shape[:-1] == y.shape == dy.shape == e.shape:
        return change
    return change._replace(**_in_one_pass(rows._replace(X=X, weights=w), changes, coef, scale))


def _in_one_pass(rows: Block, changes: Block, coef: Array, scale: Array) -> dict[str, Array]:
    """What coefficients and their errors need, from [X y]ᵀW d[X y].

    Each column of the gradient is then a combination of those of [X y], and a GPU writes them all
    in one kernel. Without the barrier, it would read the rows for X and again for y.
    """
    dy = xp.zeros_like(rows.y) if changes.y is None else changes.y
    moves = [a.astype(precision()) for a in (*xp.unstack(changes.X, axis=-1), dy)]
    moves = [a.astype(float) for a in jax.lax.optimization_barrier(moves)]
    moves = moves if rows.weights is None else [rows.weights * a for a in moves]
    columns = *xp.unstack(rows.X, axis=-1), finite(rows.y)
    products = xp.stack([xp.stack([(a * d).sum(-1) for d in moves], -1) for a in columns], -2)
    e = xp.concatenate([-coef, 1 / scale], -1)
    moved = row_products(products, e)
    return {
        "score": moved[..., :-1],
        "tilt": column_products(products[..., :-1], e),
        "rss": 2 * xp.sum(e * moved, -1),
        "half_gram": products[..., :-1, :-1],
    }


# With few columns, each product below is written so that its transpose is elementwise. Reverse mode
# then writes the gradient of X in one loop, and stores nothing else of that size.


def _times(change: Array, factor: Array) -> Array:
    return change * xp.broadcast_to(factor, change.shape)


def _moved_means(dX: Array, coef: Array) -> Array:
    """dX·coef."""
    narrow = is_narrow(dX, coef)
    return _times(dX, coef[..., None, :]).sum(-1) if narrow else row_products(dX, coef)


def _tilted(dX: Array, values: Array) -> Array:
    """dXᵀ·values."""
    narrow = is_narrow(dX, values)
    return _times(dX, values[..., None]).sum(-2) if narrow else column_products(dX, values)


def _moved_sums(X: Array, change: Array) -> Array:
    """Xᵀ·change."""
    if not is_narrow(X, change):
        return column_products(X, change)
    return xp.stack([(column * change).sum(-1) for column in xp.unstack(X, axis=-1)], -1)


def _moved_gram(X: Array, change: Array) -> Array:
    """Xᵀ·change, for a change of X's shape."""
    if not is_narrow(X, change[..., 0]):
        return ops.einsum("...mi,...mj->...ij", X, change)
    return xp.stack([_tilted(change, column) for column in xp.unstack(X, axis=-1)], -2)


def solution_tangent(solution: Solution, change: Perturbation, min_norm: bool) -> Solution:
    """The tangent of a solution, with None for zero."""
    T, good = solution.live_inverse, ~solution.failed
    score, tilt, rss = change.score, change.tilt, change.rss
    if tilt is not None and min_norm:
        # Ignore the part of dX that would raise the rank, as the pseudoinverse's derivative does.
        N = null_basis(solution)
        lost = row_products(N, column_products(N, tilt))
        tilt, rss = tilt - lost, rss + 2 * xp.sum(lost * solution.finite_coef, -1) / solution.scale
    score = score if tilt is None else score + tilt
    coef = row_products(T, column_products(T, score)) * solution.scale[..., None]
    effects, inverse = column_products(T, change.cross), None
    if change.half_gram is not None:
        both = change.half_gram + change.half_gram.swapaxes(-1, -2)
        S = ops.einsum(
            "...ki,...kj->...ij", T, ops.einsum("...kl,...lj->...kj", both, solution.inverse)
        )
        p = T.shape[-1]
        half = xp.triu(xp.ones((p, p), T.dtype)) - xp.eye(p, dtype=T.dtype) / 2
        turn = S * half
        inverse = -ops.einsum("...ki,...ij->...kj", T, turn)
        effects = effects - xp.where(solution.aliased, 0, column_products(turn, solution.effects))
    changes: dict[str, Any] = dict.fromkeys(Solution._fields) | {
        "inverse": inverse,
        "coef": xp.where(good[..., None], coef, 0),
        "effects": xp.where(good[..., None], effects, 0),
        "rss": xp.where(good, rss, 0),
        "mss": xp.where(good, change.tss - rss, 0),
        "log_weight": change.log_weight,
    }
    return Solution(**changes)
