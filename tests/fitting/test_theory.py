"""The facts of the linear model, over seeded shapes and ranks."""

import numpy as np
import optax
import pytest
from oracles import close, realistic
from scipy import stats

import hatrix as hx

SHAPES = [(20, 4, 4), (20, 4, 2), (5, 7, 5), (30, 13, 10)]
each_shape = pytest.mark.parametrize(("n", "p", "rank"), SHAPES)


def problem(n, p, rank):
    rng = np.random.default_rng([n, p, rank])
    return rng.normal(size=(4, n, rank)) @ rng.normal(size=(4, rank, p)), rng.normal(size=(4, n))


def times(A, v):
    return (A @ v[..., None])[..., 0]


@each_shape
@pytest.mark.parametrize("ginv", ["drop", "min_norm"])
def test_generalized_inverse(n, p, rank, ginv):
    X, y = problem(n, p, rank)
    fit, gram = hx.ols(X, y, ginv=ginv), X.mT @ X
    inverse = fit.gram_inverse
    assert (fit.rank == rank).all()
    close(gram @ inverse @ gram, gram, atol=1e-8)
    close(X @ inverse @ gram, X, atol=1e-9)
    close(fit.coef, times(inverse @ X.mT, y), atol=1e-9)
    if ginv == "min_norm" or rank == p:
        close(inverse, np.linalg.pinv(gram, 1e-11, hermitian=True), atol=1e-10)


@each_shape
def test_any_other_generalized_inverse_gives_the_same_estimable_functions(n, p, rank):
    (X, y), rng = problem(n, p, rank), np.random.default_rng(0)
    fit, gram = hx.ols(X, y), X.mT @ X
    pseudo = np.linalg.pinv(gram, 1e-11, hermitian=True)
    free, (U, V) = np.eye(p) - pseudo @ gram, rng.normal(size=(2, p, p))
    other = pseudo + free @ U + V @ free
    coef, L = times(other @ X.mT, y), rng.normal(size=(4, n, n)) @ X
    assert np.allclose(coef, fit.coef) == (rank == p)
    close(fit.predict(X), times(X, coef), atol=1e-9)
    close(fit.predict(L), times(L, coef), atol=1e-8)
    close(hx.projection(X).hat_matrix(), X @ other @ X.mT, atol=1e-9)
    assert np.isnan(fit.predict(L + rng.normal(size=(n, p)) @ free)).all() == (rank < p)


@each_shape
def test_geometry(n, p, rank):
    X, y = problem(n, p, rank)
    P = hx.projection(X)
    H, M = P.hat_matrix(), P.residual_matrix()
    pairs = [(H, H.mT), (M, M.mT), (H @ H, H), (M @ M, M), (H + M, np.eye(n)), (H @ X, X)]
    pairs += [(M @ H, 0), (H @ M, 0), (M @ X, 0), (P.leverage.sum(-1), rank), (P.rank, rank)]
    pairs += [(P.hat(y), times(H, y)), (P.residual(y), times(M, y))]
    for found, expected in pairs:
        close(found - expected, 0 * found, atol=1e-12)
    total, fitted, residual = P.sum_of_squares(y)
    close(
        [total, total, residual], [(y * y).sum(-1), fitted + residual, hx.ols(X, y).rss], atol=1e-12
    )


def test_moments_by_simulation():
    X, rng, reps = problem(20, 4, 2)[0][0], np.random.default_rng(1), 40_000
    mean = X @ rng.normal(size=4)
    fit = hx.ols(X, mean + 2 * rng.normal(size=(reps, 20)))
    fitted, error = fit.predict(X), 5 / reps**0.5
    close(fitted.mean(0), mean, atol=2 * error)
    close(np.cov(fitted.T), hx.projection(X).fitted_covariance(4), atol=4 * error)
    close([fit.sigma2.mean(), fit.rss.mean() / 20], [4, 4 * 18 / 20], rtol=error / 3)


def test_likelihood_and_its_derivatives():
    (X, y), rng = problem(20, 4, 4), np.random.default_rng(2)
    coef, sigma2 = rng.normal(size=(4, 4)), rng.uniform(1, 2, 4)
    e, s = y - times(X, coef), sigma2[:, None]
    rss, pull = (e * e).sum(-1), times(X.mT, e)
    close(hx.loglik(coef, sigma2, X, y), stats.norm.logpdf(e, scale=s**0.5).sum(-1))
    close(hx.score(coef, sigma2, X, y), (pull / s, (rss / sigma2 - 20) / (2 * sigma2)))
    found = hx.information(coef, sigma2, X, y)
    blocks = found[:, :4, :4], found[:, 4, :4], found[:, 4, 4]
    close(blocks, (X.mT @ X / s[..., None], pull / s**2, rss / sigma2**3 - 10 / sigma2**2))
    assert np.isnan(hx.loglik(coef, [1, 0, -1, np.nan], X, y)).tolist() == [False, True, True, True]


@pytest.mark.parametrize(("optimizer", "tolerance"), [(None, 1e-9), (optax.lbfgs(), 1e-7)])
def test_mle_agrees_with_the_closed_form(optimizer, tolerance):
    X, y = realistic(3, (2000,), 20, 4)
    X[::3, :, 3] = X[::3, :, 1] - 5
    X[1::3, :, 2] += 1e4
    found, fit = hx.mle(X, y, optimizer=optimizer), hx.ols(X, y)
    assert found.converged.all()
    assert found.steps.min() > 1
    full = fit.rank == 4
    close(
        (found.coef - fit.coef)[full] / fit.stderr[full], np.zeros((full.sum(), 4)), atol=tolerance
    )
    close(times(X, found.coef), times(X, fit.coef), atol=100 * tolerance)
    close([found.sigma2, found.loglik], [fit.rss / 20, fit.loglik], tolerance)


def test_mle_reports_what_did_not_converge():
    X, y = problem(20, 4, 4)
    y[0], y[1, 3] = X[0] @ [1, 2, 3, 4], np.nan
    found = hx.mle(X, y, init=np.full(4, 1e3))
    assert found.converged.tolist() == [False, False, True, True]
    close(found.coef, hx.ols(X, y).coef)
    assert not hx.mle(X, y, optimizer=optax.sgd(1e-3), max_steps=3).converged.any()
