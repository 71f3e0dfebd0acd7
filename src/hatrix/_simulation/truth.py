"""A model whose parameters are known: what exact sampling and power both start from."""

from typing import NamedTuple

import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Tree,
    as_arrays,
    broadcast_batches,
    count,
    data,
    ops,
    precision_of,
    prepare,
    static,
    xp,
)
from hatrix._inference.numerics import only, root
from hatrix._kernel import finite, whitener
from hatrix._layouts import Problem, read_design


class GaussianDesign(Tree):
    """An intercept and k predictors, whose `n` rows are drawn afresh from N(`mean`, `cov`)."""

    n: int = static()
    cov: ArrayLike
    """`(..., k, k)`, symmetric and positive definite. Any other is flagged as not finite."""
    mean: ArrayLike = 0.0
    """`(..., k)`."""


class Truth(NamedTuple):
    """A design, β and σ². A `GaussianDesign` stands as rows whose XᵀX is one row's E[xxᵀ]."""

    problem: Problem
    coef: Operand
    sigma2: Operand
    n: int | None
    """The rows of a `GaussianDesign`."""


def read_truth(
    X: ArrayLike | GaussianDesign, coef: ArrayLike, sigma2: ArrayLike, weights: ArrayLike | None
) -> Truth:
    beta, variance = as_arrays(coef=coef, sigma2=sigma2)
    if variance is None:
        raise TypeError("sigma2 must be the variance of the errors, but got None.")
    if isinstance(X, GaussianDesign):
        if weights is not None:
            raise ValueError("weights need a fixed design, but X is a GaussianDesign.")
        problem, n = _read_gaussian(X, beta, variance), X.n
    else:
        problem, n = read_design(X, weights), None
        dtype = precision_of(problem.X.value, problem.weights.value, beta, variance)
        problem = problem.in_precision(dtype)
    if beta is None or beta.shape[-1:] != problem.shape[1:]:
        raise ValueError(
            f"coef must have shape (..., {problem.shape[1]}), with a value for each column (the "
            f"intercept too), but got {np.shape(beta)}."
        )
    truth = Truth(problem, data(beta, 1, problem.dtype), data(variance, 0, problem.dtype), n)
    broadcast_batches(X=problem.batch, coef=truth.coef.batch, sigma2=truth.sigma2.batch)
    return truth


def _read_gaussian(design: GaussianDesign, *parameters: Array) -> Problem:
    cov, mean = as_arrays(cov=design.cov, mean=design.mean)
    if cov is None or cov.ndim < 2 or not 0 < cov.shape[-1] == cov.shape[-2]:
        raise ValueError(f"cov must have shape (..., k, k), but got {np.shape(cov)}.")
    k, dtype = cov.shape[-1], precision_of(cov, mean, *parameters)
    if mean is None or mean.shape[-1:] not in ((), (k,)):
        raise ValueError(f"mean must have shape (..., {k}) like cov, but got {np.shape(mean)}.")
    if count("n", design.n, minimum=k + 1) >> 31:
        raise ValueError(f"n must be below 2**31, but got {design.n}.")
    cov, mean = data(cov, 2, dtype), data(mean if mean.ndim else mean[None], 1, dtype)
    broadcast_batches(cov=cov.batch, mean=mean.batch)
    return Problem(prepare(_population, cov, mean))


def _population(cov: Array, mean: Array) -> Array:
    """[[1, mean], [0, U]], for the upper triangle with UᵀU = cov."""
    k, spread = cov.shape[-1], root(xp.diagonal(cov, axis1=1, axis2=2))
    valid = xp.all(xp.abs(cov - cov.mT) <= 1e-5 * spread[:, None] * spread[..., None], (1, 2))
    cov = xp.where(valid[:, None, None], finite(cov + cov.mT) / 2, xp.eye(k))
    inverse, pivots = whitener(cov)
    U = xp.triu(ops.einsum("bij,bjk->bik", inverse, cov))
    rows = xp.pad(U, ((0, 0), (1, 0), (0, 0))) + xp.where(xp.eye(k + 1, 1) > 0, mean[:, None], 0)
    rows = xp.pad(rows, ((0, 0), (0, 0), (1, 0))) + xp.diag(xp.eye(k + 1)[0])
    return only((valid & xp.all(pivots > 0, -1))[:, None, None], rows)


def is_valid(coef: Array, sigma2: Array) -> Array:
    """`(b,)`: whether these can be a model's parameters."""
    return xp.isfinite(coef).all(-1) & xp.isfinite(sigma2) & (sigma2 >= 0)
