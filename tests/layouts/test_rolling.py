import jax
import jax.numpy as jnp
import numpy as np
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


def test_window_of_two():
    fit = hx.ols_rolling([[1], [2], [3], [4]], [1, 4, 3, 8], 2)
    close(fit.coef[:, 0], np.array([np.nan, 1.8, 17 / 13, 1.64]))
    assert fit.status[0] == hx.Status.NO_ROWS


@pytest.mark.parametrize(("window", "policy"), [(9, "propagate"), (9, "omit"), (None, "omit")])
def test_windows_are_separate_fits(window, policy):
    rng = np.random.default_rng(0)
    X, y = realistic(0, (2,), 41, 3)
    X[0, 10:25, 2] = 2 * X[0, 10:25, 1]
    y[1, 18] = np.nan
    w = rng.uniform(0.5, 2, 41) * (np.arange(41) % 9 != 0)
    fit = hx.ols_rolling(
        X, y, window, weights=w * (policy == "omit") + (policy != "omit"), nan_policy=policy
    )
    for k, i in np.ndindex(2, 41):
        in_use = np.sum(w[: i + 1] > 0) if window is None else i + 1
        if in_use < (window or 3):
            assert np.isnan(fit.coef[k, i]).all()
            continue
        own = slice(i + 1 - window if window else 0, i + 1)
        weights = w[own] if policy == "omit" else None
        with on_numpy():
            alone = hx.ols(X[k, own], y[k, own], weights=weights, nan_policy=policy)
        same_fit(fit[k, i], alone, 1e-8)


def test_many_stretches_side_by_side(monkeypatch):
    X, y = realistic(0, (8,), 41, 3)
    X[0, 10:25, 2], y[1, 18] = 2 * X[0, 10:25, 1], np.inf
    w = np.random.default_rng(0).uniform(0.5, 2, y.shape) * (np.arange(41) % 9 != 0)
    w[2, 30], fits = -1, []
    for engine in ("jax", "numpy"):
        monkeypatch.setenv("HATRIX_ENGINE", engine)
        fits.append(hx.ols_rolling(X, y, 4, weights=w, min_rows=3))
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    same_fit(*fits, 1e-8)


@pytest.mark.parametrize("intruder", [1e15, np.nan, np.inf])
def test_what_has_left_the_window_leaves_no_trace(intruder):
    X, y = realistic(1, (2,), 41, 3)
    clean = hx.ols_rolling(X, y, 9, weights=np.ones(41))
    X[0, 9, 1] = y[1, 13] = intruder
    fit = hx.ols_rolling(X, y, 9, weights=np.ones(41))
    np.testing.assert_array_equal(fit.coef[0, 18:], clean.coef[0, 18:])
    np.testing.assert_array_equal(fit.stderr[1, 22:], clean.stderr[1, 22:])


@pytest.mark.parametrize("window", [30, 1100])
def test_hard_windows(window):
    rng, n = np.random.default_rng(2), 2 * window + 50
    time = 1.7e9 + np.arange(n)
    X = np.column_stack([np.ones(n), time, time + rng.normal(size=n), 2 * time])
    y = 3 * (time - 1.7e9) + 1e-2 * rng.normal(size=n)
    fit = hx.ols_rolling(X, y, window)
    assert (fit.aliased[window - 1 :] == [0, 0, 0, 1]).all()
    for i in (window + 7, n - 1):
        coef, stderr, _ = exact_fit(X[i + 1 - window : i + 1, :3], y[i + 1 - window : i + 1])
        assert digits(fit.coef[i, :2], coef[:2]) >= 11
        assert digits(fit.stderr[i, :3], stderr) >= (11 if window == 30 else 10)


def test_derivatives():
    rng = np.random.default_rng(3)

    def outputs(x, y, log_w):
        fit = hx.ols_rolling(hx.add_intercept(x), y, 6, weights=jnp.exp(log_w))
        return fit.coef, fit.stderr, fit.r2, fit.loglik, hx.anova(fit, {"x": [2]}).sum_sq

    check_derivatives(outputs, rng.normal(size=(15, 2)) + 9, *rng.normal(size=(2, 15)))


def test_vmap():
    X, y = realistic(1, (2,), 41, 3)
    same_fit(jax.vmap(lambda X, y: hx.ols_rolling(X, y, 9))(X, y), hx.ols_rolling(X, y, 9))


@pytest.mark.parametrize("window", [0, -1, 2.5])
def test_bad_window(window):
    with pytest.raises((TypeError, ValueError), match="window"):
        hx.ols_rolling(BASE_X, BASE_Y, window)


def test_too_large_a_result_is_refused():
    with pytest.raises(MemoryError, match="fewer series"):
        hx.ols_rolling(np.ones((10**4, 9)), np.broadcast_to(0.0, (10**7, 10**4)), 5)
