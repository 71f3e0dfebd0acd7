"""A design's orthonormal basis, through which many responses are solved with one matrix product."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum, fused_sums
from hatrix._kernel.design import Design
from hatrix._kernel.eliminate import diagonal, eliminate
from hatrix._kernel.exact import accurate_product, accurate_residual
from hatrix._kernel.limits import in_range, sum_error
from hatrix._kernel.moments import totals
from hatrix._kernel.response import Projected, solve_response
from hatrix._kernel.rows import Block
from hatrix._kernel.solution import Solution, Status


class Basis(NamedTuple):
    """One design, ready for its responses. Every array has a leading model axis of length 1."""

    design: Design
    readers: jax.Array
    """`(1, n, p+2)`: W·[Q, the constant's residual, 1]."""
    bound: jax.Array
    """`(1, p)`: the largest magnitude in each column."""
    solution: Solution


def _orthonormalize(block: Block, inverse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q = XT and T, corrected so that Q is orthonormal to rounding however ill conditioned X is."""
    X = block.kept(block.X)
    rough = accurate_product(X, inverse.swapaxes(1, 2), jnp.abs(X).max(1))
    gram = einsum("bmi,bmj->ijb", block.weighted(rough), rough)
    found = eliminate(gram, diagonal(gram), len(gram))
    mend = jnp.where(found.skipped[:, None], 0, found.vectors / jnp.sqrt(found.pivots)[:, None])
    return einsum("bmj,ijb->bmi", rough, mend), einsum("bkj,ijb->bki", inverse, mend)


def orthonormal_columns(block: Block, solution: Solution) -> jax.Array:
    """`(b, m, p)`: Q = XT, with zeros for aliased columns, unused rows and failed models.

    It is differentiable. Where large means or collinearity would cancel in the plain product, the
    values come from an accurate one.
    """
    X = jnp.where(solution.failed[:, None, None], 0, block.kept(block.X))
    inverse = solution.live_inverse
    plain = einsum("bmk,bkj->bmj", X, inverse)
    # Means dominate any row, and collinearity shows in nearly every one: two rows tell.
    ends = jnp.abs(block._replace(X=X).first_row()[0].T) + jnp.abs(X[:, -1])
    weight = totals(block).weight[:, None]
    cancelled = jnp.sum(ends[..., None] * jnp.abs(inverse), 1) * jnp.sqrt(weight)
    rough = jnp.any(cancelled > (1e4 if X.dtype.itemsize == 8 else 1e2), -1)

    def correction(block: Block, inverse: jax.Array, plain: jax.Array) -> jax.Array:
        accurate = _orthonormalize(block, inverse)[0]
        return jnp.where(rough[:, None, None], accurate - plain, 0)

    held = lax.stop_gradient((block._replace(X=X), inverse, plain))
    return plain + lax.cond(rough.any(), correction, lambda *held: jnp.zeros_like(held[2]), *held)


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
    residual = jnp.where(solution.centered[:, None], 0, residual)
    readers = jnp.concatenate([Q, residual[..., None], ones[..., None]], -1)
    lengths = jnp.sqrt(block.weighted(X * X).sum(1))
    counted = totals(block)
    mean = block.weighted(X).sum(1, keepdims=True) / counted.weight[:, None, None]
    spread = block.weighted(block.kept(X - mean) ** 2).sum(1)
    design = Design(
        vectors=inverse.swapaxes(1, 2),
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
    return Basis(design, block.weighted(readers), bound, solution)


def solve_on_basis(block: Block, basis: Basis) -> tuple[Solution, jax.Array]:
    """Like `solve_quickly`, for a block with one design and one set of weights."""
    design = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), basis.design)

    def project(values: jax.Array, origin: jax.Array | float) -> Projected:
        values = block.kept(values)
        found = einsum("mk,bm->kb", basis.readers[0], values)
        (square,) = fused_sums([block.weighted(values) * values])
        shift = found[-1] / design.totals.weight
        effects = found[:-2] - shift * design.constant_effects
        leak = found[-2] - shift * design.constant_rss
        return Projected(effects, leak, origin + shift, square - found[-1] * shift, square)

    def project_residual(coef: jax.Array) -> Projected:
        return project(accurate_residual(block.kept(block.X), block.y, coef.T, basis.bound), 0.0)

    origin = block.first_row()[1]
    response = project(block.y - origin[:, None], origin)
    error = sum_error(block.y.dtype, block.y.shape[1])
    solution, trusted = solve_response(design, response, project_residual, error, from_gram=False)
    status = basis.solution.status & int(Status.RANK_DEFICIENT)
    return solution._replace(status=status), trusted
