"""Plots of many tests. They read log p-values, so that none is lost to underflow."""

import math
from typing import Any

import numpy as np

from hatrix._fitting.fit import Fit
from hatrix._frames.model import Model
from hatrix._inference.multiple import adjust_pvalues
from hatrix._plots.canvas import CROWD, GUIDE, Axes, column_of, literal, new_axes, scatter


def _tests(result: Any, term: str | int | None) -> tuple[np.ndarray, np.ndarray, str]:
    """Flat estimates and log p-values, NaN where there is no test, and their name."""
    name = "Estimate"
    if isinstance(result, Model):
        term = column_of(result.names, term)
        name, result = literal(result.names[term]), result.fit
    if isinstance(result, Fit) and term is not None:
        estimate, log_p = result.coef, np.where(result.estimable, result.log_pvalue, np.nan)
    elif hasattr(result, "log_pvalue") and hasattr(result, "estimate"):
        estimate, log_p = result.estimate, result.log_pvalue
    else:
        raise TypeError(
            "result must be a model, a Fit with a term, or what contrast, ols_scan or moderate "
            f"returns, but got {type(result).__name__}."
        )
    return _column(estimate, term).ravel(), _column(log_p, term).ravel(), name


def _untested(log_p: np.ndarray) -> str:
    count = np.isnan(log_p).sum()
    return f" ({count:,} more have no test)" if count else ""


def _column(values: Any, term: str | int | None) -> np.ndarray:
    if isinstance(term, str):
        raise TypeError(f"This result has no names, so term must be a position, not {term!r}.")
    return np.asarray(values, float)[..., slice(None) if term is None else term]


def volcano(
    result: Any, term: str | int | None = None, ax: Axes = None, *, fdr: float = 0.05
) -> Axes:
    """Each test's estimate against −log₁₀ p, with Benjamini and Hochberg's discoveries in colour.

    Args:
        result: A batch from `lm`, a `Fit`, or what `contrast`, `ols_scan` or `moderate` returns.
        term: A coefficient's name, or a position on the last axis.
        ax: Where to draw.
        fdr: The false discovery rate.
    """
    estimate, log_p, name = _tests(result, term)
    ax, height = new_axes(ax), -log_p / math.log(10)
    found = adjust_pvalues(np.exp(log_p), "bh") <= fdr
    size = {"markersize": 2.5 if found.size > CROWD else 4}
    scatter(ax, estimate[~found], height[~found], color="0.6", **size)
    scatter(ax, estimate[found], height[found], color="C3", **size)
    ax.axvline(0, **GUIDE)
    tests = np.sum(~np.isnan(log_p))
    title = f"{found.sum():,} of {tests:,} pass at {100 * fdr:g}% FDR{_untested(log_p)}"
    ax.set(title=title, xlabel=name, ylabel="−log₁₀ p")
    return ax


def qq(result: Any, term: str | int | None = None, ax: Axes = None) -> Axes:
    """Observed against uniform p-values, as −log₁₀ p. Under the null they follow the diagonal.

    `result` and `term` are as for `volcano`, or `result` is an array of p-values, in which 0 is
    drawn as the smallest float.
    """
    if isinstance(result, Model | Fit) or hasattr(result, "estimate"):
        log_p = _tests(result, term)[1]
    else:
        p = _column(result, term)
        if np.any((p < 0) | (p > 1)):
            raise ValueError("p-values must lie between 0 and 1. For log_pvalue, pass the result.")
        log_p = np.log(np.maximum(p, np.finfo(float).tiny))
    untested, log_p = _untested(log_p), np.sort(log_p[~np.isnan(log_p)])
    expected = -np.log10((np.arange(len(log_p)) + 0.5) / max(len(log_p), 1))
    ax = new_axes(ax)
    scatter(ax, expected, -log_p / math.log(10))
    ax.axline((0, 0), slope=1, **GUIDE)
    ax.set_title(f"{len(log_p):,} tests{untested}")
    ax.set(xlabel="Expected −log₁₀ p", ylabel="Observed −log₁₀ p")
    return ax
