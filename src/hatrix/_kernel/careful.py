"""The solver for every model that the quick one declines, and the one place that decides rank.

Cross-products square the condition number, so one pass resolves columns only to half the digits.
Each further pass forms the combinations found so far from the rows themselves, in extra precision,
and orthogonalises those, until every column is either well separated or down to rounding.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._execution import einsum, fused_sums
from hatrix._kernel.columns import diagonal, times
from hatrix._kernel.eliminate import eliminate
from hatrix._kernel.exact import accurate_product, exact_terms
from hatrix._kernel.limits import (
    coef_yardstick,
    epsilon,
    error_tolerance,
    pivot_noise,
    rank_tolerance,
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
    vectors: jax.Array  # (q, q, b): row j takes out of column j what the earlier ones explain
    squares: jax.Array  # (q, b): the squared length of what is left
    explained: jax.Array  # (q, b): whether that is only rounding
    lengths: jax.Array  # (q, b): the length of each column itself
    effects: jax.Array  # (p, b), not yet divided by the roots of `squares`
    done: jax.Array  # (b,)


def solve_carefully(rows: Rows, digested: Totals | None = None) -> Solution:
    """Solve any models. Rows that only stand for others come with the totals of those."""
    units, status = find_units(rows)
    mean, totals = response_mean(rows, units)
    tolerance = rank_tolerance(mean.dtype)
    if digested is not None:
        totals, tolerance = digested, tolerance * DIGEST_SLACK
    state = _orthogonalize(rows, units, mean, tolerance)
    p = len(state.effects)

    aliased, perfect = state.explained[:p], state.explained[RESPONSE]
    terms = _terms(state.vectors, state.lengths)
    norms = jnp.where(aliased, 0, 1 / jnp.sqrt(state.squares[:p]))
    vectors = state.vectors[:p, :p]
    live = vectors * norms[:, None]
    rss = jnp.where(perfect, 0, state.squares[RESPONSE])
    effects = state.effects * norms
    mss = jnp.sum(effects * effects, 0)
    constant = perfect & (mss <= (2 * tolerance * state.lengths[RESPONSE]) ** 2)
    condition = jnp.max(terms[:p] * norms, 0)
    coef = _polish(rows, units, state, live, rss, totals.nobs, condition)

    # A term that adds only rounding to a null vector would steer the minimum-norm solution.
    matters = jnp.abs(vectors) * state.lengths[None, :p] >= tolerance * terms[:p, None]
    x_units = units.columns[None, :p] * units.root
    null = scale_null_vectors(jnp.where(matters, vectors, 0), terms[:p], x_units)
    inverse = jnp.where(aliased[:, None], null, live / x_units)
    coef = jnp.where(aliased, 0, coef * units.columns[-1] / units.columns[:p])

    held = jnp.isfinite(inverse).all((0, 1)) & jnp.isfinite(coef).all(0)
    return finish(
        Solution(
            inverse=inverse.swapaxes(0, 1),
            aliased=aliased,
            centered=state.explained[CONSTANT],
            coef=coef,
            effects=jnp.where(constant, 0, effects),
            rss=rss,
            mss=jnp.where(constant, 0, mss),
            scale=units.columns[-1] * units.root,
            nobs=totals.nobs,
            log_weight=totals.log_weight,
            status=status | flag(units.usable & ~(state.done & held), Status.ACCURACY_LOST),
        )
    )


def _terms(vectors: jax.Array, lengths: jax.Array) -> jax.Array:
    """The summed lengths of each combination's terms, to which their rounding is relative."""
    return jnp.sum(jnp.abs(vectors) * lengths[None], 1)


def _gram(
    block: Block, units: Units, mean: jax.Array, vectors: jax.Array, first: jax.Array
) -> jax.Array:
    block = rescale(block, units)
    ones = block.ones()
    about = block.y - mean[0][:, None] * ones - mean[1][:, None] * ones
    extra = jnp.stack(jnp.broadcast_arrays(ones, block.y, about), -1)
    table = jnp.concatenate([block.X, extra], -1)
    bound = jnp.ones((1, table.shape[-1]), table.dtype)
    combined = lax.cond(
        first.all(),
        lambda: table,
        lambda: accurate_product(table, jnp.moveaxis(vectors, -1, 0), bound),
    )
    return einsum("bmi,bmj->ijb", block.weighted(combined), combined)


