"""The t test of a candidate column beside shared covariates, from sums over its rows.

Let Q be the covariates' orthonormal basis and e a response's residuals, at length 1. The Gram
matrix of [Q e] is then the identity, less the outer products of the rows that a candidate lacks.
One matrix product adds the candidate's row to it, and eliminating Q leaves the regression of e on
the candidate (Frisch, Waugh and Lovell). No rank is decided here: a pair in which much cancels is
not trusted, and goes to the kernel.

k responses form g groups of r that share their weights, and so their Q. A candidate has c columns:
itself and, for an interaction, its product with the last covariate.
"""

from typing import Any, NamedTuple

import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel import (
    FAILED,
    Block,
    Solution,
    Status,
    finite,
    fitted_rows,
    flag,
    magnification,
    orthonormal_basis,
    rank_tolerance,
    total,
    whitener,
)
from hatrix._layouts.digits import Digits, times_digits, to_digits

KEPT = 1e-4  # the least share of a sum of squares that may be left, for twelve digits
CACHED = 1 << 16  # the values of candidates that NumPy casts and multiplies at a time
SMALL = 10**6  # up to this many multiplications OpenBLAS copies nothing, and takes half as long
STRETCH = 100  # the most by which a candidate's gaps may raise the variance of an effect


class Covariates(NamedTuple):
    """For each group."""

    basis: Array
    """`(n, p)`: Q."""
    weights: Array
    factors: Array
    """`(c, n)`: what the candidate is multiplied with."""
    df: Array
    centered: Array
    amplification: Array


class Responses(NamedTuple):
    """For each response."""

    residuals: Array
    """`(n,)`: e, or zeros after a perfect fit."""
    length: Array
    magnification: Array
    failures: Array


class Base(NamedTuple):
    """The model without a candidate, laid out for one matrix product."""

    readers: Array
    """`(n, g, c, p + r)`: W[Q e] times each factor."""
    rows: Array
    """`(n + 1, g, p + r)`: √W[Q e], and a row of zeros."""
    pairs: Array | None
    """`(g, c, c, n)`: w times each pair of factors. None if that is all ones."""
    covariates: Covariates
    responses: Responses
    digits: Digits | None
    """Those of the readers, for candidates that are bytes."""


class PairTests(NamedTuple):
    estimate: Any
    stderr: Any
    tvalue: Any
    df: Any
    status: Any


def covariates_of(solution: Solution, block: Block, *, interaction: bool) -> Covariates:
    w, z = block.row_weights, block.kept(finite(block.X[..., -1]))
    factors: list[Array] = [xp.ones_like(z)]
    if interaction:  # beside the candidate itself, a shift of z changes nothing
        factors.append(z - finite((w * z).sum(-1) / w.sum(-1))[:, None])
    df = solution.nobs - total((~solution.aliased).astype(np.int32), -1) - len(factors)
    centered = solution.centered | (solution.amplification == 0) & solution.failed
    Q = orthonormal_basis(block, solution)
    return Covariates(Q, w, xp.stack(factors, 1), df, centered, solution.amplification)


def responses_of(solution: Solution, block: Block) -> Responses:
    length = xp.sqrt(xp.where(solution.rss > 0, solution.rss, 1)) * solution.scale
    return Responses(
        fitted_rows(block, solution)[1],
        xp.where(solution.rss > 0, length, 0),
        magnification(solution),
        solution.status & FAILED,
    )


def make_base(covariates: Covariates, responses: Responses, *, plain: bool, small: bool) -> Base:
    """From arrays with an axis of groups, and of responses, after the batch axis."""
    models = max(len(covariates.basis), len(responses.residuals))
    _, groups, n, p = covariates.basis.shape
    responses = Responses(*(a.reshape(len(a), groups, -1, *a.shape[2:]) for a in responses))
    Q, w = xp.broadcast_to(covariates.basis, (models, groups, n, p)), covariates.weights[..., None]
    table = xp.concatenate([Q, responses.residuals.mT], -1)
    readers = xp.moveaxis((w * table)[:, :, None] * covariates.factors[..., None], 3, 1)
    rows = xp.pad((xp.sqrt(w) * table).swapaxes(1, 2), ((0, 0), (0, 1), (0, 0), (0, 0)))
    factors = covariates.factors[:, :, None]
    pairs = None if plain else w.mT[:, :, None] * factors * factors.swapaxes(2, 3)
    none: Any = None
    digits = to_digits(readers.reshape(models, n, -1)) if small else None
    covariates, responses = covariates._replace(basis=none), responses._replace(residuals=none)
    return Base(readers, rows, pairs, covariates, responses, digits)


def find_gaps(values: Array, mask: Array | None) -> Any:
    """Where a candidate is masked or NaN. None if it cannot be."""
    if values.dtype.kind in "iub":
        return mask
    return xp.isnan(values) if mask is None else xp.isnan(values) | mask


