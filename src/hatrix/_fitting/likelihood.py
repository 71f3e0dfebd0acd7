"""The Gaussian log-likelihood, and its derivatives by automatic differentiation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._errors import Structures
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    needs_autodiff,
    ops,
    precision_of,
    xp,
)
from hatrix._fitting.correlated import Parameters, correlated
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite, read_block, row_failures, trailing
from hatrix._layouts import NanPolicy, Problem, read_problem


def loglik(
    coef: ArrayLike,
    sigma2: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    covariance: ArrayLike | Structures | None = None,
    parameters: Parameters | None = None,
) -> Array:
    """`(...)`: ℓ = −(n/2)·log(2πσ²) + ½·Σ log wᵢ − ‖y − Xβ‖²/(2σ²), and NaN unless σ² > 0.

    The shapes are `coef (..., p)` and `sigma2 (...)`. The other arguments are those of `gls`. A
    structure's `parameters` are named and shaped as in `fit.error_parameters`.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    if covariance is not None or parameters is not None:
        point, problem = _point(coef, sigma2, problem)
        return correlated(point, problem, covariance, parameters, nan_policy, X, slopes=False)
    return _at(gaussian_loglik, coef, sigma2, problem)


def score(
    coef: ArrayLike,
    sigma2: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    covariance: ArrayLike | Structures | None = None,
    parameters: Parameters | None = None,
) -> tuple[Any, ...]:
    """`(d_coef (..., p), d_sigma2 (...))`: the gradient of `loglik`.

    With a structure, a third entry has the gradient in its `parameters`, by name.
    """
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    if covariance is not None or parameters is not None:
        point, problem = _point(coef, sigma2, problem)
        return correlated(point, problem, covariance, parameters, nan_policy, X, slopes=True)
    return _at(_score, coef, sigma2, problem)


def information(
    coef: ArrayLike,
    sigma2: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Array:
    """`(..., p + 1, p + 1)`: the negative Hessian of `loglik`, with σ² last."""
    return _at(_information, coef, sigma2, read_problem(X, y, weights, offset, nan_policy, axis))


def gaussian_loglik(coef: Array, sigma2: Array, X: Array, y: Array, weights: Array) -> Array:
    """The log-likelihood of each model, with or without a model axis."""
    standardized = (y - ops.einsum("...np,...p->...n", X, coef)) / xp.sqrt(sigma2)[..., None]
    normalizer = (weights > 0).sum(-1) * (math.log(2 * math.pi) + xp.log(sigma2))
    log_weight = xp.log(positive(weights)).sum(-1)
    return (log_weight - normalizer - xp.sum(weights * standardized**2, -1)) / 2


def per_model(function: Callable, *tile: Any) -> Any:
    """Map a function of one model over a tile, in which some arguments may be shared."""
    size = max(len(a) for a in tile) if all(len(a) for a in tile) else 0
    axes = [0 if len(a) == size else None for a in tile]
    return jax.vmap(function, axes)(*(a if len(a) == size else a[0] for a in tile))


@needs_autodiff
def _score(*tile: Array) -> Any:
    return per_model(jax.grad(gaussian_loglik, (0, 1)), *tile)


@needs_autodiff
def _information(*tile: Array) -> Array:
    def one(coef: Array, sigma2: Array, *rows: Array) -> Array:
        hessian = jax.hessian(lambda both: gaussian_loglik(both[:-1], both[-1], *rows))
        return -hessian(xp.append(coef, sigma2))

    return per_model(one, *tile)


def _guarded(coef: Array, sigma2: Array, *rows: Any, function: Callable, omit: bool) -> Any:
    block = read_block(*rows, omit=omit)
    non_finite, invalid = row_failures(block)
    defined = ~(non_finite | invalid).any(-1) & (block.row_weights != 0).any(-1)
    defined = defined & xp.isfinite(coef).all(-1) & (sigma2 > 0) & xp.isfinite(sigma2)
    weights = xp.where(invalid, 0, block.row_weights)
    results = function(
        finite(coef), positive(finite(sigma2)), finite(block.X), finite(block.y), weights
    )
    return jax.tree.map(lambda result: only(trailing(defined, result.ndim), result), results)


def _at(function: Callable, coef: ArrayLike, sigma2: ArrayLike, problem: Problem) -> Any:
    point, problem = _point(coef, sigma2, problem)
    return execute(_guarded, *point, *problem.rows, function=function, omit=problem.omit)


def _point(
    coef: ArrayLike, sigma2: ArrayLike, problem: Problem
) -> tuple[tuple[Operand, Operand], Problem]:
    (beta, variance), p = as_arrays(coef=coef, sigma2=sigma2), problem.shape[1]
    if np.shape(beta)[-1:] != (p,) or variance is None:
        raise ValueError(f"coef must have shape (..., {p}) to match X, but got {np.shape(beta)}.")
    dtype = precision_of(beta, variance, problem.X.value, problem.y.value)
    point = data(beta, 1, dtype), data(variance, 0, dtype)
    broadcast_batches(coef=point[0].batch, sigma2=point[1].batch, rows=problem.batch)
    return point, problem.in_precision(dtype)
