"""Freedman–Lane permutation and sign-flip tests, with max-t family-wise p-values.

The residuals r of the model under the hypothesis are shuffled, and the whole model is fitted to
them. With ‖r‖ = 1, effects a = Qᵀr and B an orthonormal basis of the tested ones, both t and F
increase with the partial correlation ‖Ba‖ / √(1 − ‖a‖² + ‖Ba‖²). Shuffling Q in place of r makes
all shuffles of all responses one matrix product.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions.draws import read_reps, read_seed
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    choice,
    count,
    data,
    execute,
    namespace,
    require_memory,
    tile_bytes,
)
from hatrix._fitting.fit import Fit
from hatrix._fitting.likelihood import per_model
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive, root
from hatrix._kernel import (
    Solution,
    finite,
    length,
    orthonormalize,
    over_triangle,
    rank_tolerance,
    row_products,
    total,
)
from hatrix._layouts import solve
from hatrix._layouts.problem import read_problem
from hatrix._resampling import shuffles

_GROUP = 512  # responses that meet the shuffled bases together


class PermutationTest(NamedTuple):
    """The result of `permutation_test`. It is NaN for a response that has no test."""

    statistic: Array
    """`(...)`: t for one row of L, and F for several."""
    pvalue: Array
    """`(...)`: for each response alone."""
    fwer_pvalue: Array
    """`(...)`: against the most extreme statistic of all the responses."""
    null_max: Array
    """`(shuffles,)`: that extreme in each shuffle, as |t|, t, −t or F."""
    status: Array
    """`(...)`: the `Status` flags of each response's fit."""


def permutation_test(
    X: ArrayLike,
    y: ArrayLike,
    L: ArrayLike,
    reps: int = 9999,
    seed: Any = 0,
    *,
    method: str = "permute",
    blocks: ArrayLike = None,
    alternative: str = "two-sided",
    axis: int = -1,
) -> PermutationTest:
    """Test Lβ = 0 for every response by Freedman and Lane's (1983) method.

    A p-value counts the data as one of the shuffles, so it is never 0. If the data can be shuffled
    in at most `reps` other ways, each is used once. A response that is not finite, is constant or
    is fitted perfectly has no test, and is left out of the family.

    Args:
        X: `(n, p)` of any rank, with the nuisance columns.
        y: `(..., n)`. All responses are shuffled alike, and form one family.
        L: `(p,)` for a t test, or `(k, p)` for one F test.
        reps: The number of random shuffles.
        seed: An integer or a JAX key.
        method: `"permute"` for exchangeable errors, `"flip"` for independent, symmetric ones.
        blocks: `(n,)` labels. Rows are permuted within their block, or change sign with it.
        alternative: `"two-sided"`, or for a t test `"greater"` or `"less"`.
        axis: The observation axis of `y`.
    """
    choice("method", method, ("permute", "flip"))
    choice("alternative", alternative, ("two-sided", "greater", "less"))
    numbers, key = read_reps(count("reps", reps)), read_seed(seed)
    problem = read_problem(X, y, axis=axis)
    (n, p), batch, flip = problem.shape, problem.y.batch, method == "flip"
    if problem.X.batch:
        raise ValueError(
            f"X must be one design (n, p) for the whole family, but got {problem.X.value.shape}. "
            "Use jax.vmap for several families."
        )
    if blocks is None:
        units = np.arange(n, dtype=np.int32) if flip else np.zeros(n, np.int32)
    else:
        units = shuffles.read_units(blocks, n, "blocks")
    if not flip and np.bincount(units).max() < 2:
        raise ValueError("No two rows share a block, so nothing can be permuted.")

    solution = solve(*problem.rows)
    rows = linear_rows(Fit(Estimate(solution)), L, "L")
    if rows.batch or not len(rows.value):
        raise ValueError(f"L must have shape ({p},) or (k, {p}), but got {rows.value.shape}.")
    if len(rows.value) > 1 and alternative != "two-sided":
        raise ValueError(f"alternative={alternative!r} needs a t test, with one row in L.")
    sign = {"two-sided": 0, "greater": 1, "less": -1}[alternative]

    design = solve(problem.X)
    tested = execute(_hypothesis, Operand(design), problem.X, rows)
    operands = Operand(solution, len(batch)), problem.X, problem.y, rows, Operand(tested)
    statistic, observed, residuals = execute(_observe, *operands, scratch=32 * n, sign=sign)

    table = (shuffles.all_signs if flip else shuffles.all_permutations)(units, reps)
    if table is None:
        table = shuffles.table(
            shuffles.signs if flip else shuffles.permutations, key, numbers, units
        )
    exceeded, extremes = _shuffle(tested, observed, residuals, table, sign)
    ordered = Operand(namespace(extremes).sort(extremes))
    pvalue, fwer_pvalue = execute(_pvalues, data(observed, 0), data(exceeded, 0), ordered)
    null_max = execute(_null_statistic, Operand(tested), data(extremes, 0))
    return PermutationTest(statistic, pvalue, fwer_pvalue, null_max, solution.status)


