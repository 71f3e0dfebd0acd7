"""What XLA's CUDA compiler makes of large batches, beside vmapped Cholesky. Nothing is run.

Usage: JAX_PLATFORMS=cpu python bench/cuda.py [T4 | A100 | H100]
"""

import sys

import jax
import jax.numpy as jnp
from compiled import card, compile_for, figures
from large import PLAIN, WORK

import hatrix as hx
from hatrix._execution.hardware import compiling_for
from hatrix._simulation import program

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
