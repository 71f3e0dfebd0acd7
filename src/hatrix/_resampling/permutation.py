"""Freedman–Lane permutation and sign-flip tests, with max-t family-wise p-values.

The residuals of the model under the hypothesis are shuffled, and the whole model is fitted to them.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from hatrix._distributions.draws import Seed, read_reps, read_seed
from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    Result,
    choice,
    common,
    count,
    execute,
    is_traced,
    namespace,
    ops,
    rounded,
    same_rows,
    xp,
)
from hatrix._inference.batch import Estimates, linear_rows
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import Hypothesis, f_statistic, linear_hypothesis, redundancy
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import on_rows, prepare_on_rows
from hatrix._kernel import (
    EPSILON,
    MAGNIFIED,
    Block,
    Solution,
    column_products,
    length,
    magnification,
    row_products,
    total,
    whitener,
)
from hatrix._layouts import NanPolicy, read_problem, solve
from hatrix._resampling import shuffles
from hatrix._resampling.counting import Observed, Tested, count_shuffles, extremity
from hatrix._resampling.units import add_up, read_units, renumbered, whitened

Shuffle: TypeAlias = Literal["auto", "permute", "flip"]
Alternative: TypeAlias = Literal["two-sided", "greater", "less"]


class PermutationTest(Result):
    """The result of `permutation_test`. It is NaN for a response that has no test."""

    statistic: Array
    """`(...)`: t for one row of L, and F for several."""
    pvalue: Array
    """`(...)`: for each response alone."""
    fwer_pvalue: Array
    """`(...)`: against the most extreme statistic of all the responses."""
    null_max: Array = common()
    """`(shuffles,)`: that extreme in each shuffle, as |t|, t, −t or F."""
    status: Array
    """`(...)`: the `Status` flags of each response's fit."""


