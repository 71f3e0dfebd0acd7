"""Sums over sliding windows, and the derivative of a rolling fit in terms of them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from hatrix._execution import Array, Operand, namespace, on_cpu, ops, within, xp
from hatrix._kernel import Perturbation, Solution, solution_tangent, valid_weights
from hatrix._layouts.dense import moving_rows

SIDE_BY_SIDE = 32
"""From this many stretches, a CPU takes one window of each at a time, and solves it while its sums
are in the cache. With 128 or more, that took about half the time."""


def cut(values: Array, axis: int, window: int) -> tuple[Array, Array]:
    """The stretch before each stretch, and the stretches, with zeros outside the rows."""
    n, widths = values.shape[axis], [(0, 0)] * values.ndim
    widths[axis] = (window, -n % window)
    shape = (*values.shape[:axis], -(-n // window) + 1, window, *values.shape[axis + 1 :])
    padded, before = namespace(values).pad(values, widths).reshape(shape), (slice(None),) * axis
    return padded[(*before, slice(-1))], padded[(*before, slice(1, None))]


def window_sums(before: Array, current: Array, axis: int = 1) -> Array:
    """The sums over the windows that end in the current stretch."""
    tails = ops.running_sums(before, axis, from_end=True)[(slice(None),) * axis + (slice(1, None),)]
    tails = xp.pad(tails, [(0, int(i == axis)) for i in range(tails.ndim)])
    return tails + ops.running_sums(current, axis)


def over_windows(
    terms: Callable[..., Array], solve: Callable, rows: Sequence[Any], origin: Array, due: Array
) -> Any:
    """`(b, m, ...)`: `solve(sums, origin, due)` for the windows that end in each of b stretches.

    `rows` are the arguments `(k, b, m)` of `terms`, for the stretches before and for these.
    `origin` is `(k, b)` and `due` is `(b, m)`. `solve` takes arrays whose last axis is the windows.
    """
    if not (ops.FUSES and on_cpu() and origin.shape[1] >= SIDE_BY_SIDE):
        sums = window_sums(terms(*rows[0]), terms(*rows[1]), axis=2)
        windows = Operand((xp.moveaxis(sums, 0, -1), origin.T[:, None], due), 2)
        return within(lambda a: solve(*(b.T for b in a)), windows, scratch=4 * len(origin) ** 2)

    def backward(tail: Array, row: Any) -> tuple[Array, Array]:
        return tail + terms(*row), tail

    def forward(head: Array, step: Any) -> tuple[Array, Any]:
        row, tail, due = step
        head = head + terms(*row)
        return head, solve(head + tail, origin, due)

    before, current = jax.tree.map(lambda a: xp.moveaxis(a, 2, 0), rows)
    zeros = xp.zeros_like(terms(*rows[1])[..., 0])
    tails = ops.scan(backward, zeros, before, reverse=True)[1]
    solved = ops.scan(forward, zeros, (current, tails, due.T))[1]
    return jax.tree.map(lambda a: a.swapaxes(0, 1), solved)


def window_tangent(
    operands: Any,
    tangents: Any,
    solution: Solution,
    window: int,
    omit: bool,
    min_norm: bool,
    **options: Any,
) -> Solution:
    """The kernel's `Perturbation`, from window sums of how each row's cross-products change.

    With B = [1, X − origin, y − origin], every column that the rule needs is B times a vector.
    """
    rows, (dX, dy, dw, _) = moving_rows(operands, tangents, omit)
    *batch, n, p = solution.coef.shape
    dtype, axis = solution.coef.dtype, len(batch)

    def join(X: Any, y: Any) -> Array:
        X, y = (xp.zeros((), dtype) if a is None else a for a in (X, y))
        parts = xp.broadcast_to(X, (*batch, n, p)), xp.broadcast_to(y, (*batch, n))[..., None]
        return xp.concatenate(parts, -1)

    A, dA = join(rows.X, rows.y), join(dX, dy)
    w: Array = xp.broadcast_to(1 if rows.weights is None else rows.weights, (*batch, n))
    w, dw = valid_weights(rows._replace(weights=w), xp.zeros(n) if dw is None else dw)
    A = xp.where(xp.isfinite(A).all(-1, keepdims=True), A, 0)
    used = xp.argmax(cut(w, axis, window)[1] > 0, -1)[..., None, None]
    origin: Array = ops.stop_gradient(xp.take_along_axis(cut(A, axis, window)[1], used, -2))

    def terms(A: Any, dA: Any, w: Any, dw: Any) -> tuple[Array, ...]:
        B = xp.concatenate([xp.ones_like(A[..., :1]), A - origin], -1)
        outer = B[..., :, None] * (w[..., None] * dA)[..., None, :]
        reweighted = B[..., :, None] * (dw[..., None] * B)[..., None, :]
        return w[..., None] * B, outer, reweighted, xp.where(w > 0, dw, 0) / xp.where(w > 0, w, 1)

    def by_window(a: Array) -> Array:
        return lax.slice_in_dim(a.reshape(*batch, -1, *a.shape[axis + 2 :]), 0, n, axis=axis)

    pairs = zip(*(cut(a, axis, window) for a in (A, dA, w, dw)), strict=True)
    halves = [terms(*pair) for pair in pairs]
    sums = jax.tree.map(lambda a, b: by_window(window_sums(a, b, axis + 1)), *halves)
    origin = by_window(xp.repeat(origin, window, -2))
    return solution_tangent(solution, _perturbation(solution, origin, *sums), min_norm)


def _perturbation(
    solution: Solution, origin: Any, means: Any, moved: Any, reweighted: Any, log_weight: Any
) -> Perturbation:
    """From BᵀW1, BᵀW d[X y] and BᵀdW B."""

    def times(matrix: Array, vector: Array) -> Array:
        return ops.einsum("...ij,...j->...i", matrix, vector)

    def of_columns(products: Array) -> Array:
        """Cross-products with X, from those with B."""
        return products[..., 1:-1] + origin[..., :-1] * products[..., :1]

    def dot(a: Array, b: Array) -> Array:
        return xp.sum(a * b, -1)

    scale = solution.scale[..., None]
    combination = xp.concatenate([-solution.finite_coef, xp.ones_like(scale)], -1) / scale
    e = xp.concatenate([dot(origin, combination)[..., None], combination], -1)
    weight = xp.where(means[..., :1] > 0, means[..., :1], 1)
    baseline = xp.where(solution.centered[..., None], means[..., -1:] / weight, -origin[..., -1:])
    v = xp.concatenate([-baseline, xp.zeros_like(origin[..., 1:]), xp.ones_like(scale)], -1) / scale

    de, dv, dX = times(moved, combination), moved[..., -1] / scale, moved[..., :-1].swapaxes(-1, -2)
    pushed = dv + times(reweighted, v)
    pushed = pushed - xp.where(solution.centered[..., None], pushed[..., :1] / weight, 0) * means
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
