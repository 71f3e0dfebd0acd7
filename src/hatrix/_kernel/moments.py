"""One pass over the rows: sums and cross-products about an origin.

The origin lies among the model's own rows, so large means cancel before anything is squared.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, on_cpu, ops, xp
from hatrix._kernel.columns import finite, symmetric
from hatrix._kernel.rows import Block, DenseRows, Rows, has_few_pairs


class Totals(NamedTuple):
    nobs: Array
    weight: Array
    log_weight: Array


class Moments(NamedTuple):
    """Weighted sums of [X y] minus an origin: `sums (p+1, b)` and `products (p+1, p+1, b)`."""

    totals: Totals
    sums: Array
    products: Array


class ResponseMoments(NamedTuple):
    """Weighted sums of a response v: `cross (k, b)` with k columns, Σv and Σv²."""

    cross: Array
    sum: Array
    square: Array


def totals(block: Block) -> Totals:
    """A negative or NaN weight shows as a NaN `log_weight`."""
    dtype, weights = block.X.dtype, block.weights
    if weights is None:
        nobs = xp.full(1, block.X.shape[1], xp.int32)
    else:
        nobs = xp.sum(weights != 0, -1, dtype=xp.int32)
    if weights is None or weights.dtype == bool:
        return Totals(nobs, nobs.astype(dtype), xp.zeros(1, dtype))
    return Totals(nobs, weights.sum(-1), xp.log(xp.where(weights == 0, 1, weights)).sum(-1))


def moments(block: Block, x_origin: Array, y_origin: Array) -> Moments:
    p = block.X.shape[-1]
    shared = len(block.X) == x_origin.shape[1] == 1 < block.models
    if shared and has_few_pairs(block.X):
        method = _by_pairs
    else:
        # Past 5 columns there are several loops, and only a CPU's cache holds the rows for them.
        method = _by_loops if p <= ops.UNROLLED and (p <= 5 or on_cpu()) else _by_matrix_product
    return Moments(totals(block), *method(block, x_origin, y_origin))


def sum_moments(rows: Rows, x_origin: Array, y_origin: Array) -> Moments:
    """The `moments` of all the rows.

    A leading intercept is 0 about the origin. Fused loops leave it out, which saves a tenth of
    the time, and read the rows again, from the cache, for a first column that varies.
    """
    p, designs = x_origin.shape
    fused = ops.FUSES and on_cpu() and isinstance(rows, DenseRows) and 2 < p <= 6
    if not fused or rows.span < 24 or designs < max(len(y_origin), 2):
        return rows.sum(moments, x_origin, y_origin)
    counted, sums, products, moved = rows.sum(_without_first, x_origin, y_origin)
    line = ops.cond(
        xp.any(moved != 0),
        lambda: rows.sum(_with_first, x_origin, y_origin),
        lambda: xp.zeros_like(sums, shape=(p + 2, designs)),
    )
    products = xp.concatenate([line[2:, None], products], 1)
    products = xp.concatenate([line[None, 1:], products])
    return Moments(counted, xp.concatenate([line[:1], sums]), products)


def _without_first(block: Block, x_origin: Array, y_origin: Array) -> tuple[Any, ...]:
    first, *others = _table(block, x_origin, y_origin)
    return totals(block), *_sum_pairs(block, others, xp.abs(first))


def _with_first(block: Block, x_origin: Array, y_origin: Array) -> Array:
    columns = _table(block, x_origin, y_origin)
    first = block.weighted(columns[0])
    return xp.stack(ops.sums([first] + [first * column for column in columns]))


def response_moments(block: Block, x_origin: Array, response: Array) -> ResponseMoments:
    """The sums of a response, already `kept`, with X minus its origin."""
    weighted = block.weighted(response)
    own = [weighted, weighted * response]
    if len(block.X) == x_origin.shape[1] == 1:
        # A shared row that one model cannot use must not reach the others.
        shifted = finite(block.X[0] - x_origin.T)
        return ResponseMoments(ops.einsum("mp,bm->pb", shifted, weighted), *ops.sums(own))
    if block.X.shape[-1] <= ops.UNROLLED:
        *cross, total, square = ops.sums([x * weighted for x in _columns(block, x_origin)] + own)
        return ResponseMoments(xp.stack(cross), total, square)
    shifted = block.kept(block.X - x_origin.T[:, None])
    return ResponseMoments(ops.einsum("bm,bmp->pb", weighted, shifted), *ops.sums(own))


def _columns(block: Block, origin: Array) -> list[Array]:
    return [block.kept(block.X[..., j] - origin[j][:, None]) for j in range(len(origin))]


def _table(block: Block, x_origin: Array, y_origin: Array) -> list[Array]:
    return [*_columns(block, x_origin), block.kept(block.y - y_origin[:, None])]


def _by_loops(block: Block, x_origin: Array, y_origin: Array) -> tuple[Array, ...]:
    """Few columns: fused loops over the rows, 2 to 3 times faster than small matrix products."""
    return _sum_pairs(block, _table(block, x_origin, y_origin))


def _sum_pairs(block: Block, columns: list[Array], *others: Array) -> tuple[Array, ...]:
    """The weighted sums and cross-products of the columns, and then the sums of `others`."""
    weighted, q = [block.weighted(column) for column in columns], len(columns)
    # Each loop keeps its sums in registers, which hold those of about 6 columns.
    groups = np.array_split(range(q), 1 if q <= 6 else -(-q // 4))
    pairs: list[tuple[int, int]] = []
    products: list[Array] = []
    sums: list[Array] = []
    for g, left in enumerate(groups):
        for right in groups[: g + 1]:
            these = [(i, j) for i in left for j in right if j <= i]
            singles = [weighted[i] for i in left] if right is left else []
            singles = singles + (list(others) if right is groups[-1] else [])
            found = ops.sums([weighted[i] * columns[j] for i, j in these] + singles)
            pairs = pairs + these
            products = products + found[: len(these)]
            sums = sums + found[len(these) :]
    return xp.stack(sums[:q]), symmetric(xp.stack(products), pairs), *sums[q:]


def _by_matrix_product(block: Block, x_origin: Array, y_origin: Array) -> tuple[Array, ...]:
    """Many columns: one product, in which a column of ones yields the sums."""
    rows = (block.models, block.y.shape[1])
    X, y = xp.broadcast_to(block.X, (*rows, len(x_origin))), xp.broadcast_to(block.y, rows)
    origin = [xp.broadcast_to(a, (len(a), rows[0])) for a in (x_origin, y_origin[None])]
    weights = None if block.weights is None else xp.broadcast_to(block.weights, rows)
    products = ops.cross_products(X, y, xp.concatenate(origin).T, weights)
    return products[-1, :-1], products[:-1, :-1]


def _by_pairs(block: Block, x_origin: Array, y_origin: Array) -> tuple[Array, ...]:
    """Shared X: the cross-products under every model's weights are one matrix product."""
    shifted = finite(block.X[0] - x_origin.T)
    p = shifted.shape[1]
    pairs = [(i, j) for i in range(p) for j in range(i + 1)]
    left, right = np.transpose(pairs)
    unusable = ~xp.isfinite(block.X[0]).all(-1, keepdims=True)
    table = xp.concatenate([shifted[:, left] * shifted[:, right], shifted, unusable], -1)
    found = ops.einsum("mk,bm->kb", table, block.weighted(block.ones()))
    found = xp.broadcast_to(found, (len(found), block.models))
    y = response_moments(block, x_origin, block.kept(block.y - y_origin[:, None]))
    if ops.FUSES and not on_cpu():  # or the squares join a later kernel, which reads y again
        y = jax.lax.optimization_barrier(y)
    square = xp.where(found[-1] == 0, y.square, xp.nan)
    entries = xp.concatenate([found[: len(pairs)], y.cross, square[None]])
    sums = xp.concatenate([found[len(pairs) : -1], xp.broadcast_to(y.sum, square.shape)[None]])
    return sums, symmetric(entries, pairs + [(p, j) for j in range(p + 1)])
