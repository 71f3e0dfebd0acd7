"""Scans: one candidate column at a time beside shared covariates, for many responses."""

import math
from collections.abc import Callable, Iterator
from typing import Any, overload

import jax
import numpy as np

from hatrix._distributions import t_critical, t_log_pvalue, t_pvalue
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    common,
    concrete,
    data,
    execute,
    is_traced,
    lazy,
    namespace,
    on_cpu,
    ops,
    precision_of,
    prepare,
    progress_bar,
    require_memory,
    rounded,
    same_rows,
)
from hatrix._inference.numerics import only
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import Status
from hatrix._layouts import NanPolicy, Problem, design, read_problem, solve
from hatrix._layouts.candidates import covariates_of, make_base, responses_of
from hatrix._layouts.scan import gaps_as_weights, solve_scan

PAIRS = 1 << 22  # the most that are worked on at a time,
VALUES = 1 << 26  # the most values of candidates,
COLUMNS = 512  # and the most columns that those are multiplied with


class Scan(Result):
    """The t test of every pair. Each attribute is `(..., m)`, and NaN where it is undefined."""

    estimate: Array
    stderr: Array
    tvalue: Array
    _df: Array
    status: Array
    """`Status` flags, which say why a pair has no test. `RANK_DEFICIENT` is of the candidate."""

    _batched_like = "status", 0

    @lazy
    def pvalue(self) -> Array:
        """Two-sided, and computed when it is first asked for."""
        return self._apply(_tail, self.tvalue, log=False)

    @lazy
    def log_pvalue(self) -> Array:
        """The natural logarithm of `pvalue`, finite where that underflows."""
        return self._apply(_tail, self.tvalue, log=True)

    @lazy
    def df(self) -> Array:
        """The degrees of freedom of each test."""
        return self._apply(_df, self.estimate)

    @lazy
    def estimable(self) -> Array:
        """Whether the pair has an estimate."""
        return ~namespace(self.estimate).isnan(self.estimate)

    def _apply(self, function: Callable, values: Array, **options: bool) -> Array:
        arrays = namespace(values).broadcast_arrays(values, self._df)
        operands = data(arrays[0].ravel(), 0, values.dtype), data(arrays[1].ravel(), 0)
        return execute(function, *operands, **options).reshape(arrays[0].shape)


def _tail(tvalue: Array, df: Array, *, log: bool) -> Array:
    return (t_log_pvalue if log else t_pvalue)(tvalue, ops.alike(df))


def _df(estimate: Array, df: Array) -> Array:
    return only(estimate == estimate, df)


class ScanHits(Result):
    """The pairs that passed a scan's threshold. Each field but `untested` is `(hits,)`."""

    response: Array
    """The position in the flattened batch of `y`."""
    candidate: Array
    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array
    df: Array
    untested: Array = common()
    """`(m,)`: for how many responses each candidate has no test, as when it is constant."""


