"""Plots of many tests. They read log p-values, so that none is lost to underflow."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hatrix._execution import Array, ArrayLike, count
from hatrix._fitting.fit import Fit
from hatrix._frames.model import Model
from hatrix._frames.table import Table, as_numbers, unknown
from hatrix._inference.multiple import adjust_pvalues
from hatrix._plots.canvas import (
    CROWD,
    GUIDE,
    Axes,
    column_of,
    literal,
    new_axes,
    scatter,
    unwrap,
)


class _Tested(Protocol):
    @property
    def log_pvalue(self) -> Array: ...


class _Frame(Protocol):
    @property
    def columns(self) -> Any: ...


Results: TypeAlias = Model | Fit | _Tested | _Frame


class _Tests(NamedTuple):
    """Flat, and NaN where there is no test."""

    estimate: np.ndarray
    log_p: np.ndarray
    title: str
    name_of: Callable[[int], str]
    adjusted: np.ndarray | None = None


def _tests(result: Any, term: str | int | None) -> _Tests:
    title, name_of = "Estimate", None
    if _is_top_table(result):
        return _from_table(Table(result, "result"), term)
    if isinstance(result, Model):
        term, name_of = column_of(result.names, term), unwrap(result).describe
        title, result = literal(result.names[term]), result.fit
    if isinstance(result, Fit) and term is not None:
        estimate, log_p = result.coef, np.where(result.estimable, result.log_pvalue, np.nan)
    elif hasattr(result, "log_pvalue") and hasattr(result, "estimate"):
        estimate, log_p = result.estimate, result.log_pvalue
    else:
        raise TypeError(
            "result must be a model, a Fit with a term, or what top_table, contrast, ols_scan or "
            f"moderate returns, but got {type(result).__name__}."
        )
    estimate, log_p = _column(estimate, term), _column(log_p, term)

    def position(i: int) -> str:
        return ", ".join(map(str, np.unravel_index(i, np.atleast_1d(log_p).shape)))

    return _Tests(estimate.ravel(), log_p.ravel(), title, name_of or position)


def _is_top_table(result: object) -> bool:
    names = getattr(result, "column_names", getattr(result, "columns", ()))
    return {"response", "log_pvalue", "adjusted_pvalue"} <= set(names)


def _from_table(table: Table, term: str | int | None) -> _Tests:
    """One contrast of a top table. The columns up to `response` name its rows."""
    rows, title = np.arange(table.size), "Estimate"
    if "contrast" in table.names:
        contrasts = table.column("contrast")
        known = list(contrasts.unique())
        if term is None and len(known) > 1:
            raise ValueError(f"Name the contrast to plot: one of {known}.")
        chosen = term if isinstance(term, str) else known[term or 0]
        if chosen not in known:
            raise unknown("contrast", term, known, "the table")
        rows, title = np.flatnonzero(contrasts == chosen), literal(chosen)
    elif term is not None:
        raise ValueError(f"This table has one contrast, so leave out term={term!r}.")
    estimate, log_p, adjusted = (
        as_numbers(table.column(name), name)[rows] if name in table.names else np.nan * rows
        for name in ("estimate", "log_pvalue", "adjusted_pvalue")
    )
    keys = table.read(table.names[: table.names.index("response") + 1]).values()
    varying = [key.iloc[rows] for key in keys if key.iloc[rows].nunique() > 1] or [
        table.column("response").iloc[rows]
    ]
    return _Tests(
        estimate, log_p, title, lambda i: ", ".join(str(key.iloc[i]) for key in varying), adjusted
    )


def _untested(log_p: np.ndarray) -> str:
    more = np.isnan(log_p).sum()
    return f" ({more:,} more have no test)" if more else ""


def _column(values: Any, term: str | int | None) -> np.ndarray:
    if isinstance(term, str):
        raise TypeError(f"This result has no names, so term must be a position, not {term!r}.")
    return np.asarray(values, float)[..., slice(None) if term is None else term]


def volcano(
    result: Results,
    term: str | int | None = None,
    ax: Axes | None = None,
    *,
    fdr: float = 0.05,
    labels: int = 10,
) -> Axes:
    """Each test's estimate against −log₁₀ p, with Benjamini and Hochberg's discoveries in colour.

    Args:
        result: A top table, whose own adjustment is used, a batch from `lm`, a `Fit`, or what
            `contrast`, `ols_scan` or `moderate` returns.
        term: The name of a coefficient or of a table's contrast, or a position on the last axis.
        ax: Where to draw.
        fdr: The false discovery rate.
        labels: How many of the best discoveries are marked with their names or positions.
    """
    estimate, log_p, name, name_of, adjusted = _tests(result, term)
    if np.isnan(estimate).all() and not np.isnan(log_p).all():
        raise ValueError("An F test has no single estimate. Plot the t tests of one hypothesis.")
    count("labels", labels, minimum=0)
    ax, height = new_axes(ax), -log_p / math.log(10)
    found = np.asarray(adjust_pvalues(np.exp(log_p), "bh") if adjusted is None else adjusted) <= fdr
    size = {"markersize": 2.5 if found.size > CROWD else 4}
    scatter(ax, estimate[~found], height[~found], color="0.6", **size)
    scatter(ax, estimate[found], height[found], color="C3", **size)
    ax.axvline(0, **GUIDE)
    tests = np.sum(~np.isnan(log_p))
    title = f"{found.sum():,} of {tests:,} pass at {100 * fdr:g}% FDR{_untested(log_p)}"
    ax.set(title=title, xlabel=name, ylabel="−log₁₀ p")
    hits = np.flatnonzero(found & np.isfinite(estimate + height))
    best = hits[np.argsort(log_p[hits], kind="stable")[:labels]].tolist()
    _label(ax, [(estimate[i], height[i], name_of(i)) for i in best])
    return ax


def _label(ax: Axes, points: list[tuple[float, float, str]]) -> None:
    """Names beside points that come from the top down, each lowered until it is clear of others."""
    if not points:
        return
    ax.margins(x=0.2)
    low, high = ax.get_ylim()
    line = 11 * ax.figure.dpi / 72 * (high - low) / ax.get_window_extent().height
    leader = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.5, "shrinkA": 0, "shrinkB": 2}
    for side, align in ((-1, "right"), (1, "left")):
        level, own = math.inf, [point for point in points if math.copysign(1, point[0]) == side]
        edge = (
            side * max((abs(x) for x, _, _ in own), default=0) + side * np.ptp(ax.get_xlim()) / 40
        )
        for x, y, name in own:
            level = min(y, level - line)
            style: dict[str, Any] = {"ha": align, "va": "center", "fontsize": 8}
            arrow = leader | {"relpos": (side < 0, 0.5)}
            ax.annotate(literal(name), (x, y), (edge, level), arrowprops=arrow, **style)


def qq(result: Results | ArrayLike, term: str | int | None = None, ax: Axes | None = None) -> Axes:
    """Observed against uniform p-values, as −log₁₀ p. Under the null they follow the diagonal.

    `result` and `term` are as for `volcano`, or `result` is an array of p-values, in which 0 is
    drawn as the smallest float.
    """
    if isinstance(result, Model | Fit) or hasattr(result, "estimate") or _is_top_table(result):
        log_p = _tests(result, term).log_p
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
