"""Every structure against a dense likelihood, on unbalanced designs with gaps and weights."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import hatrix as hx

N = 40
rng = np.random.default_rng(3)
X = hx.add_intercept(rng.normal(size=(N, 2)))
g, h, x = rng.choice(9, N, p=np.arange(1, 10) / 45), rng.integers(0, 4, N), rng.normal(2, 1, N)
time, weights = rng.permutation(70)[:N], rng.uniform(0.5, 2, N)
markers = rng.normal(size=(N, 15))
K, lag = markers @ markers.T / 15, np.abs(time[:, None] - time)
uneven = time / 2.5 + np.sin(time) / 10  # on no grid
scaled = np.outer(weights, weights) ** -0.5


def same(labels):
    return labels[:, None] == labels


def effects(labels, theta, Z=None):
    Z = np.ones((N, 1)) if Z is None else Z
    L = np.zeros((Z.shape[1],) * 2)
    L[np.tril_indices(len(L))] = theta
    return same(labels) * (Z @ L @ L.T @ Z.T)


def exponential(theta, lag):
    return jnp.exp(-lag * jnp.exp(theta[0]))


RE, own, slope = hx.RandomEffects, np.diag(1 / weights), hx.add_intercept(x)
STRUCTURES = {
    "intercept": (RE(g), 1, lambda t: own + effects(g, t)),
    "slopes": (RE(g, x), 3, lambda t: own + effects(g, t, slope)),
    "uncorrelated": (
        [RE(g), RE(g, x, intercept=False)],
        2,
        lambda t: own + effects(g, t[0]) + effects(g, t[1], x[:, None]),
    ),
    "nested and crossed": (
        [RE(h), RE(g // 3), RE(2 * g + (x > 2)), RE(g)],
        4,
        lambda t: own + sum(map(effects, (h, g // 3, 2 * g + (x > 2), g), t)),
    ),
    "ar1": (hx.AR1(time, h % 2), 1, lambda t: scaled * same(h % 2) * np.tanh(t) ** lag),
    "continuous": (
        hx.AR1(uneven),
        1,
        lambda t: scaled * (np.tanh(t) ** 2) ** np.abs(uneven[:, None] - uneven),
    ),
    "groups": (hx.UnequalVariances(h), 3, lambda t: own * np.exp(np.r_[0, t][h])),
    "log linear": (hx.UnequalVariances(log_linear=slope), 1, lambda t: own * np.exp(t * (x - 2))),
    "kinship": (hx.Kinship(K), 1, lambda t: own + t * t * K),
    "custom": (
        hx.CustomErrors(exponential, [-1.0], [lag]),
        1,
        lambda t: scaled * np.exp(-lag * np.exp(t - 2)),
    ),
}


def dense_loglik(V, y, restricted):
    keep = ~np.isnan(y)
    L = np.linalg.cholesky(V[keep][:, keep] + 1e-13 * np.eye(keep.sum()))
    white = np.linalg.solve(L, np.c_[X, y][keep])
    R, count = np.abs(np.diag(np.linalg.qr(white, "r"))), keep.sum() - 3 * restricted
    profile = -count / 2 * (np.log(2 * np.pi * R[-1] ** 2 / count) + 1)
    return profile - np.log(np.diag(L)).sum() - restricted * np.log(R[:-1]).sum()


def responses(name, count):
    rng, (_, k, V) = np.random.default_rng(0), STRUCTURES[name]
    factors = [np.linalg.cholesky(V(rng.uniform(0.1, 1.2, k))) for _ in range(count)]
    Y = np.array([L @ rng.normal(size=N) for L in factors])
    return np.where(rng.uniform(size=Y.shape) < 0.05, np.nan, Y)


def highest(name, y, restricted, starts=3):
    (_, k, V), rng = STRUCTURES[name], np.random.default_rng(1)
    return -min(
        optimize.minimize(lambda t: -dense_loglik(V(t), y, restricted), t, bounds=[(-7, 7)] * k).fun
        for t in rng.normal(size=(starts, k)) * (-1) ** np.arange(starts)[:, None]
    )


@pytest.mark.parametrize("name", STRUCTURES)
def test_no_higher_maximum(name):
    structure, restricted = STRUCTURES[name][0], len(name) % 2 == 0
    options = {"weights": weights, "nan_policy": "omit"}
    for y in responses(name, 3):
        fit = hx.gls(X, y, structure, "reml" if restricted else "ml", **options)
        assert fit.status in (0, hx.Status.BOUNDARY)
        ours = fit.loglik_reml if restricted else fit.loglik
        assert_allclose(ours, highest(name, y, restricted), atol=1e-4)
    at = {"covariance": structure, "parameters": fit.error_parameters, **options}
    ratio = fit.rss / fit.nobs / fit.sigma2
    expected = fit.loglik + fit.nobs * (np.log(ratio) + 1 - ratio) / 2
    assert_allclose(hx.loglik(fit.coef, fit.sigma2, X, y, **at), expected)


def test_predicted_effects():
    (terms, _, _), y = STRUCTURES["nested and crossed"], responses("nested and crossed", 4)
    for response in y:
        model = hx.gls(X, response, terms, weights=weights, nan_policy="omit")
        found, keep = model.error_parameters, ~np.isnan(response)
        G = sum(c * same(t.groups) for c, t in zip(found["random_cov"], terms, strict=True))
        V, left = G + found["sigma2"] * own, response - model.predict(X)
        added = G[:, keep] @ np.linalg.solve(V[keep][:, keep], left[keep])
        assert_allclose(model.predict(X, random_effects=terms), model.predict(X) + added, 1e-8)
    unseen = [RE(h + 100), None, None, None]
    assert_allclose(model.predict(X, random_effects=unseen), model.predict(X))


def test_loglik_and_score_at_given_parameters():
    y, coef = np.nan_to_num(responses("slopes", 1)[0]), np.array([0.1, 0.2, 0.3])
    psi = np.array([[1.0, 0.5], [0.5, 0.25]])  # singular
    V = 2 * own + same(g) * (slope @ psi @ slope.T)
    inverse, at = np.linalg.inv(V), {"covariance": RE(g, x), "parameters": {"random_cov": [psi]}}
    pull = inverse @ (y - X @ coef)
    expected = -(np.linalg.slogdet(2 * np.pi * V)[1] + pull @ V @ pull) / 2
    assert_allclose(hx.loglik(coef, 2, X, y, weights=weights, **at), expected)
    assert_allclose(hx.loglik(coef, 2, X, y, covariance=V / 2), expected)
    d_coef, d_sigma2, d_parameters = hx.score(coef, 2, X, y, weights=weights, **at)
    change = (np.outer(pull, pull) - inverse) / 2
    assert_allclose([*d_coef, d_sigma2], [*(X.T @ pull), np.sum(change * own)])
    assert_allclose(d_parameters["random_cov"][0], slope.T @ (same(g) * change) @ slope, 1e-6)
