"""Each model's ridge penalty, by exact leave-one-out.

Ridge is a linear smoother ŷ = Hy, so leaving out row i turns its residual into eᵢ / (1 − Hᵢᵢ).
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    execute,
    is_traced,
    ops,
    prepare,
    xp,
)
from hatrix._fitting.ridge import most_free, read_penalty
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import FAILED, Block, Solution, Status, finite, flag, orthonormal_basis
from hatrix._layouts import NanPolicy, Problem, read_problem, solve
from hatrix._layouts.penalized import augmented, column_penalties, make_dual
from hatrix._layouts.scan import gaps_as_weights


class RidgeCV(Result):
    """Each model's ridge fit at the penalty that predicts left-out rows best."""

    coef: Array
    """`(..., p)`: fitted to all rows."""
    penalty: Array
    """`(...)`: the first of the best."""
    error: Array
    """`(...)`: its weighted mean squared leave-one-out error."""
    errors: Array
    """`(..., penalties)`: that of each penalty, and NaN if some row has leverage 1."""
    status: Array
    """`(...)`: the `Status` flags of a model whose results are NaN, and otherwise 0."""

    _batched_like = "status", 0


class _Smoother(NamedTuple):
    """With effects = y·`reader`, the leave-one-out residuals are y·`direct` − effects·`rows`.

    They are scaled by √w. A wide design has no `reader` or `direct`, and y is its own effects.
    """

    reader: Any
    direct: Any
    rows: Array
    coef: Array
    status: Array


