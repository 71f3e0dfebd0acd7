"""Solves for a response on a factored design, and estimates how far to trust the answer."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import every, times, total
from hatrix._kernel.design import FactoredDesign
from hatrix._kernel.limits import EPSILON, TOLERANCE, coef_size, in_range, rank_tolerance
from hatrix._kernel.solution import Solution, Status, finish, flag


class Projected(NamedTuple):
    """A response y = ȳ + ỹ, seen from a design's orthonormal basis Q."""

    effects: Array
    """`(p, b)`: Qᵀỹ."""
    leak: Array
    """`(b,)`: the cross-product of ỹ with the constant's residual."""
    mean: Array
    tss: Array
    """`(b,)`: ‖ỹ‖²."""
    spread: Array
    """`(b,)`: the squared length to which the rounding in these is relative."""


class _Attempt(NamedTuple):
    coef: Array
    rss: Array
    trusted: Array


def solve_response(
    design: FactoredDesign,
    response: Projected,
    project_residual: Callable[[Array], Projected] | None,
    error: float,
    from_gram: bool,
) -> tuple[Solution, Array]:
    """The solution, and whether it is accurate enough to keep.

    Subtracting the explained from the total sum of squares fails as R² nears 1. A model that the
    estimate rejects is solved once more, for `project_residual(coef)`, which has nothing to cancel.
    `error` is that of one cross-product. `from_gram` says that the design's factor has it too.
    """
    tolerance, totals = TOLERANCE, design.totals
    row_lengths = xp.sqrt(total(xp.where(design.aliased[:, None], 0, design.vectors) ** 2))
    length = xp.sqrt(response.spread + totals.weight * response.mean**2)
    h = design.constant_coef

    def attempt(y: Projected, start: Array | float, noise: Array | float) -> _Attempt:
        # y = ỹ + ȳ·1, and least squares is linear in y.
        step = times(design.vectors, y.effects, 0) + y.mean * h
        offset = y.mean * y.mean * design.constant_rss
        rss = y.tss - total(y.effects * y.effects, 0) + 2 * y.mean * y.leak + offset
        coef = start + step

        cancelled = y.spread + offset + total(step * step * design.spread, 0)
        amplified = error * xp.sqrt(cancelled) * (design.condition if from_gram else 1)
        means = error * total(xp.abs(step) * design.lengths, 0) / xp.sqrt(totals.weight)
        coef_error = row_lengths * (amplified + noise) + xp.abs(h) * means
        sigma = xp.sqrt(rss / totals.nobs)
        yardstick = coef_size(coef, sigma * row_lengths, design.condition)
        rounding = 4 * rank_tolerance() * (length + total(xp.abs(coef) * design.lengths, 0))
        stray = (16 * error) ** 2 * y.spread * total(h * h * design.spread, 0)
        trusted = (
            every(coef_error <= tolerance * yardstick, 0)
            & (error * cancelled + noise * xp.sqrt(rss) < tolerance * rss)
            & (rss > rounding * rounding)  # the careful solver decides what is a perfect fit
            & (~design.centered | (y.leak * y.leak <= stray))
            & in_range(rss)
        )
        return _Attempt(coef, rss, trusted)

    first = best = attempt(response, 0.0, 0.0)
    if project_residual is not None:

        def refine() -> _Attempt:
            terms = total(xp.abs(first.coef) * design.lengths, 0)
            noise = 8 * EPSILON**1.5 * terms
            second = attempt(project_residual(first.coef), first.coef, noise)
            return jax.tree.map(lambda a, b: xp.where(first.trusted, a, b), first, second)

        hopeful = design.trusted & in_range(response.spread)
        best = ops.cond(xp.any(hopeful & ~first.trusted), refine, lambda: first)

    baseline = xp.where(design.centered, 0, response.mean)
    effects = response.effects + baseline * design.constant_effects
    # No closer look is needed where the response is exactly constant, holds a NaN or has no rows.
    flat = (response.spread == 0) & every(response.effects == 0)
    flat = flat & ((response.mean == 0) | design.centered & in_range(length * length))
    missing = design.trusted & xp.isnan(response.spread)
    solution = Solution(
        inverse=design.vectors.swapaxes(0, 1),
        aliased=design.aliased,
        centered=design.centered,
        amplification=design.amplification,
        coef=xp.where(flat, first.coef, best.coef),
        effects=effects,
        baseline=(response.mean - baseline) * xp.sqrt(totals.weight),
        rss=xp.where(flat, 0, best.rss),
        mss=total(effects * effects, 0),
        scale=xp.ones_like(best.rss),
        nobs=totals.nobs,
        log_weight=totals.log_weight,
        status=flag(missing, Status.NON_FINITE) | flag(totals.nobs == 0, Status.NO_ROWS),
    )
    accurate = best.trusted & in_range(response.spread)
    return finish(solution), (design.trusted & (accurate | flat | missing)) | (totals.nobs == 0)
