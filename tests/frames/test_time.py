"""Rolling fits and Newey and West's errors in a shuffled long frame."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close

import hatrix as hx


@pytest.fixture(scope="module")
def panel():
    rng, lengths = np.random.default_rng(0), {"a": 23, "b": 2, "c": 21, "d": 9}
    days = np.concatenate([np.sort(rng.choice(60, n, False)) for n in lengths.values()])
    data = pd.DataFrame({"firm": np.repeat(list(lengths), list(lengths.values()))})
    data = data.assign(day=pd.to_datetime(days, unit="D"), x=rng.normal(50, 1, len(data)))
    data = data.assign(y=data.x + rng.normal(size=len(data)), w=rng.uniform(1, 2, len(data)))
    data.loc[7, "y"], data.loc[30, "day"], data.loc[35, "firm"] = np.nan, pd.NaT, None
    return data.assign(z=data.w**2).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("window", "least", "cov"), [(6, None, None), (12, 4, "HC1"), ("expanding", 5, None)]
)
def test_each_row_has_the_fit_of_its_own_window(panel, window, least, cov):
    options = {"time": "day", "window": window, "min_rows": least, "cov": cov}
    model = hx.lm("z + y ~ x", panel, by="firm", weights="w", **options)
    found, statistics = (
        table[table.response == "y"]
        for table in (model.coefficients("stderr", "upper"), model.statistics())
    )
    pd.testing.assert_frame_equal(found[["firm", "day"]], panel[["firm", "day"]])
    expected = pd.DataFrame(np.nan, panel.index, range(5))
    for _, rows in panel.dropna(subset="day").sort_values("day").groupby("firm"):
        for end in range(1 if least else window, len(rows) + 1):
            own = rows[:end] if window == "expanding" else rows[:end].tail(window)
            if own.y.count() >= (least or 2):
                r = smf.wls("y ~ x", own, weights=own.w).fit(
                    cov_type=cov or "nonrobust", use_t=True
                )
                last, upper = own.index[-1], r.conf_int()[1].x
                expected.loc[last] = r.params.x, r.bse.x, upper, r.rsquared, r.resid.get(last)
    close(found[["x", "stderr[x]", "upper[x]"]], expected[[0, 1, 2]], rtol=1e-6)
    close(statistics[["r2", "residual"]], expected[[3, 4]].astype(float), rtol=1e-6)
    assert "within 4 groups" in repr(model)


def test_a_window_that_cannot_tell_its_columns_apart_gives_nan():
    data = pl.DataFrame({"x": [1, 1, 1, 2, 4], "y": [3, 5, 4, 6, 7], "t": [0, 1, 2, 3, 4]})[::-1]
    table = hx.lm("y ~ x", data, time="t", window=2).coefficients()
    named = data.with_columns(t=pl.Series([*"vwxyz"], dtype=pl.Enum([*"zyxwv"])))
    assert hx.lm("y ~ x", named, time="t", window=2).coefficients()["x"].equals(table["x"])
    assert table.columns == ["t", "Intercept", "x"]
    close(table[:, 1:], [[5, 0.5], [2, 2], *[[np.nan] * 2] * 3])


@pytest.mark.parametrize(("window", "least"), [(5, None), (5, 3), (1030, None), ("expanding", 2)])
def test_estimates_alone_are_those_of_the_whole_fits(window, least, monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    rng, t = np.random.default_rng(0), np.arange(1100)
    data = pd.DataFrame({"g": t > 1060, "x": 1.7e9 + t, "d": 1.0 * (t % 40 < 2), "t": t})
    data = data.assign(z=data.x + 1e-3 * rng.normal(size=1100), y=rng.normal(size=1100))
    data.loc[9, "y"] = np.inf
    options = {"by": "g", "time": "t", "window": window, "min_rows": least}
    model = hx.lm("y + I(-t) ~ x + d + z", data[::-1], **options)
    alone = model.coefficients()
    pd.testing.assert_frame_equal(alone, model.coefficients("stderr")[alone.columns])
    assert 0 < alone.d.count() < 2200


def test_clusters_are_counted_within_each_window(panel):
    data = panel.dropna().assign(month=lambda rows: rows.day.dt.day // 4)
    model = hx.lm("y ~ x", data, by="firm", clusters="month", time="day", window=16, min_rows=8)
    last = data[data.firm == "c"].sort_values("day").tail(16)
    alone = hx.lm("y ~ x", last, clusters="month").fit
    close(model.coefficients("df")["df[x]"][last.index[-1]], alone.df[1])
    close(model.statistics().f_pvalue[last.index[-1]], alone.f_pvalue)


def test_newey_west_does_not_depend_on_the_order_of_the_rows(panel):
    model = hx.lm("y ~ x", panel, by="firm", cov="HAC", lags=2, time="day")
    rows = panel[panel.firm == "c"].dropna().sort_values("day")
    theirs = smf.ols("y ~ x", rows).fit(cov_type="HAC", cov_kwds={"maxlags": 2})
    close(model.fit.stderr[2], theirs.bse)
    close(model.diagnostics().residual[rows.index], theirs.resid)
    alone = hx.lm("y ~ x", panel[panel.firm == "c"], cov="HAC", lags=2, time="day")
    close(alone.fit.stderr, theirs.bse)
    assert "1 dropped" in repr(alone) and "HAC, with 2 lags" in repr(alone)


@pytest.mark.parametrize(
    ("formula", "options", "words"),
    [
        ("y ~ x", {"window": 3}, "have day = 1970"),
        ("y ~ x", {"by": "firm"}, "only used with window"),
        ("y ~ x", {"window": "30D"}, "a number of rows"),
        ("y ~ x", {"window": 3, "time": "firm"}, "time column 'firm' must hold"),
        ("y ~ I(x.groupby(firm).shift(1))", {"by": "firm", "window": 3}, "Sort data first"),
    ],
)
def test_an_order_that_is_in_doubt_is_refused(panel, formula, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        hx.lm(formula, panel, **{"time": "day"} | options)


def test_short_groups_are_not_padded_to_the_longest_or_to_the_window(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    rng, groups = np.random.default_rng(0), np.r_[np.zeros(3000), np.arange(3000) // 3 + 1]
    data = {"g": groups, "x": rng.normal(size=6000), "y": rng.normal(size=6000)}
    tracemalloc.start()
    table = hx.lm("y ~ x", data, by="g", window=1000, min_rows=3).coefficients()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 and table.x.count() == 2998 + 1000
