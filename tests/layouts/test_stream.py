import pickle

import jax
import numpy as np
import pytest
from oracles import BASE_X, BASE_Y, close, exact_fit, realistic, same_fit
from reference import digits, nist_limits, nist_names, nist_regression

import hatrix as hx


def split(edges, *arrays):
    return list(zip(*(np.split(a, edges) for a in arrays), strict=True))


@pytest.mark.parametrize("rank", [4, 3])
def test_chunks_of_any_size_merge_in_any_order(rank):
    X, y = realistic(0, (), 20_000, 4, rank)
    w = np.random.default_rng(0).uniform(0, 2, len(y))
    y[5] = np.nan
    chunks = split([0, 1, 3, 700, 700, 15_000], X, y, w)
    whole = hx.ols(X, y, weights=w, nan_policy="omit")
    same_fit(hx.ols_stream(iter(chunks), nan_policy="omit"), whole)
    a, b, c = (hx.partial_fit(chunks[i::3], nan_policy="omit") for i in range(3))
    same_fit(c.merge(pickle.loads(pickle.dumps(a))).merge(b).fit(), whole)
    assert hx.ols_stream(chunks).status == hx.Status.NON_FINITE


def test_a_long_stream_keeps_its_rank_and_may_reuse_its_buffer():
    rng, X, y = np.random.default_rng(1), np.ones((50_000, 4)), np.empty(50_000)

    def chunks():
        for _ in range(40):
            X[:, 1] = rng.random(len(y)) < 0.3
            X[:, 2], X[:, 3] = 1 - X[:, 1], 0.1
            y[:] = 2 * X[:, 1] + 0.1
            yield X, y

    fit = hx.ols_stream(chunks())
    assert (fit.nobs, fit.status) == (2_000_000, hx.Status.RANK_DEFICIENT | hx.Status.PERFECT_FIT)
    close(fit.coef, np.array([0.1, 2, 0, 0]), 1e-13)


@pytest.mark.parametrize("weighted", [False, True])
def test_long_streams_with_easy_hard_and_bad_blocks(monkeypatch, weighted):
    monkeypatch.setattr("hatrix._layouts.stream.tile_bytes", lambda: 100_000)
    X, y = realistic(3, (), 30_000, 4)
    w = np.random.default_rng(3).uniform(0, 2, len(y)) if weighted else None
    X[:, 1] += 1.7e9
    X[5000:9000, 3] = X[5000:9000, 2] + 1e-7 * X[5000:9000, 3]
    X[12_000:14_000, 2] = 0
    same_fit(hx.ols_stream([(X, y, w)]), hx.ols(X, y, weights=w))
    y[20_000] = np.inf
    assert hx.ols_stream([(X, y, w)]).status == hx.Status.NON_FINITE


def test_timestamps():
    rng = np.random.default_rng(2)
    X = np.column_stack(
        [rng.normal(size=200), 1.7e9 + np.arange(200), np.ones(200), rng.random(200)]
    )
    y = 1e6 + X[:, 0] + rng.normal(size=200)
    coef, stderr, _ = exact_fit(X, y)
    fit = hx.ols_stream(split([3, 50], X, y))
    assert min(digits(fit.coef, coef), digits(fit.stderr, stderr)) >= 12


@pytest.mark.parametrize("name", nist_names("regression"))
def test_about_as_accurate_as_householder(name):
    case, X, y = nist_regression(name)
    Q, R = np.linalg.qr(X)
    # Digits beyond the limit of the rounded data are luck.
    householder = min(digits(np.linalg.solve(R, Q.T @ y), case["coef"]), nist_limits(name)[0])
    assert digits(hx.ols_stream(split([2, 9], X, y)).coef, case["coef"]) >= min(householder - 1, 12)


def test_many_responses():
    Y = np.stack([BASE_Y, BASE_Y[::-1]])
    same_fit(hx.ols_stream([(BASE_X[:2], Y[:, :2]), (BASE_X[2:], Y[:, 2:])]), hx.ols(BASE_X, Y))


def test_gradient():
    gradient = jax.grad(lambda y: hx.ols_stream([(BASE_X[:2], y[:2]), (BASE_X[2:], y[2:])]).coef[1])
    close(gradient(BASE_Y), np.linalg.pinv(BASE_X)[1])


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "empty"),
        ((BASE_X, BASE_Y), r"pass \[\(X, y\)\]"),
        ([(BASE_X, BASE_Y), (BASE_X[:, :1], BASE_Y)], "Chunk 1 has width 1, but the first has 2"),
        ([(BASE_X, BASE_Y), (BASE_X, BASE_Y[1:])], "Chunk 1: X has 6 rows"),
    ],
)
def test_bad_chunks(chunks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hx.ols_stream(chunks)
