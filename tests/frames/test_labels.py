"""Names that disagree, text that is not what it seems, times, and code that reads other rows."""

import datetime as dt
import io

import cftime
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose as close

import hatrix as hx

X, Y = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]
SLOPE, BASE = 36 / 35, {"x": X, "y": Y}
libraries = pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
SAMPLES = pd.DataFrame({"trt": [0, 0, 0, 1, 1, 1], "id": [*"abcdef"]})
NUMBERED = SAMPLES.assign(id=range(101, 107))


def gene(names):
    return pd.DataFrame([[9, 8, 9, 1, 2, 1]], ["g"], names)


@pytest.mark.parametrize(
    "data",
    [SAMPLES, SAMPLES.set_index("id"), SAMPLES.astype({"id": "category"}), pl.DataFrame(SAMPLES)],
)
def test_samples_are_matched_by_name_or_refused(data):
    for form in (lambda a: a, xr.DataArray, lambda a: pl.DataFrame(a.reset_index())):
        close(hx.lm("~ trt", data, responses=form(gene([*"fedcba"]))).fit.coef[0, 1], 22 / 3)
        with pytest.raises(ValueError, match=r"Only in responses: 'a_2'.*data: 'a'"):
            hx.lm("~ trt", data, responses=form(gene([*"fedcb", "a_2"])))
    with pytest.raises(ValueError, match="Only in responses: 'F', 'E'"):
        hx.lm("~ trt", data, responses=gene([*"FEDCBA"]))
    with pytest.raises(ValueError, match="Repeated: 'b'"):
        hx.lm("~ trt", data, responses=gene([*"fedcbb"]).T, axis=0)


def test_samples_named_by_numbers():
    ids = list(range(106, 100, -1))
    for names in (ids, list(map(str, ids))):
        close(hx.lm("~ trt", NUMBERED, responses=gene(names)).fit.coef[0, 1], 22 / 3)
    keyed = pl.DataFrame({"id": ids, "g": [9, 8, 9, 1, 2, 1]})
    close(hx.lm("~ trt", NUMBERED, responses=keyed, axis=0).fit.coef[:, 1], [22 / 3])
    table = hx.lm(
        "~ trt",
        NUMBERED,
        responses=gene(ids).assign(gene_id=7)[["gene_id", *ids]].reset_index(drop=True),
    ).coefficients()
    assert list(table.response) == [7, 7]
    with pytest.raises(ValueError, match="'107'"):
        hx.lm("~ trt", NUMBERED, responses=gene([107, *ids[1:]]))


def test_position_is_for_what_has_no_names():
    for data, names in ((SAMPLES[["trt"]], [*"fedcba"]), (SAMPLES.set_index("id"), None)):
        close(hx.lm("~ trt", data, responses=gene(names)).fit.coef[0, 1], -22 / 3)
    with pytest.raises(ValueError, match="another order"):
        hx.lm("~ trt", SAMPLES[::-1], responses=gene(None))
    with pytest.raises(ValueError, match="different orders"):
        hx.lm("~ trt", SAMPLES.assign(mate=[*"bcdefa"]), responses=gene([*"fedcba"]))


@pytest.mark.parametrize("role", ["weights", "offset", "clusters"])
@pytest.mark.parametrize(
    ("own", "given"),
    [([*"abcdef"], [*"abcdez"]), (X, range(1, 7)), (range(0, 12, 2), X), (X, [0, 0, 1, 2, 3, 4])],
)
def test_a_series_whose_index_disagrees_is_refused(role, own, given):
    options = {role: pd.Series([1, 1, 2, 2, 3, 3], given)}
    options |= {"cov": "cluster"} if role == "clusters" else {}
    with pytest.raises(ValueError, match=f"labels of {role} do not match the index"):
        hx.lm("y ~ x", pd.DataFrame(BASE, own), **options)


def test_series_in_a_dict_and_beside_new_rows_are_matched():
    x = pd.Series(X, [*"fedcba"])
    model = hx.lm("y ~ x + offset(z)", {"x": x, "z": x[::-1], "y": Y})
    close(model.fit.coef[1], SLOPE - 1)
    with pytest.raises(ValueError, match=r"data\['y'\]"):
        hx.lm("y ~ x", {"x": x, "y": pd.Series(Y)})
    with pytest.raises(ValueError, match="labels of offset"):
        hx.lm("y ~ x", BASE, offset=X).predict({"x": [1, 2]}, offset=pd.Series([1, 2], [5, 6]))


