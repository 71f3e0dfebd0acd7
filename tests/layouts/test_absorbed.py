import functools

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from oracles import on_numpy

import hatrix as hx
from hatrix._inference import absorbed as covariances
from hatrix._layouts import effects

N = 90
hastily = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def panel(seed=0):
    """Two sets of firms with no year in common, a firm of one row, and a factor nested in both."""
    rng = np.random.default_rng(seed)
    firm = np.r_[rng.integers(0, 12, N - 1), 12]
    year = rng.integers(0, 3, N) + 3 * (firm >= 6)
    X = rng.normal(size=(N, 2)) + firm[:, None] / 4
    Y = X @ [1, -0.5] + np.sin(firm) + year + rng.normal(size=(2, N))
    return X, Y, firm, year, rng


def with_dummies(X, factors):
    return np.hstack([*(pd.get_dummies(f, dtype=float) for f in factors), X])


def same(fit, full, extra=(), rtol=1e-8):
    p = fit.num_columns
    each = "coef", "stderr", "df", "pvalue", "aliased"
    whole = "nobs", "rank", "df_resid", "rss", "r2", "adj_r2", "aic", *extra
    with on_numpy():
        expected = {name: getattr(full, name) for name in each + whole}
    for name in each:
        np.testing.assert_allclose(getattr(fit, name), expected[name][..., -p:], rtol, 1e-13)
    for name in whole:
        np.testing.assert_allclose(getattr(fit, name), expected[name], rtol)


