import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import (
    BASE_X,
    BASE_Y,
    check_derivatives,
    close,
    exact_fit,
    on_numpy,
    realistic,
    same_fit,
)
from reference import digits

import hatrix as hx

SIZES = [1, 2, 3, 5, 16, 17, 40, 300]


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(len(SIZES)), SIZES))
    X, y = realistic(0, (), len(groups), 3)
    X[groups == 5, 2] = 3 * X[groups == 5, 1]
    return X, y, groups, rng.uniform(0, 2, len(y)) * (rng.random(len(y)) > 0.1)


@pytest.mark.parametrize("cov", ["classical", "HC3", "cluster", "HAC"])
def test_groups_are_separate_fits(table, cov):
    X, y, groups, w = table
    Y = np.stack([y, np.where(np.arange(len(y)) % 7, y[::-1], np.nan)])
    clusters = np.arange(len(y)) % 5
    options = {"nan_policy": "omit", "cov": cov, "lags": 2 if cov == "HAC" else None}

    def labels(rows):
        return clusters[rows] if cov == "cluster" else None

    fit = hx.ols_groups(np.asfortranarray(X), Y, groups, weights=w, clusters=labels(...), **options)
    assert fit.shape == (2, len(SIZES))
    for g in range(len(SIZES)) if cov == "classical" else [6]:
        own = groups == g
        for k in range(2):
            with on_numpy():
                alone = hx.ols(X[own], Y[k, own], weights=w[own], clusters=labels(own), **options)
            same_fit(fit[k, g], alone)


def test_influence_stays_with_its_rows(table):
    X, y, groups, _ = table
    found, own = hx.influence(X, y, groups=groups), groups == 6
    close([field[own] for field in vars(found).values()], hx.influence(X[own], y[own]), atol=1e-12)


def test_traced_codes_and_derivatives(table):
    X, y, groups, w = (a[(table[2] == 4) | (table[2] == 6) | (table[2] == 0)] for a in table)
    codes = np.select([groups == 4, groups == 6], [2, 0], -1)
    fit = jax.jit(hx.ols_groups, static_argnums=3)(X, y, codes, 3)
    same_fit(fit[2], hx.ols(X[codes == 2], y[codes == 2]))
    assert fit.status[1] == hx.Status.NO_ROWS

    def outputs(X, y, log_w):
        X = hx.add_intercept(X)
        fit = hx.ols_groups(X, y, jax.numpy.asarray(codes) + 0, 3, weights=jax.numpy.exp(log_w))
        return fit.coef, fit.stderr, fit.r2, fit.loglik

    check_derivatives(outputs, X[:, 1:] / X[:, 1:].mean(0) * 9, y, w)


@pytest.mark.parametrize(
    "labels",
    [["b", "a"], [10**15, -3], [2.5, 0.5], [True, False], np.array(["2020", "2019"], "M8[D]")],
)
def test_labels_of_any_type_come_in_sorted_order(labels):
    X = np.vstack([BASE_X, [[1, 2]] * 3])
    fit = hx.ols_groups(X, [*BASE_Y, 1, 2, 3], pd.Series(np.repeat(labels, [6, 3])))
    same_fit(fit[1], hx.ols(BASE_X, BASE_Y))
    assert (fit.rank[0], fit.estimable[0, 1]) == (1, False)
    close(fit[0].predict([[1, 2], [1, 3]]), np.array([2, np.nan]))


def test_very_unequal_groups_with_timestamps():
    rng = np.random.default_rng(1)
    groups = rng.permutation(np.repeat([0, 1, 2], [3, 5, 10_000]))
    X = hx.add_intercept(1.7e9 + np.arange(len(groups)))
    y = rng.normal(size=len(groups))
    fit = hx.ols_groups(X, y, groups)
    for g in range(3):
        coef, stderr, _ = exact_fit(X[groups == g], y[groups == g])
        assert min(digits(fit.coef[g], coef), digits(fit.stderr[g], stderr)) >= 11


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([0, 1], {}, "each of X's 6 rows"),
        (["a", "a", None, "b", "b", "b"], {}, "missing label, first at position 2"),
        (["a", np.nan, "a", "b", "b", "b"], {}, "missing label, first at position 1"),
        ([0, 0, 0, 1, 1, np.nan], {}, "missing label"),
        ([0, 0, 0, 1, 1, 2], {"num_groups": 2}, "codes from 0 to 1"),
        (["a", 1] * 3, {}, "one type"),
    ],
)
def test_bad_groups(groups, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hx.ols_groups(BASE_X, BASE_Y, groups, **options)


@pytest.mark.parametrize("order", ["C", "F"])
def test_groups_of_any_size_over_many_pages(order, monkeypatch):
    monkeypatch.setattr("hatrix._layouts.pages.PAGE", 64 * 5)
    rng = np.random.default_rng(2)
    sizes = np.r_[rng.integers(0, 30, 60), 64, 65, 0, 700, 130]
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = np.asarray(rng.integers(-9, 9, (len(groups), 3)), order=order)
    Y, offset = rng.normal(size=(2, len(groups))), rng.normal(size=len(groups))
    Y[1, groups % 3 == 0] = (offset + X[:, 1])[groups % 3 == 0]  # perfect fits are read again
    fit = hx.ols_groups(X, Y, groups, len(sizes), offset=offset)
    assert (fit.nobs == sizes).all()
    for g in np.flatnonzero(sizes > 5):
        own = groups == g
        expected = np.linalg.lstsq(X[own], (Y - offset)[:, own].T)[0].T
        close(fit.coef[:, g], expected, atol=1e-12)


def test_a_long_table_is_never_copied_whole(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    monkeypatch.setattr("hatrix._execution.host.cores", lambda: 1)
    X = np.random.default_rng(3).random((400_000, 20))
    tracemalloc.start()
    hx.ols_groups(X, X[:, 0] ** 2, np.arange(len(X)) % 400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
