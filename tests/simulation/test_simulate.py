import tracemalloc
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx
from hatrix._simulation import program


def replicate(key):
    z = jax.random.normal(key, (3, 2))
    return {"z": z, "positive": z[0, 0] > 0}


def shifted(key, effect, n):
    return effect + jax.random.normal(key, (n,)).mean()


def test_replicate_i_depends_only_on_the_seed_and_i():
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(5), jnp.arange(100))
    expected = jax.jit(jax.vmap(replicate))(keys)
    whole = hx.simulate(replicate, 100, 5)
    assert isinstance(whole["z"], np.ndarray) and whole["positive"].dtype == bool
    close(whole, expected, rtol=1e-14)
    parts = [hx.simulate(replicate, r, 5, batch_size=7) for r in (range(33), range(33, 100))]
    close(jax.tree.map(lambda *a: np.concatenate(a), *parts), expected, rtol=1e-14)
    assert not np.isin(hx.simulate(replicate, 100, 6)["z"], whole["z"]).any()


def test_every_device_is_used_whatever_the_batch_size(monkeypatch):
    used, on_device = set(), program.Program.on_device

    def spy(self, size, device):
        compiled = on_device(self, size, device)

        def tile(*arguments):
            results = compiled(*arguments)
            used.update(results[0].devices())
            return results

        return tile

    alone = hx.simulate(replicate, 101, batch_size=7)
    monkeypatch.setattr(program.Program, "on_device", spy)
    close(hx.simulate(replicate, 101, batch_size=7, devices=jax.local_devices()), alone, rtol=0)
    assert used == set(jax.local_devices())


def test_a_grid_compiles_once_for_each_shape_and_shares_its_draws():
    conditions = {"effect": [0, 0.5, 2], "n": np.array([4, 9])}
    before = program._compile.cache_info().misses
    means = hx.simulate(shifted, 4000, conditions=conditions)
    again = hx.simulate(shifted, 4000, conditions={"effect": [1.0], "n": [9]})
    assert program._compile.cache_info().misses - before == 2
    assert means.shape == (4000, 3, 2)
    close(means - means[:, :1], np.broadcast_to([[0], [0.5], [2]], means.shape), atol=1e-14)
    close(again[:, 0, 0], means[:, 0, 1] + 1, atol=1e-14)
    close(means[:, 0].std(0), np.array([1 / 2, 1 / 3]), rtol=0.04)


def test_a_changed_closure_is_never_missed():
    state = {"number": 1.0, "array": np.ones(2), "function": jnp.sin}

    def changing(key):
        return state["function"](jax.random.uniform(key)) * state["number"] * state["array"]

    first = hx.simulate(changing, 8)
    state["number"] = 2.0
    close(hx.simulate(changing, 8), 2 * first)
    state["array"][:] = 3
    close(hx.simulate(changing, 8), 6 * first)
    state["function"] = jnp.cos
    close(hx.simulate(changing, 8), 6 * np.sqrt(1 - first**2))


def gappy(key):
    u = jax.random.uniform(key, (2,), jnp.float32)
    return jnp.where(u[0] < 0.1, jnp.nan, 1e4 + u)


def test_reducing_equals_stacking_and_counts_failures():
    stacked = hx.simulate(gappy, 5000, batch_size=4096).astype(float)
    kept = stacked[~np.isnan(stacked[:, 0])]
    mean = hx.simulate(gappy, 5000, batch_size=4096, reduce="mean")
    close((mean.value, mean.mcse), (kept.mean(0), kept.std(0, ddof=1) / len(kept) ** 0.5))
    assert mean.reps.tolist() == [len(kept)] * 2 and mean.failed.tolist() == [5000 - len(kept)] * 2

    tracemalloc.start()
    mean = hx.simulate(gappy, 3_000_000, batch_size=4096, reduce="mean")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6  # half of what stacking would take
    assert abs(mean.value[1] - 10_000.5) < 4 * mean.mcse[1]


class Interrupting:
    """Runs some tasks, after which waiting for a result meets Ctrl-C."""

    def __init__(self, tasks):
        self.tasks = tasks

    def submit(self, function, *arguments):
        future, self.tasks = Future(), self.tasks - 1
        if self.tasks < 0:
            future.set_exception(KeyboardInterrupt())
        else:
            future.set_result(function(*arguments))
        return future


def test_an_interrupted_study_hands_back_what_it_finished():
    options = {"batch_size": 512, "conditions": {"effect": [0.0, 1.0], "n": [4]}}
    whole = hx.simulate(shifted, 4000, **options)
    with pytest.warns(UserWarning, match=r"after 1,024 of 4,000.*range\(1024, 4000\)"):
        part = hx.simulate(shifted, 4000, executor=Interrupting(5), **options)
    np.testing.assert_array_equal(part, whole[:1024])
    with pytest.warns(UserWarning, match="after 1,024"):
        mean = hx.simulate(shifted, 4000, executor=Interrupting(4), reduce="mean", **options)
    close(mean.value, part.mean(0))
    with pytest.raises(KeyboardInterrupt):
        hx.simulate(shifted, 4000, executor=Interrupting(0), **options)


def test_a_study_can_be_transformed():
    def mean_square(scale, seed):
        draws = hx.simulate(lambda key: scale * replicate(key)["z"], 100, seed, batch_size=7)
        return (draws**2).mean()

    slopes = jax.jit(jax.vmap(jax.grad(mean_square), (None, 0)))(3.0, jnp.array([5, 6]))
    close(slopes, np.array([6 * (hx.simulate(replicate, 100, s)["z"] ** 2).mean() for s in (5, 6)]))


def test_the_callers_precision_reaches_every_thread():
    with jax.enable_x64(False):
        assert hx.simulate(replicate, 100)["z"].dtype == np.float32


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"reps": 0}, ValueError, "reps must be at least 1"),
        ({"reps": 1e5}, TypeError, "reps must be a Python integer"),
        ({"reps": range(0, 9, 2)}, ValueError, "consecutive"),
        ({"reps": 2**40}, ValueError, "several seeds"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"reduce": "sum"}, ValueError, "reduce must be one of"),
        ({"devices": 4}, ValueError, "devices must be a list"),
        ({"executor": 4}, TypeError, "executor must be"),
        ({"conditions": {"n": 5}}, TypeError, "must be a list"),
        ({"conditions": {"n": []}}, ValueError, "is empty"),
        ({"replicate": hx.normal, "conditions": {"shape": [1, 2]}}, ValueError, "same shapes"),
        ({"replicate": lambda key: float(hx.normal(key))}, TypeError, "cannot be traced"),
        ({"replicate": lambda key: np.sin(hx.normal(key))}, TypeError, "cannot be traced"),
        ({"replicate": lambda key: None}, TypeError, "must return arrays"),
        ({"replicate": lambda k: hx.normal(k, 10**6), "reps": 10**9}, MemoryError, "reduce="),
    ],
)
def test_bad_requests_are_refused(arguments, error, words):
    with pytest.raises(error, match=words):
        hx.simulate(**{"replicate": replicate, "reps": 10, **arguments})


def test_a_replicate_that_ignores_its_key_is_noticed():
    with pytest.warns(UserWarning, match="does not use its key"):
        hx.simulate(lambda key: np.random.default_rng(0).normal(), 4)
