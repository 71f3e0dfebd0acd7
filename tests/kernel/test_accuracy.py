import jax
import numpy as np
import pytest
from oracles import close, conditioned, exact_fit, realistic
from reference import digits, nist_limits, nist_names, nist_regression

import hatrix as hx

LAYOUTS = {
    "alone": hx.ols,
    "own": lambda X, y: hx.ols(np.stack([X, X]), y)[1],
    "shared": lambda X, y: hx.ols(X, np.stack([y[::-1], y]))[1],
    "masked": lambda X, y: hx.ols(X, np.stack([y[::-1], y]), nan_policy="omit")[1],
}


@pytest.mark.parametrize("name", nist_names("regression"))
@pytest.mark.parametrize("layout", ["alone", "shared"])
def test_nist_regression(name, layout):
    """A set alone gets the README's digits. A shared design stops once it is within tolerance."""
    case, X, y = nist_regression(name)
    fit = LAYOUTS[layout](X, y)
    coef_limit, stderr_limit = nist_limits(name)
    assert fit.rank == X.shape[1]
    assert round(digits(fit.coef, case["coef"]), 1) >= min(
        round(coef_limit - 0.1, 1), 15 if layout == "alone" else 12.5
    )
    assert digits(fit.stderr, case["se"]) >= min(stderr_limit - 1.5, 13)
    assert digits(fit.r2, case["r_squared"]) >= min(coef_limit - 1, 12)


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-3, 10])
@pytest.mark.parametrize("call", [hx.ols, jax.jit(hx.ols)], ids=["numpy", "jit"])
def test_hard_models_hidden_in_an_easy_batch(noise, call):
    rng = np.random.default_rng(1)
    X, y = realistic(0, (300,), 40, 6)
    hard = rng.choice(300, 18, replace=False)
    for i, condition in zip(hard, np.tile(10.0 ** np.arange(1, 10), 2), strict=True):
        X[i] = conditioned(rng, 40, 6, condition)
        y[i] = X[i] @ rng.normal(size=6) + noise * rng.normal(size=40)
    fit = call(X, y)
    for i in hard:
        coef, stderr, _ = exact_fit(X[i], y[i])
        assert digits(fit.coef[i], coef) >= 11
        assert noise == 0 or digits(fit.stderr[i], stderr) >= 11


def hard_columns(kind, rng, n=40):
    x, ones = rng.normal(size=(3, n)), np.ones(n)
    time = 1.7e9 + np.sort(rng.integers(0, 500, n))
    year = 1990.0 + np.arange(n)
    cell = np.arange(n) % 2
    return np.column_stack(
        {
            "timestamps": [ones, time, x[0], x[1]],
            "intercept last": [time, x[0] + 1e4, x[1], ones],
            "no intercept": [time, x[0], x[1] + 300, x[2]],
            "cell means": [x[0], cell, 1 - cell, time],
            "powers of a year": [ones, year, year**2, year**3],
            "units": [ones, x[0] * 1e-6, x[1] * 1e6, x[2]],
            "nearly a constant": [x[0], 0.5 + x[1] / 9, 0.5 - x[1] / 9 + 1e-8 * x[2], year],
            "outlier first": [ones, np.r_[1e7, x[0, 1:]], np.r_[-1e7, x[1, 1:]], x[2]],
        }[kind]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "kind",
    [
        "timestamps",
        "intercept last",
        "no intercept",
        "cell means",
        "powers of a year",
        "units",
        "nearly a constant",
        "outlier first",
    ],
)
def test_hard_columns(kind, layout):
    rng = np.random.default_rng(2)
    X = hard_columns(kind, rng)
    for y in (rng.normal(size=40) + 1e6, X @ rng.normal(size=4) + rng.normal(size=40)):
        coef, stderr, rss = exact_fit(X, y)
        fit = LAYOUTS[layout](X, y)
        assert fit.status == 0
        assert min(digits(fit.coef, coef), digits(fit.stderr, stderr), digits(fit.rss, rss)) >= 11


