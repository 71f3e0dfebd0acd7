"""Brings a hard model's rows into range, exactly, and finds what is wrong with a bad one's."""

from typing import NamedTuple

from hatrix._execution import Array, xp
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.limits import EXACT_RANK_TOLERANCE, is_single, rank_tolerance
from hatrix._kernel.moments import Totals, totals
from hatrix._kernel.rows import Block, Rows
from hatrix._kernel.solution import Status, flag


class Units(NamedTuple):
    """Powers of two: `columns (p+1, b)` of [X y], and `root (b,)` for the root of the weights."""

    columns: Array
    root: Array
    usable: Array
    noise: Array
    """`(p+1, b)`: the relative rounding in each stored column."""


def find_units(rows: Rows) -> tuple[Units, Array]:
    """The units of each model, and its flags for values that cannot be fitted."""
    largest, heaviest, fractions = rows.max(_largest)
    status = (
        flag(~xp.isfinite(largest).all(0), Status.NON_FINITE)
        | flag(~xp.isfinite(heaviest), Status.INVALID_WEIGHTS)
        | flag(heaviest == 0, Status.NO_ROWS)
    )
    usable = status == 0
    columns = power_of_two(xp.where(usable & (largest > 0), largest, 1))
    root = power_of_two(xp.sqrt(xp.where(usable, heaviest, 1)))
    # Float32 holds dummies, counts and years exactly, so they are judged as float64 data are.
    noise = xp.where((fractions == 0) & (largest < 2**23), EXACT_RANK_TOLERANCE, rank_tolerance())
    return Units(columns, root, usable, noise), status


def rescale(block: Block, units: Units) -> Block:
    """Rows with all values below 2, and zeros where a row or its model is not in use."""
    factors, usable = (1 / units.columns).T[:, None], units.usable[:, None]
    X = xp.where(usable[..., None], block.kept(block.X) * factors[..., :-1], 0)
    y = xp.where(usable, block.kept(block.y) * factors[..., -1], 0)
    weights = block.weights
    if weights is not None and weights.dtype != bool:
        inverse = 1 / units.root[:, None]
        weights = xp.where(usable, weights * inverse * inverse, 0)
    return Block(X, y, weights, block.constant)


def response_mean(rows: Rows, units: Units) -> tuple[Array, Totals]:
    """`(2, b)`: the mean of the rescaled response, as an origin and a shift; and the totals."""
    origin = xp.where(units.usable, rows.origin()[1] / units.columns[-1], 0)

    def sums(block: Block, units: Units, origin: Array) -> tuple[Array, Array, Totals]:
        scaled = rescale(block, units)
        weights = scaled.weighted(scaled.ones())
        return (weights * (scaled.y - origin[:, None])).sum(-1), weights.sum(-1), totals(block)

    total, weight, counted = rows.sum(sums, units, origin)
    return xp.stack([origin, xp.where(weight > 0, total / weight, 0)]), counted


def _largest(block: Block) -> tuple[Array, Array, Array]:
    """The largest magnitude in each column, weight, and distance from a whole number."""

    def magnitude(values: Array) -> Array:
        largest = xp.where(xp.isfinite(values), xp.abs(values), xp.inf).max(1)
        return xp.broadcast_to(largest, (block.models, *largest.shape[1:]))

    def by_column(X: Array, y: Array) -> Array:
        return xp.concatenate([magnitude(X).T, magnitude(y)[None]])

    X, y = block.kept(block.X), block.kept(block.y)
    weights, largest = block.weighted(block.kept(xp.ones_like(block.y))), by_column(X, y)
    fractions = by_column(X - xp.rint(X), y - xp.rint(y)) if is_single() else largest
    return largest, magnitude(xp.where(weights < 0, xp.inf, weights)), fractions
