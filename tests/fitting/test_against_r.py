import numpy as np
import pytest
from reference import agree, numbers, r_case, r_frame, r_names, r_problem

import hatrix as hx

each_case = pytest.mark.parametrize("name", r_names())


def check_coefficients(fit, case):
    agree(np.where(fit.aliased, np.nan, fit.coef), case["coef"])
    pairs = {"se": fit.stderr, "t": fit.tvalue, "vcov": fit.cov, "sigma": np.sqrt(fit.sigma2)}
    pairs |= dict(zip(("ci_lower", "ci_upper"), fit.conf_int(), strict=True))
    for key, values in pairs.items():
        agree(values, case[key])
    np.testing.assert_allclose(fit.pvalue, numbers(case["p"]), 1e-8)
    for key in ("rss", "loglik", "loglik_reml", "aic", "bic", "nobs", "rank", "df_resid"):
        if key in case:
            agree(getattr(fit, key), case[key])


@each_case
def test_fit(name):
    case = r_case(name)
    X, y, options = r_problem(case)
    fit = hx.ols(X, y, **options)
    check_coefficients(fit, case)
    agree(hx.ols(X, y, **options, ginv="min_norm").coef, case["coef_min_norm"])
    residuals = fit.residuals(X, y, offset=options.get("offset"))
    np.testing.assert_allclose(residuals, numbers(case["residuals"]), 1e-8, 1e-10)
    if not options.keys() & {"weights", "nan_policy"}:
        agree(hx.projection(X).leverage, case["leverage"])
    if case["df_resid"]:
        overall = case["vs_constant"] or case
        keys = "r_squared", "adj_r_squared", "f", "f_df_num", "f_p"
        values = fit.r2, fit.adj_r2, fit.fvalue, fit.df_model, fit.f_pvalue
        np.testing.assert_allclose(values, [overall[key] for key in keys], 1e-8)


@each_case
def test_predictions(name):
    case = r_case(name)
    X, y, options = r_problem(case)
    fit, expected = hx.ols(X, y, **options), case["predictions"]
    new, offset = numbers(expected["model_matrix"]), expected["new_data"].get(case["offset"])
    weights = expected["new_data"].get(case["weights"], 1)
    agree(fit.predict(new, offset=offset), expected["fit"])
    agree(fit.contrast(new).stderr, expected["se_fit"])
    agree(fit.contrast(new).estimable, expected["estimable"])
    for kind, key in (("mean", "ci"), ("observation", "pi")):
        bounds = fit.predict_interval(new, kind, offset=offset, weights=weights)
        agree(bounds, [expected[f"{key}_lower"], expected[f"{key}_upper"]])


@each_case
def test_robust_covariances(name):
    case = r_case(name)
    X, y, options = r_problem(case)
    if not case["df_resid"]:
        assert np.isnan(hx.ols(X, y, cov="HC0").stderr).all()
        return
    expected = case["robust_vcov"]
    kinds = {f"hc{i}": {"cov": f"HC{i}"} for i in range(4)}
    kinds["newey_west"] = {"cov": "HAC", "lags": expected["newey_west_lag"]}
    if case["cluster"]:
        kinds["cluster_hc1"] = {
            "cov": "cluster",
            "clusters": r_frame(case["data"])[case["cluster"]],
        }
    for key, kind in kinds.items():
        fit = hx.ols(X, y, **options, **kind)
        if expected[key] is None:
            assert fit.status & hx.Status.COVARIANCE_UNDEFINED
        else:
            # Where R's variance is rounding noise, as for a cell of one row, there is none here.
            cov = numbers(expected[key])
            noise = np.diag(cov) < 1e-13 * np.nanmax(cov)
            agree(fit.cov, np.where(noise | noise[:, None], np.nan, cov))
            assert bool(fit.status & hx.Status.COVARIANCE_UNDEFINED) == noise.any()


@pytest.mark.parametrize("name", r_names("gls"))
def test_gls(name):
    case = r_case(name)
    X, y, _ = r_problem(case)
    lag = np.abs(np.subtract.outer(np.arange(len(y)), np.arange(len(y))))
    fit = hx.gls(X, y, case["ar1_rho"] ** lag)
    check_coefficients(fit, case)
    agree(fit.residuals(X, y), case["residuals"])
