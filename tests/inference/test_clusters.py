import jax
import numpy as np
import pandas as pd
import pytest
import reference
from oracles import BASE_X, BASE_Y, close, on_numpy

import hatrix as hx

UNDEFINED = hx.Status.COVARIANCE_UNDEFINED


def textbook(X, y, g, L, w=None):
    """CR2 by n×n matrices: the errors and df of the rows of L, then their joint F and its df."""
    w = np.ones(len(y)) if w is None else w
    keep = (w > 0) & ~np.isnan(y)
    X, y, g = (X * np.sqrt(w)[:, None])[keep], (y * np.sqrt(w))[keep], g[keep]
    inverse = np.linalg.pinv(X)
    M, L, q = np.eye(len(y)) - X @ inverse, np.array(L, float), len(L)
    pulls = []
    for label in np.unique(g):
        own = g == label
        values, vectors = np.linalg.eigh(M[np.ix_(own, own)])
        A = vectors * np.where(values > 1e-11, np.abs(values) + 1e-300, np.inf) ** -0.5 @ vectors.T
        pulls.append((L @ inverse)[:, own] @ A @ M[own])
    pulls = np.array(pulls)
    V = (pulls @ y).T @ (pulls @ y)

    def eta(pulls):
        white = np.linalg.inv(np.linalg.cholesky(np.einsum("isn,itn->st", pulls, pulls))) @ pulls
        P, k = np.einsum("isn,jtn->ijst", white, white), pulls.shape[1]
        return k * (k + 1) / (np.sum(P * P.mT) + np.sum(np.trace(P, axis1=2, axis2=3) ** 2))

    gap, df = L @ inverse @ y, eta(pulls) - q + 1
    F = gap @ np.linalg.solve(V, gap) * df / eta(pulls) / q
    return [np.sqrt(np.diag(V)), np.array([eta(pulls[:, [k]]) for k in range(q)]), F, df]


def results(fit, L):
    t, f = fit.contrast(L), fit.f_test(L)
    return [t.stderr, t.df, f.fvalue, f.df_den]


def agree(ours, theirs, rtol=1e-8):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol)


