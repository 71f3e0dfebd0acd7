"""Small inputs that other least-squares tools get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import BASE_X as X
from oracles import BASE_Y as Y
from oracles import DUMMIES, close, same_fit

import hatrix as hx

COEF, STDERR = [1.0952381, 1.0285714], [0.7943965, 0.2623805]


def test_base_data():
    fit = hx.ols(X, Y)
    close([*fit.coef, *fit.stderr], COEF + STDERR, 1e-6)
    close([fit.pvalue[1], fit.r2, fit.rss, fit.status], [0.0172455, 0.7934694, 4.8190476, 0], 3e-6)


def test_gradient_on_a_balanced_design():
    design, y = np.repeat(np.eye(2), 2, 0), np.array([1.0, 2, 3, 5])
    gradient = jax.grad(lambda X: hx.ols(X, y).coef.sum())(design)
    assert_allclose(gradient, [[-1, -2.25], [-0.5, -1.75], [-1.25, -2.5], [-0.25, -1.5]])


def test_a_row_of_weight_zero_gets_no_gradient():
    def loss(X, y, w):
        fit = hx.ols(X, y, weights=w)
        return fit.coef.sum() + fit.stderr.sum() + fit.loglik + fit.r2

    keep, gradient = np.arange(6) != 1, jax.jit(jax.grad(loss, (0, 1, 2)))
    masked = gradient(X, np.where(keep, Y, np.nan), keep * 1.0)
    close([g[keep] for g in masked], gradient(X[keep], Y[keep], np.ones(5)), atol=1e-13)
    assert all((g[1] == 0).all() for g in masked)


def test_repeated_column():
    design, y = [[1, 1], [2, 2], [3, 3]], [2, 4, 6]
    assert hx.ols(design, y).rank == 1
    assert_allclose(hx.ols(design, y).coef, [2, 0])
    assert_allclose(hx.ols(design, y, ginv="min_norm").coef, [1, 1])


@pytest.mark.parametrize("ginv", ["drop", "min_norm"])
def test_dummy_trap(ginv):
    fit = hx.ols(hx.add_intercept(DUMMIES), Y, ginv=ginv)
    assert fit.rank == 2
    assert not fit.estimable.any()
    assert np.isnan(fit.stderr).tolist() == ([False, False, True] if ginv == "drop" else [True] * 3)
    assert_allclose(fit.contrast([[0, -1, 1], [0, 1, 0]]).estimate, [10 / 3, np.nan])


def test_design_of_zeros():
    fit = hx.ols(np.zeros((2, 1)), [1, 1])
    close([fit.coef, fit.rank, fit.rss], [0, 0, 2])
    assert_array_equal(fit.predict([[0], [1e-30]]), [0, np.nan])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_each_model_is_fitted_as_if_alone(order):
    designs = np.stack([X, np.ones((6, 2)), np.where(X == 3, np.nan, X)])[list(order)]
    fit = hx.ols(designs, Y)
    for i, design in enumerate(designs):
        same_fit(fit[i], hx.ols(design, Y))
    assert_array_equal(fit.status, np.array([0, 8, 1])[list(order)])


@pytest.mark.parametrize("weights", [[1, 1, 1, 1, 0, 0], np.arange(6) < 4])
def test_zero_weights_count_in_no_df(weights):
    fit = hx.ols(X, Y, weights=weights)
    close(
        [*fit.coef, fit.df_resid, fit.stderr[1], fit.loglik],
        [1.1, 1.1, 2, 0.5196152, -4.889669],
        1e-6,
    )


def test_weights_are_not_counts():
    fit = hx.ols(X, Y, weights=np.full(6, 0.1))
    close([*fit.stderr, fit.df_resid], [*STDERR, 4], 1e-6)


def test_r2_is_about_the_mean_only_if_the_design_spans_a_constant():
    assert_allclose(hx.ols(DUMMIES, Y).r2, 0.7142857, 1e-6)
    assert_allclose(hx.ols(X[:, 1:], Y).r2, 0.9316434, 1e-6)
    assert_allclose(hx.ols(X[:, 1:] + 1.7e9, Y).r2, Y.sum() ** 2 / 6 / (Y @ Y), 1e-6)


@pytest.mark.parametrize("shift", [1.7e9, 1.7e12])
def test_timestamps(shift):
    fit, base = hx.ols(X + np.array([0, shift]), Y), hx.ols(X, Y)
    close([fit.coef[1], fit.stderr[1], fit.r2], [base.coef[1], base.stderr[1], base.r2], 1e-13)


def test_long_float32_trend():
    x = np.arange(10000, dtype=np.float32)
    fit = hx.ols(hx.add_intercept(x), 5000 + x)
    assert (fit.coef.dtype, fit.rank) == (np.float32, 2)
    assert_allclose(fit.coef, [5000, 1], 1e-6)


def test_constant_response():
    fit = hx.ols(X, np.full(6, 0.1))
    assert_allclose(fit.coef, [0.1, 0], atol=1e-25)
    assert fit.status & hx.Status.CONSTANT_RESPONSE
    assert np.isnan([fit.r2, fit.pvalue[1], fit.f_pvalue]).all()


def test_perfect_fit():
    fit = hx.ols(np.column_stack([X, [0.3, -1, 2, 0.1, 5, 1]]), 1 + 2 * X[:, 1])
    assert_allclose(fit.coef, [1, 2, 0], atol=1e-15)
    assert fit.status == hx.Status.PERFECT_FIT
    assert np.isnan([*fit.pvalue, fit.f_test([0, 0, 1]).pvalue]).all()


def test_saturated_model():
    fit = hx.ols(X[:2], [2, 5])
    close([*fit.coef, fit.df_resid, fit.status], [2, 3, 0, int(hx.Status.SATURATED)])
    assert np.isnan([*fit.stderr, fit.adj_r2, fit.sigma2]).all()


def test_misplaced_observation_axis():
    with pytest.raises(ValueError, match=r"y\[\.\.\., 0\]"):
        hx.ols(X, Y[:, None])
    with pytest.raises(ValueError, match="pass axis=0"):
        hx.ols(X, jnp.ones((6, 3)))


def test_each_response_omits_its_own_rows():
    fit = hx.ols(X, [Y, np.where(np.arange(6) == 1, np.nan, Y)], nan_policy="omit")
    assert_allclose(fit.coef, [COEF, [0.6216, 1.1351]], 1e-4)
    assert_array_equal(fit.df_resid, [4, 3])


def test_a_group_without_data_is_not_estimable():
    fit = hx.ols(np.repeat(np.eye(3), 2, 0), [np.nan, np.nan, 4, 5, 9, 10], nan_policy="omit")
    assert_allclose(fit.contrast([[-1, 1, 0], [0, -1, 1]]).estimate, [np.nan, 5])


def test_no_rows():
    for fit in (hx.ols(X, Y * np.nan, nan_policy="omit"), hx.ols(X[:0], Y[:0])):
        assert fit.status == hx.Status.NO_ROWS
        assert np.isnan(fit.predict(X)).all()
