"""Solves for a response on a factored design, and estimates how far to trust the answer.

`docs/accuracy.md` derives the error estimate, with the names that are used here.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import every, times, total
from hatrix._kernel.design import FactoredDesign
from hatrix._kernel.limits import (
    CHANCE,
    EPSILON,
    MARGIN,
    TOLERANCE,
    coef_size,
    in_range,
    rank_tolerance,
)
from hatrix._kernel.solution import Solution, Status, finish, flag


class Projected(NamedTuple):
    """A response y = ȳ + ỹ, seen from a design's orthonormal basis Q."""

    effects: Array
    """`(p, b)`: Qᵀỹ."""
    with_constant: Array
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
    totals, h = design.totals, design.constant_coef
    live = design.vectors.swapaxes(0, 1)
    unit_stderr = xp.sqrt(ops.contract(live, live, xp.where(design.aliased, 0.0, 1.0)[None]))
    length = xp.sqrt(response.spread + totals.weight * response.mean**2)

    # With no residual df, RSS is 0. Whether the response is constant is for the careful solver.
    saturated = totals.nobs <= total((~design.aliased).astype(np.int32))
    saturated = saturated & (response.tss > (MARGIN * rank_tolerance() * length) ** 2)

    def terms_of(coef: Array) -> Array:
        return total(xp.abs(coef) * design.lengths)

    def attempt(y: Projected, start: Array | float, residual_error: Array | float) -> _Attempt:
        # y = ỹ + ȳ·1, and least squares is linear in y.
        step = times(design.vectors, y.effects, 0) + y.mean * h
        unfitted_mean = y.mean * y.mean * design.constant_rss
        rss = y.tss - total(y.effects * y.effects) + 2 * y.mean * y.with_constant + unfitted_mean
        coef, rss = start + step, xp.where(saturated, 0, rss)

        cancelled = y.spread + unfitted_mean + total(step * step * design.spread)
        rss_error = error * cancelled + residual_error * xp.sqrt(rss)
        effect_error = error * xp.sqrt(cancelled) * (design.condition if from_gram else 1)
        mean_error = error * terms_of(step) / xp.sqrt(totals.weight)
        coef_error = unit_stderr * (effect_error + residual_error) + xp.abs(h) * mean_error
        size = coef_size(coef, xp.sqrt(rss / totals.nobs) * unit_stderr, design.condition)

        nearly_perfect = xp.sqrt(rss) <= MARGIN * rank_tolerance() * (length + terms_of(coef))
        # If X spans the constant, the constant has no residual for y to vary with.
        constant_error = error * xp.sqrt(y.spread * total(h * h * design.spread))
        plausible = ~design.centered | (xp.abs(y.with_constant) <= CHANCE * constant_error)
        resolved = (rss_error < TOLERANCE * rss) & ~nearly_perfect & in_range(rss)
        accurate = every(coef_error <= TOLERANCE * size) & plausible
        return _Attempt(coef, rss, accurate & (resolved | saturated))

    first = best = attempt(response, 0.0, 0.0)
    if project_residual is not None:

        def refine() -> _Attempt:
            residual_error = 8 * EPSILON**1.5 * terms_of(first.coef)  # see `accurate_residual`
            second = attempt(project_residual(first.coef), first.coef, residual_error)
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
