"""The estimate under a structure V(θ), in three steps: read the rows, find θ, and compose."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._errors import (
    Columns,
    Errors,
    Likelihood,
    Maximum,
    compose,
    empty_columns,
    maximize,
    product,
    read_columns,
    root_of,
)
from hatrix._execution import Array, Operand, is_traced, needs_autodiff, ops, prepare, within, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.estimated import Estimated, Evidence, Lengths
from hatrix._inference.numerics import only, positive, root
from hatrix._inference.rows import prepare_on_rows
from hatrix._kernel import FAILED, Block, Solution, Status, flag, trailing
from hatrix._layouts import Problem


class Fitted(NamedTuple):
    estimate: Estimate
    parameters: dict[str, Any]
    effects: tuple[Array, ...]


class _Read(NamedTuple):
    likelihood: Likelihood
    idle: Array
    """The models that say nothing about θ: failed, saturated or perfect fits."""
    failures: Array
    constant: Array
    sketch: Array | None


def fit_structure(plain: Operand, problem: Problem, errors: Operand, **options: Any) -> Fitted:
    """The options are `restricted`, and the `kind` of structure."""
    single = math.prod(plain.batch) * math.prod(errors.batch) == 1
    if single and not is_traced(plain, errors) and options["kind"] != "CustomErrors":
        # One model then compiles only the search, and does the rest on NumPy.
        read = prepare_on_rows(_read, plain, problem, errors, restricted=options["restricted"])
        found = prepare(_find, read.holding(read.value[:2]))
        return prepare(_finish, plain, read, found, kind=options["kind"]).value
    return prepare_on_rows(_fit, plain, problem, errors, **options).value


@needs_autodiff
def _fit(plain: Solution, block: Block, errors: Errors, *, restricted: bool, kind: str) -> Fitted:
    def fit(plain: Solution, block: Block, errors: Errors) -> Fitted:
        read = _read(plain, block, errors, restricted=restricted)
        return _finish(plain, read, _find(read[:2]), kind=kind)

    n, p = block.X.shape[1:]
    operands = (Operand(a, 1) for a in (plain, block, errors))
    return within(fit, *operands, scratch=errors.scratch(n, p + 1))


def _read(plain: Solution, block: Block, errors: Errors, *, restricted: bool) -> _Read:
    columns, constant = read_columns(plain, block)
    summary, valid = errors.summarize(columns, root_of(block.row_weights))
    count = 1.0 * (plain.df_resid if restricted else plain.nobs)
    failures = flag(~(valid | plain.failed), Status.INVALID_WEIGHTS)
    idle = plain.failed | (plain.rss == 0) | (failures != 0)
    models = np.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves((summary, idle))))
    likelihood = Likelihood(summary, empty_columns(plain), count, restricted)
    sketch = None if restricted else _sketch(columns)
    return _Read(likelihood, xp.broadcast_to(idle, models), failures, constant, sketch)


def _sketch(columns: Columns) -> Array:
    """Sums of every 31st and every 37th row, times factors without a pattern."""
    Q, index, parts = ops.stop_gradient(columns.basis), 1.0 + xp.arange(columns.basis.shape[1]), []
    for size in (31, 37):
        rows = Q * xp.tan(1.2 * xp.sin(size * index * index))[:, None]
        rows = xp.pad(rows, ((0, 0), (0, -len(index) % size), (0, 0)))
        parts.append(rows.reshape(len(Q), -1, size, Q.shape[-1]).sum(1))
    return xp.concatenate(parts, 1)


@needs_autodiff
def _find(given: tuple[Likelihood, Array]) -> Maximum:
    return maximize(*given)


def _finish(plain: Solution, read: _Read, found: Maximum, *, kind: str) -> Fitted:
    (likelihood, idle, failures, constant, sketch), (theta, local, spread, status) = read, found
    failures, m = failures | (status & FAILED), local.inverse.shape[-1]
    lost = idle | (failures != 0)
    K = xp.where(lost[:, None, None], xp.eye(m), local.inverse)
    solution, constant = compose(plain, K, constant, xp.where(lost, 0, local.log_det), failures)
    solution = solution._replace(status=solution.status | status)

    summary, size = likelihood.summary, root(plain.rss) * plain.scale
    sigma2 = Estimate(solution).rss / positive(likelihood.count)
    report = summary.report(theta, sigma2, K[:, -1] * (size / K[:, -1, -1])[:, None])
    E, k = local.changes, theta.shape[-1]
    changes = E[..., -1:, -1:] * xp.eye(m - 1) - E[..., :-1, :-1]
    changes = product(spread, changes.reshape(len(E), k, -1)).reshape(changes.shape)
    evidence = Evidence(
        Lengths.of(Estimate(plain)),
        xp.where(lost, 0, -local.deviance),
        xp.sum(~(summary.search().fixed | xp.zeros_like(theta, bool)), -1),
        ops.stop_gradient(summary.gram(xp.full_like(theta, 0.5))[1])
        if kind != "CustomErrors"
        else 0 * size,
        None if sketch is None else ops.einsum("brj,bij->bri", sketch, K[:, :-1, :-1]),
    )
    noise = xp.where(lost, 0, report.between), xp.where(lost, 1, report.within)
    covariance = Estimated(changes, likelihood.count, constant, *noise, evidence, kind)
    named = {"sigma2": sigma2} | report.parameters, report.effects
    shown = jax.tree.map(lambda a: only(trailing(~lost, a.ndim), a), named)
    return Fitted(Estimate(solution, covariance), *shown)
