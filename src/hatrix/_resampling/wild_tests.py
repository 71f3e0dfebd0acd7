"""The wild bootstrap test of a linear hypothesis."""

from hatrix._distributions.draws import Seed, read_reps, read_seed
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Result,
    ops,
    require_memory,
    same_rows,
    xp,
)
from hatrix._inference.batch import Estimates, beside, linear_rows
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import linear_hypothesis, redundancy
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import on_rows
from hatrix._kernel import Block, Solution, Status, flag
from hatrix._layouts import NanPolicy, read_problem, solve
from hatrix._resampling import wild
from hatrix._resampling.units import read_units, whitened


class BootstrapTest(Result):
    """The result of `bootstrap_test`. Each field is `(...)`, and NaN where there is no test."""

    statistic: Array
    """t for one row of L and F for several, with the covariance `"cluster"` or else `"HC1"`."""
    pvalue: Array
    status: Array
    """The `Status` flags of each fit."""


def bootstrap_test(
    X: ArrayLike,
    y: ArrayLike,
    L: ArrayLike,
    reps: int | range = 999,
    clusters: ArrayLike | None = None,
    *,
    value: ArrayLike = 0,
    seed: Seed = 0,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> BootstrapTest:
    """Test Lβ = `value` by the wild bootstrap-t, for errors of unequal variance or in clusters.

    The residuals of the model under the hypothesis get a random sign for each cluster or row. With
    up to 12 of those they get Webb's six weights, and the p-value is no smaller than that from the
    whole model's jackknife residuals: the two err in different designs. The data count as one of
    the resamples. What a single cluster alone determines has no test.

    Args:
        X: `(..., n, p)`, of any rank.
        y: `(..., n)`. All models are resampled alike.
        L: `(p,)` for a two-sided t test, or `(..., k, p)` for one F test.
        reps: How many resamples, or a `range` of them.
        clusters: `(n,)` labels.
        value: `(..., k)`.
        seed: An integer or a JAX key.
        weights: As in `ols`, like `offset`, `nan_policy` and `axis`.

    Examples:
        >>> import numpy as np, hatrix as hx
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 80))
        >>> test = hx.bootstrap_test(hx.add_intercept(x), x + noise, [0, 1], 999, np.arange(80) % 8)
        >>> bool(test.pvalue < 0.01)
        True
    """
    same_rows(axis, X=X, y=y, clusters=clusters)
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    (n, p), solved = problem.shape, solve(problem)
    codes, slots = read_units(clusters, n, "clusters")
    rows = linear_rows(Estimates(Estimate(solved.value), problem.dtype), L, "L")
    if not (k := rows.value.shape[-2]):
        raise ValueError(f"L must have at least one row, but has shape {rows.value.shape}.")
    nbytes = 32 * n * p * k * (k if clusters is None else p)
    require_memory(nbytes, "One model's scores", "Use fewer rows or columns.")
    operands = rows, beside(rows, value, "value"), redundancy(rows)
    tables = wild.tables(read_seed(seed), read_reps(reps), slots)
    units = Operand(None if clusters is None else codes)
    return on_rows(_test, solved, problem, *operands, units, tables, slots=slots)


def _test(
    solution: Solution,
    block: Block,
    L: Array,
    value: Array,
    rows: Solution,
    codes: Array | None,
    tables: tuple[Array, Array],
    *,
    slots: int,
) -> BootstrapTest:
    estimate = Estimate(solution)
    hypothesis = linear_hypothesis(estimate, L, value, rows)
    basis, df = hypothesis.basis[:, 0], hypothesis.df[:, 0]
    along = hypothesis.along[:, 0] / positive(estimate.residual_length)[:, None]
    scores = wild.unit_scores(block, *whitened(solution, block), basis, codes, slots)
    own, G = ops.einsum("bgp,bkp->bgk", scores.plain, basis), scores.units
    observed, known = wild.wald(along, ops.einsum("bgk,bgl->bkl", own, own) + wild.padding(basis))
    known = known & scores.seen.all(-1) & (df < G)
    fitted = xp.all(hypothesis.testable, -1) & (df > 0) & (solution.rss > 0)

    def pvalue(statistics: Array) -> Array:
        """A resample that ties with the data counts, whatever the rounding."""
        reached = xp.sum(statistics >= (1 - 1e-9) * observed[:, None, None], (1, 2))
        return (reached + 1.0) / (statistics.shape[1] + 1)

    imposed = scores.plain + ops.einsum("bgkp,bk->bgp", scores.shares, along)
    imposed, free, shares, whole = ops.stop_gradient(
        (imposed, scores.deleted, scores.shares, hypothesis.basis)
    )
    found = wild.by_count(
        G,
        slots,
        lambda: xp.maximum(
            *(pvalue(wild.six_point(s, shares, whole, tables[0])) for s in (imposed, free))
        ),
        lambda: pvalue(wild.resampled(imposed, shares, whole, tables[1])),
    )
    factor = (G - 1.0) / positive(G) * solution.df_resid / positive(solution.nobs - 1.0)
    F = factor * observed / positive(df)
    return BootstrapTest(
        only(fitted & known, xp.sign(along[:, 0]) * root(F) if L.shape[1] == 1 else F),
        only(fitted & known, found),
        solution.status | flag(fitted & ~known, Status.COVARIANCE_UNDEFINED),
    )
