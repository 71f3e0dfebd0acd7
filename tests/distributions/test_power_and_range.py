"""The noncentral F and the studentized range, against SciPy, mpmath and limiting cases."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from hatrix import _distributions as dist

noncentral = jax.jit(dist.noncentral_f_sf)
tukey = jax.jit(dist.tukey_pvalue)


def test_noncentral_f(engine):
    ncps = [1e-8, 0.5, 10, 33, 49.9, 50.1, 128, 129, 200.1, 3e3, 1e5]
    rows = [
        ((1 + ncp / df1) * np.exp(z * np.sqrt(4 / (df1 + ncp) + 2 / df2)), df1, df2, ncp)
        for z, df1, df2, ncp in itertools.product([-2, 0, 3], [1, 4.5], [1, 20, 1e4], ncps)
    ]
    arguments = np.array(rows).T
    power = engine(dist.noncentral_f_sf, *arguments)
    expected = stats.ncf.sf(*arguments.astype(float))
    np.testing.assert_allclose(power, expected, rtol=1e-10, atol=np.finfo(float).tiny)


def test_noncentral_f_limits():
    # With df1 = 1 and df2 = ∞, F is the square of a shifted normal.
    shift = np.array([0, 0.1, 3, 1e4])
    root = shift + 1.5
    expected = stats.norm.sf(1.5) + stats.norm.cdf(-root - shift)
    rows = [(r * r, 1, np.inf, s * s) for r, s in zip(root, shift, strict=True)]
    # With a huge ncp only the denominator varies.
    rows += [(1e40, 2, 7, 2e40), (4, 2, 7, 1e300), (4, 2, 7, np.inf), (4, 2, 7, -1)]
    expected = [*expected, stats.chi2.cdf(7, 7), 1, 1, np.nan]
    np.testing.assert_allclose(noncentral(*np.array(rows).T), expected, rtol=1e-10)


def test_noncentral_f_derivatives_in_ncp_from_zero():
    ncp = np.array([0, 1e-40, 1e-9, 3, 50, 400])
    f = 3 + ncp / 3
    slope = jax.grad(lambda ncp, f: dist.noncentral_f_sf(f, 3, 12, ncp))
    first, second = jax.jit(jax.vmap(jax.value_and_grad(slope)))(ncp, f)

    # Differentiating the mixture in ncp takes a difference over two more numerator df.
    def raised(j):
        return stats.ncf.sf(3 * f / (3 + 2 * j), 3 + 2 * j, 12, np.maximum(ncp, 1e-13))

    np.testing.assert_allclose(first, (raised(1) - raised(0)) / 2, rtol=1e-9)
    np.testing.assert_allclose(second, (raised(2) - 2 * raised(1) + raised(0)) / 4, rtol=1e-7)


def test_tukey_against_scipy(engine):
    rows = list(itertools.product([0.5, 3.5, 7], [3, 12, 100], [1, 6.5, 300, np.inf]))
    q, k, df = np.array(rows).T
    expected = stats.studentized_range.sf(q, k, df)
    np.testing.assert_allclose(engine(dist.tukey_pvalue, q, k, df), expected, rtol=1e-9, atol=1e-11)


def test_tukey_for_two_means_is_the_t_test():
    t, df = np.meshgrid([1e-5, 0.3, 2, 9, 30], [1, 2.5, 40, 1e8])
    np.testing.assert_allclose(tukey(t * np.sqrt(2), 2, df), 2 * stats.t.sf(t, df), rtol=1e-10)


def test_tukey_far_tail_against_mpmath():
    q, k = 14, 10

    def integrand(x):
        inside = mp.ncdf(x) - mp.ncdf(x - q)
        return k * mp.npdf(x) * (mp.ncdf(x) ** (k - 1) - inside ** (k - 1))

    with mp.workdps(45):
        expected = float(sum(integrand(mp.mpf(i) / 10) for i in range(160)) / 10)
    assert tukey(float(q), k, np.inf) == pytest.approx(expected, rel=1e-9, abs=0)


def test_tukey_critical_inverts_the_tail(engine):
    rows = itertools.product([1e-12, 0.05, 0.5, 0.999], [2, 5, 100], [1, 12.5, np.inf])
    alpha, k, df = np.array(list(rows)).T
    q = engine(dist.tukey_critical, alpha, k, df)
    np.testing.assert_allclose(tukey(*np.array([q, k, df], float)), alpha, rtol=1e-9)
