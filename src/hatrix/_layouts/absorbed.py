"""Absorbed fixed effects: the kernel gets X and y less their fits on the dummies D.

By the theorem of Frisch, Waugh and Lovell, that gives the coefficients and residuals of the
regression on [D X]. What is left to do is to count D's rank, and to judge rounding by the columns
as they were.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    Operand,
    batch_shape,
    data,
    evaluate,
    is_traced,
    ops,
    prepare,
    require_memory,
    run,
    xp,
)
from hatrix._kernel import (
    Absorbed,
    Solution,
    Status,
    fail,
    flag,
    length,
    orthonormalize,
    over_triangle,
    read_block,
    triangular_factor,
)
from hatrix._layouts.dense import design_of, solve
from hatrix._layouts.effects import Dummies, make_dummies, residualize
from hatrix._layouts.factors import Factor, each_of, read_factor
from hatrix._layouts.problem import Problem
from hatrix._layouts.rank import dummy_rank


def read_absorbed(absorb: Any, problem: Problem) -> list[Factor]:
    """The factors, from that with the most levels down."""
    if absorb is None or (isinstance(absorb, list | tuple) and not absorb):
        return []
    if hasattr(absorb, "columns"):
        absorb = [absorb[name] for name in absorb.columns]
    named = each_of(absorb, "absorb")
    for name, labels in named.items():
        if np.shape(labels)[-1:] != problem.shape[:1] and np.ndim(labels) != 1:
            raise ValueError(
                f"{name} must have shape (..., {problem.shape[0]}), a label for each row, but got "
                f"{np.shape(labels)}. Pass several factors as a list, absorb=[firm, year]."
            )
        if is_traced(labels) and np.dtype(jax.numpy.result_type(labels)).kind == "f":
            raise TypeError(f"Traced labels in {name} must be integers, as floats may be missing.")
    factors = [read_factor(labels, problem, name) for name, labels in named.items()]
    return sorted(map(Factor.compact, factors), key=lambda factor: -factor.size)


def solve_absorbed(
    problem: Problem, factors: Sequence[Factor], min_norm: bool = False
) -> tuple[Problem, Operand]:
    """The problem with the effects taken out, and its solutions."""
    weights = _rows_in_use(problem)
    y = problem.y
    if problem.offset.value is not None:
        y = prepare(_less, y, problem.offset)
    dummies = dummies_of(weights, factors)
    within, noise, converged = _within(problem.X, weights, dummies)
    left, y_noise, y_converged = _residualized(y, weights, dummies)
    within, solved = _solve_within(within._replace(y=left), noise, min_norm)

    rank = prepare(_rank, dummies)
    ones = data(np.ones((problem.shape[0], 1), np.int8), 2, problem.dtype)
    about_mean = solve(Problem(ones, y, weights))
    checks = noise, y_noise, converged, y_converged
    changed = prepare(_complete, solved, about_mean, rank, *checks).value
    # The design's own fields stay as they are, shared by the responses.
    return within, solved.holding(solved.value._replace(**changed))


def can_expand(factors: Sequence[Factor]) -> bool:
    """Whether these factors' dummies are few enough to be written out."""
    if any(factor.fixed is None for factor in factors):
        return False
    n = max((factor.codes.value.size for factor in factors), default=0)
    levels = sum(factor.size for factor in factors)
    return n * levels <= 1 << 25 and n * levels**2 <= 1 << 32


def expanded(problem: Problem, factors: Sequence[Factor], absorbed: Sequence[Factor]) -> Operand:
    """The dummies of some factors with others `absorbed`, and their solution as a design."""
    weights = problem.weights
    columns = [
        f.codes.value[:, None] == np.arange(min(k + len(absorbed), 1, f.size - 1), f.size)
        for k, f in enumerate(factors)
    ]
    D = data(np.concatenate(columns, 1), 2, problem.dtype)
    within = Problem(D, weights=weights)
    if absorbed:
        within, solved = _solve_within(
            *_within(D, weights, dummies_of(weights, absorbed))[:2], False
        )
    else:
        solved = solve(within)
    X = within.X.aligned(solved.ndim)
    return X.holding((X.value, design_of(solved).value))


def _rows_in_use(problem: Problem) -> Operand:
    """The weights, with 0 in the rows to omit. Responses without gaps go on sharing them."""
    if not problem.omit:
        return problem.weights
    X, y, weights, offset = problem.rows
    if not is_traced(y) and not np.isnan(y.value).any():
        y = ABSENT
    nbytes = 8 * math.prod(batch_shape([X, y, weights, offset])) * math.prod(problem.shape)
    require_memory(nbytes, "A design for each response with gaps", "Fit fewer at a time.")
    return prepare(_omitted, X, y, weights, offset)


def _omitted(X: Array, y: Any, weights: Any, offset: Any) -> Array | None:
    return read_block(X, y, weights, offset, omit=True).weights


def _less(y: Array, offset: Array) -> Array:
    return y - offset


def dummies_of(weights: Operand, factors: Sequence[Factor]) -> Operand:
    counts = tuple(factor.size for factor in factors)
    return prepare(make_dummies, weights, *(factor.codes for factor in factors), counts=counts)


