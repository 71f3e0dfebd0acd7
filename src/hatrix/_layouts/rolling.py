"""Windows that slide along the rows.

Cut the rows into stretches as long as the window. Each window is then a tail of one stretch and a
head of the next, so its sums are one backward and one forward cumulative sum. Nothing is ever
subtracted, and the cost does not depend on the window. Sums are taken about the first row of the
later stretch, which is in every window that ends there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from hatrix._execution import Array, Operand, compiles_in, evaluate, ops, redo, run, within, xp
from hatrix._kernel import (
    Block,
    Digest,
    Moments,
    Rows,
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
    solve_carefully,
    solve_digest,
    solve_moments,
    symmetric,
    trailing,
)
from hatrix._layouts.problem import Problem
from hatrix._layouts.tables import LongTable
from hatrix._layouts.windows import cut, over_windows, window_tangent

REREAD = 1024  # a hard window of up to this many rows is read again; a longer one is digested

Keep: TypeAlias = Callable[[Solution], Any]


def _whole(solution: Solution) -> Solution:
    return solution


def solve_rolling(
    problem: Problem, window: int, first: int, min_rows: int, min_norm: bool, keep: Keep = _whole
) -> Operand:
    """`(..., n)` solutions, for a window of at most n.

    The `first` window that counts ends at that row, and each needs `min_rows` rows in use. Storing
    a solution takes about as long as finding it, so a caller that needs no derivative may give a
    tile function of the solutions, and `keep` only its results.
    """
    options = {"window": window, "first": first, "min_rows": min_rows, "keep": keep}
    solved = evaluate(
        _solve, window_tangent, *problem.rows, omit=problem.omit, min_norm=min_norm, **options
    )
    return Operand(solved, len(problem.batch) + 1, problem.dtype)


def _solve(
    *rows: Operand, window: int, first: int, min_rows: int, omit: bool, keep: Keep, **_: bool
) -> Any:
    batch = np.broadcast_shapes(*(operand.batch for operand in rows))
    (n, p), ndim = rows[0].value.shape[-2:], len(batch)
    end = np.arange(1, n + -n % window + 1, dtype=np.int32)
    count = np.minimum(end, window)
    count[: first - 1] = count[n:] = 0
    stretches = _stretches(rows, window, ndim), Operand(count.reshape(-1, window), 1)
    options: dict[str, Any] = {"omit": omit, "keep": keep, "scratch": window * (p + 3) ** 2}
    solved, trusted = run(_quick, *stretches, min_rows=min_rows, **options)

    if window > REREAD:
        short = stretches[1].value <= REREAD
        held = Operand((solved, trusted | short), ndim + 1)
        solved = redo(_digested, solved, (trusted | short).all(-1), stretches[0], held, **options)
        trusted = trusted | ~short

    def flatten(leaf: Array) -> Array:
        return leaf.reshape(*batch, len(end), *leaf.shape[ndim + 2 :])

    table = LongTable(rows, batch, end - count, count, min(window, REREAD), omit)
    solved = table.redo_carefully(jax.tree.map(flatten, solved), flatten(trusted), _carefully(keep))
    return jax.tree.map(lambda leaf: leaf[(slice(None),) * ndim + (slice(n),)], solved)


@functools.cache  # so that its compiled code is found again
def _carefully(keep: Keep) -> Callable[[Rows], Any]:
    return lambda rows: keep(solve_carefully(rows))


def _stretches(rows: Sequence[Operand], window: int, ndim: int) -> Operand:
    X, y, weights, offset = (operand.aligned(ndim) for operand in rows)
    if weights.value is None:  # so that the padding has weight 0
        weights = Operand(np.ones(X.value.shape[-2], bool)).aligned(ndim)
    cast = [a.widened() for a in (X, y, weights, offset)]
    pairs = [(None, None) if a is None else cut(a, ndim, window) for a in cast]
    return Operand(tuple(zip(*pairs, strict=True)), ndim + 1)


@compiles_in(2)  # measured at 1.5 to 2.5 s for 2 to 4 columns
def _quick(stretches: Any, count: Array, *, min_rows: int, omit: bool, keep: Keep) -> Any:
    blocks = [read_block(*rows, omit=omit) for rows in stretches]
    models = np.broadcast_shapes((blocks[0].models,), count.shape[:1])[0]
    blocks = jax.tree.map(lambda a: xp.broadcast_to(a, (models, *a.shape[1:])), blocks)
    # A stretch with no row in use leaves the origin at 0, which is as valid as any.
    x_origin, y_origin = blocks[1].origin()
    origin = finite(xp.concatenate([x_origin, y_origin[None]]))
    rows = [_columns(block, origin) for block in blocks]
    solve = functools.partial(_from_sums, min_rows=min_rows, keep=keep)
    return over_windows(_terms, solve, rows, origin, count > 0)


def _columns(block: Block, origin: Array) -> tuple[Array, Array | None, Array]:
    """`(k, b, m)` each: [1, X, y] about the origin, the weights, and what else windows sum."""
    ones, (non_finite, invalid) = block.ones(), row_failures(block)
    columns = xp.concatenate([xp.moveaxis(block.X, -1, 0), block.y[None]])
    table = xp.concatenate([ones[None], xp.where(ones > 0, columns - origin[..., None], 0)])
    if block.weights is None or block.weights.dtype == bool:
        return table, None, non_finite[None].astype(ones.dtype)
    logs = xp.log(xp.where(ones > 0, block.weights, 1))
    return table, block.weights[None], xp.stack([non_finite, invalid, ones, logs], dtype=ones.dtype)


def _terms(table: Array, weights: Array | None, others: Array) -> Array:
    """The lower triangle of each row's cross-products, followed by the `others`."""
    left, right = np.tril_indices(len(table))
    weighted = table if weights is None else weights * table
    return xp.concatenate([weighted[left] * table[right], others])


def _from_sums(sums: Array, origin: Array, due: Array, *, min_rows: int, keep: Keep) -> Any:
    pairs = [(i, j) for i in range(len(origin) + 1) for j in range(i + 1)]
    products, (non_finite, *others) = symmetric(sums, pairs), sums[len(pairs) :]
    invalid, nobs, logs = others or (xp.zeros_like(sums[0]), sums[0], xp.zeros_like(sums[0]))
    nobs, due = nobs.astype(np.int32), due & (nobs >= min_rows)
    found = Moments(Totals(nobs, products[0, 0], logs), products[0, 1:], products[1:, 1:])
    origin = xp.broadcast_to(origin, found.sums.shape)
    solved, trusted = solve_moments(found, origin[:-1], origin[-1], span=256)
    failures = flag(non_finite > 0, Status.NON_FINITE) | flag(invalid > 0, Status.INVALID_WEIGHTS)
    failures = xp.where(due, failures, np.int32(Status.NO_ROWS))
    solved = fail(solved._replace(nobs=xp.where(due, nobs, 0)), failures)
    return keep(solved), trusted | (failures != 0)


def _digested(stretches: Any, held: tuple[Any, Array], *, omit: bool, keep: Keep) -> Any:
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
    solved = within(lambda digest: keep(solve_digest(digest)), windows)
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
