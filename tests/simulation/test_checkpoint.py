import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx
from hatrix._simulation import checkpoint, program, tasks

HERE = Path(__file__).parent
TABLE = np.arange(3.0)


def replicate(key, effect, n):
    z = jax.random.uniform(key, (n,))
    return {"b": {"estimate": effect + z.mean()}, "a": {"estimate": z[0] + jnp.sum(TABLE * z[:3])}}


OPTIONS = {"replicate": replicate, "conditions": {"effect": [0.0, 1.0], "n": [3]}, "batch_size": 16}


def numbers(found):
    return [found.empirical_stderr, found.relative_precision] if hasattr(found, "bias") else found


@pytest.fixture
def starts(monkeypatch):
    """The first replicate of each tile that is run."""
    seen, tile = [], tasks.Runner._tile
    monkeypatch.setattr(tasks.Runner, "_tile", lambda *a: seen.append(a[2]) or tile(*a))
    return seen


@pytest.mark.parametrize("reduce", [None, "mean", "performance"])
def test_a_checkpoint_is_read_and_extended(tmp_path, starts, reduce):
    options = OPTIONS | {"reduce": reduce}
    whole = hx.simulate(reps=range(5, 200), **options)
    options["checkpoint"] = tmp_path / "new" / "study"
    first = hx.simulate(reps=range(5, 50), **options)
    starts.clear()
    close(numbers(hx.simulate(reps=range(5, 50), **options)), numbers(first), rtol=0)
    assert not starts
    with ThreadPoolExecutor(2) as pool:
        close(numbers(hx.simulate(reps=range(5, 200), executor=pool, **options)), numbers(whole))
    assert min(starts) == 50 and os.listdir(tmp_path / "new") == ["study"]
    if reduce is None:
        close(hx.simulate(reps=range(5, 50), **options), first, rtol=0)
        starts.clear()
        close(hx.simulate(reps=range(5, 200), **options), whole, rtol=0)
        assert not starts
    else:
        with pytest.raises(ValueError, match="more than the 45"):
            hx.simulate(reps=range(5, 50), **options)


KILLED = """
import os, signal, sys
import jax, numpy as np
import hatrix as hx
from hatrix._simulation import checkpoint

def replicate(key, transform):
    x, y = hx.normal(key, (2, 8))
    return jax.nn.relu(transform(hx.ols(x[:, None], y).coef[0]) + np.ones(2))

def study(reps, **options):
    grid = {"transform": [lambda b: 2 * b]}
    return hx.simulate(replicate, reps, 3, 16, conditions=grid, reduce="mean", **options)

def fatal(file, *arrays, save=np.savez, **header):
    save(file, *arrays, **header)
    if arrays[0].max() == 64:
        file.truncate(100)
        os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    checkpoint.INTERVAL = checkpoint._PATIENCE = 0
    np.savez = fatal
    study(100, checkpoint=sys.argv[1])
"""


def test_a_study_that_is_killed_while_it_saves_resumes_in_another_process(tmp_path, starts):
    path, names = tmp_path / "study.npz", {"__name__": "resumed"}
    killed = subprocess.run([sys.executable, "-c", KILLED, path], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    exec(KILLED, names)
    found = names["study"](100, checkpoint=path)
    assert min(starts) == 48 and os.listdir(tmp_path) == ["study.npz"]
    close(found, names["study"](100), rtol=1e-12)
    assert names["study"](10_000, checkpoint=path).reps.min() == 10_000


def test_an_error_keeps_the_work_and_resuming_changes_no_bit(tmp_path, monkeypatch, starts):
    options = OPTIONS | {"reps": 200, "reduce": "performance"}
    whole, tile = hx.simulate(**options), tasks.Runner._tile

    def failing(self, task, start):
        if (task.cell, start) == (1, 96):
            raise OSError("lost")
        return tile(self, task, start)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="lost"):
        patch.setattr(tasks.Runner, "_tile", failing)
        hx.simulate(checkpoint=tmp_path / "study", **options)
    starts.clear()
    close(numbers(hx.simulate(checkpoint=tmp_path / "study", **options)), numbers(whole), rtol=0)
    assert min(starts) == 96


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"seed": 1}, "seed"),
        ({"reduce": "mean"}, "reduce"),
        ({"reps": range(1, 64)}, "first replicate"),
        ({"conditions": {"effect": [0.0, 1 + 1e-12], "n": [3]}}, "conditions"),
        ({"conditions": {"effect": [0.0, 1.0], "n": [4]}}, "conditions"),
        ({"conditions": {"n": [3], "effect": [0.0, 1.0]}}, "conditions"),
        ({"replicate": lambda key, effect, n: replicate(key, effect + 1e-9, n)}, "replicate"),
    ],
)
def test_another_study_is_refused(tmp_path, change, words):
    options = OPTIONS | {"reps": 32, "checkpoint": tmp_path / "study"}
    hx.simulate(**options)
    before = options["checkpoint"].read_bytes()
    with pytest.raises(ValueError, match=f"another study.* its {words}"):
        hx.simulate(**options | change)
    assert options["checkpoint"].read_bytes() == before


def test_a_fingerprint_sees_data_inner_functions_and_callbacks_but_no_addresses():
    def fingerprint(outer=0.0, inner=0.0, number=1.0, function=jnp.sin, double=False):
        data, hidden = np.zeros(5000), np.zeros(5000)
        data[2500], hidden[2500] = outer, inner
        call = (lambda x: 2 * x) if double else (lambda x: 3 * x)

        def one(key):
            z = jax.jit(lambda u: function(u * hidden + number))(jax.random.uniform(key)) + data
            return jax.pure_callback(call, z, z, vmap_method="expand_dims")

        return program.Program(one, ()).fingerprint()

    changes = [{"outer": 1}, {"inner": 1}, {"number": 2.0}, {"function": jnp.cos}, {"double": True}]
    assert len({fingerprint(**change) for change in [{}, {}, *changes]}) == 1 + len(changes)


def test_a_damaged_file_is_refused_and_kept(tmp_path):
    path = tmp_path / "study"
    options = OPTIONS | {"reps": 32, "checkpoint": path}
    expected, sound, refused = hx.simulate(**options), path.read_bytes(), 0
    flipped = (
        sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :] for at in range(0, len(sound), 29)
    )
    for content in [b"", b"my notes", sound[:-1], sound[: len(sound) // 2], *flipped]:
        path.write_bytes(content)
        try:
            close(hx.simulate(**options), expected, rtol=0)  # such as a changed date
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        assert path.read_bytes() == content
    assert refused > 0.9 * len(sound) / 29


def test_the_stored_sample_of_version_1_resumes_and_a_later_version_is_refused(
    tmp_path, monkeypatch, starts
):
    monkeypatch.setattr(program.Program, "fingerprint", lambda _: "any version of JAX")
    path = shutil.copy(HERE / "checkpoint_v1.npz", tmp_path)
    options = OPTIONS | {"reps": 64, "reduce": "performance"}
    found = hx.simulate(checkpoint=path, **options)
    assert min(starts) == 32
    close(numbers(found), numbers(hx.simulate(**options)))

    header = json.loads(np.load(path, allow_pickle=False)["header"].item())
    np.savez(path, header=json.dumps(header | {"version": checkpoint.VERSION + 1}))
    with pytest.raises(ValueError, match="format version 2"):
        hx.simulate(checkpoint=path, **options)
