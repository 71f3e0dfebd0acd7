"""Groups and windows as equal batches, for the statistics that read each model's rows."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    Array,
    Operand,
    data,
    index_batch,
    is_traced,
    namespace,
    require_memory,
)
from hatrix._layouts.groups import Grouping
from hatrix._layouts.problem import Problem


def by_size(
    function: Callable,
    solved: Operand,
    problem: Problem,
    grouping: Grouping,
    *more: Operand,
    per_row: bool = False,
) -> Any:
    """Apply `function(solved, problem, *more)`, written for equal batches, to unequal groups.

    Groups of like size form a batch, padded with rows of weight 0 to a power of four. The results
    come back in the order of the groups or, `per_row`, of the rows.
    """
    if is_traced(grouping):
        raise TypeError(
            "This needs groups that are not traced. Close over them, or make them static."
        )
    xp, axis = namespace(solved, more), solved.ndim - 1
    sizes = 4 ** np.ceil(np.log2(np.maximum(grouping.sizes, 16)) / 2).astype(int)
    parts, places = [], []
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        inside = np.arange(size) < grouping.sizes[members, None]
        index = grouping.order[np.where(inside, grouping.start[members, None] + np.arange(size), 0)]
        X, y, weights, offset, *others = (_take(a, index) for a in (*problem.rows, *more))
        own = solved.holding(index_batch(solved.value, solved.batch, (..., members)))
        result = function(
            own, Problem(X, y, _masked(weights, inside), offset, problem.omit), *others
        )
        if per_row:
            before = (slice(None),) * axis
            result = jax.tree.map(lambda a, keep=(*before, inside): a[keep], result)
        else:
            shape = own.batch
            result = jax.tree.map(
                lambda a, s=shape: xp.broadcast_to(a, s + a.shape[len(s) :]), result
            )
        parts.append(result)
        places.append(index[inside] if per_row else members)
    taken = np.concatenate(places)
    back = np.empty_like(taken)
    back[taken] = np.arange(len(taken))

    def join(*leaves: Array) -> Array:
        """Results that are longer for larger groups are padded with zeros."""
        core = np.max([leaf.shape[axis + 1 :] for leaf in leaves], 0).astype(int)
        widths = (
            [(0, 0)] * (axis + 1) + [(0, int(k)) for k in core - leaf.shape[axis + 1 :]]
            for leaf in leaves
        )
        return xp.concatenate(list(map(xp.pad, leaves, widths)), axis).take(back, axis)

    return jax.tree.map(join, *parts)


def by_window(problem: Problem, window: int, *more: Operand) -> tuple[Any, ...]:
    """A problem with a model for the `window` rows that end at each row, and `more` cut alike.

    NumPy's windows are views, so that only a tile of them is ever copied.
    """
    n = problem.shape[0]

    def windows(values: Array, axis: int) -> Array:
        xp, widths = namespace(values), [(0, 0)] * values.ndim
        widths[axis] = (window - 1, 0)
        padded = xp.pad(values, widths)
        if xp is np:
            view = np.lib.stride_tricks.sliding_window_view(padded, window, axis)
            return np.moveaxis(view, -1, axis + 1)
        require_memory(8 * values.size * window, "The windows", "Pass NumPy arrays.")
        return padded.take(xp.arange(n)[:, None] + xp.arange(window)[None], axis)

    weights = data(np.ones(n, bool), 1) if problem.weights.value is None else problem.weights
    columns = *problem._replace(weights=weights).rows, *more
    X, y, weights, offset, *others = (
        column.map(lambda a, axis=column.ndim: windows(a, axis), column.ndim + 1)
        for column in columns
    )
    return Problem(X, y, weights, offset, problem.omit), *others


def _masked(weights: Operand, inside: np.ndarray) -> Operand:
    if weights.value is None:
        return data(inside, 1)
    return weights.map(lambda a: namespace(a).where(inside, a, False))


def _take(column: Operand, index: Array) -> Operand:
    return column.map(lambda a: a[(slice(None),) * column.ndim + (index,)], column.ndim + 1)
