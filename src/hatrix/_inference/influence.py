"""What each row does to a fit, in O(np) memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from hatrix._execution import Array, ArrayLike, einsum
from hatrix._fitting.groups import by_size, read_groups
from hatrix._fitting.ols import on_fitted_rows
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.sandwich import fitted_block, leverages
from hatrix._kernel import Block, Solution, column_products, length, rank_tolerance, row_products
from hatrix._layouts import solve_groups
from hatrix._layouts.problem import Problem, read_problem


class Influence(NamedTuple):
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


def influence(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike = None,
    *,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
    groups: ArrayLike = None,
) -> Influence:
    """Leverages, scaled residuals and deletion diagnostics. The arguments are those of `ols`.

    With `groups (n,)`, each row is judged in its own group's model, as `ols_groups` fits it.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    if groups is None:
        return on_fitted_rows(_influence, problem)
    grouping = read_groups(groups, None, problem)
    solution = solve_groups(*problem.rows, grouping=grouping, omit=problem.omit, min_norm=False)

    def within(solution: Solution, problem: Problem) -> Influence:
        return on_fitted_rows(_influence, problem, solution)

    return by_size(within, solution, problem, grouping, per_row=True)


def _influence(solution: Solution, *rows: Any, omit: bool) -> Influence:
    block, Q, residuals = fitted_block(solution, *rows, omit=omit)
    state = Estimate(solution)
    leverage, pinned = leverages(block, Q)
    used = (block.ones() > 0) & ~solution.failed[:, None]
    left, df = jnp.where(pinned, 1, 1 - leverage), state.df[:, None]
    scaled = root(block.weighted(block.ones())) * residuals / jnp.sqrt(left)
    defined = used & ~pinned & (solution.rss > 0)[:, None]
    rstandard = scaled / jnp.sqrt(positive(state.variance))[:, None]

    deleted = _deleted_rss(block, Q, residuals, left, jnp.where(pinned, 0, scaled * scaled))
    sigma = jnp.sqrt(positive(deleted) / positive(df - 1))
    studentized = (
        defined & (df > 1) & (deleted > rank_tolerance(Q.dtype) ** 2 * solution.rss[:, None])
    )
    T = solution.live_inverse
    moves = einsum("bmj,bkj->bmk", Q, T / positive(length(T))[..., None])
    dfbetas = moves * (block.weighted(residuals) / left / sigma)[..., None]
    return Influence(
        only(used, jnp.where(pinned, 1, leverage)),
        only(defined, rstandard),
        only(studentized, scaled / sigma),
        only(defined, rstandard**2 * leverage / left / positive(state.rank)[:, None]),
        only(studentized, scaled / sigma * root(leverage / left)),
        only(studentized[..., None] & ~solution.aliased[:, None], dfbetas),
    )


def _deleted_rss(block: Block, Q: Any, residuals: Any, left: Any, share: Any) -> jax.Array:
    """RSS without each row. A gross outlier's share would cancel, so its model is refitted."""
    worst = jnp.arange(share.shape[1])[None] == jnp.argmax(share, -1)[:, None]
    pull = jnp.where(worst, block.weighted(residuals) / left, 0)
    others = jnp.where(worst, 0, residuals + row_products(Q, column_products(Q, pull)))
    rss, refitted = (block.weighted(e * e).sum(-1, keepdims=True) for e in (residuals, others))
    return jnp.where(worst, refitted, rss - share)
