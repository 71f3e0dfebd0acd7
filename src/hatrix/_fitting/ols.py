"""Least squares for a batch of models."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    choice,
    count,
    data,
    execute,
    is_traced,
    namespace,
    working_dtype,
)
from hatrix._fitting.fit import Fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.sandwich import KINDS, sandwich
from hatrix._kernel import Solution
from hatrix._layouts import solve
from hatrix._layouts.labels import encode
from hatrix._layouts.problem import Problem, per_row, read_problem


def ols(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
    ginv: str = "drop",
    cov: str = "classical",
    clusters: ArrayLike = None,
    lags: int | None = None,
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
        cov: `"classical"`, `"HC0"` to `"HC3"`, `"cluster"` or `"HAC"`, for every test and interval.
        clusters: `(..., n)` labels, for `cov="cluster"`.
        lags: The last lag with weight in Newey and West's estimate, for `cov="HAC"`.

    Examples:
        >>> import hatrix as hx
        >>> fit = hx.ols(hx.add_intercept([0, 1, 2, 3, 4, 5]), [1, 3, 2, 5, 4, 7])
        >>> fit.coef.round(4), fit.stderr.round(4)
        (array([1.0952, 1.0286]), array([0.7944, 0.2624]))
    """
    min_norm = is_min_norm(ginv)
    lags = check_covariance(cov, clusters, lags)
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    labels = read_clusters(clusters, problem)
    solution = solve(*problem.rows, omit=problem.omit, min_norm=min_norm)
    return Fit(with_covariance(solution, problem, cov, labels, lags), ginv, cov)


def add_intercept(X: ArrayLike) -> Array:
    """`(..., n, p + 1)`: X with a first column of ones. A vector `(n,)` is one predictor."""
    (X,) = as_arrays(X=X)
    if X is None or X.ndim == 0:
        raise ValueError(f"X must have shape (..., n, p) or (n,), but got {X!r}.")
    xp, X = namespace(X), X[:, None] if X.ndim == 1 else X
    dtype = working_dtype(X)
    return xp.concatenate([xp.ones((*X.shape[:-1], 1), dtype), X], axis=-1, dtype=dtype)


def is_min_norm(ginv: str) -> bool:
    choice("ginv", ginv, ("drop", "min_norm"))
    return ginv == "min_norm"


def check_covariance(cov: str, clusters: ArrayLike, lags: int | None) -> int | None:
    """The number of lags, if these options go together."""
    choice("cov", cov, KINDS)
    for kind, name, value in (("cluster", "clusters", clusters), ("HAC", "lags", lags)):
        if cov == kind and value is None:
            raise ValueError(f'cov="{kind}" needs {name}.')
        if cov != kind and value is not None:
            raise ValueError(f'{name} is only used with cov="{kind}", but got cov="{cov}".')
    return None if lags is None else count("lags", lags, minimum=0)


def read_clusters(clusters: ArrayLike, problem: Problem) -> Operand:
    if clusters is None:
        return ABSENT
    if is_traced(clusters):
        codes = jax.lax.stop_gradient(jnp.asarray(clusters))
    else:
        codes = namespace(clusters).asarray(encode(clusters, "clusters")[1].astype(np.int32))
    if codes.ndim == 0:
        raise ValueError(f"clusters must hold a label for each row, but got {clusters!r}.")
    labels = data(per_row(codes, problem.shape[0], "clusters"), 1)
    batch = problem.batch
    if broadcast_batches(models=batch, clusters=labels.batch) != batch:
        raise ValueError(f"clusters has batch axes {labels.batch}, but the models have {batch}.")
    return labels


def with_covariance(
    solution: Solution, problem: Problem, cov: str, clusters: Operand, lags: int | None
) -> Estimate:
    if cov == "classical":
        return Estimate(solution)
    operands = Operand(solution, solution.status.ndim), clusters, *problem.rows
    robust, status = execute(
        sandwich, *operands, scratch=2 * problem.row_bytes, omit=problem.omit, kind=cov, lags=lags
    )
    return Estimate(solution._replace(status=status), robust)


def on_fitted_rows(function: Callable, problem: Problem, solution: Solution | None = None) -> Any:
    """Fit each model, and apply `function(solution, X, y, weights, offset, omit=)` to it."""
    solution = solve(*problem.rows, omit=problem.omit) if solution is None else solution
    operands = Operand(solution, solution.status.ndim), *problem.rows
    return execute(function, *operands, scratch=2 * problem.row_bytes, omit=problem.omit)
