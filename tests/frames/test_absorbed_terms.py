"""Absorbed effects and two-way clusters in formulas, against dummies and against R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close
from oracles import on_numpy
from reference import errors_case

import hatrix as hx


def panel():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(90, 4)), columns=["x", "y", "z", "o"])
    data["firm"], data["year"] = rng.choice([*"ABCDEFGH"], 90), rng.integers(2000, 2005, 90)
    data["a"], data["b"] = rng.choice([*"pqr"], 90), rng.choice([*"uv"], 90)
    data.loc[1, "y"], data.loc[2, "firm"], data.loc[3, "x"] = np.nan, None, np.nan
    return data.assign(w=rng.uniform(0.5, 2, 90))


def test_two_way_clusters_match_sandwich():
    case, data = errors_case("grunfeld_clusters")
    model = hx.lm(case["formula"], data, cov="cluster", clusters=["firm", "year"])
    close(model.coefficients().stderr, case["two_way_se"])
    assert "with 10 and 20 clusters" in repr(model)


def test_absorbed_cr2_matches_club_sandwich():
    case, data = errors_case("grunfeld_fixed_effects")
    model = hx.lm("inv ~ value + capital | firm + year", data, clusters="firm")
    assert model.names == ["value", "capital"]
    close(model.coefficients()[["stderr", "df"]].T, [case["cr2"]["se"], case["cr2"]["df"]])
    assert "Absorbed: firm (10 levels), year (20 levels)" in repr(model)


@pytest.mark.parametrize("options", [{}, {"clusters": "firm"}])
def test_tables_are_those_of_dummies(options):
    options = options | {"weights": "w", "offset": "o"}
    model = hx.lm("y + z ~ 0 + a * b + a:x | firm + year", panel(), **options)
    with on_numpy():
        dummies = hx.lm("y + z ~ firm + C(year) + a * b + a:x", panel(), **options)
    calls = [
        lambda m: m.coefficients().query("term in @model.names", local_dict={"model": model}),
        lambda m: m.contrast("a[T.q] - a[T.r] = 1"),
        lambda m: m.pairs("a"),
        lambda m: m.trends("a", var="x"),
        lambda m: m.diagnostics()[["fitted", "residual"]],
        lambda m: m.statistics()[["nobs", "dropped", "df_resid", "r2", "aic"]],
        *(lambda m, k=k: m.anova(k).query("term not in ['firm', 'C(year)']") for k in (1, 2, 3)),
    ]
    if "clusters" not in options:
        calls.append(lambda m: m.top_table("b[T.v]"))
    for call in calls:
        with on_numpy():
            expected = call(dummies)
        close(call(model).select_dtypes("number"), expected.select_dtypes("number"), 1e-7)


def test_comparisons_are_those_of_dummies():
    data = panel().dropna()
    parts = {"x": "x", "x | firm": "x + firm", "x + a | firm^year": "x + a + firm:C(year)"}
    parts |= {"x + o | firm": "x + o + firm", "x | year": "x + C(year)"}
    models = [hx.lm(f"y ~ {text}", data) for text in parts]
    with on_numpy():
        dummies = [hx.lm(f"y ~ {text}", data) for text in parts.values()]
        tables = [each.compare(dummies[1]) for each in dummies]
    for model, expected in zip(models, tables, strict=True):
        pd.testing.assert_frame_equal(model.compare(models[1]), expected)


def test_what_needs_the_effects_is_refused():
    model = hx.lm("y ~ a + x:firm | firm", panel())
    for call in (
        lambda: model.means("a"),
        lambda: model.pairs("firm"),
        lambda: hx.lm("y ~ x:old | firm", panel().assign(old=panel().firm == "A")).pairs("old"),
        lambda: model.contrast_means("a", {"first": [1, 0, 0]}),
        lambda: model.predict(panel()),
        lambda: hx.plot.lines(model, "x"),
        lambda: hx.plot.diagnostics(model),
        lambda: hx.plot.geometry(model),
        hx.lm("y + z ~ x | firm", panel()).manova,
    ):
        with pytest.raises(ValueError, match="needs the absorbed effects"):
            call()


@pytest.mark.parametrize(
    "options", [{}, {"clusters": "firm"}, {"cov": "cluster", "clusters": "firm"}, {"cov": "HC3"}]
)
def test_each_group_has_its_own_effects(options):
    large = pd.concat([panel()] * 40, ignore_index=True).assign(b="large")
    small = [panel().iloc[k:].assign(b=f"small {k}") for k in range(0, 60, 10)]
    spoiled = [panel().assign(b="inf", x=np.inf), panel().assign(b="none", x=np.nan)]
    data = pd.concat([panel(), large, *small, *spoiled], ignore_index=True)
    formula, options = "y + z ~ x + o | firm + year", options | {"weights": "w"}
    model = hx.lm(formula, data, by="b", **options)
    tables = model.coefficients(), model.anova(), model.statistics(), model.diagnostics()
    assert tables[0].query("b in ['inf', 'none']").estimate.isna().all()
    for name in ("u", "large", "small 50"):
        with on_numpy():
            one = hx.lm(formula, data[data.b == name], **options)
            alone = one.coefficients(), one.anova(), one.statistics(), one.diagnostics()
        for table, expected in zip(tables, alone, strict=True):
            close(*(a.select_dtypes("number") for a in (table[table.b == name], expected)), 1e-7)