def ridge_cv(
    X: ArrayLike,
    y: ArrayLike,
    penalties: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> RidgeCV:
    """For each model, the one of `penalties` whose `ridge` fit has the least leave-one-out error.

    `penalties` is a vector of scalar penalties, which spare a constant column. The other arguments
    are those of `ridge`. A design that responses share is factored once for each penalty.

    Examples:
        >>> import hatrix as hx
        >>> X, y = hx.add_intercept([0, 1, 2, 3, 4, 5]), [1, 3, 2, 5, 4, 7]
        >>> float(hx.ridge_cv(X, y, [0.01, 1, 100]).penalty)
        0.01
    """
    (grid,) = as_arrays(penalties=penalties)
    if grid is None or grid.ndim != 1 or not grid.size:
        raise ValueError(f"penalties must be a vector to choose from, but got {np.shape(grid)}.")
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    problem, strengths = read_penalty(problem, grid[:, None])
    problem = gaps_as_weights(problem)
    design = Problem(problem.X, weights=problem.weights)
    # Many designs take a penalty at a time, so that memory does not grow with the penalties.
    step = len(grid) if is_traced(problem.rows, grid) or math.prod(design.batch) < 16 else 1
    parts = [strengths.map(lambda a, i=i: a[i : i + step]) for i in range(0, len(grid), step)]
    rows = *problem.rows[1:], prepare(_intercept, problem.X, problem.weights)
    tried = (prepare(_try, _smoothers(design, part), *rows) for part in parts)
    best = functools.reduce(functools.partial(prepare, _merge), tried)
    return execute(_choose, best, strengths.holding(strengths.value, 0))


def _smoothers(design: Problem, penalties: Operand) -> Operand:
    """For each design, with an axis of penalties."""
    (n, p), X, weights = design.shape, design.X, design.weights
    X = X.map(lambda a: a[..., None, :, :], X.ndim + 1)
    weights = weights.map(lambda a: a[..., None, :], weights.ndim + 1)
    if p > n:
        found = prepare(_wide, X, weights, penalties, free=most_free(penalties, n))
    else:
        longer = augmented(Problem(X, weights=weights), penalties)
        found = prepare_on_rows(_tall, solve(longer), longer)
    return found.holding(found.value, found.ndim - 1)


def _tall(solution: Solution, block: Block) -> _Smoother:
    n = block.X.shape[1] - block.X.shape[2]
    Q, w = orthonormal_basis(block, solution)[:, :n], block.row_weights[:, :n]
    left = 1 - w * xp.sum(Q * Q, -1)
    direct, status = root(w) / positive(left), solution.status & FAILED
    status = status | flag((left < 1e-10).any(-1), Status.SATURATED)
    rows = (direct[..., None] * Q).mT
    return _Smoother(w[..., None] * Q, direct, rows, solution.live_inverse.mT, status)


def _wide(X: Array, weights: Any, penalty: Array, *, free: int) -> _Smoother:
    dual = make_dual(X, weights, penalty, free)
    coef, residuals = dual.fit(xp.eye(X.shape[1])[None])
    left = xp.diagonal(residuals, axis1=1, axis2=2) / positive(dual.roots)
    alone = (xp.sum(dual.free_basis**2, 1) > 1 - 1e-10).any(-1)
    status = dual.status & FAILED | flag(alone, Status.SATURATED)
    return _Smoother(None, None, residuals / positive(left)[:, None], coef, status)


def _intercept(X: Array, weights: Any) -> Array:
    """`(b, p)`: the coefficients that fit a response of 1 at no penalty, or else zeros."""
    spared = column_penalties(X, weights, xp.ones((1, 1))) == 0
    used = X if weights is None else xp.where((weights != 0)[..., None], X, -xp.inf)
    return xp.where(spared, 1 / xp.where(spared, ops.stop_gradient(used).max(1), 1), 0)


def _try(
    smoothers: _Smoother, y: Array, weights: Any, offset: Any, intercept: Array
) -> tuple[Array, Array, Array]:
    """The errors `(b, penalties)`, infinite if undefined; the best coefficients; the failures."""
    y = y if offset is None else y - offset
    w = xp.ones((1, y.shape[1])) if weights is None else finite(weights.astype(float))
    failures = flag((~xp.isfinite(y) & (w != 0)).any(-1), Status.NON_FINITE)
    bad = FAILED & ~Status.ACCURACY_LOST.value  # that one concerns a single penalty
    failures = failures | flag((w == 0).all(-1), Status.NO_ROWS)
    failures = failures | (smoothers.status & bad).max(-1)
    y, weight = xp.where(w != 0, finite(y), 0), positive(w.sum(-1))
    # A large mean would magnify the rounding in the smoothers, so the intercept takes it first.
    mean = ops.stop_gradient((intercept != 0).any(-1) * xp.vecdot(w, y) / weight)[:, None]
    y = y - mean

    def step(_: None, smoother: _Smoother) -> tuple[None, tuple[Array, Array]]:
        effects = y if smoother.reader is None else ops.einsum("bn,bnr->br", y, smoother.reader)
        e = ops.einsum("br,brn->bn", effects, smoother.rows)
        e = e if smoother.direct is None else y * smoother.direct - e
        error = xp.where(smoother.status == 0, xp.vecdot(e, e) / weight, xp.inf)
        return None, (error, ops.einsum("br,brp->bp", effects, smoother.coef))

    each = jax.tree.map(lambda a: a.swapaxes(0, 1), smoothers)
    errors, coefs = ops.scan(step, None, each)[1]
    coef = xp.take_along_axis(coefs, xp.argmin(errors, 0)[None, :, None], 0)[0]
    return errors.T, coef + mean * intercept, failures


def _merge(first: Any, second: Any) -> tuple[Array, Array, Array]:
    coef = xp.where((second[0].min(-1) < first[0].min(-1))[:, None], second[1], first[1])
    return xp.concatenate([first[0], second[0]], -1), coef, first[2] | second[2]


def _choose(tried: Any, penalties: Array) -> RidgeCV:
    errors, coef, failures = tried
    best = xp.argmin(errors, -1)[:, None]
    error, penalty = (xp.take_along_axis(a, best, -1)[:, 0] for a in (errors, penalties[..., 0]))
    status = xp.where(failures != 0, failures, flag(~(error < xp.inf), Status.SATURATED))
    good = status == 0
    errors = only(good[:, None] & (errors < xp.inf), errors)
    return RidgeCV(
        only(good[:, None], coef), only(good, penalty), only(good, error), errors, status
    )
