import jax
import numpy as np
import pytest
from scipy import stats

import hatrix as hx
from hatrix._distributions.draws import chi_squares, normals, read_seed
from hatrix._execution import Operand
from hatrix._resampling import shuffles


def test_normal_is_standard_normal_and_its_pairs_are_independent():
    z = np.asarray(jax.jit(lambda key: hx.normal(key, (2, 1_000_000)))(jax.random.key(0)))
    assert z.dtype == np.float64
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert stats.binomtest(int((np.abs(z) > 4).sum()), z.size, 2 * stats.norm.sf(4)).pvalue > 0.01
    cells = np.histogram2d(*stats.norm.cdf(z), bins=16, range=[[0, 1]] * 2)[0]
    assert stats.chisquare(cells.ravel()).pvalue > 0.01


def test_chi_squares_at_every_df_are_independent_of_the_normals():
    df, index = np.array([0, 1, 2, 3, 30, 95, 10**6, 10**9]), np.arange(100_000, dtype=np.uint32)
    draw = jax.jit(lambda seed: (chi_squares(seed, index, df[:, None]), normals(seed, index, 3)))
    squares, z = (np.asarray(a, float) for a in draw(read_seed(1)))
    assert not squares[0].any()
    for values, degrees in zip(squares[1:], df[1:], strict=True):
        assert stats.kstest(values, stats.chi2(degrees).cdf).pvalue > 0.001
    assert np.abs(np.corrcoef([*squares[1:], *z]) - np.eye(10)).max() < 4 / len(index) ** 0.5


def test_shuffles_are_uniform_and_respect_their_units():
    units, key, reps = np.array([1, 0, 1, 2, 0, 1], np.int32), read_seed(0), range(12_000)
    positions = shuffles.table(shuffles.permutations, key, reps, Operand(units)).value
    distinct, seen = np.unique(positions, axis=0, return_counts=True)
    every = np.vstack([np.arange(6), shuffles.all_permutations(units, 11)])
    np.testing.assert_array_equal(distinct, np.unique(every, axis=0))
    assert len(distinct) == 12 and (units[positions] == units).all()
    assert stats.chisquare(seen).pvalue > 0.01
    assert shuffles.all_permutations(units, 10) is None

    counts = shuffles.table(shuffles.counts, key, reps, Operand(units)).value
    assert (counts[:, [1, 0, 3]].sum(1) == 3).all() and (counts[:, 0] == counts[:, 5]).all()
    expected = stats.binom.pmf(range(4), 3, 1 / 3) * len(reps)
    assert stats.chisquare(np.bincount(counts[:, 3]), expected).pvalue > 0.01


def test_integers_and_keys_are_the_same_seeds():
    for seed in (jax.random.key(7), jax.random.PRNGKey(7), jax.numpy.asarray(7), np.int64(7)):
        np.testing.assert_array_equal(read_seed(seed), read_seed(7))
    for seed in (-1, 2**64, 0.5, None, jax.random.split(jax.random.key(0))):
        with pytest.raises((TypeError, ValueError), match="seed must be"):
            read_seed(seed)
