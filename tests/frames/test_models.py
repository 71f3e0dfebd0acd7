"""Properties of the tables: independence of coding, and batches that equal separate fits."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close

import hatrix as hx

BASE = {"x": [0, 1, 2, 3, 4, 5], "y": [1, 3, 2, 5, 4, 7]}


def cells(**values):
    rows = [(key[:2], key[2:], y) for key, ys in values.items() for y in ys]
    return pd.DataFrame(rows, columns=["a", "b", "y"])


UNBALANCED = cells(a1b1=[1, 2, 3], a1b2=[4, 6], a2b1=[3, 5], a2b2=[11, 13])


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ a * b",
        "y ~ C(a, contr.helmert) * C(b, contr.treatment('b2'))",
        "y ~ C(a, levels=['a2', 'a1']) * C(b, [[3], [7]])",
        "y ~ 0 + a * b",
    ],
)
def test_sums_of_squares_do_not_depend_on_coding(formula):
    model = hx.lm(formula, UNBALANCED)
    close(model.anova(3)["sum_sq"], [44.1818, 66, 13.6364, 8], rtol=1e-5)
    close(model.anova(2)["sum_sq"], [40.1636, 61.1636, 13.6364, 8], rtol=1e-5)
    assert list(model.anova(3)["df"]) == [1, 1, 1, 5]
    small = hx.lm(formula, UNBALANCED.assign(y=UNBALANCED.y * 1e-6))
    close(small.anova(3)["fvalue"], model.anova(3)["fvalue"])
    close(model.means("a")["estimate"].sort_values(), [3.5, 8])


def test_an_empty_cell_has_no_type_3_main_effects():
    data = cells(a1b1=[1, 3], a1b2=[4, 6], a1b3=[8, 10], a2b1=[2, 4], a2b2=[9, 11])
    model = hx.lm("y ~ a * b", data)
    close(model.anova(2)["sum_sq"][:3], [18, 90.3333, 8], rtol=1e-5)
    assert list(model.anova(2)["df"][:3]) == [1, 2, 1]
    table = model.anova(3)
    close(table["sum_sq"][:3], [np.nan, np.nan, 8])
    assert ["cell is empty" in note for note in table["note"]] == [True, True, False, False]
    assert list(model.means("a")["estimable"]) == [True, False]


@pytest.fixture(scope="module")
def sites():
    """The second site lacks the first level of a, the third its last, and z lacks the middle."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": rng.choice(["n", "e", "w"], 200), "x": rng.normal(5, 1, 200)})
    data = data.assign(a=rng.choice(list("pqr"), 200), b=rng.choice(list("uv"), 200))
    data = data.assign(y=data.x + (data.a == "q") + rng.normal(size=200), z=rng.normal(size=200))
    data.loc[data.a == "q", "z"] = np.nan
    data.loc[::17, "x"] = np.nan
    return data[~(data.site + data.a).isin(["np", "wr"])].set_index("b", drop=False)


def test_a_batch_equals_separate_fits_that_have_fewer_levels(sites):
    batch = hx.lm("y + z ~ a * b + offset(x)", sites, by="site")
    assert batch.fit.shape == (2, 3)
    tables = batch.anova(3), batch.means("b"), batch.pairs("a")
    for response, site in (("y", "n"), ("y", "w"), ("z", "e")):
        rows = sites[sites.site == site]
        alone = hx.lm(f"{response} ~ a * b + offset(x)", rows)
        anova, means, pairs = (t[(t.site == site) & (t.response == response)] for t in tables)
        theirs = smf.ols(f"I({response} - x) ~ C(a, Sum) * C(b, Sum)", rows.dropna(subset=response))
        close(anova.fvalue[:2], theirs.fit().tvalues.iloc[1:3] ** 2)
        close(anova.sum_sq, alone.anova(3).sum_sq)
        close(means[["estimate", "upper"]], alone.means("b")[["estimate", "upper"]])
        close(pairs[pairs.estimable][["pvalue", "upper"]], alone.pairs("a")[["pvalue", "upper"]])


def test_a_group_without_the_baseline_reports_no_difference_from_it(sites):
    table = hx.lm("y + z ~ a * b + offset(x)", sites, by="site").coefficients()
    rows = table[(table.site == "n") & (table.response == "y")].set_index("term")
    assert rows.loc[["a[T.q]", "a[T.r]"], ["estimate", "pvalue"]].isna().all(axis=None)
    rows = table[(table.site == "w") & (table.response == "y")].set_index("term")
    assert rows.estimable["a[T.q]"] and np.isfinite(rows.pvalue["a[T.q]"])


def test_rows_of_a_batch_line_up_with_the_input(sites):
    sites = sites[sites.site != "e"].head(40)
    model = hx.lm("y ~ x", sites, by=["site", "b"])
    rows, new = model.diagnostics(dfbetas=True), model.predictions(sites, "observation")
    assert rows.index.equals(sites.index) and new.index.equals(sites.index)
    assert list(rows.site) == list(sites.site) and list(rows.used) == list(sites.x.notna())
    chosen = ((sites.site == "w") & (sites.b == "u") & sites.x.notna()).to_numpy()
    alone = smf.ols("y ~ x", sites[chosen]).fit()
    close(rows.cooks_distance[chosen], alone.get_influence().cooks_distance[0])
    close(rows["dfbetas[x]"][chosen], alone.get_influence().dfbetas[:, 1])
    close(rows.residual[chosen], alone.resid)
    close(new.upper[chosen], alone.get_prediction().conf_int(obs=True)[:, 1])
    everywhere = model.predictions({"x": [0.0, 1.0]}).set_index(["site", "b"]).sort_index()
    close(everywhere.estimate["w", "u"], alone.params.cumsum())
    with pytest.raises(ValueError, match="site='s', b='u'"):
        model.predict({"x": [1.0], "site": ["s"], "b": ["u"]})


