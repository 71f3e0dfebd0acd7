"""Ranges of rows in host memory, dealt into pages that are gathered only as they are read."""

import math
from typing import Any

import numpy as np

from hatrix._execution import Array, Gathered, Operand, round_down, round_up

PAGE = 1 << 18  # the most numbers in a page, unless one range is longer


def page_rows(p: int) -> int:
    return round_down(PAGE // (p + 2))


class Pages:
    """Range i is `count[i]` rows from `start[i]`, of the `member[i]`-th table of a batch.

    A page holds `length` rows and has `slots` for ranges, none of which is split. Both are powers
    of two, so that few programs are compiled. `order (..., n)` rearranges each member's rows.
    """

    def __init__(
        self,
        batch: tuple[int, ...],
        ranges: tuple[np.ndarray, np.ndarray, np.ndarray],
        order: Array | None,
        length: int,
    ) -> None:
        self.batch, (self.member, self.start, self.count) = batch, ranges
        self.order = None if order is None else np.broadcast_to(order, batch + order.shape[-1:])
        self.before = np.concatenate([[0], np.cumsum(self.count, dtype=np.int64)])
        total, rows = len(self.count), int(self.before[-1])
        all_rows = 4 ** math.ceil(math.log(max(rows, 1024), 4))
        self.length = max(min(length, all_rows), round_up(int(self.count.max())))
        fitting = self.length if rows <= self.length else self.length * total // rows
        self.slots = min(round_down(min(fitting, self.length // 8)), round_up(total))
        self.edges = [0]
        while (first := self.edges[-1]) < total:
            last = self.before.searchsorted(self.before[first] + self.length, "right") - 1
            self.edges.append(min(int(last), first + self.slots))
        self.used = np.arange(self.slots) < np.diff(self.edges)[:, None]

    def ranges(self) -> list[Operand]:
        """`(pages, slots)`: where each range starts in its page, and its rows."""
        count = np.zeros(self.used.shape, np.int32)
        count[self.used] = self.count
        return [Operand(np.cumsum(count, 1, np.int32) - count, 1), Operand(count, 1)]

    def column(self, column: Operand) -> Operand:
        """`(pages, length, ...)`: one of X, y, the weights and the offset."""
        if column.value is None:
            return Operand(None, 1)
        core = column.value.shape[column.ndim :]
        whole = np.broadcast_to(column.value, self.batch + core)

        def fill(page: int, out: np.ndarray) -> None:
            member, rows = self._rows(page)
            out[len(rows) :] = 0
            # On any other array, `take` would first copy all of it.
            own = None if any(map(np.ndim, member)) else whole[member]
            if own is not None and own.flags.c_contiguous and own.flags.aligned:
                own.take(rows, 0, out[: len(rows)], "clip")
            else:
                out[: len(rows)] = whole[(*member, rows)]

        shape = (len(self.used), self.length, *core[1:])
        return column.holding(Gathered(shape, whole.dtype, fill), 1)

    def _rows(self, page: int) -> tuple[tuple[Any, ...], np.ndarray]:
        """The member of each row of a page, or the one of all of them, and their places in it."""
        own = slice(*self.edges[page : page + 2])
        member, start, count = self.member[own], self.start[own], self.count[own]
        shift, alone = start - (self.before[own] - self.before[own.start]), member[0] == member[-1]
        member = member[0] if alone else member.repeat(count)
        at = np.unravel_index(member, self.batch) if self.batch else ()
        if self.order is not None and alone and (shift == shift[0]).all():
            return at, self.order[at][start[0] : start[-1] + count[-1]]
        rows = shift.repeat(count) + np.arange(count.sum())
        return at, rows if self.order is None else self.order[(*at, rows)]
