"""The wild bootstrap-t, without refitting.

Unit g has the score s = Qᵀe and the share S = QᵀQ, over its own rows. Weights v on the units'
residuals move the effects by d = Σ v·s, and leave the scores v·s − S·d, whose products are the meat
of the resample's sandwich. Multiplied out, those are matrix products with the table of weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, Operand, ops, tile_bytes, xp
from hatrix._inference.numerics import positive
from hatrix._inference.rows import leverages
from hatrix._kernel import Block, length, total, trailing, whitener
from hatrix._resampling import shuffles
from hatrix._resampling.units import add_up

FEW = 12
"""Up to this many units have too few patterns of signs, and get Webb's six weights."""

HUGE = 1e15
"""The t of a resample that is fitted perfectly."""

_RIDGE = 1e-8  # above the rounding in S, so that I − S can be inverted beside fixed effects


class Scores(NamedTuple):
    """Of G units, with those in use first. Directions `(b, m, p)` are unit vectors or 0."""

    plain: Array
    """`(b, G, p)`: s."""
    deleted: Array
    """`(b, G, p)`: (I − S)⁻¹s, from the residuals of the fit without the unit."""
    shares: Array
    """`(b, G, m, p)`: S times each direction."""
    seen: Array
    """`(b, m)`: False where one unit alone determines a part, whose error no residual shows."""
    units: Array
    """`(b,)`: the units in use."""


def tables(key: Array, reps: range, slots: int) -> Operand:
    """The weights for few units, and for any number."""
    units = Operand(np.arange(slots, dtype=np.int32))
    few = shuffles.table(shuffles.signed_thirds, key, reps, units.map(lambda a: a[:FEW]))
    return Operand((few.value, shuffles.table(shuffles.signs, key, reps, units).value))


def unit_scores(
    block: Block, Q: Array, e: Array, directions: Array, codes: Array | None, slots: int
) -> Scores:
    """From the `whitened` rows."""
    plain, p = add_up(Q * e[..., None], codes, slots), Q.shape[-1]
    if codes is None:
        leverage, pinned = leverages(block._replace(weights=None), Q)
        deleted = plain * xp.where(pinned, 0, 1 / positive(1 - leverage))[..., None]
        readers = ops.einsum("bnp,bmp->bnm", Q, directions)
        shares, unseen = readers[..., None] * Q[:, :, None], pinned[..., None] * xp.abs(readers)
    else:
        S = add_up(Q[..., None] * Q[:, :, None], codes, slots)
        half = whitener(((1 + _RIDGE) * xp.eye(p) - S).reshape(-1, p, p))[0].reshape(S.shape)
        inverse = ops.einsum("bgki,bgkj->bgij", half, half)
        deleted = ops.einsum("bgij,bgj->bgi", inverse, plain)
        shares = ops.einsum("bgij,bmj->bgmi", S, directions)
        # The ridge times the inverse is 1 on what the unit alone determines, and near 0 elsewhere.
        alone = ops.einsum("bgij,bgjk->bgik", inverse, inverse) * _RIDGE**2
        unseen = length(ops.einsum("bgij,bmj->bgmi", alone, directions))
    present, parts = add_up(block.ones(), codes, slots) > 0, [plain, deleted, shares]
    if block.weights is not None:
        order = xp.argsort(~present, -1, stable=True)
        parts = [xp.take_along_axis(a, trailing(order, a.ndim), 1) for a in parts]
    return Scores(parts[0], parts[1], parts[2], unseen.max(1) <= 1e-6, present.sum(-1))


def wald(along: Array, meat: Array) -> tuple[Array, Array]:
    """alongᵀ·meat⁻¹·along over the last axes, and whether the meat stands out from rounding."""
    k, noise = along.shape[-1], 1e-24  # beside a residual sum of squares of 1
    if k == 1:
        return along[..., 0] ** 2 / xp.maximum(meat[..., 0, 0], noise), meat[..., 0, 0] > noise
    whiten, pivots = whitener(meat.reshape(-1, k, k))
    white = total(whiten.reshape(meat.shape) * along[..., None, :], -1)
    return total(white * white, -1), xp.all(pivots > noise, -1).reshape(meat.shape[:-2])


def padding(basis: Array) -> Array:
    """What makes the meat of a `basis (..., k, p)` regular in its rows of zeros."""
    return xp.eye(basis.shape[-2]) * xp.all(basis == 0, -1)[..., None]


def six_point(scores: Array, shares: Array, basis: Array, table: Array) -> Array:
    """`resampled` with the weights ±√½, ±1 and ±√1½, for a table of `signed_thirds`."""
    weights = xp.sign(table) * xp.sqrt(xp.abs(table).astype(float) / 2)
    return resampled(scores[:, :FEW], shares[:, :FEW], basis, weights)


def by_count(
    count: Array, slots: int, few: Callable[[], Array], many: Callable[[], Array]
) -> Array:
    """For each model, the result that suits its number of units."""
    if slots <= FEW:
        return few()
    found, are_few = many(), count <= FEW
    mixed = trailing(are_few, found.ndim)
    return ops.cond(are_few.any(), lambda: xp.where(mixed, few(), found), lambda: found)


def resampled(scores: Array, shares: Array, basis: Array, table: Array) -> Array:
    """`(b, reps, t)`: the Wald statistics of a `basis (b, t, k, p)`, huge without a meat."""
    (_, t, k, p), G = basis.shape, scores.shape[1]
    tests = basis.swapaxes(0, 1), xp.moveaxis(shares.reshape(-1, G, t, k, p), 2, 0)
    columns = ops.once(scores.mT)

    def step(_: None, rows: Array, real: Array) -> tuple[None, Array]:
        v = rows.astype(float)
        d = ops.einsum("bpg,brg->bpr", columns, v)

        def test(_: None, own: tuple[Array, Array]) -> tuple[None, Array]:
            basis, shares = own
            along = ops.einsum("bkp,bpg->bkg", basis, columns)
            squares = along[:, :, None] * along[:, None]
            if table.dtype == np.int8:  # signs, whose squares are 1
                meat = squares.sum(-1, keepdims=True)
            else:
                meat = ops.einsum("bklg,brg->bklr", squares, v * v)
            # The rest of the meat is dᵀ·(cross·v) and its transpose, as d is itself linear in v.
            outer = ops.einsum("bgkp,bglq->bklpq", shares, shares) / 2
            cross = ops.einsum("bklpq,bqg->bklpg", outer, columns)
            cross = cross - along[:, :, None, None] * xp.moveaxis(shares, 1, -1)[:, None]
            half = total(ops.einsum("bklpg,brg->bklpr", cross, v) * d[:, None, None], -2)
            meat = meat + half + half.swapaxes(1, 2) + padding(basis)[..., None]
            found, known = wald(ops.einsum("bkp,bpr->bkr", basis, d).mT, xp.moveaxis(meat, -1, 1))
            return None, xp.where(known, found, HUGE**2)

        return None, xp.moveaxis(ops.scan(test, None, tests)[1], 0, -1)

    # Each run makes `cross` anew, so it may be as long as keeps its own arrays about that large.
    each = len(scores) * k * k * p
    least = max(min(2 * G, 2 * each // len(table), 256), 1)
    numbers = min(len(table) * G + each, tile_bytes() // (32 * least))
    return shuffles.in_runs(step, None, table, numbers)[1]
