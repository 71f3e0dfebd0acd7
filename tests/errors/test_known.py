"""`gls` with a known covariance, against dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatrix as hx


def ar1(n, rho=0.5):
    return rho ** np.abs(np.subtract.outer(np.arange(n), np.arange(n)))


def problem(n=30):
    rng = np.random.default_rng(0)
    return hx.add_intercept(rng.normal(size=(n, 2))), rng.normal(size=(3, n)), ar1(n)


def test_options_match_whitening_the_sub_matrix():
    (X, Y, V), rng = problem(), np.random.default_rng(1)
    w, offset = rng.uniform(0.5, 2, 30), rng.normal(size=30)
    w[4], Y[1, 7] = 0, np.nan
    fits = hx.gls(X, Y.T, V, weights=w, offset=offset, nan_policy="omit", axis=0)
    for fit, y in zip(fits, Y - offset, strict=True):
        keep = (w > 0) & ~np.isnan(y)
        L = np.linalg.cholesky(V[keep][:, keep] / np.sqrt(np.outer(w[keep], w[keep])))
        white = np.linalg.solve(L, X[keep]), np.linalg.solve(L, y[keep])
        full, mean = hx.ols(*white), hx.ols(white[0][:, :1], white[1])
        assert_allclose([fit.coef, fit.stderr], [full.coef, full.stderr], rtol=1e-10)
        assert_allclose(fit.loglik, full.loglik - np.log(np.diag(L)).sum())
        assert_allclose(fit.r2, 1 - full.rss / mean.rss)
        terms = {"one": [0], "a": [1], "b": [2]}
        assert_allclose(hx.anova(fit, terms, 1).sum_sq, hx.anova(full, terms, 1).sum_sq)


def test_dummies_span_the_constant_and_keep_their_rank():
    n = 600
    dummies, y = np.eye(3)[np.arange(n) % 3], 10 + np.random.default_rng(0).normal(size=n)
    X, V = hx.add_intercept(dummies), ar1(n)
    assert_allclose(hx.gls(dummies, y, V).r2, hx.gls(X[:, :3], y, V).r2)
    single = hx.gls(*(a.astype(np.float32) for a in (X, y, 1e6 * V)))
    assert single.rank == 3
    assert single.contrast([[0, 1, -1, 0], [0, 1, 0, 0]]).estimable.tolist() == [True, False]


def test_the_scale_of_the_covariance_changes_no_interval():
    X, Y, V = problem()
    one, two = (hx.gls(X, Y, c * V).predict_interval(X[:2], "observation") for c in (1, 100))
    assert_allclose(one, two)


def test_variances_of_very_different_sizes():
    X, Y, _ = problem()
    variances = np.where(np.arange(30) == 3, 1e-14, 1)
    assert_allclose(
        hx.gls(X, Y, np.diag(variances)).coef, hx.ols(X, Y, weights=1 / variances).coef, rtol=1e-6
    )


def test_fits_with_different_covariances_are_not_nested():
    X, Y, V = problem()
    assert_allclose(
        hx.compare(hx.gls(X[:, :2], Y, V), hx.gls(X, Y, V)).pvalue, hx.gls(X, Y, V).pvalue[:, 2]
    )
    assert np.isnan(hx.compare(hx.gls(X[:, :2], Y, ar1(30, -0.5)), hx.gls(X, Y, V)).pvalue).all()


@pytest.mark.parametrize("bad", [np.ones((30, 30)), np.triu(ar1(30)), -ar1(30), np.nan * ar1(30)])
def test_a_bad_covariance_flags_its_own_model(bad):
    X, Y, V = problem()
    fit = hx.gls(X, Y[0], np.stack([V, bad]))
    assert fit.status.tolist() == [0, hx.Status.INVALID_WEIGHTS]
    assert_allclose(fit.coef[0], hx.gls(X, Y[0], V).coef)


def test_gradients_match_finite_differences_without_lapack():
    X, Y, V = problem(8)

    def summary(t):
        fit = hx.gls(X + t * X**2 * np.arange(3), Y + t * Y**2, V + t * ar1(8, 0.2))
        return jnp.sum(fit.coef.sum(-1) + fit.r2 + fit.loglik)

    gradient = jax.jit(jax.grad(summary)).lower(0.0)
    assert "lapack" not in gradient.as_text()
    assert_allclose(gradient.compile()(0.0), (summary(1e-6) - summary(-1e-6)) / 2e-6, rtol=1e-6)
