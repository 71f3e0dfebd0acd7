"""The Gaussian log-likelihood, and its derivatives by automatic differentiation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from hatrix._execution import (
    Array,
    ArrayLike,
    as_arrays,
    broadcast_batches,
    data,
    einsum,
    execute,
    working_dtype,
)
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite
from hatrix._layouts.problem import design, response


def gaussian_loglik(coef: jax.Array, sigma2: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    """The log-likelihood of one model."""
    standardized = (y - einsum("np,p->n", X, coef)) / jnp.sqrt(sigma2)
    return -(len(y) * (math.log(2 * math.pi) + jnp.log(sigma2)) + jnp.sum(standardized**2)) / 2


def loglik(coef: ArrayLike, sigma2: ArrayLike, X: ArrayLike, y: ArrayLike) -> Array:
    """`(...)`: ℓ = −(n/2)·log(2πσ²) − ‖y − Xβ‖²/(2σ²), and NaN unless σ² > 0.

    The shapes are `coef (..., p)`, `sigma2 (...)`, `X (..., n, p)` and `y (..., n)`.
    """
    return _for_each_model(gaussian_loglik, coef, sigma2, X, y)


def score(coef: ArrayLike, sigma2: ArrayLike, X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """`(d_coef (..., p), d_sigma2 (...))`: the gradient of `loglik`."""
    return _for_each_model(_score, coef, sigma2, X, y)


def information(coef: ArrayLike, sigma2: ArrayLike, X: ArrayLike, y: ArrayLike) -> Array:
    """`(..., p + 1, p + 1)`: the negative Hessian of `loglik`, with σ² last."""
    return _for_each_model(_information, coef, sigma2, X, y)


def _score(coef: jax.Array, sigma2: jax.Array, X: jax.Array, y: jax.Array) -> Any:
    return jax.grad(gaussian_loglik, (0, 1))(coef, sigma2, X, y)


def _information(coef: jax.Array, sigma2: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
    hessian = jax.hessian(lambda both: gaussian_loglik(both[:-1], both[-1], X, y))
    return -hessian(jnp.append(coef, sigma2))


def per_model(function: Callable, *tile: Any) -> Any:
    """Map a function of one model over a tile, in which some arguments may be shared."""
    size = max(len(a) for a in tile) if all(len(a) for a in tile) else 0
    axes = [0 if len(a) == size else None for a in tile]
    return jax.vmap(function, axes)(*(a if len(a) == size else a[0] for a in tile))


def _guarded(*tile: jax.Array, function: Callable) -> Any:
    def one(coef: jax.Array, sigma2: jax.Array, X: jax.Array, y: jax.Array) -> Any:
        defined = sigma2 > 0
        for values in (coef, sigma2, X, y):
            defined &= jnp.isfinite(values).all()
        results = function(finite(coef), positive(finite(sigma2)), finite(X), finite(y))
        return jax.tree.map(lambda result: only(defined, result), results)

    return per_model(one, *tile)


def _for_each_model(statistic: Callable, coef: Any, sigma2: Any, X: Any, y: Any) -> Any:
    coef, sigma2, X, y = as_arrays(coef=coef, sigma2=sigma2, X=X, y=y)
    n, p = design(X)
    if coef.shape[-1:] != (p,):
        raise ValueError(f"coef must have shape (..., {p}) to match X, but got {coef.shape}.")
    dtype = working_dtype(
        coef, X, y, sigma2 if sigma2.ndim or isinstance(sigma2, jax.Array) else None
    )
    operands = {
        "coef": data(coef, 1, dtype),
        "sigma2": data(sigma2, 0, dtype),
        "X": data(X, 2, dtype),
        "y": data(response(y, n, -1), 1, dtype),
    }
    broadcast_batches(**{name: operand.batch for name, operand in operands.items()})
    scratch = 8 * n * (p if statistic is _information else 1)
    return execute(_guarded, *operands.values(), scratch=scratch, function=statistic)
