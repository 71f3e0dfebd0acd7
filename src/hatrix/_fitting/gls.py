"""Generalized least squares."""

import math

from hatrix._errors import known_factor
from hatrix._execution import (
    ArrayLike,
    as_arrays,
    broadcast_batches,
    data,
    prepare,
    require_memory,
    same_rows,
)
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.generalized import with_known
from hatrix._inference.rows import prepare_on_rows
from hatrix._layouts import NanPolicy, read_problem, solve


def gls(
    X: ArrayLike,
    y: ArrayLike,
    covariance: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
) -> Fit:
    """Fit y = Xβ + ε where ε has covariance σ² times a known `covariance (..., n, n)`.

    A shared covariance is factored once. One that is not symmetric and positive definite gives
    `Status.INVALID_WEIGHTS`. `rss` is that of the whitened rows, and R² and F are taken about the
    generalized mean. The other arguments are those of `ols`.
    """
    min_norm, problem = is_min_norm(ginv), read_problem(X, y, weights, offset, nan_policy, axis)
    same_rows(0, X=X, covariance=covariance)
    (V,), (n, _) = as_arrays(covariance=covariance), problem.shape
    if V is None or V.shape[-2:] != (n, n):
        raise ValueError(
            f"covariance must have shape (..., {n}, {n}), but got {getattr(V, 'shape', V)}. For "
            "independent errors, use hx.ols with weights=1/variances."
        )
    require_memory(48 * n * n, "Factoring the covariance", "Use fewer rows.")
    errors = data(V, 2, problem.dtype)
    broadcast_batches(models=problem.batch, covariance=errors.batch)
    if not problem.omit and math.prod(problem.weights.batch) == 1:
        errors = prepare(known_factor, errors, problem.weights)
    estimate = prepare_on_rows(with_known, solve(problem, min_norm=min_norm), problem, errors)
    return Fit(estimate.value, problem.dtype, ginv)