def test_manova_by_group_uses_the_rows_that_have_every_response(sites):
    table = hx.lm("y + z ~ x", sites, by="site").manova().set_index("site")
    # With one predictor, this is the F test of that predictor on the responses.
    alone = smf.ols("x ~ y + z", sites[sites.site == "n"]).fit()
    close([table.fvalue["n"], table.nobs["n"]], [alone.fvalue, alone.nobs])


def test_nested_models_compare_in_either_order():
    small, large = hx.lm("y ~ 1", BASE), hx.lm("y ~ x", BASE)
    for table in (small.compare(large), large.compare(small)):
        close(table["pvalue"], [0.0172455], rtol=1e-5)
    crossed = hx.lm("y ~ 0 + x + I(x**2)", BASE).compare(small)
    assert not crossed["nested"].item() and np.isnan(crossed["pvalue"].item())
    with pytest.raises(ValueError, match="same complete rows"):
        small.compare(hx.lm("y ~ x", BASE | {"x": [None, 1, 2, 3, 4, 5]}))


def test_hypotheses_are_written_with_names():
    model = hx.lm("y ~ C(a, contr.treatment('a1')) * b", UNBALANCED)
    _, a, b, both = model.names
    theirs = smf.ols("y ~ a * b", UNBALANCED).fit()
    table = model.contrast([f"{a} + {both} / 2", f"-1e0 + 2 * `{b}` = Intercept"])
    close(table["pvalue"], theirs.t_test(([[0, 1, 0, 0.5], [-1, 0, 2, 0]], [0, 1])).pvalue)
    close(
        model.f_test(f"{a} = {b}, {both} = 1")["fvalue"],
        [theirs.f_test(([[0, 1, -1, 0], [0, 0, 0, 1]], [0, 1])).fvalue],
    )
    with pytest.raises(ValueError, match=r"'b\[T.b3\]'.*Did you mean 'b\[T.b2\]'"):
        model.contrast("b[T.b3] = 0")
    with pytest.raises(ValueError, match="not a linear hypothesis"):
        model.contrast(f"{a} * {b}")


def test_covariates_can_be_held_at_a_value_and_offsets_written_in_the_formula(sites):
    model = hx.lm("y ~ b * log(x) + offset(2 * x)", sites)
    same = hx.lm("y ~ b * log(x)", sites, offset=2 * sites.x)
    new = {"b": ["u", "v"], "x": [3.0, 3.0]}
    close(model.predict(new), same.predict(new, offset=[6, 6]))
    close(model.pairs("b", at={"x": 3})["estimate"], -np.diff(model.predict(new)))
    with pytest.raises(ValueError, match="pass offset="):
        same.predict(new)


def test_a_model_pickles_and_ignores_later_writes():
    y = np.array(BASE["y"], float)
    for data in (
        {"x": BASE["x"], "y": y, "g": [*"uuvvww"]},
        pl.DataFrame(BASE | {"g": [*"uuvvww"]}),
    ):
        model = pickle.loads(pickle.dumps(hx.lm("y ~ center(x)", data, by="g")))
        y[:] = 0
        close(model.predict({"x": [0], "g": ["u"]}), [1])
        close(model.diagnostics()["fitted"], BASE["y"])


def test_summaries_mark_aliasing_and_escape_names():
    data = BASE | {"<b>$x$": BASE["x"]}
    model = hx.lm("y ~ x + `<b>$x$`", data)
    lines = {line.split()[0]: line for line in repr(model).splitlines() if line}
    assert lines["x"].endswith("not estimable") and lines["<b>$x$"].endswith("aliased")
    assert "1.029" in lines["x"] and "rank deficient" in lines["Flagged:"]
    assert "<b>" not in model._repr_html_() and "&lt;b&gt;" in model.summary()._repr_html_()


def test_a_batch_has_an_overview():
    data = {"x": [*BASE["x"], 2, 2, 2, 1], "y": [*BASE["y"], 1, 2, None, 0]}
    model = hx.lm("y ~ x", data | {"status": [*"aaabbbccc", None]}, by="status")
    text = str(model.summary())
    for part in ("3 linear models", "1 dropped as", "lack of a group: 1", "1 rank deficient"):
        assert part in text
    table = model.statistics()
    assert list(table["status_"]) == ["a", "b", "c"] and list(table["dropped"]) == [0, 0, 1]
    assert list(table["status"]) == ["ok", "ok", "rank deficient"]


def test_every_table_shows_the_df_of_its_own_tests(sites):
    rows = sites.dropna().assign(g=lambda d: np.arange(len(d)) % 7).reset_index(drop=True)
    model = hx.lm("y ~ b + x", rows, cov="cluster", clusters="g")
    theirs = smf.ols("y ~ b + x", rows).fit(cov_type="cluster", cov_kwds={"groups": rows.g})
    assert theirs.df_resid_inference == 6
    for table in (model.coefficients(), model.means("b"), model.pairs("b"), model.contrast("x")):
        assert set(table.df) == {6}
    for table in (model.statistics(), model.anova()[:-1], model.f_test("x, b[T.v]")):
        assert set(table.df_den) == {6}
    assert model.f_test("x").df_resid.item() == len(rows) - 3
    close(model.pairs("b").upper, -model.coefficients().lower[1])
    assert "with 7 clusters" in repr(model) and "on 2 and 6 degrees" in repr(model)
    assert repr(model).splitlines()[5].split()[3] == "6"
