"""Fits drawn from their exact distribution under Gaussian errors, without drawing any rows.

In the orthonormal basis Q = XT the errors are z ~ N(0, σ²I), so that β̂ = β + Tz, and RSS is σ²χ²
on n − r degrees of freedom, independently. Gaussian predictors make T random too: the triangular
factor of their centred cross-products is AU, where UᵀU is their covariance, A is standard normal
above its diagonal, and A²ⱼⱼ is χ² on n − j degrees of freedom (Bartlett's decomposition).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions.draws import chi_squares, normals, numbered, read_reps, read_seed
from hatrix._execution import ArrayLike, Operand, as_arrays, broadcast_batches, count, data, execute
from hatrix._fitting.fit import Fit
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import root
from hatrix._kernel import Solution, Status, finite, flag, total
from hatrix._simulation.truth import Truth, read_parameters, read_truth, with_parameters

_CONSTANT = ("aliased", "centered", "scale", "nobs", "log_weight")  # the same in every replicate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GaussianDesign:
    """An intercept and k predictors, whose `n` rows are drawn afresh from N(`mean`, `cov`)."""

    n: int = dataclasses.field(metadata={"static": True})
    cov: ArrayLike
    """`(..., k, k)`, symmetric and positive definite. Any other is flagged as not finite."""
    mean: ArrayLike = 0.0
    """`(..., k)`."""


def sample_fits(
    X: ArrayLike | GaussianDesign,
    coef: ArrayLike,
    sigma2: ArrayLike,
    reps: int | range,
    seed: Any = 0,
    *,
    weights: ArrayLike = None,
    ginv: str = "drop",
) -> Fit:
    """A `Fit` of batch shape `(reps, ...)`, distributed as `ols(X, y)` for y ~ N(Xβ, σ²W⁻¹).

    The cost of a replicate does not depend on n. Replicate i depends only on the seed and i, and
    the models of a batch share their random numbers. Draws have the resolution of `normal`.

    Args:
        X: `(..., n, p)` of any rank, or a `GaussianDesign`.
        coef: `(..., p)`, the true β.
        sigma2: `(...)`, the variance of the errors.
        reps: How many replicates, or a `range` of them.
        seed: An integer or a JAX key.
        weights: `(..., n)` precision weights, for a fixed design.
        ginv: As in `ols`.

    Examples:
        >>> import hatrix as hx
        >>> hx.sample_fits(hx.add_intercept(range(20)), [1.0, 0.1], 1.0, 1000).pvalue.shape
        (1000, 2)
    """
    is_min_norm(ginv)
    numbers, key = read_reps(reps), Operand(read_seed(seed))
    sample: Callable
    if isinstance(X, GaussianDesign):
        if weights is not None:
            raise ValueError("weights need a fixed design, but X is a GaussianDesign.")
        model, sample, shared = _read_gaussian(X, coef, sigma2), _sample_gaussian, {}
        base = model[0]
    else:
        model, sample = read_truth(X, coef, sigma2, weights), _sample_fixed
        base = model.solution
        shared = {"inverse": base.inverse[None]}
    shared |= {name: getattr(base, name)[None] for name in _CONSTANT}
    batch, p = base.status.shape, base.coef.shape[-1]
    each = (2 * p + 3 + p * p * ("inverse" not in shared)) * base.coef.dtype.itemsize
    index = numbered(numbers, each * math.prod(batch)).reshape(-1, *[1] * len(batch))
    operands = Operand(model, len(batch)), key, data(index, 0)
    solution = execute(sample, *operands, scratch=8 * each)._replace(**shared)
    if isinstance(solution.status, jax.Array):
        solution = jax.tree.map(jnp.asarray, solution)
    return Fit(Estimate(solution), ginv)


def _noisy(truth: Solution, shift: Any, noise: Any, chi_square: Any, inverse: Any) -> Solution:
    """Add what errors of variance 1 do to the coefficients, `shift (p, b)`, and to the effects."""
    sigma, state = root(truth.rss), Estimate(truth)
    effects = truth.effects.T + sigma * noise
    mss, exact = total(effects * effects), ~truth.failed & (truth.rss == 0)
    status = (
        truth.status
        | flag(~truth.failed & (state.df == 0), Status.SATURATED)
        | flag(exact & (state.df > 0), Status.PERFECT_FIT)
        | flag(exact & (mss == 0), Status.CONSTANT_RESPONSE)
    )
    coef = truth.coef + (sigma * truth.scale * shift).T
    varying = {"inverse": inverse, "coef": coef, "effects": effects.T, "mss": mss, "status": status}
    return Solution(rss=truth.rss * chi_square, **varying, **dict.fromkeys(_CONSTANT))


def _sample_fixed(truth: Truth, key: jax.Array, index: jax.Array) -> Solution:
    solution, constant = truth.solution, truth.constant.T
    z = normals(key, index, len(constant)).astype(constant.dtype)
    z = jnp.where(solution.aliased.T, 0, z)
    shift = total(solution.live_inverse.T * z[:, None])
    chi_square = chi_squares(key, index, Estimate(solution).df[None])[0].astype(z.dtype)
    return _noisy(solution, shift, z - constant * total(constant * z), chi_square, None)


def _read_gaussian(design: GaussianDesign, coef: ArrayLike, sigma2: ArrayLike) -> Any:
    cov, mean = as_arrays(cov=design.cov, mean=design.mean)
    if cov is None or cov.ndim < 2 or not 0 < cov.shape[-1] == cov.shape[-2]:
        raise ValueError(f"cov must have shape (..., k, k), but got {np.shape(cov)}.")
    k = cov.shape[-1]
    if mean is None or mean.shape[-1:] not in ((), (k,)):
        raise ValueError(f"mean must have shape (..., {k}) like cov, but got {np.shape(mean)}.")
    n = count("n", design.n, minimum=k + 1)
    if n >> 31:
        raise ValueError(f"n must be below 2**31, but got {n}.")
    coef, sigma2 = read_parameters(coef, sigma2, k + 1, cov, mean)
    cov, mean = data(cov, 2, coef.dtype), data(mean if mean.ndim else mean[None], 1, coef.dtype)
    broadcast_batches(cov=cov.batch, mean=mean.batch, coef=coef.batch, sigma2=sigma2.batch)
    return execute(_gaussian_truth, cov, mean, coef, sigma2, data(np.asarray(n, np.int32), 0))


def _gaussian_truth(cov: Any, mean: Any, coef: Any, sigma2: Any, n: Any) -> tuple[Any, ...]:
    """The truth, with U⁻¹ for its inverse and Uβ for its effects, and the means times U⁻¹."""
    identity, held = jnp.eye(cov.shape[-1], dtype=cov.dtype), lax.stop_gradient(cov)
    variances = jnp.diagonal(held, axis1=1, axis2=2)
    pivots = jnp.diagonal(jnp.linalg.cholesky(held), axis1=1, axis2=2)
    units = jnp.sqrt(variances[:, None]) * jnp.sqrt(variances[..., None])
    valid = (
        jnp.all(pivots * pivots > 16 * epsilon(cov.dtype) * variances, -1)
        & jnp.all(jnp.abs(held - held.mT) <= 1e-5 * units, (1, 2))
        & jnp.isfinite(mean).all(-1)
    )
    U = jnp.linalg.cholesky(jnp.where(valid[:, None, None], cov, identity)).mT
    inverse = lax.linalg.triangular_solve(U, jnp.broadcast_to(identity, U.shape))
    design = Solution(*[None] * len(Solution._fields))._replace(
        inverse=inverse,
        aliased=jnp.zeros_like(coef, bool),
        centered=jnp.ones(1, bool),
        nobs=n,
        log_weight=jnp.zeros(1, cov.dtype),
        status=flag(~valid, Status.NON_FINITE),
    )
    signal = jnp.sum(U * finite(coef)[:, None, 1:], -1)
    center = jnp.sum(finite(mean)[..., None] * inverse, 1)
    return with_parameters(design, coef, signal, sigma2), center


def _sample_gaussian(model: tuple[Solution, Any], key: jax.Array, index: jax.Array) -> Solution:
    """With the model axis last. X = [1, Z] has the factor [[√n, √n z̄ᵀ], [0, AU]]."""
    truth, center = model
    k, dtype = center.shape[-1], center.dtype
    above = np.triu(np.ones((k, k), bool), 1)
    draws = normals(key, index, 2 * k + 1 + above.sum()).astype(dtype)
    df = truth.nobs - np.arange(1, k + 2, dtype=np.int32)[:, None]
    squares = chi_squares(key, index, df).astype(dtype)
    diagonal, identity = jnp.sqrt(squares[:k]), np.eye(k, dtype=dtype)[..., None]
    A = jnp.where(above[..., None], draws[2 * k + above.cumsum().reshape(k, k)], 0)

    def add_row(B: jax.Array, row: Any) -> tuple[jax.Array, None]:
        i, unit, entries, pivot = row  # row i of AB = I, from the last row up
        return B.at[i].set((unit - total(entries[:, None] * B)) / pivot), None

    rows = jnp.arange(k), identity, A, diagonal
    B = lax.scan(add_row, jnp.zeros_like(A), rows, reverse=True)[0]
    lower = total(truth.inverse.T[:, :, None] * B[:, None])
    z, first = draws[: k + 1], lax.rsqrt(truth.nobs.astype(dtype))
    upper = -total((center.T + first * draws[k + 1 : 2 * k + 1])[:, None] * B)
    slopes = jnp.concatenate([upper[None], lower])
    intercept = np.eye(k + 1, 1, dtype=dtype) * first * jnp.ones_like(z[0])
    T = jnp.concatenate([intercept[:, None], slopes], 1)

    signal = total(A * truth.effects.T[None], 1) + diagonal * truth.effects.T
    truth = truth._replace(effects=jnp.pad(signal, ((1, 0), (0, 0))).T)
    shift = intercept * z[0] + total(slopes * z[None, 1:], 1)
    return _noisy(truth, shift, z.at[0].set(0), squares[k], jnp.moveaxis(T, -1, 0))
