"""Classical tests as special cases, sizes, flags, comparisons and transformations."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import hatrix as hx

Status, RE = hx.Status, hx.RandomEffects
rng = np.random.default_rng(0)
g = np.repeat(np.arange(10), [2, 3, 3, 4, 4, 4, 4, 5, 5, 6])
x = rng.normal(size=40)
X = hx.add_intercept(np.c_[x, g % 2])
Y = rng.normal(size=(4000, 10))[:, g] + rng.normal(size=(4000, 40))
y = Y[0] + g % 3


def hastily(function):
    """These programs run once, so optimising them would be most of their cost."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def test_two_groups_give_welch():
    arm = np.arange(40) < 7
    values = np.where(arm, 3, 1) * y
    fit = hx.gls(hx.add_intercept(arm), values, hx.UnequalVariances(arm))
    welch = stats.ttest_ind(values[arm], values[~arm], equal_var=False)
    ours = fit.tvalue[1], fit.df[1], fit.pvalue[1]
    assert_allclose(ours, [welch.statistic, welch.df, welch.pvalue], rtol=1e-12)


def test_a_balanced_split_plot_gives_the_classical_tests():
    plot, b = np.divmod(np.arange(36), 3)
    design = hx.add_intercept(np.c_[np.eye(3)[plot % 3, 1:], np.eye(3)[b, 1:]])
    values = y[:36] + 3 * x[plot]
    table = hx.anova(hx.gls(design, values, RE(plot)), {"a": [1, 2], "b": [3, 4]})
    whole = stats.f_oneway(*values.reshape(4, 3, 3).mean(-1).T)
    split = hx.ols(np.c_[design[:, 3:], np.eye(12)[plot]], values).f_test(np.eye(14)[:2])
    assert_allclose(table.pvalue, [whole.pvalue, split.pvalue], rtol=1e-6)
    assert_allclose(table.df_den, [9, 22], rtol=1e-6)


def test_sizes():
    series = np.random.default_rng(1).normal(size=(4000, 100))
    for t in range(1, 100):
        series[:, t] = 0.7 * series[:, t - 1] + 0.51**0.5 * series[:, t]
    arms = np.arange(40) // 8
    one_way = hx.add_intercept(np.eye(5)[arms, 1:]), series[:, :40] - 0.7 * series[:, 1:41]
    pvalues = (
        *hx.gls(X, Y, RE(g)).pvalue.T,
        hx.gls(hx.add_intercept(np.arange(100)), series, hx.AR1()).pvalue[:, 1],
        hx.gls(one_way[0], one_way[1] * (1 + arms), hx.UnequalVariances(arms)).f_pvalue,
    )
    for p in pvalues:
        assert not np.isnan(p).any()
        assert 0.03 < np.mean(p < 0.05) < 0.063


def test_units_and_large_means_change_no_test():
    fit = hx.gls(X, y, RE(g, x))
    moved = hx.gls(X * [1, 1e-9, 1] + [0, 0, 1e8], 1e-5 * y + 1e2, RE(g, 1e4 * x + 1e7))
    assert_allclose(moved.pvalue[1:], fit.pvalue[1:], rtol=1e-5)


@pytest.mark.parametrize("time", [np.arange(40), np.cumsum(3 + g % 3)])
def test_the_unit_of_time_changes_no_test(time):
    values = y + 2 * (-1.0) ** time
    fit = hx.gls(X, values, hx.AR1(time))
    assert fit.error_parameters["rho"] < -0.3
    for other in (2 * time, 2000 + time / 12, 1_700_000_000 + 86_400 * time):
        assert_allclose(hx.gls(X, values, hx.AR1(other)).pvalue, fit.pvalue, rtol=1e-6)


def test_a_correlation_very_near_one_is_found():
    fit = hx.gls(X, y + 1e4 * x[g], hx.AR1(groups=g))
    within = np.diff(g) == 0
    differences = hx.ols(np.diff(x)[within, None], np.diff(y)[within])
    assert fit.status == 0
    assert_allclose(fit.pvalue[1], differences.pvalue[0], rtol=1e-3)