@pytest.mark.parametrize(
    "code",
    [
        "I(x > x.median())",
        "I(x - np.mean(x))",
        "x.clip(upper=x.quantile(0.7))",
        "I(x / x.iloc[0])",
        "poly(x - x.min(), 2)",
        "bs(x, df=4)",
    ],
)
def test_summaries_in_code_keep_their_fitted_values(code):
    data = pd.DataFrame({"x": [1, 5, 4, 3, 0, 2], "y": Y})
    model = hx.lm(f"y ~ I({code})", data)
    close(model.predict(data[1:4]), (model.X @ model.fit.coef)[1:4])


@pytest.mark.parametrize("code", ["x.rank() > 3", "high(x)", "x.cumsum()", "pd.qcut(x, 2)"])
def test_other_code_that_reads_other_rows_does_not_predict(code):
    context = {"high": lambda x: x > x.median(), "pd": pd}
    model = hx.lm(f"y ~ I({code})", {"x": [1, 5, 4, 3, 0, 2], "y": Y}, context=context)
    with pytest.raises(ValueError, match="depends on other rows"):
        model.predict({"x": [3, 4, 5]})


def test_code_that_deals_with_gaps_sees_them():
    data = {"x": [1, None, 4, 8, 0, 2], "z": [0, 0, 0, None, 0, 0], "y": Y}
    close(hx.lm("y ~ I(x.fillna(9) + z)", data).X[:, 1], [1, 9, 4, np.nan, 0, 2])
    close(hx.lm("y ~ I(x.shift(1) + z)", data).X[:, 1], [np.nan, 1, np.nan, np.nan, 8, 0])


@libraries
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1", "2", "NA"], "numbers.*'NA'"),
        (["0,5", "1", "2"], "numbers.*'0,5'"),
        (["0.5", "1", "<0.1"], "numbers.*'<0.1'"),
        ([" 1", " 2", " 4"], "numbers.*' 1'"),
        (["Alpha", "ALPHA", "Beta"], "'ALPHA' and 'Alpha'"),
        (["North", "North.", "East"], "'North' and 'North.'"),
        (["M", "F", "m"], "'M' and 'm'"),
        (["a b", "a\xa0b", "c"], r"'a b' and 'a\\xa0b'"),
        (["AA", "Aa", "Aa "], "'Aa' and 'Aa '"),
        (["low", "high", "NA"], "'NA', which may stand for a missing value"),
    ],
)
def test_doubtful_text_is_refused_unless_it_is_wrapped(library, labels, message):
    data = library({"g": labels * 2, "y": Y})
    with pytest.raises(ValueError, match=message):
        hx.lm("y ~ g", data)
    assert len(hx.lm("y ~ C(g)", data).names) == 3


@pytest.mark.parametrize(
    "labels",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "AaBb", "aabb"],
        ["AB", "Ab", "ab"],
        ["0/0", "0/1", "1/1"],
        ["18-24", "25-64", "65+"],
        ["0", "1", "2+"],
        ["1", "2", "4"],
        ["None", "Na", "K"],
    ],
)
def test_ordinary_labels_are_factors(labels):
    assert len(hx.lm("y ~ g", {"g": labels * 2, "y": Y}).names) == 3


@libraries
@pytest.mark.parametrize("twin", ["Alpha ", "ALPHA"])
def test_twin_labels_make_no_extra_group_or_cluster(library, twin):
    labels = ["Alpha", twin, "Beta"] * 2
    data = library(BASE | {"g": labels, "h": [0] * 6})
    clustered = [{"cov": "cluster", "clusters": given} for given in ("g", labels)]
    for options in ({"by": "g"}, {"by": ["h", "g"]}, *clustered):
        with pytest.raises(ValueError, match=f"(?=.*'Alpha')(?=.*'{twin}')"):
            hx.lm("y ~ x", data, **options)
    assert sorted(np.asarray(hx.lm("y ~ x", data, by="C(g)").statistics()["g"])) == sorted(
        labels[:3]
    )


def test_twins_are_found_in_categoricals_and_blanks_are_missing():
    with pytest.raises(ValueError, match="'a' and 'a '"):
        hx.lm("y ~ g", {"g": pd.Categorical(["a", "a ", "b"] * 2), "y": Y})
    data = pl.read_csv(io.StringIO('g,y\na,1\na,3\n"",9\nb,4\nb,6\n ,9'))
    close(hx.lm("y ~ g", data).fit.coef, [2, 3])


@pytest.mark.parametrize("form", ["{} Jan 2024", "March {}, 2024", "2024-01-0{}T08:00Z", "{}.5 kg"])
def test_many_dates_or_quantities_as_text_are_no_factor(form):
    with pytest.raises(ValueError, match="read as text"):
        hx.lm("y ~ x", {"x": [form.format(x + 1) for x in X], "y": Y})


def test_numbers_that_a_quoted_gap_made_text_are_no_factor():
    with pytest.raises(ValueError, match="read as text because of values such as ''"):
        hx.lm("y ~ x", pl.DataFrame({"x": ["0.5", "1", ""] * 2, "y": Y}))