def sample(sizes, p, seed=0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = hx.add_intercept(rng.normal(size=(len(g), p - 1)) + rng.normal(size=(len(sizes), 1))[g])
    return X, rng.normal(size=len(g)) + rng.normal(size=len(sizes))[g], g, rng


@pytest.mark.parametrize("name", ["grunfeld_clusters", "grunfeld_fixed_effects"])
def test_against_clubsandwich(name):
    case = reference._json("errors", f"{name}.json")
    d = reference._csv(reference.ROOT / "errors" / case["data"])
    X = hx.add_intercept(d[["value", "capital"]])
    shown = slice(3 - len(case["columns"]), 3)
    if "omit" in case:
        X = np.hstack([X, *(pd.get_dummies(d[f], drop_first=True) for f in case["factors"])])
    fit, two, one = hx.ols(X, d.inv, clusters=d.firm), case["cr2"], case["cr1"]
    agree([a[shown] for a in (fit.stderr, fit.df, fit.pvalue)], [two[k] for k in ("se", "df", "p")])
    joint = [two["joint"][k] for k in ("f", "df_resid", "p")]
    test, table = fit.f_test(np.eye(X.shape[1])[1:3]), hx.anova(fit, {"both": [1, 2]})
    for found in (test, table):
        agree([found.fvalue, found.df_den, found.pvalue], joint)
    assert fit.num_clusters == 10
    assert all("10 clusters" in repr(a) for a in (fit, table))
    assert f"{joint[1]:.4g}" in repr(table)
    old = hx.ols(X, d.inv, cov="cluster", clusters=d.firm)
    agree(
        [old.stderr[shown], old.df[shown], old.pvalue[shown]], [one[k] for k in ("se", "df", "p")]
    )
    if "omit" in case:
        assert fit.status == UNDEFINED
        assert np.isnan([fit.stderr[0], *fit.stderr[3:12], fit.fvalue]).all()
    else:
        agree([fit.fvalue, fit.df_den, fit.f_pvalue], joint)
        both = hx.ols(X, d.inv, cov="cluster", clusters=[d.firm, d.year])
        agree([both.stderr, both.df], [case["two_way_se"], 9])


@pytest.mark.parametrize(
    ("sizes", "p"), [([1, 1, 2, 2, 3, 9, 40, 5, 1, 2], 4), ([2, 30, 4, 5, 3, 20], 8), ([2] * 30, 3)]
)
def test_unequal_clusters_with_weights_gaps_and_shared_designs(sizes, p):
    X, y, g, rng = sample(sizes, p)
    w, L = rng.uniform(0.1, 5, len(y)) * (np.arange(len(y)) != 3), rng.normal(size=(2, p))
    Y = np.stack([y, y[::-1]])
    shared = hx.ols(X, Y, weights=w, clusters=g)
    agree(results(shared[1], L), textbook(X, Y[1], g, L, w))
    Y[1, :5] = np.nan
    labels = np.stack([g, np.roll(g, 1) + 100])
    own = hx.ols(X, Y, weights=w, clusters=labels, nan_policy="omit")
    for k in range(2):
        agree(results(own[k], L), textbook(X, Y[k], labels[k], L, w))


@pytest.mark.parametrize("p", [3, 6])
def test_two_clusters_of_leverage_near_one(p):
    X, y, g, _ = sample([6] * 8, p)
    X[np.argmax(g == 0), 1], X[np.argmax(g == 1), 2] = 3e4, -2e4
    L = np.eye(p)[1:3]
    agree(results(hx.ols(X, y, clusters=g), L)[:2], textbook(X, y, g, L)[:2], 1e-5)


def test_a_bad_model_leaves_the_others_alone():
    X, y, g, _ = sample([5] * 8, 3)
    designs = np.stack([X, X * np.nan, X[:, [0, 1, 1]]])
    fit = hx.ols(designs, y, clusters=g)
    agree([fit.stderr[0], fit.df[0]], textbook(X, y, g, np.eye(3))[:2])
    agree([fit.stderr[2, :2], fit.df[2, :2]], textbook(X[:, :2], y, g, np.eye(2))[:2])
    assert np.isnan(fit.pvalue[1]).all()


def test_half_a_million_pairs():
    y = np.random.default_rng(0).normal(size=(500_000, 2))
    fit = hx.ols(np.ones((y.size, 1)), y.ravel(), clusters=np.arange(y.size) // 2)
    agree([fit.stderr, fit.df], [y.mean(1).std(ddof=1) / len(y) ** 0.5, len(y) - 1])


@pytest.mark.parametrize("sizes", [[10] * 6, [3, 4, 5, 6, 8, 10, 12, 15, 20, 40]])
def test_the_default_tests_hold_their_size(sizes):
    rng, g = np.random.default_rng(1), np.repeat(np.arange(len(sizes)), sizes)

    def draw():
        return rng.normal(size=(3000, len(g))) + rng.normal(size=(3000, len(sizes)))[:, g]

    X = np.stack(np.broadcast_arrays(1.0, draw(), g % 2), -1)
    fit = hx.ols(X, draw(), clusters=g)
    rates = np.mean([*(fit.pvalue.T[1:] < 0.05), fit.f_pvalue < 0.05], 1)
    assert (rates < 0.075).all()
    assert (rates > 0.005).all()


def test_transformations_with_traced_labels():
    X, y, g, rng = sample([4, 5, 6, 3, 7], 2)
    X = np.column_stack([X, g == 0])
    w, step = rng.uniform(0.5, 2, len(y)), rng.normal(size=len(y))

    def logp(x, g):
        design = X * [1, 0, 1] + x[:, None] * np.array([0, 1, 0])
        return hx.ols(design, y, weights=w, clusters=g).log_pvalue[1]

    labels = np.stack([g, np.where(g == 4, 3, g)]) * 7.5
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(logp), (None, 0)))(X[:, 1], labels)
    for value, slope, own in zip(values, slopes, labels, strict=True):
        ahead, behind = (logp(X[:, 1] + h * step, own) for h in (1e-5, -1e-5))
        agree([value, slope @ step], [logp(X[:, 1], own), (ahead - behind) / 2e-5], 1e-6)


def test_inside_a_study():
    X, _, g, _ = sample([5] * 6, 2)

    def replicate(key):
        y = jax.random.normal(key, g.shape)
        return y, hx.ols(X, y, clusters=g).pvalue

    Y, found = hx.simulate(replicate, 4)
    agree([found], [hx.ols(X, Y, clusters=g).pvalue])


