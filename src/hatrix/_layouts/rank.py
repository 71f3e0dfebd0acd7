"""The rank of the dummies D of some factors, in memory that is linear in the rows.

Each factor adds its levels, less what it shares with the factors before it. What it shares with one
is spanned by the dummies of their connected sets of levels. Those sets are factors in turn, whose
rows are its levels. What it shares only with several together, as cohort does with age and period,
is counted by drawing null vectors of D until they show nothing new.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._layouts.effects import Dummies, make_dummies
from hatrix._layouts.factors import Levels

CLEAR, DOUBTFUL = 1e-3, 1e-5
"""Of a draw's length along a new null vector, which is about 1. The solver errs by less."""


def dummy_rank(dummies: Dummies) -> Array:
    """`(b,)`. It is too large only if the draws do not converge, or find no more room."""
    rank: Any = 0
    if len(dummies.codes) > 2:
        rank, dummies = _without_lone_rows(dummies)
    rank = rank + sum(xp.sum(total > 0, -1, dtype=np.int32) for total in dummies.totals)
    for j, total in enumerate(dummies.totals[1:], 1):
        counts, names = zip(*(_connected(dummies, [i], j) for i in range(j)), strict=True)
        if j == 1:
            rank = rank - counts[0]
            continue
        known = make_dummies(total > 0, *names, counts=(total.shape[-1],) * j)
        so_far = Dummies(dummies.codes[: j + 1], dummies.weights, dummies.totals[: j + 1], None)
        rank = rank - dummy_rank(known) - _hidden(so_far, known)
    return xp.asarray(rank)


def _without_lone_rows(dummies: Dummies) -> tuple[Array, Dummies]:
    """A row that is alone in a level adds 1 to the rank of the others, whose weights become 1."""

    def peel(state: tuple) -> tuple:
        count, used, _ = state
        alone = (f.at_rows(f.sums(1.0 * used) == 1) for f in dummies.factors)
        lone = used & functools.reduce(xp.logical_or, alone)
        return count + 1, used & ~lone, lone.any()

    start = dummies.weighted(xp.ones(dummies.codes[0].shape)) > 0
    start = functools.reduce(xp.logical_and, (codes >= 0 for codes in dummies.codes), start)
    state = np.int32(0), start, start.any()
    used = ops.while_loop(lambda state: (state[0] < 64) & state[2], peel, state)[1]
    counts = tuple(factor.size for factor in dummies.factors)
    rest = make_dummies(used, *dummies.codes, counts=counts)
    return xp.sum(start & ~used, -1, dtype=np.int32), rest


def _connected(dummies: Dummies, others: Sequence[int], j: int) -> tuple[Array, Array]:
    """How many sets the levels of factor j form when `others` join them, and the set of each.

    A set takes the name of its last level.
    """
    own, present = dummies.factors[j], dummies.totals[j] > 0
    index = xp.arange(own.size, dtype=np.int32)

    def through(source: Levels, target: Levels, names: Array) -> Array:
        rows = source.at_rows(names)
        rows = rows if dummies.weights is None else xp.where(dummies.weights > 0, rows, 0)
        return ops.level_maxima(rows, target.codes, target.size)

    def count(names: Array) -> Array:
        return xp.sum(present & (names == index), -1, dtype=np.int32)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = names = state[0]
        for other in (dummies.factors[i] for i in others):
            new = xp.maximum(new, through(other, own, through(own, other, new)))
        # A level passes the news to the one it is named after, so that long chains take few steps.
        new = xp.maximum(new, ops.level_maxima(new, names, own.size))
        new = ops.fori_loop(0, 4, lambda _, a: ops.level_values(a, a), new)
        return new, xp.any(new != names) & xp.any(count(new) > 1)

    models = max(len(total) for total in dummies.totals)
    start = xp.broadcast_to(index, (models, own.size))
    names = ops.while_loop(lambda state: state[1], step, (start, present.any()))[0]
    # Once a single set is left the search stops, before all its levels have heard.
    return count(names), xp.where(count(names)[:, None] > 1, names, 0)


def _hidden(dummies: Dummies, known: Dummies) -> Array:
    """`(b,)`: the dimension of the last factor's part in D's null vectors, beyond what is `known`.

    Any effects less those that the solver finds for their fit are a null vector. The connected
    parts of the data have null vectors of their own, so one draw can show a new one in each.
    """
    j, totals = len(dummies.codes) - 1, dummies.totals[-1]
    levels, present = totals.shape[-1], totals > 0
    parts = Levels(_connected(dummies, range(j), j)[1], levels)
    room = min(levels, max(32, (1 << 22) // levels))
    known = Dummies(known.codes, totals, tuple(known.sums(totals)), None)

    def dot(one: Array, two: Array) -> Array:
        return parts.at_rows(parts.sums(totals * one * two))

    def draw(state: tuple) -> tuple:
        turn, basis, count, doubts = state
        effects = [
            scattered(total.shape[-1], turn * (j + 1) + k) / xp.sqrt(xp.maximum(total, 1))
            for k, total in enumerate(dummies.totals)
        ]
        found, solved = dummies.effects(dummies.sums(dummies.weighted(dummies.at_rows(effects))))
        v = effects[-1] - found[-1]
        shared, explained = known.effects(known.sums(totals * v), levels)
        v = xp.where(present & (solved & explained)[:, None], v - known.at_rows(shared), 0)

        def take_out(k: Array, v: Array) -> Array:
            return v - dot(v, u := ops.row_at(basis, k)) * u

        v = ops.fori_loop(0, turn, take_out, v)
        size = xp.sqrt(dot(v, v))
        new = xp.where(size > CLEAR, v / xp.maximum(size, CLEAR), 0)
        added = xp.sum(parts.sums(new * new) > 0, -1, dtype=np.int32)
        doubts = xp.where(added.any(), 0, xp.where(xp.any(size > DOUBTFUL), doubts + 1, 3))
        return turn + 1, ops.with_row(basis, turn, new), count + added, doubts.astype(np.int32)

    models, zero = len(parts.codes), np.int32(0)
    start = zero, xp.zeros((room, models, levels)), xp.zeros(models, np.int32), zero
    return ops.while_loop(lambda state: (state[0] < room) & (state[3] < 3), draw, start)[2]


def scattered(size: int, seed: Array | int) -> Array:
    """`(1, size)`: numbers without a pattern."""
    return xp.sin(xp.sqrt(seed + math.e) * (np.pi + xp.arange(size)) ** 2)[None]
