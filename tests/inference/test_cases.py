import tracemalloc

import jax
import numpy as np
import pytest
from oracles import BASE_X, BASE_Y, close
from scipy import stats
from statsmodels.stats.multitest import multipletests

import hatrix as hx


def two_way(cells, contrasts):
    """The sum-coded design, the response and the terms of {(a, b): values}."""
    rows = [(a, b, value) for (a, b), values in cells.items() for value in values]
    a, b, y = np.array(rows).T
    A, B = np.array([[1.0], [-1.0]])[a], np.array(contrasts)[b]
    k = B.shape[1]
    terms = {"a": [1], "b": range(2, 2 + k), "a:b": range(2 + k, 2 + 2 * k)}
    return hx.add_intercept(np.hstack([A, B, A * B])), y, terms


def test_an_unbalanced_layout_in_any_units():
    cells = {(0, 0): [1, 2, 3], (0, 1): [4, 6], (1, 0): [3, 5], (1, 1): [11, 13]}
    X, y, terms = two_way(cells, [[1], [-1]])
    fit = hx.ols(X, y)
    close(hx.anova(fit, terms, 3).sum_sq, np.array([44.1818, 66, 13.6364]), 1e-5)
    close(hx.anova(fit, terms).sum_sq, np.array([40.1636, 61.1636, 13.6364]), 1e-5)
    close(hx.anova(hx.ols(X, y * 1e-6), terms).fvalue, hx.anova(fit, terms).fvalue)


def test_each_model_has_its_own_empty_cells():
    cells = {(0, 0): [1, 3], (0, 1): [4, 6], (0, 2): [8, 10], (1, 0): [2, 4], (1, 1): [9, 11]}
    X, y, terms = two_way(cells | {(1, 2): [5, 9]}, [[1, 0], [0, 1], [-1, -1]])
    fit = hx.ols(X, y, weights=np.arange(12) < [[10], [12]])
    second, third = hx.anova(fit, terms), hx.anova(fit, terms, 3)
    close(second.sum_sq[0], np.array([18, 90.3333, 8]), 1e-5)
    assert second.df.tolist() == [[1, 2, 1], [1, 2, 2]]
    assert third.ambiguous.tolist() == [[True, True, False], [False] * 3]
    assert (np.isnan(third.pvalue) == third.ambiguous).all()


def test_hc3_with_a_dummy_for_one_row():
    fit = hx.ols(np.column_stack([BASE_X, np.arange(6) == 5]), BASE_Y, cov="HC3")
    close(fit.stderr, np.array([0.8493996, 0.4152698, np.nan]), 1e-6)
    assert fit.status == hx.Status.COVARIANCE_UNDEFINED


def test_hc3_of_a_million_rows():
    y = np.random.default_rng(0).normal(size=1_000_000)
    found = hx.ols(np.ones((len(y), 1)), y, cov="HC3").stderr
    close(found, y.std() * len(y) ** 0.5 / (len(y) - 1))


def test_a_single_cluster_is_flagged():
    fit = hx.ols(BASE_X, BASE_Y, cov="cluster", clusters=["one"] * 6)
    assert fit.status == hx.Status.COVARIANCE_UNDEFINED
    assert np.isnan(fit.stderr).all()


def test_nested_models_in_either_order():
    large, small = hx.ols(BASE_X, BASE_Y), hx.ols(BASE_X * [1, 0], BASE_Y)
    for found in (hx.compare(large, small), hx.compare(small, large)):
        close([found.pvalue, found.lr], [0.0172455, -6 * np.log(1 - 0.7934694)], 1e-5)
    assert np.isnan(hx.compare(large, large).pvalue)


def test_redundant_contradictory_and_unestimable_hypotheses():
    fit, L = hx.ols(BASE_X, BASE_Y), [[0, 1], [0, 2]]
    close([fit.f_test(L).pvalue, fit.f_test(L).df], [0.0172455, 1], 1e-5)
    close(fit.f_test(L, [1, 2]).fvalue, (0.0285714 / 0.2623805) ** 2, 1e-5)
    assert np.isnan(fit.f_test(L, [1, 1]).pvalue)
    assert np.isnan(hx.ols(BASE_X[:, [1, 1]], BASE_Y).f_test(L).pvalue)


