"""GPU-sized work in both precisions. On a CPU, the batches are a hundredth of the size.

Float32 is with JAX's x64 mode off. Peers then compute in float32, and hatrix still in float64.
"""

import functools
import itertools
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import large
import numpy as np
import peers
from harness import check, heading, report, seconds

import hatrix as hx

SHRINK = 100 if jax.default_backend() == "cpu" else 1
PRECISIONS = "float32", "float64"
jax.config.update("jax_default_matmul_precision", "highest")


def types_of(work, dtype):
    X, *others = large.WORK[work][1]
    others = [(shape[0] // SHRINK, *shape[1:]) for shape in others]
    X = (X[0] // SHRINK, *X[1:]) if len(X) > 2 or len(others) > 1 else X
    return list(map(jax.ShapeDtypeStruct, [X, *others], [dtype, dtype, "int32"]))


@functools.cache
def drawer(work, dtype):
    """An intercept, correlated columns and mixed units. Larger means would undo a float32 peer."""
    X, y, *codes = types_of(work, dtype)
    p = X.shape[-1]

    def draw(seed):
        keys = jax.random.split(jax.random.key(seed), 5)
        z = jax.random.normal(keys[0], X.shape, dtype)
        z = z + jax.random.normal(keys[1], (*X.shape[:-1], 1), dtype) + 1
        design = jnp.where(np.arange(p) == 0, 1, z * np.geomspace(1e-2, 1e3, p, dtype=dtype))
        response = z[..., 1:].mean(-1) + jax.random.normal(keys[2], y.shape, dtype)
        if "gaps" in work:
            response = jnp.where(jax.random.uniform(keys[3], y.shape) < 0.05, jnp.nan, response)
        most = y.shape[0] // large.GROUP
        groups = (jax.random.randint(keys[4], c.shape, 0, most, c.dtype) for c in codes)
        return design, response, *groups

    with jax.enable_x64(dtype == "float64"):
        return functools.partial(jax.jit(draw).lower(np.int32(0)).compile(), np.int32(0))


def compiled(work, dtype, side):
    with jax.enable_x64(dtype == "float64"):
        return jax.jit(large.WORK[work][0][side]).lower(*types_of(work, dtype)).compile()


def library_routines(X, y):
    """Coefficients only. These go through the models one by one, so a sample is scaled up."""
    sample = min(len(X), 1000)
    A, b, found = X[:sample], y[:sample], {}
    found["vmap(lstsq)"] = seconds(jax.jit(peers.lstsq), A, b) * len(X) / sample
    if find_spec("torch"):
        import torch

        sample = min(len(X), 50_000 if X.shape[1] <= 256 else 1000)
        A, b = torch.from_dlpack(X[:sample]), torch.from_dlpack(y[:sample])[..., None]
        taken = seconds(lambda: torch.linalg.lstsq(A, b).solution.sum().item())
        found["torch.linalg.lstsq"] = taken * len(X) / sample
    return found


def under_jit():
    cases = list(itertools.product(large.WORK, PRECISIONS))
    with ThreadPoolExecutor() as pool:
        programs = [[pool.submit(compiled, *case, side) for side in (0, 1)] for case in cases]
        list(pool.map(drawer, *zip(*cases, strict=True)))
    for (work, dtype), futures in zip(cases, programs, strict=True):
        with jax.enable_x64(dtype == "float64"):
            arrays, (ours, hand) = drawer(work, dtype)(), (future.result() for future in futures)
            first = [[a[:1000] for a in f(*arrays)] for f in (ours, hand)]
            check(*first, 3e-2 if dtype == "float32" else 1e-7)
            others = {"Cholesky by hand": seconds(hand, *arrays)}
            if large.WORK[work][0] is large.PLAIN:
                others |= library_routines(*arrays)
            share = f", 1/{SHRINK} of it" * (SHRINK > 1)
            report(f"{work}{share}, {dtype}", seconds(ours, *arrays), others)


def simulation():
    reps = 2_000_000 // SHRINK
    for dtype in PRECISIONS:

        def draw(key, dtype=dtype):
            z = jax.random.normal(key, (100, 5), dtype)
            return hx.add_intercept(z[:, 1:]), z[:, 0]

        def replicate(key, draw=draw):
            return peers.hatrix(*draw(key))

        @jax.jit
        def by_hand(key, draw=draw):
            return peers.cholesky(*jax.vmap(draw)(jax.random.split(key, reps)))

        with jax.enable_x64(dtype == "float64"):
            theirs = seconds(lambda f=by_hand: jax.device_get(f(jax.random.key(0))))
            ours = seconds(hx.simulate, replicate, reps)
        report(f"simulate, {reps:,} × 100 × 5, {dtype}", ours, {"Cholesky by hand": theirs})


def from_numpy():
    """From arrays in host memory to results there, on a shape that nothing else here has."""
    rng, shape = np.random.default_rng(0), (math.ceil(300_007 / SHRINK), 83, 6)
    X, y = hx.add_intercept(rng.normal(size=shape)), rng.normal(size=shape[:2])
    hand, times = jax.jit(peers.cholesky), []
    ways = peers.hatrix, lambda X, y: jax.device_get(hand(X, y))
    for way in ways:
        start = time.perf_counter()
        way(X, y)
        times.append((time.perf_counter() - start, seconds(way, X, y)))
    check(*(way(X, y) for way in ways))
    work, ((first, warm), theirs) = "{:,} × {} × {}, NumPy".format(*X.shape), times
    report(f"first call, {work}", first, {"Cholesky by hand": theirs[0]})
    others = {"Cholesky by hand": theirs[1], "tiled NumPy": seconds(peers.numpy_tiled, X, y)}
    report(work, warm, others)


def main():
    heading("GPU-sized work")
    for part in (under_jit, simulation, from_numpy):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
