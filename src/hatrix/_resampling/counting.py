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
    return sign * along[0] * abs(along[0]) if sign else total(along * along)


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
    """The arrays have an axis of groups and one of their members, which become one of responses."""
    tested, observed = ops.stop_gradient((tested, observed))
    groups, members, _ = observed.residuals.shape
    Q, basis, used = (a if a is None else a.reshape(-1, *a.shape[2:]) for a in tested)
    threshold, residuals, ratio = (a.reshape(-1, *a.shape[2:]) for a in observed)
    if 1 < len(Q) < len(residuals):
        Q, basis, used = (
            a if a is None else xp.concatenate([a] * groups) for a in (Q, basis, used)
        )
    flips, limit, columns = table.dtype == np.int8, threshold * abs(threshold), residuals.T

    def effects_of(rows: Array) -> Array:
        """`(p, run, responses)`."""
        if len(Q) > 1 and flips:
            return ops.einsum("cn,mnp->pcm", rows[0].astype(float), Q * residuals[..., None])
        if len(Q) > 1:
            sources = xp.argsort(rows, -1)
            sources = sources if used is None else shuffles.among(sources, used)
            return ops.einsum(
                "mcn,mnp->pcm", xp.take_along_axis(residuals[:, None], sources, -1), Q
            )
        rows = rows if flips or used is None else shuffles.among(rows, used)
        shuffled = Q[0].T[:, None] * rows[0].astype(float) if flips else Q[0].T[:, rows[0]]
        return ops.einsum("pcn,nm->pcm", shuffled, columns)

    def step(exceeded: Array, rows: Array, real: Array) -> tuple[Array, Array]:
        effects = effects_of(rows)
        along = total(basis.T[:, :, None] * effects[:, None])
        left = 1 - total(effects * effects) + total(along * along)
        # A shuffle that lies in the span of the nuisance columns shows no effect.
        square = xp.where(left > 1e-10, extremity(along, sign) / left, 0)
        exceeded = exceeded + xp.sum((square >= limit) & real[:, None], 0, dtype=np.int32)
        square = xp.where(xp.isnan(limit), -xp.inf, square if alike else _as_f(square, ratio))
        return exceeded, square.reshape(-1, groups, members).max(-1).T

    numbers = Q.size + len(residuals) * Q.shape[-1]
    exceeded, extremes = shuffles.in_runs(step, xp.zeros_like(limit, np.int32), table, numbers)
    if alike:  # on the same df, only the largest correlation need become an F
        extremes = _as_f(extremes, ratio.reshape(groups, members).max(-1, keepdims=True))
    return exceeded.reshape(groups, members), extremes


def _as_f(square: Array, ratio: Array) -> Array:
    """F, with the sign of a one-sided test, from the squared correlation."""
    return xp.where(square == -xp.inf, square, ratio * square / xp.maximum(1 - abs(square), 1e-30))


def _maxima(extremes: Array) -> tuple[Array, Array]:
    maxima = extremes.max(1, initial=-xp.inf)
    return maxima, xp.sort(maxima, -1)


def _pvalues(own: tuple[Observed, Array], ordered: Array) -> tuple[Array, Array]:
    ((threshold, _, ratio), exceeded), reps = own, ordered.shape[1]
    beyond = reps - xp.searchsorted(ordered[0], _as_f(threshold * abs(threshold), ratio))
    defined, orders = ~xp.isnan(threshold), np.float64(reps + 1)
    return only(defined, (exceeded + 1) / orders), only(defined, (beyond + 1) / orders)


def _statistic(F: Array, *, t: bool) -> Array:
    return only(-xp.inf < F, xp.sign(F) * xp.sqrt(abs(F)) if t else F)
