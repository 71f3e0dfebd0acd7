"""`hx.ols`: coefficients and standard errors, beside what users write today."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import peers
import statsmodels.api as sm
from harness import check, heading, realistic, report, seconds

SHAPES = [(100_003, 30, 3), (20_011, 100, 5), (5_003, 500, 7), (10_007, 200, 10)]
SHAPES += [(5_003, 200, 14), (2_503, 500, 20), (503, 1000, 50), (101, 1000, 200)]


def statsmodels(X, y):
    fit = sm.OLS(y, X).fit()
    return fit.params, fit.bse


def own_designs():
    for shape in SHAPES:
        X, y = realistic(*shape)
        work, ours = "{:,} × {} × {}".format(*shape), peers.hatrix(X, y)
        check(ours, peers.numpy_tiled(X, y))
        check([a[0] for a in ours], statsmodels(X[0], y[0]))
        loop = seconds(lambda X=X, y=y: list(map(statsmodels, X[:10], y[:10]))) * len(X) / 10
        others = {"tiled NumPy": seconds(peers.numpy_tiled, X, y), "statsmodels loop": loop}
        report(f"{work}, NumPy", seconds(peers.hatrix, X, y), others)

        X, y = jnp.asarray(X), jnp.asarray(y)
        hand = jax.jit(peers.cholesky)
        check(ours, hand(X, y))
        others = {"Cholesky by hand": seconds(hand, X, y)}
        report(f"{work}, jit", seconds(jax.jit(peers.hatrix), X, y), others)


def shared_design():
    for n, p in [(50, 4), (200, 10), (300, 30)]:
        X, rng = realistic(1, n, p)[0][0], np.random.default_rng(0)
        Y = rng.standard_normal((100_003, p)) / X.std(0).clip(1e-2) @ X.T
        Y += rng.standard_normal(Y.shape)
        check(peers.hatrix(X, Y), peers.numpy_shared(X, Y))
        work = f"shared {n} × {p}, 100,003 responses"
        report(
            f"{work}, NumPy",
            seconds(peers.hatrix, X, Y),
            {"tiled QR": seconds(peers.numpy_shared, X, Y)},
        )
        X, rows, columns = jnp.asarray(X), jnp.asarray(Y), jnp.asarray(Y.T.copy())
        lstsq = jax.jit(lambda X, Y: jnp.linalg.lstsq(X, Y)[:2])
        others = {"jnp.linalg.lstsq": seconds(lstsq, X, columns)}
        report(f"{work}, jit", seconds(jax.jit(peers.hatrix), X, rows), others)


def gradients():
    pairs = {
        "coef": (lambda X, y: peers.hatrix(X, y)[0], peers.cholesky_coef),
        "coef and stderr": (peers.hatrix, peers.cholesky),
    }
    for shape in [(50_021, 30, 3), (10_007, 100, 5), (5_003, 200, 10)]:
        X, y = map(jnp.asarray, realistic(*shape))
        for what, pair in pairs.items():
            ours, hand = map(peers.gradient, pair)
            check(ours(X, y), hand(X, y), 1e-4)
            others = {"Cholesky by hand": seconds(hand, X, y)}
            if what == "coef":
                others["vmap(lstsq)"] = seconds(peers.gradient(peers.lstsq), X, y)
            report(
                "gradient of {}, {:,} × {} × {}".format(what, *shape), seconds(ours, X, y), others
            )


def hard_batches():
    easy, y = realistic(20_011, 100, 5)
    ill, deficient, mixed = easy.copy(), easy.copy(), easy.copy()
    ill[..., 4] = ill[..., 3] + 1e-10 * ill[..., 4]
    deficient[..., 4] = 3 * deficient[..., 3] - deficient[..., 1]
    mixed[::100] = ill[::100]
    for how, fit, put in [
        ("NumPy", peers.hatrix, np.asarray),
        ("jit", jax.jit(peers.hatrix), jnp.asarray),
    ]:
        others = {"hatrix with none hard": seconds(fit, put(easy), put(y))}
        report(f"1% hard, 20,011 × 100 × 5, {how}", seconds(fit, put(mixed), put(y)), others)
    for kind, X in [("ill conditioned", ill), ("rank deficient", deficient)]:
        arrays = jnp.asarray(X), jnp.asarray(y)
        others = {"vmap(lstsq)": seconds(jax.jit(peers.lstsq), *arrays)}
        report(f"all {kind}, jit", seconds(jax.jit(peers.hatrix), *arrays), others)


def other_inputs():
    X, y = realistic(20_011, 100, 5)
    weights = np.random.default_rng(0).uniform(0.5, 2, y.shape)
    signal = y + 1e4 * X[..., 2]
    cases = {
        "Fortran order": (np.asfortranarray(X), np.asfortranarray(y)),
        "float32": (X.astype(np.float32), y.astype(np.float32)),
        "intercept last": (X[..., ::-1].copy(), y),
        "R² near 1": (X, signal),
    }
    for name, arrays in cases.items():
        with np.errstate(invalid="ignore"):
            others = {"tiled NumPy": seconds(peers.numpy_tiled, *arrays)}
        report(f"{name}, 20,011 × 100 × 5", seconds(peers.hatrix, *arrays), others)
    check(peers.hatrix(X, y, weights=weights), peers.numpy_tiled(X, y, weights))
    others = {"tiled NumPy": seconds(peers.numpy_tiled, X, y, weights)}
    report(
        "weights, 20,011 × 100 × 5", seconds(lambda: peers.hatrix(X, y, weights=weights)), others
    )

    X, y = (a[0] for a in realistic(1, 50, 4))
    report(
        "one model, 50 × 4",
        seconds(peers.hatrix, X, y),
        {"statsmodels": seconds(statsmodels, X, y)},
    )
    X, y = (a[0] for a in realistic(1, 1_000_000, 10))
    check(peers.hatrix(X, y)[0], np.linalg.lstsq(X, y, 0)[0])
    others = {"np.linalg.lstsq": seconds(np.linalg.lstsq, X, y)}
    report("one model, 1,000,000 × 10", seconds(peers.hatrix, X, y), others)


def small_batches():
    for models in (1_009, 5_003):
        X, y = realistic(models, 100, 5)
        for work, design, name, peer in [
            (f"{models:,} × 100 × 5", X, "tiled NumPy", peers.numpy_tiled),
            (f"shared 100 × 5, {models:,} responses", X[0], "tiled QR", peers.numpy_shared),
        ]:
            check(peers.hatrix(design, y), peer(design, y))
            others = {name: seconds(peer, design, y)}
            report(f"{work}, NumPy", seconds(peers.hatrix, design, y), others)


def under_vmap():
    X, y = map(jnp.asarray, realistic(20_011, 100, 5))
    others = {"Cholesky by hand": seconds(jax.jit(peers.cholesky), X, y)}
    report("20,011 × 100 × 5, jit of vmap", seconds(jax.jit(jax.vmap(peers.hatrix)), X, y), others)


def redundant_dummy():
    X, y = realistic(20_011, 100, 4)
    dummies = np.eye(3)[np.random.default_rng(0).integers(0, 3, y.shape)]
    full, reduced = (np.concatenate([X, dummies[..., k:]], -1) for k in (0, 1))
    others = {"hatrix without it": seconds(peers.hatrix, reduced, y)}
    report("a redundant dummy, 20,011 × 100 × 7", seconds(peers.hatrix, full, y), others)


def main():
    heading("Least squares")
    parts = own_designs, shared_design, gradients, hard_batches, other_inputs, small_batches
    parts += under_vmap, redundant_dummy
    for part in parts:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()


if __name__ == "__main__":
    main()
