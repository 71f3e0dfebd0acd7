"""A design's orthonormal basis, through which many responses are solved with one matrix product."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import column_products, diagonal, finite, is_fused, row_products
from hatrix._kernel.design import FactoredDesign
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import accurate_product, accurate_residual
from hatrix._kernel.limits import in_range, sum_error
from hatrix._kernel.moments import totals
from hatrix._kernel.response import Projected, solve_response
from hatrix._kernel.rows import Block
from hatrix._kernel.solution import Solution

MAGNIFIED = 1e6  # plain products then still leave ten digits


class Basis(NamedTuple):
    """One design, ready for its responses. Every array has a leading model axis of length 1."""

    design: FactoredDesign
    readers: Array
    """`(1, n, p+2)`: W·[Q, the constant's residual, 1]."""
    bound: Array
    """`(1, p)`: the largest magnitude in each column."""


def _orthonormalize(block: Block, inverse: Array) -> tuple[Array, Array]:
    """Q = XT and T, corrected so that Q is orthonormal to rounding however ill conditioned X is."""
    X = block.kept(block.X)
    rough = accurate_product(X, inverse.swapaxes(1, 2), xp.abs(X).max(1))
    gram = ops.einsum("bmi,bmj->ijb", block.weighted(rough), rough)
    found = eliminate(gram, diagonal(gram), len(gram))
    mend = xp.where(found.skipped[:, None], 0, found.vectors / xp.sqrt(found.pivots)[:, None])
    return ops.einsum("bmj,ijb->bmi", rough, mend), ops.einsum("bkj,ijb->bki", inverse, mend)


def orthonormal_basis(block: Block, solution: Solution) -> Array:
    """Q = XT `(b, m, p)`, with zeros in aliased columns and unused rows. It is differentiable."""
    rough = xp.any(solution.amplification > MAGNIFIED)
    return ops.cond(rough, *(lambda c=c: _basis(block, solution, c) for c in (True, False)))


def _basis(block: Block, solution: Solution, correct: bool) -> Array:
    X, inverse = block.kept(finite(block.X)), solution.live_inverse
    Q = _times_triangle(X, inverse)
    if not correct:
        return Q
    better = _orthonormalize(*ops.stop_gradient((block._replace(X=X), inverse)))[0]
    rough = solution.amplification[:, None, None] > MAGNIFIED
    return Q + xp.where(rough, better - ops.stop_gradient(Q), 0)


def magnification(solution: Solution) -> Array:
    """`(b,)`: by how much plain products magnify rounding, in Q or in the residuals.

    The terms of Xβ are at most `amplification` times as long as the fitted values.
    """
    solution = ops.stop_gradient(solution)
    signal = (solution.mss + solution.baseline**2) / xp.where(
        solution.rss > 0, solution.rss, xp.inf
    )
    return solution.amplification * xp.sqrt(1 + signal)


def read_fitted(block: Block, solution: Solution, accurately: bool) -> tuple[Array, Array]:
    """`fitted_rows`, by plain products or by accurate ones."""
    X, y = (block.kept(finite(a)) for a in (block.X, block.y))
    Q, e = _basis(block, solution, accurately), y - row_products(X, solution.finite_coef)
    if accurately:
        X, y, coef, fixed, block = ops.stop_gradient((X, y, solution.finite_coef, Q, block))
        better = accurate_residual(X, y, coef, xp.abs(X).max(1))
        # Take out what the rounding of the coefficients left in the column space.
        better = better - row_products(fixed, column_products(fixed, block.weighted(better)))
        e = e + xp.where(xp.isfinite(better), better - ops.stop_gradient(e), 0)
    unit = solution.scale * xp.sqrt(xp.where(solution.rss > 0, solution.rss, 1))
    return Q, e * xp.where(solution.rss > 0, 1 / unit, 0)[:, None]


def fitted_rows(block: Block, solution: Solution) -> tuple[Array, Array]:
    """The `orthonormal_basis`, and the residuals `(b, m)` over √RSS. Both are differentiable.

    Unused rows are 0, and failed models are finite. Where large means or collinearity would cancel
    in the plain products, the values come from accurate ones.
    """
    return ops.cond(
        xp.any(magnification(solution) > MAGNIFIED),
        lambda: read_fitted(block, solution, True),
        lambda: read_fitted(block, solution, False),
    )


def _times_triangle(X: Array, T: Array) -> Array:
    p = X.shape[-1]
    if not is_fused(p):
        return ops.einsum("bmk,bkj->bmj", X, T)
    X = xp.broadcast_to(X, (*np.broadcast_shapes(X.shape[:1], T.shape[:1]), *X.shape[1:]))
    return xp.stack([row_products(X[..., : j + 1], T[:, : j + 1, j]) for j in range(p)], -1)


def make_basis(block: Block, solution: Solution) -> Basis:
    """Prepare a single design, given its `solution` for any response."""
    X, ones = block.kept(block.X), block.ones()
    Q, inverse = _orthonormalize(block, solution.live_inverse)
    bound = xp.abs(X).max(1)

    def effects_of(values: Array) -> Array:
        return ops.einsum("bmp,bm->bp", Q, block.weighted(values))

    # h carries every response's mean, however large, so it is refined until it is exact.
    def refine(_: int, fit: tuple[Array, Array]) -> tuple[Array, Array]:
        h = fit[0] + ops.einsum("bkj,bj->bk", inverse, effects_of(fit[1]))
        return h, accurate_residual(X, ones, h, bound)

    h, residual = ops.fori_loop(0, 3, refine, (xp.zeros_like(bound), ones + 0 * Q[..., 0]))
    residual = residual - row_products(Q, effects_of(residual))
    residual = xp.where(solution.centered[:, None], 0, residual)
    readers = xp.concatenate([Q, residual[..., None], ones[..., None]], -1)
    lengths = xp.sqrt(block.weighted(X * X).sum(1))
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
        spread=xp.zeros_like(lengths),  # responses meet Q, and never the cross-products of X
        condition=xp.sqrt(xp.sum(inverse * inverse * spread[..., None], 1).max(-1) + 1),
        amplification=solution.amplification,
        totals=counted,
        trusted=xp.all(in_range(lengths * lengths) | (bound == 0), -1) & ~solution.failed,
    )
    return Basis(design, block.weighted(readers), bound)


def solve_on_basis(read: Callable[[], Block], basis: Basis) -> tuple[Solution, Array]:
    """Like `solve_quickly`, for a block with one design and one set of weights."""
    block = read()
    design = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[1:], 1), basis.design)

    def project(values: Array, origin: Array | float) -> Projected:
        values = block.kept(values)
        found = ops.models_last(ops.einsum("mk,bm->kb", basis.readers[0], values))
        square = ops.dots(block.weighted(values), values)
        shift = found[-1] / design.totals.weight
        effects = found[:-2] - shift * design.constant_effects
        with_constant = found[-2] - shift * design.constant_rss
        return Projected(effects, with_constant, origin + shift, square - found[-1] * shift, square)

    def project_residual(coef: Array) -> Projected:
        return project(accurate_residual(block.kept(block.X), read().y, coef.T, basis.bound), 0.0)

    origin = block.origin()[1]
    response = project(block.y - origin[:, None], origin)
    error = sum_error(block.y.shape[1])
    return solve_response(design, response, project_residual, error, from_gram=False)
