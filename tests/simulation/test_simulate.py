import pickle
import re
import threading
import time
import tracemalloc
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx
from hatrix._execution import thread_pool
from hatrix._execution.primitive import without_constants
from hatrix._simulation import gather, program, tasks, traces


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


def uneven(key, n):
    """Larger samples get smaller tiles."""
    return {"estimate": jax.random.uniform(key, (n,))[:2].sum(), "truth": 1.0}


@pytest.mark.parametrize("reduce", [None, "mean", "performance"])
@pytest.mark.parametrize("sizes", [[4, 5, 6], [4, 20_000, 3000]])
def test_after_ctrl_c_each_replicate_counts_once(monkeypatch, reduce, sizes):
    monkeypatch.setattr(program, "_LARGEST_TILE", 64)

    def run(reps, **more):
        return hx.simulate(uneven, reps, conditions={"n": sizes}, reduce=reduce, **more)

    def numbers(found):
        return found.bias if reduce == "performance" else found["estimate"]

    whole = run(500)
    for allowed in (10, 11, 12, 19):
        with pytest.warns(UserWarning, match="Interrupted") as caught:
            part = run(500, executor=Interrupting(allowed))
        done = int(re.search(r"range\((\d+), 500\)", str(caught[0].message))[1])
        counted = numbers(part).reps if reduce else len(numbers(part))
        assert 0 < done < 500 and np.all(counted == done)
        close(numbers(hx.merge_studies([part, run(range(done, 500))])), numbers(whole))


def test_ctrl_c_stops_the_threads_of_a_local_study(monkeypatch):
    tiles, add = [], gather.Tallied.add

    def interrupted(self, *round):
        if self.finished:
            raise KeyboardInterrupt
        add(self, *round)

    def slow(self, task, start, tile=tasks.Runner._tile):
        time.sleep(0.01)
        tiles.append(threading.current_thread())
        return tile(self, task, start)

    monkeypatch.setattr(gather.Tallied, "add", interrupted)
    monkeypatch.setattr(tasks.Runner, "_tile", slow)
    with pytest.warns(UserWarning, match="after 7 of"):
        hx.simulate(replicate, 10**6, batch_size=7, reduce="mean")
    ran = len(tiles)
    time.sleep(0.05)
    assert len(tiles) == ran and set(tiles) <= thread_pool._threads


def test_only_normal_draws_are_rewritten_and_none_changes():
    def draws(key):
        kinds = jax.random.normal, jax.random.uniform, jax.random.laplace
        return [kind(key, (3, 2), dtype) for kind in kinds for dtype in (float, jnp.float32)]

    key = jax.random.key(0)
    before = without_constants(jax.make_jaxpr(draws)(key))
    after = traces.with_flat_draws(before)
    assert sum(a is not b for a, b in zip(before.eqns, after.eqns, strict=True)) == 2
    close(jax.core.eval_jaxpr(after, [], key), draws(key), rtol=0)


@pytest.mark.parametrize("library", [None, "pandas", "polars", "pyarrow"])
def test_scenarios_run_along_one_axis(library):
    rows = [{"effect": 0.0, "n": 9}, {"n": 4, "effect": 0.5}, {"effect": 2.0, "n": 9}]
    if library is not None:
        module = pytest.importorskip(library)
        rows = (module.Table.from_pylist if library == "pyarrow" else module.DataFrame)(rows)
    grid = hx.simulate(shifted, 64, conditions={"effect": [0.0, 0.5, 2.0], "n": [4, 9]})
    close(hx.simulate(shifted, 64, conditions=rows), grid[:, [0, 1, 2], [1, 0, 1]], rtol=0)
    table = hx.simulate(shifted, 64, conditions=rows, reduce="mean").table()
    assert (table["effect"], table["n"]) == ([0, 0.5, 2], [9, 4, 9])
    close(np.array(table["value"]), grid[:, [0, 1, 2], [1, 0, 1]].mean(0))


def test_means_have_a_table_and_keep_their_structure():
    def nested(key, value):
        z = value + jax.random.uniform(key, (2,))
        return {"z": z, "a": {"b": z[0]}}

    options = {"conditions": {"value": [0.0, 1.0]}}
    z = hx.simulate(nested, 64, **options)["z"].mean(0)
    found = hx.simulate(nested, 64, reduce="mean", **options)
    table = pickle.loads(pickle.dumps(found)).table()
    assert list(table) == ["value_", "quantity", "value", "mcse", "reps", "failed"]
    assert table["quantity"] == ["z[0]", "z[1]", "a.b"] * 2
    close(np.array(table["value"]), z[:, [0, 1, 0]].ravel())
    assert isinstance(found, dict) and isinstance(found["a"]["b"], hx.Measure)
    values = jax.tree.map(lambda m: m.value, found, is_leaf=lambda m: isinstance(m, hx.Measure))
    close(values["z"], z)
    pair = hx.simulate(lambda key: tuple(jax.random.uniform(key, (2,))), 64, reduce="mean")
    assert pair.table()["quantity"] == ["0", "1"] and pair[1].table()["value"] == [pair[1].value]


def test_parts_that_do_not_belong_together_do_not_merge():
    def run(reps, seed=0, effect=0.0, reduce="mean"):
        options = {"conditions": {"effect": [effect], "n": [4]}, "reduce": reduce}
        return hx.simulate(shifted, reps, seed, 64, **options)

    both = hx.merge_studies([run(range(64, 128)), run(64), run(64, seed=1)])
    assert both.table()["reps"] == [192]
    for other, words in [
        (run(range(127, 191)), "overlap"),
        (run(64, seed=2, effect=1.0), "conditions"),
        (run(64, seed=2, reduce=None), "same reduce"),
    ]:
        with pytest.raises(ValueError, match=words):
            hx.merge_studies([both, other])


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
        ({"conditions": [1, 2]}, TypeError, "list of scenarios"),
        ({"conditions": []}, ValueError, "is empty"),
        ({"conditions": [{"a": 1}, {"b": 1}]}, ValueError, "same conditions"),
        ({"checkpoint": True}, TypeError, "path of a file"),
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
