"""Models that each own a range of rows in one long table."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel.rows import Block, read_block


class RaggedRows:
    """Model i owns `count[i]` rows of the table from `start[i]`. Ranges may overlap.

    Each range is cut into blocks of `span` rows, and blocks are read `blocks` at a time, so the
    work follows the rows that exist and no shape depends on the size of a range.
    """

    def __init__(
        self, table: Block, start: Array, count: Array, omit: bool, span: int, blocks: int
    ) -> None:
        self.table = jax.tree.map(lambda column: column[0], table)
        self.start, self.stop, self.omit = start, start + count, omit
        self.span, self.blocks = min(span, len(self.table.X)), blocks
        self.lengths = (count + self.span - 1) // self.span
        self.ends = xp.cumsum(self.lengths, dtype=start.dtype)

    def _read(self, start: Array, stop: Array) -> Block:
        """The blocks that begin at `start`, with no weight from `stop` on."""
        first = xp.clip(start, 0, len(self.table.X) - self.span)

        def cut(column: Array) -> Array:
            return ops.windows_at(column, first, self.span)

        X, y, weights, _ = jax.tree.map(cut, self.table)
        row = first[:, None] + xp.arange(self.span, dtype=first.dtype)[None]
        inside = (row >= start[:, None]) & (row < stop[:, None])
        weights = inside if weights is None else xp.where(inside, weights, xp.zeros_like(weights))
        return read_block(X, y, weights, omit=self.omit)

    def origin(self) -> tuple[Array, Array]:
        return self._read(self.start, self.stop).origin()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, ops.segment_sum, xp.add)

    def max(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, ops.segment_max, xp.maximum)

    def _reduce(self, function: Callable, parameters: Any, segments: Any, merge: Any) -> Any:
        models = len(self.start)

        def tile(i: Array) -> Any:
            index = i * self.blocks + xp.arange(self.blocks, dtype=np.int32)
            # Past the last block, the last model owns blocks that lie beyond its stop.
            owner = xp.minimum(xp.searchsorted(self.ends, index, side="right"), models - 1)
            within = index - (self.ends - self.lengths)[owner]
            block = self._read(self.start[owner] + within * self.span, self.stop[owner])
            own = jax.tree.map(lambda a: a[..., owner], parameters)

            def collect(part: Array) -> Array:
                part = xp.broadcast_to(part, (*part.shape[:-1], self.blocks))
                return segments(xp.moveaxis(part, -1, 0), owner, models, ordered=True)

            return jax.tree.map(collect, function(block, *own))

        steps = (self.ends[-1] + self.blocks - 1) // self.blocks
        total = ops.accumulate(tile, steps, merge, self.table, self.ends)
        return jax.tree.map(lambda a: xp.moveaxis(a, 0, -1), total)
