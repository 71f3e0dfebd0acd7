"""Least squares over rolling and expanding windows."""

import math
from typing import Any

from hatrix._execution import ArrayLike, count, require_memory
from hatrix._fitting.fit import Fit
from hatrix._fitting.ols import is_min_norm
from hatrix._inference.estimate import Estimate
from hatrix._layouts import solve_rolling
from hatrix._layouts.problem import read_problem


def ols_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None,
    *,
    min_rows: int | None = None,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
    ginv: str = "drop",
) -> Fit:
    """A `Fit` of batch shape `(..., n)`, whose entry i uses the `window` rows that end at row i.

    Args:
        X: `(..., n, p)`.
        y: `(..., n)`.
        window: The number of rows, in use or not. None expands the window from the first row.
        min_rows: Entries are NaN, with `Status.NO_ROWS`, until there are this many rows. By default
            that is `window`, or p for an expanding window.

    The other arguments are those of `ols`.

    Examples:
        >>> import hatrix as hx
        >>> hx.ols_rolling([[1], [2], [3], [4]], [1, 4, 3, 8], window=2).coef[:, 0].round(3)
        array([  nan, 1.8  , 1.308, 1.64 ])
    """
    min_norm = is_min_norm(ginv)
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    n, p = problem.shape
    size = n if window is None else count("window", window)
    least = (p if window is None else size) if min_rows is None else count("min_rows", min_rows)
    if window is not None and least > size:
        raise ValueError(f"min_rows must be at most window={window}, but got {min_rows}.")
    windows = math.prod(problem.batch) * n
    nbytes = windows * (p + 2) ** 2 * problem.X.dtype.itemsize
    require_memory(nbytes, f"The fits of {windows:,} windows", "Fit fewer series at a time.")
    options: dict[str, Any] = {"window": min(size, n), "min_rows": least, "min_norm": min_norm}
    return Fit(Estimate(solve_rolling(*problem.rows, omit=problem.omit, **options)), ginv)
