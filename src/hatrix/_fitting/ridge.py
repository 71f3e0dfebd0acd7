"""Ridge regression for a batch of models."""

import math
from typing import Any

import jax
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    batch_shape,
    broadcast_batches,
    data,
    is_traced,
    lazy,
    namespace,
    precision_of,
    prepare,
)
from hatrix._fitting.fit import Fit
from hatrix._inference import shrunk
from hatrix._inference.batch import apply, precision_of_fit, with_twins
from hatrix._inference.describe import flag_counts
from hatrix._inference.estimate import Estimate
from hatrix._inference.rows import prepare_on_rows
from hatrix._layouts import NanPolicy, Problem, read_problem, solve
from hatrix._layouts.penalized import augmented
from hatrix._layouts.scan import gaps_as_weights


def _statistic(function: Any, doc: str) -> Any:
    def compute(fit: Fit) -> Array:
        return apply(fit, function)

    compute.__name__, compute.__doc__ = function.__name__, doc
    return lazy(compute)


def _undefined(columns: int) -> Any:
    def compute(fit: Fit) -> Array:
        shape = fit.shape + (fit.num_columns,) * columns
        return namespace(fit).full(shape, np.nan, precision_of_fit(fit))[()]

    return property(compute, doc="NaN: the penalty makes it invalid.")


class RidgeFit(Fit):
    """A `Fit` with biased coefficients. Its errors, tests and likelihoods are NaN, or refused."""

    coef = _statistic(shrunk.coef, "`(..., p)`: β̂ = (XᵀWX + Λ)⁻XᵀWy.")
    rss = _statistic(shrunk.rss, "`(...)`: the residual sum of squares, without the penalty.")
    r2 = _statistic(shrunk.r2, "`(...)`: R², about the mean if X has a constant column.")
    effective_df = _statistic(shrunk.effective_df, "`(...)`: the trace of the hat matrix.")
    df_resid = _statistic(shrunk.df_resid, "`(...)`: `nobs - effective_df`.")
    sigma2 = _statistic(shrunk.sigma2, "`(...)`: `rss / df_resid`.")
    aliased = _statistic(shrunk.aliased, "`(..., p)`: the dependent columns that have no penalty.")
    rank = _statistic(shrunk.rank, "`(...)`: the number of columns that are not aliased.")
    estimable = _statistic(shrunk.estimable, "`(..., p)`: what the rows and the penalty determine.")
    within_r2 = r2
    fvalue = f_pvalue = df_den = df_model = adj_r2 = _undefined(0)
    loglik = loglik_reml = aic = bic = _undefined(0)
    stderr = tvalue = pvalue = log_pvalue = df = _undefined(1)
    cov = _undefined(2)

    _predict = staticmethod(shrunk.predict)  # type: ignore[assignment]

    @property
    def _shrunk(self) -> Any:
        return self._estimate

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shrunk.status.shape

    @property
    def num_columns(self) -> int:
        return self._shrunk.coef.shape[-1]

    @lazy
    def status(self) -> Array:
        """`(...)`: `Status` flags. A negative or non-finite penalty is an invalid weight."""
        return self._shrunk.status

    @lazy
    def nobs(self) -> Array:
        """`(...)`: the number of rows in use."""
        return self._shrunk.nobs

    def _need_every_effect(self, name: str) -> None:
        """A ridge fit absorbs no effects."""

    def __repr__(self) -> str:
        if is_traced(self) or not isinstance(self._shrunk.status, Array):
            return "RidgeFit()"
        flags = ", ".join(f"{n:,} {words}" for words, n in flag_counts(self.status).items())
        return f"RidgeFit of batch shape {self.shape}: {flags or 'none flagged'}\ncoef {self.coef}"


