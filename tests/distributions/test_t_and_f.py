"""Values of the t, F and χ² functions, against mpmath."""

import functools
import itertools
import math

import jax
import mpmath as mp
import numpy as np
import pytest

from hatrix import _distributions as dist

TOLERANCE = 1e-10
DFS = [1, 2, 3.25, 14.5, 95, 1e4, 1e8, math.inf]
PAIRS = [(a, b) for a in [1, 2.5, 30, 1e4, 1e8] for b in [1, 3.25, 95, 1e8, math.inf]]
ALPHAS = [1e-300, 1e-30, 5e-8, 0.05, 0.5, 0.75, 1 - 2.0**-20, 1 - 2.0**-50]


def continued_fraction(terms):
    """1 + a₁/(1 + a₂/(1 + …)) by Lentz's method, until two steps in a row change nothing."""
    value, c, d, change = 1, 1, 0, 1
    for a in terms:
        c, d = 1 + a / c, 1 / (1 + a * d)
        value *= c * d
        previous, change = change, abs(c * d - 1)
        if previous + change < 1e-18:
            return value


def incomplete_beta(a, b, x, y):
    """Iₓ(a, b) for x below the mean (DLMF 8.17.22). `mp.betainc` gives up at large a and b."""

    def terms():
        for m in itertools.count():
            yield -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
            yield (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))

    return x**a * y**b / (a * mp.beta(a, b) * continued_fraction(terms()))


@functools.cache
def exact_log_tail(x, df1, df2, power=1, divisor=1):
    """log P(F > x^power / divisor). A df of 1e45 is infinite to every digit compared."""
    with mp.workdps(100):
        f, a, b = mp.mpf(x) ** power / divisor, mp.mpf(df1) / 2, mp.mpf(min(df2, 1e45)) / 2
        x, y = b / (b + a * f), a * f / (b + a * f)
        if y > (a + 1) / (a + b + 2):
            return float(mp.log(incomplete_beta(b, a, x, y)))
        return float(mp.log1p(-incomplete_beta(a, b, y, x)))


def columns(rows):
    return np.array(rows, np.float32).astype(float).T


def check(pvalue, log_pvalue, arguments, exact, engine):
    p, log_p = engine(lambda *x: (pvalue(*x), log_pvalue(*x)), *arguments)
    close = {"rtol": TOLERANCE, "atol": 10 * np.finfo(float).tiny}
    np.testing.assert_allclose(log_p, exact, **close)
    np.testing.assert_allclose(p, np.exp(exact), **close)


def test_t_tail(engine):
    sizes = [1e-20, 1e-6, 0.05, 0.11, 0.19, 0.21, 0.7, 1.96, -3, 5, 12, 36, 300, 1e5]
    rows = [*itertools.product(sizes, DFS), *itertools.product([1e12, -1e37], DFS[:-1])]
    t, df = columns(rows)
    exact = [exact_log_tail(x, 1, n, 2) for x, n in zip(t.tolist(), df.tolist(), strict=True)]
    check(dist.t_pvalue, dist.t_log_pvalue, (t, df), exact, engine)


def test_f_tail(engine):
    rows = [(f, *pair) for f in [1e-30, 1e-4, 40, 1e4] for pair in PAIRS]
    for (a, b), z in itertools.product(PAIRS, [-11, -2, -0.4, 0.4, 1.5, 4, 11]):
        rows.append((math.exp(min(z * math.sqrt(2 / a + 2 / b), 18)), a, b))
    rows += [(1, 1, 1), (1, 1, 1e8), (1, 1e8, 1), (1, 30, 95), (1e37, 3, 1), (1e37, 1e4, 95)]
    arguments = columns(rows)
    exact = [exact_log_tail(*row) for row in arguments.T.tolist()]
    check(dist.f_pvalue, dist.f_log_pvalue, arguments, exact, engine)


def test_chi2_tail(engine):
    spots = [-9, -1, 0.5, 3, 9]
    rows = [(n * math.exp(z * math.sqrt(2 / n)), n) for n in DFS[:-1] for z in spots]
    x, df = columns(rows)
    pairs = zip(x.tolist(), df.tolist(), strict=True)
    exact = [exact_log_tail(value, n, math.inf, 1, n) for value, n in pairs]
    check(dist.chi2_pvalue, dist.chi2_log_pvalue, (x, df), exact, engine)


def check_roots(roots, alphas, log_tail):
    """The exact tail crosses α within the tolerance of each root."""
    margin = TOLERANCE
    for i, (root, alpha) in enumerate(zip(roots.tolist(), alphas.tolist(), strict=True)):
        if root == math.inf:
            assert log_tail(float(np.finfo(float).max), i) > math.log(alpha)
        else:
            assert log_tail(root * (1 - margin), i) > math.log(alpha)
            assert log_tail(root * (1 + margin), i) < math.log(alpha)


def test_t_critical(engine):
    alpha, df = np.array(list(itertools.product(ALPHAS, DFS))).T
    roots = engine(dist.t_critical, alpha, df)
    check_roots(roots, alpha, lambda t, i: exact_log_tail(t, 1, float(df[i]), 2))


def test_f_critical(engine):
    # At the median of F(1e8, ·) the reference needs thousands of terms.
    rows = [(x, a, b) for x in ALPHAS for a, b in PAIRS if x != 0.5 or a < 1e8]
    alpha, *dfs = np.array(rows).T
    roots = engine(dist.f_critical, alpha, *dfs)
    check_roots(roots, alpha, lambda f, i: exact_log_tail(f, *rows[i][1:]))


def test_reference_agrees_with_mpmath_betainc():
    for f in [0.3, 4.0]:
        expected = mp.betainc(3.5, 1.25, 0, 7 / (7 + 2.5 * f), regularized=True)
        assert math.exp(exact_log_tail(f, 2.5, 7)) == pytest.approx(float(expected), rel=1e-13)


def test_known_far_tails():
    log_p = jax.jit(dist.t_log_pvalue)(np.array([60.0, 20.0]), np.array([10_000, 100]))
    np.testing.assert_allclose(log_p / np.log(10), [-669.504115, -36.000249], rtol=0, atol=5e-7)
