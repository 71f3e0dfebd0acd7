"""Time and working memory at one and ten times the usual sizes. It reads Linux's /proc."""

import multiprocessing
import re
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import layouts
import numpy as np
from harness import realistic, seconds

import hatrix as hx


def anonymous_bytes():
    """Resident memory, without the pages of mapped files, which the system can drop."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def dense(times, mapped=False):
    X, y = realistic(1000, 100, 5)
    arrays = [np.repeat(a, 84 * times, 0) for a in (X, y)]
    if mapped:
        maps = [np.memmap(tempfile.TemporaryFile(), float, "w+", shape=a.shape) for a in arrays]  # noqa: SIM115
        maps[0][:], maps[1][:] = arrays
        arrays = maps
    return partial(hx.ols, *arrays)


def gaps(times):
    return partial(hx.ols, *layouts.with_gaps(20_000 * times), nan_policy="omit")


def groups(times):
    return partial(hx.ols_groups, *layouts.grouped(50_000 * times))


def scan(times):
    G, Y, X = layouts.genotypes()
    return partial(hx.ols_scan, np.tile(G, (times, 1)), Y, X)


def rolling(times):
    return partial(hx.ols_rolling, *layouts.table(50_000 * times, 5), 250)


def stream(times):
    return partial(hx.ols_stream, [tuple(layouts.table(100_000, 20))] * 50 * times)


WORK = {
    "A NumPy batch of 0.4 GB": dense,
    "The same, memory-mapped": partial(dense, mapped=True),
    "20,000 responses with gaps": gaps,
    "50,000 groups": groups,
    "A scan of 20,000 candidates": scan,
    "50,000 rolling windows": rolling,
    "A stream of 5 million rows": stream,
}


def measure(name, times):
    """Seconds when warm, and the first call's peak megabytes beyond inputs and results."""
    call, samples, done = WORK[name](times), [anonymous_bytes()], threading.Event()

    def watch():
        while not done.wait(0.002):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch).start()
    results = sum(leaf.nbytes for leaf in jax.tree.leaves(call()))
    done.set()
    return seconds(call), (max(samples) - samples[0] - results) / 1e6


def main():
    print("\n| Work | Seconds | At 10× | Working MB | At 10× |\n|---|--:|--:|--:|--:|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for name in WORK:
            (t, mb), (t10, mb10) = (fresh.submit(measure, name, k).result() for k in (1, 10))
            print(f"| {name} | {t:.3f} | {t10:.2f} | {mb:,.0f} | {mb10:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
