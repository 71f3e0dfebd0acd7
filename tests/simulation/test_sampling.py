"""Exact sampling and exact power, against full simulation in NumPy and against SciPy."""

import jax
import numpy as np
import pytest
from oracles import close
from scipy import stats

import hatrix as hx

REPS, N = 16_384, 12
_rng = np.random.default_rng(0)
GROUP = np.arange(N) % 2
X = np.column_stack([np.ones(N), GROUP, 1 - GROUP, 50 + _rng.normal(size=N)])  # rank 3
COEF = np.array([3.0, 1.0, -0.5, 0.6])
WEIGHTS = np.r_[0, _rng.uniform(0.5, 2, N - 1)]
L = np.array([[0, 1, -1, 0], [0, 0, 0, 1.0]])
COV, MEAN = np.array([[2, 0.9], [0.9, 1]]), np.array([3.0, -1.0])


def noncentrality(X, rows, sigma2, weights=WEIGHTS):
    gap = rows @ COEF
    variance = sigma2 * rows @ np.linalg.pinv(X.T * weights @ X, 1e-12) @ rows.T
    return gap @ np.linalg.solve(variance, gap)


def by_hand(X, y, w):
    """Coefficients, standard errors, RSS, R² and a product of two, for full-rank designs."""
    inverse = np.linalg.inv(X.mT * w @ X)
    coef = (inverse @ (X.mT * w) @ y[..., None])[..., 0]
    rss = (y - (X @ coef[..., None])[..., 0]) ** 2 @ w
    stderr = np.sqrt(np.einsum("...ii->...i", inverse) * rss[:, None] / (np.sum(w > 0) - 3))
    return coef, stderr, rss, 1 - rss / ((y - (y @ w / w.sum())[:, None]) ** 2 @ w)


def same_distribution(ours, theirs):
    def features(coef, stderr, rss, r2):
        sums = coef.sum(1), coef[:, 0] + 3 * coef[:, 1] - coef[:, 2]
        return [*coef.T, *stderr.T, *(coef / stderr).T, *sums, rss, r2, r2 * coef[:, 2]]

    for a, b in zip(features(*ours), features(*theirs), strict=True):
        assert stats.ks_2samp(a, b).pvalue > 0.001


@pytest.fixture(scope="module")
def fits():
    return hx.sample_fits(X, COEF, 2.0, REPS, weights=WEIGHTS)


def test_a_rank_deficient_weighted_design_matches_full_simulation(fits):
    noise = np.random.default_rng(1).normal(size=(REPS, N))
    y, live = X @ COEF + noise * np.sqrt(2 / np.maximum(WEIGHTS, 0.1)), [0, 1, 3]
    ours = fits.coef[:, live], fits.stderr[:, live], fits.rss, fits.r2
    same_distribution(ours, by_hand(X[:, live], y, WEIGHTS))
    assert fits.shape == (REPS,) and fits.coef.dtype == np.float64 and not fits.coef[:, 2].any()
    assert (fits.status == hx.Status.RANK_DEFICIENT).all() and (fits.df_resid == 8).all()


def test_tests_of_sampled_fits_are_noncentral_t_and_f(fits):
    t = stats.nct(8, noncentrality(X, L[1:], 2.0) ** 0.5)
    assert stats.kstest(fits.tvalue[:, 3], t.cdf).pvalue > 0.01
    F = fits.f_test(L).fvalue
    assert stats.kstest(F, stats.ncf(2, 8, noncentrality(X, L, 2.0)).cdf).pvalue > 0.01
    close(fits.fvalue, F)


def test_gaussian_predictors_match_full_simulation():
    rng, coef = np.random.default_rng(2), np.array([1.0, 0.5, -1.0])
    rows = hx.add_intercept(rng.multivariate_normal(MEAN, COV, (REPS, 7)))
    y = rows @ coef + 1.5 * rng.normal(size=(REPS, 7))
    fits = hx.sample_fits(hx.GaussianDesign(7, COV, MEAN), coef, 2.25, REPS)
    same_distribution((fits.coef, fits.stderr, fits.rss, fits.r2), by_hand(rows, y, np.ones(7)))
    assert not fits.status.any()
    for bad in ([[1.0, 2], [2, 1]], [[1.0, 0.5], [0, 1]]):
        flagged = hx.sample_fits(hx.GaussianDesign(7, bad, MEAN), coef, 2.25, REPS)
        assert np.isnan(flagged.coef).all() and (flagged.status == hx.Status.NON_FINITE).all()


