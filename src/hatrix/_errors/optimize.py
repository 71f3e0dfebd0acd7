"""The one optimiser: Newton's method with halved steps, for each model of a tile on its own.

A variance enters as a square, so that 0 is an ordinary stationary point and needs no constraint.
Newton's method converges to it cubically, and the last small step is rounded to exactly 0. If it is
a saddle instead, the negative curvature leads away from it.
"""

from typing import NamedTuple

import jax
import numpy as np

from hatrix._errors.factor import filled, inverse_factor, product
from hatrix._errors.likelihood import Likelihood, Local
from hatrix._errors.structure import Search
from hatrix._execution import Array, ops, xp
from hatrix._kernel import Status, decorrelate, flag, row_products

STEPS = 300
ROUNDS = 4  # how often the search may start again from a higher point
LONGEST = 2.0  # the most that one step changes a parameter
CLOSE = 1e-7  # one more step squares a Newton decrement below this
STEEP = 1e-2  # a slope that a maximum at a limit does not have
ZERO = 1e-3  # the square of this is a millionth of the variance of a group's mean


class Maximum(NamedTuple):
    theta: Array
    local: Local
    spread: Array
    """`(b, k, k)`: MᵀM is the inverse Hessian of the parameters that are not at a boundary."""
    status: Array


class _State(NamedTuple):
    theta: Array
    """The next point to look at and, once `done`, the answer."""
    base: Array
    """The best point so far, with its `deviance`, Newton `step` and `decrement`."""
    deviance: Array
    step: Array
    decrement: Array
    saddle: Array
    """Whether that step leads off a saddle."""
    done: Array
    local: Local
    taken: Array


def _vanishing(theta: Array, search: Search) -> Array:
    if search.roots is None:
        return xp.zeros_like(theta, bool)
    together = np.equal.outer(search.roots, search.roots)
    return xp.all((xp.abs(theta) < ZERO)[:, None] | ~together, -1) & search.squared


def _units(theta: Array, search: Search) -> Array:
    return xp.maximum(xp.abs(theta), 1) if search.relative else xp.ones_like(theta)


def _at_limit(theta: Array, local: Local, search: Search) -> Array:
    """The parameters that would go on growing, to no purpose or against their limit."""
    curvature = xp.diagonal(local.hessian, axis1=1, axis2=2)
    flat = (xp.abs(local.gradient) < 1e-6) & (xp.abs(curvature) < 1e-4)
    outward = (local.gradient * xp.sign(theta) < 1e-8) & (xp.abs(theta) > search.far)
    enough = (xp.abs(theta) == search.limit) & (xp.abs(local.gradient) < STEEP)
    return outward & (flat | enough | (xp.abs(theta) >= search.limit + search.beyond))


def _newton(theta: Array, local: Local, search: Search, floor: Array) -> tuple[Array, ...]:
    """The step, the decrement gᵀH⁻¹g, and whether the curvature is negative in some direction."""
    held, units = search.fixed | _at_limit(theta, local, search), _units(theta, search)
    H = filled(local.hessian * units[:, None] * units[..., None], held)
    H = H + floor[:, None, None] * xp.eye(H.shape[-1])
    directions = decorrelate(H)[0] if H.shape[-1] > 1 else xp.ones_like(H)
    curvature = xp.sum(product(directions, H) * directions, -1)
    slope = row_products(directions, xp.where(held, 0, local.gradient * units))
    length = xp.abs(slope) / xp.maximum(xp.abs(curvature), floor[:, None])
    size = xp.abs(directions).max(-1)
    # Beside a ridge that bends, the curvature along it is of the size of the slope across it.
    bend = 10 * xp.where(held, 0, xp.abs(local.gradient) * units).max(-1)
    saddle = curvature < -(1e3 * floor + bend)[:, None] * size * size
    moves = xp.where(slope > 0, -1, 1) * xp.where(saddle, xp.maximum(length, 0.3 / size), length)
    step = xp.sum(directions * moves[..., None], 1)
    step = units * step / xp.maximum(xp.abs(step).max(-1, keepdims=True) / LONGEST, 1)
    return step, xp.sum(length * xp.abs(slope), -1), saddle.any(-1)


