"""Least squares for a batch of models."""

from collections.abc import Sequence
from typing import overload

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    as_arrays,
    precision_of,
    same_rows,
    with_index_of,
)
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.absorbed import for_covariance
from hatrix._inference.batch import with_twins
from hatrix._inference.nesting import with_glimpse
from hatrix._inference.robust import Clusters, Cov, estimate_with, read_clusters, read_covariance
from hatrix._layouts import (
    NanPolicy,
    each_of,
    read_absorbed,
    read_problem,
    solve,
    solve_absorbed,
    with_ones,
)


def ols(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
    cov: Cov | None = None,
    clusters: Clusters | None = None,
    lags: int | None = None,
    absorb: ArrayLike | Sequence[ArrayLike] | None = None,
) -> Fit:
    """Fit y = Xβ + ε by least squares, β̂ = (XᵀWX)⁻XᵀWy, for every model in a batch.

    Leading axes broadcast, and a design without them is factored once. A model with bad values is
    flagged in `status` and does not affect the others.

    Args:
        X: `(..., n, p)`, of any rank. No intercept is added.
        y: `(..., n)`.
        weights: `(..., n)` precision weights or a boolean mask. A row of weight 0 does not exist.
        offset: `(..., n)`, a known part of the mean.
        nan_policy: `"propagate"` flags a model with NaN, `"omit"` drops each model's own
            incomplete rows, and `"raise"` raises. Infinity is never missing.
        axis: The observation axis of `y`, and of weights or an offset that are laid out like it.
        ginv: `"drop"` sets the coefficient of a column that depends on earlier ones to 0, as R
            does. `"min_norm"` gives the Moore–Penrose solution.
        cov: `"classical"`, `"HC0"` to `"HC3"`, `"CR2"`, `"cluster"` or `"HAC"`, for every test
            and interval. The default is `"CR2"` with `clusters`, and otherwise `"classical"`.
        clusters: `(..., n)` labels, or for `cov="cluster"` a tuple of two such arrays.
        lags: The last lag with weight in Newey and West's estimate, for `cov="HAC"`.
        absorb: `(..., n)` labels, or a list of them: factors whose fixed effects are fitted but
            not kept. They span the constant. `fvalue` then tests the columns of X alone.

    Examples:
        >>> import hatrix as hx
        >>> fit = hx.ols(hx.add_intercept([0, 1, 2, 3, 4, 5]), [1, 3, 2, 5, 4, 7])
        >>> fit.coef.round(4), fit.stderr.round(4)
        (array([1.0952, 1.0286]), array([0.7944, 0.2624]))
    """
    min_norm, robust = is_min_norm(ginv), read_covariance(cov, clusters, lags)
    same_rows(axis, X=X, y=y, **each_of(clusters, "clusters"), **each_of(absorb, "absorb"))
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    labels = read_clusters(clusters, problem, robust)
    if factors := read_absorbed(absorb, problem):
        problem, solved = solve_absorbed(problem, factors, min_norm)
        absorbed = for_covariance(robust, solved, problem, factors, labels)
    else:
        solved, absorbed = solve(problem, min_norm=min_norm), ABSENT
    estimate = estimate_with(robust, solved, problem, labels, absorbed)
    fit = with_twins(Fit(estimate, problem.dtype, ginv, robust.kind))
    return fit if factors or robust.kind != "classical" else with_glimpse(fit, problem)


@overload
def add_intercept(X: jax.Array) -> jax.Array: ...  # type: ignore[overload-overlap]
@overload
def add_intercept(X: ArrayLike) -> np.ndarray: ...
def add_intercept(X: ArrayLike) -> Array:
    """`(..., n, p + 1)`: X with a first column of ones. A vector `(n,)` is one predictor.

    The result is a plain array, but a fit still checks a pandas X's index against that of y.
    """
    (columns,) = as_arrays(X=X)
    if columns is None or columns.ndim == 0:
        raise ValueError(f"X must have shape (..., n, p) or (n,), but got {X!r}.")
    columns = columns.astype(precision_of(columns), copy=False)
    return with_index_of(X, with_ones(columns[:, None] if columns.ndim == 1 else columns))
