"""R's answers, from each case's formula and file."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from reference import agree, numbers, r_case, r_frame, r_names

import hatrix as hx

LIBRARIES = {"pandas": pd.DataFrame, "polars": lambda data: pl.from_pandas(pd.DataFrame(data))}
libraries = pytest.mark.parametrize("library", LIBRARIES)
cases = pytest.mark.parametrize("name", r_names())


def fitted(name, library, **options):
    case = r_case(name)
    options |= {key: case[key] for key in ("weights", "offset")}
    return case, hx.lm(case["formula"], LIBRARIES[library](r_frame(case["data"])), **options)


def check(frame, expected, **fields):
    for ours, theirs in fields.items():
        agree(frame[ours], expected[theirs])


def by_term(frame, expected):
    """Our rows for the terms that R lists, and R's. It leaves out some, and adds the intercept."""
    terms = [term.replace("C(", "").replace(")", "") for term in frame["term"]]
    theirs = [term.replace("(", "").replace(")", "") for term in expected["term"]]
    terms = [term.replace("(", "") for term in terms]
    rows = [i for i, term in enumerate(theirs) if term != "Intercept"]
    ours = {
        name: np.asarray(frame[name])[[terms.index(theirs[i]) for i in rows]]
        for name in frame.columns
    }
    return ours, {key: [values[i] for i in rows] for key, values in expected.items()}


@cases
@libraries
def test_coefficients(name, library):
    case, model = fitted(name, library)
    complete = ~np.isnan(numbers(case["model_matrix"])).any(1)
    agree(model.X[complete], numbers(case["model_matrix"])[complete])
    table = model.coefficients()
    assert type(table).__module__.startswith(library)
    check(table, case, estimate="coef", stderr="se", tvalue="t", pvalue="p")
    check(table, case, lower="ci_lower", upper="ci_upper")


@cases
@libraries
def test_statistics(name, library):
    case, model = fitted(name, library)
    statistics = model.statistics()
    check(statistics, case, nobs="nobs", rank="rank", df_resid="df_resid")
    if case["df_resid"]:
        check(statistics, case, sigma="sigma", loglik="loglik", aic="aic", bic="bic")
        check(statistics, case["vs_constant"] or case, r2="r_squared", f_pvalue="f_p")


@cases
@libraries
def test_anova(name, library):
    case, model = fitted(name, library)
    for type in (1, 2, 3):
        table = model.anova(type)
        expected = case.get("anova", {}).get(f"type{type}")
        if expected is None:
            assert model.fit.status & (hx.Status.RANK_DEFICIENT | hx.Status.SATURATED)
            continue
        ours, theirs = by_term(table, expected)
        tested = ours["df"] > 0
        assert set(ours["note"][~tested]) <= {"aliased"}
        ours["sum_sq"] = np.where(tested, ours["sum_sq"], np.nan)
        check(ours, theirs, df="df", sum_sq="sum_sq", fvalue="f", pvalue="p")


@cases
@libraries
def test_rows(name, library):
    case, model = fitted(name, library)
    rows = model.diagnostics()
    agree(rows["fitted"], case["fitted"])
    np.testing.assert_allclose(rows["residual"], numbers(case["residuals"]), rtol=1e-8, atol=1e-9)
    if not case["df_resid"]:
        return
    check(rows, case, **{key: key for key in ("leverage", "rstudent", "cooks_distance")})
    expected = case["predictions"]
    new = LIBRARIES[library](expected["new_data"])
    agree(model.predict(new), expected["fit"])
    check(
        model.predictions(new), expected, stderr="se_fit", lower="ci_lower", estimable="estimable"
    )
    check(model.predictions(new, "observation"), expected, lower="pi_lower", upper="pi_upper")


@cases
@libraries
def test_marginal_means(name, library):
    case, model = fitted(name, library)
    assert bool(case.get("emmeans")) == bool(case["factors"])
    for expected in case.get("emmeans") or []:
        means = model.means(expected["specs"], expected["by"])
        for factor, levels in expected["means"]["levels"].items():
            assert list(means[factor]) == levels
        fields = {"estimate": "estimate", "stderr": "se"}
        check(means, expected["means"], **fields, lower="ci_lower", upper="ci_upper")
        pairs, theirs = model.pairs(expected["specs"], expected["by"]), expected["pairs"]
        check(pairs, theirs, **fields, unadjusted_pvalue="p_unadjusted")
        assert list(pairs["estimable"]) == [value is not None for value in theirs["estimate"]]
        # R's ptukey has an absolute error near 1e-8, and its qtukey is good to four decimals.
        np.testing.assert_allclose(pairs["pvalue"], numbers(theirs["p_tukey"]), atol=1e-7)
        width = (numbers(theirs["ci_upper"]) - numbers(theirs["ci_lower"])) / 2
        np.testing.assert_allclose(pairs["upper"] - pairs["estimate"], width, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("co2_clustered", {"cov": "cluster", "clusters": "Plant"}, "cluster_hc1"),
        ("airquality_missing", {"cov": "HAC"}, "newey_west"),
    ],
)
def test_robust_covariance(name, options, key):
    expected = r_case(name)["robust_vcov"]
    lags = expected["newey_west_lag"] if key == "newey_west" else None
    _, model = fitted(name, "polars", lags=lags, **options)
    agree(model.coefficients()["stderr"], np.sqrt(np.diag(expected[key])))


@pytest.mark.parametrize("name", r_names("multivariate"))
@libraries
def test_several_responses(name, library):
    case, model = fitted(name, library)
    table = model.coefficients()
    assert list(table["response"]) == list(np.repeat(case["responses"], len(case["columns"])))
    agree(table["estimate"], numbers(case["coef"]).T.ravel())
    ours, theirs = by_term(model.manova(3), case["manova"]["type3"]["pillai"])
    check(ours, theirs, df="df", statistic="statistic", fvalue="f", pvalue="p")


@pytest.mark.parametrize("name", r_names("limma"))
def test_matrix_of_genes(name):
    case = r_case(name)
    model = hx.lm(case["formula"], r_frame(case["data"]), responses=r_frame(case["expression"]))
    agree(model.coefficients()["estimate"], numbers(case["coef"]).ravel())


def test_clusters_alone_give_every_table_the_df_of_club_sandwich():
    case = reference._json("errors", "grunfeld_clusters.json")
    data, theirs = reference._csv(reference.ROOT / "errors" / case["data"]), case["cr2"]
    model = hx.lm(case["formula"], data, clusters=case["cluster"])
    slopes = model.anova()[:2]
    agree(model.coefficients().df, theirs["df"])
    agree(model.contrast(case["joint"]).pvalue, theirs["p"][1:])
    agree(model.trends(var="value").df, theirs["df"][1:2], 1e-6)
    agree(slopes.df_den, theirs["df"][1:])
    for table in (model.f_test(case["joint"]), model.statistics()):
        agree(table.df_den, [theirs["joint"]["df_resid"]])
    assert all(part in repr(model) for part in ("CR2, with 10 clusters", " 2.34 ", "2 and 1.39"))
