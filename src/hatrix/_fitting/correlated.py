"""The log-likelihood and its score at given parameters, for errors with a covariance V."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from hatrix._errors import (
    Columns,
    Errors,
    is_structure,
    known_factor,
    read_matrix,
    read_structure,
    root_of,
)
from hatrix._execution import (
    Array,
    Operand,
    as_arrays,
    broadcast_batches,
    data,
    execute,
    needs_autodiff,
    xp,
)
from hatrix._inference.numerics import only, positive
from hatrix._kernel import finite, read_block, row_failures, row_products, trailing
from hatrix._layouts import NanPolicy, Problem

Parameters: TypeAlias = Mapping[str, Any]


def correlated(
    point: tuple[Operand, Operand],
    problem: Problem,
    covariance: Any,
    parameters: Parameters | None,
    nan_policy: NanPolicy,
    X: Any,
    *,
    slopes: bool,
) -> Any:
    """`hx.loglik` or, for its `slopes`, `hx.score`."""
    function = _score if slopes else _value
    if not is_structure(covariance):
        if parameters is not None:
            raise ValueError("parameters are only used with a structure as the covariance.")
        V = data(read_matrix(covariance, problem.shape[0], "covariance"), 2, problem.dtype)
        return execute(function, V, *problem.rows, *point, omit=problem.omit)

    (errors, name, shapes, _), problem = read_structure(covariance, problem, nan_policy, X)
    if not isinstance(parameters, Mapping) or name not in parameters:
        raise ValueError(
            f'This structure needs parameters={{"{name}": ...}}, but got {parameters!r}.'
        )
    listed = name == "random_cov"
    values = [
        as_arrays(parameters=a)[0] for a in (parameters[name] if listed else [parameters[name]])
    ]
    cores = [a.shape[max(a.ndim - len(s), 0) :] for a, s in zip(values, shapes, strict=False)]
    if len(values) != len(shapes) or tuple(cores) != shapes:
        raise ValueError(
            f'The shapes of parameters["{name}"] must end in {list(shapes)}, but are '
            f"{[a.shape for a in values]}."
        )
    given = [data(a, len(shape), problem.dtype) for a, shape in zip(values, shapes, strict=True)]
    broadcast_batches(rows=problem.batch, **{f"{name}[{i}]": a.batch for i, a in enumerate(given)})
    found = execute(function, errors, *problem.rows, *point, *given, omit=problem.omit)
    return (*found[:2], {name: found[2:] if listed else found[2]}) if slopes else found


def _value(errors: Errors | Array, *operands: Any, omit: bool) -> Array:
    block, (coef, sigma2, *values) = read_block(*operands[:4], omit=omit), operands[4:]
    non_finite, invalid = row_failures(block)
    roots = root_of(block.row_weights)
    defined = ~(non_finite | invalid).any(-1) & (roots > 0).any(-1)
    defined = defined & xp.isfinite(coef).all(-1) & (sigma2 > 0) & xp.isfinite(sigma2)
    sigma2 = positive(finite(sigma2))
    residuals = (finite(block.y) - row_products(finite(block.X), finite(coef))) * roots
    residuals = residuals / xp.sqrt(sigma2)[:, None]
    if isinstance(errors, Errors):
        columns = Columns(xp.zeros((1, roots.shape[1], 1)), residuals[..., None])
        summary, valid = errors.summarize(columns, roots)
        theta = summary.theta(tuple(values), sigma2)
        gram, log_det = summary.gram(finite(theta))
        square, valid = gram[:, -1, -1], valid & xp.isfinite(theta).all(-1)
    else:
        matrix, log_det, valid, _ = known_factor(errors, block.weights)
        square = xp.sum(row_products(matrix, residuals) ** 2, -1)
    normalizer = xp.sum(roots > 0, -1) * (math.log(2 * math.pi) + xp.log(sigma2))
    value = xp.log(positive(roots)).sum(-1) - (normalizer + log_det + square) / 2
    return only(defined & valid, value)


@needs_autodiff
def _score(*operands: Any, omit: bool) -> tuple[Array, ...]:
    models = np.broadcast_shapes(*(a.shape[:1] for a in jax.tree.leaves(operands)))
    point = (xp.broadcast_to(a, models + a.shape[1:]) for a in operands[5:])
    value, pull = jax.vjp(lambda *point: _value(*operands[:5], *point, omit=omit), *point)
    return tuple(only(trailing(~xp.isnan(value), a.ndim), a) for a in pull(xp.ones_like(value)))
