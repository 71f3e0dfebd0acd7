"""Thousands to millions of linear models at once, in JAX."""

from hatrix._kernel import Status
from hatrix._model.fit import Fit
from hatrix._model.gls import gls
from hatrix._model.likelihood import information, loglik, score
from hatrix._model.mle import MLE, mle
from hatrix._model.ols import add_intercept, ols
from hatrix._model.projection import Projection, projection
from hatrix._statistics.estimates import Contrast
from hatrix._statistics.hypotheses import FTest

__all__ = [
    "MLE",
    "Contrast",
    "FTest",
    "Fit",
    "Projection",
    "Status",
    "add_intercept",
    "gls",
    "information",
    "loglik",
    "mle",
    "ols",
    "projection",
    "score",
]
