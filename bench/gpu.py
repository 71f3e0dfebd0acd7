"""GPU-sized work in both precisions. On a CPU, the batches are a hundredth of the size."""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import peers
from harness import check, heading, realistic, report, seconds

import hatrix as hx

SHRINK = 100 if jax.default_backend() == "cpu" else 1


def on_device(models, n, p, dtype):
    """A thousand designs, repeated. They are centred, or Cholesky in float32 would give NaN."""
    X, y = realistic(1000, n, p)
    X[..., 1:] -= X[..., 1:].mean(1, keepdims=True)
    arrays = X, y - y.mean(1, keepdims=True) + 1
    return [jnp.repeat(jnp.asarray(a, dtype), models // SHRINK // 1000, 0) for a in arrays]


def torch_seconds(X, y):
    import torch

    A, b = torch.from_dlpack(X), torch.from_dlpack(y)[..., None]
    return seconds(lambda: torch.linalg.lstsq(A, b).solution.sum().item())


def own_designs(dtype):
    named = {"Cholesky by hand": peers.cholesky, "vmap(lstsq)": peers.lstsq}
    for shape in [(1_000_000, 100, 5), (100_000, 500, 20)]:
        X, y = on_device(*shape, dtype)
        work, ours = "{:,} × {} × {}, {}".format(*X.shape, dtype), jax.jit(peers.hatrix)
        check(ours(X, y), jax.jit(peers.cholesky)(X, y), 1e-2 if dtype == "float32" else 1e-7)
        others = {name: seconds(jax.jit(f), X, y) for name, f in named.items()}
        if find_spec("torch"):
            others["torch.linalg.lstsq"] = torch_seconds(X, y)
        others["reading the input"] = seconds(jax.jit(peers.read), X, y)
        report(work, seconds(ours, X, y), others)
        if shape[-1] <= 10:
            others = {name: seconds(peers.gradient(f), X, y) for name, f in named.items()}
            report(f"gradient, {work}", seconds(peers.gradient(peers.hatrix), X, y), others)


def shared_design(dtype):
    X, Y = on_device(2_000_000, 200, 10, dtype)
    lstsq = jax.jit(lambda X, Y: jnp.linalg.lstsq(X, Y)[:2])
    others = {
        "jnp.linalg.lstsq": seconds(lstsq, X[0], Y.T),
        "reading the input": seconds(jax.jit(peers.read), Y),
    }
    ours = seconds(jax.jit(peers.hatrix), X[0], Y)
    report(f"shared 200 × 10, {len(Y):,} responses, {dtype}", ours, others)


def simulation(dtype):
    reps = 2_000_000 // SHRINK

    def draw(key):
        z = jax.random.normal(key, (100, 5), dtype)
        return hx.add_intercept(z[:, 1:]), z[:, 0]

    def replicate(key):
        return peers.hatrix(*draw(key))

    by_hand = jax.jit(lambda key: peers.cholesky(*jax.vmap(draw)(jax.random.split(key, reps))))
    others = {"Cholesky by hand": seconds(lambda: np.asarray(by_hand(jax.random.key(0))))}
    report(f"simulate, {reps:,} × 100 × 5, {dtype}", seconds(hx.simulate, replicate, reps), others)


def main():
    heading("GPU-sized work")
    for dtype in ("float32", "float64"):
        for part in (own_designs, shared_design, simulation):
            part(dtype)


if __name__ == "__main__":
    main()
