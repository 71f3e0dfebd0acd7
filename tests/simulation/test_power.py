"""The power of real trials, against R's figures, SciPy and simulation."""

import jax
import numpy as np
import pytest
from oracles import close
from scipy import integrate, stats

import hatrix as hx

ARMS, EFFECT = np.array([[1.0, 0], [1, 1]]), [0, 1]
COV = np.array([[2, 0.9], [0.9, 1]])


def arms(each):
    return np.repeat(ARMS, each, 0)


@pytest.mark.parametrize("each", [2, 20, 20_000])
def test_one_sided_power_is_the_noncentral_t_tail(each):
    delta, alpha = np.array([-1.0, 0, 2, 6, 30])[:, None], np.array([1e-4, 0.05, 0.5, 0.7])
    coef = delta[..., None] * [0, (2 / each) ** 0.5]
    expected = stats.nct.sf(stats.t.isf(alpha, 2 * each - 2), 2 * each - 2, delta)
    for sign, side in ((1, "greater"), (-1, "less")):
        found = hx.power(arms(each), sign * coef, 1, EFFECT, alpha=alpha, alternative=side)
        close(found, expected, atol=1e-11)


def test_figures_of_r():
    """From power.t.test(delta=1, n=20) and power.t.test(delta=0.5, power=0.9), one-sided."""
    close(hx.power(arms(20), [0, 1], 1, EFFECT, alternative="greater"), 0.9279025, rtol=1e-7)
    assert hx.sample_size(ARMS, [0, 0.5], 1, EFFECT, power=0.9, alternative="greater") == 2 * 70
    for side in ("greater", "less"):  # non-inferiority is the same test, shifted
        assert (
            hx.sample_size(ARMS, [0, 0], 1, EFFECT, power=0.9, alternative=side, margin=0.5) == 140
        )
    assert hx.sample_size(ARMS, [0, 0.5], 1, EFFECT, alternative="less") == np.inf


@pytest.mark.parametrize(("each", "truth"), [(3, 0.0), (40, 0.1), (40, -0.7), (900, 0.45)])
def test_equivalence_is_two_one_sided_tests(each, truth):
    se, df = (2 / each) ** 0.5, 2 * each - 2
    t = stats.t.isf(0.05, df)

    def chance(u):
        reach = max(0, 0.5 / se - t * (stats.chi2.ppf(u, df) / df) ** 0.5)
        return stats.norm.cdf(reach - truth / se) - stats.norm.cdf(-reach - truth / se)

    found = hx.power(arms(each), [0, truth], 1, EFFECT, alternative="equivalence", margin=0.5)
    last = stats.chi2.cdf(df * (0.5 / se / t) ** 2, df)
    close(found, integrate.quad(chance, 0, last)[0], atol=1e-7)
    lower, upper = hx.sample_fits(arms(each), [0, truth], 1, 20_000).conf_int(0.9)
    assert abs(np.mean((lower[:, 1] > -0.5) & (upper[:, 1] < 0.5)) - found) < 0.012


def test_random_covariates_match_simulation():
    design, coef = hx.GaussianDesign(9, COV, [3, -1]), [1.0, 0.5, 0.8]
    fits = hx.sample_fits(design, coef, 1.5, 40_000)
    for rejected, L, options in [
        (fits.f_pvalue < 0.05, np.eye(3)[1:], {}),
        (fits.pvalue[:, 1] < 0.05, [0, 1, 0], {}),
        (fits.conf_int(0.9)[0][:, 2] > 0, [0, 0, 1], {"alternative": "greater"}),
    ]:
        assert abs(rejected.mean() - hx.power(design, coef, 1.5, L, **options)) < 0.008
    n = int(hx.sample_size(design, coef, 1.5, [0, 1, 0]))
    short, enough = (hx.power(hx.GaussianDesign(m, COV), coef, 1.5, [0, 1, 0]) for m in (n - 1, n))
    assert short < 0.8 <= enough


def test_clusters_inflate_the_variance_by_the_design_effect():
    def trial(clusters):
        return arms(5 * clusters), np.kron(np.eye(2 * clusters), 0.2 + 0.8 * np.eye(5))

    def exact(n):
        return stats.ncf.sf(stats.f.isf(0.05, 1, n - 2), 1, n - 2, 0.25 * n / 4 / (1 + 4 * 0.2) / 2)

    X, V = trial(4)
    close(hx.power(X, [0, 0.5], [2.0], EFFECT, covariance=V), exact(np.array([40])))
    close(hx.power(X, [0, 0.5], 0.02, EFFECT, covariance=100 * V), exact(40))
    y = np.random.default_rng(0).multivariate_normal(X @ [0, 0.5], 2 * V, 10_000)
    assert abs(np.mean(hx.gls(X, y, V).pvalue[:, 1] < 0.05) - exact(40)) < 0.012
    n = hx.sample_size(X, [0, 0.5], 2, EFFECT, covariance=V)
    assert n % 10 == 0 and exact(n - 10) < 0.8 <= exact(n)


def test_arms_stay_whole():
    assert hx.sample_size(ARMS, [0, 0.3], 1, EFFECT) == 352
    assert hx.sample_size(arms(64), [0, 0.3], 1, EFFECT) == 352
    effects = np.linspace(0.2, 0.9, 9)[:, None] * EFFECT
    assert not (hx.sample_size(arms([20, 10]), effects, 1, EFFECT) % 3).any()
    assert not (hx.sample_size(arms([2, 2]), effects, 1, EFFECT, weights=[1, 1, 1, 0]) % 3).any()
    pilot = np.c_[arms(200), np.random.default_rng(0).normal(size=400)]
    sizes = hx.sample_size(pilot, np.pad(effects, ((0, 0), (0, 1))), 1, [0, 1, 0])
    assert not (sizes % 2).any() and sizes[-1] < 50


def test_power_for_equivalence_has_gradients_under_jit():
    def power(effect):
        return hx.power(arms(40), [0, effect], 1, EFFECT, alternative="equivalence", margin=0.5)

    close(jax.jit(jax.grad(power))(0.1), (power(0.1 + 1e-5) - power(0.1 - 1e-5)) / 2e-5, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"alternative": "equivalence"}, "margin is needed"),
        ({"margin": 1}, "may also go with"),
        ({"alternative": "less", "margin": -1}, "cannot be negative"),
        ({"alternative": "less", "L": np.eye(2)}, "one row"),
        ({"covariance": np.eye(3)}, "covariance must have"),
    ],
)
def test_bad_requests_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        hx.power(arms(4), [0, 1], 1, **{"L": EFFECT} | options)