def ridge(
    X: ArrayLike,
    y: ArrayLike,
    penalty: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Fit:
    """Minimise Σwᵢ(yᵢ − xᵢβ)² + Σλⱼβⱼ², for every model in a batch.

    The result is a `RidgeFit`, with no tests. A `penalty` of plain 0 gives the `Fit` of `ols`.

    Args:
        X: `(..., n, p)`, of any rank or width. It is neither centred nor scaled.
        y: `(..., n)`.
        penalty: `(..., p)`, the λ of each column. A scalar, or a last axis of length 1, is for all
            columns but the first constant one, which is the intercept.
        weights: As in `ols`.
        offset: As in `ols`.
        nan_policy: As in `ols`.
        axis: As in `ols`.

    Examples:
        >>> import hatrix as hx
        >>> fit = hx.ridge(hx.add_intercept([0, 1, 2, 3, 4, 5]), [1, 3, 2, 5, 4, 7], 17.5)
        >>> fit.coef.round(4), float(fit.effective_df.round(4))
        (array([2.381 , 0.5143]), 1.5)
    """
    problem, strength = read_penalty(read_problem(X, y, weights, offset, nan_policy, axis), penalty)
    broadcast_batches(**{"the data": problem.batch, "penalty": strength.batch})
    if not is_traced(strength) and not strength.ndim and not np.asarray(strength.value).any():
        return with_twins(Fit(Estimate(solve(problem).value), problem.dtype))
    problem, (n, p) = gaps_as_weights(problem), problem.shape
    if p <= n:
        solved = solve(augmented(problem, strength))
        found = prepare_on_rows(shrunk.tall_fit, solved, problem, strength).value
        found = found._replace(design=solved.value)
    else:
        found = _wide(problem, strength)
    return with_twins(RidgeFit(found, problem.dtype, cov_type="none"))


def read_penalty(problem: Problem, penalty: ArrayLike) -> tuple[Problem, Operand]:
    """The problem in the precision of the whole call, and penalties `(..., 1)` or `(..., p)`."""
    (values,), p = as_arrays(penalty=penalty), problem.shape[1]
    if values is None or values.shape[-1:] not in ((), (1,), (p,)):
        raise ValueError(
            f"penalty must be a scalar, or have shape (..., {p}) or (..., 1), but got "
            f"{None if values is None else values.shape}. For a penalty for each model, pass "
            "penalty[..., None]."
        )
    if isinstance(values, jax.Array):
        problem = problem.in_precision(precision_of(*(a.value for a in problem.rows), values))
    return problem, data(values if values.ndim else values[None], 1, problem.dtype)


def most_free(penalty: Operand, n: int) -> int:
    """How many independent columns of a wide design may be without a penalty."""
    if is_traced(penalty):
        return n
    zeros = np.sum(np.asarray(penalty.value) == 0, -1).max(initial=0)
    return n if zeros and penalty.value.shape[-1] == 1 else max(int(zeros), 1)


def _wide(problem: Problem, penalty: Operand) -> Any:
    """The responses that share a design go to it together, so that it is factored once."""
    (X, y, weights, offset), n = problem.rows, problem.shape[0]
    batch = batch_shape([*problem.rows, penalty])
    designs = batch_shape([a.aligned(len(batch)) for a in (X, weights, penalty)])
    order = sorted(range(len(batch)), key=lambda i: designs[i] == 1)
    ordered, own = tuple(batch[i] for i in order), sum(size != 1 for size in designs)
    k = math.prod(ordered[own:])

    def turned(a: Array) -> Array:
        return a.transpose(*order, *range(len(batch), a.ndim))

    def of_design(a: Array) -> Array:
        return turned(a).reshape(turned(a).shape[:own] + a.shape[len(batch) :])

    def of_response(a: Array) -> Array:
        return turned(namespace(a).broadcast_to(a, (*batch, n))).reshape(*ordered[:own], k, n)

    def restored(a: Array) -> Array:
        responses = ordered[own:] if a.shape[own] == k else (1,) * (len(batch) - own)
        a = a.reshape(ordered[:own] + responses + a.shape[own + 1 :])
        return a.transpose(*np.argsort(order).tolist(), *range(len(batch), a.ndim))

    operands = [a.aligned(len(batch)).map(of_design, own) for a in (X, weights, penalty)]
    operands += [a.map(of_response, own) for a in (y, offset)]
    return prepare(shrunk.wide_fits, *operands, free=most_free(penalty, n)).map(restored).value
