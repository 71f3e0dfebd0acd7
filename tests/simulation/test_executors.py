import functools
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import numpy as np
import pytest
from oracles import close

import hatrix as hx

DRAW = functools.partial(hx.normal, shape=3)  # picklable by name


def test_threads_and_processes_give_the_local_results():
    expected = hx.simulate(DRAW, 20_000, batch_size=16)
    mean = hx.simulate(DRAW, 20_000, batch_size=16, reduce="mean")
    spawn = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(3), ProcessPoolExecutor(1, spawn)):
        with executor:
            options = {"batch_size": 16, "executor": executor}
            found = hx.simulate(DRAW, 20_000, **options)
            close(hx.simulate(DRAW, 20_000, reduce="mean", **options), mean, rtol=0)
        assert found.dtype == np.float64
        np.testing.assert_array_equal(found, expected)


def test_a_pool_that_forks_is_refused():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(ValueError, match="spawn"):
        hx.simulate(DRAW, 10, executor=pool)


def test_killing_a_dask_worker_changes_no_result(tmp_path):
    distributed = pytest.importorskip("distributed")
    table, marker = np.arange(3.0), str(tmp_path / "killed")

    def replicate(key, effect):
        return effect * table + jax.random.normal(key, (3,))

    def fatal(function, *arguments):
        """The first worker to take this task is killed while it holds it."""
        if not os.path.exists(marker):
            open(marker, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    class Sabotaged:
        def __init__(self, executor):
            self.executor, self.submitted = executor, 0

        def submit(self, *call):
            self.submitted += 1
            return self.executor.submit(*((fatal, *call) if self.submitted == 30 else call))

    options = {"batch_size": 50, "conditions": {"effect": [0.0, 1.0]}}
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        local_directory=str(tmp_path),
    )
    with cluster, distributed.Client(cluster) as client:
        found = hx.simulate(replicate, 1500, executor=Sabotaged(client.get_executor()), **options)
    assert os.path.exists(marker)
    np.testing.assert_array_equal(found, hx.simulate(replicate, 1500, **options))
