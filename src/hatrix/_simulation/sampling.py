"""Fits drawn from their exact distribution under Gaussian errors, without drawing any rows.

In the orthonormal basis Q = XT the errors are z ~ N(0, σ²I), so that β̂ = β + Tz, and RSS is σ²χ²
on n − r degrees of freedom, independently. Gaussian predictors make T random too: the triangular
factor of their centred cross-products is AU, where UᵀU is their covariance, A is standard normal
above its diagonal, and A²ⱼⱼ is χ² on n − j degrees of freedom (Bartlett's decomposition).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from hatrix._distributions.draws import Seed, chi_squares, normals, numbered, read_reps, read_seed
from hatrix._execution import Array, ArrayLike, Operand, data, namespace, ops, prepare, xp
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import (
    DESIGN_FIELDS,
    FAILED,
    Block,
    Solution,
    Status,
    column_products,
    finite,
    flag,
    length,
    orthonormal_basis,
    power_of_two,
    row_products,
    total,
)
from hatrix._layouts import solve
from hatrix._simulation.truth import GaussianDesign, is_valid, read_truth


def sample_fits(
    X: ArrayLike | GaussianDesign,
    coef: ArrayLike,
    sigma2: ArrayLike,
    reps: int | range,
    seed: Seed = 0,
    *,
    weights: ArrayLike | None = None,
    ginv: Ginv = "drop",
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
    problem, beta, variance, n = read_truth(X, coef, sigma2, weights)
    fixed, p = n is None, problem.shape[1]
    rows = Operand(None if n is None else np.asarray(n, np.int32))
    law = prepare_on_rows(
        _fixed if fixed else _random, solve(problem), problem, beta, variance, rows
    )
    index = numbered(numbers, 8 * (2 * p + 4 + p * p * (not fixed)) * math.prod(law.batch))
    # A replicate's number goes in as a 1 × 1 matrix, as its work is that of a model with matrices.
    replicates = data(index.reshape(-1, *[1] * law.ndim, 1, 1), 2)
    drawn = prepare(_sample_fixed if fixed else _sample_random, law, key, replicates)
    common = law.map(lambda a: a[None])
    common = common if namespace(drawn) is np else common.on_device()
    fields = common.value.design | {"scale": common.value.scale} | drawn.value
    return Fit(Estimate(Solution(**fields)), drawn.dtype, ginv)


class _Law(NamedTuple):
    """What the distribution of a model's solution depends on."""

    design: dict[str, Array]
    """The `DESIGN_FIELDS`."""
    coef: Array
    effects: Array
    """`(b, p)`: those of Xβ about its mean, over `scale` like the next two."""
    baseline: Array
    sigma: Array
    scale: Array
    constant: Array
    """`(b, p)`: the unit vector along QᵀW1 if X spans a constant, and otherwise 0."""
    df: Array
    status: Array


def _fixed(design: Solution, block: Block, coef: Array, sigma2: Array, _: None) -> _Law:
    Q, X, weights = orthonormal_basis(block, design), block.kept(finite(block.X)), block.row_weights
    size = root(weights.sum(-1))
    share = xp.where(design.centered[:, None], weights / positive(size * size)[:, None], 0)
    center, beta = column_products(X, share), finite(coef)
    effects = column_products(Q, weights * row_products(X - center[:, None], beta))
    # Move β along the null vectors until its aliased entries are 0, as those of a fit are.
    pivots = xp.diagonal(design.inverse, axis1=1, axis2=2)
    moved = row_products(design.null_vectors, beta / xp.where(pivots == 0, 1, pivots))
    return _law(
        {name: getattr(design, name) for name in DESIGN_FIELDS},
        only(xp.isfinite(coef), xp.where(design.aliased, 0, beta - moved)),
        sigma2,
        (effects, size * total(center * beta, -1), size[:, None] * column_products(Q, share)),
        design.df_resid,
        design.status & (FAILED | int(Status.RANK_DEFICIENT)),
    )


def _random(design: Solution, block: Block, coef: Array, sigma2: Array, n: Array) -> _Law:
    """That of one row. Its mean is the baseline, and the effects of the predictors are Uβ."""
    p, means = coef.shape[-1], row_products(finite(block.X), finite(coef))
    first, lost = xp.eye(1, p), flag(xp.any(design.aliased, -1), Status.ACCURACY_LOST)
    fields = {name: getattr(design, name) for name in DESIGN_FIELDS}
    fields = fields | {"nobs": n, "centered": ~design.failed}
    signal = means * (1 - first), means[:, 0], first
    return _law(fields, coef, sigma2, signal, n - p, design.status & FAILED | lost)