def _climb(likelihood: Likelihood, search: Search, state: _State) -> _State:
    floor = _floor(likelihood)

    def advance(state: _State) -> _State:
        theta, local = state.theta, likelihood.local(state.theta)
        step, decrement, saddle = _newton(theta, local, search, floor)
        usable, close = xp.isfinite(local.deviance + decrement), CLOSE + local.noise
        better = usable & (local.deviance <= state.deviance + close)
        settled = (xp.maximum(decrement, state.decrement) < close) & (state.saddle | ~saddle)
        settled = better & (settled | (decrement < 1e-19) & ~saddle)
        done = state.done | settled | xp.all(theta == state.base, -1)

        base = xp.where(better[:, None], theta, state.base)
        step = xp.where(better[:, None], step, state.step / 2)
        step = xp.where(xp.abs(step).max(-1, keepdims=True) > 1e-12, step, 0)
        limit = search.limit + search.beyond * (xp.abs(base) >= search.limit)
        trial = xp.clip(base + step, -limit, limit)
        trial = xp.where(_vanishing(trial, search), 0, trial)
        done = done | xp.isnan(trial).any(-1)  # even the start is not allowed
        return _State(
            xp.where(done[:, None], theta, trial),
            base,
            xp.where(better, local.deviance, state.deviance),
            step,
            xp.where(better, decrement, state.decrement),
            xp.where(better, saddle, state.saddle),
            done,
            local,
            state.taken + 1,
        )

    def unfinished(state: _State) -> Array:
        return (state.taken == 0) | (state.taken < STEPS) & ~state.done.all()

    return ops.while_loop(unfinished, advance, state)


def _floor(likelihood: Likelihood) -> Array:
    """`(b,)`: a curvature that rounding alone could give."""
    return 1e-9 + 1e-13 * likelihood.count


def _is_also_fixed(likelihood: Likelihood, theta: Array) -> Array:
    """`(b,)`: whether some parameter adds variance only where the fixed effects take it all up.

    The data say nothing about it, so REML is flat. ML is not: it puts that variance at 0.
    """
    rank, k = xp.sum(~likelihood.empty[:, :-1], -1), theta.shape[-1]
    reml = Likelihood(likelihood.summary, likelihood.empty, likelihood.count - rank, True)
    moves = xp.eye(k + 1, k)[:, None] * xp.where(theta < 0, -1, 1)
    heights, noise = ops.scan(lambda _, at: (None, reml.factor(at)[:2]), None, theta + moves)[1]
    flat = xp.abs(heights[:-1] - heights[-1]) < _floor(likelihood) + 100 * noise[-1]
    return xp.any(flat.T & (theta == 0), -1)


