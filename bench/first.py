"""The first answer in a fresh process, beside a peer in a fresh process of its own.

Imports and the drawing of the data are not timed.
"""

import sys
import time

import jax
import numpy as np
import peers
import statsmodels.api as sm
from harness import check, heading, in_fresh_process, realistic, report
from scipy import special

import hatrix as hx


def inference(X, y):
    fit = hx.ols(X, y)
    return fit.coef, fit.stderr, fit.pvalue, *fit.conf_int()


def by_hand(X, y):
    (coef, stderr), df = peers.numpy_normal(X, y), X.shape[1] - X.shape[2]
    half = special.stdtrit(df, 0.975) * stderr
    return coef, stderr, 2 * special.stdtr(df, -np.abs(coef / stderr)), coef - half, coef + half


def loop(X, y):
    fits = (sm.OLS(*one).fit() for one in zip(y, X, strict=True))
    return [(fit.params, fit.bse, fit.pvalues, fit.conf_int()) for fit in fits]


WAYS = {
    "inference": inference,
    "NumPy and SciPy": by_hand,
    "statsmodels loop": loop,
    "fit": peers.hatrix,
    "tiled NumPy": peers.numpy_tiled,
    "jit": jax.jit(peers.hatrix),
    "Cholesky by hand": jax.jit(peers.cholesky),
}
ROWS = [
    (
        "with p-values and intervals",
        (4000, 70, 5),
        "inference",
        "NumPy and SciPy",
        "statsmodels loop",
    ),
    ("NumPy", (100_003, 30, 3), "fit", "tiled NumPy"),
    ("NumPy", (20_011, 100, 5), "fit", "tiled NumPy"),
    ("NumPy", (2_503, 500, 20), "fit", "tiled NumPy"),
    ("NumPy", (101, 1000, 200), "fit", "tiled NumPy"),
    ("jit", (3001, 61, 6), "jit", "Cholesky by hand"),
]


def first(way, *shape):
    arrays = realistic(*map(int, shape))
    start = time.perf_counter()
    jax.block_until_ready(WAYS[way](*arrays))
    print(time.perf_counter() - start)


def main():
    heading("The first call")
    check(inference(*realistic(50, 70, 5)), by_hand(*realistic(50, 70, 5)))
    for what, shape, *ways in ROWS:
        ours, *theirs = (in_fresh_process(__file__, way, *shape, times=2) for way in ways)
        work = "first call, {:,} × {} × {}, {}".format(*shape, what)
        report(work, ours, dict(zip(ways[1:], theirs, strict=True)))


if __name__ == "__main__":
    first(*sys.argv[1:]) if sys.argv[1:] else main()
