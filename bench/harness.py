"""What every benchmark shares: realistic data, a timer, and a table of ratios."""

import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from hatrix._execution import cores, ledger

jax.config.update("jax_enable_x64", True)
POOL, BLAS = ThreadPoolExecutor(cores()), ThreadpoolController()


def realistic(models, n, p, seed=0, dtype=np.float64):
    """An intercept and columns that correlate at 0.5, with means up to 100 sd and mixed units."""
    rng = np.random.default_rng(seed)
    units = np.geomspace(1e-2, 1e3, p)
    X = rng.standard_normal((models, n, p))
    X += rng.standard_normal((models, n, 1)) + rng.uniform(1, 100, p)
    X *= units
    X[..., 0] = 1
    coef = rng.standard_normal((models, p)) / np.r_[1, units[1:]]
    y = np.einsum("bnp,bp->bn", X, coef) + rng.standard_normal((models, n))
    return X.astype(dtype, copy=False), y.astype(dtype, copy=False)


def seconds(function, *args, budget=0.3):
    """The best time of at least three calls, once hatrix has compiled all that it ever would."""
    charge = ledger.Account.charge
    ledger.Account.charge = lambda own, tiles, models: charge(own, 1e9 * tiles, 1e9 * models)
    try:
        jax.block_until_ready(function(*args))  # a small first call is always on NumPy
        return _best(function, args, budget)
    finally:
        ledger.Account.charge = charge


def _best(function, args, budget):
    jax.block_until_ready(function(*args))
    times, begun = [], time.perf_counter()
    while len(times) < 3 or time.perf_counter() - begun < budget:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return min(times)


def tiled(function, *arrays, nbytes=1 << 20):
    """A NumPy peer at its best: on tiles of 1 MB, with a thread for each core and one of BLAS."""
    step = max(1, nbytes // arrays[0][0].nbytes)
    tiles = ([a[i : i + step] for a in arrays] for i in range(0, len(arrays[0]), step))
    with BLAS.limit(limits=1):
        parts = list(POOL.map(lambda tile: function(*tile), tiles))
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def in_fresh_process(script, *words, times=3):
    """The least of the seconds that a script prints, in a new process each time."""
    command = [sys.executable, script, *map(str, words)]
    return min(float(subprocess.check_output(command)) for _ in range(times))


def check(ours, theirs, rtol=1e-5):
    """Stop unless two pytrees agree, relative to each entry or to the typical one."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * np.nanmedian(np.abs(b)))


def heading(title):
    device = jax.devices()[0]
    print(
        f"\n{title}: {device.device_kind}, {os.cpu_count()} cores, {platform.machine()}, "
        f"JAX {jax.__version__}, NumPy {np.__version__}\n"
    )
    print("| Work | hatrix, ms | Peer | Peer, ms | Ratio |\n|---|--:|---|--:|--:|")


def report(work, ours, peers):
    """Rows of the table, from hatrix's seconds and each peer's. Above 1, hatrix is faster."""
    for i, (peer, theirs) in enumerate(peers.items()):
        left = f"{work} | {_figure(ours * 1e3)}" if i == 0 else " | "
        print(
            f"| {left} | {peer} | {_figure(theirs * 1e3)} | {_figure(theirs / ours)} |", flush=True
        )


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
