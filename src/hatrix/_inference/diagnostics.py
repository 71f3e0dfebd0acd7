"""Checks of a model's assumptions: collinearity, constant variance and independence."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._distributions import chi2_pvalue
from hatrix._execution import Array, ArrayLike, Operand, as_arrays, data, execute
from hatrix._fitting.ols import add_intercept, on_fitted_rows
from hatrix._inference import summaries
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import is_estimable
from hatrix._inference.numerics import only, positive
from hatrix._inference.sandwich import consecutive, fitted_block
from hatrix._inference.terms import Columns, read_terms
from hatrix._kernel import Solution, length, orthonormalize, rank_tolerance, triangular_factor
from hatrix._layouts import solve
from hatrix._layouts.problem import design, read_problem


class ChiSquareTest(NamedTuple):
    """Each field is `(...)`."""

    statistic: Array
    df: Array
    pvalue: Array


def vif(
    X: ArrayLike,
    terms: Mapping[Hashable, Any] | None = None,
    *,
    weights: ArrayLike = None,
    nan_policy: str = "propagate",
) -> Array:
    """Variance inflation in a model with an intercept, which X need not hold.

    Returns `(..., p)`: 1/(1 − R²) of each column on the others. Given `terms` as for `anova`, it is
    `(..., terms)`: Fox and Monette's generalized factor. It is infinite for a column that the
    others determine, and NaN for a constant one.
    """
    (X,) = as_arrays(X=X)
    n, p = design(X)
    groups = None if terms is None else tuple(read_terms(terms, p).values())
    problem = read_problem(add_intercept(X), np.zeros(n, bool), weights, None, nan_policy)
    solution = solve(problem.X, weights=problem.weights, omit=problem.omit)
    return execute(_vif, Operand(solution, solution.status.ndim), groups=groups)


def _vif(solution: Solution, *, groups: tuple[Columns, ...] | None) -> jax.Array:
    """det(C_tt)·det((C⁻¹)_tt), where C = RᵀR and C⁻¹ = TTᵀ past the intercept."""
    factor = triangular_factor(solution).swapaxes(1, 2)[:, 1:]
    centered, T = factor[..., 1:], solution.live_inverse[:, 1:, 1:]
    varies = length(centered) > rank_tolerance(T.dtype) * length(factor)
    free = is_estimable(solution, None)[:, 1:]
    if groups is None:
        return only(
            varies & ~solution.failed[:, None],
            jnp.where(free, (length(centered) * length(T)) ** 2, jnp.inf),
        )

    def generalized(term: np.ndarray) -> jax.Array:
        volume = orthonormalize(centered[:, term])[1] * orthonormalize(T[:, term])[1]
        value = jnp.where(
            free[:, term].all(-1), jnp.exp(2 * jnp.log(positive(volume)).sum(-1)), jnp.inf
        )
        return only(varies[:, term].all(-1) & ~solution.failed, value)

    return jnp.stack([generalized(np.array(term)) for term in groups], -1)


def breusch_pagan(
    X: ArrayLike,
    y: ArrayLike,
    *,
    studentize: bool = True,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
) -> ChiSquareTest:
    """Test whether the variance of the weighted errors depends on the columns of X.

    Koenker's studentized form is the default. The original one assumes normal errors. The other
    arguments are those of `ols`.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    squares, used = on_fitted_rows(_relative_squares, problem)
    complete = problem.weights.value is None and not problem.omit
    dtype = problem.X.dtype
    rows = data(add_intercept(problem.X.value), 2, dtype), data(squares, 1, dtype)
    auxiliary = solve(*rows, data(None if complete else used, 1))
    return execute(_breusch_pagan, Operand(auxiliary, auxiliary.status.ndim), studentize=studentize)


def _relative_squares(solution: Solution, *rows: Any, omit: bool) -> tuple[jax.Array, jax.Array]:
    block, _, residuals = fitted_block(solution, *rows, omit=omit)
    squares = block.weighted(residuals**2) * (solution.nobs / positive(solution.rss))[:, None]
    return only(solution.rss[:, None] > 0, squares), block.ones() > 0


def _breusch_pagan(auxiliary: Solution, *, studentize: bool) -> ChiSquareTest:
    state = Estimate(auxiliary)
    df = summaries.df_model(state)
    original = auxiliary.mss * auxiliary.scale**2 / 2
    statistic = only(df > 0, auxiliary.nobs * summaries.r2(state) if studentize else original)
    return ChiSquareTest(statistic, df, chi2_pvalue(statistic, df))


def durbin_watson(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
) -> Array:
    """`(...)`: Σ(eᵢ − eᵢ₋₁)²/Σeᵢ² of the weighted residuals, over the rows in use.

    It is near 2 for independent errors. The arguments are those of `ols`.
    """
    return on_fitted_rows(_durbin_watson, read_problem(X, y, weights, offset, nan_policy, axis))


def _durbin_watson(solution: Solution, *rows: Any, omit: bool) -> jax.Array:
    block, _, residuals = fitted_block(solution, *rows, omit=omit)
    series = consecutive(block, jnp.sqrt(positive(block.weighted(block.ones()))) * residuals)
    inside = jnp.arange(1, series.shape[1])[None] < solution.nobs[:, None]
    steps = jnp.where(inside, jnp.diff(series), 0)
    return only(solution.rss > 0, jnp.sum(steps * steps, -1) / positive(solution.rss))