DATES = [dt.date(1970, 1, 1 + x) for x in X]
STAMPS = pd.date_range("1970-01-01", periods=6)
SPANS = [dt.timedelta(x) for x in X]
HOURS = [dt.time(x) for x in X]
TIMES = {
    "period": (STAMPS.to_period("D"), 0, 1),
    "period objects": (STAMPS.to_period("D").astype(object), 0, 1),
    "weeks": (pd.period_range("1970-01-05", periods=6, freq="W"), 4, 7),
    "zone": (STAMPS.tz_localize("Etc/GMT+6"), 0.25, 1),
    "offsets": ([t.tz_localize("UTC").tz_convert(f"Etc/GMT+{t.day}") for t in STAMPS], 0, 1),
    "old": ([dt.date(1500, 1, 1 + x) for x in X], -171664, 1),
    "numpy days": (np.arange(6).astype("M8[D]"), 0, 1),
    "numpy hours": (np.arange(6).astype("m8[h]"), 0, 1 / 24),
    "numpy objects": (np.array(list(np.arange(6).astype("M8[D]")), object), 0, 1),
    "time": (HOURS, 0, 1 / 24),
    "360 days": ([cftime.Datetime360Day(1971, 1 + x, 1) for x in X], 360, 30),
    "no leap": ([cftime.DatetimeNoLeap(1970 + x, 1, 1) for x in X], 0, 365),
}
ARROW = {
    "date32": (pa.array(DATES, pa.date32()), 0, 1),
    "date64": (pa.array(DATES, pa.date64()), 0, 1),
    "timestamp": (pa.array(STAMPS, pa.timestamp("ms", "Asia/Tokyo")), 0, 1),
    "duration": (pa.array(SPANS, pa.duration("s")), 0, 1),
    "time32": (pa.array(HOURS, pa.time32("s")), 0, 1 / 24),
    "time64": (pa.array(HOURS, pa.time64("ns")), 0, 1 / 24),
}


def check_days(data, start, step):
    expected = np.append(start + step * np.arange(6.0), np.nan)
    model = hx.lm("y ~ t", data)
    close(model.X[:, 1], expected, atol=1e-12)
    close(model.predict(data), 23 / 21 + SLOPE * np.append(X, np.nan))
    close(hx.lm("y ~ center(t)", data).X[:, 1], expected - np.nanmean(expected))
    close(hx.lm("y ~ I(t**2)", data).X[:, 1], expected**2, atol=1e-12)
    with pytest.raises(TypeError, match="was fitted as"):
        model.predict({"t": [2020]})


@pytest.mark.parametrize("name", TIMES)
def test_times_of_pandas_and_xarray_are_days(name):
    values, start, step = TIMES[name]
    check_days(pd.DataFrame({"t": values, "y": Y}).reindex(range(7)), start, step)
    y = xr.DataArray(Y, {"t": values}, "t")
    close(hx.ols_xarray(None, y, "t").coef, [23 / 21, SLOPE / step])
    given = xr.Dataset({"one": xr.ones_like(y), "when": y.t})
    close(hx.ols_xarray(given, y, "t").coef[1], SLOPE / step)


@pytest.mark.parametrize("name", ARROW)
def test_times_of_arrow_and_polars_are_days(name):
    values, start, step = ARROW[name]
    table = pa.table({"t": pa.concat_arrays([values, pa.nulls(1, values.type)]), "y": [*Y, 0]})
    for data in (table, pl.DataFrame(table), table.to_pandas(types_mapper=pd.ArrowDtype)):
        check_days(data, start, step)


def test_xarray_coordinates_are_matched_or_refused():
    y = xr.DataArray(Y, {"t": [*"abcdef"]}, "t")
    given = xr.Dataset({"one": ("t", [1] * 6), "x": ("t", X)}, y.coords)
    backwards = given.isel(t=slice(None, None, -1))
    close(hx.ols_xarray(backwards, y, "t").coef[1], SLOPE)
    with pytest.raises(ValueError, match=r"Only in weights: 'z'.*: 'f'"):
        hx.ols_xarray(given, y, "t", weights=y.assign_coords(t=[*"abcdez"]))
    loose = [a.assign_coords(name=a.t).drop_vars("t") for a in (backwards, y)]
    close(hx.ols_xarray(*loose, "t").coef[1], SLOPE)
    with pytest.raises(ValueError, match="'depth' differs"):
        hx.ols_xarray(given.assign_coords(depth=("t", X)), y.assign_coords(depth=("t", Y)), "t")
    with pytest.raises(TypeError, match="coordinate 't' must hold real numbers"):
        hx.ols_xarray(None, y, "t")
