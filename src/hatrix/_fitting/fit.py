"""The result of fitting a batch of linear models."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import jax
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    choice,
    data,
    is_traced,
    lazy,
    namespace,
    rounded,
    same_rows,
)
from hatrix._inference import hypotheses, linear, summaries
from hatrix._inference.batch import Estimates, apply, beside, linear_rows, operand_of
from hatrix._inference.describe import describe
from hatrix._inference.hypotheses import FTest
from hatrix._inference.linear import Contrast
from hatrix._layouts import per_row, response

Ginv: TypeAlias = Literal["drop", "min_norm"]


def is_min_norm(ginv: Ginv) -> bool:
    choice("ginv", ginv, get_args(Ginv))
    return ginv == "min_norm"


class Fit(Estimates):
    """A batch of fitted linear models, of batch shape `(...)`.

    A frozen pytree whose size does not grow with the rows. Each attribute is computed when it is
    first asked for, and is NaN where it is undefined, with the reason in `status`. `fit[i]` indexes
    the batch.
    """

    _predict = staticmethod(linear.predict)

    @lazy
    def coef(self) -> Array:
        """`(..., p)`: β̂ = (XᵀX)⁻Xᵀy."""
        if self.ginv == "min_norm":
            return apply(self, linear.min_norm_coef)
        return rounded(operand_of(self).value.solution.coef, self._dtype)

    @lazy
    def stderr(self) -> Array:
        """`(..., p)`: the standard errors of the coefficients."""
        return self._per_coef(linear.stderr)

    @lazy
    def tvalue(self) -> Array:
        """`(..., p)`: each coefficient over its standard error."""
        return self._per_coef(linear.tvalue)

    @lazy
    def df(self) -> Array:
        """`(..., p)`: the degrees of freedom of each t test: `df_resid` for a classical fit."""
        return self._per_coef(linear.df)

    @lazy
    def pvalue(self) -> Array:
        """`(..., p)`: two-sided, on `df` degrees of freedom."""
        return self._per_coef(linear.pvalue)

    @lazy
    def log_pvalue(self) -> Array:
        """`(..., p)`: the natural logarithm of `pvalue`, finite where that underflows."""
        return self._per_coef(linear.log_pvalue)

    @lazy
    def aliased(self) -> Array:
        """`(..., p)`: whether each column depends on earlier ones."""
        return apply(self, linear.aliased)

    @lazy
    def estimable(self) -> Array:
        """`(..., p)`: whether each coefficient is the same under every generalized inverse."""
        return apply(self, linear.estimable)

    @lazy
    def cov(self) -> Array:
        """`(..., p, p)`: the covariance of the coefficients, of the kind in `cov_type`."""
        return self._per_coef(linear.covariance)

    @lazy
    def gram_inverse(self) -> Array:
        """`(..., p, p)`: the (XᵀWX)⁻ that was used."""
        return self._per_coef(linear.gram_inverse)

    @lazy
    def rss(self) -> Array:
        """`(...)`: the weighted residual sum of squares."""
        return apply(self, summaries.rss)

    @lazy
    def sigma2(self) -> Array:
        """`(...)`: the unbiased estimate of σ², `rss / df_resid`."""
        return apply(self, summaries.sigma2)

    @lazy
    def nobs(self) -> Array:
        """`(...)`: the number of rows in use."""
        return apply(self, summaries.nobs)

    @lazy
    def rank(self) -> Array:
        """`(...)`: the rank of the design, and 0 for a model that could not be fitted."""
        return apply(self, summaries.rank)

    @lazy
    def effective_df(self) -> Array:
        """`(...)`: the trace of the hat matrix, which is `rank` unless there is a penalty."""
        return self.rank

    @lazy
    def df_resid(self) -> Array:
        """`(...)`: `nobs - rank`, and 0 for a model that could not be fitted."""
        return apply(self, summaries.df_resid)

    @lazy
    def num_clusters(self) -> Array | None:
        """`(...)`: the clusters with a row in use, the fewer of two ways, or None without any."""
        clustered = self.cov_type in ("cluster", "CR2")
        return apply(self, summaries.num_clusters) if clustered else None

    @lazy
    def df_model(self) -> Array:
        """`(...)`: the numerator degrees of freedom of `fvalue`."""
        return apply(self, summaries.df_model)

    @lazy
    def r2(self) -> Array:
        """`(...)`: R², about the mean if X spans a constant. An offset is taken off y first."""
        return apply(self, summaries.r2)

    @lazy
    def within_r2(self) -> Array:
        """`(...)`: the share that X explains of what absorbed effects leave. Without any, `r2`."""
        return apply(self, summaries.within_r2)

    @lazy
    def adj_r2(self) -> Array:
        """`(...)`: R² adjusted for degrees of freedom."""
        return apply(self, summaries.adj_r2)

    @lazy
    def fvalue(self) -> Array:
        """`(...)`: F against a constant if X spans one, and otherwise against zero."""
        return apply(self, summaries.fvalue)

    @lazy
    def df_den(self) -> Array:
        """`(...)`: the denominator degrees of freedom of `fvalue`."""
        return apply(self, summaries.f_df_den)

    @lazy
    def f_pvalue(self) -> Array:
        """`(...)`: the p-value of `fvalue`."""
        return apply(self, summaries.f_pvalue)

    @lazy
    def loglik(self) -> Array:
        """`(...)`: the maximised Gaussian log-likelihood."""
        return apply(self, summaries.loglik)

    @lazy
    def loglik_reml(self) -> Array:
        """`(...)`: the restricted log-likelihood, as R's `logLik(REML=TRUE)`."""
        self._need_every_effect("loglik_reml")
        return apply(self, summaries.loglik_reml)

    @lazy
    def aic(self) -> Array:
        """`(...)`: Akaike's criterion, counting σ² as a parameter."""
        return apply(self, summaries.aic)

    @lazy
    def bic(self) -> Array:
        """`(...)`: Schwarz's criterion, counting σ² as a parameter."""
        return apply(self, summaries.bic)

    @lazy
    def status(self) -> Array:
        """`(...)`: `Status` bit flags, and 0 for an ordinary fit."""
        return self._estimate.solution.status

    def predict(self, X_new: ArrayLike, *, offset: ArrayLike | None = None) -> Array:
        """`(..., m)`: the means at `X_new (..., m, p)`, and NaN for a row that is not estimable."""
        self._need_every_effect("predict")
        same_rows(-1, X=X_new, offset=offset)
        rows = linear_rows(self, X_new, "X_new")
        return apply(self, self._predict, rows, beside(rows, offset, "offset"))

    def residuals(
        self, X: ArrayLike, y: ArrayLike, *, offset: ArrayLike | None = None, axis: int = -1
    ) -> Array:
        """`(..., n)`: `y` minus the predictions at `X (..., n, p)`. They are not weighted."""
        self._need_every_effect("residuals")
        same_rows(axis, X=X, y=y, offset=offset)
        rows, (y, offset) = linear_rows(self, X, "X"), as_arrays(y=y, offset=offset)
        n = rows.value.shape[-2]
        observed, offset = response(y, n, axis), per_row(offset, n, "offset", axis, y.ndim)
        operands = beside(rows, observed, "y"), beside(rows, offset, "offset")
        return apply(self, linear.residuals, rows, *operands, means=self._predict)

    def conf_int(self, level: ArrayLike = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)`, each `(..., p)`: t intervals for the coefficients."""
        return self._per_coef(linear.interval, _alpha(self, level))

    def predict_interval(
        self,
        X_new: ArrayLike,
        kind: Literal["mean", "observation"] = "mean",
        level: ArrayLike = 0.95,
        *,
        offset: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """`(lower, upper)`, each `(..., m)`, for the `"mean"` or a new `"observation"` at `X_new`.

        A new observation has variance σ² over its `weights (..., m)`. Without them that is σ² or,
        after `gls`, the mean variance of the fitted rows.
        """
        self._need_every_effect("predict_interval")
        choice("kind", kind, ("mean", "observation"))
        same_rows(-1, X=X_new, offset=offset, weights=weights)
        rows = linear_rows(self, X_new, "X_new")
        noise = self._new_weights(rows, weights) if kind == "observation" else ABSENT
        operands = _alpha(self, level), rows, beside(rows, offset, "offset"), noise
        return apply(self, linear.interval, *operands, observation=kind == "observation")

    def contrast(self, L: ArrayLike, value: ArrayLike = 0) -> Contrast:
        """A t test of Lβ = `value (..., k)` for each row of `L (..., k, p)`."""
        rows = linear_rows(self, L, "L")
        return apply(self, linear.contrast, rows, beside(rows, value, "value"))

    def f_test(self, L: ArrayLike, value: ArrayLike = 0) -> FTest:
        """One F test of Lβ = `value (..., k)`, for `L (..., k, p)`.

        Redundant rows count in no degree of freedom. The test is NaN if a row is not estimable,
        or if the rows contradict each other.
        """
        rows = linear_rows(self, L, "L")
        operands = rows, beside(rows, value, "value"), hypotheses.redundancy(rows)
        return apply(self, hypotheses.f_test, *operands)

    def _need_every_effect(self, name: str) -> None:
        if self._estimate.solution.absorbed is not None:
            raise ValueError(
                f"{name} needs the absorbed effects, which a fit does not keep. Put their dummies "
                "in X, or use contrast for differences between rows that have the same levels."
            )

    def _new_weights(self, rows: Operand, weights: ArrayLike | None) -> Operand:
        return beside(rows, weights, "weights")

    def _per_coef(self, function: Callable, *operands: Operand) -> Any:
        return apply(self, function, *operands, min_norm=self.ginv == "min_norm")

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self._estimate)
        if is_traced(leaves) or not all(isinstance(a, Array) for a in leaves):
            return f"Fit(ginv={self.ginv!r}, cov_type={self.cov_type!r})"
        return describe(self)


def _alpha(fit: Fit, level: ArrayLike) -> Operand:
    (level,) = as_arrays(level=level)
    if not is_traced(level) and not np.all((np.asarray(level) > 0) & (np.asarray(level) < 1)):
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
    return data(namespace(level).asarray(1 - level), 0, fit._dtype)
