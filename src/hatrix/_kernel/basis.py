"""A design's orthonormal basis, through which many responses are solved with one matrix product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum, fused_sums
from hatrix._kernel.columns import FUSED, column_products, diagonal, finite, row_products
from hatrix._kernel.design import FactoredDesign
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import accurate_product, accurate_residual
from hatrix._kernel.limits import in_range, is_double, sum_error
from hatrix._kernel.moments import totals
from hatrix._kernel.response import Projected, solve_response
from hatrix._kernel.rows import Block
from hatrix._kernel.solution import Solution


class Basis(NamedTuple):
    """One design, ready for its responses. Every array has a leading model axis of length 1."""

    design: FactoredDesign
    readers: jax.Array
    """`(1, n, p+2)`: W·[Q, the constant's residual, 1]."""
    bound: jax.Array
    """`(1, p)`: the largest magnitude in each column."""


def _orthonormalize(block: Block, inverse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q = XT and T, corrected so that Q is orthonormal to rounding however ill conditioned X is."""
    X = block.kept(block.X)
    rough = accurate_product(X, inverse.swapaxes(1, 2), jnp.abs(X).max(1))
    gram = einsum("bmi,bmj->ijb", block.weighted(rough), rough)
    found = eliminate(gram, diagonal(gram), len(gram))
    mend = jnp.where(found.skipped[:, None], 0, found.vectors / jnp.sqrt(found.pivots)[:, None])
    return einsum("bmj,ijb->bmi", rough, mend), einsum("bkj,ijb->bki", inverse, mend)


def fitted_rows(block: Block, solution: Solution, use: Callable = lambda Q, e: (Q, e)) -> Any:
    """`use(Q, e)`, for Q = XT `(b, m, p)` and the residuals over `scale` `(b, m)`.

    Aliased columns and unused rows are 0, and failed models are finite. Where large means or
    collinearity would cancel in the plain products, the values come from accurate ones. Both are
    differentiable, and neither is stored if `use` only sums them.
    """
    inverse, coef = solution.live_inverse, solution.finite_coef / solution.scale[:, None]

    def usable() -> Block:
        X, y = (block.kept(finite(a)) for a in (block.X, block.y))
        return Block(X, y * (1 / solution.scale[:, None]), block.weights)

    # A mean is in every row, and collinearity shows in nearly every one: two rows tell.
    ends = jnp.abs(usable().first_row()[0].T) + jnp.abs(usable().X[:, -1])
    ends *= jnp.sqrt(totals(block).weight)[:, None] * (1e-4 if is_double(ends.dtype) else 1e-2)
    rough = jnp.any(jnp.sum(ends[..., None] * jnp.abs(inverse), 1) > 1, -1)
    loose = rough | (jnp.sum(ends * jnp.abs(coef), -1) > jnp.sqrt(solution.rss))

    def corrections(block: Block, inverse: Any, coef: Any, Q: Any, plain: Any) -> tuple:
        better = jnp.where(rough[:, None, None], _orthonormalize(block, inverse)[0], Q)
        e = accurate_residual(block.X, block.y, coef, jnp.abs(block.X).max(1))
        # Take out what the rounding of the coefficients left in the column space.
        e -= row_products(better, column_products(better, block.weighted(e)))
        return better - Q, jnp.where(loose[:, None] & jnp.isfinite(e), e - plain, 0)

    def compute(correct: bool) -> Any:
        rows = usable()
        Q, e = _times_triangle(rows.X, inverse), rows.y - row_products(rows.X, coef)
        if correct:
            dQ, de = corrections(*lax.stop_gradient((rows, inverse, coef, Q, e)))
            Q, e = Q + dQ, e + de
        return use(Q, jnp.where(solution.rss[:, None] > 0, e, _zeroed(e)))

    return lax.cond(loose.any(), lambda: compute(True), lambda: compute(False))


def _times_triangle(X: jax.Array, T: jax.Array) -> jax.Array:
    p = X.shape[-1]
    if p > FUSED:
        return einsum("bmk,bkj->bmj", X, T)
    X = jnp.broadcast_to(X, (*jnp.broadcast_shapes(X.shape[:1], T.shape[:1]), *X.shape[1:]))
    return jnp.stack([row_products(X[..., : j + 1], T[:, : j + 1, j]) for j in range(p)], -1)


def _zeroed(values: jax.Array) -> jax.Array:
    """Zero, with the derivative of the values."""
    return values - lax.stop_gradient(values)


def make_basis(block: Block, solution: Solution) -> Basis:
    """Prepare a single design, given its `solution` for any response."""
    X, ones = block.kept(block.X), block.ones()
    Q, inverse = _orthonormalize(block, solution.live_inverse)
    bound = jnp.abs(X).max(1)

    def effects_of(values: jax.Array) -> jax.Array:
        return einsum("bmp,bm->bp", Q, block.weighted(values))

    # h carries every response's mean, however large, so it is refined until it is exact.
    def refine(_: int, fit: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = fit[0] + einsum("bkj,bj->bk", inverse, effects_of(fit[1]))
        return h, accurate_residual(X, ones, h, bound)

    h, residual = lax.fori_loop(0, 3, refine, (jnp.zeros_like(bound), ones + 0 * Q[..., 0]))
    residual -= row_products(Q, effects_of(residual))  # what the rounding of h left behind
    residual = jnp.where(solution.centered[:, None], 0, residual)
    readers = jnp.concatenate([Q, residual[..., None], ones[..., None]], -1)
    lengths = jnp.sqrt(block.weighted(X * X).sum(1))
    counted = totals(block)
    mean = block.weighted(X).sum(1, keepdims=True) / counted.weight[:, None, None]
    spread = block.weighted(block.kept(X - mean) ** 2).sum(1)
    design = FactoredDesign(
        vectors=inverse.swapaxes(1, 2),
        aliased=solution.aliased,
        centered=solution.centered,
        constant_coef=h,
        constant_effects=effects_of(ones),
        constant_rss=block.weighted(residual * residual).sum(-1),
        lengths=lengths,
        spread=jnp.zeros_like(lengths),  # responses meet Q, and never the cross-products of X
        condition=jnp.sqrt(jnp.sum(inverse * inverse * spread[..., None], 1).max(-1) + 1),
        totals=counted,
        trusted=jnp.all(in_range(lengths * lengths) | (bound == 0), -1) & ~solution.failed,
    )
    return Basis(design, block.weighted(readers), bound)


def solve_on_basis(read: Callable[[], Block], basis: Basis) -> tuple[Solution, jax.Array]:
    """Like `solve_quickly`, for a block with one design and one set of weights."""
    block, design = read(), jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), basis.design)

    def project(values: jax.Array, origin: jax.Array | float) -> Projected:
        values = block.kept(values)
        found = einsum("mk,bm->kb", basis.readers[0], values)
        (square,) = fused_sums([block.weighted(values) * values])
        shift = found[-1] / design.totals.weight
        effects = found[:-2] - shift * design.constant_effects
        leak = found[-2] - shift * design.constant_rss
        return Projected(effects, leak, origin + shift, square - found[-1] * shift, square)

    def project_residual(coef: jax.Array) -> Projected:
        return project(accurate_residual(block.kept(block.X), read().y, coef.T, basis.bound), 0.0)

    origin = block.first_row()[1]
    response = project(block.y - origin[:, None], origin)
    error = sum_error(block.y.dtype, block.y.shape[1])
    return solve_response(design, response, project_residual, error, from_gram=False)
