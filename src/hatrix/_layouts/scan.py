"""Scans: each candidate column in turn beside shared covariates, for many responses."""

import math
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    Operand,
    data,
    evaluate,
    is_traced,
    namespace,
    redo,
    round_up,
    run,
    thread_pool,
    xp,
)
from hatrix._kernel import FAILED, DenseRows, Status, flag, read_block, solve_carefully
from hatrix._layouts.candidates import PairTests, find_gaps, scan_quickly
from hatrix._layouts.problem import Problem
from hatrix._layouts.scan_derivative import scan_tangent

LONG = 1 << 15  # past this many rows a tile may leave the cache, so as to hold enough candidates


def gaps_as_weights(problem: Problem) -> Problem:
    """The same models, with weight 0 for what they omit. Models with equal gaps share weights."""
    if not problem.omit:
        return problem
    X, y, weights, offset = (a.value for a in problem.rows)
    arrays = namespace(problem.rows)
    gaps = arrays.isnan(X).any(-1)
    for values in (y, weights, offset):
        if values is not None:
            gaps = arrays.logical_or(*arrays.broadcast_arrays(gaps, arrays.isnan(values)))
    if not is_traced(gaps) and gaps.size:
        if not gaps.any():
            return problem._replace(omit=False)
        first = gaps[(0,) * (gaps.ndim - 1)]
        gaps = first if (np.asarray(gaps) == np.asarray(first)).all() else gaps
    if weights is None or weights.dtype == bool:
        kept = data(~gaps if weights is None else arrays.where(gaps, False, weights), 1)
    else:
        kept = data(arrays.where(gaps, 0, weights), 1, problem.dtype)
    return problem._replace(weights=kept, omit=False)


def list_gaps(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray | None:
    """`(m, steps, size)`: the rows that each candidate lacks, then n. None if there are none."""
    (m, n), step = values.shape, max(1, (1 << 20) // max(values.shape[1], 1))
    if mask is None and values.dtype.kind in "iub":
        return None

    def find(start: int) -> np.ndarray:
        part = slice(start, start + step)
        if values.dtype.kind in "iub" and mask is not None:
            return np.flatnonzero(mask[part]) + start * n
        gaps = np.isnan(values[part])
        return np.flatnonzero(gaps if mask is None else gaps | mask[part]) + start * n

    found = np.concatenate([np.zeros(0, int), *thread_pool.map(find, range(0, m, step))])
    if not found.size:
        return None
    edges = np.searchsorted(found, n * np.arange(m + 1))
    counts = np.diff(edges)
    # One step serves nearly every candidate. Few distinct shapes mean few compiled programs.
    usual = np.quantile(counts, 0.999)
    size = min(4 * -(-int(counts.max() if counts.max() < 1.5 * usual else usual + 1) // 4), 128)
    steps = round_up(-(-int(counts.max()) // size))
    places = np.full((m, steps * size), n, np.int32)
    shifts = np.repeat(np.arange(m) * steps * size - edges[:-1], counts)
    places.ravel()[np.arange(found.size) + shifts] = found - np.repeat(n * np.arange(m), counts)
    return places.reshape(m, steps, size)


def solve_scan(
    values: Array, mask: Any, base: list[Operand], problem: Problem, omit: bool, interaction: bool
) -> PairTests:
    """The tests `(m, k)` of candidates `(m, n)`, given a problem's solutions and `Base`."""
    places = None
    if omit and not is_traced(values):
        places = list_gaps(np.asarray(values), mask)
        omit = places is not None
    small = values.dtype.kind in "iub" and values.dtype.itemsize == 1  # these hold no NaN
    candidates = Operand(values[:, None], 2, problem.dtype, real=not small)
    masked, listed = (ABSENT if a is None else Operand(a[:, None], 2) for a in (mask, places))
    operands = *problem.rows, candidates, masked, *base, listed
    return evaluate(_scan, scan_tangent, *operands, omit=omit, interaction=interaction)


def _scan(*operands: Operand, omit: bool, interaction: bool) -> PairTests:
    *rows, values, mask, _, base, places = operands
    (n, p), numbers = rows[0].value.shape[-2:], math.prod(base.value.rows.shape[-2:])
    scratch = (20 if omit else 4) * numbers + (0 if n < LONG else max(LONG, n // 8) - n)
    found = run(scan_quickly, values, mask, places, base, scratch=scratch, omit=omit)
    tests, trusted = jax.tree.map(lambda a: a[..., 0, :], found)
    options = {"scratch": 4 * (n + p) * (p + 5), "omit": omit, "interaction": interaction}
    return redo(_carefully, tests, trusted, values, mask, *rows, **options)


def _carefully(
    values: Array, mask: Any, X: Array, *rows: Any, omit: bool, interaction: bool
) -> PairTests:
    """Pairs with a design of their own, whose last column is tested."""
    values = values.astype(float) if mask is None else xp.where(mask, xp.nan, values.astype(float))
    models = max(len(a) for a in (values, X, *rows) if a is not None)
    added = [values, values * X[..., -1]] if interaction else [values]
    parts = X, xp.stack(xp.broadcast_arrays(*added), -1)
    design = xp.concatenate([xp.broadcast_to(a, (models, *a.shape[1:])) for a in parts], -1)
    block = read_block(design, *rows)
    if omit:
        kept, weights = ~find_gaps(values, None), block.weights
        weights = kept if weights is None else xp.where(kept, weights, xp.zeros_like(weights))
        block = block._replace(weights=weights)
    solution = solve_carefully(DenseRows(lambda: block, X.shape[1]))
    df, aliased = solution.df_resid, solution.aliased[:, -1]
    estimate = xp.where(aliased, xp.nan, solution.coef[:, -1])
    error = xp.sqrt(solution.rss / df) * solution.scale * xp.abs(solution.inverse[:, -1, -1])
    error = xp.where((df > 0) & ~aliased, error, xp.nan)
    status = solution.status & (FAILED | Status.SATURATED.value | Status.PERFECT_FIT.value)
    status = xp.where(aliased, flag(aliased, Status.RANK_DEFICIENT), status)
    return PairTests(estimate, error, xp.where(error > 0, estimate / error, xp.nan), df, status)
