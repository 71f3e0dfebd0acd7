import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import BASE_Y, close, exact_fit, realistic

import hatrix as hx
from hatrix._fitting import scan as module
from hatrix._layouts.digits import times_digits, to_digits


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    G = rng.integers(0, 3, (12, 40)).astype(np.int8)
    X, _ = realistic(0, (), 40, 3)
    X[:, 2], G[1], G[2] = G[0], 2, 0
    Y = rng.normal(size=(3, 40)) + 100
    Y[1] += 1e6 * G[5]
    return G, Y, X


def fields(tests):
    return [tests.estimate, tests.stderr, tests.tvalue, tests.pvalue, tests.log_pvalue, tests.df]


def separately(G, Y, X, interaction=None, **options):
    """A design for each candidate."""
    G = np.ma.filled(G.astype(float), np.nan)
    added = [G] if interaction is None else [interaction + np.zeros(G.shape), G, G * interaction]
    designs = np.concatenate([np.broadcast_to(X, (len(G), *X.shape)), np.stack(added, -1)], -1)
    options = {k: v[:, None] if np.ndim(v) == 2 else v for k, v in options.items()}
    tests = hx.ols(designs, Y[:, None], **options).contrast(np.eye(designs.shape[-1])[-1])
    return [field[..., 0] for field in fields(tests)]


def test_each_pair_is_a_separate_fit(study):
    scan = hx.ols_scan(*study)
    close(fields(scan), separately(*study), 1e-8)
    assert (scan.estimable == (np.arange(12) > 2)).all()
    assert (scan.status == ~scan.estimable * hx.Status.RANK_DEFICIENT).all()
    assert scan.shape == (3, 12)
    close(fields(scan[1, 4:]), [field[1, 4:] for field in fields(scan)])
    G, Y, X = study
    close(hx.ols_scan(G, Y.T, X, axis=0), scan)
    assert hx.ols_scan(G[:0], Y, X).pvalue.shape == (3, 0)