def test_what_the_design_cannot_identify_is_flagged_for_every_response():
    """A treatment of whole groups, two occasions, a fixed slope in each group, a sound model."""
    pair, occasion = np.divmod(np.arange(40), 2)
    groups = np.array([g, pair, g // 4, g])
    slopes = np.array([3.7 + g % 2, occasion, x, x])[..., None]
    design = hx.add_intercept(x[:, None] * np.eye(3)[g // 4])
    fit = hx.gls(design, (Y[:100] + 3 * x[g])[:, None], RE(groups, slopes))
    assert np.all((fit.status == Status.NOT_IDENTIFIED) == [True, True, True, False])


def test_ml_does_not_hide_a_factor_that_is_both_fixed_and_random():
    assert hx.gls(X, y, RE(g % 2), "ml").status == Status.NOT_IDENTIFIED
    flat = y - hx.ols(np.eye(10)[g], y).coef[g]
    assert hx.gls(X, flat, RE(g), "ml").status == Status.BOUNDARY


def test_a_missing_label_is_a_missing_value():
    used = np.arange(40) != 0
    labels = [f"é{label}" if keep else None for label, keep in zip(g, used, strict=True)]
    for kind in (RE, lambda groups: hx.AR1(groups=groups)):
        expected = hx.gls(X, y, kind(g), weights=used).pvalue
        assert_allclose(hx.gls(X, y, kind(labels), weights=used).pvalue, expected, rtol=1e-6)
        omitted = hx.gls(X, y, kind(np.where(used, g, np.nan)), nan_policy="omit")
        assert_allclose(omitted.pvalue, expected, rtol=1e-6)
    assert hx.gls(X, y, RE(labels), weights=np.ones(40)).status == Status.NON_FINITE


def test_labels_of_another_type_are_not_taken_for_new_groups():
    with pytest.raises(TypeError, match="No label can match"):
        hx.gls(X, y, RE(g)).predict(X, random_effects=RE(g.astype(str)))


def test_huge_random_effects_leave_the_fit_within_groups():
    fit = hx.gls(X, y + 1e5 * x[g], RE(g))
    within = hx.ols(np.c_[x, np.eye(10)[g]], y)
    assert fit.status == 0
    assert_allclose([fit.pvalue[1], fit.df[1]], [within.pvalue[0], within.df_resid], rtol=1e-5)


def test_a_variance_of_zero_is_exact():
    flat = y - 0.99 * hx.ols(np.eye(10)[g], y).coef[g]
    fit = hx.gls(X, flat, RE(g))
    assert fit.status == Status.BOUNDARY
    assert pickle.loads(pickle.dumps(fit)).error_parameters["random_cov"][0] == 0
    assert_allclose(fit.pvalue, hx.ols(X, flat).pvalue)


@pytest.mark.parametrize(
    ("structure", "status"),
    [
        (RE(np.arange(40)), Status.NOT_IDENTIFIED),
        (RE(g % 2), Status.NOT_IDENTIFIED),
        (hx.AR1(groups=np.arange(40)), Status.NOT_IDENTIFIED),
        (hx.Kinship(np.eye(40)), Status.NOT_IDENTIFIED),
        (hx.Kinship(np.diag(x)), Status.INVALID_WEIGHTS),
        (hx.CustomErrors(lambda theta: theta * jnp.ones(40), -1), Status.NOT_CONVERGED),
        (hx.AR1(np.where(g == 3, np.nan, x)), Status.NON_FINITE),
    ],
)
def test_what_cannot_be_estimated_is_flagged(structure, status):
    fit = hx.gls(X, y, structure)
    assert fit.status == status
    assert all(
        np.isnan(a).all() for a in jax.tree.leaves((fit.coef, fit.pvalue, fit.error_parameters))
    )


def test_each_model_has_its_own_groups_rows_and_flags():
    labels = np.stack([g, 20 + g // 2, g, g])
    values = np.stack([y, Y[1], np.where(g == 0, np.nan, y), 1 + x])
    used = np.arange(40) < np.array([[40], [29], [40], [40]])
    fit = hx.gls(X, values, RE(labels), weights=used)
    alone = hx.gls(X[:29], Y[1, :29], RE(labels[1, :29]))
    assert fit.status[2:].tolist() == [Status.NON_FINITE, Status.PERFECT_FIT]
    assert_allclose(fit.pvalue[:2], [hx.gls(X, y, RE(g)).pvalue, alone.pvalue], rtol=1e-6)
    assert fit[1].levels[0].tolist() == [20, 21, 22, 23, 24, *[None] * 5]
    both = (f.predict(X, random_effects=RE(labels[1])) for f in (fit[1], alone))
    assert_allclose(*both, rtol=1e-6)


def test_structures_that_are_not_nested_are_not_compared():
    values, other = y + 2 * x * np.cos(g), np.arange(40) % 5
    large = hx.gls(X, values, RE(g, x))
    assert hx.compare(hx.gls(X, values, RE(9 - g)), large).pvalue < 0.01
    assert np.isnan(hx.compare(hx.gls(X, values, RE(other)), large).pvalue)
    large = hx.gls(X, y, hx.UnequalVariances(g // 3))
    assert hx.compare(large, hx.gls(X, y, hx.UnequalVariances(g < 6))).df == 2
    assert hx.compare(large, hx.gls(X, y, hx.UnequalVariances(g < 6))).pvalue > 0
    assert np.isnan(hx.compare(large, hx.gls(X, y, hx.UnequalVariances(other < 2))).pvalue)


def test_compare():
    wide = np.c_[g % 3 == 1, X, g % 3 == 2]
    small, large = (hx.gls(design, y, RE(g), "ml") for design in (X, wide))
    test, expected = hx.compare(small, large), large.f_test(np.eye(5)[[0, 4]])
    assert_allclose([test.pvalue, test.df_resid], [expected.pvalue, expected.df_den])
    assert_allclose(test.lr, 2 * (large.loglik - small.loglik))
    assert np.isnan(hx.compare(hx.gls(X**2, y, RE(g), "ml"), large).pvalue)

    plain, mixed = hx.ols(X, y), hx.gls(X, y, RE(g))
    lr = 2 * (mixed.loglik_reml - plain.loglik_reml)
    assert_allclose(hx.compare(plain, mixed).pvalue, stats.chi2.sf(lr, 1))
    with pytest.raises(ValueError, match="different fixed effects"):
        hx.compare(mixed, hx.gls(wide, y, RE(g)))


def test_gradients_pass_through_the_maximum():
    def summary(t):
        fit = hx.gls(X + t * X**2 * np.arange(3), y + t * y**2, RE(g))
        variance = fit.error_parameters["random_cov"][0].sum()
        return fit.tvalue.sum() + fit.df.sum() + variance + fit.loglik

    expected = (summary(1e-5) - summary(-1e-5)) / 2e-5
    assert_allclose(hastily(jax.grad(summary))(0.0), expected, rtol=1e-6)


def test_traced_groups_in_float32_under_vmap():
    def pvalue(values, groups):
        return hx.gls(X, values, RE(groups)).pvalue

    with jax.enable_x64(False):
        found = hastily(jax.vmap(pvalue, (0, None)))(Y[:3].astype(np.float32), 7 * g)
    assert_allclose(found, [pvalue(values, g) for values in Y[:3]], rtol=1e-4)


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (hx.AR1("year"), "no data frame"),
        (hx.AR1(g), "twice in one series"),
        (RE(g[1:]), "groups must have shape"),
        ([RE(g), hx.AR1()], "Only RandomEffects"),
    ],
)
def test_bad_structures(structure, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hx.gls(X, y, structure)


def test_too_many_crossed_levels_are_refused():
    a, b = np.random.default_rng(0).integers(0, 5000, (2, 20_000))
    with pytest.raises(ValueError, match="the limit is 2,000"):
        hx.gls(np.ones((20_000, 1)), a, [RE(a), RE(b)])
