"""The factor of a well-conditioned design, from its moments."""

from typing import Any, NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, every, total
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.limits import TOLERANCE, in_range, rank_tolerance
from hatrix._kernel.moments import Moments, Totals
from hatrix._kernel.solution import scale_null_vectors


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


def factor_design(moments: Moments, origin: Array, error: float) -> FactoredDesign:
    """Factor XᵀX = C + N·x̄x̄ᵀ without forming the sum, which would round the centred part C away.

    Eliminating in C gives combinations u of the columns whose centred parts are orthogonal, with
    squared length d and mean μ. Only the constant still ties them together. If the earlier columns
    fit it with coefficients h and residual sum of squares s, then u − μh is orthogonal to them
    all, with squared length d + μ²s. An intercept, wherever it stands, has d = 0 and leaves s = 0.
    """
    sums, products, weight = moments.sums[:-1], moments.products[:-1, :-1], moments.totals.weight
    shift, spread = sums / weight, diagonal(products)
    mean, central = origin + shift, products - sums[:, None] * shift[None]
    found = eliminate(central, spread, len(sums))

    def step(fit: tuple[Array, Array], column: Any) -> tuple[Any, Any]:
        (h, s), (u, d, mu) = fit, column
        u, square = u - mu * h, d + mu * mu * s
        safe = xp.where(square == 0, 1, square)
        length = xp.sqrt(safe)
        fit = h + u * (mu * s / safe), xp.where(square == 0, s, s * (d / safe))
        return fit, (u / length, mu * s / length, square)

    pivots = xp.where(found.skipped, 0, found.pivots)
    columns = found.vectors, pivots, total(found.vectors * mean[None], 1)
    start = xp.zeros_like(mean), weight + xp.zeros_like(mean[0])
    (h, s), (vectors, effects, squares) = ops.scan(step, start, columns)

    # The only columns that are aliased here are exactly 0, or constant beside an exact intercept.
    aliased, lengths = squares == 0, xp.sqrt(xp.maximum(diagonal(central), 0) + weight * mean**2)
    flat = (spread == 0) & (sums == 0) & (moments.products[-1, :-1] == 0)
    empty, exact = flat & (mean == 0), flat & every(flat | ~found.skipped)
    centered = ~every(~found.skipped | aliased)
    cancelled = total(vectors * vectors * spread[None], 1)
    # Where dummies add up to the constant, means enter only through h, hence to first order.
    cancelled = xp.where(centered, xp.sqrt(cancelled * found.cancelled / squares), cancelled)
    cancelled = xp.where(aliased, 0, cancelled)
    terms = total(xp.abs(vectors) * lengths[None], 1)
    noise = (16 * error) ** 2 * found.cancelled[:, None] * spread[None]
    clear = (
        (error * cancelled < TOLERANCE / 2)
        & (terms < 0.25 / rank_tolerance())
        & (~found.skipped | every(found.cross * found.cross <= noise, 1))
    )
    sound = empty | (in_range(lengths * lengths) & xp.where(aliased, exact, clear))
    return FactoredDesign(
        vectors=xp.where(aliased[:, None], scale_null_vectors(vectors, terms), vectors),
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
