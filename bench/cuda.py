"""What XLA's CUDA compiler makes of large batches, beside vmapped Cholesky. Nothing is run.

Usage: JAX_PLATFORMS=cpu python bench/cuda.py [T4 | A100 | H100]
"""

import sys

import jax
import jax.numpy as jnp
import peers
from compiled import card, compile_for, figures
from jax.scipy.linalg import solve

import hatrix as hx
from hatrix._execution.hardware import compiling_for
from hatrix._simulation import program


def from_sums(gram, cross, squares, rows):
    """Coefficients and standard errors by Cholesky, from one model's cross-products."""
    solved = solve(
        gram, jnp.column_stack([jnp.eye(len(gram), dtype=gram.dtype), cross]), assume_a="pos"
    )
    variance = (squares - cross @ solved[:, -1]) / (rows - len(gram))
    return solved[:, -1], jnp.sqrt(variance * jnp.diagonal(solved))


def shared_by_hand(X, Y):
    return jax.vmap(lambda y: from_sums(X.T @ X, y @ X, y @ y, len(y)))(Y)


def gaps_by_hand(X, Y):
    def one(y):
        used, y = ~jnp.isnan(y), jnp.nan_to_num(y)
        gram = jnp.tensordot(used.astype(X.dtype), X[:, :, None] * X[:, None], 1)
        return from_sums(gram, y @ X, y @ y, used.sum(dtype=X.dtype))

    return jax.vmap(one)(Y)


def with_gaps(X, Y):
    return peers.hatrix(X, Y, nan_policy="omit")


GROUPS = 1_000_000


def groups(X, y, codes):
    fit = hx.ols_groups(X, y, codes, GROUPS)
    return fit.coef, fit.stderr


def groups_by_hand(X, y, codes):
    terms = X[:, :, None] * X[:, None], X * y[:, None], y * y, jnp.ones_like(y)
    return jax.vmap(from_sums)(*(jax.ops.segment_sum(term, codes, GROUPS) for term in terms))


def own(models, n, p):
    return (models, n, p), (models, n)


def shared(models, n, p):
    return (n, p), (models, n)


PLAIN = peers.hatrix, peers.cholesky
WORK = {
    "1,000,000 × 100 × 5": (PLAIN, own(1_000_000, 100, 5)),
    "100,000 × 500 × 20": (PLAIN, own(100_000, 500, 20)),
    "Shared 200 × 10, 2,000,000 responses": (
        (peers.hatrix, shared_by_hand),
        shared(2_000_000, 200, 10),
    ),
    "The same with gaps": ((with_gaps, gaps_by_hand), shared(2_000_000, 200, 10)),
    "Shared 10,000 × 20 with gaps, 6,000 responses": (
        (with_gaps, gaps_by_hand),
        shared(6000, 10_000, 20),
    ),
    "1,000,000 groups of 40 × 5": (
        (groups, groups_by_hand),
        ((40 * GROUPS, 5), *[(40 * GROUPS,)] * 2),
    ),
    "Gradient, 1,000,000 × 100 × 5": (tuple(map(peers.gradient, PLAIN)), own(1_000_000, 100, 5)),
}
STUDY = "One tile of a study, 100 × 5"


def study(name, fit, dtype):
    """Its input is what it draws."""

    def replicate(key):
        z = jax.random.normal(key, (100, 5), dtype)
        return fit(hx.add_intercept(z[:, 1:])[None], z[None, :, 0])

    with compiling_for(cpu=False):
        traced = program.Program(replicate, ())
        size = traced.width(2_000_000)
        compiled = program._compile(traced.code, size, card(name))
    return figures(compiled, size * 600 * jnp.dtype(dtype).itemsize)


def measure(name, work, dtype, side=0):
    """The figures of hatrix, or on side 1 those of its peer. Float32 is with JAX's x64 mode off."""
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        if work == STUDY:
            return study(name, PLAIN[side], dtype)
        functions, shapes = WORK[work]
        return figures(
            compile_for(name, functions[side], *zip(shapes, [dtype, dtype, "int32"], strict=False))
        )


def cells(found):
    gigabytes = found.input / 1e9
    ratios = f"{found.passes:.1f}", f"{found.traffic:.1f}", f"{found.scratch / found.input:.2f}"
    return *ratios, f"{found.launches / gigabytes:,.0f}", found.round_trips


def main(name="A100"):
    print(f"\nCompiled for the {name} by JAX {jax.__version__}: hatrix / Cholesky by hand\n")
    print(
        "| Work | Bits | Input, GB | Passes | Traffic | Scratch | Launches per GB | Round trips |"
    )
    print("|---" + "|--:" * 7 + "|")
    for work in [*WORK, STUDY]:
        for dtype in ("float32", "float64"):
            ours, theirs = (measure(name, work, dtype, side) for side in (0, 1))
            pairs = " | ".join(
                f"{a} / {b}" for a, b in zip(cells(ours), cells(theirs), strict=True)
            )
            print(f"| {work} | {dtype[-2:]} | {ours.input / 1e9:.1f} | {pairs} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
