"""What a process needs to run for days."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import hatrix as hx
from hatrix._execution import hardware


def test_new_shapes_under_vmap_compile_no_solver(monkeypatch):
    def maps():
        return hardware._read(Path("/proc/self/maps")).count("\n")

    monkeypatch.setenv("HATRIX_ENGINE", "numpy")
    rng, before = np.random.default_rng(0), maps()
    for n in range(10, 60):
        X, y = rng.normal(size=(3, n, 2)), rng.normal(size=(3, n))
        assert jax.vmap(lambda X, y: hx.ols(X, y).stderr)(X, y).shape == (3, 2)
    assert maps() - before < 50 * 20


def test_compiled_code_is_forgotten_before_the_memory_maps_run_out(monkeypatch):
    cleared, files = [], {"max_map_count": "100", "maps": "\n" * 50}
    monkeypatch.setattr(hardware, "_read", lambda path: files[path.name])
    monkeypatch.setattr(hardware, "_programs", itertools.repeat(0))
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    hardware.make_room_for_a_program()
    assert not cleared
    files["maps"] = "\n" * 70
    hardware.make_room_for_a_program()
    assert cleared


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("5:memory:/", "memory/memory.limit_in_bytes")],
)
def test_the_memory_guard_heeds_a_container(group, file, tmp_path):
    for path, text in [("proc/self/cgroup", group), (f"sys/fs/cgroup/{file}", "4096\n")]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert hardware.host_memory(tmp_path) == (4096 if hasattr(os, "sysconf") else np.inf)


def test_threads_that_share_a_gradient_of_gls_do_not_hang():
    script = """
import jax, numpy as np, hatrix as hx
from concurrent.futures import ThreadPoolExecutor
rng = np.random.default_rng(0)
X, y, A = rng.normal(size=(64, 40, 2)), rng.normal(size=(64, 40)), rng.normal(size=(64, 40, 50))
gradient = jax.jit(jax.grad(lambda V: hx.gls(X, y, V).coef.sum()))
expected = np.asarray(gradient(A @ A.mT))
with ThreadPoolExecutor(4) as pool:
    assert all(pool.map(lambda _: (gradient(A @ A.mT) == expected).all(), range(40)))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
