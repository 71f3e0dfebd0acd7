import numpy as np
import pytest
from oracles import check_derivatives, close, exact_fit, realistic

import hatrix as hx


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    G = rng.integers(0, 3, (12, 40)).astype(np.int8)
    X, _ = realistic(0, (), 40, 3)
    X[:, 2], G[1], G[2] = G[0], 2, 0
    Y = rng.normal(size=(3, 40)) + 100
    Y[1] += 1e6 * G[5]
    return G, Y, X


def test_each_pair_is_a_separate_fit(study):
    G, Y, X = study
    scan = hx.ols_scan(G, Y, X)
    designs = np.concatenate([np.broadcast_to(X, (12, 40, 3)), G[..., None]], -1)
    expected = hx.ols(designs, Y[:, None]).contrast([0, 0, 0, 1])
    close(scan, [field[..., 0] for field in expected], 1e-8)
    assert (scan.estimable == (np.arange(12) > 2)).all()


def test_hard_candidates(study):
    _, Y, X = study
    rng = np.random.default_rng(1)
    G = np.stack([1.7e9 + np.arange(40.0), X[:, 1] * (1 + 1e-8 * rng.normal(size=40))])
    scan = hx.ols_scan(G, Y[0], X)
    for j, candidate in enumerate(G):
        coef, stderr, _ = exact_fit(np.column_stack([X, candidate]), Y[0])
        close([scan.estimate[j], scan.stderr[j]], [coef[-1], stderr[-1]], 1e-11)


def test_a_nan_spoils_only_its_own_pairs(study):
    G, Y, X = (a.astype(float) for a in study)
    expected = hx.ols_scan(G, Y, X).pvalue
    G[0, 0] = G[4, 3] = Y[2, 0] = expected[:, 4] = expected[2] = np.nan
    close(hx.ols_scan(G, Y, X).pvalue, expected)


def test_threshold(study):
    scan, hits = hx.ols_scan(*study), hx.ols_scan(*study, max_pvalue=0.3)
    where = np.nonzero(scan.pvalue <= 0.3)
    close(hits, [*where, *(field[where] for field in scan[:-1])])


def test_derivatives():
    rng = np.random.default_rng(2)
    point = rng.normal(size=(3, 9)), rng.normal(size=(2, 9)), rng.normal(size=(9, 2))
    check_derivatives(lambda *a: hx.ols_scan(*a)[:3], *point)


def test_errors(study):
    G, Y, X = study
    with pytest.raises(ValueError, match=r"candidates must have shape \(m, 40\)"):
        hx.ols_scan(G.T, Y, X)
    with pytest.raises(MemoryError, match="max_pvalue"):
        hx.ols_scan(np.broadcast_to(G[0], (10**7, 40)), np.broadcast_to(Y[0], (10**6, 40)), X)
