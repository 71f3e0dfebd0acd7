"""`python -m hatrix`: a simulation study of 100,000 linear models, some of them rank deficient."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hatrix as hx
from hatrix._inference.describe import text_table

MODELS, CHECKED, ROWS = 100_000, 4096, 50
COEF = np.array([1.0, 2.0, -1.0, 0.5, 0.0])


def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One data set. In a tenth of them, the last column is the sum of the two before it."""
    z = hx.normal(key, (6, ROWS))
    last = jnp.where(z[5, 0] > 1.2816, z[1] + z[2], z[3])
    X = jnp.stack([jnp.ones(ROWS), z[0], z[1], z[2], last], -1)
    return X, (X * COEF).sum(-1) + z[4]


def main() -> None:
    device = jax.devices()[0]
    print(f"Device: {device.device_kind} ({device.platform}), JAX {jax.__version__}, float64")
    print(f"Study: {MODELS:,} models of {ROWS} rows and {len(COEF)} columns", flush=True)
    start = time.perf_counter()
    with jax.enable_x64(True):
        X, y = hx.simulate(draw, MODELS)
    drawn = time.perf_counter()
    fit = hx.ols(X, y)
    drawing, fitting = drawn - start, time.perf_counter() - drawn
    print(f"Rank deficient: {np.count_nonzero(fit.rank < len(COEF)):,}")
    print(f"Time, with any compiling: {drawing:.2f} s to draw, and {fitting:.2f} s to fit\n")

    estimate = np.where(fit.estimable, fit.coef, np.nan)
    found: Any = hx.performance(estimate, COEF, stderr=fit.stderr, interval=fit.conf_int())
    columns = {
        "truth": COEF,
        "mean": [f"{mean:.4f}" for mean in COEF + found.bias.value],
        "± MC error": [f"{error:.4f}" for error in found.bias.mcse],
        "sd": [f"{sd:.4f}" for sd in found.empirical_stderr.value],
        "stderr": [f"{error:.4f}" for error in found.model_stderr.value],
        "95% coverage": [f"{rate:.2%}" for rate in found.coverage.value],
        "not estimable": [f"{number:,}" for number in found.bias.failed],
    }
    names = [f"x{j}" for j in range(len(COEF))]
    print(text_table(["", *columns], list(zip(names, *columns.values(), strict=True))), flush=True)

    X, y, closed = X[:CHECKED], y[:CHECKED], fit[:CHECKED]
    climbed = hx.mle(X, y)
    means = np.abs(np.einsum("bnp,bp->bn", X, climbed.coef - closed.coef)).max()
    variances = np.abs(climbed.sigma2 * ROWS / closed.rss - 1).max()
    print(
        f"\nMLE by iteration on the first {CHECKED:,} models: {climbed.converged.sum():,} converged"
        f"\nLargest difference from the closed form: {means:.1e} in the fitted values, "
        f"{variances:.1e} (relative) in the variance"
    )


if __name__ == "__main__":
    main()
