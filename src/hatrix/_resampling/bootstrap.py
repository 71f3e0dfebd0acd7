"""The pairs, residual and wild bootstraps.

Least squares is linear in y, so each resample moves β̂ by a linear function of the residuals e.
With a shared design, all resamples of all responses are then one matrix product.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._distributions.draws import read_reps, read_seed
from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    choice,
    concrete,
    data,
    execute,
    namespace,
    require_memory,
)
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._inference.sandwich import leverages
from hatrix._kernel import Solution, finite, length, row_products
from hatrix._layouts import solve
from hatrix._layouts.problem import read_problem
from hatrix._resampling import shuffles

_TABLES = {"pairs": shuffles.counts, "residual": shuffles.picks, "wild": shuffles.signs}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bootstrap:
    """The result of `bootstrap`. A frozen pytree."""

    coef: Array
    """`(..., p)`: the estimates from the data, as in `ols`."""
    draws: Array
    """`(reps, ..., p)`: those from each resample, and NaN where it does not determine one."""
    status: Array
    """`(...)`: the `Status` flags of the fit to the data."""

    @property
    def failed(self) -> Array:
        """`(..., p)`: the number of draws that are NaN. The summaries leave them out."""
        return execute(_failed, self._draws())

    @property
    def stderr(self) -> Array:
        """`(..., p)`: the standard deviation of the draws."""
        return execute(_stderr, self._draws())

    def conf_int(self, level: float = 0.95, kind: str = "percentile") -> tuple[Array, Array]:
        """`(lower, upper)`, each `(..., p)`.

        A `"percentile"` interval runs between two quantiles of the draws, and a `"basic"` one is
        its mirror image about `coef`. Quantile q is draw number q·(reps + 1) in order of size.
        """
        choice("kind", kind, ("percentile", "basic"))
        number = concrete(level, "level", "Pass a Python number.")
        if number.ndim or number.dtype.kind != "f" or not 0 < number < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
        # NumPy sorts many times faster than XLA does on a CPU.
        ordered = self._draws().map(lambda a: namespace(a).sort(a, axis=-1))
        tail = data(np.asarray((1 - number) / 2), 0, ordered.dtype)
        lower, upper = execute(_quantiles, ordered, tail)
        if kind == "basic":
            return 2 * self.coef - upper, 2 * self.coef - lower
        return lower, upper

    def _draws(self) -> Operand:
        axis = self.draws.ndim - self.coef.ndim - 1
        return data(namespace(self.draws).moveaxis(self.draws, axis, -1), 1, self.draws.dtype)


def bootstrap(
    X: ArrayLike,
    y: ArrayLike,
    reps: int | range = 999,
    seed: Any = 0,
    *,
    method: str = "pairs",
    clusters: ArrayLike = None,
    axis: int = -1,
) -> Bootstrap:
    """Resample the coefficients of every model. All models are resampled alike.

    Args:
        X: `(..., n, p)`, of any rank.
        y: `(..., n)`.
        reps: How many resamples, or a `range` of them.
        seed: An integer or a JAX key.
        method: `"pairs"` draws rows with replacement. `"residual"` draws centred residuals, times
            √(n/df). `"wild"` gives each residual a random sign, and divides it by √(1 − leverage).
        clusters: `(n,)` labels. Whole clusters are then drawn, or change sign without rescaling.
        axis: The observation axis of `y`.
    """
    choice("method", method, tuple(_TABLES))
    numbers, key, problem = read_reps(reps), read_seed(seed), read_problem(X, y, axis=axis)
    (n, p), X = problem.shape, problem.X
    if clusters is None:
        units = np.arange(n, dtype=np.int32)
    else:
        units = shuffles.read_units(clusters, n, "clusters")
        if method == "residual" or units.max() == 0:
            raise ValueError('clusters needs two or more labels, and method="pairs" or "wild".')
    models = math.prod(np.broadcast_shapes(X.batch, problem.y.batch))
    each = len(numbers) * p * X.dtype.itemsize
    nbytes = each * (models + (p + 4) * math.prod(X.batch) * (method == "pairs"))
    require_memory(nbytes, f"{len(numbers):,} resamples", "Work on slices of the batch.")

    table = shuffles.table(_TABLES[method], key, numbers, units)
    solution = solve(*problem.rows)
    designs = ABSENT
    if method == "pairs":
        each_resample = X.map(lambda a: a[..., None, :, :], X.ndim + 1)
        designs = Operand(solve(each_resample, weights=data(table, 1, X.dtype)), X.ndim)
    operands = Operand(solution, solution.status.ndim), X, problem.y, Operand(table), designs
    scratch = 3 * each + 32 * n * p
    draws = execute(
        _resample, *operands, scratch=scratch, method=method, clustered=clusters is not None
    )
    return Bootstrap(solution.coef, namespace(draws).moveaxis(draws, -1, 0), solution.status)


def _resample(
    solution: Solution, X: Any, y: Any, table: Any, designs: Any, *, method: str, clustered: bool
) -> jax.Array:
    """`(b, p, reps)`: the coefficients of each resample."""
    block, Q, e = fitted_block(solution, X, y, omit=False)
    (n, _), table, df = X.shape[1:], table[0], Estimate(solution).df
    defined = (~solution.aliased & (df > 0)[:, None])[..., None]
    if method == "pairs":
        scores = einsum("bpn,rn->bpr", finite(X).mT * e[:, None], table.astype(e.dtype))
        T = designs.live_inverse
        shift = einsum("brij,bjr->bir", einsum("brik,brjk->brij", T, T), scores)
        defined &= _determined(solution, designs).mT
    else:
        readers = einsum("bpk,bnk->bpn", solution.live_inverse, Q)  # β̂ = readers·y
        if method == "residual":
            e = (e - e.mean(-1, keepdims=True)) * jnp.sqrt(n / positive(df).astype(e.dtype))[
                :, None
            ]
            shift = _read_picked(readers, e, table)
        else:
            leverage, pinned = leverages(block, Q)
            if not clustered:
                e = e / jnp.sqrt(jnp.where(pinned, 1, 1 - leverage))
            shift = einsum("bpn,rn->bpr", readers * e[:, None], table.astype(e.dtype))
            # The residual of a row of leverage 1 says nothing about its error.
            unseen = length(jnp.where(pinned[:, None], readers, 0))
            defined &= (unseen <= (1e-6 if is_double(e.dtype) else 3e-3) * length(readers))[
                ..., None
            ]
    return only(defined, solution.finite_coef[..., None] + shift * solution.scale[:, None, None])


def _read_picked(readers: jax.Array, e: jax.Array, picks: jax.Array) -> jax.Array:
    """`(b, p, reps)`: readers·e[picks]."""
    if len(readers) > 1 or len(e) <= readers.shape[1]:
        return jnp.moveaxis(
            jax.lax.map(lambda rows: row_products(readers, e[:, rows]), picks), 0, -1
        )
    moved = jax.vmap(lambda rows: jax.ops.segment_sum(readers[0].T, rows, len(rows)))(picks)
    return einsum("bn,rnp->bpr", e, moved)


def _determined(solution: Solution, designs: Solution) -> jax.Array:
    """`(b, reps, p)`: whether a resample estimates what each coefficient of the data's fit does.

    With aliased columns that is the coefficient plus what it absorbs from them.
    """
    models, reps, p = designs.aliased.shape
    null = solution.null_vectors[:models]
    pivots = jnp.diagonal(null, axis1=1, axis2=2)
    L = jnp.eye(p, dtype=null.dtype) - null / jnp.where(pivots == 0, 1, pivots)[:, None]
    flat = jax.tree.map(lambda a: a.reshape(models * reps, *a.shape[2:]), designs)
    return is_estimable(flat, jnp.repeat(L, reps, 0)).reshape(models, reps, p)


def _failed(draws: jax.Array) -> jax.Array:
    return jnp.isnan(draws).sum(-1, dtype=jnp.int32)


def _stderr(draws: jax.Array) -> jax.Array:
    known = (draws.shape[-1] - _failed(draws)).astype(draws.dtype)
    origin = jax.lax.stop_gradient(finite(jnp.nanmax(draws, -1, keepdims=True)))
    draws = draws - origin  # so that equal draws leave exactly 0
    mean = finite(draws).sum(-1) / positive(known)
    return only(known > 1, length(finite(draws - mean[:, None])) / jnp.sqrt(positive(known - 1)))


def _quantiles(ordered: jax.Array, tail: jax.Array) -> tuple[jax.Array, jax.Array]:
    """NaN where there are too few draws to reach so far into the tails."""
    known = (ordered.shape[-1] - _failed(ordered)).astype(ordered.dtype)
    reach = tail * (known + 1) - 1

    def at(place: jax.Array) -> jax.Array:
        place = jnp.clip(place, 0, positive(known) - 1)
        both = jnp.stack([jnp.floor(place), jnp.ceil(place)], -1).astype(jnp.int32)
        below, above = jnp.take_along_axis(finite(ordered), both, -1).T
        return only(reach > -1e-4, below + (above - below) * (place - jnp.floor(place)))

    return at(reach), at(known - 1 - reach)
