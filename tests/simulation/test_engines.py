"""A short study runs in pieces, a long one is compiled whole, and their results agree."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx
from hatrix._execution import data, execute, ledger, primitive, xp
from hatrix._simulation import pieces, program, tasks


@pytest.fixture(autouse=True)
def free_choice(monkeypatch, on_a_cpu):
    monkeypatch.delenv("HATRIX_ENGINE", raising=False)
    ledger.account.cache_clear()


@pytest.fixture
def compiled(monkeypatch):
    """What is compiled: "piece" or "whole" for each program."""
    seen, compile_tile = [], pieces.compile_tile
    for module, name in [(pieces, "piece"), (program, "whole")]:
        spy = lambda *a, name=name: seen.append(name) or compile_tile(*a)  # noqa: E731
        monkeypatch.setattr(module, "compile_tile", spy)
    return seen


def draw(key, n=12, spread=0.5):
    x, noise = jax.random.uniform(key, (2, n))
    return hx.add_intercept(x), x + noise * jnp.exp(spread * x)


def interval(key, n=12, spread=0.5, cov="classical", level=0.95):
    lower, upper = hx.ols(*draw(key, n, spread), cov=cov).conf_int(level)
    return lower[1], upper[1]


def apply(function, values):
    return execute(function, data(values, values.ndim, np.dtype(float)))


def decay(values):
    return xp.exp(-values)


def tail(key):
    """A replicate with a step of hatrix's that is quick to compile."""
    return apply(decay, jax.random.uniform(key))


def test_a_grid_neither_traces_nor_compiles_the_solver_and_a_pilot_warms_it(monkeypatch, compiled):
    monkeypatch.setattr(primitive.Step, "traced", None)
    grid = {"n": [7, 9], "spread": [0.0, 1.0], "cov": ["classical", "HC3"]}
    pilot = hx.simulate(interval, 1, conditions=grid)
    assert compiled == ["piece"] * 3  # the draws for each n, and the indexing of the limits
    found = hx.simulate(interval, 1025, conditions=grid)
    assert len(compiled) == 3
    close(pilot[0], found[0][:1])

    X, y = hx.simulate(lambda key: draw(key, 9, 1.0), 1025)
    weights = np.linalg.pinv(X)
    coef, leverage = np.einsum("bpn,bn->bp", weights, y), np.einsum("bnp,bpn->bn", X, weights)
    residuals = (y - np.einsum("bnp,bp->bn", X, coef)) / (1 - leverage)
    half = 2.3646242515927844 * np.linalg.norm(weights[:, 1] * residuals, axis=1)
    close([limit[:, 1, 1, 1] for limit in found], [coef[:, 1] - half, coef[:, 1] + half])


DESIGN = hx.add_intercept(np.arange(12.0))


def nested(key):
    """A fixed design, vmap, jit, draws that depend on a fit, and results that are constant."""
    first, second = jax.random.split(key)
    y = jax.random.uniform(first, (3, 12))
    slopes = jax.jit(jax.vmap(lambda y: hx.ols(DESIGN, y).coef[1]))
    again = slopes(y)[:, None] * DESIGN[:, 1] + jax.random.uniform(second, (12,))
    return {"y": y, "twice": slopes(again), "truth": 2.0, "rank": hx.ols(DESIGN, y[0]).rank}


@pytest.mark.parametrize(("x64", "rtol"), [(True, 1e-9), (False, 1e-4)])
def test_pieces_follow_any_flow_of_values(compiled, x64, rtol):
    with jax.enable_x64(x64):
        found = hx.simulate(nested, 300, batch_size=299)
        assert "whole" not in compiled
        extra = hx.simulate(lambda key: jax.random.uniform(jax.random.split(key)[1], (12,)), 300)
    slope = np.linalg.pinv(DESIGN)[1]
    close(found["twice"], found["y"] @ slope + (extra @ slope)[:, None], rtol=rtol, atol=rtol / 100)
    assert found["twice"].dtype == (np.float64 if x64 else np.float32)
    assert np.all(found["truth"] == 2) and np.all(found["rank"] == 2)


@pytest.mark.parametrize("shuffled", [False, True])
def test_groups_may_be_fixed_or_drawn(shuffled):
    def replicate(key):
        y, groups = jax.random.uniform(key, (12,)), np.arange(12) % 3
        groups = groups[::-1] if not shuffled else jnp.argsort(y) % 3
        return y, groups, hx.ols_groups(np.ones((12, 1)), y, groups, 3).coef[:, 0]

    y, groups, means = hx.simulate(replicate, 20)
    close(means, np.stack([(y * (groups == g)).sum(1) / 4 for g in range(3)], 1))


