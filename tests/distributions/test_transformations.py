"""Derivatives, bad values, and the distribution functions under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

from hatrix import _distributions as dist

POINTS = {
    "t_pvalue": ([-2.5, 0.05, 1.0, 7.0], [1.0, 4.5, 95.0, 30.0]),
    "t_log_pvalue": ([-2.5, 0.05, 1e20, 60.0], [1.0, 4.5, 3.0, 300.0]),
    "t_critical": ([0.05, 0.9, 1e-8, 0.3], [1.0, 4.5, 95.0, 30.0]),
    "f_pvalue": ([0.2, 1.0, 3.0, 9.0], [1.0, 4.5, 7.0, 2.0], [3.0, 1.0, 14.0, 60.0]),
    "chi2_log_pvalue": ([0.2, 4.5, 30.0, 3000.0], [1.0, 4.5, 14.0, 2.0]),
    "f_critical": ([0.05, 0.9, 1e-8, 0.5], [1.0, 4.5, 7.0, 2.0], [3.0, 1.0, 14.0, 60.0]),
    "noncentral_f_sf": ([2.0, 1.0, 30.0, 90.0], [1.0, 4.5, 2.0, 3.0], [3.0] * 4, [0.1, 4, 60, 300]),
    "tukey_pvalue": ([1.0, 3.5, 6.0, 20.0], [3.0, 4.0, 20.0, 5.0], [1.0, 12.0, 60.0, 7.5]),
    "tukey_critical": ([0.05, 0.9, 1e-8, 0.5], [3.0, 4.0, 20.0, 5.0], [1.0, 12.0, 60.0, 7.5]),
}
each_function = pytest.mark.parametrize("name", POINTS)


def case(name):
    return getattr(dist, name), np.array(POINTS[name])


@each_function
def test_gradients_are_right_and_bad_values_stay_apart(name):
    function, good = case(name)
    count, size = good.shape
    # Beside the good points: a copy of the first for each argument and each bad value.
    bad = [(0, np.nan)] + [(i, value) for i in range(1, count) for value in [np.nan, -1.0]]
    points = np.concatenate([good, np.repeat(good[:, :1], len(bad), axis=1)], axis=1)
    for column, (row, value) in enumerate(bad, start=size):
        points[row, column] = value

    @jax.jit
    def evaluate(points):
        value, pull_back = jax.vjp(lambda x: function(*x), points)
        return value, pull_back(jnp.where(jnp.isnan(value), jnp.nan, 1))[0]

    value, gradient = map(np.asarray, evaluate(points))
    assert np.isnan(value[size:]).all()
    assert (gradient[:, size:] == 0).all()
    for row in range(count):
        step = np.zeros_like(points)
        step[row, :size] = 1e-5 * good[row]
        change = np.asarray(evaluate(points + step)[0]) - np.asarray(evaluate(points - step)[0])
        np.testing.assert_allclose(
            gradient[row, :size], change[:size] / (2 * step[row, :size]), rtol=1e-5
        )


def first_and_second(function, outer):
    first = jax.grad(function)
    return jax.jit(jax.vmap(lambda *x: (first(*x), outer(first)(*x))))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_t_derivatives_match_the_density(outer):
    t, df = np.array([[1e-9, 0.1, -2.0, 9.0, 3.0], [5.0, 1.0, 2.5, 95.0, np.inf]])
    first, second = first_and_second(dist.t_pvalue, outer)(t, df)
    expected = -2 * np.sign(t) * stats.t.pdf(t, df)
    np.testing.assert_allclose(first, expected, rtol=1e-10)
    np.testing.assert_allclose(second, -expected * t * (1 + 1 / df) / (1 + t**2 / df), 1e-9, 1e-14)


def test_f_derivatives_match_the_density():
    f, m, n = np.array([[0.01, 1.0, 3.0, 40.0], [1.0, 4.0, 2.5, 3.0], [5.0, 9.0, 1.0, 95.0]])
    first, second = first_and_second(dist.f_pvalue, jax.jacrev)(f, m, n)
    expected = -stats.f.pdf(f, m, n)
    np.testing.assert_allclose(first, expected, rtol=1e-10)
    bend = (m / 2 - 1) / f - (m + n) / 2 * m / (n + m * f)
    np.testing.assert_allclose(second, expected * bend, rtol=1e-8)


@pytest.mark.parametrize("name", ["t_log_pvalue", "chi2_log_pvalue"])
def test_gradients_are_finite_at_the_extremes(name):
    largest = np.inf if name == "t_log_pvalue" else 1e8
    x, df = np.meshgrid([0, 1e-15, 1, 1e6, 1e15, np.inf], [1, 1e4, largest])
    gradient = jax.grad(lambda *x: getattr(dist, name)(*x).sum(), argnums=(0, 1))
    d_x, d_df = jax.jit(gradient)(x, df)
    assert np.isfinite(d_x).all() and np.isfinite(d_df).all()
    assert (d_x[:, [0, -1]] == 0).all()


def test_ends_of_the_range():
    t = np.array([0, np.inf, -np.inf, 1])
    df = np.array([3, 3, 3, 0])
    np.testing.assert_array_equal(jax.jit(dist.t_pvalue)(t, df), [1, 0, 0, np.nan])
    np.testing.assert_array_equal(jax.jit(dist.t_log_pvalue)(t, df), [0, -np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(jax.jit(dist.f_pvalue)(t, 2, df), [1, 0, 1, np.nan])
    critical = jax.jit(dist.t_critical)(np.array([0, 1, -0.1, 1.1]), 3)
    np.testing.assert_array_equal(critical, [np.inf, 0, np.nan, np.nan])


def test_vmap_equals_broadcasting():
    t = np.random.default_rng(0).normal(size=(3, 4, 5))
    df = np.arange(1, 5)
    expected = 2 * stats.t.sf(np.abs(t), df[:, None])
    nested = jax.vmap(jax.vmap(dist.t_pvalue), in_axes=(0, None))
    np.testing.assert_allclose(jax.jit(nested)(t, df), expected, rtol=1e-10)
    np.testing.assert_allclose(jax.jit(dist.t_pvalue)(t, df[:, None]), expected, rtol=1e-10)
    assert dist.t_pvalue(t[:0], 3).shape == (0, 4, 5)


@each_function
@pytest.mark.parametrize("sharded", [0, -1])
def test_traces_in_shard_map_and_lowers_for_cuda(name, sharded):
    function, points = case(name)
    mesh = Mesh(jax.devices()[:1], ("models",))
    arguments = [jnp.asarray(x[0]) for x in points]
    arguments[sharded] = jnp.asarray(points[sharded].reshape(2, 2))
    specs = tuple(PartitionSpec("models") if x.ndim else PartitionSpec() for x in arguments)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[sharded])
    traced = jax.jit(mapped).trace(*arguments)
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
