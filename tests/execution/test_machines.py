import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import xarray as xr
from distributed import Client, LocalCluster
from oracles import close

import hatrix as hx

EXAMPLE = Path(__file__).parents[2] / "examples" / "several_machines.py"


def test_two_processes_get_the_answer_of_one(tmp_path, on_a_cpu):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    command, env["JAX_PLATFORMS"] = [sys.executable, EXAMPLE, tmp_path, address, "2"], "cpu"
    processes = [subprocess.Popen([*command, number], env=env) for number in "01"]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    parts = [np.load(tmp_path / f"part{number}.npz") for number in "01"]
    example = runpy.run_path(str(EXAMPLE))
    fit = hx.ols(*hx.simulate(example["draw"], example["MODELS"]))
    close(np.concatenate([part["coef"] for part in parts]), fit.coef, atol=1e-6)
    close(np.concatenate([part["tvalue"] for part in parts]), fit.tvalue[:, 1], atol=1e-5)


def test_trends_with_gaps_on_a_dask_cluster(tmp_path):
    rng = np.random.default_rng(0)
    values = 280 + rng.normal(size=(30, 8, 4))
    values[rng.random(values.shape) < 0.1] = np.nan
    field = xr.DataArray(values, {"time": 1990.0 + np.arange(30)}, ("time", "lat", "lon"))
    cluster = LocalCluster(
        n_workers=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        local_directory=str(tmp_path),
    )
    with cluster, Client(cluster):
        lazy = hx.ols_xarray(None, field.chunk(lat=4), "time")
        assert lazy.coef.chunks
        found = lazy.compute()
    expected = field.polyfit("time", 1, skipna=True).polyfit_coefficients.sel(degree=1)
    close(found.coef.sel(term="trend").values, expected.values, rtol=1e-7)
    close(found.nobs.values, field.count("time").values)