class _Hypothesis(NamedTuple):
    Q: Array
    basis: Array
    """`(k, p)`: B, with a row of zeros for a redundant row of L."""
    whiten: Array
    """`(k, k)`: takes Lβ̂ to the effects along B."""
    df: Array
    """0 where there is no test."""
    df_resid: Array


def _hypothesis(design: Solution, X: jax.Array, L: jax.Array) -> _Hypothesis:
    kept = orthonormalize(finite(L), rank_tolerance(L.dtype))[1] > 0
    load = jnp.where(kept[..., None], loadings(design, L), 0)
    basis, lengths = orthonormalize(load)
    identity = jnp.eye(L.shape[1], dtype=L.dtype)[None]
    lower = einsum("bki,bli->bkl", load, basis) + identity * (lengths == 0)[..., None]
    whiten = over_triangle(identity, lower.mT).mT
    df = jnp.where(is_estimable(design, L).all(-1), jnp.sum(lengths > 0, -1), 0)
    df, df_resid = df.astype(L.dtype), Estimate(design).df.astype(L.dtype)
    return _Hypothesis(orthonormal_basis(design, X), basis, whiten * kept[..., None], df, df_resid)


def _extremity(along: jax.Array, sign: int) -> jax.Array:
    """From the tested effects on axis 1: their square, with its sign in a one-sided test."""
    return sign * along[:, 0] * jnp.abs(along[:, 0]) if sign else total(along * along, 1)


def _observe(
    solution: Solution, X: Any, y: Any, L: Any, tested: _Hypothesis, *, sign: int
) -> tuple[jax.Array, ...]:
    """The statistic, the partial correlation, and r."""
    errors = fitted_block(solution, X, y, omit=False)[2]
    gap = row_products(finite(L), solution.finite_coef) / solution.scale[:, None]
    along = row_products(tested.whiten, gap)
    defined = ~solution.failed & (tested.df > 0) & (tested.df_resid > 0) & (solution.rss > 0)
    variance, squares = positive(Estimate(solution).variance), total(along * along, 1)
    if L.shape[1] == 1:
        statistic = along[:, 0] / root(variance)
    else:
        statistic = squares / positive(tested.df) / variance
    residuals = errors + row_products(tested.Q, row_products(tested.basis.mT, along))
    residuals = jnp.where(defined[:, None], residuals / positive(length(residuals))[:, None], 0)
    observed = _signed_root(_extremity(along, sign) / positive(squares + solution.rss))
    return only(defined, statistic), *lax.stop_gradient((only(defined, observed), residuals))


def _signed_root(square: jax.Array) -> jax.Array:
    return jnp.sign(square) * jnp.sqrt(jnp.abs(square))


def _threshold(observed: jax.Array) -> jax.Array:
    """What a shuffle must reach. One that ties with the data counts, whatever the rounding."""
    return observed - (1e-10 if is_double(observed.dtype) else 2e-5)


