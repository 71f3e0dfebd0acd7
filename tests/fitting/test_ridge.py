import pickle

import jax
import mpmath
import numpy as np
import pytest
from oracles import check_derivatives, close, realistic, same_fit

import hatrix as hx

SHAPES = [(12, 4), (6, 15)]


def exact_ridge(X, y, penalty, w):
    """The coefficients and the trace of the hat matrix, in 60-digit arithmetic."""
    with mpmath.workdps(60):
        A = mpmath.matrix(X.tolist())
        left = A.T * mpmath.diag(w.tolist())
        solver = (left * A + mpmath.diag(penalty.tolist())) ** -1 * left
        hat = A * solver
        coef = np.array(list(solver * mpmath.matrix(y.tolist())), float)
        return coef, float(sum(hat[i, i] for i in range(len(y))))


@pytest.mark.parametrize("n, p", SHAPES)
@pytest.mark.parametrize("kind", ["scalar", "tiny", "columns"])
def test_against_exact_arithmetic(n, p, kind):
    rng, (X, y) = np.random.default_rng(0), realistic(0, (), n, p, rank=p - 1)
    w, offset = rng.uniform(0.5, 2, n), rng.normal(size=n)
    w[2] = 0
    penalty = {"scalar": 3.0, "tiny": 1e-5, "columns": np.r_[0, 2, 0, 1 + rng.random(p - 3)]}[kind]
    coef, df = exact_ridge(X, y - offset, penalty * np.r_[0, np.ones(p - 1)], w)
    e, centred = y - offset - X @ coef, y - offset - np.average(y - offset, weights=w)
    X[2, 1] = np.nan
    fit = hx.ridge(X, y, penalty, weights=w, offset=offset)
    close([fit.coef, fit.effective_df, fit.df_resid], [coef, df, n - 1 - df], 1e-6, 1e-10)
    close([fit.rss, fit.r2], [w @ e**2, 1 - w @ e**2 / (w @ centred**2)], 1e-4)
    close(fit.residuals(X, y, offset=offset)[3:], e[3:], 1e-6, 1e-9)
    assert fit.status == 0 and fit.nobs == n - 1


@pytest.mark.parametrize("n, p", SHAPES)
def test_no_penalty_is_ols(n, p):
    X, y = realistic(1, (2,), n, p, rank=p - 1)
    plain = hx.ols(X, y)
    same_fit(hx.ridge(X, y, 0), plain)
    fit = hx.ridge(X, y, [[0], [1]])
    close([fit.coef[0], fit.effective_df[0]], [plain.coef[0], plain.effective_df[0]], 1e-7)


@pytest.mark.parametrize("n, p", SHAPES)
def test_batches_and_bad_models(n, p):
    rng = np.random.default_rng(2)
    X, Y = realistic(2, (2, 1, 1), n, p)[0], rng.normal(size=(3, 1, n))
    Y[1, 0, 0], penalty = np.nan, np.array([[1], [-1e-9], [np.nan], [5]])
    fit = hx.ridge(X, Y, penalty)
    assert fit.shape == (2, 3, 4)
    close(fit[1, 2, 3].coef, hx.ridge(X[1, 0, 0], Y[2, 0], 5).coef)
    assert (fit.status[:, :, 1:3] & hx.Status.INVALID_WEIGHTS).all()
    assert (fit.status[:, 1, 0] == hx.Status.NON_FINITE).all()
    assert (np.isnan(fit.coef).all(-1) == (fit.status != 0)).all()
    omitted = hx.ridge(X[0, 0, 0], Y[:, 0].T, 5, nan_policy="omit", axis=0)
    close(omitted.coef[1], hx.ridge(X[0, 0, 0, 1:], Y[1, 0, 1:], 5).coef, 1e-8)
    close(pickle.loads(pickle.dumps(fit)).coef, fit.coef)
    with pytest.raises(ValueError, match="penalty must be a scalar"):
        hx.ridge(X, Y, np.ones(p + 1))


def test_no_invalid_inference():
    fit = hx.ridge(*realistic(3, (), 12, 3), 1)
    assert isinstance(fit, hx.Fit) and "RidgeFit" in repr(fit)
    assert np.isnan([*fit.pvalue, *fit.stderr, fit.f_pvalue, fit.aic]).all()
    for call in (fit.conf_int, lambda: fit.contrast([0, 1, 0]), lambda: fit.f_test([0, 1, 0])):
        with pytest.raises(TypeError, match="biased"):
            call()