@pytest.mark.parametrize("seed", range(16))
def test_row_options_and_interactions(study, seed):
    rng = np.random.default_rng(seed)
    G, Y, X = (a.copy() for a in study)
    Y[1], Y[2] = Y[0, ::-1] + 30 * G[5], 7
    gaps = rng.random(G.shape) < 0.1
    gaps[6], gaps[7, 4:], gaps[8, 1:], gaps[9] = True, True, G[0, 1:] > 0, False
    G = np.ma.array(G, mask=gaps) if seed % 2 else np.where(gaps, np.nan, G)
    options = {"nan_policy": "omit" if seed < 12 else "propagate"}
    if seed & 2:
        options["weights"] = rng.integers(0, 9, Y.shape[seed // 8 :]) / 2
        options["offset"] = rng.normal(size=40)
    if seed & 4:
        options["interaction"] = X[:, 1] if seed & 1 else 50 + rng.normal(size=40)
    if seed % 3 == 1:
        Y[0, 3] = np.nan
    if seed % 5 == 4 and seed < 12:
        X[5, 1] = np.nan
    X = X[:, 1:] if seed % 7 == 3 else X
    close(fields(hx.ols_scan(G, Y, X, **options)), separately(G, Y, X, **options), 1e-7, 1e-10)


def test_hard_candidates(study):
    _, Y, X = study
    rng = np.random.default_rng(1)
    G = np.stack([1.7e9 + np.arange(40.0), X[:, 1] * (1 + 1e-8 * rng.normal(size=40))])
    G = np.concatenate([G, np.multiply.outer([1e-200, 1e200], rng.normal(size=40))])
    scan = hx.ols_scan(G, Y[0], X)
    for j, candidate in enumerate(G[:2]):
        coef, stderr, _ = exact_fit(np.column_stack([X, candidate]), Y[0])
        close([scan.estimate[j], scan.stderr[j]], [coef[-1], stderr[-1]], 1e-11)
    close(scan.tvalue[2:], hx.ols_scan(1e200 * G[2:3], Y[0], X).tvalue.repeat(2))


def test_a_nan_spoils_only_its_own_pairs(study):
    G, Y, X = (a.astype(float) for a in study)
    expected = hx.ols_scan(G, Y, X).pvalue.copy()
    G[0, 0] = G[4, 3] = Y[0, 0] = expected[:, 4] = expected[0] = np.nan
    scan = hx.ols_scan(G, Y, X)
    close(scan.pvalue, expected)
    assert (scan.status[:, 4] == hx.Status.NON_FINITE).all()


def test_threshold_and_blocks(study, monkeypatch):
    G, Y, X = study
    G = np.tile(G, (6, 1))
    scan = hx.ols_scan(G, Y, X)
    monkeypatch.setattr(module, "PAIRS", 1)
    monkeypatch.setattr(module, "COLUMNS", 2)
    close(hx.ols_scan(G, Y, X), scan, 1e-8)
    hits, where = hx.ols_scan(G, Y, X, max_pvalue=0.3), np.nonzero(scan.pvalue <= 0.3)
    close([hits.response, hits.candidate], where)
    close(fields(hits), fields(scan[where]), 1e-8)
    assert (hits[:2].untested == 3 * (np.arange(72) % 12 < 3)).all()


def test_a_threshold_hides_no_gap():
    given = [[0, 1, 2, 3, np.nan, 5]], BASE_Y, np.ones((6, 1))
    for options in ({"max_pvalue": 0.5}, {"nan_policy": "raise"}):
        with pytest.raises(ValueError, match="nan_policy"):
            hx.ols_scan(*given, **options)
    hits = hx.ols_scan(*given, max_pvalue=0.5, nan_policy="omit")
    close([hits.estimate, hits.pvalue], [1.1756757, 0.0179107], 1e-5)


def test_float32_with_many_rows():
    rng, n = np.random.default_rng(3), 500_000
    X = np.column_stack([np.ones(n), rng.integers(0, 2, n), rng.integers(40, 70, n)]).astype("f4")
    Y = (X @ [163, 13, -0.1] + 6 * rng.normal(size=(2, n))).astype("f4")
    G = rng.integers(0, 3, (8, n), np.int8)
    scan = hx.ols_scan(G, Y, X)
    assert scan.tvalue.dtype == np.float32
    close(scan.tvalue, hx.ols_scan(G, Y.astype(float), X.astype(float)).tvalue, 1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, bool])
def test_products_of_bytes_are_exact(dtype):
    rng, n = np.random.default_rng(6), 70_000
    G = rng.integers(0, 256, (2, n), np.uint8)
    G[0], G[0, 0] = 128, 127  # as int8, and with the first column, the largest sums that there are
    G = G > 127 if dtype is bool else G.view(dtype)
    table = np.stack([np.full(n, -1.0078125), 1e-200 * rng.lognormal(0, 3, n), np.zeros(n)], -1)
    found = jax.jit(lambda G, a: times_digits(G, G[:, :1], to_digits(a[None])))(G, table)
    expected = [[math.fsum((1.0 * g - g[0]) * column) for column in table.T] for g in G]
    close(found, np.array(expected), 1e-12, 0)


def test_under_jit_and_vmap(study):
    G, Y, X = study
    G = np.where(np.random.default_rng(4).random(G.shape) < 0.1, np.nan, G)
    scan = jax.jit(jax.vmap(lambda G, y: hx.ols_scan(G, y, X, nan_policy="omit"), (None, 0)))
    close(scan(G, Y)[:, 3:], hx.ols_scan(G, Y, X, nan_policy="omit")[:, 3:], 1e-8)


def plainly(G, Y, X, weights, z=None):
    """Estimates, errors and t from the normal equations, for JAX to differentiate."""

    def pair(g, y, w):
        w, g = jnp.where(jnp.isnan(g), 0, w), jnp.where(jnp.isnan(g), 0, g)
        design = jnp.column_stack([X, g] if z is None else [X, z, g, g * z])
        inverse = jnp.linalg.inv(design.T * w @ design)
        coef = inverse @ (w * y @ design)
        variance = w @ (y - design @ coef) ** 2 / ((w > 0).sum() - len(coef))
        error = jnp.sqrt(variance * inverse[-1, -1])
        return jnp.stack([coef[-1], error, coef[-1] / error])

    each = Y, jnp.broadcast_to(weights, Y.shape)
    return jax.lax.map(lambda own: jax.lax.map(lambda g: pair(g, *own), G), each)


def scanned(G, Y, X, weights, z=None):
    scan = hx.ols_scan(G, Y, X, weights=weights, interaction=z, nan_policy="omit")
    return jnp.stack([scan.estimate, scan.stderr, scan.tvalue], -1)


@pytest.mark.parametrize("interaction", [False, True])
def test_derivatives(interaction):
    """The inner derivative leaves X alone, and the outer one moves its intercept."""
    rng = np.random.default_rng(2)
    G, Y, X = 3 + rng.normal(size=(3, 12)), rng.normal(size=(2, 12)), rng.normal(size=(12, 2))
    weights = 1 + rng.random(Y.shape if interaction else 12)
    G[0, 1], X[:, 0], weights[..., 2] = np.nan, 1, 0
    point = G, Y, X, weights, *[5 + rng.normal(size=12)] * interaction
    direction, mixture = tuple(rng.normal(size=a.shape) for a in point), rng.normal(size=(2, 3, 3))

    def derivatives(tests):
        def inner(*point):
            return tests(*point), jax.grad(lambda *a: jnp.vdot(tests(*a), mixture), (0, 1))(*point)

        return jax.jit(lambda: jax.jvp(inner, point, direction))()

    close(derivatives(scanned), derivatives(plainly), 1e-8, 1e-10)


def test_derivatives_of_hard_pairs():
    rng = np.random.default_rng(5)
    X, Y = hx.add_intercept(rng.normal(size=20)), rng.normal(size=(3, 20))
    G = np.stack([1e7 + np.arange(20.0), X[:, 1] + 1e-7 * Y[2, ::-1], 1e100 * Y[2], np.ones(20)])
    Y[1], Y[2] = Y[1] + 1e5 * Y[2], np.nan
    point, direction = (G, Y, X), tuple(1e-7 * rng.normal(size=a.shape) for a in (G, Y, X))

    def fitted(G, Y, X):
        fit = hx.ols(jnp.dstack([jnp.broadcast_to(X, (4, 20, 2)), G]), Y[:, None])
        return jnp.stack([fit.coef, fit.stderr, fit.tvalue], -1)[:, :, -1]

    expected = jax.jvp(fitted, point, direction)[1]
    found, backward = jax.vjp(lambda *a: scanned(*a, None), *point)
    assert all(np.isfinite(a).all() for a in backward(np.isfinite(found) * 1.0))
    found = jax.jvp(lambda *a: scanned(*a, None), point, direction)[1]
    close(found[:2, :3], expected[:2, :3], 1e-5, 0)


def test_errors(study):
    G, Y, X = study
    with pytest.raises(ValueError, match=r"candidates must have shape \(m, 40\)"):
        hx.ols_scan(G.T, Y, X)
    with pytest.raises(ValueError, match=r"interaction must have shape \(40,\)"):
        hx.ols_scan(G, Y, X, interaction=X)
    with pytest.raises(MemoryError, match="max_pvalue"):
        hx.ols_scan(np.broadcast_to(G[0], (10**7, 40)), np.broadcast_to(Y[0], (10**6, 40)), X)