def _shuffle(
    tested: _Hypothesis, observed: Array, residuals: Array, table: Array, sign: int
) -> tuple[Array, Array]:
    """How many shuffles reach each response's correlation, and the largest in each shuffle."""
    xp, models, n = namespace(observed), math.prod(observed.shape), residuals.shape[-1]
    size = min(_GROUP, 1 << max(models - 1, 0).bit_length())
    groups = max(1, -(-models // size))
    require_memory(8 * groups * len(table), "The shuffles' maxima", "Lower reps.")
    extra = groups * size - models
    limits = xp.pad(observed.reshape(-1), (0, extra), constant_values=np.nan)
    residuals = xp.pad(residuals.reshape(-1, n), ((0, extra), (0, 0)))
    grouped = data(limits.reshape(groups, size), 1), data(residuals.reshape(groups, size, n), 2)
    operands = Operand(tested.Q), Operand(tested.basis), Operand(table), *grouped
    exceeded, extremes = execute(_count, *operands, scratch=tile_bytes(), sign=sign)
    return exceeded.reshape(-1)[:models].reshape(observed.shape), extremes.max(0)


def _count(*tile: jax.Array, sign: int) -> tuple[jax.Array, jax.Array]:
    return per_model(functools.partial(_count_group, sign=sign), *lax.stop_gradient(tile))


def _count_group(
    Q: Any, basis: Any, table: Any, observed: Any, residuals: Any, *, sign: int
) -> tuple[jax.Array, jax.Array]:
    (n, p), reps = Q.shape, len(table)
    steps = -(-reps // max(1, tile_bytes() // (32 * p * (n + len(observed)))))
    size = -(-reps // steps)
    threshold = _threshold(observed)
    threshold, columns = threshold * jnp.abs(threshold), residuals.T
    noise = 1 - _threshold(jnp.ones((), Q.dtype))

    def step(exceeded: jax.Array, chunk: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        rows, real = chunk
        shuffled = Q.T[:, None] * rows.astype(Q.dtype) if rows.dtype == jnp.int8 else Q.T[:, rows]
        effects = einsum("pcn,ng->pcg", shuffled, columns)
        along = total(basis.T[:, None, :, None] * effects[:, :, None])
        left = 1 - total(effects * effects) + total(along * along, 1)
        # A shuffle that lies in the span of the nuisance columns shows no effect.
        square = jnp.where(left > noise, _extremity(along, sign) / left, 0)
        exceeded += jnp.sum((square >= threshold) & real[:, None], 0, dtype=jnp.int32)
        return exceeded, jnp.where(jnp.isnan(observed), -jnp.inf, square).max(-1)

    chunks = jnp.pad(table, ((0, steps * size - reps), (0, 0))).reshape(steps, size, n)
    real = (jnp.arange(steps * size) < reps).reshape(steps, size)
    exceeded, extremes = lax.scan(step, jnp.zeros_like(observed, jnp.int32), (chunks, real))
    return exceeded, _signed_root(extremes.reshape(-1)[:reps])


def _pvalues(observed: Any, exceeded: Any, extremes: Any) -> tuple[jax.Array, jax.Array]:
    observed, extremes = lax.stop_gradient((observed, extremes[0]))

    def share(reached: jax.Array) -> jax.Array:
        return only(
            ~jnp.isnan(observed), (reached + 1).astype(observed.dtype) / (len(extremes) + 1)
        )

    return share(exceeded), share(len(extremes) - jnp.searchsorted(extremes, _threshold(observed)))


def _null_statistic(tested: _Hypothesis, correlation: jax.Array) -> jax.Array:
    tested, correlation = lax.stop_gradient((tested, correlation))
    F = correlation**2 / jnp.maximum(1 - correlation**2, 0) * tested.df_resid / tested.df
    one_row = tested.basis.shape[1] == 1
    return only(jnp.isfinite(correlation), jnp.sign(correlation) * jnp.sqrt(F) if one_row else F)
