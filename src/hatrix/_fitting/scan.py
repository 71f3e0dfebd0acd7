"""Scans: one candidate column at a time beside shared covariates, for many responses.

By the Frisch–Waugh–Lovell theorem, a candidate's coefficient is that of the response's residuals on
the candidate's. The kernel solves for both as responses of the shared design, so a candidate that
the covariates explain is found by its one rank rule.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions import t_critical
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    concrete,
    data,
    execute,
    namespace,
    precision_of,
    progress_bar,
    require_memory,
)
from hatrix._inference.linear import Contrast, t_tests
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import Block, Solution, finite, fitted_rows, rank_tolerance
from hatrix._layouts import solve
from hatrix._layouts.problem import design, response

SLAB = 1 << 22  # pairs that are held at a time, when only some are kept


class ScanHits(NamedTuple):
    """The pairs that passed a scan's threshold. Each field is `(hits,)`."""

    response: Array
    """The position in the flattened batch of `y`."""
    candidate: Array
    estimate: Array
    stderr: Array
    tvalue: Array
    pvalue: Array
    log_pvalue: Array


def ols_scan(
    candidates: ArrayLike,
    y: ArrayLike,
    covariates: ArrayLike,
    *,
    max_pvalue: float | None = None,
    axis: int = -1,
) -> Contrast | ScanHits:
    """Each candidate's coefficient beside the covariates, for each response: `(..., m)` t tests.

    Args:
        candidates: `(m, n)`, of any real dtype. They are cast a tile at a time.
        y: `(..., n)`.
        covariates: `(n, p)`, of any rank. No intercept is added.
        max_pvalue: Keep only the pairs with a p-value up to this, as `ScanHits`. Memory then
            follows the hits. This needs inputs that are not traced.
        axis: The observation axis of `y`.

    A candidate that the covariates explain is not estimable, nor is a pair that holds a NaN.
    """
    G, y, X = as_arrays(candidates=candidates, y=y, covariates=covariates)
    n, _ = design(X, "covariates")
    if X.ndim != 2 or not n:
        raise ValueError(f"covariates must have shape (n, p), with rows, but got {X.shape}.")
    if G is None or G.ndim != 2 or G.shape[1] != n:
        raise ValueError(
            f"candidates must have shape (m, {n}), a row for each candidate, but got "
            f"{np.shape(G)}. Transpose a matrix of columns."
        )
    y, dtype = response(y, n, axis), precision_of(y, X, G if G.dtype.kind == "f" else None)
    shape, k = (*y.shape[:-1], len(G)), math.prod(y.shape[:-1])
    shared, responses = data(X, 2, dtype), data(y.reshape(k, n), 1, dtype)
    prepared = Operand(execute(_prepare, Operand(solve(shared, responses), 1), shared, responses))

    def scan(rows: Array) -> tuple[Array, Array, Array]:
        """Estimates and standard errors `(k, m)`, and the df."""
        columns = data(rows, 1, dtype)
        solved = Operand(solve(shared, columns), 1)
        found = execute(_pairs, solved, shared, columns, prepared, scratch=min(32 * k, 1 << 17))
        return found[0].T, found[1].T, found[2][:1].reshape(-1, 1)

    if max_pvalue is not None:
        return _hits(scan, G, k, max_pvalue)
    remedy = "Pass max_pvalue to keep only the pairs past a threshold."
    require_memory(8 * k * len(G) * dtype.itemsize, f"The tests of {k * len(G):,} pairs", remedy)
    estimate, stderr, df = scan(G)
    pairs = (data(a.reshape(-1), 0) for a in (estimate, stderr))
    tests = execute(t_tests, *pairs, data(df.reshape(-1), 0), scratch=256)
    return jax.tree.map(lambda a: a.reshape(shape), tests)


def _prepare(solution: Solution, X: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each response's residuals at length 1, and that length, NaN if the response failed."""
    residuals = fitted_rows(Block(X, y, None), solution)[1]
    unit = jnp.sqrt(positive(solution.rss))
    return residuals / unit[:, None], only(~solution.failed, root(solution.rss) * solution.scale)


def _pairs(solution: Solution, X: jax.Array, G: jax.Array, prepared: Any) -> tuple[jax.Array, ...]:
    responses, lengths = (a[0] for a in prepared)
    unit = jnp.sqrt(positive(solution.rss))[:, None]
    size = unit * solution.scale[:, None]
    df = solution.nobs - jnp.sum(~solution.aliased, -1, dtype=jnp.int32) - 1
    # The responses' residuals already ignore the covariates. The shift spares them a large mean.
    shifted = finite(G - jnp.where(solution.centered[:, None], G[:, :1], 0))
    rough = einsum("bn,kn->bk", shifted, responses) / size

    def exactly() -> tuple[jax.Array, jax.Array]:
        own = fitted_rows(Block(X, G, None), solution)[1] / unit

        def against(response: jax.Array) -> tuple[jax.Array, jax.Array]:
            r = einsum("bn,n->b", own, response)
            return r, jnp.sum((response[None] - r[:, None] * own) ** 2, -1)

        r, left = lax.map(against, responses)
        return jnp.where(doubtful, r.T, rough), jnp.where(doubtful, left.T, 1 - rough * rough)

    # Either the covariates or the response can all but explain a candidate, and then this cancels.
    estimable = (solution.rss > 0)[:, None] & ~jnp.isnan(lengths)[None]
    explained = (solution.mss > 1e6 * solution.rss)[:, None]
    doubtful = estimable & (explained | (rough * rough > 0.999))
    r, left = lax.cond(doubtful.any(), exactly, lambda: (rough, 1 - rough * rough))
    left = jnp.where(left > (4 * rank_tolerance(left.dtype)) ** 2, left, 0)
    ratio = finite(lengths)[None] / size
    stderr = ratio * root(left / positive(df)[:, None])
    return only(estimable, r * ratio), only(estimable & (df > 0)[:, None], stderr), df


def _hits(scan: Any, G: Array, k: int, max_pvalue: float) -> ScanHits:
    if not 0 < max_pvalue <= 1:
        raise ValueError(f"max_pvalue must be above 0 and at most 1, but got {max_pvalue!r}.")
    step, parts = max(64, SLAB // max(k, 1)), []
    with progress_bar(len(G), "candidates") as advance:
        for first in range(0, max(len(G), 1), step):
            found = scan(G[first : first + step])
            estimate, stderr, df = (
                concrete(a, "max_pvalue", "Leave it out under jit.") for a in found
            )
            limit = execute(t_critical, data(np.array(float(max_pvalue)), 0), data(df, 0))
            past = (np.abs(estimate) >= 0.999 * limit * stderr) & (stderr > 0)
            which, candidate = np.nonzero(past)
            parts.append(
                (which, candidate + first, estimate[past], stderr[past], df[0].repeat(len(which)))
            )
            advance(estimate.shape[1])
    which, candidate, *pairs = map(np.concatenate, zip(*parts, strict=True))
    tests = execute(t_tests, *(data(a, 0) for a in pairs), scratch=256)
    order = np.lexsort((candidate, which))
    kept = order[tests.pvalue[order] <= max_pvalue]
    return ScanHits(*(namespace(found).asarray(a[kept]) for a in (which, candidate, *tests[:-1])))