def _lost(base: Base, p: int, gaps: Array, places: Array | None) -> tuple[Array, Array, Array]:
    """Sums over the gaps of Q[Q e] `(b, g, p, p + r)`, of e² `(b, g, r)` and of rows `(b, g)`.

    `places (b, steps, size)` lists the gaps in order, and is filled up with n.
    """
    used = (base.covariates.weights > 0).astype(float)
    if places is None:
        rows, gaps = base.rows[:, :-1], gaps.astype(float)
        return (
            ops.einsum("bn,bngi,bngj->bgij", gaps, rows[..., :p], rows),
            ops.einsum("bn,bngr->bgr", gaps, rows[..., p:] ** 2),
            ops.einsum("bn,bgn->bg", gaps, used),
        )
    used = xp.pad(used.mT, ((0, 0), (0, 1), (0, 0)))

    def part(step: Any) -> tuple[Array, Array, Array]:
        index = ops.window_at(places, step, 1, 1)[:, 0]
        at = (0 if len(base.rows) == 1 else xp.arange(len(base.rows))[:, None]), index
        rows = base.rows[at].swapaxes(1, 2)
        if ops.FUSES:  # as a single sum, this took longer than all the rest
            squares: Array = xp.add(*ops.sums([half * half for half in xp.split(rows, 2, 2)], 2))
        else:
            squares = xp.vecdot(rows.mT, rows.mT)
        left = base.rows[..., :p][at].swapaxes(1, 2)
        return ops.einsum("bgsi,bgsj->bgij", left, rows), squares[..., p:], used[at].sum(1)

    if places.shape[1] == 1:
        return part(0)
    steps = xp.sum(xp.any(places[..., 0] < gaps.shape[1], 0), dtype=np.int32)
    return ops.accumulate(part, xp.maximum(steps, 1), xp.add, base, places)


def scan_quickly(
    values: Array, mask: Array | None, places: Array | None, base: Base, *, omit: bool
) -> tuple[PairTests, Array]:
    """The tests `(b, k)` of the candidates `values (b, n)`, and which of them to trust."""
    covariates, responses = base.covariates, base.responses
    w, factors = covariates.weights, covariates.factors
    p, c = base.rows.shape[-1] - responses.length.shape[-1], factors.shape[2]
    gaps = find_gaps(values, mask) if omit else None
    origin = _origin(values, mask, xp.all(covariates.centered, -1))
    cross, squares, spoilt = _sums(values, mask, origin, base, omit)
    constant = squares[..., 0, :1] == 0
    if values.dtype.kind == "f":  # whose squares may underflow
        constant = constant & (cross[:, :, 0] == 0).all(-1, keepdims=True)
    Qg, ge, ee = cross[..., :p], cross[..., p:], 1.0 * (responses.length > 0)
    df, failures = covariates.df, responses.failures
    stretch: Array = xp.ones((1, 1))
    if spoilt is not None:
        failures = failures | flag(spoilt[..., None], Status.NON_FINITE)
    settled = failures != 0
    if gaps is not None:
        products, lost, count = _lost(base, p, gaps, places)
        inverse, pivots = whitener((xp.eye(p) - products[..., :p]).reshape(-1, p, p))
        inverse = inverse.reshape(*products.shape[:2], p, p)
        stretch = total(inverse * inverse, -1).max(-1)
        stretch = xp.where((pivots > 0).all(-1).reshape(stretch.shape), stretch, xp.inf)
        Qg = ops.einsum("bgij,bgcj->bgci", inverse, Qg)
        Qe = ops.einsum("bgij,bgjr->bgir", inverse, products[..., p:])
        ge, ee = ge + ops.einsum("bgci,bgir->bgcr", Qg, Qe), ee - lost - total(Qe * Qe, -2)
        df = df - count.astype(np.int32)
        empty = (count == (w > 0).sum(-1))[..., None]
        # The row that spoils a response may be among the gaps.
        settled = xp.where(responses.failures != 0, (failures == Status.NO_ROWS.value), settled)
        settled, failures = settled | empty, xp.where(empty, Status.NO_ROWS.value, failures)

    gg = squares - ops.einsum("bgci,bgdi->bgcd", Qg, Qg)
    # What the rounding of the data, and of these sums, is relative to.
    raw = xp.diagonal(squares, axis1=2, axis2=3)
    stored = raw + origin[..., None] ** 2 * xp.sum(w[:, :, None] * factors * factors, -1)
    noise = (4 * rank_tolerance() * (1 + p * covariates.amplification[..., None])) ** 2
    floors = KEPT * raw + 2 * noise * stored + 1e-260
    clear = (stretch < STRETCH)[..., None]
    floor = KEPT + (4 * p * rank_tolerance() * responses.magnification) ** 2
    pivot, own_floor, along = gg[..., 0, :1], floors[..., :1], ge[:, :, 0]
    for j in range(c):
        clear = clear & (pivot > own_floor) & (pivot < 1e260)
        reciprocal = 1 / xp.where(pivot > 1e-260, pivot, 1)
        slope = along * reciprocal
        ee, floor = ee - slope * along, floor + slope * slope * own_floor
        if j + 1 < c:
            share = gg[..., 0, 1:] * reciprocal
            pivot, along = gg[..., 1, 1:] - share * gg[..., 0, 1:], ge[:, :, 1] - share * along
            own_floor = floors[..., 1:] + share * share * own_floor

    df, perfect = df[..., None], responses.length == 0
    estimable = (failures == 0) & ~constant
    error = xp.sqrt(xp.where(ee > 0, ee, 1) * (reciprocal / xp.maximum(df, 1)))
    tested = estimable & (df > 0)
    described = xp.where(constant, Status.RANK_DEFICIENT.value, flag(perfect, Status.PERFECT_FIT))
    tests = PairTests(
        xp.where(estimable, slope * responses.length, xp.nan),
        xp.where(tested, error * responses.length, xp.nan),
        xp.where(tested & ~perfect, slope / error, xp.nan),
        df,
        xp.where(failures != 0, failures, described),
    )
    accurate = constant | (clear & (df > 0) & (perfect | (ee > floor)))
    *fields, trusted = xp.broadcast_arrays(*tests, settled | (accurate & (failures == 0)))
    return PairTests(*(a.reshape(len(a), -1) for a in fields)), trusted.reshape(len(trusted), -1)


