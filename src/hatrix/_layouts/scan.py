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
    ops,
    redo,
    run,
    thread_pool,
    xp,
)
from hatrix._kernel import FAILED, DenseRows, Status, flag, read_block, solve_carefully
from hatrix._layouts.candidates import PairTests, find_gaps, scan_quickly
from hatrix._layouts.problem import Problem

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
    size = min(8 * (int(np.quantile(counts, 0.999)) // 8 + 1), 128)
    steps = 1 << int((counts.max() - 1) // size).bit_length()
    places = np.full((m, steps * size), n, np.int32)
    shifts = np.repeat(np.arange(m) * steps * size - edges[:-1], counts)
    places.ravel()[np.arange(found.size) + shifts] = found - np.repeat(n * np.arange(m), counts)
    return places.reshape(m, steps, size)


def solve_scan(
    values: Array, mask: Any, base: Operand, problem: Problem, *, omit: bool, interaction: bool
) -> PairTests:
    """The tests `(m, k)` of candidates `(m, n)`, given the `Base` of a problem of batch `(k,)`."""
    places = None
    if omit and not is_traced(values):
        places = list_gaps(np.asarray(values), mask)
        omit = places is not None
    small = values.dtype.kind in "iub" and values.dtype.itemsize == 1  # these hold no NaN
    operands = (
        Operand(values[:, None], 2, problem.dtype, real=not small),
        ABSENT if mask is None else Operand(mask[:, None], 2),
        ABSENT if places is None else Operand(places[:, None], 2),
    )
    options = {"omit": omit, "interaction": interaction}
    return evaluate(_scan, _tangent, *operands, base, *problem.rows, **options)


def _quickly(*operands: Operand, omit: bool) -> tuple[PairTests, Array]:
    n, numbers = operands[0].value.shape[-1], math.prod(operands[3].value.rows.shape[-2:])
    scratch = (40 if omit else 4) * numbers + (0 if n < LONG else max(LONG, n // 8) - n)
    found = run(scan_quickly, *operands, scratch=scratch, omit=omit)
    return jax.tree.map(lambda a: a[..., 0, :], found)


def _scan(*operands: Operand, omit: bool, interaction: bool) -> PairTests:
    tests, trusted = _quickly(*operands[:4], omit=omit)
    rows, (n, p) = (*operands[:2], *operands[4:]), operands[4].value.shape[-2:]
    options = {"omit": omit, "interaction": interaction}
    return redo(_carefully, tests, trusted, *rows, scratch=4 * (n + p) * (p + 5), **options)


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


def _tangent(operands: Any, tangents: Any, tests: PairTests, *, omit: bool, **_: bool) -> PairTests:
    """That of the quick formulas. A loop of unknown length has no reverse, so gaps go unlisted."""
    point, change = ([a[0], a[1], ABSENT, a[3]] for a in (operands, tangents))
    leaves, tree = jax.tree.flatten(point)
    changes = tree.flatten_up_to(change)  # type: ignore[attr-defined]
    moving = {i: change for i, change in enumerate(changes) if change is not None}

    def quickly(moved: dict[int, Array]) -> tuple:
        given = jax.tree.unflatten(tree, [moved.get(i, leaf) for i, leaf in enumerate(leaves)])
        if jax.tree.leaves(tangents[4]):
            # As X moves it may stop spanning a constant, so the candidates must keep their origins.
            base = given[3].value
            never = base.covariates._replace(centered=base.covariates.centered & False)
            given[3] = given[3].holding(base._replace(covariates=never))
        return _quickly(*given, omit=omit)[0][:3]

    found = jax.jvp(quickly, [{i: leaves[i] for i in moving}], [moving])[1]
    defined = (~xp.isnan(ops.stop_gradient(a)) for a in tests[:3])
    estimate, stderr, tvalue = (xp.where(d, t, 0) for d, t in zip(defined, found, strict=True))
    return PairTests(estimate, stderr, tvalue, None, None)
