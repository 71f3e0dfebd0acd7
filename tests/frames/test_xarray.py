import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from oracles import close

import hatrix as hx

RNG = np.random.default_rng(0)
VALUES = np.where(RNG.random((30, 4, 4)) < 0.1, np.nan, 280 + RNG.normal(size=(30, 4, 4)))
VALUES[:, 3, 3] = np.nan
COORDS = {"time": pd.date_range("2000-01-01", periods=30, freq="2D"), "lat": [10, 20, 30, 40]}
FIELD = xr.DataArray(VALUES, COORDS, ("time", "lat", "lon"))


@pytest.mark.parametrize("chunks", [None, {"time": 7}])
def test_a_trend_per_day_keeps_its_labels(chunks):
    found = hx.ols_xarray(None, FIELD.chunk(chunks) if chunks else FIELD, "time")
    assert found.coef.dims == ("lat", "lon", "term")
    assert bool(found.coef.chunks) == bool(chunks)
    expected = sm.OLS(VALUES[:, 1, 2], sm.add_constant(2.0 * np.arange(30)), missing="drop").fit()
    pixel = found.sel(lat=20, lon=2).compute()
    close([pixel.coef.values, pixel.pvalue.values], [expected.params, expected.pvalues], 1e-8)
    assert found.status.values[3, 3] == hx.Status.NO_ROWS


def test_predictors_are_matched_by_name_and_may_vary_by_pixel():
    X = xr.Dataset({"one": xr.ones_like(FIELD.time, float), "own": FIELD.roll(time=1).T})
    found = hx.ols_xarray(X, FIELD, "time").coef.sel(lat=20, lon=2)
    design = sm.add_constant(np.roll(VALUES[:, 1, 2], 1))
    close(found.values, sm.OLS(VALUES[:, 1, 2], design, missing="drop").fit().params, 1e-8)
    assert list(found.term.values) == ["one", "own"]


def test_mistakes_are_named_before_any_work():
    with pytest.raises(ValueError, match="'year'"):
        hx.ols_xarray(None, FIELD, "year")
    with pytest.raises(ValueError, match="cov must be"):
        hx.ols_xarray(None, FIELD.chunk(), "time", cov="robust")
    with pytest.raises(TypeError, match="DataArray"):
        hx.ols_xarray(None, VALUES, "time")


@pytest.mark.parametrize("chunks", [None, {"time": 7}])
def test_offsets_clusters_and_lags_go_by_their_labels(chunks):
    rng, pixel = np.random.default_rng(1), {"lat": 20, "lon": 2}
    offset = xr.DataArray(rng.normal(size=30), {"time": COORDS["time"]})
    labels = xr.DataArray(np.array([None, *"abcde" * 6][:30]), offset.coords)
    field = FIELD[rng.permutation(30)]
    field = field.chunk(chunks) if chunks else field
    rows = pd.DataFrame({"y": VALUES[:, 1, 2] - offset, "t": 2.0 * np.arange(30), "g": labels})

    found = hx.ols_xarray(None, field, "time", offset=offset, cov="cluster", clusters=labels)
    own = rows.dropna()
    theirs = sm.OLS(own.y, sm.add_constant(own.t)).fit(
        cov_type="cluster", cov_kwds={"groups": own.g.factorize()[0]}, use_t=True
    )
    close(found.pvalue.sel(pixel).values, theirs.pvalues, 1e-8)
    assert list(found.df.sel(pixel).values) == [4, 4]

    found = hx.ols_xarray(None, field, "time", offset=offset, cov="HAC", lags=3)
    theirs = sm.OLS(rows.y, sm.add_constant(rows.t), missing="drop")
    theirs = theirs.fit(cov_type="HAC", cov_kwds={"maxlags": 3})
    close(found.stderr.sel(pixel).values, theirs.bse, 1e-8)
    monthly = hx.ols_xarray(None, field, "time", cov="cluster", clusters="time.month")
    assert monthly.df.sel(pixel).values[1] == 1