def _origin(values: Array, mask: Array | None, centered: Array) -> Array:
    """`(b, 1)`: an early value of each candidate, to take off it where that changes no slope."""
    first = values[:, :8].astype(float)
    known = xp.isfinite(first) if mask is None else xp.isfinite(first) & ~mask[:, :8]
    first = ops.fold("maximum", xp.where(known, first, -xp.inf), -1)
    return xp.where(centered, finite(first), 0)[:, None]


def _sums(values: Array, mask: Any, origin: Array, base: Base, omit: bool) -> Any:
    """The one pass over candidates less their origins.

    It gives their products with the readers `(b, g, c, p + r)` and with themselves `(b, g, c, c)`,
    and whether a value that is not finite remains in use `(b, g)`, or None.
    """
    n, small, readers = values.shape[1], values.dtype.kind in "iub", base.readers

    def part(values: Array, mask: Any, origin: Array) -> tuple[Array, Array, Any]:
        if small:  # bytes, on which arithmetic is quicker
            g = values.astype(np.int16) - origin.astype(np.int16)
            g, bad = g if mask is None else g * ~mask, None if omit else mask
            g = g.astype(np.int32 if ops.FUSES and n <= 1 << 15 else float)
        else:
            known = xp.isfinite(values) if mask is None else xp.isfinite(values) & ~mask
            whole = not ops.FUSES and known.all()
            g = values - origin if whole else xp.where(known, values - origin, 0)
            bad = ~known & ~find_gaps(values, mask) if omit else ~known
        if base.pairs is not None:
            squares = ops.einsum("bn,bgcdn->bgcd", (g * g).astype(float), base.pairs)
        elif g.dtype == np.int32:  # XLA would store the terms of a single sum, but not of two
            squares = xp.add(*ops.sums([g * g - g, g])).astype(float).reshape(-1, 1, 1, 1)
        else:
            squares = (xp.sum(g * g, -1) if ops.FUSES else xp.vecdot(g, g)).reshape(-1, 1, 1, 1)
        if ops.FUSES and base.digits is not None and len(readers) == 1:
            filled = values if mask is None else xp.where(mask, origin.astype(values.dtype), values)
            cross = times_digits(filled, origin, base.digits)
        elif not ops.FUSES and len(readers) == 1 and few and len(g) % few == 0:
            cross = g.reshape(-1, few, n) @ readers.reshape(n, -1)
        else:
            cross = ops.einsum("bn,bngcj->bgcj", xp.asarray(g, float), readers)
        spoilt = None if bad is None else (bad[:, None] & used).any(-1)
        return cross.reshape(-1, *readers.shape[2:]), squares, spoilt

    used, few = base.covariates.weights > 0, min(SMALL // readers[0].size // 8 * 8, 32)
    if ops.FUSES or len(readers) > 1 or (mask is not None and len(mask) != len(values)):
        return part(values, mask, origin)
    step = 96 * max(1, CACHED // (96 * n)) if few else max(32, CACHED // n)
    runs = (slice(start, start + step) for start in range(0, len(values), step))
    parts = [part(values[run], None if mask is None else mask[run], origin[run]) for run in runs]
    return [None if a[0] is None else xp.concatenate(a) for a in zip(*parts, strict=True)]
