"""Least squares over rolling and expanding windows."""

import math

from hatrix._execution import ArrayLike, count, require_memory, same_rows
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.estimate import Estimate
from hatrix._inference.robust import Clusters, Cov, estimate_with, read_clusters, read_covariance
from hatrix._layouts import NanPolicy, by_window, each_of, read_problem, solve_rolling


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
    n, p = problem.shape
    size = n if window is None else count("window", window)
    least = (p if window is None else size) if min_rows is None else count("min_rows", min_rows)
    if window is not None and least > size:
        raise ValueError(f"min_rows must be at most window={window}, but got {min_rows}.")
    windows = math.prod(problem.batch) * n
    nbytes = windows * (p + 2) ** 2 * 8
    require_memory(nbytes, f"The fits of {windows:,} windows", "Fit fewer series at a time.")
    in_use = min(p, least) if min_rows is None else least
    solved = solve_rolling(problem, min(size, n), least, in_use, min_norm)
    estimate = Estimate(solved.value)
    if robust.kind != "classical":
        factors = [f.in_windows(min(size, n)) for f in read_clusters(clusters, problem, robust)]
        windowed, *codes = by_window(problem, min(size, n), *(f.codes for f in factors))
        factors = [f._replace(codes=cut) for f, cut in zip(factors, codes, strict=True)]
        estimate = estimate_with(robust, solved, windowed, factors)
    return Fit(estimate, problem.dtype, ginv, robust.kind)
