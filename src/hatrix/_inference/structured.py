"""The estimate under a structure V(θ): read the rows, find θ, and compose."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._errors import (
    Columns,
    Errors,
    Likelihood,
    compose,
    empty_columns,
    fingerprint,
    is_identified,
    maximize,
    product,
    read_columns,
    root_of,
)
from hatrix._execution import ABSENT, Array, Operand, data, needs_autodiff, ops, within, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.estimated import Estimated, Evidence, Lengths
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import FAILED, Block, Solution, Status, finite, flag, trailing
from hatrix._layouts import Problem, design_of, scattered


class Fitted(NamedTuple):
    estimate: Estimate
    parameters: dict[str, Any]
    effects: tuple[Array, ...]


def fit_structure(plain: Operand, problem: Problem, errors: Operand, **options: Any) -> Fitted:
    """The options are `restricted`, and the `kind` of structure.

    One model may be fitted on NumPy, which compiles only the derivatives of its structure.
    """
    given, rows = errors.value, Problem(problem.X, weights=problem.weights)
    design = (plain, problem) if problem.omit else (design_of(plain), rows)
    # With one parameter, the optimiser's own check is enough.
    several = options["kind"] == "RandomEffects" and given.count > 1
    identified = prepare_on_rows(is_identified, *design, errors) if several else Operand(np.True_)
    fit = _fit if math.prod(plain.batch) * math.prod(errors.batch) == 1 else _fit_many
    found = prepare_on_rows(fit, plain, problem, errors, identified, **options)
    if not given.count:
        return found.value
    if not problem.omit:  # so that models with designs of their own share it too
        design = ABSENT, rows._replace(X=data(np.zeros((problem.shape[0], 1)), 2, problem.dtype))
    forms = prepare_on_rows(fingerprint, *design, errors).aligned(found.ndim).value
    solution, covariance = found.value.estimate
    evidence = covariance.evidence._replace(fingerprint=forms)
    covariance = dataclasses.replace(covariance, evidence=evidence)
    return found.value._replace(estimate=Estimate(solution, covariance))


@needs_autodiff
def _fit_many(
    plain: Solution, block: Block, errors: Errors, identified: Array, **options: Any
) -> Fitted:
    n, p = block.X.shape[1:]
    operands = (Operand(a, 1) for a in (plain, block, errors, identified))
    return within(lambda *tile: _fit(*tile, **options), *operands, scratch=errors.scratch(n, p + 1))


def _sketch(columns: Columns) -> Array:
    """Sums of every 31st and every 37th row, times factors without a pattern."""
    Q, parts = ops.stop_gradient(columns.basis), []
    for size in (31, 37):
        rows = Q * scattered(Q.shape[1], size)[..., None]
        rows = xp.pad(rows, ((0, 0), (0, -Q.shape[1] % size), (0, 0)))
        parts.append(rows.reshape(len(Q), -1, size, Q.shape[-1]).sum(1))
    return xp.concatenate(parts, 1)


def _fit(
    plain: Solution, block: Block, errors: Errors, identified: Array, *, restricted: bool, kind: str
) -> Fitted:
    columns, constant = read_columns(plain, block)
    summary, valid = errors.summarize(columns, root_of(block.row_weights))
    count = 1.0 * (plain.df_resid if restricted else plain.nobs)
    likelihood = Likelihood(summary, empty_columns(plain), count, restricted)
    failures = flag(~(valid | plain.failed), Status.INVALID_WEIGHTS)
    unknown = ~identified & ~plain.failed & (plain.rss > 0) & valid
    failures = failures | flag(unknown, Status.NOT_IDENTIFIED)
    idle = plain.failed | (plain.rss == 0) | (failures != 0)  # these say nothing about θ
    models = np.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves((summary, idle))))
    theta, local, spread, status = maximize(likelihood, xp.broadcast_to(idle, models))

    failures, m = failures | (status & FAILED), local.inverse.shape[-1]
    lost = idle | (failures != 0)
    K = xp.where(lost[:, None, None], xp.eye(m), local.inverse)
    solution, constant = compose(plain, K, constant, xp.where(lost, 0, local.log_det), failures)
    solution = solution._replace(status=solution.status | status)

    size = root(plain.rss) * plain.scale
    sigma2 = Estimate(solution).rss / positive(likelihood.count)
    report = summary.report(theta, sigma2, K[:, -1] * (size / K[:, -1, -1])[:, None])
    E, k = local.changes, theta.shape[-1]
    changes = E[..., -1:, -1:] * xp.eye(m - 1) - E[..., :-1, :-1]
    changes = product(spread, changes.reshape(len(E), k, -1)).reshape(changes.shape)
    evidence = Evidence(
        Lengths.of(Estimate(plain)),
        xp.where(lost, 0, -local.deviance),
        xp.sum(~(summary.search().fixed | xp.zeros_like(theta, bool)), -1),
        finite(ops.stop_gradient(summary.gram(xp.full_like(theta, 0.5))[1])),
        None if restricted else ops.einsum("brj,bij->bri", _sketch(columns), K[:, :-1, :-1]),
    )
    noise = xp.where(lost, 0, report.between), xp.where(lost, 1, report.within)
    covariance = Estimated(changes, likelihood.count, constant, *noise, evidence, kind)
    named = {"sigma2": sigma2} | report.parameters, report.effects
    shown = jax.tree.map(lambda a: only(trailing(~lost, a.ndim), a), named)
    return Fitted(Estimate(solution, covariance), *shown)
