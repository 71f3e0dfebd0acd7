"""The solver for ordinary models: one pass over the rows, and a second where R² is near 1."""

from collections.abc import Callable

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import diagonal, every, row_products, times, total
from hatrix._kernel.design import factor_design
from hatrix._kernel.exact import accurate_residual
from hatrix._kernel.limits import EXACT_RANK_TOLERANCE, sum_error
from hatrix._kernel.moments import Moments, ResponseMoments, response_moments, sum_moments
from hatrix._kernel.response import Projected, solve_response
from hatrix._kernel.rows import Block, Rows
from hatrix._kernel.solution import Solution

SHORT = 256  # rows, for which the careful solver takes about as long as a call does


def solve_quickly(rows: Rows, *, design_only: bool = False) -> tuple[Solution, Array]:
    """Each model's solution, and whether to keep it or to ask `solve_carefully`."""
    x_origin, y_origin = rows.origin()
    found = sum_moments(rows, x_origin, y_origin)

    def residual_moments(coef: Array) -> ResponseMoments:
        if x_origin.shape[1] < coef.shape[1]:
            return rows.sum(_shared_residual_moments, x_origin, coef)
        # Rows of small weight can exceed this bound, and then only lose the extra precision.
        mean_weight = found.totals.weight / found.totals.nobs.astype(coef.dtype)
        spread = diagonal(found.products)[:-1] / mean_weight
        return rows.sum(_residual_moments, x_origin, coef, xp.abs(x_origin) + xp.sqrt(spread))

    def image(vector: Array) -> Array:
        return rows.sum(_squared_image, vector)

    reread = None if design_only else residual_moments
    origin = x_origin, y_origin
    return solve_moments(found, *origin, rows.span, reread, image, design_only=design_only)


def solve_moments(
    found: Moments,
    x_origin: Array,
    y_origin: Array,
    span: int,
    residual_moments: Callable[[Array], ResponseMoments] | None = None,
    image: Callable[[Array], Array] | None = None,
    *,
    design_only: bool = False,
) -> tuple[Solution, Array]:
    """Like `solve_quickly`, from moments that were summed `span` rows at a time.

    Where the rows can be read again, `residual_moments(β)` are those of y − Xβ, and `image(u)` is
    ‖Xu‖².
    """
    error = sum_error(span)
    design, null = factor_design(found, x_origin, error)
    confirmed = every(null == 0)
    if image is not None:
        limit, evident = EXACT_RANK_TOLERANCE**2, confirmed
        # The pass reads the whole tile, so a few models cost less in the careful solver.
        few = 16 * xp.sum(~evident) < len(evident)
        confirmed = ops.cond(few, lambda: evident, lambda: evident | (image(null) <= limit))
    if len(confirmed) == 1 and span <= SHORT:  # alone, it can have the last digits for little
        confirmed = confirmed & (design.condition < 8)
    design = design._replace(trusted=design.trusted & confirmed)

    def project(y: ResponseMoments, origin: Array | float) -> Projected:
        shift = y.sum / found.totals.weight
        cross = y.cross - found.sums[:-1] * shift
        with_constant = -total(design.constant_coef * cross, 0)
        effects = xp.where(design.aliased, 0, times(design.vectors, cross, 1))
        return Projected(effects, with_constant, origin + shift, y.square - y.sum * shift, y.square)

    y = ResponseMoments(found.products[-1, :-1], found.sums[-1], found.products[-1, -1])
    again = None if residual_moments is None else lambda coef: project(residual_moments(coef), 0.0)
    solution, trusted = solve_response(design, project(y, y_origin), again, error, from_gram=True)
    return solution, design.trusted if design_only else trusted


def _squared_image(block: Block, vector: Array) -> Array:
    image = block.kept(row_products(block.X, vector.T))
    return ops.dots(block.weighted(image), image)


def _residual_moments(block: Block, x_origin: Array, coef: Array, bound: Array) -> ResponseMoments:
    residual = accurate_residual(block.X, block.y, coef.T, bound.T)
    return response_moments(block, x_origin, block.kept(residual))


def _shared_residual_moments(block: Block, x_origin: Array, coef: Array) -> ResponseMoments:
    bound = xp.max(xp.where(xp.isfinite(block.X), xp.abs(block.X), 0), 1).T
    return _residual_moments(block, x_origin, coef, bound)
