"""The Gaussian log-likelihood, and its derivatives by automatic differentiation."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from hatrix._errors import (
    Columns,
    Errors,
    Structures,
    is_structure,
    known_factor,
    read_matrix,
    read_structure,
    root_of,
)
from hatrix._execution import (
    Array,
    ArrayLike,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    needs_autodiff,
    precision_of,
    xp,
)
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite, read_block, row_failures, row_products, trailing
from hatrix._layouts import NanPolicy, Problem, read_problem

Parameters: TypeAlias = Mapping[str, Any]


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
    return _at(_value, coef, sigma2, problem, covariance, parameters, nan_policy, X)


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
    return _at(_score, coef, sigma2, problem, covariance, parameters, nan_policy, X)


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


def _at(
    function: Callable,
    coef: ArrayLike,
    sigma2: ArrayLike,
    problem: Problem,
    covariance: Any = None,
    parameters: Parameters | None = None,
    nan_policy: NanPolicy = "propagate",
    X: Any = None,
) -> Any:
    """One of the tile functions below, once its arguments have been checked."""
    (beta, variance), p = as_arrays(coef=coef, sigma2=sigma2), problem.shape[1]
    if np.shape(beta)[-1:] != (p,) or variance is None:
        raise ValueError(f"coef must have shape (..., {p}) to match X, but got {np.shape(beta)}.")
    dtype = precision_of(beta, variance, problem.X.value, problem.y.value)
    point = data(beta, 1, dtype), data(variance, 0, dtype)
    broadcast_batches(coef=point[0].batch, sigma2=point[1].batch, rows=problem.batch)
    problem = problem.in_precision(dtype)
    if not is_structure(covariance):
        if parameters is not None:
            raise ValueError("parameters are only used with a structure as the covariance.")
        V = None if covariance is None else read_matrix(covariance, problem.shape[0], "covariance")
        return execute(function, data(V, 2, dtype), *problem.rows, *point, omit=problem.omit)

    (errors, name, shapes, _), problem = read_structure(covariance, problem, nan_policy, X)
    if not isinstance(parameters, Mapping) or name not in parameters:
        raise ValueError(
            f'This structure needs parameters={{"{name}": ...}}, but got {parameters!r}.'
        )
    listed = name == "random_cov"
    values = [
        as_arrays(parameters=a)[0] for a in (parameters[name] if listed else [parameters[name]])
    ]
    cores = [a.shape[max(a.ndim - len(s), 0) :] for a, s in zip(values, shapes, strict=False)]
    if len(values) != len(shapes) or tuple(cores) != shapes:
        raise ValueError(
            f'The shapes of parameters["{name}"] must end in {list(shapes)}, but are '
            f"{[a.shape for a in values]}."
        )
    given = [data(a, len(shape), problem.dtype) for a, shape in zip(values, shapes, strict=True)]
    broadcast_batches(rows=problem.batch, **{f"{name}[{i}]": a.batch for i, a in enumerate(given)})
    found = execute(function, errors, *problem.rows, *point, *given, omit=problem.omit)
    return (*found[:2], {name: found[2:] if listed else found[2]}) if function is _score else found


def _value(errors: Errors | Array | None, *operands: Any, omit: bool) -> Array:
    block, (coef, sigma2, *values) = read_block(*operands[:4], omit=omit), operands[4:]
    non_finite, invalid = row_failures(block)
    roots = root_of(block.row_weights)
    defined = ~(non_finite | invalid).any(-1) & (roots > 0).any(-1)
    defined = defined & xp.isfinite(coef).all(-1) & (sigma2 > 0) & xp.isfinite(sigma2)
    sigma2 = positive(finite(sigma2))
    residuals = (finite(block.y) - row_products(finite(block.X), finite(coef))) * roots
    residuals = residuals / xp.sqrt(sigma2)[:, None]
    if isinstance(errors, Errors):
        columns = Columns(xp.zeros((1, roots.shape[1], 1)), residuals[..., None])
        summary, valid = errors.summarize(columns, roots)
        theta = summary.theta(tuple(values), sigma2)
        gram, log_det = summary.gram(finite(theta))
        square, valid = gram[:, -1, -1], valid & xp.isfinite(theta).all(-1)
    elif errors is None:
        square, log_det, valid = xp.sum(residuals * residuals, -1), xp.zeros(1), True
    else:
        matrix, log_det, valid, _ = known_factor(errors, block.weights)
        square = xp.sum(row_products(matrix, residuals) ** 2, -1)
    normalizer = xp.sum(roots > 0, -1) * (math.log(2 * math.pi) + xp.log(sigma2))
    value = xp.log(positive(roots)).sum(-1) - (normalizer + log_det + square) / 2
    return only(defined & valid, value)


@needs_autodiff
def _score(*operands: Any, omit: bool) -> tuple[Array, ...]:
    models = np.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves(operands)))
    point = (xp.broadcast_to(a, models + a.shape[1:]) for a in operands[5:])
    value, pull = jax.vjp(lambda *point: _value(*operands[:5], *point, omit=omit), *point)
    return tuple(only(trailing(~xp.isnan(value), a.ndim), a) for a in pull(xp.ones_like(value)))


@needs_autodiff
def _information(*operands: Any, omit: bool) -> Array:
    def slope(change: Array) -> Array:
        """As all the models' parameters change alike."""
        coef, sigma2 = operands[5] + change[:-1], operands[6] + change[-1]
        d_coef, d_sigma2 = _score(*operands[:5], coef, sigma2, omit=omit)
        return xp.concatenate([d_coef, d_sigma2[:, None]], -1)

    zero = xp.zeros(operands[5].shape[-1] + 1)
    return only(~xp.isnan(slope(zero))[..., None], -jax.jacfwd(slope)(zero))
