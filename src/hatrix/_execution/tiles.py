"""The tile loop inside a JAX program."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._execution.arrays import Array
from hatrix._execution.dtypes import DOUBLE, store
from hatrix._execution.engine import stored_as
from hatrix._execution.operands import Operand, pick
from hatrix._execution.sharding import partitions, vary_like


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile function, for data of this `precision`. If `lazy`, it reads its operands itself."""

    function: Callable
    precision: np.dtype
    lazy: bool = False

    def __call__(self, read: Callable[[], Sequence[Any]]) -> Any:
        with stored_as(self.precision):
            return self.function(read) if self.lazy else self.function(*read())

    @property
    def needs_autodiff(self) -> bool:
        return getattr(self.function, "needs_autodiff", False)


def call_tile(function: Tile, read: Callable, size: int, stored: np.dtype = DOUBLE) -> Any:
    """Call a function on one tile, and give every result a row for each model."""

    def whole(result: Any) -> Any:
        return jnp.broadcast_to(store(jnp.asarray(result), stored), (size, *result.shape[1:]))

    return vary_like(jax.tree.map(whole, function(read)), read())


def map_tiles(
    function: Tile,
    operands: Sequence[Operand],
    batch: tuple[int, ...],
    limit: int,
    stored: np.dtype,
) -> Any:
    """Apply a function to tiles of about `limit` models. Results have one flat batch axis."""
    count = math.prod(batch)
    steps = -(-count // limit)

    def tile(start: Any, size: int) -> Any:
        def take(leaf: jax.Array) -> Array:
            if leaf.shape[: len(batch)] != batch:
                return pick(leaf, start + jnp.arange(size), batch, jnp)
            flat = leaf.reshape(count, *leaf.shape[len(batch) :])
            return lax.dynamic_slice_in_dim(flat, start, size, allow_negative_indices=False)

        return call_tile(function, lambda: _select(operands, take), size, stored)

    if steps <= 1 or partitions(operands) > 1:  # a slice would gather a sharded batch
        return tile(0, count)
    # Equal tiles, of which the last overlaps its neighbour, need one trace and no padded copy.
    size = -(-count // steps)
    size += -size % 8 if size > 8 else 0
    return loop_tiles(lambda start: tile(start, size), count, size, -(-count // size), operands)


def loop_tiles(tile: Callable, count: int, size: int, steps: Any, like: Any = ()) -> Any:
    """Results for `count` models, of which `tile(start)` gives `size`, from the first `steps`."""
    traced_once = jax.jit(tile)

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
    return lax.fori_loop(0, steps, step, vary_like(empty, like))


def redo_tiles(
    function: Tile,
    operands: Sequence[Operand],
    batch: tuple[int, ...],
    size: int,
    results: Any,
    trusted: jax.Array,
) -> Any:
    """Replace the results of the models that are not `trusted`, gathered into tiles of `size`.

    The batch is cut into a lane for each device that it may lie on, and no model leaves its lane.
    """
    count = trusted.size
    lanes = math.gcd(count, partitions(operands))
    length = count // lanes
    size, doubted = min(size, length), ~trusted.reshape(lanes, length)
    totals = jnp.sum(doubted, 1, dtype=jnp.int32)
    pending = lax.cond(
        totals.max() > 0,
        jax.vmap(lambda lane: jnp.nonzero(lane, size=length)[0].astype(jnp.int32)),
        lambda doubted: jnp.zeros_like(doubted, jnp.int32),
        doubted,
    )

    def step(i: jax.Array, results: Any) -> Any:
        place = (i * size + jnp.arange(size, dtype=i.dtype))[None]
        index = jnp.take_along_axis(pending, jnp.minimum(place, totals[:, None] - 1), 1)

        def take(leaf: jax.Array) -> Array:
            if leaf.shape[: len(batch)] != batch:
                return pick(leaf, (index + length * jnp.arange(lanes)[:, None]).ravel(), batch, jnp)
            core = leaf.shape[len(batch) :]
            taken = jax.vmap(operator.getitem)(leaf.reshape(lanes, length, *core), index)
            return taken.reshape(lanes * size, *core)

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            write = jax.vmap(lambda lane, index, part: lane.at[index].set(part, mode="drop"))
            target = jnp.where(place < totals[:, None], index, length)
            return write(whole, target, part.reshape(lanes, size, *part.shape[1:]))

        values = _select(operands, take)
        return jax.tree.map(put, results, call_tile(function, lambda: values, lanes * size))

    results = jax.tree.map(lambda a: a.reshape(lanes, length, *a.shape[1:]), results)
    with jax.named_scope("redo"):  # by which a profile tells these steps from the ordinary ones
        results = lax.fori_loop(0, (totals.max() + size - 1) // size, step, results)
    return jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), results)


def _select(operands: Sequence[Operand], take: Callable) -> list[Any]:
    """A tile of each operand. What all models share keeps a batch axis of length 1."""

    def select(leaf: jax.Array, ndim: int) -> jax.Array:
        shared = math.prod(leaf.shape[:ndim]) == 1
        return leaf.reshape(1, *leaf.shape[ndim:]) if shared else take(leaf)

    return [op.map(lambda a, op=op: select(a, op.ndim)).widened() for op in operands]