@overload
def ols_scan(
    candidates: ArrayLike,
    y: ArrayLike,
    covariates: ArrayLike,
    *,
    interaction: ArrayLike | None = ...,
    weights: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    nan_policy: NanPolicy = ...,
    axis: int = ...,
    max_pvalue: None = ...,
) -> Scan: ...
@overload
def ols_scan(
    candidates: ArrayLike,
    y: ArrayLike,
    covariates: ArrayLike,
    *,
    interaction: ArrayLike | None = ...,
    weights: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    nan_policy: NanPolicy = ...,
    axis: int = ...,
    max_pvalue: float,
) -> ScanHits: ...
def ols_scan(
    candidates: ArrayLike,
    y: ArrayLike,
    covariates: ArrayLike,
    *,
    interaction: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    max_pvalue: float | None = None,
) -> Scan | ScanHits:
    """Each candidate's coefficient beside the covariates, for each response: `(..., m)` t tests.

    Args:
        candidates: `(m, n)`, of any real dtype, with gaps as NaN or under a mask. They are cast a
            tile at a time.
        y: `(..., n)`.
        covariates: `(n, p)`, of any rank. No intercept is added.
        interaction: `(n,)`. Test each candidate's product with this, beside both of its factors.
        weights: `(..., n)` precision weights or a boolean mask.
        offset: `(..., n)`, a known part of the mean.
        nan_policy: As in `ols`. With `"omit"`, each pair drops its own incomplete rows.
        axis: The observation axis of `y`, and of weights or an offset that are laid out like it.
        max_pvalue: Keep only the pairs with a p-value up to this, as `ScanHits`. Memory then
            follows the hits. A gap that is not omitted is an error, as is a traced input.

    Examples:
        >>> import hatrix as hx
        >>> G, y = [[0, 1, 2, 3, float("nan"), 5]], [1, 3, 2, 5, 4, 7]
        >>> scan = hx.ols_scan(G, y, [[1]] * 6, nan_policy="omit")
        >>> scan.estimate.round(4), scan.pvalue.round(4)
        (array([1.1757]), array([0.0179]))
    """
    same_rows(axis, X=covariates, y=y, weights=weights, offset=offset, interaction=interaction)
    same_rows(-1, X=covariates, interaction=interaction, candidates=candidates)
    X = _with_interaction(*as_arrays(covariates=covariates, interaction=interaction))
    G, mask = _read_candidates(candidates, len(X))
    problem = gaps_as_weights(read_problem(X, y, weights, offset, nan_policy, axis))
    floats = [G] if G.dtype.kind not in "iub" else []
    dtype = precision_of(*(a.value for a in problem.rows), *floats)
    batch, k, m = problem.batch, math.prod(problem.batch), len(G)
    problem = _flattened(problem.in_precision(dtype))
    blocks = _blocks(G, mask, problem, nan_policy, interaction is not None)
    if max_pvalue is not None:
        if not 0 < max_pvalue <= 1:
            raise ValueError(f"max_pvalue must be above 0 and at most 1, but got {max_pvalue!r}.")
        hits = _hits(blocks, m, dtype, float(max_pvalue), nan_policy == "omit")
        return jax.tree.map(namespace(G, problem.rows).asarray, hits)
    remedy = "Pass max_pvalue to keep only the pairs past a threshold."
    require_memory(k * m * (8 + 6 * dtype.itemsize), f"The tests of {k * m:,} pairs", remedy)
    arrays, table = namespace(G, problem.rows), dict[int, list[Scan]]()
    for first, _, block in blocks:
        table.setdefault(first, []).append(block)
    if not table:
        return Scan(*(arrays.zeros((*batch, m), t) for t in [dtype] * 3 + [np.int32] * 2))

    def joined(parts: list[Scan], axis: int) -> Scan:
        return jax.tree.map(lambda *a: arrays.concatenate(a, axis) if a[1:] else a[0], *parts)

    whole = joined([joined(row, 1) for row in table.values()], 0)
    return jax.tree.map(lambda a: a.reshape(*batch, m), whole)


def _with_interaction(X: Array, z: Array | None) -> Array:
    n, _ = design(X, "covariates")
    if X.ndim != 2 or not n:
        raise ValueError(f"covariates must have shape (n, p), with rows, but got {X.shape}.")
    if z is None:
        return X
    if z.shape != (n,):
        raise ValueError(
            f"interaction must have shape ({n},), one value for each row, but got {z.shape}."
        )
    dtype = precision_of(X, z)
    return namespace(X, z).concatenate([X.astype(dtype), z.astype(dtype)[:, None]], 1)


def _read_candidates(candidates: ArrayLike, n: int) -> tuple[Array, np.ndarray | None]:
    """Masked integers stay integers."""
    mask = None
    if isinstance(candidates, np.ma.MaskedArray) and candidates.dtype != object:
        mask = None if candidates.mask is np.ma.nomask else np.ma.getmaskarray(candidates)
        candidates = candidates.data
    (G,) = as_arrays(candidates=candidates)
    if G is None or G.ndim != 2 or G.shape[1] != n:
        raise ValueError(
            f"candidates must have shape (m, {n}), a row for each candidate, but got "
            f"{np.shape(G)}. Transpose a matrix of columns."
        )
    return G, mask


def _flattened(problem: Problem) -> Problem:
    """With one batch axis. Only weights and an offset may be shared."""
    batch, n = problem.batch, problem.shape[0]

    def flat(rows: Operand, shareable: bool = True) -> Operand:
        if shareable and math.prod(rows.batch) == 1:
            return rows.map(lambda a: a.reshape(n), 0)
        return rows.map(lambda a: namespace(a).broadcast_to(a, (*batch, n)).reshape(-1, n), 1)

    return Problem(problem.X, flat(problem.y, False), flat(problem.weights), flat(problem.offset))


def _part(rows: Operand, part: slice) -> Operand:
    return rows.map(lambda a: a[part]) if rows.ndim else rows


