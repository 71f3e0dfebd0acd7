"""A model for each group of a long table."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import Array, ArrayLike, Operand, count, data, is_traced, namespace
from hatrix._execution.results import index_batch
from hatrix._fitting.fit import Fit
from hatrix._fitting.ols import check_covariance, is_min_norm, read_clusters, with_covariance
from hatrix._inference.estimate import Estimate
from hatrix._kernel import Solution
from hatrix._layouts import Grouping, group_rows, solve_groups
from hatrix._layouts.labels import encode
from hatrix._layouts.problem import Problem, read_problem


def ols_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    num_groups: int | None = None,
    *,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    ginv: str = "drop",
    cov: str = "classical",
    clusters: ArrayLike = None,
    lags: int | None = None,
) -> Fit:
    """One model for each group of rows: a `Fit` of batch shape `(..., groups)`.

    Args:
        X: `(..., n, p)`, with the rows in any order.
        y: `(..., n)`.
        groups: `(n,)` labels of any type. The models come in the order of `np.unique(groups)`.
        num_groups: With it, `groups` are integer codes from 0, and may be traced. A group without
            rows is flagged. A traced code out of range is in no group.

    The other arguments are those of `ols`. A robust `cov` needs groups that are not traced.

    Examples:
        >>> import hatrix as hx
        >>> hx.ols_groups([[1]] * 4, [5, 1, 7, 3], ["b", "a", "b", "a"]).coef
        array([[2.],
               [6.]])
    """
    min_norm, lags = is_min_norm(ginv), check_covariance(cov, clusters, lags)
    problem = read_problem(X, y, weights, offset, nan_policy)
    grouping, labels = read_groups(groups, num_groups, problem), read_clusters(clusters, problem)
    if namespace(groups) is jnp:
        problem = problem._replace(X=problem.X.on_device())
    solution = solve_groups(*problem.rows, grouping=grouping, omit=problem.omit, min_norm=min_norm)
    if cov == "classical" or not len(grouping.count):
        return Fit(Estimate(solution), ginv, cov)

    def robust(solution: Solution, problem: Problem, labels: Operand) -> Estimate:
        return with_covariance(solution, problem, cov, labels, lags)

    return Fit(by_size(robust, solution, problem, grouping, labels), ginv, cov)


def read_groups(groups: ArrayLike, num_groups: int | None, problem: Problem) -> Grouping:
    n, total = problem.shape[0], num_groups and count("num_groups", num_groups)
    if is_traced(groups):
        codes: Array = jnp.asarray(groups)
        if not total or not jnp.issubdtype(codes.dtype, jnp.integer):
            raise TypeError(
                "Traced groups must be integer codes, with num_groups given as a Python integer. "
                "Get the codes outside jit, from np.unique(groups, return_inverse=True)."
            )
    else:
        labels, codes = encode(groups, "groups")
        if num_groups is None:
            total = len(labels)
        elif labels.dtype.kind not in "iu" or np.any((labels < 0) | (labels >= num_groups)):
            raise ValueError(
                f"With num_groups={num_groups}, groups must be integer codes from 0 to "
                f"{num_groups - 1}, but they run from {labels[0]!r} to {labels[-1]!r}."
            )
        elif len(labels) < num_groups:
            codes = labels[codes]
    if codes.shape == (0,) and n == 1:  # no rows: the one that stands in for them is in no group
        codes = np.full(1, total)
    if codes.shape != (n,):
        raise ValueError(
            f"groups must have a label for each of X's {n} rows, but has shape {codes.shape}."
        )
    return group_rows(codes, total or 0)


def by_size(
    function: Callable,
    solution: Solution,
    problem: Problem,
    grouping: Grouping,
    *more: Operand,
    per_row: bool = False,
) -> Any:
    """Apply `function(solution, problem, *more)`, written for equal batches, to unequal groups.

    Groups of like size form a batch, padded with rows of weight 0 to a power of four. The results
    come back in the order of the groups or, `per_row`, of the rows.
    """
    if is_traced(grouping):
        raise TypeError(
            "This needs groups that are not traced. Close over them, or make them static."
        )
    xp, axis = namespace(solution), solution.status.ndim - 1
    sizes = 4 ** np.ceil(np.log2(np.maximum(grouping.count, 16)) / 2).astype(int)
    parts, places = [], []
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        inside = np.arange(size) < grouping.count[members, None]
        index = grouping.order[np.where(inside, grouping.start[members, None] + np.arange(size), 0)]
        X, y, weights, offset, *others = (_take(a, index) for a in (*problem.rows, *more))
        padded = inside if weights.value is None else xp.where(inside, weights.value, False)
        weights = data(padded, 1, weights.dtype)
        own = index_batch(solution, solution.status.shape, (..., members))
        result = function(own, Problem(X, y, weights, offset, problem.omit), *others)
        if per_row:
            before = (slice(None),) * axis
            result = jax.tree.map(lambda a, keep=(*before, inside): a[keep], result)
        else:
            shape = own.status.shape
            result = jax.tree.map(
                lambda a, s=shape: xp.broadcast_to(a, s + a.shape[len(s) :]), result
            )
        parts.append(result)
        places.append(index[inside] if per_row else members)
    taken = np.concatenate(places)
    back = np.empty_like(taken)
    back[taken] = np.arange(len(taken))
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves, axis).take(back, axis), *parts)


def _take(column: Operand, index: Array) -> Operand:
    if column.value is None:
        return column
    taken = column.value[(slice(None),) * column.ndim + (index,)]
    return dataclasses.replace(column, value=taken, ndim=column.ndim + 1)
