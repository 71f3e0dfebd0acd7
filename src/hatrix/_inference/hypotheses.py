"""F tests. A linear hypothesis says that the effects have mean 0 on some subspace."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._distributions import f_log_pvalue, f_pvalue
from hatrix._execution import Array, einsum
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import is_estimable, is_visible, loadings
from hatrix._inference.numerics import only, positive
from hatrix._kernel import (
    Solution,
    epsilon,
    finite,
    orthonormalize,
    over_triangle,
    row_products,
    whitener,
)


class FTest(NamedTuple):
    """An F test on `df` and the fit's `df_resid` degrees of freedom. Each field is `(...)`."""

    fvalue: Array
    df: Array
    pvalue: Array
    log_pvalue: Array


def dimension(basis: jax.Array) -> jax.Array:
    """The number of rows that are not 0."""
    return jnp.sum(jnp.any(basis != 0, -1), -1, dtype=jnp.int32)


def f_statistic(state: Estimate, basis: jax.Array, along: jax.Array) -> jax.Array:
    """F for a subspace with orthonormal or zero rows `basis (b, k, p)`, and the effects `along` it.

    With a robust covariance this is the Wald statistic over its degrees of freedom.
    """
    df = dimension(basis)
    defined = (df > 0) & (state.solution.rss > 0) & is_visible(state, basis).all(-1)
    if state.sandwich is None:
        return only(defined, jnp.sum(along * along, -1) / positive(df) / positive(state.variance))
    unit = positive(lax.stop_gradient(state.variance))[:, None]
    meat = state.sandwich.meat / unit[..., None]
    identity = jnp.eye(basis.shape[1], dtype=basis.dtype)
    inner = einsum("bki,bij,blj->bkl", basis, meat, basis)
    inner += identity * jnp.all(basis == 0, -1)[..., None]
    # With fewer clusters than restrictions the matrix is singular, and there is no test.
    whiten, pivots = whitener(inner)
    floor = epsilon(basis.dtype) ** 0.75 * jnp.trace(meat, axis1=1, axis2=2)[:, None]
    defined &= jnp.all((pivots > floor) | jnp.all(basis == 0, -1), -1)
    white = row_products(whiten, along / jnp.sqrt(unit))
    return only(defined, jnp.sum(white * white, -1) / positive(df))


def f_test(state: Estimate, L: jax.Array, value: jax.Array, rows: Solution) -> FTest:
    """The test of Lβ = value. `rows` is the solution for the design Lᵀ, which finds redundancy."""
    solution, redundant = state.solution, rows.aliased
    load = jnp.where(redundant[..., None], 0, loadings(solution, L))
    basis = orthonormalize(load)[0]
    # load = lower·basis, so the effects along the basis solve a triangular system.
    lower = einsum("bki,bli->bkl", load, basis)
    lower += jnp.eye(L.shape[1], dtype=L.dtype) * jnp.all(basis == 0, -1)[..., None]
    gap = (row_products(finite(L), solution.finite_coef) - finite(value)) / solution.scale[:, None]
    along = over_triangle(jnp.where(redundant, 0, gap)[:, None], lower.mT)[:, 0]
    F = f_statistic(state, basis, along)

    # A redundant row must ask for the value that the others imply.
    implied = rows.null_vectors * value[..., None]
    consistent = jnp.abs(implied.sum(1)) <= epsilon(L.dtype) ** 0.5 * jnp.abs(implied).sum(1)
    testable = is_estimable(solution, L).all(-1) & consistent.all(-1) & ~rows.failed
    F, df = only(testable, F), jnp.sum(~redundant, -1, dtype=jnp.int32)
    return FTest(F, df, f_pvalue(F, df, state.df), f_log_pvalue(F, df, state.df))
