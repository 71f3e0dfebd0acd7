"""The bootstrap-t, against refitting with statsmodels and by its error rates."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from oracles import close

import hatrix as hx
from hatrix._distributions.draws import read_seed
from hatrix._execution import Operand
from hatrix._resampling import shuffles, wild

_rng = np.random.default_rng(0)
X = hx.add_intercept(_rng.normal(size=(42, 2)))
Y = _rng.normal(size=42) * (1 + np.abs(X[:, 2]))


@pytest.mark.parametrize(("count", "k"), [(42, 1), (14, 2), (6, 1), (7, 2)])
def test_the_test_equals_refitting_each_resample(count, k):
    g, L, value = np.arange(42) % count, np.eye(3)[3 - k :], np.full(k, 0.1)

    def F(y):
        fit = sm.OLS(y, X).fit(cov_type="cluster", cov_kwds={"groups": g})
        return fit.params[-k:] @ np.linalg.solve(fit.cov_params()[-k:, -k:], fit.params[-k:]) / k

    y = Y - X @ L.T @ value
    residuals, (thirds, weights) = (
        [sm.OLS(y, X[:, :-k]).fit().resid],
        wild.tables(read_seed(0), range(59), count).value,
    )
    if count <= 12:
        weights = np.sign(thirds) * np.sqrt(np.abs(thirds, dtype=float) / 2)
        without = np.array([np.linalg.lstsq(X[g != j], y[g != j])[0] for j in range(count)])
        residuals.append(y - (X * without[g]).sum(1))
        assert len(np.unique(weights)) == 6
    reached = max(sum(F(v[g] * e) >= F(y) * (1 - 1e-9) for v in weights) for e in residuals)
    test = hx.bootstrap_test(X, Y, L, 59, None if count == 42 else g, value=value)
    close((test.statistic ** (3 - k), test.pvalue), (F(y), (reached + 1) / 60))


def test_the_pairs_interval_equals_refitting_each_resample():

    counts = shuffles.table(shuffles.counts, read_seed(0), range(39), Operand(np.arange(42))).value
    fit, rows = sm.OLS(Y, X).fit(cov_type="HC0"), [np.repeat(np.arange(42), c) for c in counts]
    again = [sm.OLS(Y[r], X[r]).fit(cov_type="HC0") for r in rows]
    half = np.sort([abs(f.params - fit.params) / f.bse for f in again], 0)[37] * fit.bse
    close(hx.bootstrap(X, Y, 39).conf_int(), (fit.params - half, fit.params + half))


@pytest.mark.parametrize("sizes", [[8] * 6, [2, 3, 5, 8, 12, 30], [3, 9] * 5])
@pytest.mark.parametrize("treated", [True, False])
def test_few_clusters_reject_few_true_nulls(sizes, treated):
    rng, g, models = np.random.default_rng(1), np.repeat(np.arange(len(sizes)), sizes), 1500

    def clustered():
        return rng.normal(size=(models, len(sizes)))[:, g] + rng.normal(size=(models, len(g)))

    design, y = hx.add_intercept(g % 2 if treated else clustered()[..., None]), clustered()
    assert 0.02 < np.mean(hx.bootstrap_test(design, y, [0, 1], 99, g).pvalue <= 0.05) <= 0.075
    lower, upper = hx.bootstrap(design, y, 99, method="wild", clusters=g).conf_int()
    assert 0.925 <= np.mean((lower[:, 1] < 0) & (upper[:, 1] > 0)) < 0.99


def test_what_one_cluster_alone_determines_has_no_test():
    g = np.arange(42) % 6
    design = np.c_[X, np.eye(6)[g, 1:]]
    test = hx.bootstrap_test(design, Y, np.eye(8)[[1, 4], None], 99, g, weights=np.ones((2, 42)))
    assert np.isnan(test.pvalue).tolist() == [False, True]
    assert test.status.tolist() == [0, hx.Status.COVARIANCE_UNDEFINED]
    assert np.isnan(hx.bootstrap_test(X, Y, np.eye(3), 99, g % 3).pvalue)  # too few for 3 rows
    assert np.isnan(hx.bootstrap_test(X, [X[:, 1], Y * np.nan], [0, 0, 1], 99, g).pvalue).all()


def test_the_test_runs_inside_a_study():
    def replicate(key):
        return hx.bootstrap_test(
            X, hx.normal(key, 42), [0, 1, 0], 19, np.arange(42) % 6, seed=key
        ).pvalue

    keys = [jax.random.fold_in(jax.random.key(0), i) for i in range(4)]
    close(hx.simulate(replicate, 4), np.array([replicate(key) for key in keys]))


def test_an_interval_that_waits_is_that_of_the_data_as_they_were():
    rng = np.random.default_rng(0)
    X, Y = hx.add_intercept(rng.normal(size=30)), rng.normal(size=(3, 30))
    Y[1, 4] = np.nan
    options = {"method": "wild", "weights": np.arange(30) % 4, "nan_policy": "omit"}
    at_once = hx.bootstrap(
        np.pad(X, ((0, 900), (0, 0))),
        np.pad(Y, ((0, 0), (0, 900))),
        99,
        **options | {"weights": np.pad(options["weights"], (0, 900))},
    )
    waiting = hx.bootstrap(X, Y, 99, **options)
    assert at_once._postponed is None and waiting._postponed is not None
    Y[:] = 0
    np.testing.assert_allclose(waiting[1].conf_int(), at_once[1].conf_int())
    np.testing.assert_allclose(waiting.conf_int(), at_once.conf_int())
