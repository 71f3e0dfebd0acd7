"""Random terms and error structures in formulas, against R and against separate fits."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose as close
from reference import errors_case

import hatrix as hx


def panel(seed=0):
    rng = np.random.default_rng(seed)
    g, t = np.divmod(np.arange(48), 6)
    data = pd.DataFrame({"g": [f"s{i}" for i in g], "t": t, "x": rng.normal(size=48)})
    noise = 2 * rng.normal(size=(2, 8))[:, g] + rng.normal(size=(2, 48))
    return data.assign(y=data.x + noise[0], z=noise[1], w=rng.uniform(0.5, 2, 48))


@pytest.mark.parametrize(
    "name", ["sleep_intercept", "sleep_slopes_gaps", "oats_split_plot", "dyestuff_boundary"]
)
def test_random_terms_match_lme4(name):
    case, data = errors_case(name)
    model = hx.lm(case["formula"].replace("(1 | B) + (1 | B:V)", "(1 | B/V)"), data)
    table = model.coefficients()
    close(table[["estimate", "stderr"]].T, [case["coef"], case["se"]], 1e-4)
    close(table.df, case["df"], 1e-3)
    close(model.statistics().loglik, case["loglik_reml"], 1e-7)
    assert ("boundary" in repr(model)) == case["boundary"]
    variances = model.variance_components().query("parameter == 'variance'").groupby("group")
    close(variances.get_group("Residual").estimate, case["sigma2"], 1e-4)
    for group, own in model.random_effects().groupby("group"):
        close(variances.get_group(group).estimate, np.diag(case["random_cov"][group]), 1e-3)
        assert own.level.unique().tolist() == case["random_effects"][group]["levels"]
        close(own.estimate, np.ravel(case["random_effects"][group]["values"]), 1e-3, 1e-3)
    close(
        model.predict(data, random_effects=True)[(rows := model.diagnostics()).used],
        rows.fitted[rows.used],
    )
    if case["type3"]["term"]:
        expected = [case["type3"][key] for key in ("f", "df_resid")]
        close(model.anova(3)[["fvalue", "df_den"]][:-1].T, expected, 1e-3)
    if "means" in case:
        close(model.means("V")[["estimate", "stderr", "df"]].T, [*case["means"].values()], 1e-3)
        close(model.pairs("V").df, 10)


@pytest.mark.parametrize("name", ["huron_ar1_gaps", "ovary_ar1_groups", "cats_variances"])
def test_structures_match_nlme(name):
    case, data = errors_case(name)
    serial, groups = case["kind"] == "ar1", case.get("groups")
    errors = hx.AR1(case["time"], groups) if serial else hx.UnequalVariances(groups)
    model = hx.lm(case["formula"], pl.from_pandas(data), errors=errors)
    close(model.coefficients()["estimate", "stderr"].to_numpy().T, [case["coef"], case["se"]], 1e-4)
    expected = [case["rho"], case["sigma2"]] if serial else [*case["variances"].values()]
    close(model.variance_components()["estimate"], expected, 1e-4)


def test_a_batch_with_gaps_equals_separate_fits():
    data = pd.concat([panel(1).assign(k="a"), panel(2)[12:].assign(k="b")], ignore_index=True)
    data = data.sample(frac=1, random_state=0)
    data.loc[3, "y"], data.loc[50, "g"], data.loc[7, "x"] = np.nan, None, np.nan
    batch = hx.lm("y + z ~ x + (1 | g)", data, by="k", weights="w")
    batch, own = pickle.loads(pickle.dumps(batch)), data.query("k == 'b'")
    alone = hx.lm("z ~ x", own, weights="w", errors=hx.RandomEffects("g"))
    for method in ("coefficients", "variance_components", "random_effects"):
        table = getattr(batch, method)().query("k == 'b' and response == 'z'")
        table = table.drop(columns=["k", "response"]).reset_index(drop=True)
        pd.testing.assert_frame_equal(table, getattr(alone, method)(), rtol=1e-6)
    new = pd.DataFrame({"x": 1.0, "g": ["s3", "s0", None], "k": "b"})
    added = alone.random_effects().set_index("level").estimate["s3"]
    expected = alone.predict(new) + np.array([added, 0, np.nan])
    close(batch.predict(new, random_effects=True)[1], expected, 1e-6)
    close(batch.predict(new[["x", "g"]], random_effects=True)[1, 1], expected, 1e-6)
    assert "g Intercept variance" in repr(batch)


def test_comparisons():
    data = panel()
    small, large = (hx.lm(f"y ~ {x} + (1 | g)", data, method="ml") for x in "1x")
    test = small.compare(large)
    close(test.lr, 2 * (large.fit.loglik - small.fit.loglik))
    close(test[["pvalue", "df_den"]].T, large.coefficients()[["pvalue", "df"]][1:].T, 1e-6)
    assert hx.lm("y ~ x", data).compare(large).pvalue.item() < 0.001
    other = hx.lm("y ~ x + (1 | t)", data, method="ml").compare(small)
    assert not other.nested.item() and other.pvalue.isna().all()
    with pytest.raises(ValueError, match="REML"):
        hx.lm("y ~ (1 | g)", data).compare(hx.lm("y ~ x + (1 | g)", data))


def test_a_dropped_row_leaves_a_gap_in_xarray_as_in_a_frame():
    data = panel().assign(time=np.arange(48.0))
    data.loc[5, "y"] = np.nan
    model = hx.lm("y ~ time", data, errors=hx.AR1())
    y = xr.DataArray(data.y.to_numpy(), {"time": data.time.to_numpy()})[::-1]
    found = hx.ols_xarray(
        None, y.expand_dims(pixel=2).chunk(pixel=1), "time", errors=hx.AR1("time")
    )
    close(found.pvalue[1], model.fit.pvalue, 1e-6)
    close([found.rho[0], found.sigma2[0]], model.variance_components().estimate, 1e-6)


def test_what_needs_least_squares_is_refused():
    model = hx.lm("y + z ~ x + (1 | g)", panel())
    single = hx.lm("y ~ x + (1 | g)", panel())
    for call in (
        model.manova,
        lambda: model.top_table("x"),
        lambda: model.diagnostics(dfbetas=True),
        lambda: hx.plot.diagnostics(single),
        lambda: hx.plot.geometry(single),
    ):
        with pytest.raises(ValueError, match="holds for least squares"):
            call()
    unequal = hx.lm("y ~ x", panel(), errors=hx.UnequalVariances("g"))
    with pytest.raises(ValueError, match="its own variance"):
        unequal.predictions(panel(), "observation")
    assert "r2" not in model.statistics() and "leverage" not in model.diagnostics()


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x * (1 | g)", {}, "on its own"),
        ("y ~ x + (1 | )", {}, "random term"),
        ("y ~ x + (1 | 1)", {}, "must name factors"),
        ("y ~ x + (0 | g)", {}, "no terms"),
        ("y ~ x + (1 | G)", {}, "Did you mean 'g'"),
        ("y ~ x + (1 | g) | t", {}, "cannot be combined"),
        ("y ~ x + (1 | g)", {"errors": hx.AR1("t")}, "no other structure"),
        ("y ~ x + (1 | g)", {"clusters": "t"}, "exclude cov"),
        ("y ~ x + (1 | g)", {"window": 9}, "window fits"),
        ("y ~ x + (1 | g)", {"method": "mle"}, "method"),
        ("y ~ x", {"errors": hx.AR1("t")}, "twice"),
        ("y ~ x | g | t", {}, "outside brackets"),
        ("y ~ x | g[x]", {}, "slope in each level"),
        ("y ~ 1 | g", {}, "no term to estimate"),
        ("y ~ x", {"clusters": ["g", "t"]}, 'cov="cluster"'),
    ],
)
def test_bad_requests(formula, options, message):
    with pytest.raises(ValueError, match=message):
        hx.lm(formula, panel(), **options)


def test_one_large_group_does_not_pad_the_others():
    rng, sizes = np.random.default_rng(0), [12] * 1000 + [30_000] + [12] * 1000
    k = np.repeat(np.arange(len(sizes)), sizes)
    data = pd.DataFrame({"k": k, "g": np.arange(len(k)) // 3})
    data["x"] = rng.normal(size=len(k))
    data["y"] = data.x + rng.normal(size=len(k)) + 2 * rng.normal(size=len(k))[data.g]
    model = hx.lm("y ~ x + (1 | g)", data, by="k")
    assert sum(leaf.size for leaf in jax.tree.leaves(model.fit)) < 20 * len(k)
    one = hx.lm("y ~ x + (1 | g)", data[k == 1000], by="k")
    for method in ("coefficients", "variance_components", "diagnostics", "random_effects"):
        tables = getattr(model, method)().query("k == 1000"), getattr(one, method)()
        close(*(table.select_dtypes("number") for table in tables), 1e-6, 1e-9)
