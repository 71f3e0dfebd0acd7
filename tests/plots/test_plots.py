"""What each plot draws, read back from its axes."""

import types

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close

import hatrix as hx

BASE = {"x": [0, 1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4, 7]}
ODD = r"$\frac$"  # an error if it were typeset


@pytest.fixture(autouse=True)
def rendered():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_diagnostics_draw_the_rows_in_use():
    data = pd.DataFrame(BASE, [*"abcde", ODD]).reindex([*"zabcde", ODD])
    theirs = smf.ols("y ~ x", data).fit()
    _, given = plt.subplots(1, 4)
    axes = hx.plot.diagnostics(hx.lm("y ~ x", data), given)
    assert list(axes) == list(given)
    close(axes[0].lines[0].get_data(), [theirs.fittedvalues, theirs.resid])
    influence = theirs.get_influence()
    expected = [influence.hat_matrix_diag, influence.resid_studentized_internal]
    close(axes[3].lines[0].get_data(), expected)
    assert [text.get_text() for text in axes[0].texts] == ["e", "c", "b"]


def test_coefficients_are_sorted_and_what_is_not_estimable_is_counted():
    data = {"x": [0, 1, 2] * 2 + [2, 2], "y": [0, 5, 11, 1, 3, 4, 1, 2]}
    model = hx.lm("y ~ x", data | {"g": [ODD] * 3 + ["b"] * 3 + ["c"] * 2}, by="g")
    ax = hx.plot.coefficients(model)
    close(ax.lines[0].get_xdata(), [1.5, 5.5])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", r"\$\frac\$"]
    assert "1 not estimable" in ax.get_xlabel()
    close(hx.plot.volcano(model).lines[0].get_xdata(), [5.5, 1.5])
    with pytest.raises(ValueError, match="one model, but got 3"):
        hx.plot.diagnostics(model)


def test_means_have_a_line_for_each_level_of_by():
    data = {"a": [*"pq"] * 4, "_b": [ODD] * 4 + ["v"] * 4, "y": [1, 2, 3, 6, 0, 9, 2, 7]}
    ax = hx.plot.means(hx.lm("y ~ a * _b", data), "a", by="_b")
    close([line.lines[0].get_ydata().astype(float) for line in ax.containers], [[2, 4], [1, 8]])
    assert len(ax.get_legend().texts) == 2


@pytest.mark.parametrize("dated", [False, True])
def test_lines_are_each_groups_own_over_its_own_range(dated):
    days = np.array([0, 1, 2, 3, 2, 4, 5, 7.0])
    data = pd.DataFrame({"g": [ODD] * 4 + ["v"] * 4, "y": [1, 2, 3, 6, 0, 9, 2, 7]})
    data["x"] = pd.to_datetime(days, unit="D") if dated else days
    crossed, apart = hx.lm("y ~ g * x", data), hx.lm("y ~ x", data, by="g")
    for ax in (hx.plot.lines(crossed, "x", by="g"), hx.plot.lines(apart, "x")):
        for points, line, rows in zip(ax.lines[::2], ax.lines[1::2], np.s_[:4, 4:], strict=True):
            close(points.get_data(), [days[rows], data.y[rows]])
            x, y = line.get_data()
            close(y, np.polyval(np.polyfit(days[rows], data.y[rows], 1), x))
            close(x[[0, -1]], days[rows][[0, -1]], atol=0.04)
        ax.figure.canvas.draw()
        assert ax.get_legend().get_window_extent().x0 >= ax.get_window_extent().x1


def test_the_smoother_is_smooth_and_follows_a_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 300)
    axes = hx.plot.diagnostics(hx.lm("y ~ x", {"x": x, "y": x + x**2 + rng.normal(0, 0.3, 300)}))
    along, smooth = axes[0, 0].lines[-1].get_data()
    close(smooth, np.linspace(-1, 1, len(along)) ** 2 - 1 / 3, atol=0.2)
    assert abs(np.diff(smooth, 2)).max() < 0.003
    assert not any(ax.get_legend() for ax in axes.flat)


def test_a_crowd_is_thinned_but_keeps_its_extremes():
    rng = np.random.default_rng(0)
    estimate, log_p = rng.normal(size=200_000), np.log(rng.uniform(size=200_000))
    estimate[0], log_p[0], log_p[1] = 9, -2000, np.nan
    tests = types.SimpleNamespace(estimate=estimate, log_pvalue=log_p)
    ax = hx.plot.volcano(tests)
    assert len(ax.lines[0].get_xdata()) < 100_000 and "1 of 199,999" in ax.get_title()
    assert "1 more have no test" in ax.get_title()
    close(ax.lines[1].get_xydata(), [[9, 2000 / np.log(10)]])
    points = hx.plot.qq(tests).lines[0].get_xydata()
    assert len(points) < 2000
    close(points.max(0), [np.log10(2 * 199_999), 2000 / np.log(10)])
    close(hx.plot.qq([0.1, 0.01, np.nan]).lines[0].get_ydata(), [2, 1])
    with pytest.raises(ValueError, match="between 0 and 1"):
        hx.plot.qq(log_p)


def test_geometry_has_the_lengths_of_the_fit():
    ax = hx.plot.geometry(hx.lm("y ~ x", BASE), center=True)
    along, up = next(text.xy for text in ax.texts if text.get_text() == "y")
    close([up**2, along**2 / (along**2 + up**2)], [4.8190476, 0.7934694], rtol=1e-7)
    title = hx.plot.geometry(hx.add_intercept(BASE["x"]), BASE["y"]).get_title()
    assert title.endswith("104 = 99.181 + 4.819")