def test_replicates_keep_their_numbers_and_bad_parameters_are_flagged(fits):
    batch = hx.sample_fits(X, COEF, [2.0, 0.0, -1.0, np.nan], range(5, 9), weights=WEIGHTS)
    close(batch.coef[:, 0], fits.coef[5:9], rtol=1e-6)
    close(batch.coef[0, 1], np.array([2.5, 1.5, 0, 0.6]))
    assert (batch.status[0] - hx.Status.RANK_DEFICIENT).tolist() == [0, 32, 1, 1]
    assert np.isnan(batch.coef[:, 2:]).all()


def test_sampled_fits_are_differentiable():
    def mean_r2(scale):
        design = hx.GaussianDesign(7, scale * COV, MEAN)
        return hx.sample_fits(design, scale * COEF[:3], scale, 64).r2.mean()

    both = jax.jit(jax.value_and_grad(mean_r2))
    close(both(1.0)[1], (both(1 + 1e-5)[0] - both(1 - 1e-5)[0]) / 2e-5, rtol=1e-6)


def exact_power(X, rows, sigma2=2.0, weights=WEIGHTS):
    k, df = len(rows), np.count_nonzero(weights) - 3
    return stats.ncf.sf(stats.f.isf(0.05, k, df), k, df, noncentrality(X, rows, sigma2, weights))


def test_power_is_the_noncentral_f_tail():
    def power(X=X, rows=L, value=0):
        return hx.power(X, COEF, 2.0, rows, value, weights=WEIGHTS)

    close(power(), exact_power(X, L))
    close(power(rows=L[[1, 1]]), exact_power(X, L[1:]))
    close(power(X + np.array([0, 0, 0, 1e6])), exact_power(X, L), rtol=1e-8)
    close(power(value=L @ COEF), 0.05)
    assert np.isnan(power(rows=np.eye(4)[:2]))


def test_power_is_differentiable_in_the_design_and_the_weights():
    rng = np.random.default_rng(3)
    dX, dw = rng.normal(size=X.shape) * [0, 0, 0, 1], rng.normal(size=N) * (WEIGHTS > 0)
    slopes = jax.jit(jax.grad(lambda X, w: hx.power(X, COEF, 2.0, L, weights=w), (0, 1)))(
        X, WEIGHTS
    )
    up, down = (exact_power(X + h * dX, L, weights=WEIGHTS + h * dw) for h in (1e-4, -1e-4))
    close((slopes[0] * dX).sum() + slopes[1] @ dw, (up - down) / 2e-4, rtol=1e-5)


def test_sample_size_is_the_first_to_reach_the_power():
    def size(sigma2, value=0):
        return hx.sample_size(X, COEF, sigma2, L, value, power=0.9, weights=WEIGHTS)

    for sigma2 in (0.01, 2.0, 1e4):
        n = size(sigma2) - np.array([1, 0])
        ncp = noncentrality(X, L, sigma2) * n / (N - 1)
        short, enough = stats.ncf.sf(stats.f.isf(0.05, 2, n - 3), 2, n - 3, ncp)
        assert short < 0.9 <= enough
    assert size(2.0, L @ COEF) == np.inf


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hx.sample_fits(X, COEF[:3], 1, 10), ValueError, "coef must have shape"),
        (lambda: hx.sample_fits(X, COEF, 1, 0), ValueError, "reps must be at least 1"),
        (lambda: hx.sample_fits(X, np.ones((4, 4)), [1, 2], 1), ValueError, "do not broadcast"),
        (lambda: hx.sample_fits(hx.GaussianDesign(2, COV), COEF[:3], 1, 9), ValueError, "n must"),
        (lambda: hx.sample_fits(hx.GaussianDesign(9, MEAN), COEF, 1, 9), ValueError, "cov must"),
        (lambda: hx.power(X, COEF, 1, L, alpha=5), ValueError, "alpha must lie"),
        (lambda: hx.sample_size(X, COEF, 1, L, power=80), ValueError, "power must lie"),
        (lambda: hx.power(hx.GaussianDesign(9, COV), COEF[:3], 1, [1, 0, 0]), ValueError, "slopes"),
    ],
)
def test_bad_requests_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call()