def _law(design: dict, coef: Array, sigma2: Array, signal: tuple, df: Array, status: Array) -> _Law:
    (effects, baseline, constant), sigma = signal, root(finite(sigma2))
    status = status | flag(~is_valid(coef, sigma2), Status.NON_FINITE)
    good = status & FAILED == 0
    status = status | flag(good & (df == 0), Status.SATURATED)
    status = status | flag(good & (df > 0) & (sigma == 0), Status.PERFECT_FIT)
    status = status | flag(good & (sigma == 0) & (length(effects) == 0), Status.CONSTANT_RESPONSE)
    scale = power_of_two(xp.where(sigma > 0, sigma, positive(length(effects))))
    scaled = effects / scale[:, None], baseline / scale, sigma / scale
    return _Law(design, only(good[:, None], coef), *scaled, scale, constant, df, status)


def _noisy(law: _Law, z: Array, shift: Array, chi_square: Array) -> dict[str, Array]:
    """Add errors of variance 1, whose effects `z (p, b)` `shift` the coefficients."""
    mean = total(law.constant.T * z)
    effects = law.effects.T + law.sigma * (z - law.constant.T * mean)
    return {
        "coef": law.coef + (law.sigma * law.scale * shift).T,
        "effects": effects.T,
        "baseline": law.baseline + law.sigma * mean,
        "rss": law.sigma**2 * chi_square,
        "mss": total(effects * effects),
        "status": law.status,
    }


def _sample_fixed(law: _Law, key: Array, index: Array) -> dict[str, Array]:
    index = index[:, 0, 0]
    z = normals(key, index, law.coef.shape[-1]).astype(float)
    z = xp.where(law.design["aliased"].T, 0, z)
    shift = total(law.design["inverse"].T * z[:, None])
    return _noisy(law, z, shift, chi_squares(key, index, law.df[None])[0].astype(float))


def _sample_random(law: _Law, key: Array, index: Array) -> dict[str, Array]:
    """With the model axis last. X = [1, Z] has the factor [[√n, √n z̄ᵀ], [0, AU]]."""
    n, k, columns = law.design["nobs"], law.coef.shape[-1] - 1, law.design["inverse"].T[1:]
    index, above = index[:, 0, 0], np.triu(np.ones((k, k), bool), 1)
    draws = normals(key, index, 2 * k + 1 + int(above.sum())).astype(float)
    squares = chi_squares(key, index, n - np.arange(1, k + 2, dtype=np.int32)[:, None])
    diagonal, identity = xp.sqrt(squares[:k].astype(float)), np.eye(k)[..., None]
    A = xp.where(above[..., None], draws[2 * k + above.cumsum().reshape(k, k)], 0)

    def add_row(B: Array, row: Any) -> tuple[Array, None]:
        i, unit, entries, pivot = row  # row i of AB = I, from the last row up
        return ops.with_row(B, i, (unit - total(entries[:, None] * B)) / pivot), None

    z, first, means = draws[: k + 1], 1 / xp.sqrt(n.astype(float)), draws[k + 1 : 2 * k + 1]
    if k <= ops.UNROLLED:
        rows: dict[int, Array] = {}
        for i in reversed(range(k)):
            rows[i] = (identity[i] - sum(A[i, j] * row for j, row in rows.items())) / diagonal[i]
        B = xp.stack([rows[i] for i in range(k)])
        lower = total(columns[:, 1:, None] * B[:, None])
    else:
        steps = xp.arange(k), identity, A, diagonal
        B = ops.scan(add_row, xp.zeros_like(A), steps, reverse=True)[0]
        lower = ops.einsum("jib,jkb->ikb", columns[:, 1:], B)
    upper = total((columns[:, 0] - first * means)[:, None] * B)
    slopes = xp.concatenate([upper[None], lower])
    intercept = np.eye(k + 1, 1) * first * xp.ones_like(z[0])
    T = xp.concatenate([intercept[:, None], slopes], 1)

    signal = law.effects.T[1:]
    law = law._replace(
        effects=xp.pad(total(A * signal[None], 1) + diagonal * signal, ((1, 0), (0, 0))).T,
        baseline=law.baseline / first + total(means * signal),
    )
    shift = intercept * z[0] + total(slopes * z[None, 1:], 1)
    return _noisy(law, z, shift, squares[k].astype(float)) | {"inverse": xp.moveaxis(T, -1, 0)}
