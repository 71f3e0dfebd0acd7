"""A model whose parameters are known: what exact sampling and power both start from."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    precision_of,
)
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import (
    FAILED,
    Solution,
    Status,
    column_products,
    finite,
    flag,
    length,
    power_of_two,
    row_products,
    total,
)
from hatrix._layouts import solve
from hatrix._layouts.problem import design as design_shape
from hatrix._layouts.problem import per_row


class Truth(NamedTuple):
    solution: Solution
    """The fit of Xβ itself, without errors. Its `rss` is σ² over `scale`²."""
    constant: Array
    """`(..., p)`: the unit vector along QᵀW1 if X spans a constant, and otherwise 0."""


def read_parameters(coef: ArrayLike, sigma2: ArrayLike, p: int, *design: Array) -> list[Operand]:
    """`coef` and `sigma2`, in the precision that they share with the arrays of the `design`."""
    coef, sigma2 = as_arrays(coef=coef, sigma2=sigma2)
    if coef is None or coef.shape[-1:] != (p,):
        raise ValueError(
            f"coef must have shape (..., {p}), with a value for each column (the intercept too), "
            f"but got {np.shape(coef)}."
        )
    if sigma2 is None:
        raise TypeError("sigma2 must be the variance of the errors, but got None.")
    # A plain number does not decide the precision.
    arrays = (a for a in (*design, coef, sigma2) if a is not None)
    dtype = precision_of(*(a for a in arrays if a.ndim or isinstance(a, jax.Array)))
    return [data(coef, 1, dtype), data(sigma2, 0, dtype)]


def read_truth(X: ArrayLike, coef: ArrayLike, sigma2: ArrayLike, weights: ArrayLike) -> Truth:
    X, weights = as_arrays(X=X, weights=weights)
    n, p = design_shape(X)
    if n == 0:
        raise ValueError(f"X has shape {X.shape}, with no rows.")
    coef, sigma2 = read_parameters(coef, sigma2, p, X, weights)
    rows, weights = data(X, 2, coef.dtype), data(per_row(weights, n, "weights"), 1, coef.dtype)
    broadcast_batches(X=rows.batch, coef=coef.batch, sigma2=sigma2.batch, weights=weights.batch)
    design = solve(rows, weights=weights)
    operands = Operand(design, design.status.ndim), rows, weights, coef, sigma2
    return execute(_truth, *operands, scratch=32 * n * p)


def _truth(design: Solution, X: Any, weights: Any, coef: Any, sigma2: Any) -> Truth:
    no_residuals = design._replace(rss=jnp.full_like(design.rss, jnp.inf))
    block, Q, _ = fitted_block(no_residuals, X, None, weights, None, omit=False)
    weight = block.weighted(block.ones())
    share = jnp.where(design.centered[:, None], weight / positive(weight.sum(-1))[:, None], 0)
    X = block.kept(finite(X))
    means = row_products(X - column_products(X, share)[:, None], finite(coef))
    constant = column_products(Q, share)
    # Move β along the null vectors until its aliased entries are 0, as those of a fit are.
    pivots = jnp.where(design.aliased, jnp.diagonal(design.inverse, axis1=1, axis2=2), 1)
    moved = row_products(design.null_vectors, finite(coef) / jnp.where(pivots == 0, 1, pivots))
    solution = with_parameters(
        design._replace(status=design.status & (FAILED | int(Status.RANK_DEFICIENT))),
        jnp.where(jnp.isfinite(coef), jnp.where(design.aliased, 0, coef - moved), jnp.nan),
        column_products(Q, weight * means),
        sigma2,
    )
    return Truth(solution, constant / positive(length(constant))[:, None])


def with_parameters(design: Solution, coef: Any, effects: Any, sigma2: Any) -> Solution:
    """The `solution` of a `Truth`, from unscaled effects. Bad parameters are flagged."""
    valid = jnp.isfinite(coef).all(-1) & jnp.isfinite(sigma2) & (sigma2 >= 0)
    sigma2, status = finite(sigma2), design.status | flag(~valid, Status.NON_FINITE)
    scale = power_of_two(jnp.where(sigma2 > 0, root(sigma2), positive(length(effects))))
    effects = effects / scale[:, None]
    return design._replace(
        coef=only((status & FAILED == 0)[:, None], coef),
        effects=effects,
        rss=jnp.maximum(sigma2, 0) / scale / scale,
        mss=total(effects * effects, -1),
        scale=scale,
        status=status,
    )
