"""The solver for every model that the quick one declines, and the one place that decides rank.

Cross-products square the condition number, so one pass resolves columns only to half the digits.
Each further pass forms the combinations found so far from the rows themselves, in extra precision,
and orthogonalises those, until every column is either well separated or down to rounding.
"""

from typing import NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, ops, precision, xp
from hatrix._kernel.columns import diagonal, times
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import accurate_product, exact_terms
from hatrix._kernel.limits import (
    EPSILON,
    EXACT_RANK_TOLERANCE,
    PIVOT_NOISE,
    TOLERANCE,
    coef_size,
    sum_error,
)
from hatrix._kernel.moments import Totals
from hatrix._kernel.rows import Block, Rows
from hatrix._kernel.scaling import Units, find_units, rescale, response_mean
from hatrix._kernel.solution import Solution, Status, finish, flag, scale_null_vectors

MAX_PASSES = 16  # 2 or 3 are usual, and designs at the limit of the precision have taken 6
SEPARATED = 32  # a column is resolved when its squared length shrinks by less than this in a pass
DIGEST_SLACK = 4  # digests are rounded more often than the rows that they stand for

# After X come three columns that eliminate nothing: the constant, y, and y about its baseline.
CONSTANT, RESPONSE, BASELINE = -3, -2, -1


class _State(NamedTuple):
    vectors: Array  # (q, q, b): row j takes out of column j what the earlier ones explain
    squares: Array  # (q, b): the squared length of what is left
    explained: Array  # (q, b): whether that is only rounding
    lengths: Array  # (q, b): the length of each column itself
    effects: Array  # (p, b), not yet divided by the roots of `squares`
    done: Array  # (b,)


def solve_carefully(rows: Rows, digested: Totals | None = None) -> Solution:
    """Solve any models. Rows that only stand for others come with the totals of those."""
    units, status = find_units(rows)
    mean, totals = response_mean(rows, units)
    exact = xp.full_like(units.noise[:1], EXACT_RANK_TOLERANCE)
    noise = xp.concatenate([units.noise[:-1], exact, units.noise[-1:], units.noise[-1:]])
    if digested is not None:
        totals, noise = digested, noise * DIGEST_SLACK
    state = _orthogonalize(rows, units, mean, noise)
    p = len(state.effects)

    aliased, perfect = state.explained[:p], state.explained[RESPONSE]
    terms = _terms(state.vectors, state.lengths)
    norms = xp.where(aliased, 0, 1 / xp.sqrt(state.squares[:p]))
    vectors = state.vectors[:p, :p]
    live = vectors * norms[:, None]
    rss = xp.where(perfect, 0, state.squares[RESPONSE])
    effects = state.effects * norms
    mss = xp.sum(effects * effects, 0)
    constant = perfect & (mss <= (2 * noise[RESPONSE] * state.lengths[RESPONSE]) ** 2)
    condition = xp.max(terms[:p] * norms, 0)
    coef = _polish(rows, units, state, live, rss, totals.nobs, condition)

    # A term that adds only rounding to a null vector would steer the minimum-norm solution.
    matters = (
        xp.abs(vectors) * state.lengths[None, :p]
        >= _terms(state.vectors, state.lengths * noise)[:p, None]
    )
    x_units = units.columns[None, :p] * units.root
    null = scale_null_vectors(xp.where(matters, vectors, 0), terms[:p], x_units)
    inverse = xp.where(aliased[:, None], null, live / x_units)
    coef = xp.where(aliased, 0, coef * units.columns[-1] / units.columns[:p])

    largest = np.finfo(precision()).max
    held = (xp.abs(inverse) <= largest).all((0, 1)) & (xp.abs(coef) <= largest).all(0)
    return finish(
        Solution(
            inverse=inverse.swapaxes(0, 1),
            aliased=aliased,
            centered=state.explained[CONSTANT],
            amplification=condition,
            coef=coef,
            effects=xp.where(constant, 0, effects),
            baseline=xp.where(state.explained[CONSTANT], mean.sum(0) * state.lengths[CONSTANT], 0),
            rss=rss,
            mss=xp.where(constant, 0, mss),
            scale=units.columns[-1] * units.root,
            nobs=totals.nobs,
            log_weight=totals.log_weight,
            status=status | flag(units.usable & ~(state.done & held), Status.ACCURACY_LOST),
        )
    )


def _terms(vectors: Array, lengths: Array) -> Array:
    """The summed lengths of each combination's terms, to which their rounding is relative."""
    return xp.sum(xp.abs(vectors) * lengths[None], 1)


def _gram(block: Block, units: Units, mean: Array, vectors: Array, first: Array) -> Array:
    block = rescale(block, units)
    ones = block.ones()
    about = block.y - mean[0][:, None] * ones - mean[1][:, None] * ones
    extra = xp.stack(xp.broadcast_arrays(ones, block.y, about), -1)
    table = xp.concatenate([block.X, extra], -1)
    bound = xp.ones((1, table.shape[-1]), table.dtype)
    combined = ops.cond(
        first.all(),
        lambda: table,
        lambda: accurate_product(table, xp.moveaxis(vectors, -1, 0), bound),
    )
    return ops.einsum("bmi,bmj->ijb", block.weighted(combined), combined)


