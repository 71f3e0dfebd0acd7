"""The derivative of a scan: autodiff of the normal equations of each pair.

Adding fixed multiples of the covariates to any column changes no test, wherever X moves. So each
column first loses what the covariates explain of it at this point, and then little cancels. A
constant could not be taken off instead, as X may stop spanning one when it moves.
"""

from typing import Any

import jax

from hatrix._execution import Array, ops, xp
from hatrix._kernel import Block, Solution, finite, rank_tolerance, row_products, whitener
from hatrix._layouts.candidates import PairTests, find_gaps
from hatrix._layouts.dense import moving_rows


def scan_tangent(
    operands: Any, tangents: Any, tests: PairTests, *, omit: bool, interaction: bool
) -> PairTests:
    """For X, y, weights, offset, the candidates, their mask and the solutions without them."""
    rows, changes = moving_rows(operands, tangents, False)
    ndim = max(operand.ndim for operand in operands)
    values, mask, solution = (operand.aligned(ndim).value for operand in operands[4:7])
    point: list[Any] = [*rows[:3], values]
    moving = {i: a for i, a in enumerate([*changes[:3], tangents[4].value]) if a is not None}
    gaps, known = find_gaps(values, mask) if omit else None, ops.stop_gradient((solution, tests))

    def formulas(moved: dict[int, Array]) -> list[Array]:
        X, y, weights, values = (moved.get(i, a) for i, a in enumerate(point))
        values = values.astype(float) if mask is None else xp.where(mask, xp.nan, values)
        return _tests(Block(X, y, weights), values, gaps, *known, interaction)

    spread = {i: xp.broadcast_to(a, point[i].shape) for i, a in moving.items()}
    found = jax.jvp(formulas, [{i: point[i] for i in moving}], [spread])[1]
    fields = (xp.where(xp.isnan(a), 0, t) for a, t in zip(known[1][:3], found, strict=True))
    return PairTests._make([*fields, None, None])


def _tests(
    rows: Block, values: Array, gaps: Any, base: Solution, tests: PairTests, interaction: bool
) -> list[Array]:
    """Estimates, errors and t `(..., m, k)`, for rows of batch `(..., 1, k)` or `(..., 1, 1)`."""
    X, w = finite(rows.X), _weights(rows, base)
    Q, e = ops.einsum("...np,...pq->...nq", X, base.live_inverse), finite(rows.y)
    length = xp.sqrt(xp.where(base.rss > 0, base.rss, 1)) * base.scale
    e = xp.where(xp.isfinite(rows.y), e - row_products(X, base.finite_coef), 0) / length[..., None]
    wQ, we = w[..., None] * Q, w * e
    g, unit = _columns(values, X, w, wQ, base.live_inverse, interaction)
    kept = xp.ones_like(X[..., 0]) if gaps is None else 1.0 - gaps

    QQ = ops.einsum("...n,...nij->...ij", kept, wQ[..., None] * Q[..., None, :])
    gQ = ops.einsum("...cn,...ni->...ci", g, wQ)
    gg = ops.einsum("...cdn,...n->...cd", finite(g[..., None, :] * g[..., None, :, :]), w)
    gram = xp.block([[xp.broadcast_to(QQ, gQ.shape[:-2] + QQ.shape[-2:]), gQ.mT], [gQ, gg]])
    inverse, pivots = whitener(gram.reshape(-1, *gram.shape[-2:]))
    inverse = xp.where(pivots[..., None] > 0, inverse, 0).reshape(gram.shape)
    Qe = ops.einsum("...n,...ni->...i", kept, we[..., None] * Q)
    ge = ops.einsum("...cn,...n->...c", g, we)
    p = Q.shape[-1]
    effects = row_products(inverse[..., :p], Qe) + row_products(inverse[..., p:], ge)
    rss = ops.einsum("...n,...n->...", kept, we * e) - xp.sum(effects * effects, -1)

    # Near a perfect fit, subtraction loses more of σ than of its derivatives, and σ is known.
    spread = xp.where(inverse[..., -1, -1] > 0, inverse[..., -1, -1], 1) * length / unit
    positive = tests.stderr > 0
    variance = rss / xp.maximum(tests.df, 1)
    variance = variance - ops.stop_gradient(variance)
    exact = ops.stop_gradient(xp.where(positive, tests.stderr / spread, 1)) ** 2
    sigma = xp.sqrt(exact + variance)
    return [effects[..., -1] * spread, positive * sigma * spread, effects[..., -1] / sigma]


def _weights(rows: Block, base: Solution) -> Array:
    """A weight of 0 can rise only where the row is finite and would not raise the rank."""
    if rows.weights is None:
        return xp.ones_like(rows.X[..., 0])
    w = finite(rows.weights.astype(float))
    outside = xp.abs(ops.einsum("...np,...pq->...nq", rows.X, base.null_vectors)).max(-1)
    seen = xp.isfinite(rows.y)
    seen = seen.any(-2, keepdims=True) if w.shape[-2] == 1 else seen
    return xp.where((w > 0) | (w == 0) & seen & (outside <= rank_tolerance() ** 0.5), w, 0)


def _columns(
    values: Array, X: Array, w: Array, wQ: Array, T: Array, interaction: bool
) -> tuple[Array, Array]:
    """The candidates' columns `(..., m, 1, c, n)` less their fits, and the unit of the last."""
    used, known = xp.any(w > 0, -2, keepdims=True), xp.isfinite(values)

    def mean(values: Array, counted: Array) -> Array:
        share = counted / xp.maximum(counted.sum(-1, keepdims=True), 1)
        return ops.stop_gradient(xp.sum(share * finite(values), -1, keepdims=True))

    g, z = xp.where(known, values, mean(values, known & used)), X[..., -1]
    g = xp.stack(xp.broadcast_arrays(g, *[g * (z - mean(z, used))] * interaction), -2)
    # Each set of weights has its own fit, and their average serves all.
    fits = ops.einsum("...pq,...nq->...np", T, wQ).sum(-3, keepdims=True)
    fits = fits / xp.maximum((T != 0).any((-2, -1), keepdims=True).sum(-3, keepdims=True), 1)
    coef = ops.stop_gradient(ops.einsum("...cn,...np->...cp", g, fits))
    g = xp.where(
        known[..., None, :], finite(g - ops.einsum("...cp,...np->...cn", finite(coef), X)), 0
    )
    unit = ops.stop_gradient(xp.max(xp.abs(g) * used[..., None, :], -1, keepdims=True))
    unit = xp.where(unit > 0, unit, 1)
    return g * (1 / unit), unit[..., -1, 0]
