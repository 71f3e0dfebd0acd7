import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from reference import (
    agree,
    digits,
    nist_case,
    nist_limits,
    nist_names,
    numbers,
    r_case,
    r_frame,
    r_names,
    r_problem,
    r_terms,
)

import hatrix as hx

unsaturated = pytest.mark.parametrize("name", [n for n in r_names() if n != "mtcars_wide"])


def sum_coded(case):
    """R's design with sum-to-zero contrasts, made from its treatment-coded columns' terms."""
    frame, X = r_frame(case["data"]), numbers(case["model_matrix"])
    if 0 not in case["assign"]:
        return X
    for term, columns in r_terms(case).items():
        parts = term.split(":")
        if any(part in case["factors"] for part in parts):
            blocks = [
                model_matrix(f"C({x}, contr.sum)" if x in case["factors"] else x, frame)
                for x in parts
            ]
            product = np.ones((len(frame), 1))
            for block in blocks:
                values = pd.DataFrame(block).to_numpy()[:, 1:]
                product = (product[:, None] * values[..., None]).reshape(len(frame), -1)
            X[:, columns] = product
    return X


def check_table(table, expected, fields):
    for i, term in enumerate(table.terms):
        row = expected["term"].index(term) if term in expected["term"] else None
        if table.ambiguous[i]:
            assert np.isnan(table.pvalue[i])
        elif row is None or not expected["df"][row]:
            assert table.df[i] == 0
            assert np.isnan(table.pvalue[i])
        else:
            found = [getattr(table, field)[i] for field in fields]
            np.testing.assert_allclose(found, [expected[key][row] for key in fields.values()], 1e-8)


@unsaturated
def test_anova(name):
    case = r_case(name)
    X, y, options = r_problem(case)
    fields = {"df": "df", "sum_sq": "sum_sq", "fvalue": "f", "pvalue": "p"}
    for type, key in ((1, "type1"), (2, "type2"), (3, "type3_drop1")):
        table = hx.anova(
            hx.ols(sum_coded(case) if type == 3 else X, y, **options), r_terms(case), type
        )
        assert table.ambiguous.any() == (name == "mtcars_empty_cell" and type == 3)
        check_table(table, case["anova"][key], fields)


@pytest.mark.parametrize("name", nist_names("anova"))
def test_nist_anova(name):
    case, frame = nist_case("anova", name)
    cells, y = pd.get_dummies(frame["group"]).to_numpy(float), frame["y"].to_numpy()
    fit = hx.ols(hx.add_intercept(cells[:, 1:]), y)
    found = [
        hx.anova(fit, {"group": slice(1, None)}).fvalue[0],
        fit.fvalue,
        hx.ols(cells, y).fvalue,
    ]
    assert digits(found, case["f"]) >= min(nist_limits(name)[0] - 0.5, 12.5)


@unsaturated
def test_diagnostics(name):
    case = r_case(name)
    X, y, options = r_problem(case)
    found = hx.influence(X, y, **options)
    for field, values in vars(found).items():
        expected = numbers(case[field])
        if field == "dfbetas":  # R says 0 where the leverage is 1
            expected[np.isnan(found.rstandard)] = np.nan
        agree(values, expected)
    if case["vif"]:
        rows = {key: value for key, value in options.items() if key != "offset"}
        agree(hx.vif(X, r_terms(case), **rows), case["vif"]["gvif"])
    if case["durbin_watson"]:
        agree(hx.durbin_watson(X, y, **options), case["durbin_watson"])
    for key, expected in (case["breusch_pagan"] or {}).items():
        test = hx.breusch_pagan(X, y, studentize=key == "studentized", **options)
        agree(
            [test.statistic, test.df, test.pvalue],
            [expected["statistic"], expected["df"], expected["p"]],
        )


@pytest.mark.parametrize("name", r_names("gls"))
def test_gls_anova(name):
    case = r_case(name)
    X, y, _ = r_problem(case)
    lag = np.abs(np.subtract.outer(np.arange(len(y)), np.arange(len(y))))
    table = hx.anova(hx.gls(X, y, case["ar1_rho"] ** lag), {"(Intercept)": [0], **r_terms(case)}, 1)
    check_table(table, case["anova"]["type1"], {"df": "df", "fvalue": "f", "pvalue": "p"})


@pytest.mark.parametrize("name", r_names("multivariate"))
@pytest.mark.parametrize("test", ["pillai", "wilks", "hotelling_lawley", "roy"])
def test_manova(name, test):
    case = r_case(name)
    X, Y = numbers(case["model_matrix"]), r_frame(case["data"])[case["responses"]]
    agree(hx.ols(X, Y, axis=0).coef.T, case["coef"])
    fields = {key: key for key in ("df", "statistic", "df_num", "df_den")}
    for type in (1, 2, 3):
        table = hx.manova(
            sum_coded(case) if type == 3 else X, Y, r_terms(case), type, test=test, axis=0
        )
        check_table(
            table, case["manova"][f"type{type}"][test], fields | {"fvalue": "f", "pvalue": "p"}
        )


@pytest.mark.parametrize("name", r_names("limma"))
def test_moderated_t(name):
    case = r_case(name)
    fit = hx.ols(case["model_matrix"], r_frame(case["expression"]), nan_policy="omit")
    found = hx.moderate(fit)
    agree(fit.df_resid, case["df_resid"])
    for field in ("df_prior", "s2_prior", "s2_post", "df_total"):
        agree(getattr(found, field), case[field])
    agree(found.estimate, case["coef"])
    agree(found.tvalue, case["t"])
    agree(found.pvalue, case["p"])
    agree(hx.adjust_pvalues(found.pvalue, axis=0), case["p_bh"])
