"""Windows that slide along the rows.

Cut the rows into stretches as long as the window. Each window is then a tail of one stretch and a
head of the next, so its sums are one backward and one forward cumulative sum. Nothing is ever
subtracted, and the cost does not depend on the window. Sums are taken about the first row of the
later stretch, which is in every window that ends there.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution import Array, Operand, evaluate, ops, redo, run, within, xp
from hatrix._kernel import (
    Block,
    Digest,
    Moments,
    Solution,
    Status,
    Totals,
    digest_stably,
    fail,
    finite,
    flag,
    merge,
    read_block,
    row_failures,
    solve_digest,
    solve_moments,
    trailing,
)
from hatrix._layouts.problem import Problem
from hatrix._layouts.tables import LongTable
from hatrix._layouts.windows import cut, window_sums, window_tangent

REREAD = 1024  # a hard window of up to this many rows is read again; a longer one is digested


def solve_rolling(
    problem: Problem, window: int, first: int, min_rows: int, min_norm: bool
) -> Operand:
    """`(..., n)` solutions, for a window of at most n.

    The `first` window that counts ends at that row, and each needs `min_rows` rows in use.
    """
    options = {
        "window": window,
        "first": first,
        "min_rows": min_rows,
        "omit": problem.omit,
        "min_norm": min_norm,
    }
    solution = evaluate(_solve, window_tangent, *problem.rows, **options)
    return Operand(solution, solution.status.ndim, problem.dtype)


def _solve(
    *rows: Operand, window: int, first: int, min_rows: int, omit: bool, **_: bool
) -> Solution:
    batch = np.broadcast_shapes(*(operand.batch for operand in rows))
    (n, p), ndim = rows[0].value.shape[-2:], len(batch)
    end = np.arange(1, n + -n % window + 1, dtype=np.int32)
    count = np.where((end >= first) & (end <= n), np.minimum(end, window), 0).astype(np.int32)
    stretches = _stretches(rows, window, ndim), Operand(count.reshape(-1, window), 1)
    options = {"omit": omit, "scratch": 2 * window * (p + 2) ** 2}
    solved, trusted = run(_quick, *stretches, min_rows=min_rows, **options)

    short = stretches[1].value <= REREAD
    if window > REREAD:
        held = Operand((solved, trusted | short), ndim + 1)
        solved = redo(_digested, solved, (trusted | short).all(-1), stretches[0], held, **options)

    def flatten(leaf: Array) -> Array:
        return leaf.reshape(*batch, len(end), *leaf.shape[ndim + 2 :])

    solved, trusted = jax.tree.map(flatten, (solved, trusted | ~short))
    table = LongTable(rows, batch, end - count, count, min(window, REREAD), omit)
    solved = table.redo_carefully(solved, trusted)
    return jax.tree.map(lambda leaf: leaf[(slice(None),) * ndim + (slice(n),)], solved)


def _stretches(rows: Sequence[Operand], window: int, ndim: int) -> Operand:
    X, y, weights, offset = (operand.aligned(ndim) for operand in rows)
    if weights.value is None:  # so that the padding has weight 0
        weights = Operand(np.ones(X.value.shape[-2], bool)).aligned(ndim)
    cast = [a.widened() for a in (X, y, weights, offset)]
    pairs = [(None, None) if a is None else cut(a, ndim, window) for a in cast]
    return Operand(tuple(zip(*pairs, strict=True)), ndim + 1)


def _quick(stretches: Any, count: Array, *, min_rows: int, omit: bool) -> tuple[Solution, Any]:
    blocks = [read_block(*rows, omit=omit) for rows in stretches]
    models = np.broadcast_shapes((blocks[0].models,), count.shape[:1])[0]
    blocks = jax.tree.map(lambda a: xp.broadcast_to(a, (models, *a.shape[1:])), blocks)
    # A stretch with no row in use leaves the origin at 0, which is as valid as any.
    x_origin, y_origin = blocks[1].origin()
    origin = finite(xp.concatenate([x_origin, y_origin[None]]).T[:, None])
    left, right = np.tril_indices(origin.shape[-1] + 1)

    def terms(block: Block) -> tuple[Array, Array]:
        ones = block.ones()
        shifted = block.kept(xp.concatenate([block.X, block.y[..., None]], -1) - origin)
        table = xp.concatenate([ones[..., None], shifted], -1)
        logs = xp.log(xp.where(ones > 0, block.weighted(ones), 1))[..., None]
        products = block.weighted(table)[..., left] * table[..., right]
        counts = xp.stack([ones > 0, *row_failures(block)], -1).astype(xp.int32)
        return xp.concatenate([products, logs], -1), counts

    sums, counts = jax.tree.map(window_sums, *map(terms, blocks))
    windows = Operand((sums, counts, origin, (count > 0) & (counts[..., 0] >= min_rows)), 2)
    return within(_from_sums, windows, scratch=4 * origin.shape[-1] ** 2)


def _from_sums(windows: tuple[Array, ...]) -> tuple[Solution, Array]:
    sums, (nobs, non_finite, invalid), origin, due = (a.T for a in windows)
    size = len(origin) + 1
    index = np.zeros((size, size), np.int32)
    index[np.tril_indices(size)] = np.arange(size * (size + 1) // 2)
    products = sums[np.maximum(index, index.T)]
    found = Moments(Totals(nobs, products[0, 0], sums[-1]), products[0, 1:], products[1:, 1:])
    origin = xp.broadcast_to(origin, found.sums.shape)
    solved, trusted = solve_moments(found, origin[:-1], origin[-1], span=256)
    failures = flag(non_finite > 0, Status.NON_FINITE) | flag(invalid > 0, Status.INVALID_WEIGHTS)
    failures = xp.where(due, failures, np.int32(Status.NO_ROWS))
    return fail(solved._replace(nobs=xp.where(due, nobs, 0)), failures), trusted | (failures != 0)


def _digested(stretches: Any, held: tuple[Solution, Array], *, omit: bool) -> Solution:
    """The same heads and tails, as digests that merge in place of sums that add."""

    def combine(left: Digest, right: Digest) -> Digest:
        pairs = jax.tree.map(lambda a, b: xp.stack([a, b], 2), left, right)
        return within(merge, Operand(pairs, 2))

    def running(rows: Any, reverse: bool) -> Digest:
        block = read_block(*rows, omit=omit)
        shape = held[1].shape

        def singly(a: Array) -> Array:
            return xp.broadcast_to(a, shape + a.shape[2:]).reshape(-1, 1, *a.shape[2:])

        each = digest_stably(jax.tree.map(singly, block))
        each = jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), each)
        return _scan(combine, each, reverse)

    tails = jax.tree.map(
        lambda a: xp.roll(ops.with_row(a, 0, xp.zeros_like(a[:, 0]), 1), -1, 1),
        running(stretches[0], True),
    )
    windows = Operand(combine(tails, running(stretches[1], False)), 2)
    solved = within(solve_digest, windows)
    return jax.tree.map(lambda a, b: xp.where(trailing(held[1], a.ndim), a, b), held[0], solved)


def _scan(combine: Any, parts: Digest, reverse: bool) -> Digest:
    """Running merges along axis 1 by doubling, so that rounding and code stay small."""
    size = parts.nobs.shape[1]
    position = xp.arange(size)[::-1] if reverse else xp.arange(size)

    def double(level: Array, sums: Digest) -> Digest:
        reach = 1 << level

        def earlier(a: Array) -> Array:
            inside = trailing((position >= reach)[None], a.ndim)
            return xp.where(inside, xp.roll(a, -reach if reverse else reach, 1), 0)

        return combine(jax.tree.map(earlier, sums), sums)

    return ops.fori_loop(0, (size - 1).bit_length(), double, parts)
