"""One long table that holds the rows of many models, each of which owns a range of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    Array,
    Operand,
    is_traced,
    on_cpu,
    redo,
    require_memory,
    run,
    xp,
)
from hatrix._kernel import RaggedRows, Solution, solve_carefully, solve_quickly
from hatrix._layouts.pages import Pages, page_rows


class LongTable:
    """The `rows` (X, y, weights, offset) of each member of a batch, and ranges of those rows.

    `start` and `count` broadcast to `(..., ranges)`, and `typical` is about the length of a range.
    `order (..., n)` rearranges each member's rows.
    """

    def __init__(
        self,
        rows: Sequence[Operand],
        batch: tuple[int, ...],
        start: Array,
        count: Array,
        typical: float,
        omit: bool,
        order: Array | None = None,
    ) -> None:
        self.rows, self.batch, self.order = rows, batch, order
        self.start, self.count, self.typical, self.omit = start, count, typical, omit
        self.shape, (self.n, self.p) = (*batch, count.shape[-1]), rows[0].value.shape[-2:]
        self.paged = not is_traced(rows, order, start, count) and 0 not in self.shape

    def solve_quickly(self) -> tuple[Solution, Array]:
        if self.paged:
            return self._by_pages(solve_quickly, np.arange(math.prod(self.shape)))
        options = self._options(solve_quickly, self.typical)
        return run(_in_place, *self._whole(), lazy=True, **options)

    def redo_carefully(
        self, solved: Any, trusted: Array, solver: Callable = solve_carefully
    ) -> Any:
        if not self.paged:
            options = self._options(solver, self.typical)
            return redo(_redone, solved, trusted, *self._whole(), **options)
        if trusted.all():
            return solved
        return self._by_pages(solver, np.flatnonzero(~trusted), solved)

    def _options(self, solver: Callable, typical: float, models: int = 1) -> dict[str, Any]:
        # A range wastes half a block on average, and each block costs about as much as 16 rows.
        span, p = 16 if typical < 24 else 32 if typical < 128 else 256, self.p
        # A step stays in a CPU's cache. An accelerator waits for its host after each one.
        most = max(8, (1 << 17 if on_cpu() else 1 << 28) // ((span + p) * (p + 2)))
        each = min(most, 2 ** math.ceil(math.log2(max(typical / span + 0.5, 2))))
        scratch = (p + 2) * (4 * (p + 3) + (256 if span > 32 else 0))
        scratch *= models * (1 if solver is solve_quickly else 4)
        return {"solver": solver, "omit": self.omit, "cut": (span, each, most), "scratch": scratch}

    def _whole(self) -> list[Operand]:
        """Each member's rows after those of the one before, and then the order and the ranges."""
        members, n = math.prod(self.batch), self.n
        nbytes, remedy = 4 * members * n * (self.p + 2), "Fit fewer responses at a time."
        require_memory(nbytes, "The rows", remedy, on_device=True)
        arrays = xp if is_traced(self.rows, self.order, self.start, self.count) else np

        def stacked(column: Operand) -> Operand:
            def stack(values: Array) -> Array:
                core = values.shape[column.ndim :]
                whole = arrays.broadcast_to(values, self.batch + core).reshape(-1, *core[1:])
                return whole if members else arrays.zeros((1, *core[1:]), values.dtype)

            return column.map(stack, 0)

        firsts = (np.arange(members, dtype=np.int32) * n).reshape(*self.batch, 1)
        order = Operand(None if self.order is None else self.order + firsts, len(self.batch))
        ranges = (arrays.broadcast_to(a, self.shape) for a in (self.start + firsts, self.count))
        *columns, order = map(stacked, [*self.rows, order])
        if order.value is not None and not on_cpu():  # its scattered reads are then made once
            columns = [
                c.map(lambda a: arrays.take(a, order.value, 0, mode="clip")) for c in columns
            ]
            order = Operand(None)
        return [*columns, order, *(Operand(a, a.ndim) for a in ranges)]

    def _by_pages(self, solver: Callable, chosen: np.ndarray, results: Any = None) -> Any:
        """Solve for the ranges at these flat positions, and put that among the `results`."""
        start, count = (np.broadcast_to(a, self.shape).ravel() for a in (self.start, self.count))
        length = page_rows(self.p)
        long = count[chosen] > length
        for these in filter(len, [chosen[~long], chosen[long]]):
            ranges = these // self.shape[-1], start[these], count[these]
            pages = Pages(self.batch, ranges, self.order, length)
            options = self._options(solver, count[these].mean(), pages.slots)
            found = run(_of_pages, *map(pages.column, self.rows), *pages.ranges(), **options)
            results = self._placed(found, np.flatnonzero(pages.used), these, results)
        return results

    def _placed(self, found: Any, slots: np.ndarray, places: np.ndarray, results: Any) -> Any:
        everything = len(places) == math.prod(self.shape)

        def place(part: np.ndarray, whole: np.ndarray | None = None) -> np.ndarray:
            core = part.shape[2:]
            part = part.reshape(-1, *core)
            part = part[: len(slots)] if slots[-1] < len(slots) else part.take(slots, 0)
            if everything:
                return part.reshape(self.shape + core)
            whole = np.empty(self.shape + core, part.dtype) if whole is None else whole
            whole[np.unravel_index(places, self.shape)] = part
            return whole

        return jax.tree.map(place, found, *([] if results is None else [results]))


def _in_place(read: Callable, *, solver: Callable, omit: bool, cut: tuple[int, int, int]) -> Any:
    """`cut` is the rows in a block, the blocks to expect of a range, and the most for one step."""

    def table() -> Any:
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), read()[:-2])

    (start, count), (span, each, most) = read()[-2:], cut
    return solver(
        RaggedRows(table, start, count, omit, span, min(most, max(each * len(start), 32)))
    )


def _redone(*tile: Any, **options: Any) -> Solution:
    return _in_place(lambda: tile, **options)


def _of_pages(*tile: Any, **options: Any) -> Any:
    *columns, start, count = tile
    pages, length = columns[0].shape[:2]
    start = start + length * xp.arange(pages, dtype=start.dtype)[:, None]
    found = _in_place(lambda: (*columns, None, start.ravel(), count.ravel()), **options)

    def by_page(a: Array) -> Array:
        return xp.broadcast_to(a, (count.size, *a.shape[1:])).reshape(count.shape + a.shape[1:])

    return jax.tree.map(by_page, found)
