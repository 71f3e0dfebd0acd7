"""Structures against the stored answers of lme4, lmerTest and nlme."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import errors_case

import hatrix as hx


def dummies(column, effects=False):
    table = (column.to_numpy()[:, None] == np.unique(column)).astype(float)
    return table[:, 1:] - effects * table[:, :1]


def crossed(d, effects=False):
    V, N = dummies(d.V, effects), dummies(d.N, effects)
    return np.c_[V, N, (N[:, :, None] * V[:, None]).reshape(len(d), -1)]


MODELS = {
    "sleep_intercept": lambda d: (d.Days, hx.RandomEffects(d.Subject)),
    "sleep_slopes_gaps": lambda d: (d.Days, hx.RandomEffects(d.Subject, d.Days)),
    "oats_split_plot": lambda d: (
        crossed(d),
        [hx.RandomEffects(d.B + ":" + d.V), hx.RandomEffects(d.B)],
    ),
    "penicillin_crossed": lambda d: (
        d[[]],
        [hx.RandomEffects(d.plate), hx.RandomEffects(d["sample"])],
    ),
    "dyestuff_boundary": lambda d: (d[[]], hx.RandomEffects(d.Batch)),
    "huron_ar1": lambda d: (d.year, hx.AR1(d.year)),
    "huron_ar1_gaps": lambda d: (d.year, hx.AR1()),
    "ovary_ar1_groups": lambda d: (d[["s", "c"]], hx.AR1(d.visit, d.Mare)),
    "sprays_variances": lambda d: (dummies(d.spray), hx.UnequalVariances(d.spray)),
    "cats_variances": lambda d: (np.c_[d.Bwt, dummies(d.Sex)], hx.UnequalVariances(d.Sex)),
}


@pytest.mark.parametrize("name", MODELS)
def test_estimates(name):
    case, d = errors_case(name)
    (columns, structure), y = MODELS[name](d), d[case["formula"].split()[0]]
    X = hx.add_intercept(columns)
    fit, ml = (hx.gls(X, y, structure, method, nan_policy="omit") for method in ("reml", "ml"))
    assert fit.status == hx.Status.BOUNDARY * case.get("boundary", False)
    assert_allclose([fit.coef, fit.stderr], [case["coef"], case["se"]], rtol=1e-4)
    assert_allclose(ml.coef, case["ml"]["coef"], rtol=1e-4)
    gains = np.array([fit.loglik_reml - case["loglik_reml"], ml.loglik - case["ml"]["loglik"]])
    assert np.all((gains > -1e-8) & (gains < 1e-5))
    found = fit.error_parameters
    for key in {"rho", "sigma2"} & set(case):
        assert_allclose(found[key], case[key], rtol=1e-4)
    if "variances" in case:
        assert_allclose(found["variances"], [case["variances"][g] for g in fit.levels[0]], 1e-3)
    if case["kind"] != "mixed":
        return
    assert_allclose(fit.df, case["df"], rtol=1e-3)
    assert_allclose(fit.log_pvalue, np.log(case["p"]), rtol=1e-3)
    for t, (term, cov) in enumerate(case["random_cov"].items()):
        effects = case["random_effects"][term]
        assert_allclose(found["random_cov"][t], cov, rtol=1e-4, atol=1e-12)
        order = np.argsort(effects["levels"])
        assert fit.levels[t].tolist() == sorted(effects["levels"])
        assert_allclose(fit.random_effects[t], np.array(effects["values"])[order], 1e-4, 1e-4)


def test_split_plot_anova():
    case, d = errors_case("oats_split_plot")
    X, structure = hx.add_intercept(crossed(d, effects=True)), MODELS["oats_split_plot"](d)[1]
    table = hx.anova(
        hx.gls(X, d.Y, structure), {"V": [1, 2], "N": [3, 4, 5], "V:N": slice(6, 12)}, 3
    )
    expected = case["type3"]
    assert_allclose(table.fvalue, expected["f"], rtol=1e-4)
    assert_allclose(table.df_den, expected["df_resid"], rtol=1e-4)
    assert_allclose(table.pvalue, expected["p"], rtol=1e-3)
