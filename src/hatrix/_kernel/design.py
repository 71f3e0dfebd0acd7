"""The factor of a well-conditioned design, from its moments.

`docs/accuracy.md` derives the error estimate, with the names that are used here.
"""

from typing import Any, NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, every, total
from hatrix._kernel.eliminate import BLOCK, combined, eliminate_quickly
from hatrix._kernel.limits import (
    CHANCE,
    EXACT_RANK_TOLERANCE,
    MARGIN,
    TOLERANCE,
    in_range,
    rank_tolerance,
)
from hatrix._kernel.moments import Moments, Totals
from hatrix._kernel.solution import scale_null_vectors

GOLDEN = 0.6180339887498949  # its multiples make shares in no simple ratio, which will not cancel


class FactoredDesign(NamedTuple):
    """All that solving for a response needs to know about X. The model axis is last."""

    vectors: Array
    """`(p, p, b)`: Tᵀ, where Q = XT is orthonormal, with null vectors in the aliased rows."""
    aliased: Array
    centered: Array
    """`(b,)`: whether X spans the constant."""
    constant_coef: Array
    """`(p, b)`: h, the regression of the constant on X."""
    constant_effects: Array
    """`(p, b)`: Qᵀ1."""
    constant_rss: Array
    """`(b,)`: ‖1 − Xh‖², and 0 if `centered`."""
    lengths: Array
    """`(p, b)`: the length of each column."""
    spread: Array
    """`(p, b)`: the squared lengths to which the rounding in cross-products is relative."""
    condition: Array
    """`(b,)`: the condition number of the scaled columns, means apart."""
    amplification: Array
    """`(b,)`: as in `Solution`."""
    totals: Totals
    trusted: Array


def factor_design(moments: Moments, origin: Array, error: float) -> tuple[FactoredDesign, Array]:
    """Factor XᵀX = C + N·x̄x̄ᵀ without forming the sum, which would round the centred part C away.

    Eliminating in C gives combinations u of the columns whose centred parts are orthogonal, with
    squared length d and mean μ. Only the constant still ties them together. If the earlier columns
    fit it with coefficients h and residual sum of squares s, then u − μh is orthogonal to them
    all, with squared length d + μ²s. An intercept, wherever it stands, has d = 0 and leaves s = 0.

    Cross-products show that a column is aliased only to half the digits. So the design is `trusted`
    only if the rows confirm that Xu = 0 for the second result `(p, b)`, a mixture of null vectors.
    """
    sums, products, weight = moments.sums[:-1], moments.products[:-1, :-1], moments.totals.weight
    if len(sums) <= BLOCK:
        sums, products = ops.models_last(sums), ops.models_last(products)
    shift, spread = sums / weight, diagonal(products)
    mean, central = origin + shift, products - sums[:, None] * shift[None]
    found, guessed = eliminate_quickly(central, spread)
    lengths = xp.sqrt(xp.maximum(diagonal(central), 0) + weight * mean**2)

    pivots = xp.where(found.skipped, 0, found.pivots)
    columns = found.vectors, pivots, ops.contract(found.vectors, mean[None])
    start = xp.zeros_like(mean), weight + xp.zeros_like(mean[0])
    (h, s), (vectors, effects, squares) = ops.shortcut(
        lambda: xp.all((pivots[0] == 0) & (mean[0] * mean[0] * weight > 0)),
        lambda: _after_intercept(start, columns),
        lambda: ops.over_columns(_next_column, start, columns),
    )
    aliased, terms = squares == 0, ops.contract(xp.abs(vectors), lengths[None])
    centered = ~every(~found.skipped | aliased)

    # Each column of Q has squared length 1, and a rounding error of `error` times what cancelled.
    # Where dummies add up to the constant, means enter only through h, hence to first order.
    cancelled = combined(vectors, spread)
    cancelled = xp.where(centered, xp.sqrt(cancelled * found.cancelled / squares), cancelled)
    cancelled = xp.where(aliased, 0, cancelled)
    accurate = (error * cancelled < TOLERANCE / 2) & (MARGIN * rank_tolerance() * terms < 1)
    # A skipped combination is taken as constant, so it must vary with no later column.
    flat = (spread == 0) & (sums == 0) & (moments.products[-1, :-1] == 0)
    evident = every(flat | ~found.skipped)  # a constant column needs no confirmation
    varying = ops.shortcut(
        evident.all,
        lambda: 0.0,
        lambda: combined(found.cross(), 1 / xp.where(spread > 0, spread, 1)),
    )
    constant = varying <= (CHANCE * error) ** 2 * len(sums) * found.cancelled
    empty = flat & (mean == 0)
    sound = aliased | (accurate & (constant | ~found.skipped))
    sound = empty | (sound & guessed & in_range(lengths * lengths))

    def with_null_vectors() -> tuple[Array, Array]:
        # A term that adds only rounding to a null vector would steer the minimum-norm solution.
        varies = (
            xp.abs(vectors) * xp.sqrt(spread)[None]
            > CHANCE * error * xp.sqrt(found.cancelled)[:, None]
        )
        noise = xp.where(varies | (spread == 0)[None], 0, vectors)
        null = vectors - noise + ops.contract(noise, mean[None])[:, None] * h[None]
        matters = xp.abs(null) * lengths[None] >= EXACT_RANK_TOLERANCE * terms[:, None]
        null = scale_null_vectors(xp.where(matters, null, 0), terms)
        shares = xp.where(aliased & ~empty, 1 + xp.arange(len(sums))[:, None] * GOLDEN % 1, 0)
        return xp.where(aliased[:, None], null, vectors), total(shares[:, None] * null)

    factor, mixture = ops.cond(aliased.any(), with_null_vectors, lambda: (vectors, 0 * lengths))
    design = FactoredDesign(
        vectors=factor,
        aliased=aliased,
        centered=centered,
        constant_coef=h,
        constant_effects=effects,
        constant_rss=s,
        lengths=lengths,
        spread=spread,
        condition=xp.sqrt(xp.maximum(ops.fold("maximum", cancelled, 0), 1)),
        amplification=ops.fold("maximum", xp.where(aliased, 0, terms), 0),
        totals=moments.totals,
        trusted=every(sound) & in_range(weight) & xp.isfinite(moments.totals.log_weight),
    )
    return design, xp.where(design.trusted & ~evident, mixture, 0)


def _next_column(fit: tuple[Array, Array], column: Any) -> tuple[Any, Any]:
    """The constant's fit (h, s) with one more column (u, d, μ), and that column made orthogonal."""
    (h, s), (u, d, mu) = fit, column
    u, square = u - mu * h, d + mu * mu * s
    safe = xp.where(square == 0, 1, square)
    length = xp.sqrt(safe)
    fit = h + u * (mu * s / safe), xp.where(square == 0, s, s * (d / safe))
    return fit, (u * (1 / length), mu * s / length, square)


def _after_intercept(start: tuple[Array, Array], columns: Any) -> tuple[Any, Any]:
    """`_next_column` for all at once, where the first leaves s = 0 and h on itself alone."""
    (h, s), first = _next_column(start, [a[0] for a in columns])
    u, d, mu = columns
    factors = 1 / xp.sqrt(xp.where(d == 0, 1, d))
    vectors, effects, squares = u * factors[:, None], xp.zeros_like(d), xp.array(d)
    vectors[:, 0] = (u[:, 0] - mu * h[0]) * factors
    vectors[0], effects[0], squares[0] = first
    return (h, s), (vectors, effects, squares)