OPTIONS = [
    {"cov": "HC3"},
    {"cov": "HAC", "lags": 2},
    {"clusters": np.arange(45) // 3},
    {"cov": "cluster", "clusters": (np.arange(45) // 4, np.arange(45) % 5)},
]


def cut(options, rows):
    return jax.tree.map(lambda a: a[rows] if isinstance(a, np.ndarray) else a, options)


@pytest.mark.parametrize("p", [2, 5])
@pytest.mark.parametrize("options", OPTIONS)
def test_windows_and_groups_equal_separate_fits(options, p):
    X, y, _, rng = sample([45], p)
    y[22] = np.nan
    options = options | {"weights": rng.uniform(0.5, 2, 45), "nan_policy": "omit"}
    groups = np.arange(45) >= 15
    rolling, expanding = (hx.ols_rolling(X, y, size, **options) for size in (20, None))
    grouped = hx.ols_groups(X, y, groups, **options)
    pairs = [(rolling[i], slice(i - 19, i + 1)) for i in (19, 30, 44)]
    pairs += [(expanding[25], slice(26)), (grouped[0], ~groups), (grouped[1], groups)]
    for fit, rows in pairs:
        names = "stderr", "df", "pvalue", "f_pvalue", "status"
        with on_numpy():
            alone = hx.ols(X[rows], y[rows], **cut(options, rows))
            expected = [getattr(alone, name) for name in names]
        agree([getattr(fit, name) for name in names], expected)
        assert fit.num_clusters == alone.num_clusters
    assert np.isnan(rolling.stderr[:19]).all()


def test_few_clusters_have_few_df():
    fit = hx.ols(BASE_X, BASE_Y, cov="cluster", clusters=[0, 0, 1, 1, 2, 2])
    close(fit.pvalue[1], 0.0121477, 1e-5)


@pytest.mark.parametrize("cov", ["CR2", "cluster"])
@pytest.mark.parametrize(("shift", "dtype"), [(0, float), (1e9, float), (1e3, np.float32)])
def test_arms_clustered_by_arm_have_no_variance(cov, shift, dtype):
    arm = np.arange(6) // 3
    y = (np.array([1, 2, 6, 2, 3, 7]) * 0.7 + shift).astype(dtype)
    fit = hx.ols(hx.add_intercept(arm).astype(dtype), y, cov=cov, clusters=arm)
    assert fit.status == UNDEFINED
    assert np.isnan([*fit.stderr, *fit.conf_int()[0], fit.fvalue]).all()


@pytest.mark.parametrize("cov", ["CR2", "cluster"])
def test_no_joint_test_of_more_restrictions_than_clusters(cov):
    X, y, g, _ = sample([12] * 3, 5)
    fit = hx.ols(X, y, cov=cov, clusters=g)
    assert np.isfinite(fit.pvalue).all()
    assert np.isnan([fit.fvalue, fit.f_test(np.eye(5)[:4]).pvalue]).all()


@pytest.mark.parametrize("options", [{"cov": "HC3"}, {"clusters": np.arange(9)}])
@pytest.mark.parametrize("huge", [1e4, 999_999_999, 1e13, 1e30])
@pytest.mark.parametrize("order", [1, -1])
def test_one_huge_residual_rounds_no_other_variance_away(options, huge, order):
    X = hx.add_intercept(np.eye(3)[np.arange(9) // 3, 1:])[::order]
    fit = hx.ols(X, np.array([1, 2, 3, 4, 6, 8, 5, 6, huge])[::order], **options)
    exact = np.array([0.5, 2.5]) ** 0.5 * (1 if "cov" in options else (2 / 3) ** 0.5)
    lost = np.isnan(fit.stderr[:2])
    close(fit.stderr[:2][~lost], exact[~lost], 1e-4)
    assert fit.status == UNDEFINED * lost.any()
    assert huge > 1e9 or not lost.any()


@pytest.mark.parametrize("row", [0, 77])
def test_an_outlying_x_in_float32(row):
    x, y = np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32)
    x[row] = 9999
    X = hx.add_intercept(x.astype(float))
    inverse = np.linalg.pinv(X)
    left = (y - X @ inverse @ y) / (1 - np.sum(X * inverse.T, 1))
    close(hx.ols(hx.add_intercept(x), y, cov="HC3").stderr, (inverse**2 @ left**2) ** 0.5, 1e-4)


def test_doubtful_clusters_are_refused():
    g = np.arange(6) // 2
    with pytest.raises(ValueError, match='two ways need cov="cluster"'):
        hx.ols(BASE_X, BASE_Y, clusters=(g, g % 2))
    with pytest.raises(ValueError, match="Pass a tuple"):
        hx.ols(BASE_X, [BASE_Y, BASE_Y], cov="cluster", clusters=[g, g % 2])
    with pytest.raises(ValueError, match="one or two"):
        hx.ols(BASE_X, BASE_Y, cov="cluster", clusters=(g, g, g))
    with pytest.raises(ValueError, match="indexes"):
        hx.ols(pd.DataFrame(BASE_X), BASE_Y, cov="cluster", clusters=(g, pd.Series(g)[::-1]))


def test_a_shared_design_keeps_every_digit_under_jit():
    rng = np.random.default_rng(0)
    X, Y = hx.add_intercept(rng.normal(size=23)), rng.normal(size=(2, 23))

    def read(Y):
        fit = hx.ols(X, Y, cov="HC1")
        return fit.stderr, fit.adj_r2, fit.bic

    stderr, adj_r2, bic = jax.jit(read)(Y)
    inverse = np.linalg.pinv(X)
    squares = (Y - Y @ inverse.T @ X.T) ** 2
    close(stderr, np.sqrt(squares @ inverse.T**2 * 23 / 21), 1e-11)
    close(adj_r2, 1 - squares.sum(1) / 21 / Y.var(1, ddof=1), 1e-11)
    close(bic, 23 * (np.log(2 * np.pi * squares.mean(1)) + 1) + 3 * np.log(23), 1e-11)
