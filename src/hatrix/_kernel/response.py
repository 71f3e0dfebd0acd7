"""Solves for a response on a factored design, and estimates how far to trust the answer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hatrix._kernel.columns import every, times, total
from hatrix._kernel.design import FactoredDesign
from hatrix._kernel.limits import coef_yardstick, error_tolerance, in_range, rank_tolerance
from hatrix._kernel.solution import Solution, Status, finish, flag


class Projected(NamedTuple):
    """A response y = ȳ + ỹ, seen from a design's orthonormal basis Q."""

    effects: jax.Array
    """`(p, b)`: Qᵀỹ."""
    leak: jax.Array
    """`(b,)`: the cross-product of ỹ with the constant's residual."""
    mean: jax.Array
    tss: jax.Array
    """`(b,)`: ‖ỹ‖²."""
    spread: jax.Array
    """`(b,)`: the squared length to which the rounding in these is relative."""


class _Attempt(NamedTuple):
    coef: jax.Array
    rss: jax.Array
    trusted: jax.Array


def solve_response(
    design: FactoredDesign,
    response: Projected,
    project_residual: Callable[[jax.Array], Projected] | None,
    error: float,
    from_gram: bool,
) -> tuple[Solution, jax.Array]:
    """The solution, and whether it is accurate enough to keep.

    Subtracting the explained from the total sum of squares fails as R² nears 1. A model that the
    estimate rejects is solved once more, for `project_residual(coef)`, which has nothing to cancel.
    `error` is that of one cross-product. `from_gram` says that the design's factor has it too.
    """
    dtype = response.effects.dtype
    tolerance, totals = error_tolerance(dtype), design.totals
    row_lengths = jnp.sqrt(total(jnp.where(design.aliased[:, None], 0, design.vectors) ** 2))
    length = jnp.sqrt(response.spread + totals.weight * response.mean**2)
    h = design.constant_coef

    def attempt(y: Projected, start: jax.Array | float, noise: jax.Array | float) -> _Attempt:
        # y = ỹ + ȳ·1, and least squares is linear in y.
        step = times(design.vectors, y.effects, 0) + y.mean * h
        offset = y.mean * y.mean * design.constant_rss
        rss = y.tss - total(y.effects * y.effects, 0) + 2 * y.mean * y.leak + offset
        coef = start + step

        cancelled = y.spread + offset + total(step * step * design.spread, 0)
        amplified = error * jnp.sqrt(cancelled) * (design.condition if from_gram else 1)
        means = error * total(jnp.abs(step) * design.lengths, 0) / jnp.sqrt(totals.weight)
        coef_error = row_lengths * (amplified + noise) + jnp.abs(h) * means
        sigma = jnp.sqrt(rss / totals.nobs.astype(dtype))
        yardstick = coef_yardstick(coef, sigma * row_lengths, design.condition)
        rounding = 4 * rank_tolerance(dtype) * (length + total(jnp.abs(coef) * design.lengths, 0))
        stray = (16 * error) ** 2 * y.spread * total(h * h * design.spread, 0)
        trusted = (
            every(coef_error <= tolerance * yardstick, 0)
            & (error * cancelled + noise * jnp.sqrt(rss) < tolerance * rss)
            & (rss > rounding * rounding)  # the careful solver decides what is a perfect fit
            & (~design.centered | (y.leak * y.leak <= stray))
            & in_range(rss)
        )
        return _Attempt(coef, rss, trusted)

    first = best = attempt(response, 0.0, 0.0)
    if project_residual is not None:

        def refine() -> _Attempt:
            terms = total(jnp.abs(first.coef) * design.lengths, 0)
            noise = 8 * float(jnp.finfo(dtype).eps) ** 1.5 * terms
            second = attempt(project_residual(first.coef), first.coef, noise)
            return jax.tree.map(lambda a, b: jnp.where(first.trusted, a, b), first, second)

        hopeful = design.trusted & in_range(response.spread)
        best = lax.cond(jnp.any(hopeful & ~first.trusted), refine, lambda: first)

    baseline = jnp.where(design.centered, 0, response.mean)
    effects = response.effects + baseline * design.constant_effects
    # No closer look is needed where the response is exactly constant, holds a NaN or has no rows.
    flat = (response.spread == 0) & every(response.effects == 0)
    flat &= (response.mean == 0) | (design.centered & in_range(length * length))
    missing = design.trusted & jnp.isnan(response.spread)
    solution = Solution(
        inverse=design.vectors.swapaxes(0, 1),
        aliased=design.aliased,
        centered=design.centered,
        coef=jnp.where(flat, first.coef, best.coef),
        effects=effects,
        rss=jnp.where(flat, 0, best.rss),
        mss=total(effects * effects, 0),
        scale=jnp.ones_like(best.rss),
        nobs=totals.nobs,
        log_weight=totals.log_weight,
        status=flag(missing, Status.NON_FINITE) | flag(totals.nobs == 0, Status.NO_ROWS),
    )
    accurate = best.trusted & in_range(response.spread)
    return finish(solution), (design.trusted & (accurate | flat | missing)) | (totals.nobs == 0)
