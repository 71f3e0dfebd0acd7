"""`compare` against the rank of the two designs side by side."""

import numpy as np
import pytest

import hatrix as hx


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n", [12, 5000])
def test_only_nested_columns_are_compared(n, dtype):
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=(3, n))
    large = hx.add_intercept(np.c_[a + 2000, 1e-9 * b]).astype(dtype)
    small = hx.add_intercept(np.array([a, 0.3 * a - b, c, a + 0.1 * c])[..., None]).astype(dtype)
    y = (a + 3 * b + rng.normal(size=(2, 1, n))).astype(dtype)
    fits = hx.ols(large, y), hx.ols(small, y)
    for test in hx.compare(*fits), hx.compare(*fits[::-1]):
        assert np.isnan(test.pvalue).tolist() == [[False, False, True, True]] * 2
    assert np.isnan(hx.compare(fits[0][0, 0], fits[1][0, 2]).lr)


def test_rows_that_are_not_in_use_have_no_say():
    a, b, y = np.random.default_rng(0).normal(size=(3, 20))
    large, small, first = np.c_[a, b], a[:, None].copy(), np.arange(20) == 0
    small[0] = 7
    assert np.isnan(hx.compare(hx.ols(large, y + 3 * b), hx.ols(small, y + 3 * b)).pvalue)
    expected = hx.ols(large[1:], y[1:]).pvalue[1]
    for rows in (
        {"y": y, "weights": ~first},
        {"y": np.where(first, np.nan, y), "nan_policy": "omit"},
    ):
        test = hx.compare(hx.ols(large, **rows), hx.ols(small, **rows))
        np.testing.assert_allclose(test.pvalue, expected)
