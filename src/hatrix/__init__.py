"""Thousands to millions of linear models at once, in JAX."""

from hatrix import plot
from hatrix._distributions.draws import normal
from hatrix._errors import AR1, CustomErrors, Kinship, RandomEffects, UnequalVariances
from hatrix._fitting.fit import Fit
from hatrix._fitting.gls import gls
from hatrix._fitting.groups import ols_groups
from hatrix._fitting.likelihood import information, loglik, score
from hatrix._fitting.mixed import MixedFit
from hatrix._fitting.mle import MLE, mle
from hatrix._fitting.ols import add_intercept, ols
from hatrix._fitting.projection import Projection, projection
from hatrix._fitting.ridge import RidgeFit, ridge
from hatrix._fitting.ridge_cv import RidgeCV, ridge_cv
from hatrix._fitting.rolling import ols_rolling
from hatrix._fitting.scan import Scan, ScanHits, ols_scan
from hatrix._fitting.stream import PartialFit, ols_stream, partial_fit
from hatrix._frames.labelled import ols_xarray
from hatrix._frames.lm import lm
from hatrix._frames.model import Model
from hatrix._frames.rolling import RollingModel
from hatrix._inference.anova import Anova, anova
from hatrix._inference.compare import Comparison, compare
from hatrix._inference.diagnostics import ChiSquareTest, breusch_pagan, durbin_watson, vif
from hatrix._inference.hypotheses import FTest
from hatrix._inference.influence import Influence, influence
from hatrix._inference.linear import Contrast
from hatrix._inference.manova import Manova, manova
from hatrix._inference.moderate import Moderated, moderate
from hatrix._inference.multiple import adjust_pvalues
from hatrix._kernel import Status
from hatrix._resampling.bootstrap import Bootstrap, bootstrap
from hatrix._resampling.permutation import PermutationTest, permutation_test
from hatrix._resampling.wild_tests import BootstrapTest, bootstrap_test
from hatrix._simulation.averages import Measure
from hatrix._simulation.merge import merge_studies
from hatrix._simulation.performance import Performance, performance
from hatrix._simulation.power import power, sample_size
from hatrix._simulation.sampling import sample_fits
from hatrix._simulation.study import simulate
from hatrix._simulation.truth import GaussianDesign

__all__ = [
    "AR1",
    "MLE",
    "Anova",
    "Bootstrap",
    "BootstrapTest",
    "ChiSquareTest",
    "Comparison",
    "Contrast",
    "CustomErrors",
    "FTest",
    "Fit",
    "GaussianDesign",
    "Influence",
    "Kinship",
    "Manova",
    "Measure",
    "MixedFit",
    "Model",
    "Moderated",
    "PartialFit",
    "Performance",
    "PermutationTest",
    "Projection",
    "RandomEffects",
    "RidgeCV",
    "RidgeFit",
    "RollingModel",
    "Scan",
    "ScanHits",
    "Status",
    "UnequalVariances",
    "add_intercept",
    "adjust_pvalues",
    "anova",
    "bootstrap",
    "bootstrap_test",
    "breusch_pagan",
    "compare",
    "durbin_watson",
    "gls",
    "influence",
    "information",
    "lm",
    "loglik",
    "manova",
    "merge_studies",
    "mle",
    "moderate",
    "normal",
    "ols",
    "ols_groups",
    "ols_rolling",
    "ols_scan",
    "ols_stream",
    "ols_xarray",
    "partial_fit",
    "performance",
    "permutation_test",
    "plot",
    "power",
    "projection",
    "ridge",
    "ridge_cv",
    "sample_fits",
    "sample_size",
    "score",
    "simulate",
    "vif",
]