def test_mistakes_are_named():
    fit = hx.ols(BASE_X, BASE_Y)
    with pytest.raises(ValueError, match="a column for each coefficient"):
        fit.contrast([1, 0, 0])
    with pytest.raises(ValueError, match=r"'a'.*'b'|'b'.*'a'"):
        hx.anova(fit, {"a": [0, 1], "b": [1]})
    with pytest.raises(ValueError, match="level"):
        fit.conf_int(95)


def test_uniform_pvalues_and_nominal_coverage_under_the_null():
    rng = np.random.default_rng(0)
    fit = hx.ols(hx.add_intercept(rng.normal(size=(4096, 9, 2))), rng.normal(size=(4096, 9)))
    for p in (*fit.pvalue.T, fit.f_pvalue):
        assert stats.kstest(p, "uniform").pvalue > 0.001
    lower, upper = fit.conf_int(0.9)
    close(((lower < 0) & (upper > 0)).mean(0), 0.9, atol=0.015)


@pytest.mark.parametrize("method", ["bonferroni", "holm", "bh", "by"])
def test_adjusted_pvalues_do_not_count_nan(method):
    p = np.random.default_rng(0).uniform(size=40).round(2) ** 3
    expected = multipletests(p, method=f"fdr_{method}" if len(method) == 2 else method)[1]
    close(hx.adjust_pvalues(np.insert(p, 7, np.nan), method), np.insert(expected, 7, np.nan))


@pytest.mark.parametrize("aliased", [False, True])
def test_anova_of_many_terms_drops_each_in_turn(aliased):
    rng = np.random.default_rng(0)
    X, y = hx.add_intercept(rng.normal(50, 1, (30, 9))), rng.normal(1e3, 1, 30)
    X[:, 9] = X[:, 1] - X[:, 3] if aliased else X[:, 9]
    terms = {"a": [2, 1], "b": [3], "c": [8, 4]} | {f"x{j}": [j] for j in (5, 6, 7, 9)}

    def refit(dropped):
        kept = np.delete(X, dropped, 1)
        coef, _, rank, _ = np.linalg.lstsq(kept, y - 1e3, 1e-10)
        return np.sum((y - 1e3 - kept @ coef) ** 2), -rank

    gains = np.subtract(list(map(refit, terms.values())), refit([]))
    table = hx.anova(hx.ols(X, y), terms)
    np.testing.assert_allclose(np.c_[table.sum_sq, table.df], gains, 1e-8, 1e-10)


def test_anova_has_the_gradient_of_nested_fits_in_every_column():
    def fvalue(X):
        return hx.anova(hx.ols(X, y), {"a": [1], "b": [2]}).fvalue[0]

    def nested(X):
        whole, less = (np.linalg.lstsq(A, y)[1][0] for A in (X, X[:, [0, 2]]))
        return (less - whole) / (whole / 9)

    rng = np.random.default_rng(0)
    X, y = hx.add_intercept(rng.normal(size=(12, 2))), 3 + rng.normal(size=12)
    steps = 1e-6 * np.eye(36).reshape(36, 12, 3)
    slopes = [(nested(X + h) - nested(X - h)) / 2e-6 for h in steps]
    close(jax.jit(jax.grad(fvalue))(X).ravel(), np.array(slopes), 1e-5, 1e-7)


def test_one_aliased_column_does_not_cost_every_term_a_factor_of_its_own(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    X, y = np.split(np.random.default_rng(0).normal(size=(150, 101)), [100], 1)
    X[:, 5] = X[:, 3] + X[:, 4]
    fit = hx.ols(X, y[:, 0])
    tracemalloc.start()
    table = hx.anova(fit, {j: [j] for j in range(100)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 100**3
    close(table.fvalue, np.where(fit.estimable, fit.tvalue**2, np.nan))