def _within(X: Operand, weights: Operand, dummies: Operand) -> tuple[Problem, Operand, Operand]:
    """Each column of X is residualized as a model of its own."""

    def for_each_column(operand: Operand) -> Operand:
        return operand.map(lambda a: a[(slice(None),) * operand.ndim + (None,)], operand.ndim + 1)

    columns = X.map(lambda a: a.swapaxes(-1, -2), X.ndim + 1)
    found = _residualized(columns, for_each_column(weights), for_each_column(dummies))
    left, noise, converged = (a.holding(a.value, a.ndim - 1) for a in found)
    return Problem(left.map(lambda a: a.swapaxes(-1, -2)), weights=weights), noise, converged


def _residualized(columns: Operand, weights: Operand, dummies: Operand) -> list[Operand]:
    found = evaluate(_run, _tangent, columns, weights, dummies)
    return [Operand(a, found[1].ndim, columns.dtype) for a in found]


def _run(columns: Operand, _: Operand, dummies: Operand) -> Any:
    return run(residualize, columns, dummies, scratch=3 * columns.value.shape[-1])


def _tangent(operands: Any, tangents: Any, results: Any) -> tuple[Any, None, None]:
    """The residual x̃ moves by dx − D(DᵀWD)⁻Dᵀ(W·dx + dW·x̃)."""
    batch = results[1].shape

    def flat(operand: Operand) -> Any:
        def rows(leaf: Array) -> Array:
            core, shared = leaf.shape[len(batch) :], math.prod(leaf.shape[: len(batch)]) == 1
            return (leaf if shared else xp.broadcast_to(leaf, batch + core)).reshape(-1, *core)

        return operand.aligned(len(batch)).map(rows).value

    (column, weights, dummies), (dx, dw) = map(flat, operands), map(flat, tangents[:2])
    left = flat(Operand(results[0], len(batch)))
    sound = xp.isfinite(left) & xp.isfinite(column)
    dx = xp.where(sound, 0 if dx is None else dx, 0.0)
    pulls = dummies.weighted(dx)
    if dw is not None:
        pulls = pulls + xp.where(sound, left, 0) * xp.where(xp.isfinite(weights), dw, 0)
    effects = dummies.solve(dummies.sums(pulls))
    return (dx - dummies.at_rows(effects)).reshape(results[0].shape), None, None


def _solve_within(within: Problem, noise: Operand, min_norm: bool) -> tuple[Problem, Operand]:
    """A column that earlier ones explain, up to its `noise`, is made their exact combination."""
    solved = solve(within, min_norm=min_norm)
    mixture, needed = (found := prepare(_combinations, design_of(solved), noise)).value
    if is_traced(needed) or needed.any():
        within = within._replace(X=prepare(_mix, within.X, found.holding(mixture)))
        solved = solve(within, min_norm=min_norm)
    return within, solved


def _combinations(design: Solution, noise: Array) -> tuple[Array, Array]:
    design, noise = ops.stop_gradient((design, noise))
    columns, identity = triangular_factor(design).mT, xp.eye(noise.shape[-1])
    basis, left = orthonormalize(columns + 0 * noise[..., None], noise + 0 * columns[..., 0])
    upper, explained = xp.triu(ops.einsum("bip,bjp->bij", basis, columns)), (left == 0)[:, None]
    inverse = over_triangle(identity + 0 * upper, xp.where(explained, identity, upper))
    terms = ops.einsum("bij,bjk->bik", inverse, upper)
    # A term that adds only rounding would make its column look inestimable.
    slack = noise + ops.einsum("bi,bij->bj", noise, xp.abs(terms))
    terms = xp.where(xp.abs(terms) > length(inverse)[..., None] * slack[:, None], terms, 0)
    return xp.where(explained, terms, identity), xp.any((left == 0) & (length(columns) > 0), -1)


def _mix(X: Array, mixture: Array) -> Array:
    sound = xp.isfinite(X)
    return xp.where(sound, ops.einsum("bmi,bij->bmj", xp.where(sound, X, 0), mixture), X)


def _rank(dummies: Dummies) -> Array:
    return dummy_rank(ops.stop_gradient(dummies))


def _complete(solution: Solution, about_mean: Solution, rank: Array, *checks: Array) -> dict:
    """The fields of a solution that change when the effects are counted."""
    noise, y_noise, converged, y_converged = checks
    tss = about_mean.rss * (about_mean.scale / solution.scale) ** 2
    rounding = y_noise + xp.sum(xp.abs(solution.finite_coef) * noise, -1)
    saturated = solution.df_resid <= rank
    exact = saturated | (solution.rss <= (rounding / solution.scale) ** 2)
    status = (
        (solution.status & int(Status.RANK_DEFICIENT))
        | flag(saturated, Status.SATURATED)
        | flag(exact & ~saturated, Status.PERFECT_FIT)
        | flag(exact & (tss == 0), Status.CONSTANT_RESPONSE)
    )
    lost = flag(~(converged.all(-1) & y_converged), Status.NOT_CONVERGED)
    found = solution._replace(rss=xp.where(exact, 0, solution.rss), status=status)
    found = fail(found, xp.where(solution.failed, solution.status, lost))
    changed = {name: getattr(found, name) for name in ("coef", "effects", "rss", "mss", "status")}
    return changed | {"absorbed": Absorbed(rank, xp.where(found.failed, 0, tss))}
