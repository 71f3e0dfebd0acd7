"""What `lm` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._execution import ArrayLike
from hatrix._fitting.fit import Fit
from hatrix._frames import anova, estimates, means, rows
from hatrix._frames.fitted import Fitted
from hatrix._frames.means import Names
from hatrix._frames.summary import Summary, summarize
from hatrix._frames.table import Frame


class Model:
    """One linear model or a batch of them, with names.

    Tables are frames of the data's own library. In a batch they begin with the `by` columns, and
    with `response` if there are several. Their rows are ordered by response and then by group.
    """

    def __init__(self, fitted: Fitted) -> None:
        self._fitted = fitted

    @property
    def fit(self) -> Fit:
        """The `Fit`, of batch shape `([responses], [groups])`, for the array functions."""
        return self._fitted.fit

    @property
    def formula(self) -> str:
        return self._fitted.formula

    @property
    def names(self) -> list[str]:
        """The names of the p coefficients."""
        return list(self._fitted.design.names)

    @property
    def X(self) -> np.ndarray:
        """`(n, p)`: the design, with NaN where a predictor is missing. It is read-only."""
        view = self._fitted.X.view()
        view.flags.writeable = False
        return view

    def summary(self) -> Summary:
        """The coefficients and the fit of one model, or an overview of a batch."""
        return summarize(self._fitted)

    def coefficients(self, level: float = 0.95) -> Frame:
        """`term`, `estimate`, `stderr`, `tvalue`, `pvalue`, `lower`, `upper` and two flags.

        A column that is `aliased` with earlier ones has NaN, as in R. A coefficient that is not
        `estimable` depends on which column was dropped, and is NaN if the model lacks a level.
        """
        return self._fitted.frame({"term": self.names}, estimates.coefficients(self._fitted, level))

    def statistics(self) -> Frame:
        """A row for each model: `nobs`, rows `dropped`, `sigma`, `r2`, …, and `status` in words."""
        return estimates.statistics(self._fitted)

    def anova(self, type: int = 2) -> Frame:
        """`term`, `df`, `sum_sq`, `fvalue`, `pvalue` and `partial_eta2`, ending with the residuals.

        Type 1 adds the terms in order, 2 adds each to all that do not contain it, and 3 adds each
        to all the others. None depends on the coding. Where there is no test, `note` says why.
        """
        return anova.anova(self._fitted, type)

    def manova(self, type: int = 2, test: str = "pillai") -> Frame:
        """Test each term against all responses, as `hx.manova` does, on the rows that have them."""
        return anova.manova(self._fitted, type, test)

    def means(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
    ) -> Frame:
        """Estimated marginal means: `estimate`, `stderr`, `df`, `lower`, `upper` and `estimable`.

        Each averages with equal weights over the levels that its model has of the other factors.

        Args:
            factor: One or more factors, for whose levels the means are wanted.
            by: Further factors, within whose levels they are taken.
            at: A value for some covariates, by column. The others are at their means in the model.
            level: Of the intervals.
        """
        cells, values = means.means(self._fitted, factor, by, at, level)
        return self._fitted.frame(cells.labels, values)

    def pairs(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
    ) -> Frame:
        """Every difference of two `means`, labelled by `contrast`.

        `pvalue`, `lower` and `upper` have Tukey's adjustment, within each model and level of `by`.
        """
        return means.pairs(self._fitted, factor, by, at, level)

    def contrast(self, hypotheses: Names, level: float = 0.95) -> Frame:
        """A t test of each hypothesis, such as `"x = 1"` or `"a[T.b] - a[T.c]"`.

        `estimate` is that of the coefficients moved to the left, and `value` what is on the right.
        """
        return estimates.contrast(self._fitted, hypotheses, level)

    def f_test(self, hypotheses: Names) -> Frame:
        """One F test of all the hypotheses, given as a list or joined by commas."""
        return estimates.f_test(self._fitted, hypotheses)

    def compare(self, other: "Model") -> Frame:
        """F and likelihood-ratio tests against a smaller or larger model; NaN if not `nested`."""
        if not isinstance(other, Model):
            raise TypeError(f"other must be a model from hx.lm, but got {type(other).__name__}.")
        return estimates.compare(self._fitted, other._fitted)

    def predict(self, new_data: Frame, *, offset: str | ArrayLike = None) -> np.ndarray:
        """`([responses], m)`: the mean at each new row, or NaN if incomplete or not estimable.

        Each row goes to the model of its group. Without the `by` columns every group predicts
        every row, and the shape is `([responses], groups, m)`.
        """
        return rows.predict(self._fitted, new_data, offset)

    def predictions(
        self,
        new_data: Frame,
        kind: str = "mean",
        level: float = 0.95,
        *,
        weights: str | ArrayLike = None,
        offset: str | ArrayLike = None,
    ) -> Frame:
        """`predict` as a frame: `estimate`, its `stderr`, `lower`, `upper` and `estimable`.

        The interval is for the `"mean"` or a new `"observation"`. The offset, and the weight of a
        new observation, come by default from the columns that the model was fitted with.
        """
        return rows.predictions(self._fitted, new_data, kind, level, weights, offset)

    def diagnostics(self, dfbetas: bool = False) -> Frame:
        """For each input row: `fitted`, `residual`, the fields of `hx.influence`, and `used`.

        A pandas frame keeps its index. Several responses follow one another.
        """
        return rows.diagnostics_frame(self._fitted, dfbetas)

    def __repr__(self) -> str:
        return repr(summarize(self._fitted, whole=False))

    def _repr_html_(self) -> str:
        return summarize(self._fitted, whole=False)._repr_html_()
