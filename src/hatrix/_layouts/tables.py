"""One long table that holds the rows of many models, each of which owns a range of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._execution import (
    Array,
    Operand,
    aligned_empty,
    cores,
    for_each,
    is_traced,
    namespace,
    redo,
    require_memory,
    run,
    xp,
)
from hatrix._kernel import RaggedRows, Solution, read_block, solve_carefully, solve_quickly

COPIED = 1 << 16  # rows that a thread copies at a time


class LongTable:
    """The `rows` (X, y, weights, offset) of each member of a batch, one member after another.

    `order (..., n)` rearranges each member's rows. `typical` is about the length of a range.
    """

    def __init__(
        self,
        rows: Sequence[Operand],
        batch: tuple[int, ...],
        typical: float,
        omit: bool,
        order: Array | None = None,
    ) -> None:
        n, p = rows[0].value.shape[-2:]
        members = math.prod(batch)
        require_memory(8 * members * n * (p + 2), "The rows", "Fit fewer responses at a time.")
        stack = _stack_traced if is_traced(rows, order) else _stack_on_host
        self.columns = [column.holding(stack(column, batch, order), 0) for column in rows]
        self.firsts = (np.arange(members, dtype=np.int32) * n).reshape(*batch, 1)
        # A range wastes half a block on average, and each block costs about as much as 16 rows.
        span = 16 if typical < 24 else 32 if typical < 128 else 256
        self.options = {"omit": omit, "span": span, "blocks": max(8, (1 << 17) // (span * (p + 2)))}
        self.scratch = (p + 2) * (4 * (p + 3) + (256 if span > 32 else 0))

    def _ranges(self, start: Array, count: Array) -> list[Operand]:
        start = self.firsts + start
        count = namespace(start, count).broadcast_to(count, start.shape)
        return [*self.columns, Operand(start, start.ndim), Operand(count, count.ndim)]

    def solve_quickly(self, start: Array, count: Array) -> tuple[Solution, Array]:
        return run(_quick, *self._ranges(start, count), scratch=self.scratch, **self.options)

    def redo_carefully(
        self, solved: Solution, trusted: Array, start: Array, count: Array
    ) -> Solution:
        ranges = self._ranges(start, count)
        return redo(_careful, solved, trusted, *ranges, scratch=4 * self.scratch, **self.options)


def _rows(*tile: Any, omit: bool, span: int, blocks: int) -> RaggedRows:
    *columns, start, count = tile
    blocks = min(blocks, max(2 * len(start), 32))
    return RaggedRows(read_block(*columns), start, count, omit, span, blocks)


def _quick(*tile: Any, **options: Any) -> tuple[Solution, Array]:
    return solve_quickly(_rows(*tile, **options))


def _careful(*tile: Any, **options: Any) -> Solution:
    return solve_carefully(_rows(*tile, **options))


def _stack_traced(column: Operand, batch: tuple[int, ...], order: Any) -> Array | None:
    if column.value is None:
        return None
    core = column.value.shape[column.ndim :]
    values = xp.broadcast_to(column.value, batch + core)
    if order is not None:
        index = xp.broadcast_to(order, batch + core[:1])
        index = xp.expand_dims(index, range(index.ndim, values.ndim))
        values = xp.take_along_axis(values, index, len(batch), mode="promise_in_bounds")
    return values.reshape(-1, *core[1:])


def _stack_on_host(column: Operand, batch: tuple[int, ...], order: Any) -> Array | None:
    """The table's length is a power of four, so few are compiled. Its tail is never used."""
    if column.value is None:
        return None
    n, *width = core = column.value.shape[column.ndim :]
    used = math.prod(batch) * n
    length = (
        4 ** math.ceil(math.log(max(used, 1024), 4)) if used < 1 << 24 else used + -used % (1 << 22)
    )
    table = aligned_empty((length, *width), float if column.real else column.value.dtype)
    target = table[:used].reshape(*batch, *core)
    source = column.aligned(len(batch)).value
    before = (slice(None),) * len(batch)
    if order is not None and order.size > n:  # under `vmap`, each member may have its own
        index = np.broadcast_to(order, (*batch, n)).reshape(*batch, n, *[1] * len(width))
        source, order = np.take_along_axis(source, index, len(batch)), None
    elif order is not None:
        order = order.reshape(n)

    def copy(first: int, _: int) -> None:
        part = slice(first, first + COPIED)
        if order is None:
            target[(*before, part)] = source[(*before, part)]
        elif source.flags.c_contiguous:
            target[(*before, part)] = source.take(order[part], len(batch), mode="clip")
        else:  # `take` would first copy the whole array
            for j in np.ndindex(*width):
                target[(*before, part, *j)] = source[(..., *j)][(*before, order[part])]

    starts = range(0, n, COPIED)
    for_each(copy, starts, min(len(starts), cores()))
    return table
