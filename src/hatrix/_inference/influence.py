"""What each row does to a fit, in O(np) memory."""

import functools
from typing import Any

from hatrix._execution import Array, ArrayLike, Operand, Result, ops, same_rows, xp
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import leverages, on_rows
from hatrix._kernel import (
    EPSILON,
    Block,
    Solution,
    column_products,
    fitted_rows,
    length,
    row_products,
)
from hatrix._layouts import (
    Grouping,
    NanPolicy,
    Problem,
    by_size,
    read_groups,
    read_problem,
    solve,
    solve_groups,
)


class Influence(Result):
    """R's diagnostics for each row, `(..., n)`. They are NaN for a row that is not in use."""

    leverage: Array
    rstandard: Array
    """The residual over its standard error. From here on, all are NaN at leverage 1."""
    rstudent: Array
    """The same, with σ estimated without the row."""
    cooks_distance: Array
    dffits: Array
    dfbetas: Array
    """`(..., n, p)`: what the row adds to each coefficient, in standard errors."""

    _batched_like = "leverage", 1


def influence(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    groups: ArrayLike | None = None,
) -> Influence:
    """Leverages, scaled residuals and deletion diagnostics. The arguments are those of `ols`.

    With `groups (n,)`, each row is judged in its own group's model, as `ols_groups` fits it.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    if groups is None:
        return influence_of(solve(problem), problem)
    same_rows(axis, X=X, y=y, groups=groups)
    grouping = read_groups(groups, None, problem)
    return influence_of(solve_groups(problem, grouping), problem, grouping)


def influence_of(solved: Operand, problem: Problem, grouping: Grouping | None = None) -> Influence:
    """The same for a problem that is solved already."""
    within = functools.partial(on_rows, _influence)
    if grouping is None:
        return within(solved, problem)
    return by_size(within, solved, problem, grouping, per_row=True)


def _influence(solution: Solution, block: Block) -> Influence:
    Q, residuals = fitted_rows(block, solution)
    leverage, pinned = leverages(block, Q)
    used = (block.ones() > 0) & ~solution.failed[:, None]
    left, df = xp.where(pinned, 1, 1 - leverage), solution.df_resid[:, None]
    scaled = root(block.row_weights) * residuals / xp.sqrt(left)
    defined = used & ~pinned & (solution.rss > 0)[:, None]
    rstandard = scaled * xp.sqrt(positive(df))

    deleted = _deleted_rss(block, Q, residuals, left, xp.where(pinned, 0, scaled * scaled))
    sigma = xp.sqrt(positive(deleted) / positive(df - 1))
    studentized = defined & (df > 1) & (deleted > (16 * EPSILON) ** 2)
    T = solution.live_inverse
    moves = ops.einsum("bmj,bkj->bmk", Q, T / positive(length(T))[..., None])
    dfbetas = moves * (block.weighted(residuals) / left / sigma)[..., None]
    return Influence(
        only(used, xp.where(pinned, 1, leverage)),
        only(defined, rstandard),
        only(studentized, scaled / sigma),
        only(defined, rstandard**2 * leverage / left / positive(solution.rank)[:, None]),
        only(studentized, scaled / sigma * root(leverage / left)),
        only(studentized[..., None] & ~solution.aliased[:, None], dfbetas),
    )


def _deleted_rss(block: Block, Q: Any, residuals: Any, left: Any, share: Any) -> Array:
    """RSS without each row. A gross outlier's share would cancel, so its model is refitted."""
    worst = xp.arange(share.shape[1])[None] == xp.argmax(share, -1)[:, None]
    pull = xp.where(worst, block.weighted(residuals) / left, 0)
    others = xp.where(worst, 0, residuals + row_products(Q, column_products(Q, pull)))
    rss, refitted = (block.weighted(e * e).sum(-1, keepdims=True) for e in (residuals, others))
    return xp.where(worst, refitted, rss - share)