def _orthogonalize(rows: Rows, units: Units, mean: Array, noise: Array) -> _State:
    p, dtype = len(units.columns) - 1, mean.dtype
    q = p + 3
    index = xp.arange(q)[:, None]
    identity = xp.eye(q, dtype=dtype)[..., None]

    def one_pass(loop: tuple[Array, _State]) -> tuple[Array, _State]:
        count, old = loop
        first, centered = count == 0, old.explained[CONSTANT]
        baseline = xp.where(centered, mean, 0)
        gram = rows.sum(_gram, units, baseline, old.vectors, xp.full_like(old.done, first))
        squares = diagonal(gram)
        lengths = xp.where(first, xp.sqrt(squares), old.lengths)

        def floor(vectors: Array) -> Array:
            # The slack for a column that was explained keeps a borderline one from flipping.
            return _terms(vectors, lengths * noise) ** 2 * xp.where(old.explained, 2, 1)

        found = eliminate(gram, squares, p, floor(old.vectors))
        vectors = ops.einsum("ijb,jkb->ikb", found.vectors, old.vectors)
        left = xp.maximum(found.pivots, 0)
        explained = left + PIVOT_NOISE * found.cancelled <= floor(vectors)
        resolved = (found.cancelled <= SEPARATED * left) & (~found.skipped | (index >= p))
        settled = xp.where(explained, found.skipped, resolved)
        done = settled[:BASELINE].all(0) & (explained[CONSTANT] == centered)

        # No column may lean on an aliased one, and the last stays as it is. One that did, as it
        # may if this pass is the first to see the aliasing, must be made orthogonal again.
        aliased = explained & (index < p)
        done = done & ~(aliased[None] & (vectors != identity))[:BASELINE].any((0, 1))
        vectors = xp.where(aliased[None] | (index[:, None] == q - 1), identity, vectors)
        explained = explained | ((index == q + CONSTANT) & ~settled)
        new = _State(vectors, left, explained, lengths, found.cross()[:p, BASELINE], done)
        return count + 1, jax.tree.map(lambda a, b: xp.where(old.done, a, b), old, new)

    zeros = xp.zeros_like(mean[0]) + xp.zeros((q, 1), dtype)
    guess = (index == p) | (zeros != 0)  # most designs span the constant
    start = _State(identity + zeros[None], zeros, guess, zeros, zeros[:p], ~units.usable)
    return ops.while_loop(
        lambda loop: (loop[0] < MAX_PASSES) & ~loop[1].done.all(), one_pass, (xp.int32(0), start)
    )[1]


def _polish(
    rows: Rows,
    units: Units,
    state: _State,
    live: Array,
    rss: Array,
    nobs: Array,
    condition: Array,
) -> Array:
    """The coefficients, after a step of refinement in twice the precision where that helps.

    So far they are exact to rounding in Qᵀe, which shows only if they are far below their standard
    errors. The step removes that error, but brings one of ε²κ times the terms of Xβ.
    """
    p = len(live)
    coef, length = -state.vectors[RESPONSE, :p], xp.sqrt(rss)
    reach = length * xp.sqrt(xp.sum(live * live, 0))
    size = coef_size(coef, reach / xp.sqrt(nobs), condition)
    rough = sum_error(rows.span) * reach > TOLERANCE / 64 * size
    terms = _terms(state.vectors, state.lengths)[RESPONSE]
    wanted = rough.any(0) & (EPSILON * condition * terms < length)

    def step() -> Array:
        high, low = rows.sum(_score, units, coef, 2 * state.lengths[:p] * length)
        return xp.where(wanted, coef + times(live, times(live, high + low, 1), 0), coef)

    return ops.cond(wanted.any(), step, lambda: coef)


def _score(block: Block, units: Units, coef: Array, bound: Array) -> list[Array]:
    """XᵀW(y − Xβ) in twice the precision, as high and low parts that add up over blocks."""
    block = rescale(block, units)
    table = xp.concatenate([block.X, block.y[..., None]], -1)
    vector = xp.concatenate([-coef, xp.ones_like(coef[:1])]).T[:, None]
    terms = 2 * xp.abs(vector).sum(-1, keepdims=True)
    high, low = ops.sums(exact_terms(table, vector, terms))
    if block.weights is not None and block.weights.dtype != bool:
        high, rest = exact_terms(block.weights, high, xp.abs(block.weights * high))
        low = rest + block.weights * low
    # Move all that fits into the high part, so that rounding the low part's products is harmless.
    total = high + low
    low = (high - total) + low
    high, rest = exact_terms(block.X, total[..., None], bound.T[:, None])
    return [part.T for part in ops.sums([high, rest + block.X * low[..., None]], 1)]
