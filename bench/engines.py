"""How near hatrix's choice of engine comes to the better one in hindsight.

Each engine's first and warm calls are timed, and the call at which hatrix would switch is read
from its ledger. The last column is the worst ratio over runs of 1 to 10,000 equal calls.
"""

import functools
import os
import time

import numpy as np
from harness import _best, realistic

import hatrix as hx
from hatrix._execution import host, ledger


def measure(call):
    """For each program that a call runs: its seconds on NumPy, to compile, and compiled."""
    loops, run = [], host.HostLoop.run

    def recorded(loop, *how):
        loops.append((loop, how))
        return run(loop, *how)

    host.HostLoop.run = recorded
    ledger.account.cache_clear()
    host._compile.cache_clear()
    call()
    host.HostLoop.run = run
    for loop, how in loops:
        slow = _best(loop.run, ["numpy", *how[1:]], 0.1)
        if "numpy" in how:
            yield slow, 0, slow, np.inf
            continue
        account = ledger.account(loop.program)
        host._compile.cache_clear()
        start = time.perf_counter()
        loop.run("jax")
        first, fast = time.perf_counter() - start, _best(loop.run, ["jax"], 0.1)
        yield slow, first - fast, fast, np.ceil(account.price / max(account.saved, 1e-9)) - 1


def fit(X, y, **options):
    found = hx.ols(X, y, **options)
    return found.stderr, found.pvalue


def main():
    assert "HATRIX_ENGINE" not in os.environ
    print(
        "\n| Work | NumPy, ms | Compiling, ms | Compiled, ms | Worst ratio |\n|---|--:|--:|--:|--:|"
    )
    calls = np.arange(1, 10_001)
    for shape in [(1, 50, 4), (1000, 100, 5), (50_000, 60, 6), (1_000_000, 20, 3), (300, 300, 30)]:
        slow, compiling, fast, waited = np.array(
            list(measure(functools.partial(fit, *realistic(*shape))))
        ).T
        early = np.minimum(calls[:, None], waited)
        chosen = (
            early * slow + (calls[:, None] > waited) * compiling + (calls[:, None] - early) * fast
        ).sum(1)
        better = np.minimum(calls * slow.sum(), compiling.sum() + calls * fast.sum())
        figures = " | ".join(f"{1e3 * a.sum():,.1f}" for a in (slow, compiling, fast))
        print("| {:,} × {} × {} |".format(*shape), figures, f"| {(chosen / better).max():.1f} |")


if __name__ == "__main__":
    main()
