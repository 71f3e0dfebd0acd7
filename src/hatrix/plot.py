"""Plots of fitted models. Each takes matplotlib axes, or makes them, and returns them."""

from hatrix._plots.diagnostics import diagnostics
from hatrix._plots.estimates import coefficients, means
from hatrix._plots.geometry import geometry
from hatrix._plots.lines import lines
from hatrix._plots.pvalues import qq, volcano

__all__ = ["coefficients", "diagnostics", "geometry", "lines", "means", "qq", "volcano"]
