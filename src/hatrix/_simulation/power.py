"""The exact power of t and F tests under Gaussian errors.

The F statistic of Lβ = value is noncentral F. Its noncentrality is the hypothesis sum of squares
of the error-free response Xβ, over σ². A two-sided t test is the F test of one row.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions import f_critical, noncentral_f_sf
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    is_traced,
)
from hatrix._fitting.fit import Fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite
from hatrix._simulation.sampling import GaussianDesign
from hatrix._simulation.truth import read_truth


def power(
    X: ArrayLike,
    coef: ArrayLike,
    sigma2: ArrayLike,
    L: ArrayLike,
    value: ArrayLike = 0,
    *,
    alpha: ArrayLike = 0.05,
    weights: ArrayLike = None,
) -> Array:
    """`(...)`: the probability that `ols(X, y).f_test(L, value)` rejects at level `alpha`.

    For one row of L that is the two-sided t test. Power is differentiable in every argument, and
    NaN where the test is undefined.

    Args:
        X: `(..., n, p)`, of any rank.
        coef: `(..., p)`, the true β.
        sigma2: `(...)`, the variance of the errors.
        L: `(..., k, p)`, or `(p,)` for a t test.
        value: `(..., k)`, what the hypothesis says Lβ is.
        alpha: `(...)`.
        weights: `(..., n)` precision weights.

    Examples:
        >>> import numpy as np, hatrix as hx
        >>> X = hx.add_intercept(np.repeat([0, 1], 64))
        >>> float(hx.power(X, [0, 0.5], 1, [0, 1]).round(4))
        0.8015
    """
    return execute(_power, *_read_test(X, coef, sigma2, L, value, weights, alpha=alpha))


def sample_size(
    X: ArrayLike,
    coef: ArrayLike,
    sigma2: ArrayLike,
    L: ArrayLike,
    value: ArrayLike = 0,
    *,
    power: ArrayLike = 0.8,
    alpha: ArrayLike = 0.05,
    weights: ArrayLike = None,
) -> Array:
    """`(...)`: the fewest rows that give this `power`, if they are in the proportions of X's.

    X may be a pilot study, or hold one row for each group. The result is a whole number as a
    float, and infinite if the hypothesis is true. The other arguments are those of `power`.

    Examples:
        >>> import hatrix as hx
        >>> float(hx.sample_size([[1, 0], [1, 1]], [0, 0.5], 1, [0, 1], power=0.8))
        128.0
    """
    test = _read_test(X, coef, sigma2, L, value, weights, alpha=alpha, power=power)
    return execute(_sample_size, *test)


def _read_test(
    X: Any, coef: Any, sigma2: Any, L: Any, value: Any, weights: Any, **rates: Any
) -> list[Operand]:
    """F of the truth, its degrees of freedom, the number of rows, the rank, and the `rates`."""
    if isinstance(X, GaussianDesign):
        raise TypeError("X must be a fixed design. For random predictors, use hx.sample_fits.")
    arrays = dict(zip(rates, as_arrays(**rates), strict=True))
    for name, rate in arrays.items():
        if rate is None or not (is_traced(rate) or np.all(np.abs(np.asarray(rate) - 0.5) < 0.5)):
            raise ValueError(f"{name} must lie between 0 and 1, but got {rate}.")
    truth = read_truth(X, coef, sigma2, weights).solution
    rank = (~truth.aliased).sum(-1, dtype=np.int32)
    fit = Fit(Estimate(truth._replace(nobs=rank + 1)))  # on one residual df, `rss` serves as σ²
    test = fit.f_test(L, value)
    broadcast_batches(test=test.df.shape, **{name: a.shape for name, a in arrays.items()})
    dtype = test.fvalue.dtype
    if any(isinstance(a, jax.Array) for a in arrays.values()):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    parts = test.fvalue, test.df, truth.nobs, rank, *arrays.values()
    return [data(a if isinstance(a, jax.Array) else np.asarray(a), 0, dtype) for a in parts]


def _power(F: Any, df: Any, nobs: Any, rank: Any, alpha: Any) -> jax.Array:
    df, df_resid = lax.stop_gradient((df, nobs - rank))
    defined = ~jnp.isnan(F) & (df_resid > 0)
    df, df_resid = positive(df), positive(df_resid)
    ncp = jnp.where(defined, F, 0) * df
    return only(defined, noncentral_f_sf(f_critical(alpha, df, df_resid), df, df_resid, ncp))


def _sample_size(*test: jax.Array) -> jax.Array:
    """Double until the power is enough, then bisect."""
    F, df, nobs, rank, alpha, goal = jnp.broadcast_arrays(*lax.stop_gradient(test))
    per_row, most = finite(F) / positive(nobs), 0.5 / epsilon(F.dtype)

    def unsettled(low: jax.Array, high: jax.Array) -> jax.Array:
        return (high - low > 1) & (low < most) & (per_row > 0)

    def step(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        n = jnp.where(jnp.isinf(high), 2 * low + 1, jnp.floor((low + high) / 2))
        enough, active = _power(n * per_row, df, n, rank, alpha) >= goal, unsettled(low, high)
        return jnp.where(active & ~enough, n, low), jnp.where(active & enough, n, high)

    start = rank, jnp.where(goal <= alpha, rank + 1, jnp.inf)
    return only(~jnp.isnan(F), lax.while_loop(lambda b: unsettled(*b).any(), step, start)[1])