def _orthogonalize(rows: Rows, units: Units, mean: jax.Array, tolerance: float) -> _State:
    p, dtype = len(units.columns) - 1, mean.dtype
    q = p + 3
    index = jnp.arange(q)[:, None]
    identity = jnp.eye(q, dtype=dtype)[..., None]

    def one_pass(loop: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
        count, old = loop
        first, centered = count == 0, old.explained[CONSTANT]
        baseline = jnp.where(centered, mean, 0)
        gram = rows.sum(_gram, units, baseline, old.vectors, jnp.full_like(old.done, first))
        squares = diagonal(gram)
        lengths = jnp.where(first, jnp.sqrt(squares), old.lengths)

        def floor(vectors: jax.Array) -> jax.Array:
            # The slack for a column that was explained keeps a borderline one from flipping.
            return (tolerance * _terms(vectors, lengths)) ** 2 * jnp.where(old.explained, 2, 1)

        found = eliminate(gram, squares, p, floor(old.vectors))
        vectors = einsum("ijb,jkb->ikb", found.vectors, old.vectors)
        left = jnp.maximum(found.pivots, 0)
        explained = left + pivot_noise(dtype) * found.cancelled <= floor(vectors)
        resolved = (found.cancelled <= SEPARATED * left) & (~found.skipped | (index >= p))
        settled = jnp.where(explained, found.skipped, resolved)
        done = settled[:BASELINE].all(0) & (explained[CONSTANT] == centered)

        # No column may lean on an aliased one, and the last stays as it is.
        aliased = explained & (index < p)
        vectors = jnp.where(aliased[None] | (index[:, None] == q - 1), identity, vectors)
        explained = explained.at[CONSTANT].set(explained[CONSTANT] | ~settled[CONSTANT])
        new = _State(vectors, left, explained, lengths, found.cross[:p, BASELINE], done)
        return count + 1, jax.tree.map(lambda a, b: jnp.where(old.done, a, b), old, new)

    zeros = jnp.zeros_like(mean[0]) + jnp.zeros((q, 1), dtype)
    guess = (index == p) | (zeros != 0)  # most designs span the constant
    start = _State(identity + zeros[None], zeros, guess, zeros, zeros[:p], ~units.usable)
    return lax.while_loop(
        lambda loop: (loop[0] < MAX_PASSES) & ~loop[1].done.all(), one_pass, (jnp.int32(0), start)
    )[1]


def _polish(
    rows: Rows,
    units: Units,
    state: _State,
    live: jax.Array,
    rss: jax.Array,
    nobs: jax.Array,
    condition: jax.Array,
) -> jax.Array:
    """The coefficients, after a step of refinement in twice the precision where that helps.

    So far they are exact to rounding in Qᵀe, which shows only if they are far below their standard
    errors. The step removes that error, but brings one of ε²κ times the terms of Xβ.
    """
    p, dtype = len(live), live.dtype
    coef, length = -state.vectors[RESPONSE, :p], jnp.sqrt(rss)
    reach = length * jnp.sqrt(jnp.sum(live * live, 0))
    yardstick = coef_yardstick(coef, reach / jnp.sqrt(nobs.astype(dtype)), condition)
    rough = sum_error(dtype, rows.span) * reach > error_tolerance(dtype) / 64 * yardstick
    terms = _terms(state.vectors, state.lengths)[RESPONSE]
    wanted = rough.any(0) & (epsilon(dtype) * condition * terms < length)

    def step() -> jax.Array:
        high, low = rows.sum(_score, units, coef, 2 * state.lengths[:p] * length)
        return jnp.where(wanted, coef + times(live, times(live, high + low, 1), 0), coef)

    return lax.cond(wanted.any(), step, lambda: coef)


def _score(block: Block, units: Units, coef: jax.Array, bound: jax.Array) -> list[jax.Array]:
    """XᵀW(y − Xβ) in twice the precision, as high and low parts that add up over blocks."""
    block = rescale(block, units)
    table = jnp.concatenate([block.X, block.y[..., None]], -1)
    vector = jnp.concatenate([-coef, jnp.ones_like(coef[:1])]).T[:, None]
    terms = 2 * jnp.abs(vector).sum(-1, keepdims=True)
    high, low = fused_sums(exact_terms(table, vector, terms))
    if block.weights is not None and block.weights.dtype != bool:
        high, rest = exact_terms(block.weights, high, jnp.abs(block.weights * high))
        low = rest + block.weights * low
    # Move all that fits into the high part, so that rounding the low part's products is harmless.
    total = high + low
    low = (high - total) + low
    high, rest = exact_terms(block.X, total[..., None], bound.T[:, None])
    return [part.T for part in fused_sums([high, rest + block.X * low[..., None]], 1)]