def _base(problem: Problem, interaction: bool, dtype: np.dtype) -> list[Operand]:
    problem = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, problem)
    solved = solve(problem)
    groups = slice(None if problem.weights.ndim else 1)
    designs = _part(solved, groups), Problem(problem.X, weights=problem.weights)
    covariates = prepare_on_rows(covariates_of, *designs, interaction=interaction)
    responses = prepare_on_rows(responses_of, solved, problem)
    parts = (a.holding(a.value, 0) for a in (covariates, responses))
    weights = problem.weights.value
    # Digits round a column by its largest entry, which weights or a factor could make too coarse.
    even = not interaction and (weights is None or weights.dtype == bool)
    plain, small = (
        even and weights is None,
        even and dtype.itemsize == 1 and dtype.kind in "iub" and on_cpu(),
    )
    return [solved, prepare(make_base, *parts, plain=plain, small=small)]


def _blocks(
    G: Array, mask: Any, problem: Problem, nan_policy: NanPolicy, interaction: bool
) -> Iterator[tuple[int, int, Scan]]:
    """The scan in blocks, each with its first response and candidate."""
    (n, p), (k,), m = problem.shape, problem.batch, len(G)
    height = max(1, COLUMNS // (p + 1 if problem.weights.ndim else 1))
    width = max(64, PAIRS // min(height, max(k, 1)))
    if nan_policy != "propagate":
        width = min(width, max(64, VALUES // n))
    if is_traced(G, problem.rows):
        height, width = max(k, 1), max(m, 1)
    with progress_bar(k * m, "pairs") as advance:
        for first in range(0, k, height):
            X, y, weights, offset = (_part(a, slice(first, first + height)) for a in problem.rows)
            rows = Problem(X, y, weights, offset)
            base = _base(rows, interaction, G.dtype)
            for start in range(0, m, width):
                part = slice(start, start + width)
                values, masked = G[part], None if mask is None else mask[part]
                tests = solve_scan(values, masked, base, rows, nan_policy == "omit", interaction)
                block = Scan(*(rounded(a, problem.dtype).T for a in tests))
                if nan_policy == "raise":
                    _refuse_gaps(values, masked, block, start)
                yield first, start, block
                advance(block.status.size)


def _refuse_gaps(values: Array, mask: Any, block: Scan, start: int) -> None:
    status = concrete(block.status, 'nan_policy="raise"', 'Under jit, use "propagate".')
    for j in np.flatnonzero((status & Status.NON_FINITE.value).any(0)):
        if np.isnan(np.asarray(values[j])).any() or (mask is not None and mask[j].any()):
            raise ValueError(
                f"candidates holds NaN or a masked value, first in candidate {start + j}. Pass "
                'nan_policy="omit" to drop the incomplete rows of each pair.'
            )


def _hits(
    blocks: Iterator[tuple[int, int, Scan]], m: int, dtype: np.dtype, level: float, omit: bool
) -> ScanHits:
    untested, none, empty = np.zeros(m, np.int32), np.zeros(0, np.int32), np.zeros(0, dtype)
    parts: list[Any] = [(none, none, Scan(empty, empty, empty, none, none))]
    for first, start, found in blocks:
        block = jax.tree.map(lambda a: concrete(a, "max_pvalue", "Leave it out under jit."), found)
        spoilt = block.status & (Status.NON_FINITE | Status.INVALID_WEIGHTS).value
        if not omit and spoilt.any():
            which, candidate = np.argwhere(spoilt)[0]
            raise ValueError(
                f"Response {first + which} and candidate {start + candidate} have no test, which "
                "max_pvalue would hide: a value is missing or infinite, or a weight is invalid. "
                'Pass nan_policy="omit" to drop the incomplete rows of each pair.'
            )
        untested[start : start + block.shape[1]] += np.isnan(block.tvalue).sum(0, np.int32)
        # The most df give the lowest bar, and only what passes that needs a p-value.
        most = np.array(max(block._df.max(), 1), float)
        bar = execute(t_critical, data(np.array(level), 0), data(most, 0))
        which, candidate = past = np.nonzero(np.abs(block.tvalue) >= 0.999 * bar)
        near = block[past]
        kept = near.pvalue <= level
        parts.append((first + which[kept], start + candidate[kept], near[kept]))
    which, candidate, tests = jax.tree.map(lambda *a: np.concatenate(a), *parts)
    order = np.lexsort((candidate, which))
    names = "estimate", "stderr", "tvalue", "pvalue", "log_pvalue", "df"
    fields: Any = [which, candidate, *(getattr(tests, name) for name in names)]
    return ScanHits(*[a[order] for a in fields] + [untested])