@pytest.mark.parametrize("cov", [None, "HC1", "HC3", "HAC", "CR2"])
@pytest.mark.parametrize("which", ["firm", "firm year", "year cohort firm", "firm pair"])
def test_the_dummy_regression(which, cov):
    X, Y, firm, year, rng = panel()
    named = {"firm": firm, "year": year, "cohort": firm - year, "pair": np.arange(N) // 2}
    factors = [named[name] for name in which.split()]
    options = {"cov": cov} | {"HAC": {"lags": 2}, "CR2": {"clusters": firm // 2}}.get(cov, {})
    gaps = np.where((firm == 3) | (rng.uniform(size=N) < 0.1), [[0], [np.nan]], 0)
    rows = {"weights": rng.uniform(0.2, 3, N) * (firm != 7), "offset": X[:, 0] ** 2}
    for y, more in ((Y, {}), (Y + gaps, rows | {"nan_policy": "omit"})):
        fit = hx.ols(X, y, absorb=factors, **options, **more)
        with on_numpy():
            full = hx.ols(with_dummies(X, factors), y, **options, **more)
            joint = full.f_test(np.eye(full.num_columns)[-2:])
        same(fit, full)
        np.testing.assert_allclose(fit.f_pvalue, joint.pvalue, 1e-7)
        assert not fit.status.any()


def test_cr2_with_no_factor_within_the_clusters():
    X, Y, firm, year, _ = panel()
    options = {"clusters": np.arange(N) % 11}
    same(
        hx.ols(X, Y, absorb=[firm, year], **options),
        hx.ols(with_dummies(X, [firm, year]), Y, **options),
    )


def test_grunfeld():
    case = reference._json("errors", "grunfeld_fixed_effects.json")
    d = reference._csv(reference.ROOT / "errors" / case["data"])
    arguments = {"X": d[["value", "capital"]], "y": d.inv, "absorb": d[["year", "firm"]]}
    fit = hx.ols(**arguments, clusters=d.firm)
    found = [*fit.stderr, *fit.df, fit.f_pvalue]
    np.testing.assert_allclose(
        found, [*case["cr2"]["se"], *case["cr2"]["df"], case["cr2"]["joint"]["p"]]
    )
    # R counted 31 parameters. Without the nine of the firms, which are the clusters, 22 are left.
    counted = np.array(case["cr1"]["se"]) * np.sqrt((200 - 31) / (200 - 22))
    np.testing.assert_allclose(hx.ols(**arguments, cov="cluster", clusters=d.firm).stderr, counted)


@pytest.mark.parametrize("unit", [1, 1e-120, 1e120])
def test_what_the_effects_explain_is_aliased(unit):
    X, Y, firm, year, _ = panel()
    level = 1e6 * np.cos(firm) + year / 3
    wide = np.column_stack([np.ones(N), X[:, 0], level, 0.3 * X[:, 0] + level, X[:, 1] + 1e9])
    fit = hx.ols(wide * unit, Y[0], absorb=[firm, year])
    plain = hx.ols(X, Y[0], absorb=[firm, year])
    assert fit.aliased.tolist() == [True, False, True, True, False]
    assert fit.estimable.tolist() == [False] * 4 + [True]
    assert fit.df_resid == plain.df_resid
    np.testing.assert_allclose(fit.tvalue[[1, 4]], plain.tvalue, 1e-6)


def test_float32_data_are_judged_by_their_own_rounding():
    X, Y, firm, year, _ = panel()
    wide = np.column_stack([X, X[:, 0] + 30 * np.cos(firm) + year / 3]).astype(np.float32)
    fit = hx.ols(wide, Y.astype(np.float32), absorb=[firm, year])
    assert fit.coef.dtype == np.float32
    assert fit.aliased[0].tolist() == [False, False, True]


def test_flags_belong_to_their_own_response():
    X, Y, firm, year, _ = panel()
    level, status = 1e5 * np.cos(firm) + year / 7, hx.Status
    bad = np.where(np.arange(N) == 4, np.inf, Y[0])
    fit = hx.ols(X, [Y[0], bad, X[:, 0] + level, level, 0 * level + 0.1], absorb=[firm, year])
    perfect = status.PERFECT_FIT
    assert fit.status.tolist() == [
        0,
        status.NON_FINITE,
        perfect,
        perfect,
        perfect | status.CONSTANT_RESPONSE,
    ]
    np.testing.assert_allclose(fit.r2[1:], [np.nan, 1, 1, np.nan])
    same(fit[0], hx.ols(with_dummies(X, [firm, year]), Y[0]))
    assert hx.ols(X, Y[0], absorb=np.arange(N)).status & status.SATURATED


def test_a_chain_of_levels_converges_or_is_flagged(monkeypatch):
    rng, row = np.random.default_rng(0), np.arange(600)
    factors = [rng.permutation(101)[(row + shift) // 6] for shift in (0, 3)]
    X, y = rng.normal(size=(600, 1)), rng.normal(size=600)
    same(hx.ols(X, y, absorb=factors), hx.ols(with_dummies(X, factors), y))
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    monkeypatch.setattr(effects, "MOST_STEPS", 5)
    fit = hx.ols(X, y, absorb=factors)
    assert fit.status == hx.Status.NOT_CONVERGED
    assert np.isnan([*fit.coef, *fit.stderr, fit.r2]).all()


def test_gradients_under_jit_with_traced_labels():
    X, Y, firm, year, rng = panel()
    at = X, Y[0], rng.uniform(0.5, 2, N)

    def loss(X, y, w, factors):
        fit = hx.ols(X, y, weights=w, absorb=factors)
        return fit.tvalue[0] + fit.r2

    value, slopes = hastily(jax.value_and_grad(loss, (0, 1, 2)))(*at, [firm, year])
    np.testing.assert_allclose(value, loss(*at, [firm, year]))
    steps = [rng.normal(size=a.shape) for a in at]
    ahead, behind = (
        loss(*(a + h * s for a, s in zip(at, steps, strict=True)), [firm, year])
        for h in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(sum(map(np.vdot, slopes, steps)), (ahead - behind) / 2e-6, 1e-6)


def test_what_is_out_of_reach_is_refused_with_the_remedy():
    rng, row = np.random.default_rng(0), np.arange(8000)
    X, y, factors = rng.normal(size=(8000, 1)), rng.normal(size=8000), [row // 8, row % 1000]
    fit = hx.ols(X, y, absorb=factors)
    with pytest.raises(ValueError, match='Pass cov="HC1"'):
        hx.ols(X, y, absorb=factors, cov="HC3")
    with pytest.raises(ValueError, match="needs the absorbed effects"):
        fit.predict(X)
    with pytest.raises(ValueError, match="as a list"):
        hx.ols(X, y, absorb=np.column_stack(factors))


def test_the_rank_of_large_factors_that_share_effects():
    """Trade between countries, with exporter-year, importer-year and pair effects."""
    rng, (i, j, t) = np.random.default_rng(0), np.indices((6, 5, 4)).reshape(3, -1)
    X, y = rng.normal(size=(120, 1)), rng.normal(size=120)
    weights = np.stack([i >= 0, i != j, (i != 0) & (t != 2)])
    factors = [4 * i + t, 4 * j + t, 5 * i + j]
    ranks = [np.linalg.matrix_rank(with_dummies(X, factors)[used]) for used in weights]
    assert hx.ols(X, y, weights=weights, absorb=factors).rank.tolist() == ranks


def test_the_rank_of_factors_that_depend_on_each_other_only_together():
    """Age, period and cohort in each of four regions, and sparse factors without a pattern."""
    rng = np.random.default_rng(0)
    X, y, weights = rng.normal(size=(N, 1)), rng.normal(size=N), rng.uniform(size=(12, N)) > 0.15
    region, (age, period) = 10 * rng.integers(0, 4, N), rng.integers(0, 4, (2, N))
    cohorts = [region + age, region + period, region + age + period]
    for factors in cohorts, [*cohorts, age * period], list(rng.integers(0, 30, (3, N))):
        ranks = [np.linalg.matrix_rank(with_dummies(X, factors)[used]) for used in weights]
        assert hx.ols(X, y, weights=weights, absorb=factors).rank.tolist() == ranks


def test_the_rank_of_many_cohorts():
    region, age, period = np.indices((500, 4, 5)).reshape(3, -1)
    factors = [10 * region + a for a in (age, period, period - age + 3)]
    X, y = np.random.default_rng(0).normal(size=(2, len(age)))
    assert hx.ols(X[:, None], y, absorb=factors).rank == 500 * (4 + 5 + 8 - 3) + 1


def treated_firms(firms, days, kept=0.8):
    rng, (firm, day) = np.random.default_rng(0), np.indices((firms, days)).reshape(2, -1)
    firm, day = np.array([firm, day])[:, rng.uniform(size=len(day)) < kept]
    X = np.c_[rng.normal(size=len(day)) * np.exp(np.sin(firm)), (firm < 2) * (day > days / 2)]
    return X, firm, day, rng


@pytest.mark.parametrize("way", ["factored", "solved", "expanded"])
def test_each_exact_way_to_cr2(way, monkeypatch):
    monkeypatch.setattr(covariances, "_way", lambda *_: way)
    X, firm, day, rng = treated_firms(7, 14)
    X = np.c_[X, (firm == 5) * (day > 3)]  # which one cluster alone determines
    y, factors = rng.normal(size=len(X)), [firm, day, rng.integers(0, 4, len(X))]
    options = {"clusters": np.minimum(firm, 5), "weights": rng.uniform(0.2, 3, (2, len(X)))}
    options["weights"][1, firm == 6] = 0
    fit = hx.ols(X, y, absorb=factors, **options)
    same(fit, hx.ols(with_dummies(X, factors), y, **options), rtol=1e-7)
    assert np.isnan(fit.stderr).tolist() == [[False, False, True]] * 2
    options["weights"] = rng.uniform(size=(2, len(X))) < 0.85  # a mask, as gaps make
    fit = hx.ols(X, y, absorb=factors, **options)
    same(fit, hx.ols(with_dummies(X, factors), y, **options), rtol=1e-7)


def test_gradients_of_cr2_across_clusters():
    X, firm, day, rng = treated_firms(5, 8, 0.9)
    at = X, rng.normal(size=len(X)), rng.uniform(0.5, 2, len(X))

    def loss(X, y, w):
        fit = hx.ols(X, y, weights=w, absorb=[firm, day], clusters=firm)
        return fit.stderr[0] + fit.df[0]

    slopes, steps = hastily(jax.grad(loss, (0, 1, 2)))(*at), [rng.normal(size=a.shape) for a in at]
    ahead, behind = (
        loss(*(a + h * s for a, s in zip(at, steps, strict=True))) for h in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(sum(map(np.vdot, slopes, steps)), (ahead - behind) / 2e-5, 1e-5)


def test_few_clusters_across_many_levels_hold_their_size():
    X, firm, day, rng = treated_firms(6, 700)
    Y = rng.normal(size=(2000, len(X)))
    fit = hx.ols(X, Y, absorb=[firm, day], clusters=firm)
    assert np.all(np.mean(fit.pvalue < 0.05, 0) < 0.06)


@pytest.mark.parametrize("workers", [False, True])
def test_the_approximation_for_many_clusters_and_levels(workers, monkeypatch):
    X, firm, other, rng = treated_firms(40, 15)
    if workers:  # who each have two jobs
        other = rng.permutation(len(X)) // 2
    Y = rng.normal(size=(4000, len(X)))
    exact = hx.ols(X, Y, absorb=[firm, other], clusters=firm)
    monkeypatch.setattr(covariances, "_way", lambda *_: "shares")
    fit = hx.ols(X, Y, absorb=[firm, other], clusters=firm)
    np.testing.assert_allclose(np.mean(fit.stderr**2, 0), np.mean(exact.stderr**2, 0), 0.03)
    assert np.all(np.mean(fit.pvalue < 0.05, 0) < 0.06)
    assert np.all((0.5 * exact.df < fit.df) & (fit.df < 1.05 * exact.df))


def test_an_event_study_of_three_firms_among_thousands(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    _, firm, day, rng = treated_firms(6000, 16)
    X = (firm < 3)[:, None] & (day[:, None] == np.arange(6, 16))
    options = {"absorb": [firm, day], "clusters": firm, "weights": rng.uniform(0.1, 3, len(X))}
    y = rng.normal(size=len(X))
    fit = hx.ols(X, y, **options)
    monkeypatch.setattr(covariances, "_way", lambda *_: "expanded")
    same(fit, hx.ols(X, y, **options), rtol=1e-6)
