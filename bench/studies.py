"""A small grid of conditions in a fresh process, beside a replicate written by hand in JAX.

`python bench/studies.py` starts a process for each way, and imports are not timed.
"""

import functools
import itertools
import json
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from harness import check, heading, report
from scipy import stats

import hatrix as hx

REPS = 1000
GRID = {"n": [20, 50, 100], "spread": [0.0, 1.0], "cov": ["classical", "HC3"]}


def draw(key, n, spread):
    x, noise = jax.random.normal(key, (2, n))
    return jnp.stack([jnp.ones(n), x], -1), 1 + 2 * x + noise * jnp.exp(spread * x)


def with_hatrix(key, n, spread, cov):
    lower, upper = hx.ols(*draw(key, n, spread), cov=cov).conf_int()
    return lower[1], upper[1]


def by_hand(key, spread, n, cov):
    X, y = draw(key, n, spread)
    weights = jnp.linalg.solve(X.T @ X, X.T)
    coef = weights @ y
    residuals = y - X @ coef
    if cov == "HC3":
        variances = (residuals / (1 - (X * weights.T).sum(1))) ** 2
    else:
        variances = residuals @ residuals / (n - 2)
    half = stats.t.isf(0.025, n - 2) * jnp.sqrt((weights[1] ** 2 * variances).sum())
    return coef[1] - half, coef[1] + half


@functools.cache
def compiled(n, cov):
    def one(index, spread):
        return by_hand(jax.random.fold_in(jax.random.key(0), index), spread, n, cov)

    return jax.jit(jax.vmap(one, (0, None)))


def plain_jax():
    cells = itertools.product(*GRID.values())
    found = np.array([compiled(n, cov)(np.arange(REPS), spread) for n, spread, cov in cells])
    return found.transpose(1, 2, 0)


WAYS = {
    "hatrix": lambda: hx.simulate(with_hatrix, REPS, conditions=GRID),
    "By hand, under jit and vmap": plain_jax,
    "By hand, under hx.simulate": lambda: hx.simulate(by_hand, REPS, conditions=GRID),
}


def measure(way):
    """The seconds of a first and a second study, and the mean limits in each condition."""
    jax.devices()
    times = []
    for _ in range(2):
        start = time.perf_counter(), time.process_time()
        limits = np.reshape(WAYS[way](), (2, REPS, -1))
        times += [time.perf_counter() - start[0], time.process_time() - start[1]]
    print(json.dumps([times, limits.mean(1).tolist()]))


def main():
    heading("A grid of 3 n × 2 spreads × 2 covariances, 1,000 replicates")
    found = {w: json.loads(subprocess.check_output([sys.executable, __file__, w])) for w in WAYS}
    times, limits = found.pop("hatrix")
    for _, theirs in found.values():
        check(np.array(limits), np.array(theirs), rtol=1e-9)
    for i, work in enumerate(["First study", "First study, processor time", "Second study"]):
        report(work, times[i], {way: theirs[i] for way, (theirs, _) in found.items()})


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