def _search(likelihood: Likelihood, idle: Array) -> tuple[Array, Local, Array, Array]:
    search = likelihood.summary.search()
    start = search.start + xp.zeros_like(idle, float)[:, None]
    unknown, m = xp.full_like(start[:, 0], xp.inf), likelihood.empty.shape[-1]

    def blank(*core: int) -> Array:
        return xp.zeros_like(unknown, shape=(len(start), *core))

    k = start.shape[-1]
    local = Local(blank(), blank(), blank(m, m), blank(), blank(k), blank(k, k), blank(k, m, m))
    first = _State(
        start, start * xp.nan, unknown, 0 * start, unknown, idle, idle, local, xp.int32(0)
    )

    def height(_: None, theta: Array) -> tuple[None, Array]:
        return None, likelihood.factor(theta)[0]

    def attempt(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state = _climb(likelihood, search, carry[0]._replace(taken=first.taken))
        probes = likelihood.summary.probes(state.theta)
        if probes is None:
            return state, xp.int32(ROUNDS)
        _, heights = ops.scan(height, None, probes.swapaxes(0, 1))
        higher = heights.min(0) < state.deviance - 10 * (CLOSE + state.local.noise)
        higher = higher & ~idle & (carry[1] < ROUNDS - 1)
        best = xp.take_along_axis(probes, heights.argmin(0)[:, None, None], 1)[:, 0]
        state = state._replace(
            theta=xp.where(higher[:, None], best, state.theta),
            decrement=xp.where(higher, xp.inf, state.decrement),
            done=state.done & ~higher,
        )
        return state, xp.where(higher.any(), carry[1] + 1, ROUNDS)

    state, _ = ops.while_loop(lambda carry: carry[1] < ROUNDS, attempt, (first, xp.int32(0)))
    theta, local = state.theta, state.local
    limited = _at_limit(theta, local, search) & ~xp.asarray(search.fixed)
    edge = limited | _vanishing(theta, search)
    held, units = search.fixed | edge | idle[:, None], _units(theta, search)
    converged = state.done & (state.decrement < 100 * (CLOSE + local.noise))
    converged = converged & xp.all(~limited | (xp.abs(local.gradient) < STEEP), -1)

    H = filled(local.hessian * units[:, None] * units[..., None], held)
    least = 100 * _floor(likelihood)[:, None] + 1e-7 * xp.diagonal(H, axis1=1, axis2=2)
    W, pivots = inverse_factor(H)
    identified = xp.all(pivots > least + 100 * local.noise[:, None], -1)
    # A curvature of the size of the slope that is left is that of a ridge that bends.
    slope = xp.where(held, 0, xp.abs(local.gradient) * units).max(-1)
    ridge = 30 * slope * xp.where(held[..., None], 0, W * W).sum((1, 2)) > 1
    identified = identified & ~(ridge & (slope < 1e-5))
    if not likelihood.restricted and search.roots is not None:
        identified = identified & ~_is_also_fixed(likelihood, theta)
    status = flag(xp.any(edge, -1), Status.BOUNDARY)
    status = xp.where(identified, status, np.int32(Status.NOT_IDENTIFIED))
    status = xp.where(local.noise < 1e-5 * likelihood.count, status, np.int32(Status.ACCURACY_LOST))
    status = xp.where(converged, status, np.int32(Status.NOT_CONVERGED))
    status = xp.where(idle, 0, status)
    lost = (status & ~np.int32(Status.BOUNDARY)) != 0
    return xp.where(lost[:, None], start, theta), local, held | lost[:, None], status


def _spread(local: Local, held: Array) -> Array:
    return xp.where(held[:, None], 0, inverse_factor(filled(local.hessian, held))[0])


@jax.custom_jvp
def _stationary(likelihood: Likelihood, held: Array, found: tuple) -> tuple[Array, Local]:
    """What was `found`, with the derivative that follows from its gradient's staying 0."""
    return found


@_stationary.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (likelihood, held, _), change = primals, tangents[0]
    theta, local = _stationary(*primals)
    tilt = jax.jvp(lambda moved: moved.local(theta).gradient, (likelihood,), (change,))[1]
    M = _spread(local, held)
    shift = -row_products(M.mT, row_products(M, tilt))
    return (theta, local), (
        shift,
        jax.jvp(Likelihood.local, (likelihood, theta), (change, shift))[1],
    )


def maximize(likelihood: Likelihood, idle: Array) -> Maximum:
    """The highest likelihood of each model, but for the `idle (b,)`, which stay at their start."""
    theta, local, held, status = _search(ops.stop_gradient(likelihood), idle)
    local = jax.tree.map(lambda a: xp.where(xp.isfinite(a), a, 0), local)
    if ops.FUSES:  # nothing is differentiated on NumPy
        theta, local = _stationary(likelihood, held, (theta, local))
    return Maximum(theta, local, _spread(local, held), status)
