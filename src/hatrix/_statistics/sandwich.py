"""Robust covariances, as R's sandwich package defines them.

In the orthonormal basis the bread is the identity, so only the meat is summed: the outer products
of the scores wᵢeᵢqᵢ.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum
from hatrix._kernel import (
    Block,
    Solution,
    Status,
    column_products,
    fitted_rows,
    flag,
    is_double,
    read_block,
    total,
)
from hatrix._statistics.numerics import positive
from hatrix._statistics.state import Sandwich, State

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC")


def fitted_block(solution: Solution, *rows: Any, omit: bool) -> tuple[Block, jax.Array, jax.Array]:
    """The rows, with weight 0 for any that is invalid, and their Q and residuals."""
    block = read_block(*rows, omit=omit)
    weights = block.weights
    if weights is not None and weights.dtype != bool:
        block = block._replace(weights=jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 0))
    return block, *fitted_rows(block, solution)


def leverages(block: Block, Q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's leverage, and whether it is 1, so that the row's residual says nothing."""
    leverage = block.weighted(total(Q * Q, -1))
    return leverage, leverage > 1 - (1e-10 if is_double(Q.dtype) else 1e-4)


def sandwich(
    solution: Solution, clusters: Any, *rows: Any, omit: bool, kind: str, lags: int | None
) -> tuple[Sandwich, jax.Array]:
    """The covariance of the `rows` (X, y, weights, offset), and the model's new status."""
    block, Q, residuals = fitted_block(solution, *rows, omit=omit)
    dtype, df = Q.dtype, positive(State(solution).df)
    nobs, pulls = solution.nobs.astype(dtype), block.weighted(residuals)
    blind = jnp.zeros((1, Q.shape[-1], Q.shape[-1]), dtype)
    if kind == "cluster":
        meat, count = _clustered(block, pulls[..., None] * Q, clusters)
        meat *= (count.astype(dtype) / positive(count - 1) * (nobs - 1) / df)[:, None, None]
        blind = (count < 2)[:, None, None] * jnp.eye(Q.shape[-1], dtype=dtype)
    elif kind == "HAC":
        meat = _newey_west(block, pulls[..., None] * Q, min(lags or 0, Q.shape[1]), lags or 0)
    else:
        squares = pulls * pulls
        if kind == "HC1":
            squares *= (nobs / df)[:, None]
        elif kind != "HC0":
            leverage, pinned = leverages(block, Q)
            left = jnp.where(pinned, 1, 1 - leverage)
            squares = jnp.where(pinned, 0, squares / (left if kind == "HC2" else left * left))
            held = lax.stop_gradient((Q, block.weighted(pinned.astype(dtype))))
            blind = lax.cond(
                pinned.any(), _outer, lambda Q, _: 0 * _outer(Q[:, :1], _[:, :1]), *held
            )
        meat = _outer(Q, squares)
    undefined = jnp.any(blind != 0, (1, 2)) & ~solution.failed
    status = solution.status | flag(undefined, Status.COVARIANCE_UNDEFINED)
    return Sandwich(meat, blind, column_products(Q, block.weighted(block.ones()))), status


def _outer(Q: jax.Array, factors: jax.Array) -> jax.Array:
    return einsum("bmi,bmj->bij", Q * factors[..., None], Q)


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
