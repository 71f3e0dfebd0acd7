"""The bootstrap of the coefficients, and its intervals."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from hatrix._distributions import t_critical
from hatrix._distributions.draws import Seed, read_reps, read_seed
from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    Result,
    Tree,
    choice,
    concrete,
    data,
    execute,
    is_traced,
    lazy,
    namespace,
    ops,
    prepare,
    require_memory,
    rounded,
    same_rows,
    static,
    xp,
)
from hatrix._inference.numerics import only, positive
from hatrix._inference.rows import on_rows
from hatrix._kernel import Solution, finite, length
from hatrix._layouts import NanPolicy, Problem, read_problem, solve
from hatrix._resampling import shuffles, wild
from hatrix._resampling.resamples import Method, Resamples, resample, wild_reaches
from hatrix._resampling.units import in_use, read_units

Interval: TypeAlias = Literal["studentized", "percentile", "basic"]


class _Postponed(Tree):
    """What `wild_reaches` needs, each part with all batch axes. Only one kind of interval reads it.

    It takes most of the time of a wild bootstrap, unless `jit` sees that it is not used.
    """

    solution: Solution
    rows: tuple[Array | None, ...]
    units: tuple[Any, Any]
    omit: bool = static()
    slots: int = static()

    def reaches(self, dtype: np.dtype) -> Array:
        ndim = self.solution.status.ndim
        rows = (Operand(a, ndim, dtype, a is not None and a.dtype != bool) for a in self.rows)
        X, y, weights, offset = rows
        given = Operand(self.solution, ndim, dtype), Problem(X, y, weights, offset, self.omit)
        units = (Operand(a, ndim) for a in self.units)
        return on_rows(wild_reaches, *given, *units, slots=self.slots)


class Bootstrap(Result):
    """The result of `bootstrap`. Indexing it picks models, and keeps all their draws."""

    coef: Array
    """`(..., p)`: the estimates from the data, as in `ols`."""
    _resamples: Resamples
    _postponed: _Postponed | None = None

    _batched_like = "coef", 1

    @property
    def status(self) -> Array:
        """`(...)`: the `Status` flags of the fit to the data."""
        return self._resamples.status

    @lazy
    def draws(self) -> Array:
        """`(reps, ..., p)`: the estimates from each resample, or NaN where it determines none."""
        draws = self.coef[..., None] + self._resamples.shifts
        return namespace(draws).moveaxis(draws, -1, 0)

    @lazy
    def failed(self) -> Array:
        """`(..., p)`: the number of draws that are NaN. The summaries leave them out."""
        return self._apply(_failed, self._resamples.shifts)

    @lazy
    def stderr(self) -> Array:
        """`(..., p)`: the standard deviation of the draws."""
        return self._apply(_stderr, self._resamples.shifts, self._resamples.jackknife[..., None])

    def conf_int(self, level: float = 0.95, kind: Interval = "studentized") -> tuple[Array, Array]:
        """`(lower, upper)`, each `(..., p)`, and NaN if there are too few draws for this level.

        A `"studentized"` interval is `coef` ± its standard error times a quantile of the resamples'
        |t|. With clusters those come from wild resamples, and it is no shorter than the jackknife's
        t interval. A `"percentile"` interval runs between two quantiles of the draws, and a
        `"basic"` one is its mirror image about `coef`. Those two are for large samples. Quantile q
        is number q·(reps + 1) in order of size.
        """
        choice("kind", kind, get_args(Interval))
        number = concrete(level, "level", "Pass a Python number.")
        if number.ndim or number.dtype.kind != "f" or not 0 < number < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
        shifts, _, jackknife, df, _ = self._resamples
        values = self._reaches if kind == "studentized" else shifts
        ordered = namespace(values).sort(values, axis=-1)  # XLA's sort is far slower on a CPU
        others = self.coef[..., None], jackknife[..., None], df[..., None, None]
        return self._apply(_interval, ordered, *others, alpha=1 - float(number), kind=kind)

    @lazy
    def _reaches(self) -> Any:
        if self._postponed is None:
            return self._resamples.reaches
        return self._postponed.reaches(self.coef.dtype)

    def _apply(self, statistic: Callable, *arrays: Array, **options: Any) -> Any:
        return execute(statistic, *(data(a, 1, self.coef.dtype) for a in arrays), **options)


def bootstrap(
    X: ArrayLike,
    y: ArrayLike,
    reps: int | range = 999,
    seed: Seed = 0,
    *,
    method: Method = "pairs",
    clusters: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Bootstrap:
    """Resample the coefficients of every model. Models with the same rows are resampled alike.

    A coefficient that rests in part on a single row or cluster has no standard error or interval,
    except by the residual bootstrap.

    Args:
        X: `(..., n, p)`, of any rank.
        y: `(..., n)`.
        reps: How many resamples, or a `range` of them.
        seed: An integer or a JAX key.
        method: `"pairs"` draws rows with replacement. `"residual"` draws centred residuals, times
            √(n/df). `"wild"` gives each residual a random sign, and divides it by √(1 − leverage).
        clusters: `(n,)` labels. Whole clusters are then drawn, or change sign without rescaling.
        weights: As in `ols`, like `offset`, `nan_policy` and `axis`. Only rows in use are drawn.
    """
    choice("method", method, get_args(Method))
    if method == "residual" and clusters is not None:
        raise ValueError('clusters needs method="pairs" or "wild".')
    same_rows(axis, X=X, y=y, clusters=clusters)
    problem = read_problem(X, y, weights, offset, nan_policy, axis)
    (n, p), numbers, key = problem.shape, read_reps(reps), read_seed(seed)
    units, batch = read_units(clusters, n, "clusters"), problem.batch
    distinct = batch if problem.omit else problem._replace(y=ABSENT, offset=ABSENT).batch
    each = 3 * math.prod(batch) + (p + 4) * math.prod(distinct) * (method == "pairs")
    nbytes = 8 * p * (len(numbers) * each + 4 * n * p)
    require_memory(nbytes, f"{len(numbers):,} resamples", "Work on slices of the batch.")

    solved, wilds, table, designs = solve(problem), ABSENT, ABSENT, ABSENT
    if method == "wild" or clusters is not None:
        wilds = wild.tables(key, numbers, units.slots)
    if method != "wild":
        kind = shuffles.counts if method == "pairs" else shuffles.picks
        table = shuffles.table(kind, key, numbers, in_use(problem, units))
    if method == "pairs":
        designs = _resampled_designs(problem, solved, table)
    codes = Operand(None if clusters is None else units.codes)
    operands = codes, Operand(wilds.value and wilds.value[1]), table, designs
    found = on_rows(resample, solved, problem, *operands, method=method, slots=units.slots)
    coef = namespace(found).asarray(rounded(solved.value.coef, found.shifts.dtype))
    if found.reaches is not None:
        return Bootstrap(coef, found)
    held = sum(leaf.size for leaf in jax.tree.leaves(problem.rows))
    if is_traced(found) or held > found.shifts.size:  # so that waiting never takes more room
        reaches = on_rows(wild_reaches, solved, problem, codes, wilds, slots=units.slots)
        return Bootstrap(coef, found._replace(reaches=reaches))
    rows = tuple(a.aligned(len(batch)).map(lambda a: a.copy()).value for a in problem.rows)
    others = codes.aligned(len(batch)).value, wilds.aligned(len(batch)).value
    return Bootstrap(coef, found, _Postponed(solved.value, rows, others, problem.omit, units.slots))


def _resampled_designs(problem: Problem, solved: Operand, counts: Operand) -> Operand:
    """The solution for the design of each resample, with the resamples as an axis of one model.

    The data have decided which columns are aliased. A resample of few distinct rows may be nearly
    singular by chance, which is not to be taken for rounding in float32 data.
    """
    X, weights, aliased = problem.X, problem.weights, solved.holding(solved.value.aliased)
    if is_traced(aliased) or aliased.value.any():
        X = prepare(_without, X, aliased)
    times = data(counts.value, 1, problem.dtype)
    if weights.value is not None and weights.value.dtype != bool:
        times = prepare(_product, times, weights.map(lambda a: a[..., None, :], weights.ndim + 1))
    each = Problem(X.map(lambda a: a[..., None, :, :], X.ndim + 1), weights=times)
    solved = solve(each, exact=True)
    return solved.holding(solved.value, solved.ndim - 1)


def _without(X: Array, aliased: Array) -> Array:
    return xp.where(aliased[:, None], 0, X)


def _product(times: Array, weights: Array) -> Array:
    return times * finite(weights)


def _failed(shifts: Array) -> Array:
    return xp.isnan(shifts).sum(-1, dtype=np.int32)


def _stderr(shifts: Array, jackknife: Array) -> Array:
    known = 1.0 * (shifts.shape[-1] - _failed(shifts))
    spread = length(finite(shifts - (finite(shifts).sum(-1) / positive(known))[:, None]))
    return only((known > 1) & ~xp.isnan(jackknife[:, 0]), spread / xp.sqrt(positive(known - 1)))


def _interval(
    ordered: Array, coef: Array, jackknife: Array, df: Array, *, alpha: float, kind: Interval
) -> tuple[Array, Array]:
    known, coef, jackknife = ordered.shape[-1] - _failed(ordered), coef[:, 0], jackknife[:, 0]
    reach = (alpha if kind == "studentized" else alpha / 2) * (known + 1.0) - 1

    def at(place: Array) -> Array:
        place = xp.clip(place, 0, positive(known) - 1)
        both = xp.stack([xp.floor(place), xp.ceil(place)], -1).astype(np.int32)
        below, above = finite(xp.take_along_axis(ordered, both, -1)).T
        return below + (above - below) * (place - xp.floor(place))

    below, above = at(reach), at(known - 1 - reach)
    if kind == "studentized":
        critical = t_critical(xp.full(1, alpha), ops.alike(positive(ops.stop_gradient(df[:, 0]))))
        above = xp.maximum(above, critical * finite(jackknife))
        below = -above
    elif kind == "basic":
        below, above = -above, -below
    defined = (reach > -1e-4) & ~xp.isnan(jackknife)
    return only(defined, coef + below), only(defined, coef + above)
