"""Brings a hard model's rows into range, exactly, and finds what is wrong with a bad one's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hatrix._kernel.exact import power_of_two
from hatrix._kernel.moments import Totals, totals
from hatrix._kernel.rows import Block, Rows
from hatrix._kernel.solution import Status, flag


class Units(NamedTuple):
    """Powers of two: `columns (p+1, b)` of [X y], and `root (b,)` for the root of the weights."""

    columns: jax.Array
    root: jax.Array
    usable: jax.Array


def find_units(rows: Rows) -> tuple[Units, jax.Array]:
    """The units of each model, and its flags for values that cannot be fitted."""
    largest, heaviest = rows.max(_largest)
    status = (
        flag(~jnp.isfinite(largest).all(0), Status.NON_FINITE)
        | flag(~jnp.isfinite(heaviest), Status.INVALID_WEIGHTS)
        | flag(heaviest == 0, Status.NO_ROWS)
    )
    usable = status == 0
    columns = power_of_two(jnp.where(usable & (largest > 0), largest, 1))
    return Units(columns, power_of_two(jnp.sqrt(jnp.where(usable, heaviest, 1))), usable), status


def rescale(block: Block, units: Units) -> Block:
    """Rows with all values below 2, and zeros where a row or its model is not in use."""
    factors, usable = (1 / units.columns).T[:, None], units.usable[:, None]
    X = jnp.where(usable[..., None], block.kept(block.X) * factors[..., :-1], 0)
    y = jnp.where(usable, block.kept(block.y) * factors[..., -1], 0)
    weights = block.weights
    if weights is not None and weights.dtype != bool:
        inverse = 1 / units.root[:, None]
        weights = jnp.where(usable, weights * inverse * inverse, 0)
    return Block(X, y, weights, block.constant)


def response_mean(rows: Rows, units: Units) -> tuple[jax.Array, Totals]:
    """`(2, b)`: the mean of the rescaled response, as an origin and a shift; and the totals."""
    origin = jnp.where(units.usable, rows.first_row()[1] / units.columns[-1], 0)

    def sums(block: Block, units: Units, origin: jax.Array) -> tuple[jax.Array, jax.Array, Totals]:
        scaled = rescale(block, units)
        weights = scaled.weighted(scaled.ones())
        return (weights * (scaled.y - origin[:, None])).sum(-1), weights.sum(-1), totals(block)

    total, weight, counted = rows.sum(sums, units, origin)
    return jnp.stack([origin, jnp.where(weight > 0, total / weight, 0)]), counted


def _largest(block: Block) -> tuple[jax.Array, jax.Array]:
    def magnitude(values: jax.Array) -> jax.Array:
        largest = jnp.where(jnp.isfinite(values), jnp.abs(values), jnp.inf).max(1)
        return jnp.broadcast_to(largest, (block.models, *largest.shape[1:]))

    weights = block.weighted(block.kept(jnp.ones_like(block.y)))
    columns = [magnitude(block.kept(block.X)).T, magnitude(block.kept(block.y))[None]]
    return jnp.concatenate(columns), magnitude(jnp.where(weights < 0, jnp.inf, weights))
