"""Digests: p + 2 rows that stand for any number, and that merge.

A digest is the triangular factor of [1 X y], with the columns taken about an origin. It comes
from cross-products where they lose no more than Householder reflections, and otherwise from those.
It decides nothing, so rank is still decided once, when it is solved.
"""

from typing import NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.careful import solve_carefully
from hatrix._kernel.columns import diagonal, every
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import power_of_two
from hatrix._kernel.limits import in_range
from hatrix._kernel.moments import Totals, moments, totals
from hatrix._kernel.rows import Block, DenseRows, row_failures
from hatrix._kernel.solution import Solution, Status, fail, flag

CANCELLATION = 64, 4096  # the most by which the squares of a column of X, and of y, may shrink


class Digest(NamedTuple):
    """All zeros stands for no rows."""

    factor: Array
    """`(..., p+2, p+2)`: the factor of √W·[1, X − origin, y − origin]."""
    origin: Array
    """`(..., p+1)`."""
    nobs: Array
    log_weight: Array
    failures: Array


def _triangle(rows: Array) -> Array:
    return ops.each_matrix(lambda matrix: xp.linalg.qr(matrix, mode="r"), rows)


def _about_mean(values: Array, weights: Array) -> tuple[Array, Array]:
    """The mean of `values (..., m, q)`, exact for a constant column, and the values about it."""
    heaviest = xp.argmax(weights, -1)[..., None, None]
    start = xp.take_along_axis(values, heaviest, -2)
    total = weights.sum(-1, keepdims=True)
    share = weights / xp.where(total > 0, total, 1)
    mean = start + xp.sum(share[..., None] * (values - start), -2, keepdims=True)
    return mean[..., 0, :], values - mean


def digest_quickly(block: Block) -> tuple[Digest, Array]:
    """`(b,)` digests from cross-products, and whether to keep each or to ask `digest_stably`."""
    x_origin, y_origin = block.origin()
    counted, sums, products = moments(block, x_origin, y_origin)
    spread, q, root = diagonal(products), len(sums), xp.sqrt(counted.weight)
    found = eliminate(products - sums[:, None] * sums[None] / counted.weight, spread, q)
    flat = every(products == 0, 1) & (sums == 0) & (spread[-1] > 0)
    limits = xp.where(xp.arange(q) < q - 1, *CANCELLATION)[:, None]
    sound = flat | ((found.cancelled < limits * found.pivots) & in_range(spread))
    upper = found.cross() + xp.eye(q, dtype=sums.dtype)[..., None] * found.pivots
    upper = upper / xp.sqrt(xp.where(flat, 1, found.pivots))[:, None]
    top = xp.concatenate([xp.broadcast_to(root, (1, block.models)), sums / root])
    factor = xp.concatenate([top[None], xp.pad(upper, ((0, 0), (1, 0), (0, 0)))])
    origin = xp.concatenate([x_origin, y_origin[None]]).T
    digest = Digest(
        xp.moveaxis(factor, -1, 0), origin, counted.nobs, counted.log_weight, 0 * counted.nobs
    )
    return digest, every(sound) & in_range(counted.weight) & xp.isfinite(counted.log_weight)


def digest_stably(block: Block) -> Digest:
    """`(b,)` digests."""
    shape = block.models, block.y.shape[1]
    non_finite, invalid = row_failures(block)
    weights = xp.where(non_finite | invalid, 0, block.weighted(block.ones()))
    columns = [xp.broadcast_to(a, (*shape, a.shape[-1])) for a in (block.X, block.y[..., None])]
    table = xp.where(weights[..., None] > 0, xp.concatenate(columns, -1), 0)
    origin, centered = _about_mean(table, weights)
    rows: Array = xp.concatenate([xp.ones_like(table[..., :1]), centered], -1)
    rows = rows * xp.sqrt(weights)[..., None]
    missing = max(0, rows.shape[2] - rows.shape[1])
    rows = _triangle(rows) if shape[1] > 1 else rows
    counted = totals(block._replace(weights=weights))
    failures = flag(xp.any(non_finite, -1), Status.NON_FINITE)
    failures = failures | flag(xp.any(invalid, -1), Status.INVALID_WEIGHTS)
    factor = xp.pad(rows, ((0, 0), (0, missing), (0, 0)))
    return Digest(factor, origin, counted.nobs, counted.log_weight, failures)


def merge(parts: Digest) -> Digest:
    """One digest of the `parts (b, k)` of each model."""
    roots = parts.factor[..., 0, 0]
    unit = power_of_two(xp.abs(roots).max(-1, keepdims=True))
    origin, moves = _about_mean(parts.origin, (roots / unit) ** 2)
    # Only the first row of a factor has a share of the constant, so only it feels a new origin.
    factors = parts.factor + xp.pad(
        (roots[..., None] * moves)[..., None, :], [(0, 0), (0, 0), (0, moves.shape[-1]), (1, 0)]
    )
    stacked = factors.reshape(*roots.shape[:-1], -1, factors.shape[-1])
    return Digest(
        _triangle(stacked),
        origin,
        parts.nobs.sum(-1, dtype=parts.nobs.dtype),
        parts.log_weight.sum(-1),
        ops.fold("bitwise_or", parts.failures, -1),
    )


def solve_digest(digest: Digest) -> Solution:
    """The solutions for `(b,)` digests."""
    root = digest.factor[:, :1, :1]
    rows = digest.factor[..., 1:] / xp.where(root == 0, 1, root)
    rows = rows + xp.where(xp.arange(rows.shape[1])[:, None] == 0, digest.origin[:, None], 0)
    weights = xp.broadcast_to(root[..., 0] ** 2, rows.shape[:2])
    constant = xp.eye(1, rows.shape[1], dtype=rows.dtype)
    block = Block(rows[..., :-1], rows[..., -1], weights, constant)
    counted = Totals(digest.nobs, weights[:, 0], digest.log_weight)
    return fail(solve_carefully(DenseRows(lambda: block, rows.shape[1]), counted), digest.failures)
