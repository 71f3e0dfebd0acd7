"""Models that each own a range of rows in one long table."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import vary_like
from hatrix._kernel.rows import Block, read_block


class RaggedRows:
    """Model i owns `count[i]` rows of the table from `start[i]`. Ranges may overlap.

    Each range is cut into blocks of `span` rows, and blocks are read `blocks` at a time, so the
    work follows the rows that exist and no shape depends on the size of a range.
    """

    def __init__(
        self, table: Block, start: jax.Array, count: jax.Array, omit: bool, span: int, blocks: int
    ) -> None:
        self.table = jax.tree.map(lambda column: column[0], table)
        self.start, self.stop, self.omit = start, start + count, omit
        self.span, self.blocks = min(span, len(self.table.X)), blocks
        self.lengths = (count + self.span - 1) // self.span
        self.ends = jnp.cumsum(self.lengths, dtype=start.dtype)

    def _read(self, start: jax.Array, stop: jax.Array) -> Block:
        """The blocks that begin at `start`, with no weight from `stop` on."""
        first = jnp.clip(start, 0, len(self.table.X) - self.span)

        def cut(column: jax.Array) -> jax.Array:
            return jax.vmap(lambda i: lax.dynamic_slice_in_dim(column, i, self.span))(first)

        X, y, weights, _ = jax.tree.map(cut, self.table)
        row = first[:, None] + jnp.arange(self.span, dtype=first.dtype)[None]
        inside = (row >= start[:, None]) & (row < stop[:, None])
        weights = inside if weights is None else jnp.where(inside, weights, jnp.zeros_like(weights))
        return read_block(X, y, weights, omit=self.omit)

    def first_row(self) -> tuple[jax.Array, jax.Array]:
        return self._read(self.start, self.stop).first_row()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, jax.ops.segment_sum, jnp.add)

    def max(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, jax.ops.segment_max, jnp.maximum)

    def _reduce(self, function: Callable, parameters: Any, segments: Any, merge: Any) -> Any:
        models = len(self.start)

        @jax.jit
        def tile(i: jax.Array) -> Any:
            index = i * self.blocks + jnp.arange(self.blocks, dtype=i.dtype)
            # Past the last block, the last model owns blocks that lie beyond its stop.
            owner = jnp.minimum(jnp.searchsorted(self.ends, index, side="right"), models - 1)
            within = index - (self.ends - self.lengths)[owner]
            block = self._read(self.start[owner] + within * self.span, self.stop[owner])
            own = jax.tree.map(lambda a: a[..., owner], parameters)

            def collect(part: jax.Array) -> jax.Array:
                part = jnp.broadcast_to(part, (*part.shape[:-1], self.blocks))
                return segments(jnp.moveaxis(part, -1, 0), owner, models, indices_are_sorted=True)

            return jax.tree.map(collect, function(block, *own))

        steps = (self.ends[-1] + self.blocks - 1) // self.blocks
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(tile, steps))
        zeros = vary_like(zeros, self.table, self.ends)
        total = lax.fori_loop(
            jnp.zeros_like(steps), steps, lambda i, sums: jax.tree.map(merge, sums, tile(i)), zeros
        )
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), total)