@pytest.mark.parametrize("kind", ["timestamps", "powers of a year", "units"])
def test_weights_over_many_orders_of_magnitude(kind):
    rng = np.random.default_rng(3)
    X, weights = hard_columns(kind, rng), 10.0 ** rng.uniform(-5, 5, 40)
    y = rng.normal(size=40)
    coef, stderr, _ = exact_fit(X, y, weights)
    fit = hx.ols(X, y, weights=weights)
    assert min(digits(fit.coef, coef), digits(fit.stderr, stderr)) >= 11


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_units_change_nothing(dtype):
    X, y = (a.astype(dtype) for a in realistic(4, (), 40, 4))
    far = 80 if dtype == np.float32 else 700
    powers = 2.0 ** np.array([[0, 0], [far, 0], [-far, 0], [0, far], [0, -far], [-far, -far]])
    scaled = np.repeat(X[None], 6, 0)
    scaled[..., 2] *= powers[:, :1].astype(dtype)
    fit = hx.ols(scaled, y * powers[:, 1:].astype(dtype))
    assert fit.tvalue.dtype == dtype
    assert not fit.status.any()
    for values in (fit.tvalue, fit.r2, fit.fvalue):
        np.testing.assert_allclose(
            values[1:] / values[0], 1, 2e-4 if dtype == np.float32 else 1e-11
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_columns_computed_from_others_are_aliased(dtype):
    rng = np.random.default_rng(5)
    X = (rng.normal(size=(200, 30, 7)) * [1, 1e3, 1e-2, 1, 1, 1, 1] + 50).astype(dtype)
    X[..., 0] = 1
    X[..., 3] = X[..., 1] / dtype(3) - dtype(0.1) * X[..., 2] + dtype(7.7)
    X[..., 5] = X[..., 4] - X[..., 4].mean(-1, keepdims=True)
    X[..., 6] = dtype(1.8) * X[..., 2] + 32
    fit = hx.ols(X, rng.normal(size=30).astype(dtype))
    assert (fit.aliased == [0, 0, 0, 1, 0, 1, 1]).all()
    assert (fit.status == hx.Status.RANK_DEFICIENT).all()


def test_a_derived_column_saved_with_15_digits_is_aliased():
    X, y = realistic(6, (100,), 40, 6, rank=5)
    X = np.vectorize(lambda value: float(f"{value:.15g}"))(X)
    assert (hx.ols(X, y).rank == 5).all()


def test_far_more_columns_than_rows():
    rng = np.random.default_rng(7)
    X, y = rng.normal(size=(4, 12, 60)), rng.normal(size=(4, 12))
    fit = hx.ols(X, y, ginv="min_norm")
    assert (fit.rank == 12).all()
    assert (fit.status == hx.Status.RANK_DEFICIENT | hx.Status.SATURATED).all()
    np.testing.assert_allclose(fit.coef, (np.linalg.pinv(X) @ y[..., None])[..., 0], atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_does_not_pile_up_in_a_tall_model(dtype):
    X, y = (a.astype(dtype) for a in realistic(8, (), 300_001, 3))
    centered = np.column_stack([X[:, 1:], y]).astype(float)
    centered -= centered.mean(0)
    slopes, rss, *_ = np.linalg.lstsq(centered[:, :2], centered[:, 2])
    fit = hx.ols(X, y)
    assert min(digits(fit.coef[1:], slopes), digits(fit.rss, rss)) >= (
        12 if dtype is np.float64 else 4.5
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_that_nearly_collinear_ones_explain_changes_nothing(layout):
    """Start, end and duration: the first pass cannot tell the times apart, and uses the third."""
    rng = np.random.default_rng(9)
    start, duration = 1.7e9 + rng.integers(0, 10**8, 30), rng.integers(0, 5, 30)
    X = np.column_stack([np.ones(30), start, start + duration, duration, rng.normal(size=30)])
    y = 2 * duration + X[:, 4] + rng.normal(size=30)
    fit, live = LAYOUTS[layout](X, y), [0, 1, 2, 4]
    without = hx.ols(X[:, live], y)
    assert np.flatnonzero(fit.aliased).tolist() == [3]
    np.testing.assert_allclose(fit.coef[live], without.coef, rtol=1e-7)
    np.testing.assert_allclose(fit.stderr[live], without.stderr, rtol=1e-7)


@pytest.mark.parametrize("p", [19, 41])
def test_wide_batches_that_are_read_in_parts(p):
    """With weights, R² near 1, a redundant dummy, no intercept and a NaN among the models."""
    rng = np.random.default_rng(p)
    X, y = realistic(p, (2_400_000 // (p * 601),), 601, p)
    weights = rng.integers(0, 4, y.shape) / 2
    y[1::9] += 1e5 * X[1::9, :, 3] / X[1::9, :, 3].std()
    X[2::5, :, -3:] = np.eye(3)[rng.integers(0, 3, 601)]
    X[3::7, :, 0], X[-1, weights[-1].argmax(), 5] = rng.normal(size=601), np.nan
    fit = hx.ols(X, y, weights=weights)
    assert fit.status[-1] == hx.Status.NON_FINITE
    for i in [*range(12), len(X) - 3, len(X) - 2]:
        keep = p - (i % 5 == 2 and i % 7 != 3)
        A, root = X[i, :, :keep] / np.abs(X[i, :, :keep]).max(0), np.sqrt(weights[i])
        coef, (rss,), *_ = np.linalg.lstsq(root[:, None] * A, root * y[i])
        assert fit.rank[i] == keep
        close([fit.predict(X)[i], fit.rss[i]], [A @ coef, rss], 1e-6, 1e-7)
