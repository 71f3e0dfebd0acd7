"""Models that each own a range of rows in one long table."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel.rows import Block, read_block


class RaggedRows:
    """Model i owns `count[i]` rows of a table from `start[i]`. Ranges may overlap.

    `read()` gives the table's X, y, weights and offset, and None or the order of its rows.
    Each range is cut into blocks of `span` rows, and blocks are read `blocks` at a time, so the
    work follows the rows that exist and no shape depends on the size of a range.
    """

    def __init__(
        self,
        read: Callable[[], Sequence[Any]],
        start: Array,
        count: Array,
        omit: bool,
        span: int,
        blocks: int,
    ) -> None:
        self.read, self.start, self.stop, self.omit = read, start, start + count, omit
        self.span, self.blocks = min(span, len(read()[0])), blocks
        self.lengths = (count + self.span - 1) // self.span
        self.ends = xp.cumsum(self.lengths, dtype=start.dtype)

    def _read(self, start: Array, stop: Array, span: int) -> Block:
        """The blocks that begin at `start`, with no weight from `stop` on."""
        *columns, order = self.read()
        first = xp.clip(start, 0, len(columns[0]) - span)
        row = first[:, None] + xp.arange(span, dtype=first.dtype)[None]
        inside = (row >= start[:, None]) & (row < stop[:, None])

        def cut(column: Array) -> Array:
            if order is None:
                return ops.windows_at(column, first, span)
            # Every unused place reads row 0, which is in the cache.
            index = xp.where(inside, ops.windows_at(order, first, span), 0)
            return xp.take(column, index, 0, mode="clip")

        X, y, weights, offset = jax.tree.map(cut, columns)
        weights = inside if weights is None else xp.where(inside, weights, xp.zeros_like(weights))
        return read_block(X, y, weights, offset, omit=self.omit)

    def origin(self) -> tuple[Array, Array]:
        all_in_use = self.read()[2] is None and not self.omit
        return self._read(self.start, self.stop, 1 if all_in_use else self.span).origin()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, ops.segment_sum, xp.add)

    def max(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, ops.segment_max, xp.maximum)

    def _owners(self, first: Array) -> Array:
        """The model of each block from the `first`: the number of models that end before it.

        Past the last block, the last model owns blocks that lie beyond its stop.
        """
        ends = xp.maximum(self.ends[:-1] - first, 0)
        ended = ops.segment_sum(xp.ones_like(ends), ends, self.blocks, ordered=True)
        return xp.cumsum(ended, dtype=ends.dtype)

    def _reduce(self, function: Callable, parameters: Any, segments: Any, merge: Any) -> Any:
        def tile(i: Array) -> Any:
            index = i * self.blocks + xp.arange(self.blocks, dtype=np.int32)
            owner = self._owners(i * self.blocks)
            within = index - (self.ends - self.lengths)[owner]
            block = self._read(self.start[owner] + within * self.span, self.stop[owner], self.span)
            own = jax.tree.map(lambda a: a[..., owner], parameters)

            def collect(part: Array) -> Array:
                part = xp.broadcast_to(part, (*part.shape[:-1], self.blocks))
                return segments(xp.moveaxis(part, -1, 0), owner, len(self.start), ordered=True)

            return jax.tree.map(collect, function(block, *own))

        steps = (self.ends[-1] + self.blocks - 1) // self.blocks
        total = ops.accumulate(tile, steps, merge, self.read(), self.ends)
        return jax.tree.map(lambda a: xp.moveaxis(a, 0, -1), total)
