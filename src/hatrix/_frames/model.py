"""What `lm` returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hatrix._execution import ArrayLike
from hatrix._fitting.fit import Fit
from hatrix._frames import anova, components, estimates, means, nested, rows, top
from hatrix._frames.comparisons import Adjustment, Method
from hatrix._frames.fitted import Fitted
from hatrix._frames.grid import Names, build_cells
from hatrix._frames.summary import Summary, summarize
from hatrix._frames.table import Frame
from hatrix._inference.manova import ManovaTest
from hatrix._inference.multiple import Adjustment as Family
from hatrix._inference.terms import AnovaType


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
        """`term`, `estimate`, `stderr`, `tvalue`, `pvalue`, `lower`, `upper`, two flags, `df`.

        A column that is `aliased` with earlier ones has NaN, as in R. A coefficient that is not
        `estimable` depends on which column was dropped, and is NaN if the model lacks a level.
        """
        return self._fitted.frame({"term": self.names}, estimates.coefficients(self._fitted, level))

    def statistics(self) -> Frame:
        """A row for each model: `nobs`, rows `dropped`, `sigma`, `r2`, …, and `status` in words."""
        return estimates.statistics(self._fitted)

    def anova(self, type: AnovaType = 2) -> Frame:
        """`term`, `df`, `sum_sq`, `fvalue`, `pvalue` and `partial_eta2`, ending with the residuals.

        Type 1 adds the terms in order, 2 adds each to all that do not contain it, and 3 adds each
        to all the others. None depends on the coding. Where there is no test, `note` says why.
        `df_den` is each test's denominator df.
        """
        return anova.anova(self._fitted, type)

    def manova(self, type: AnovaType = 2, test: ManovaTest = "pillai") -> Frame:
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

        Each averages with equal weights over the levels that its model has of the other factors,
        and over the values of a covariate that has only two. Other covariates are at their means.

        Args:
            factor: One or more factors, for whose levels the means are wanted. A covariate may be
                among them if it has two values, or is in `at`.
            by: Further factors, within whose levels they are taken.
            at: One or more values for some covariates, or levels for some factors, by column.
                Those of a variable that is in neither `factor` nor `by` are averaged over.
            level: Of the intervals.
        """
        cells = build_cells(self._fitted, factor, by, at)
        return self._fitted.frame(cells.labels, means.means(self._fitted, cells, level))

    def trends(
        self,
        factor: Names | None = None,
        by: Names | None = None,
        *,
        var: str,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
    ) -> Frame:
        """The slopes of `means` in the column `var`, each with a t test against 0.

        A slope is per unit of that column, however the formula transforms it. That of a curve is
        taken at the column's mean, or at its values in `at`.
        """
        cells = build_cells(self._fitted, factor, by, at, var)
        return self._fitted.frame(cells.labels, means.means(self._fitted, cells, level, tests=True))

    def pairs(
        self,
        factor: Names,
        by: Names | None = None,
        *,
        ref: Any = None,
        var: str | None = None,
        at: Mapping[str, Any] | None = None,
        adjust: Adjustment | None = None,
        level: float = 0.95,
    ) -> Frame:
        """Every difference of two `means`, with Tukey's adjustment, labelled by `contrast`.

        Given `ref`, the difference of each level from that one, with Dunnett's adjustment. The
        other arguments are those of `contrast_means`.
        """
        method: Method = "pairwise" if ref is None else "dunnett"
        return self.contrast_means(
            factor, method, by, ref=ref, var=var, at=at, adjust=adjust, level=level
        )

    def contrast_means(
        self,
        factor: Names,
        method: Method,
        by: Names | None = None,
        *,
        ref: Any = None,
        var: str | None = None,
        at: Mapping[str, Any] | None = None,
        adjust: Adjustment | None = None,
        level: float = 0.95,
    ) -> Frame:
        """Contrasts of `means`. `pvalue` and the intervals are adjusted in each model and `by`.

        Args:
            factor: As for `means`, like `by`, `at` and `level`.
            method: `"pairwise"`, `"revpairwise"`, `"dunnett"` (or `"trt.vs.ctrl"`), `"consec"`,
                `"poly"`, `"eff"`, or a dict of named contrasts. Each of those has a weight for
                every mean, or a dict of weights by level.
            ref: The control's level, for `"dunnett"`. By default it is the first.
            var: A covariate's column, to compare its `trends` in place of the means.
            adjust: In place of the method's own adjustment.
        """
        cells = build_cells(self._fitted, factor, by, at, var)
        return means.contrasts(self._fitted, cells, method, ref, adjust, level)

    def contrast(self, hypotheses: Names, level: float = 0.95) -> Frame:
        """A t test of each hypothesis, such as `"x = 1"` or `"a[T.b] - a[T.c]"`.

        `estimate` is that of the coefficients moved to the left, and `value` what is on the right.
        """
        return estimates.contrast(self._fitted, hypotheses, level)

    def f_test(self, hypotheses: Names) -> Frame:
        """One F test of all the hypotheses, given as a list or joined by commas."""
        return estimates.f_test(self._fitted, hypotheses)

    def top_table(
        self,
        hypotheses: Names | Mapping[str, Names],
        trend: bool = False,
        *,
        adjust: Family = "bh",
        level: float = 0.95,
    ) -> Frame:
        """Moderated tests of many responses, best first, as limma's `eBayes` and `topTable`.

        It has `response`, `estimate`, `tvalue` (or `fvalue`), `pvalue`, `adjusted_pvalue` and the
        `mean` response. Each group of `by` is an analysis of its own, unless there is one
        response: the groups then take the place of the responses.

        Args:
            hypotheses: One, as for `contrast`, gives t tests. Several give one F test of them
                all. A dict names either kind, and its tables follow one another by `contrast`.
            trend: Whether the prior variance is a smooth function of the mean response.
            adjust: As for `hx.adjust_pvalues`, within each contrast.
            level: Of the intervals `lower` and `upper`.
        """
        return top.top_table(self._fitted, hypotheses, trend, adjust, level)

    def compare(self, other: "Model") -> Frame:
        """F and likelihood-ratio tests against a smaller or larger model; NaN if not `nested`."""
        if not isinstance(other, Model):
            raise TypeError(f"other must be a model from hx.lm, but got {type(other).__name__}.")
        return nested.compare(self._fitted, other._fitted)

    def variance_components(self) -> Frame:
        """`group`, `term`, `parameter` and `estimate`, for random terms or for `errors`."""
        return components.variance_components(self._fitted)

    def random_effects(self) -> Frame:
        """`group`, `level`, `term` and `estimate`: the best linear unbiased predictions."""
        return components.random_effects(self._fitted)

    def predict(
        self,
        new_data: Frame,
        *,
        offset: str | ArrayLike | None = None,
        random_effects: bool = False,
    ) -> np.ndarray:
        """`([responses], m)`: the mean at each new row, or NaN if incomplete or not estimable.

        Each row goes to the model of its group. Without the `by` columns every group predicts
        every row, and the shape is `([responses], groups, m)`. A mixed model predicts for the
        population, unless it is to add the `random_effects` of each row's levels: 0 for a new one.
        """
        return rows.predict(self._fitted, new_data, offset, random_effects)

    def predictions(
        self,
        new_data: Frame,
        kind: rows.Interval = "mean",
        level: float = 0.95,
        *,
        weights: str | ArrayLike | None = None,
        offset: str | ArrayLike | None = None,
    ) -> Frame:
        """`predict` as a frame: `estimate`, its `stderr`, `lower`, `upper` and `estimable`.

        The interval is for the `"mean"` or a new `"observation"`. The offset, and the weight of a
        new observation, come by default from the columns that the model was fitted with. A mixed
        model predicts for the population, and a new observation is of a new group.
        """
        return rows.predictions(self._fitted, new_data, kind, level, weights, offset)

    def diagnostics(self, dfbetas: bool = False) -> Frame:
        """For each input row: `fitted`, `residual`, the fields of `hx.influence`, and `used`.

        A pandas frame keeps its index. Several responses follow one another. A model with absorbed
        effects or an error structure has no measures of influence. Its `fitted` includes absorbed
        and random effects, and `population` leaves the random ones out.
        """
        return rows.diagnostics_frame(self._fitted, dfbetas)

    def __repr__(self) -> str:
        return repr(summarize(self._fitted, whole=False))

    def _repr_html_(self) -> str:
        return summarize(self._fitted, whole=False)._repr_html_()
