"""One pass over the rows: sums and cross-products about an origin.

The origin is one of the model's own rows, so large means cancel before anything is squared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import einsum, fused_sums
from hatrix._kernel.columns import UNROLLED, finite, symmetric
from hatrix._kernel.rows import Block

PAIR_BYTES = 64 << 20  # the most that the products of pairs of shared columns may take


class Totals(NamedTuple):
    nobs: jax.Array
    weight: jax.Array
    log_weight: jax.Array


class Moments(NamedTuple):
    """Weighted sums of [X y] minus an origin: `sums (p+1, b)` and `products (p+1, p+1, b)`."""

    totals: Totals
    sums: jax.Array
    products: jax.Array


class ResponseMoments(NamedTuple):
    """Weighted sums of a response v: `cross (k, b)` with k columns, Σv and Σv²."""

    cross: jax.Array
    sum: jax.Array
    square: jax.Array


def totals(block: Block) -> Totals:
    """A negative or NaN weight shows as a NaN `log_weight`."""
    dtype, weights = block.X.dtype, block.weights
    if weights is None:
        nobs = jnp.full(1, block.X.shape[1], jnp.int32)
    else:
        nobs = jnp.sum(weights != 0, -1, dtype=jnp.int32)
    if weights is None or weights.dtype == bool:
        return Totals(nobs, nobs.astype(dtype), jnp.zeros(1, dtype))
    return Totals(nobs, weights.sum(-1), jnp.log(jnp.where(weights == 0, 1, weights)).sum(-1))


def moments(block: Block, x_origin: jax.Array, y_origin: jax.Array) -> Moments:
    _, rows, p = block.X.shape
    shared = len(block.X) == x_origin.shape[1] == 1 < block.models
    if shared and rows * p * p * 4 <= PAIR_BYTES:
        method = _by_pairs
    else:
        method = _by_loops if p <= UNROLLED else _by_matrix_product
    return Moments(totals(block), *method(block, x_origin, y_origin))


def response_moments(block: Block, x_origin: jax.Array, response: jax.Array) -> ResponseMoments:
    """The sums of a response, already `kept`, with X minus its origin."""
    weighted = block.weighted(response)
    own = [weighted, weighted * response]
    if len(block.X) == x_origin.shape[1] == 1:
        # A shared row that one model cannot use must not reach the others.
        shifted = finite(block.X[0] - x_origin.T)
        return ResponseMoments(einsum("mp,bm->pb", shifted, weighted), *fused_sums(own))
    if block.X.shape[-1] <= UNROLLED:
        *cross, total, square = fused_sums([x * weighted for x in _columns(block, x_origin)] + own)
        return ResponseMoments(jnp.stack(cross), total, square)
    shifted = block.kept(block.X - x_origin.T[:, None])
    return ResponseMoments(einsum("bm,bmp->pb", weighted, shifted), *fused_sums(own))


def _columns(block: Block, origin: jax.Array) -> list[jax.Array]:
    return [block.kept(block.X[..., j] - origin[j][:, None]) for j in range(len(origin))]


def _by_loops(block: Block, x_origin: jax.Array, y_origin: jax.Array) -> tuple[jax.Array, ...]:
    """Few columns: fused loops over the rows, 2 to 3 times faster than small matrix products."""
    columns = [*_columns(block, x_origin), block.kept(block.y - y_origin[:, None])]
    weighted = [block.weighted(column) for column in columns]
    q = len(columns)
    # Each loop keeps its sums in registers, which hold those of about 6 columns.
    groups = np.array_split(range(q), 1 if q <= 6 else -(-q // 4))
    pairs, products, sums = [], [], []
    for g, left in enumerate(groups):
        for right in groups[: g + 1]:
            these = [(i, j) for i in left for j in right if j <= i]
            singles = [weighted[i] for i in left] if right is left else []
            found = fused_sums([weighted[i] * columns[j] for i, j in these] + singles)
            pairs += these
            products += found[: len(these)]
            sums += found[len(these) :]
    return jnp.stack(sums), symmetric(jnp.stack(products), pairs)


def _by_matrix_product(
    block: Block, x_origin: jax.Array, y_origin: jax.Array
) -> tuple[jax.Array, ...]:
    """Many columns: one product, in which a column of ones yields the sums."""
    rows = (block.models, block.y.shape[1])
    X, y = jnp.broadcast_to(block.X, (*rows, len(x_origin))), jnp.broadcast_to(block.y, rows)
    origin = [jnp.broadcast_to(a, (len(a), rows[0])) for a in (x_origin, y_origin[None])]
    shifted = jnp.concatenate([X, y[..., None]], -1) - jnp.concatenate(origin).T[:, None]
    table = block.kept(jnp.concatenate([shifted, jnp.ones_like(y)[..., None]], -1))
    products = einsum("bmi,bmj->ijb", block.weighted(table), table)
    return products[-1, :-1], products[:-1, :-1]


def _by_pairs(block: Block, x_origin: jax.Array, y_origin: jax.Array) -> tuple[jax.Array, ...]:
    """Shared X: the cross-products under every model's weights are one matrix product."""
    shifted = finite(block.X[0] - x_origin.T)
    p = shifted.shape[1]
    pairs = [(i, j) for i in range(p) for j in range(i + 1)]
    left, right = np.transpose(pairs)
    unusable = ~jnp.isfinite(block.X[0]).all(-1, keepdims=True)
    table = jnp.concatenate([shifted[:, left] * shifted[:, right], shifted, unusable], -1)
    found = einsum("mk,bm->kb", table, block.weighted(block.ones()))
    found = jnp.broadcast_to(found, (len(found), block.models))
    y = response_moments(block, x_origin, block.kept(block.y - y_origin[:, None]))
    square = jnp.where(found[-1] == 0, y.square, jnp.nan)
    entries = jnp.concatenate([found[: len(pairs)], y.cross, square[None]])
    sums = jnp.concatenate([found[len(pairs) : -1], jnp.broadcast_to(y.sum, square.shape)[None]])
    return sums, symmetric(entries, pairs + [(p, j) for j in range(p + 1)])
