"""Mixed models and AR(1) errors, with standard errors and p-values, against glmm and nilearn.

A loop over glmm is timed on its first 200 models, on one core, and scaled up. The last table gives
processor seconds over all cores, which other work on the machine disturbs less.
"""

import os
import subprocess
import sys
import time
import warnings

import glmm
import numpy as np
from harness import check, heading, report, seconds
from nilearn.glm.first_level import run_glm

import hatrix as hx

LOOPED = 200
FRESH = """
import numpy as np, hatrix as hx
rng = np.random.default_rng(0)
subject, day = np.divmod(np.arange(180), 10)
y = rng.normal(rng.normal(250, 25, 18)[subject] + day * rng.normal(10, 6, 18)[subject], 25)
hx.gls(hx.add_intercept(day), y, hx.RandomEffects(subject, day)).pvalue
"""
rng = np.random.default_rng(0)
processor = {}


def ours(X, Y, structure):
    fit = hx.gls(X, Y, structure)
    return fit.coef, fit.stderr, fit.pvalue


def compare(work, arguments, name, peer, share=1.0):
    def busy(function, *args):
        start = time.process_time()
        function(*args)
        return time.process_time() - start

    report(work, seconds(ours, *arguments), {name: seconds(peer) / share})
    processor[work] = busy(ours, *arguments), busy(peer) / share


def mixed(work, models, own_design=False, slopes=False):
    groups = np.repeat(np.arange(30), rng.integers(3, 8, 30))
    n = len(groups)
    X = hx.add_intercept(rng.normal(5, 1, (models, n, 3) if own_design else (n, 3)))
    Y = (
        X @ [1, 0.5, 0, -0.2]
        + rng.normal(size=(models, 30))[:, groups]
        + rng.normal(size=(models, n))
    )
    Y += slopes * 0.5 * (X[..., 1] - 5) * rng.normal(size=(models, 30))[:, groups]
    formula = f"y ~ a + b + c + (1{' + a' * slopes} | g)"
    designs, labels = np.broadcast_to(X, (models, n, 4)), groups.astype(str)

    def loop():
        columns = (dict(zip("abc", x.T[1:], strict=True)) for x in designs[:LOOPED])
        fits = (
            glmm.fit({"y": y, "g": labels, **x}, formula) for x, y in zip(columns, Y, strict=False)
        )
        return np.array([(fit.beta, fit.se, fit.coef_p) for fit in fits])

    arguments = X, Y, hx.RandomEffects(groups, X[..., 1:2] if slopes else None)
    check([a[:LOOPED] for a in ours(*arguments)[:2]], list(loop().swapaxes(0, 1)[:2]), 1e-2)
    compare(work, arguments, "a loop over glmm", loop, LOOPED / models)


def series(models=50_000, n=200, p=10):
    X, noise = hx.add_intercept(rng.normal(size=(n, p - 1))), rng.normal(size=(n, models))
    rho = rng.uniform(0.1, 0.6, models)
    for t in range(1, n):
        noise[t] += rho * noise[t - 1]
    Y = noise + 100

    def nilearn():
        results = run_glm(Y, X, "ar1")[1].values()
        return [fit.Tcontrast(row).t for fit in results for row in np.eye(p)]

    arguments = X, np.ascontiguousarray(Y.T), hx.AR1()
    compare(f"AR(1), {models:,} × {n} × {p}", arguments, "nilearn, without p-values", nilearn)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    heading("Estimated covariances")
    mixed("Random intercept, 10,000 responses", 10_000)
    mixed("Random slopes, 2,000 responses", 2_000, slopes=True)
    mixed("Random intercept, 2,000 designs", 2_000, own_design=True)
    series()
    print("\n| Processor time | hatrix, s | Peer, s |\n|---|--:|--:|")
    for work, (mine, theirs) in processor.items():
        print(f"| {work} | {mine:.3g} | {theirs:.3g} |")
    begun = time.perf_counter()
    subprocess.run([sys.executable, "-c", FRESH], check=True)
    wall, used = time.perf_counter() - begun, sum(os.times()[2:4])
    print(f"\nRandom slopes, fresh process, with imports: {wall:.1f} s ({used:.1f} s of processor)")
