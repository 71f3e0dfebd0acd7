"""What the pairs, residual and wild bootstraps do to the coefficients and their standard errors.

Least squares is linear in y, so each resample shifts β̂ by a linear function of the residuals e.
These are whitened, and in units of √RSS.
"""

import functools
from typing import Literal, NamedTuple, TypeAlias

import jax

from hatrix._execution import DOUBLE, Array, ops, stored_as, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.linear import estimable
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import consecutive, leverages
from hatrix._kernel import Block, Solution, Status, finite, flag, length, total
from hatrix._resampling import wild
from hatrix._resampling.shuffles import in_runs
from hatrix._resampling.units import whitened

Method: TypeAlias = Literal["pairs", "residual", "wild"]


class Resamples(NamedTuple):
    shifts: Array
    """`(..., p, reps)`: each draw less the estimate."""
    reaches: Array | None
    """`(..., p, reps)`: the |t| of each resample, times the standard error from the data."""
    jackknife: Array
    """`(..., p)`: that standard error of clusters, 0 without any, and NaN where none is known."""
    df: Array
    """`(...)`: one fewer than there are units."""
    status: Array


def resample(
    solution: Solution,
    block: Block,
    codes: Array | None,
    signs: Array,
    table: Array,
    designs: Solution,
    *,
    method: Method,
    slots: int,
) -> Resamples:
    """Without the `reaches` that are those of `wild_reaches`."""
    Q, e, size, directions, scores = _read(solution, block, codes, slots)
    error, jackknife = (size * _spread(a, directions) for a in scores[:2])
    defined, T = _is_fitted(solution), solution.live_inverse
    seen = scores.seen

    if method == "residual":
        shifts, t = _residual(solution, block, Q, e, directions, table)
        error, seen = size / root(positive(1.0 * solution.df_resid))[:, None], xp.ones_like(seen)
        shifts = shifts * size[:, None]
    elif method == "pairs":
        shifts, t = _pairs(block, e, table, designs, studentize=codes is None)
        defined = defined & _determined(designs)
    else:
        pulls = scores.plain
        if codes is None:
            leverage = consecutive(block, leverages(block._replace(weights=None), Q)[0])
            pulls = scores.deleted * root(1 - leverage)[..., None]
        pulls = ops.einsum("bgp,bjp->bgj", pulls, T)

        def flipped(_: None, signs: Array, real: Array) -> tuple[None, Array]:
            return None, ops.einsum("brg,bgj->brj", signs.astype(float), pulls)

        shifts, defined = in_runs(flipped, None, signs, slots)[1], defined & seen[:, None]
    unit, blind = Estimate(solution).residual_length[:, None], xp.any(~seen, -1)
    return Resamples(
        only(defined, shifts * unit[:, None]).mT,
        None if signs is not None else only(defined, t * (error * unit)[:, None]).mT,
        only(seen, jackknife * unit * (codes is not None)),
        scores.units - 1,
        solution.status | flag(blind & (solution.df_resid > 0), Status.COVARIANCE_UNDEFINED),
    )


def wild_reaches(
    solution: Solution, block: Block, codes: Array | None, wilds: tuple[Array, Array], *, slots: int
) -> Array:
    """The `reaches` of wild resamples, which are also those of any bootstrap of clusters."""
    *_, size, directions, scores = _read(solution, block, codes, slots)
    parts = scores.deleted, scores.shares, directions[:, :, None]
    few, many = (
        functools.partial(function, *parts, weights)
        for function, weights in zip((wild.six_point, wild.resampled), wilds, strict=True)
    )
    t = root(wild.by_count(scores.units, slots, few, many))
    error = size * _spread(scores.plain, directions) * Estimate(solution).residual_length[:, None]
    return only(_is_fitted(solution), t * error[:, None]).mT


def _read(
    solution: Solution, block: Block, codes: Array | None, slots: int
) -> tuple[Array, Array, Array, Array, wild.Scores]:
    """Q and e, the length and the direction of each coefficient's loadings, and the scores."""
    (Q, e), size = whitened(solution, block), length(solution.live_inverse)
    directions = solution.live_inverse / positive(size)[..., None]
    return Q, e, size, directions, wild.unit_scores(block, Q, e, directions, codes, slots)


def _spread(scores: Array, directions: Array) -> Array:
    return length(ops.einsum("bgp,bjp->bjg", scores, directions))


def _is_fitted(solution: Solution) -> Array:
    return (~solution.aliased & (solution.df_resid > 0)[:, None])[:, None]


def _ratio(shifts: Array, errors: Array) -> Array:
    return xp.abs(shifts) / positive(xp.maximum(errors, xp.abs(shifts) / wild.HUGE))


def _residual(
    solution: Solution, block: Block, Q: Array, e: Array, directions: Array, picks: Array
) -> tuple[Array, Array]:
    """`(b, reps, p)`: the shifts along the directions, and their classical |t|."""
    Q, e, used = (consecutive(block, a) for a in (Q, e, block.ones()))
    n, df = (positive(1.0 * a)[:, None] for a in (solution.nobs, solution.df_resid))
    e = (e - e.sum(-1, keepdims=True) / n) * xp.sqrt(n / df)

    def step(_: None, rows: Array, real: Array) -> tuple[None, tuple[Array, Array]]:
        drawn = e[:, rows[0]] if len(rows) == 1 else xp.take_along_axis(e[:, None], rows, -1)
        effects = ops.einsum("brn,bnp->brp", drawn, Q)
        rss = ops.einsum("brn,bn->br", drawn * drawn, used) - total(effects * effects, -1)
        shifts = ops.einsum("brp,bjp->brj", effects, directions)
        return None, (shifts, _ratio(shifts, root(rss / df)[..., None]))

    return in_runs(step, None, picks, e.size)[1]


def _pairs(
    block: Block, e: Array, counts: Array, designs: Solution, *, studentize: bool
) -> tuple[Array, Array]:
    """`(b, reps, p)`: the shifts, and if asked their |t| with White's standard errors."""
    X = block.kept(finite(block.X)) * root(block.row_weights)[..., None]
    scores = X * e[..., None]

    def step(_: None, run: tuple[Array, Array], real: Array) -> tuple[None, tuple[Array, Array]]:
        times, T = run[0].astype(float), run[1]
        effects = ops.einsum("brij,bri->brj", T, ops.einsum("brn,bni->bri", times, scores))
        shifts = ops.einsum("brij,brj->bri", T, effects)
        if not studentize:
            return None, (shifts, shifts)
        size = positive(length(T))
        Q = ops.einsum("bni,brij->brnj", X, T)
        readers = ops.einsum("brnj,brij->brni", Q, T / size[..., None])
        left = e[:, None] - ops.einsum("bni,bri->brn", X, shifts)
        variances = ops.einsum("brn,brni->bri", left * left, times[..., None] * readers * readers)
        return None, (shifts, _ratio(shifts, size * root(variances)))

    return in_runs(step, None, (counts, designs.live_inverse), X.size + e.size)[1]


def _determined(designs: Solution) -> Array:
    """`(b, reps, p)`: whether a resample estimates each coefficient."""
    flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), designs)
    with stored_as(DOUBLE):
        return estimable(Estimate(flat)).reshape(designs.aliased.shape)
