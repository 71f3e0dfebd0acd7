"""Least squares over rolling and expanding windows."""

import math

from hatrix._execution import Array, ArrayLike, count, require_memory, same_rows
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.batch import with_twins
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import estimable
from hatrix._inference.numerics import only
from hatrix._inference.robust import Clusters, Cov, estimate_with, read_clusters, read_covariance
from hatrix._kernel import Solution
from hatrix._layouts import NanPolicy, Problem, by_window, each_of, read_problem, solve_rolling


def ols_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None,
    *,
    min_rows: int | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
    cov: Cov | None = None,
    clusters: Clusters | None = None,
    lags: int | None = None,
) -> Fit:
    """A `Fit` of batch shape `(..., n)`, whose entry i uses the `window` rows that end at row i.

    Args:
        X: `(..., n, p)`.
        y: `(..., n)`.
        window: The number of rows, in use or not. None expands the window from the first row.
        min_rows: Entries are NaN, with `Status.NO_ROWS`, unless this many of their rows are in
            use. By default an entry needs a whole window behind it and p rows in use.

    The other arguments are those of `ols`. A robust `cov` reads each window again, so that its
    time grows with the window.

    Examples:
        >>> import hatrix as hx
        >>> hx.ols_rolling([[1], [2], [3], [4]], [1, 4, 3, 8], window=2).coef[:, 0].round(3)
        array([  nan, 1.8  , 1.308, 1.64 ])
    """
    min_norm, robust = is_min_norm(ginv), read_covariance(cov, clusters, lags)
    same_rows(axis, X=X, y=y, **each_of(clusters, "clusters"))
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    size, first, in_use = _windows(problem, window, min_rows, (problem.shape[1] + 2) ** 2)
    solved = solve_rolling(problem, size, first, in_use, min_norm)
    estimate = Estimate(solved.value)
    if robust.kind != "classical":
        factors = [f.in_windows(size) for f in read_clusters(clusters, problem, robust)]
        windowed, *codes = by_window(problem, size, *(f.codes for f in factors))
        factors = [f._replace(codes=cut) for f, cut in zip(factors, codes, strict=True)]
        estimate = estimate_with(robust, solved, windowed, factors)
    return with_twins(Fit(estimate, problem.dtype, ginv, robust.kind))


def rolling_coefficients(problem: Problem, window: int | None, min_rows: int | None) -> list[Array]:
    """`(..., n)` for each column: the `coef` of `ols_rolling` alone, and NaN if not estimable."""
    size, first, in_use = _windows(problem, window, min_rows, 3 * problem.shape[1])
    return solve_rolling(problem, size, first, in_use, False, _estimable_coef).value


def _estimable_coef(solution: Solution) -> list[Array]:
    return list(only(estimable(Estimate(solution)), solution.coef).T)


def _windows(
    problem: Problem, window: int | None, min_rows: int | None, numbers: int
) -> tuple[int, int, int]:
    """Their size, the row at which the first ends, and the rows that each needs in use."""
    n, p = problem.shape
    size = n if window is None else count("window", window)
    least = (p if window is None else size) if min_rows is None else count("min_rows", min_rows)
    if window is not None and least > size:
        raise ValueError(f"min_rows must be at most window={window}, but got {min_rows}.")
    windows = math.prod(problem.batch) * n
    what = f"The fits of {windows:,} windows"
    require_memory(8 * windows * numbers, what, "Fit fewer series at a time.")
    return min(size, n), least, min(p, least) if min_rows is None else least
