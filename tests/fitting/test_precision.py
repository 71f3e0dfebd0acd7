"""A float32 result without a flag agrees with the float64 result from the same stored data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, on_numpy

import hatrix as hx


def people(n, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.integers(0, 2, n), rng.integers(18, 80, n)])
    y = X @ [163, 13, -0.1] + 6 * rng.normal(size=(4, n))
    return X.astype(np.float32), y.astype(np.float32)


def years(span, n=200):
    rng = np.random.default_rng(1)
    year = rng.integers(2010, 2010 + span, n).astype(np.float32)
    y = 0.1 * (year - 2013) ** 2 + rng.normal(size=n)
    return np.column_stack([year**0, year, year**2]), y.astype(np.float32)


def in_single(function, *arrays):
    with jax.enable_x64(False):
        found = jax.jit(function)(*arrays)
    assert all(a.dtype.itemsize <= 4 for a in jax.tree.leaves(found))
    return found


def doubled(*arrays):
    return [a.astype(float) for a in arrays]


def test_a_million_rows_of_discrete_columns():
    X, y = people(1_000_000)
    expected = np.linalg.lstsq(*doubled(X, y.T))[0].T
    fit = hx.ols(X, y)
    assert fit.coef.dtype == np.float32
    assert not fit.status.any()
    for coef in (fit.coef, in_single(lambda X, y: hx.ols(X, y).coef, X, y)):
        assert np.all(np.abs(coef - expected) < fit.stderr / 50)


def test_a_comparison_that_hangs_on_the_seventh_digit_of_rss():
    X, y = people(500_000)
    wider = np.column_stack([X, np.random.default_rng(2).integers(0, 3, len(X))]).astype(X.dtype)
    expected = hx.ols(*doubled(wider, y)).tvalue[:, -1] ** 2
    close(hx.compare(hx.ols(X, y), hx.ols(wider, y)).fvalue, expected, 1e-3)


@pytest.mark.parametrize("place", [0, 77, 199])
def test_a_sentinel_is_no_worse_in_the_first_row(place):
    x, y = np.random.default_rng(3).normal(size=(2, 200)).astype(np.float32)
    x[place] = 9999
    X = hx.add_intercept(x)
    pinv = np.linalg.pinv(X.astype(float))
    deleted = (y - X @ pinv @ y) / (1 - np.einsum("np,pn->n", X, pinv))
    close(hx.ols(X, y, cov="HC3").stderr, np.sqrt(pinv**2 @ deleted**2), 1e-4)


def statistics(X, y):
    fit = hx.ols(X, y)
    table = hx.anova(fit, {"year": [1], "square": [2]}, 1)
    found = fit.coef, fit.stderr, fit.pvalue, fit.r2, fit.loglik, fit.predict(X), table.fvalue
    rows = hx.influence(X, y).rstudent, hx.projection(X).residual(y), hx.durbin_watson(X, y)
    others = hx.ols_groups(X, y, np.arange(200) % 2), hx.ols_rolling(X, y, 150)[-1]
    return found, rows, hx.ols(X, y, cov="HC3").stderr, [fit.tvalue for fit in others]


@pytest.mark.parametrize("span", [4, 10])
def test_years_and_their_squares_get_the_answer(span):
    X, y = years(span)
    assert hx.ols(X, y).status == 0
    with on_numpy():
        expected = statistics(*doubled(X, y))
    close(statistics(X, y), expected, 1e-5, 1e-6)
    with jax.enable_x64(False):
        close(statistics(jnp.asarray(X), y), expected, 1e-4, 1e-5)


def test_gradients_with_years_and_their_squares():
    def results(X, y):
        fit = hx.ols(X, y)
        return [(fit.predict(X) ** 2).sum(), fit.tvalue[2], fit.coef[2] + fit.r2 + fit.stderr[1]]

    X, y = years(10)
    found = in_single(jax.jacrev(results, 1), X, y)
    X, y = doubled(X, y)
    steps = 1e-3 * np.eye(200)[:8]
    for k, gradient in enumerate(found):
        slopes = [(results(X, y + h)[k] - results(X, y - h)[k]) / 2e-3 for h in steps]
        close(gradient[:8], np.array(slopes), 1e-3, 1e-4 * np.abs(slopes).max())


@pytest.mark.parametrize("fitter", [hx.ols, lambda X, y: hx.ridge(X, y, 1e-3)])
def test_gradients_from_uses_of_unlike_size_add_up(fitter):
    def loss(y):
        fit = fitter(X, y)
        return (fit.predict(X[::3]) ** 2).sum() + 1e-3 * fit.predict(X[1::7]).sum() + fit.coef[2]

    def both(y):
        return jax.vmap(jax.grad(loss))(y[None]), jax.jvp(jax.grad(loss), (y,), (y,))[1]

    X, y = years(10)
    gradient, curvature = in_single(both, y)
    X, y = doubled(X, y)
    # The loss is quadratic, so these differences are exact.
    slopes = [np.array([loss(at + h) - loss(at - h) for h in np.eye(8, 200)]) / 2 for at in (y, 0)]
    close(gradient[0, :8], slopes[0], 1e-5, 1e-5 * np.abs(slopes[0]).max())
    close(curvature[:8], slopes[0] - slopes[1], 1e-3, 1e-3 * np.abs(slopes[0]).max())


def test_a_fit_keeps_its_digits_on_the_way_out_of_jit_and_back_in():
    X, y = years(10)
    with jax.enable_x64(False):
        fit = jax.jit(hx.ols)(X, y)
        found = fit.predict(X), jax.jit(lambda fit: fit.predict(X))(fit)
    close(found, [hx.ols(*doubled(X, y)).predict(X.astype(float))] * 2, 1e-5, 1e-6)


def test_a_robust_covariance_adds_its_gradient_to_that_of_the_fit():
    def loss(y):
        fit = hx.ols(X, y, cov="HC3")
        return (fit.predict(X[::3]) ** 2).sum() + fit.tvalue.sum()

    X, y = years(4)
    found = in_single(jax.grad(loss), y)
    X, y = doubled(X, y)
    slopes = np.array([loss(y + h) - loss(y - h) for h in 1e-3 * np.eye(8, 200)]) / 2e-3
    close(found[:8], slopes, 1e-3, 1e-4 * np.abs(slopes).max())


def test_a_gradient_of_a_gradient():
    def loss(y):
        fit = hx.ols(X, y)
        return (fit.predict(X[:50]) ** 2).sum() + (fit.predict(X[50:]) ** 2).sum()

    X, y = years(10)
    found = in_single(jax.grad(lambda at: jax.grad(loss)(at) @ y), y)
    X, y = doubled(X, y)
    close(found, 2 * hx.ols(X, y).predict(X), 1e-5, 1e-5)
