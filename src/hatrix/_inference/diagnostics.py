"""Checks of a model's assumptions: collinearity, constant variance and independence."""

import numpy as np

from hatrix._distributions import chi2_pvalue
from hatrix._execution import Array, ArrayLike, Result, execute, ops, xp
from hatrix._inference import summaries
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import estimable
from hatrix._inference.numerics import only, positive
from hatrix._inference.rows import consecutive, on_rows, prepare_on_rows
from hatrix._inference.terms import Columns, Terms, read_terms
from hatrix._kernel import (
    Block,
    Solution,
    fitted_rows,
    length,
    orthonormalize,
    rank_tolerance,
    triangular_factor,
)
from hatrix._layouts import NanPolicy, Problem, read_design, read_problem, solve, with_ones


class ChiSquareTest(Result):
    """Each field is `(...)`."""

    statistic: Array
    df: Array
    pvalue: Array


def vif(
    X: ArrayLike,
    terms: Terms | None = None,
    *,
    weights: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
) -> Array:
    """Variance inflation in a model with an intercept, which X need not hold.

    Returns `(..., p)`: 1/(1 − R²) of each column on the others. Given `terms` as for `anova`, it is
    `(..., terms)`: Fox and Monette's generalized factor. It is infinite for a column that the
    others determine, and NaN for a constant one.
    """
    problem = read_design(X, weights, nan_policy)
    groups = None if terms is None else tuple(read_terms(terms, problem.shape[1]).values())
    return execute(_vif, solve(problem._replace(X=problem.X.map(with_ones))), groups=groups)


def _vif(solution: Solution, *, groups: tuple[Columns, ...] | None) -> Array:
    """det(C_tt)·det((C⁻¹)_tt), where C = RᵀR and C⁻¹ = TTᵀ past the intercept."""
    factor = triangular_factor(solution).swapaxes(1, 2)[:, 1:]
    centered, T = factor[..., 1:], solution.live_inverse[:, 1:, 1:]
    varies = length(centered) > rank_tolerance() * length(factor)
    free = estimable(Estimate(solution))[:, 1:]
    if groups is None:
        return only(
            varies & ~solution.failed[:, None],
            xp.where(free, (length(centered) * length(T)) ** 2, xp.inf),
        )

    def generalized(term: np.ndarray) -> Array:
        volume = orthonormalize(centered[:, term])[1] * orthonormalize(T[:, term])[1]
        value = xp.where(
            free[:, term].all(-1), xp.exp(2 * xp.log(positive(volume)).sum(-1)), xp.inf
        )
        return only(varies[:, term].all(-1) & ~solution.failed, value)

    return xp.stack([generalized(np.array(term)) for term in groups], -1)


def breusch_pagan(
    X: ArrayLike,
    y: ArrayLike,
    *,
    studentize: bool = True,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> ChiSquareTest:
    """Test whether the variance of the weighted errors depends on the columns of X.

    Koenker's studentized form is the default. The original one assumes normal errors. The other
    arguments are those of `ols`.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    found = prepare_on_rows(_relative_squares, solve(problem), problem)
    squares, used = map(found.holding, found.value)
    complete = problem.weights.value is None and not problem.omit
    auxiliary = Problem(problem.X.map(with_ones), squares, problem.weights if complete else used)
    return execute(_breusch_pagan, solve(auxiliary), studentize=studentize)


def _relative_squares(solution: Solution, block: Block) -> tuple[Array, Array]:
    squares = block.weighted(fitted_rows(block, solution)[1] ** 2) * solution.nobs[:, None]
    return only(solution.rss[:, None] > 0, squares), block.ones() > 0


def _breusch_pagan(auxiliary: Solution, *, studentize: bool) -> ChiSquareTest:
    estimate = Estimate(auxiliary)
    df, original = summaries.df_model(estimate), estimate.explained_length**2 / 2
    statistic = only(df > 0, auxiliary.nobs * summaries.r2(estimate) if studentize else original)
    return ChiSquareTest(statistic, df, chi2_pvalue(statistic, ops.alike(df)))


def durbin_watson(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Array:
    """`(...)`: Σ(eᵢ − eᵢ₋₁)²/Σeᵢ² of the weighted residuals, over the rows in use.

    It is near 2 for independent errors. The arguments are those of `ols`.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    return on_rows(_durbin_watson, solve(problem), problem)


def _durbin_watson(solution: Solution, block: Block) -> Array:
    residuals = xp.sqrt(positive(block.row_weights)) * fitted_rows(block, solution)[1]
    inside = xp.arange(1, residuals.shape[1])[None] < solution.nobs[:, None]
    steps = xp.where(inside, xp.diff(consecutive(block, residuals)), 0)
    return only(solution.rss > 0, xp.sum(steps * steps, -1))
