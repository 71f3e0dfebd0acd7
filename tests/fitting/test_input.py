import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import BASE_X, BASE_Y, close, same_fit

import hatrix as hx

RNG = np.random.default_rng(0)
X, Y = RNG.integers(1, 99, (2, 3, 6, 2)).astype(float), RNG.integers(1, 99, (2, 3, 6)).astype(float)
COEF = (np.linalg.pinv(X) @ Y[..., None])[..., 0]


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda a: a.astype(np.int8),
        lambda a: a.astype(">f8"),
        lambda a: a.astype(object),
        lambda a: np.repeat(a, 2, -1)[..., ::2],
        lambda a: a[::-1].copy()[::-1],
        np.ma.asarray,
    ],
)
def test_arrays_as_users_hold_them(hold):
    coef = hx.ols(hold(X), hold(Y)).coef
    assert (type(coef), coef.dtype) == (np.ndarray, np.float64)
    close(coef, COEF)


def test_memory_maps(tmp_path):
    for name, array in (("X.npy", X), ("y.npy", Y)):
        np.save(tmp_path / name, array)
    close(hx.ols(*(np.load(tmp_path / name, "r") for name in ("X.npy", "y.npy"))).coef, COEF)


@pytest.mark.parametrize(
    "y",
    [
        pd.Series([1, None, 2, 5, 4, 7], dtype="Int64"),
        pl.Series([1, None, 2, 5, 4, 7]),
        np.ma.masked_equal([1, 3, 2, 5, 4, 7], 3),
        [1, None, 2, 5, 4, 7],
    ],
)
def test_nullable_columns(y):
    design = pd.DataFrame(BASE_X).convert_dtypes()
    close(hx.ols(design, y, nan_policy="omit").coef, np.array([23, 42]) / 37)


def test_any_broadcast_and_axis():
    found = hx.ols(X[:, :1], np.moveaxis(Y[0], -1, 0), axis=0)
    close(found.coef, (np.linalg.pinv(X[:, :1]) @ Y[0][..., None])[..., 0])
    assert hx.ols(X[0, 0], Y).aliased.shape == (2, 3, 2)
    assert hx.ols(X[:0], Y[:0]).stderr.shape == (0, 3, 2)


def test_the_precision_rule():
    with jax.enable_x64(False):
        assert hx.ols(X, Y).stderr.dtype == np.float64
        assert hx.ols(X.astype(np.float32), Y.astype(np.float32)).stderr.dtype == np.float32
        found = hx.ols(jnp.asarray(X), Y).stderr
        assert isinstance(found, jax.Array)
        assert found.dtype == np.float32
        inside = jax.jit(lambda k: k * hx.ols(X, Y).coef)(1.0)
        assert not jax.config.jax_enable_x64
    close(inside, COEF, 1e-6)


def test_strict_promotion_is_for_the_callers_own_code():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        close(jax.jit(lambda X, y: hx.ols(X, y).coef)(X, Y), COEF)


def test_a_fit_is_small_frozen_and_indexable():
    design, y = X.copy(), Y.copy()
    fit = hx.ols(design, y)
    design[:], y[:] = 0, 0
    copy = pickle.loads(pickle.dumps(fit))
    close([fit.coef, copy.coef], [COEF, COEF])
    close(fit[1, ::2].coef, COEF[1, ::2])
    close(fit[COEF[..., 0] > 0].coef, COEF[COEF[..., 0] > 0])
    same_fit(fit[1, 2], hx.ols(X[1, 2], Y[1, 2]))
    assert "6 models" in repr(fit)
    assert "stderr" in repr(fit[1, 2])
    with pytest.raises(ValueError, match="read-only"):
        fit.coef[0] = 0
    with pytest.raises(IndexError):
        fit[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": BASE_Y}, "add_intercept"),
        ({"X": BASE_X.astype(complex)}, "X must hold real numbers"),
        ({"y": [*"abcdef"]}, "y must hold real numbers"),
        ({"y": BASE_Y[1:]}, "X has 6 rows"),
        ({"y": [[1, 2], [3]]}, "ols_groups"),
        ({"X": X, "y": Y[:, :2]}, r"X has \(2, 3\), y has \(2, 2\)"),
        ({"weights": [1, 2]}, "weights must have shape"),
        ({"axis": 1}, "axis must be"),
        ({"ginv": "pinv"}, "'drop', 'min_norm'"),
        ({"cov": "cluster"}, "needs clusters"),
        ({"lags": 2}, "only used with"),
        ({"y": BASE_Y * np.nan, "nan_policy": "raise"}, "y holds NaN"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hx.ols(**{"X": BASE_X, "y": BASE_Y} | arguments)