@pytest.mark.parametrize("x64", [False, True])
def test_a_rehearsal_gives_the_types_that_a_trace_does(x64):
    with jax.enable_x64(x64):
        steps = program.Program(lambda key: interval(key, cov="HC3"), ()).code.trace.eqns
        calls = [
            (step, [a.aval for a in s.invars]) for s in steps if (step := primitive.step_of(s))
        ]
        assert calls
        for step, types in calls:
            assert step.rehearsal(*types).types == list(step.traced(*types).out_avals)


def test_what_numpy_cannot_run_is_compiled(compiled):
    def keyed(key):
        return jax.random.bernoulli(key, tail(key))

    def looped(key):
        return jax.lax.map(tail, jax.random.split(key))

    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(40))
    for replicate in (keyed, looped):
        close(hx.simulate(replicate, 40), jax.jit(jax.vmap(replicate))(keys))
    assert compiled == ["whole"] * 2


def test_work_adds_up_until_it_repays_compiling(monkeypatch):
    def whole(reps):
        return tasks.choose_engines(tasks.trace_cells(interval, {}), reps, None)[0]

    choices = [whole(100_000) for _ in range(40)]
    assert choices == sorted(choices) and not choices[0] and choices[-1]
    ledger.account.cache_clear()
    assert whole(10**7)
    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    assert not whole(10**9)
    ledger.account.cache_clear()
    monkeypatch.setenv("HATRIX_ENGINE", "jax")
    assert whole(1)


def test_the_engines_agree_and_workers_follow_the_choice(monkeypatch, compiled):
    expected = hx.simulate(tail, 3000)
    with ThreadPoolExecutor(2) as pool:
        close(hx.simulate(tail, 3000, executor=pool), expected, rtol=0)
        assert "whole" not in compiled
        monkeypatch.setenv("HATRIX_ENGINE", "jax")
        hx.simulate(tail, 10, executor=pool)
    close(hx.simulate(tail, 3000), expected, rtol=1e-12)
    hx.simulate(tail, 200_000, reduce="mean")
    assert compiled.count("whole") == 1


def test_a_checkpoint_keeps_its_engine_until_it_is_extended(tmp_path, monkeypatch):
    options = {"batch_size": 64, "reduce": "mean"}
    whole, tile, engines = hx.simulate(tail, 200, **options), tasks.Runner._tile, set()

    def failing(self, task, start):
        if start == 128:
            raise OSError("lost")
        return tile(self, task, start)

    options["checkpoint"] = tmp_path / "study"
    monkeypatch.setattr(tasks.Runner, "_tile", failing)
    with pytest.raises(OSError, match="lost"):
        hx.simulate(tail, 200, **options)
    monkeypatch.setattr(tasks.Runner, "_tile", lambda *a: engines.add(a[0].study.whole) or tile(*a))
    ledger.account(program.Program(tail, ()).code).saved = 1e9
    close(hx.simulate(tail, 200, **options), whole, rtol=0)
    assert engines == {(False,)}
    assert hx.simulate(tail, 300, **options).reps == 300 and (True,) in engines


@pytest.mark.parametrize(
    "changed",
    [
        lambda key: interval(key, cov="HC2"),
        lambda key: interval(key, cov="HC3", level=0.9),
    ],
)
def test_another_analysis_is_refused(tmp_path, changed):
    hx.simulate(lambda key: interval(key, cov="HC3"), 8, checkpoint=tmp_path / "study")
    with pytest.raises(ValueError, match="its replicate computed something else"):
        hx.simulate(changed, 8, checkpoint=tmp_path / "study")


def test_a_fingerprint_tells_steps_of_one_shape_apart():
    def scaled(factor):
        return lambda key: apply(lambda y: factor * y, draw(key)[1])

    def field(name, **options):
        return lambda key: getattr(hx.ols(*draw(key), **options), name)

    replicates = [field(name) for name in ("stderr", "tvalue", "pvalue", "log_pvalue")]
    replicates += [field("stderr", cov="HAC", lags=lags) for lags in (1, 2)]
    replicates += [field("stderr", nan_policy="omit"), field("stderr", ginv="min_norm")]
    replicates += [scaled(2.0), scaled(3.0), scaled(3.0)]
    prints = [program.Program(replicate, ()).fingerprint() for replicate in replicates]
    assert len(set(prints)) == len(prints) - 1 and prints[-1] == prints[-2]


FINGERPRINT = """
import hatrix as hx
from hatrix._simulation.program import Program

def replicate(key):
    x, y = hx.normal(key, (2, 8))
    fit = hx.ols(hx.add_intercept(x), y, cov="HC3")
    return fit.conf_int(), fit.pvalue

print(Program(replicate, ()).fingerprint())
"""


def test_a_fingerprint_is_the_same_in_a_process_with_another_engine(capsys):
    settings = os.environ | {"HATRIX_ENGINE": "jax", "JAX_ENABLE_X64": "1"}
    other = subprocess.check_output([sys.executable, "-c", FINGERPRINT], env=settings, text=True)
    exec(FINGERPRINT, {})
    assert capsys.readouterr().out == other
