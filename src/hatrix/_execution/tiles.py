"""The tile loop inside a JAX program."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution.operands import Operand, pick


def call_tile(function: Callable, read: Callable[[], Sequence[Any]], size: int) -> Any:
    """Call a function on one tile, and give every result a row for each model."""
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (size, *a.shape[1:])), function(read))


def map_tiles(
    function: Callable, operands: Sequence[Operand], batch: tuple[int, ...], limit: int
) -> Any:
    """Apply a function to tiles of at most about `limit` models. Results have one flat batch axis."""
    count = math.prod(batch)
    steps = -(-count // limit)

    def tile(start: Any, size: int) -> Any:
        def take(leaf: jax.Array) -> jax.Array:
            if leaf.shape[: len(batch)] != batch:
                return pick(leaf, start + jnp.arange(size), batch, jnp)
            flat = leaf.reshape(count, *leaf.shape[len(batch) :])
            return lax.dynamic_slice_in_dim(flat, start, size, allow_negative_indices=False)

        return call_tile(function, lambda: _select(operands, take), size)

    if steps <= 1:
        return tile(0, count)
    # Equal tiles, of which the last overlaps its neighbour, need one trace and no padded copy.
    size = -(-count // steps)
    size += -size % 8 if size > 8 else 0
    traced_once = jax.jit(lambda start: tile(start, size))

    def step(i: jax.Array, results: Any) -> Any:
        start = jnp.minimum(i * size, count - size).astype(jnp.int32)
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(
                whole, part, start, 0, allow_negative_indices=False
            ),
            results,
            traced_once(start),
        )

    shapes = jax.eval_shape(traced_once, jnp.int32(0))
    empty = jax.tree.map(lambda a: jnp.zeros((count, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, -(-count // size), step, empty)


def redo_tiles(
    function: Callable,
    operands: Sequence[Operand],
    batch: tuple[int, ...],
    size: int,
    results: Any,
    trusted: jax.Array,
) -> Any:
    """Replace the results of the models that are not `trusted`, gathered into tiles of `size`."""
    count = trusted.size
    size = min(size, count)
    total = jnp.sum(~trusted, dtype=jnp.int32)
    pending = lax.cond(
        total > 0,
        lambda: jnp.nonzero(~trusted, size=count)[0].astype(jnp.int32),
        lambda: jnp.zeros(count, jnp.int32),
    )

    def step(i: jax.Array, results: Any) -> Any:
        index = pending[jnp.minimum(i * size + jnp.arange(size), total - 1)]
        values = _select(operands, lambda leaf: pick(leaf, index, batch or (1,), jnp))
        parts = call_tile(function, lambda: values, size)
        return jax.tree.map(lambda whole, part: whole.at[index].set(part), results, parts)

    return lax.fori_loop(0, (total + size - 1) // size, step, results)


def _select(operands: Sequence[Operand], take: Callable) -> list[Any]:
    """A tile of each operand. What all models share keeps a batch axis of length 1."""

    def select(leaf: jax.Array, ndim: int) -> jax.Array:
        shared = math.prod(leaf.shape[:ndim]) == 1
        return leaf.reshape(1, *leaf.shape[ndim:]) if shared else take(leaf)

    return [jax.tree.map(lambda a, op=op: select(a, op.ndim), op.value) for op in operands]