def permutation_test(
    X: ArrayLike,
    y: ArrayLike,
    L: ArrayLike,
    reps: int = 9999,
    seed: Seed = 0,
    *,
    method: Shuffle = "auto",
    blocks: ArrayLike | None = None,
    alternative: Alternative = "two-sided",
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> PermutationTest:
    """Test Lβ = 0 for every response by Freedman and Lane's (1983) method.

    A p-value counts the data as one of the shuffles, so it is never 0. If the data can be shuffled
    in at most `reps` other ways, each is used once. A response that is not finite, is constant or
    is fitted perfectly has no test, and is left out of the family.

    Args:
        X: `(n, p)` of any rank, with the nuisance columns.
        y: `(..., n)`. All responses are shuffled alike, and form one family.
        L: `(p,)` for a t test, or `(k, p)` for one F test.
        reps: The number of random shuffles.
        seed: An integer or a JAX key.
        method: `"permute"` for exchangeable errors, `"flip"` for independent, symmetric ones.
            `"auto"` permutes, unless the hypothesis is about what that leaves unchanged: a mean,
            an intercept, or a difference between blocks.
        blocks: `(n,)` labels. Rows are permuted within their block, or change sign with it.
        alternative: `"two-sided"`, or for a t test `"greater"` or `"less"`.
        weights: As in `ols`, like `offset`, `nan_policy` and `axis`. A response's residuals, times
            √weights, are shuffled among its own rows.
    """
    choice("method", method, get_args(Shuffle))
    choice("alternative", alternative, get_args(Alternative))
    numbers, key = read_reps(count("reps", reps)), read_seed(seed)
    same_rows(axis, X=X, y=y, blocks=blocks)
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    if problem.X.batch:
        raise ValueError(
            f"X must be one design (n, p) for the whole family, but got {problem.X.value.shape}. "
            "Use jax.vmap for several families."
        )
    if is_traced(blocks):
        raise TypeError("blocks sets shapes, so it cannot be traced. Pass a NumPy array.")
    (n, p), solved = problem.shape, solve(problem)
    flipped, slots = read_units(blocks, n, "blocks")
    permuted = 0 * flipped if blocks is None else flipped
    if blocks is not None and method != "flip" and slots == n:
        raise ValueError(
            'No two rows share a block, so nothing can be permuted. Use method="flip".'
        )
    rows = linear_rows(Estimates(Estimate(solved.value), problem.dtype), L, "L")
    if rows.batch or not len(rows.value):
        raise ValueError(f"L must have shape ({p},) or (k, {p}), but got {rows.value.shape}.")
    if len(rows.value) > 1 and alternative != "two-sided":
        raise ValueError(f"alternative={alternative!r} needs a t test, with one row in L.")

    sign, given = {"two-sided": 0, "greater": 1, "less": -1}[alternative], (rows, redundancy(rows))
    design = problem._replace(y=ABSENT, offset=ABSENT)
    alone = solve(design), design
    tested = prepare_on_rows(_tested, *((solved, problem) if problem.omit else alone), *given)
    statistic, observed = (
        found := prepare_on_rows(_observe, solved, problem, *given, sign=sign)
    ).value

    def test(flip: bool) -> tuple[Array, ...]:
        units = flipped if flip else permuted
        if (used := tested.value.used) is not None:
            used = used & (observed.ratio != 0)[..., None]
            units = execute(renumbered, Operand(used.reshape(-1, n).any(0)), Operand(units))
        every = shuffles.all_signs if flip else shuffles.all_permutations
        table = None if is_traced(units) else every(np.asarray(units), reps)
        if table is None:
            kind = shuffles.signs if flip else shuffles.permutations
            table = shuffles.table(kind, key, numbers, Operand(units)).value
        return count_shuffles(tested, found.holding(observed), table, sign)

    flip: Any = method == "flip"
    if method == "auto":
        flip = on_rows(_needs_flips, *alone, *given, Operand(permuted), slots=slots).any()
    pvalue, fwer_pvalue, null_max = _either(flip, test) if is_traced(flip) else test(bool(flip))
    statistic = namespace(pvalue).asarray(rounded(statistic, pvalue.dtype))
    return PermutationTest(statistic, pvalue, fwer_pvalue, null_max, solved.value.status)


def _either(flip: Array, test: Callable) -> tuple[Array, ...]:
    """Choose by a traced design. The maxima of the fewer shuffles are filled up with NaN."""
    most = max(jax.eval_shape(lambda f=f: test(f))[2].size for f in (True, False))

    def padded(flip: bool) -> tuple[Array, ...]:
        *pvalues, maxima = test(flip)
        return *pvalues, jax.numpy.pad(maxima, (0, most - maxima.size), constant_values=np.nan)

    return jax.lax.cond(flip, lambda: padded(True), lambda: padded(False))


def _hypothesis(solution: Solution, L: Array, rows: Solution) -> Hypothesis:
    return linear_hypothesis(Estimate(solution), L, xp.zeros(L.shape[:2]), rows)


def _tested(solution: Solution, block: Block, L: Array, rows: Solution) -> Tested:
    used = None if block.weights is None else block.weights != 0
    basis = _hypothesis(solution, L, rows).basis[:, 0]
    return ops.stop_gradient(Tested(whitened(solution, block)[0], basis, used))


def _needs_flips(
    design: Solution, block: Block, L: Array, rows: Solution, codes: Array, *, slots: int
) -> Array:
    """Permuting changes no block's total, so it cannot test a direction that is made of those.

    Nor does it change the overall mean, which matters unless the model under the hypothesis has
    one, or the tested columns have next to none.
    """
    Q, basis, _ = _tested(design, block, L, rows)
    weights = ops.stop_gradient(block.row_weights)
    totals = add_up(ops.einsum("bnp,bkp->bnk", Q, basis) * root(weights)[..., None], codes, slots)
    means = totals / positive(add_up(weights, codes, slots))[..., None]
    within = xp.eye(L.shape[1]) - ops.einsum("bgk,bgl->bkl", totals, means)
    of_mean = total(totals.sum(1) ** 2, -1) / positive(weights.sum(-1))
    return (whitener(within)[1] < 1e-9).any(-1) | (of_mean > xp.where(design.centered, 1e-12, 0.5))


def _observe(
    solution: Solution, block: Block, L: Array, rows: Solution, *, sign: int
) -> tuple[Array, Observed]:
    estimate, hypothesis = Estimate(solution), _hypothesis(solution, L, rows)
    statistic, (Q, errors) = f_statistic(estimate, hypothesis)[0][:, 0], whitened(solution, block)
    defined, along = ~xp.isnan(statistic), hypothesis.along[:, 0]
    if L.shape[1] == 1:
        statistic = only(defined, along[:, 0] / positive(estimate.sigma))
    along = along / positive(estimate.residual_length)[:, None]
    size = length(xp.pad(along, ((0, 0), (0, 1)), constant_values=1))[:, None]
    residuals = errors + row_products(Q, column_products(hypothesis.basis[:, 0], along))
    square = extremity((along / size).T, sign)
    # A shuffle that ties with the data counts, whatever the rounding.
    rounding = 1e-13 + 8 * EPSILON * xp.minimum(magnification(solution), MAGNIFIED)
    observed = Observed(
        only(defined, xp.sign(square) * root(xp.abs(square)) - rounding),
        xp.where(defined[:, None], residuals / size, 0),
        xp.where(defined, 1.0 * solution.df_resid / positive(hypothesis.df[:, 0]), 0),
    )
    return statistic, ops.stop_gradient(observed)
