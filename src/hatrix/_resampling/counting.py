"""How many shuffles reach each response's statistic, and the largest statistic in each shuffle.

With residuals r of length 1, effects a = Qᵀr and B an orthonormal basis of the tested ones, both t
and F increase with the partial correlation ‖Ba‖ / √(1 − ‖a‖² + ‖Ba‖²). Where responses share Q,
shuffling it in place of r makes all shuffles of all of them one matrix product.
"""

import math
from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, Operand, execute, ops, prepare, require_memory, xp
from hatrix._inference.numerics import only
from hatrix._kernel import total
from hatrix._resampling import shuffles

_GROUP = 512  # responses that meet the shuffled bases together


class Tested(NamedTuple):
    Q: Array
    """`(..., n, p)`, whitened."""
    basis: Array
    """`(..., k, p)`: B, with a row of zeros for a redundant row of L."""
    used: Array | None
    """`(..., n)`, or None for all rows."""


class Observed(NamedTuple):
    threshold: Array
    """The correlation that a shuffle must reach, and NaN where there is no test."""
    residuals: Array
    """`(..., n)`: r."""
    ratio: Array
    """The residual df over those of the hypothesis."""


def extremity(along: Array, sign: int) -> Array:
    """From the tested effects on axis 0: their square, with its sign in a one-sided test."""
    return sign * along[0] * xp.abs(along[0]) if sign else total(along * along)


def count_shuffles(
    tested: Operand, observed: Operand, table: Array, sign: int
) -> tuple[Array, ...]:
    """The p-values alone and in the family, and the extreme statistic of each shuffle."""
    batch, models = observed.batch, math.prod(observed.batch)
    shared, t = not tested.ndim, tested.value.basis.shape[-2] == 1
    size = min(_GROUP if shared else _GROUP // 8, 1 << max(models - 1, 0).bit_length())
    groups = -(-models // size)
    require_memory(24 * groups * len(table), "The shuffles' maxima", "Lower reps.")
    members = np.minimum(np.arange(groups * size), models - 1).reshape(groups, size)

    def grouped(operand: Operand) -> Operand:
        """The last group is filled up with repeats, which change no maximum."""
        if not operand.ndim:
            return operand.map(lambda a: a[None, None], 1)
        own = np.arange(math.prod(operand.batch)).reshape(operand.batch)
        index = np.broadcast_to(own, batch).ravel()[members]
        return operand.map(lambda a: a.reshape(own.size, *a.shape[operand.ndim :])[index], 1)

    operands = grouped(tested), grouped(observed), Operand(table)
    exceeded, extremes = (found := prepare(_count, *operands, sign=sign, alike=shared)).value
    maxima = prepare(_maxima, found.holding(extremes, 0))
    own = observed.value._replace(residuals=None), exceeded.ravel()[:models].reshape(batch)
    pvalues = execute(_pvalues, observed.holding(own), maxima.holding(maxima.value[1]))
    return *pvalues, execute(_statistic, maxima.holding(maxima.value[0]), t=t)


def _count(
    tested: Tested, observed: Observed, table: Array, *, sign: int, alike: bool
) -> tuple[Array, ...]:
    """The arrays have an axis g of groups, and an axis m of their members."""
    (Q, basis, used), (threshold, residuals, ratio) = ops.stop_gradient((tested, observed))
    flips, limit, Q = table.dtype == np.int8, threshold * xp.abs(threshold), Q.mT

    def moved(rows: Array) -> Array:
        return rows[:, None] if used is None else shuffles.among(rows[:, None], used[:, :, None])

    def effects_of(rows: Array) -> Array:
        """`(p, run, g, m)`."""
        if alike:
            own = Q[:, 0, :, None]
            own = own * rows[:, None] if flips else xp.take_along_axis(own, moved(rows), -1)
            return ops.einsum("gpcn,gmn->pcgm", own, residuals)
        if flips:
            return ops.einsum("gcn,gmpn->pcgm", rows.astype(float), Q * residuals[:, :, None])
        shuffled = xp.take_along_axis(residuals[:, :, None], moved(xp.argsort(rows, -1)), -1)
        return ops.einsum("gmcn,gmpn->pcgm", shuffled, Q)

    def step(exceeded: Array, rows: Array, real: Array) -> tuple[Array, Array]:
        effects = effects_of(rows)
        along = total(basis.transpose(3, 2, 0, 1)[:, :, None] * effects[:, None])
        left = 1 - total(effects * effects) + total(along * along)
        # A shuffle that lies in the span of the nuisance columns shows no effect.
        square = xp.where(left > 1e-10, extremity(along, sign) / left, 0)
        exceeded = exceeded + xp.sum((square >= limit) & real[:, None, None], 0, dtype=np.int32)
        square = xp.where(xp.isnan(limit), -xp.inf, square if alike else _as_f(square, ratio))
        return exceeded, square.max(-1).T

    shape = max(len(limit), len(table)), limit.shape[1]
    numbers = shape[0] * Q[0].size + math.prod(shape) * Q.shape[2]
    exceeded, extremes = shuffles.in_runs(step, xp.zeros(shape, np.int32), table, numbers)
    # On the same df, only the largest correlation need become an F.
    return exceeded, _as_f(extremes, ratio.max(-1, keepdims=True)) if alike else extremes


def _as_f(square: Array, ratio: Array) -> Array:
    """F, with the sign of a one-sided test, from the squared correlation."""
    return xp.where(
        square == -xp.inf, square, ratio * square / xp.maximum(1 - xp.abs(square), 1e-30)
    )


def _maxima(extremes: Array) -> tuple[Array, Array]:
    maxima = extremes.max(1, initial=-xp.inf)
    return maxima, xp.sort(maxima, -1)


def _pvalues(own: tuple[Observed, Array], ordered: Array) -> tuple[Array, Array]:
    ((threshold, _, ratio), exceeded), reps = own, ordered.shape[1]
    limit = _as_f(threshold * xp.abs(threshold), ratio)
    if len(ordered) == 1:
        beyond = reps - xp.searchsorted(ordered[0], limit)
    else:
        beyond = xp.sum(ordered >= limit[:, None], -1)
    defined, orders = ~xp.isnan(threshold), np.float64(reps + 1)
    return only(defined, (exceeded + 1) / orders), only(defined, (beyond + 1) / orders)


def _statistic(F: Array, *, t: bool) -> Array:
    return only(-xp.inf < F, xp.sign(F) * xp.sqrt(xp.abs(F)) if t else F)
