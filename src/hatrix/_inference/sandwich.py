"""Robust covariances, as R's sandwich package defines them.

In the orthonormal basis the bread is the identity, so only the meat is summed: the outer products
of the scores wᵢeᵢqᵢ.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum
from hatrix._inference.estimate import Estimate, Sandwich
from hatrix._inference.numerics import positive
from hatrix._kernel import (
    FUSED,
    Block,
    Solution,
    Status,
    fitted_rows,
    flag,
    is_double,
    read_block,
    total,
    weighted_sums,
)

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC")


def _valid_block(*rows: Any, omit: bool) -> Block:
    block = read_block(*rows, omit=omit)
    weights = block.weights
    if weights is None or weights.dtype == bool:
        return block
    return block._replace(weights=jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 0))


def fitted_block(solution: Solution, *rows: Any, omit: bool) -> tuple[Block, jax.Array, jax.Array]:
    """The rows, with weight 0 for any that is invalid, and their Q and residuals."""
    block = _valid_block(*rows, omit=omit)
    Q, residuals = fitted_rows(block, solution)
    return block, Q, residuals


def leverages(block: Block, Q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's leverage, and whether it is 1, so that the row's residual says nothing."""
    narrow = Q.shape[-1] <= FUSED
    squares: Any = sum(q * q for q in jnp.unstack(Q, axis=-1)) if narrow else total(Q * Q, -1)
    leverage = block.weighted(squares)
    return leverage, leverage > 1 - (1e-10 if is_double(Q.dtype) else 1e-4)


def sandwich(
    solution: Solution, clusters: Any, *rows: Any, omit: bool, kind: str, lags: int | None
) -> tuple[Sandwich, jax.Array]:
    """The covariance of the `rows` (X, y, weights, offset), and the model's new status."""
    block, p = _valid_block(*rows, omit=omit), solution.coef.shape[-1]
    dtype, df = block.X.dtype, positive(Estimate(solution).df)
    nobs, nowhere = solution.nobs.astype(dtype), jnp.zeros((1, p, p), dtype)

    def covariance(Q: jax.Array, residuals: jax.Array) -> Sandwich:
        pulls, ones, blind = block.weighted(residuals), block.weighted(block.ones()), nowhere
        if kind == "cluster":
            (constant,) = weighted_sums(Q, ones)
            meat, count = _clustered(block, pulls[..., None] * Q, clusters)
            meat *= (count.astype(dtype) / positive(count - 1) * (nobs - 1) / df)[:, None, None]
            blind = (count < 2)[:, None, None] * jnp.eye(p, dtype=dtype)
        elif kind == "HAC":
            (constant,) = weighted_sums(Q, ones)
            meat = _newey_west(block, pulls[..., None] * Q, min(lags or 0, Q.shape[1]), lags or 0)
        elif kind in ("HC0", "HC1"):
            constant, meat = weighted_sums(Q, ones, pulls * pulls)
            meat *= (nobs / df)[:, None, None] if kind == "HC1" else 1
        else:
            leverage, pinned = leverages(block, Q)
            left = jnp.where(pinned, 1, 1 - leverage)
            squares = jnp.where(pinned, 0, pulls * pulls / (left if kind == "HC2" else left * left))
            constant, meat, blind = weighted_sums(Q, ones, squares, jnp.where(pinned, ones, 0))
        return Sandwich(meat, lax.stop_gradient(blind), constant)

    found = fitted_rows(block, solution, covariance)
    undefined = jnp.any(found.blind != 0, (1, 2)) & ~solution.failed
    return found, solution.status | flag(undefined, Status.COVARIANCE_UNDEFINED)


def _clustered(block: Block, scores: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The meat, and the number of clusters with a row in use."""
    n = scores.shape[1]
    # A label's place in its model's sorted labels is a code below n.
    codes = jax.vmap(jnp.searchsorted)(jnp.sort(labels, -1), labels)

    def add_up(values: jax.Array) -> jax.Array:
        if len(codes) == 1:
            return jax.ops.segment_sum(values.swapaxes(0, 1), codes[0], n).swapaxes(0, 1)
        values = jnp.broadcast_to(values, (len(codes), *values.shape[1:]))
        return jax.vmap(lambda own, code: jax.ops.segment_sum(own, code, n))(values, codes)

    sums = add_up(scores)
    count = jnp.sum(add_up(block.ones()) > 0, -1, dtype=jnp.int32)
    return einsum("bgi,bgj->bij", sums, sums), count


def consecutive(block: Block, values: jax.Array) -> jax.Array:
    """`values (b, m, ...)` with the rows in use moved to the front, in order."""
    if block.weights is None:
        return values
    order = jnp.argsort(block.weights == 0, -1, stable=True)
    return jnp.take_along_axis(values, jnp.expand_dims(order, range(2, values.ndim)), 1)


def _newey_west(block: Block, scores: jax.Array, reach: int, lags: int) -> jax.Array:
    scores = consecutive(block, scores)
    padded = jnp.pad(scores, ((0, 0), (reach, 0), (0, 0)))

    def add_lag(lag: jax.Array, earlier: jax.Array) -> jax.Array:
        shifted = lax.dynamic_slice_in_dim(padded, reach - lag, scores.shape[1], 1)
        return earlier + (1 - lag.astype(scores.dtype) / (lags + 1)) * shifted

    half = einsum("bmi,bmj->bij", scores, lax.fori_loop(1, reach + 1, add_lag, scores / 2))
    return half + half.swapaxes(1, 2)