def test_far_more_columns_than_rows():
    rng = np.random.default_rng(4)
    X, y = rng.normal(size=(5, 100_000)), rng.normal(size=5)
    coef = hx.ridge(X, y, 1e4).coef
    close(X.T @ (y - X @ coef), 1e4 * coef, 1e-9, 1e-12)


@pytest.mark.parametrize("n, p, order", [(6, 2, 1), (3, 5, 2)])
def test_derivatives(n, p, order):
    rng = np.random.default_rng(5)

    def head(X, y, penalty):
        fit = hx.ridge(hx.add_intercept(X), y, penalty)
        return fit.coef, fit.effective_df, fit.rss

    check_derivatives(head, rng.normal(size=(n, p)), rng.normal(size=(2, n)), 2.0, order=order)


def test_float32_under_vmap():
    X, y = (a.astype("f4") for a in realistic(6, (3,), 6, 15))
    with jax.enable_x64(False):
        coef = jax.jit(jax.vmap(lambda X, y: hx.ridge(X, y, 0.5).coef))(X, y)
    assert coef.dtype == np.float32
    close(coef, hx.ridge(X.astype(float), y.astype(float), 0.5).coef, 1e-5)


@pytest.mark.parametrize("n, p", SHAPES)
@pytest.mark.parametrize("gaps", [False, True])
def test_cross_validation_is_refitting(n, p, gaps):
    rng, (X, y) = np.random.default_rng(7), realistic(7, (), n, p)
    Y, grid = y + rng.normal(size=(16, n)) * np.geomspace(0.1, 30, 16)[:, None], [0.1, 10, 1e5]
    w = rng.uniform(0.5, 2, n)
    Y[3, 1] = np.nan if gaps else Y[3, 1]
    found = hx.ridge_cv(X, Y, grid, weights=w, nan_policy="omit")
    options = {"weights": w * (1 - np.eye(n)), "nan_policy": "omit"}
    refits = hx.ridge(X, Y[:, None, None], np.reshape(grid, (3, 1, 1)), **options)
    squares = w * (Y[:, None] - (refits.coef * X).sum(-1)) ** 2
    errors = np.nansum(squares, -1) / (~np.isnan(Y) @ w)[:, None]
    close([found.errors, found.error], [errors, errors.min(-1)], 1e-7)
    close(found.penalty, np.take(grid, errors.argmin(-1)))
    assert len(set(found.penalty)) > 1
    chosen = hx.ridge(X, Y, found.penalty[:, None], weights=w, nan_policy="omit")
    close(found[2:].coef, chosen.coef[2:], 1e-7, 1e-11)


def test_cross_validation_flags():
    X, y = realistic(8, (), 4, 4)
    found = hx.ridge_cv(X, [y, y * np.nan], [0, 1])
    close([found.penalty, found.status], [np.array([1, np.nan]), np.array([0, 1])])
    assert np.isnan(found.errors[0, 0])
    assert hx.ridge_cv(X, y, [0]).status == hx.Status.SATURATED
    assert hx.ridge_cv(X, y, [1, -1]).status == hx.Status.INVALID_WEIGHTS


@pytest.mark.parametrize("n, p", SHAPES)
def test_what_has_no_penalty_may_not_be_estimable(n, p):
    rng = np.random.default_rng(7)
    X, Y = rng.normal(size=(n, p)), rng.normal(size=(3, 1, n))
    X[:, 2] = X[:, 0] - 3 * X[:, 1]
    penalty, rows = np.ones((2, p)), np.vstack([X[:2], np.eye(p)[[0, 3]]])
    penalty[0, :4] = 0
    fit, column = hx.ridge(X, Y, penalty)[1], np.arange(p)
    assert fit.rank.tolist() == [p - 1, p]
    assert (fit.aliased == [column == 2, column < 0]).all()
    assert (fit.estimable == [column > 2, column >= 0]).all()
    assert np.isnan(fit.predict(rows)).tolist() == [[False, False, True, False], [False] * 4]


def test_cross_validation_with_large_means():
    rng, grid = np.random.default_rng(8), [0.1, 10]
    X, y = (np.round(rng.normal(size=shape) * 64) / 64 for shape in ((12, 4), 12))
    near, far = (hx.ridge_cv(2 * hx.add_intercept(X + a), y + a, grid) for a in (0, 1e7))
    close(far.errors, near.errors, 1e-6)
    close(far.coef, hx.ridge(2 * hx.add_intercept(X + 1e7), y + 1e7, far.penalty).coef, 1e-6)


@pytest.mark.parametrize("n, p", SHAPES)
def test_no_responses(n, p):
    X = realistic(9, (), n, p)[0]
    assert hx.ridge(X, np.zeros((0, n)), 1).predict(X).shape == (0, n)
