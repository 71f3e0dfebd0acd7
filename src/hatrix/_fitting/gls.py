"""Generalized least squares, with a known covariance or an estimated one."""

import math
from typing import get_args, overload

from hatrix._errors import (
    AR1,
    Kinship,
    Method,
    RandomEffects,
    Structure,
    Structures,
    is_structure,
    known_factor,
    read_matrix,
    read_structure,
    without_idle_omit,
)
from hatrix._execution import ArrayLike, broadcast_batches, choice, data, prepare, same_rows
from hatrix._fitting.fit import Fit, Ginv, is_min_norm
from hatrix._fitting.mixed import MixedFit
from hatrix._inference.batch import with_twins
from hatrix._inference.generalized import with_known
from hatrix._inference.nesting import with_glimpse
from hatrix._inference.rows import prepare_on_rows
from hatrix._inference.structured import fit_structure
from hatrix._layouts import NanPolicy, read_problem, solve


@overload
def gls(  # type: ignore[overload-overlap]
    X: ArrayLike,
    y: ArrayLike,
    covariance: Structures,
    method: Method = ...,
    *,
    weights: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    nan_policy: NanPolicy = ...,
    axis: int = ...,
    ginv: Ginv = ...,
) -> MixedFit: ...


@overload
def gls(
    X: ArrayLike,
    y: ArrayLike,
    covariance: ArrayLike,
    method: Method = ...,
    *,
    weights: ArrayLike | None = ...,
    offset: ArrayLike | None = ...,
    nan_policy: NanPolicy = ...,
    axis: int = ...,
    ginv: Ginv = ...,
) -> Fit: ...


def gls(
    X: ArrayLike,
    y: ArrayLike,
    covariance: ArrayLike | Structures,
    method: Method = "reml",
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
    ginv: Ginv = "drop",
) -> Fit:
    """Fit y ~ N(Xβ, σ²V), by β̂ = (XᵀV⁻¹X)⁻XᵀV⁻¹y, for every model in a batch.

    `rss` is that of the whitened rows, and R² and F are taken about the generalized mean. A row
    that is not in use is left out of V. The arguments that are not listed are those of `ols`.

    Args:
        covariance: A known V `(..., n, n)`, which gives `Status.INVALID_WEIGHTS` unless it is
            symmetric and positive definite. Or a structure, whose parameters are estimated for each
            model, and which gives a `MixedFit`: `RandomEffects` or a list of them, `AR1`,
            `UnequalVariances`, `Kinship` or `CustomErrors`.
        method: `"reml"` or `"ml"`, the likelihood that a structure's parameters maximise.
        weights: `(..., n)`. They divide the variance of each row's own error, but not that of
            random effects.

    Examples:
        >>> import hatrix as hx
        >>> X, subjects = hx.add_intercept([0, 1, 0, 1, 0, 1]), ["a", "a", "b", "b", "c", "c"]
        >>> fit = hx.gls(X, [1, 3, 4, 5, 7, 10], hx.RandomEffects(subjects))
        >>> fit.tvalue[1].round(4), fit.df[1].round(4)  # the paired t test
        (np.float64(3.4641), np.float64(2.0))
    """
    choice("method", method, get_args(Method))
    min_norm, problem = is_min_norm(ginv), read_problem(X, y, weights, offset, nan_policy, axis)
    if is_structure(covariance):
        (errors, *_, labels), problem = read_structure(covariance, problem, nan_policy, X)
        parts = [covariance] if isinstance(covariance, Structure) else covariance
        kind = type(parts[0]).__name__
        plain = solve(problem, min_norm=min_norm)
        found = fit_structure(plain, problem, errors, restricted=method == "reml", kind=kind)
        ndim = found.estimate.solution.status.ndim
        fit = MixedFit(
            found.estimate,
            problem.dtype,
            ginv,
            method,
            _parameters=found.parameters,
            _effects=found.effects,
            _keys=tuple(own.keys[(None,) * (ndim + 1 - own.keys.ndim)] for own in labels),
            _names=tuple(own.names for own in labels),
            _one_variance=all(map(_has_one_variance, parts)),
        )
        return with_glimpse(with_twins(fit), problem)

    same_rows(0, X=X, covariance=covariance)
    remedy = " For independent errors, use hx.ols with weights=1/variances."
    V = data(read_matrix(covariance, problem.shape[0], "covariance", remedy), 2, problem.dtype)  # type: ignore[arg-type]
    broadcast_batches(models=problem.batch, covariance=V.batch)
    problem = without_idle_omit(problem)
    if not problem.omit and math.prod(problem.weights.batch) == 1:
        V = prepare(known_factor, V, problem.weights)
    estimate = prepare_on_rows(with_known, solve(problem, min_norm=min_norm), problem, V)
    return with_glimpse(with_twins(Fit(estimate.value, problem.dtype, ginv)), problem)


def _has_one_variance(structure: Structure) -> bool:
    """Whether a new row has the same variance, whatever its values."""
    if isinstance(structure, RandomEffects):
        return structure.slopes is None
    return isinstance(structure, AR1 | Kinship)
