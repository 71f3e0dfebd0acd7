"""A model for each group of a long table, whose rows come in any order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    count,
    evaluate,
    is_traced,
    namespace,
    on_cpu,
)
from hatrix._kernel import Block, Solution, dense_perturbation, solution_tangent
from hatrix._layouts.dense import moving_rows
from hatrix._layouts.labels import encode
from hatrix._layouts.problem import Problem
from hatrix._layouts.tables import LongTable

CACHED = 1 << 15  # labels that are worked on at a time


class Grouping(NamedTuple):
    codes: Array
    """`(n,)`: each row's group, or the number of groups for a row that is in none."""
    order: Any
    """`(n,)`: the rows by group, and within a group as they came. None for traced codes."""
    sizes: Array
    """`(groups,)`: the rows in each."""

    @property
    def start(self) -> Array:
        return namespace(self.sizes).cumsum(self.sizes, -1, dtype=np.int32) - self.sizes


def group_rows(codes: Array, groups: int) -> Grouping:
    if is_traced(codes):
        codes = jnp.where((codes >= 0) & (codes < groups), codes, groups).astype(jnp.int32)
        sizes = jnp.bincount(codes, length=groups + 1)[:groups]
        return Grouping(codes, None, sizes.astype(jnp.int32))
    # Sorting code and position as one number is several times faster than a stable argsort.
    # That is the only array as long as the table, because fresh memory costs as much as sorting.
    codes, keys = codes.astype(np.int64, copy=False), np.empty(len(codes), np.int64)
    for first in range(0, len(codes), CACHED):
        part = np.left_shift(codes[first : first + CACHED], 32, out=keys[first : first + CACHED])
        part |= np.arange(first, first + len(part))
    keys.sort()
    edges = np.searchsorted(keys, np.arange(groups + 1) << 32)
    positions = keys.view(np.int32)[0 if np.little_endian else 1 :: 2]
    return Grouping(codes, positions, np.diff(edges).astype(np.int32))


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


def solve_groups(problem: Problem, grouping: Grouping, min_norm: bool = False) -> Operand:
    """`(..., groups)` solutions."""
    operands = *problem.rows, Operand(grouping)
    solution = evaluate(_solve, _tangent, *operands, omit=problem.omit, min_norm=min_norm)
    return Operand(solution, solution.status.ndim, problem.dtype)


def _solve(*operands: Operand, omit: bool, **_: bool) -> Solution:
    *rows, grouping = operands
    batch = np.broadcast_shapes(*(operand.batch for operand in operands))
    (codes, order, sizes), start = grouping.value, grouping.value.start
    if order is None and on_cpu():  # as in `group_rows`, here where 64 bits are always to be had
        keys = codes.astype(np.int64) << 32 | namespace(codes).arange(codes.shape[-1])
        order = namespace(codes).sort(keys, stable=True).astype(np.int32)
    elif order is None:
        order = namespace(codes).argsort(codes, stable=True).astype(np.int32)
    typical = order.shape[-1] / max(sizes.shape[-1], 1)
    table = LongTable(rows, batch, start, sizes, typical, omit, order)
    return table.redo_carefully(*table.solve_quickly())


def _tangent(
    operands: Any, tangents: Any, solution: Solution, omit: bool, min_norm: bool
) -> Solution:
    """Each row is a block of its own."""
    *batch, groups = solution.status.shape
    codes = operands[-1].value.codes
    codes = jnp.broadcast_to(codes, (*batch, codes.shape[-1]))
    rows, changes = moving_rows(operands, tangents, omit)
    weights = codes < groups if rows.weights is None else jnp.where(codes < groups, rows.weights, 0)

    def singly(block: Block) -> Block:
        return jax.tree.map(lambda a: jnp.expand_dims(a, len(batch) + 1), block)

    def total(values: Array) -> Array:
        add = lambda values, codes: jax.ops.segment_sum(values, codes, groups)  # noqa: E731
        for _ in batch:
            add = jax.vmap(add)
        return add(jnp.broadcast_to(values, codes.shape + values.shape[codes.ndim :]), codes)

    def spread(values: Array) -> Array:
        index = jnp.expand_dims(codes, range(codes.ndim, values.ndim))
        return jnp.take_along_axis(values, index, len(batch), mode="clip")

    blocks = singly(rows._replace(weights=weights)), singly(changes)
    return solution_tangent(
        solution, dense_perturbation(*blocks, solution, total, spread), min_norm
    )
