"""How often do t tests on classical and HC0 to HC3 standard errors reject a true null?

This follows the design of Long and Ervin (2000), "Using heteroscedasticity consistent standard
errors in the linear regression model", The American Statistician 54, 217-224, for two of their
error structures. They found that HC0 rejects too often in samples of under 250, and that HC3 is
close to its nominal size. The population is drawn afresh, so the digits are not theirs.

`python long_ervin.py [PICTURE]` prints the table and saves the plot. It needs `hatrix[plot]`.
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import hatrix as hx

PEOPLE, REPS = 100_000, 1000
SIZES = [25.0, 50.0, 100.0, 250.0, 500.0, 1000.0]  # as floats, they share one compiled program
METHODS = ["classical", "HC0", "HC1", "HC2", "HC3"]


def populations(rng):
    """Four correlated predictors, and two responses with skewed errors and an R² of 0.4."""
    uniform, normal = rng.random((2, PEOPLE)), rng.normal(size=(2, PEOPLE))
    x1 = 1 + uniform[0]
    x2 = 3 * uniform[0] + 0.6 * normal[0]
    x3 = 2 * uniform[0] + 0.6 * rng.chisquare(1, PEOPLE)
    x4 = 0.1 * x1 + 0.9 * x3 - 0.8 * normal[1] + 4 * uniform[1]
    mean, skewed = 1 + x1 + x2 + x3, rng.chisquare(5, PEOPLE) - 5
    errors = np.stack([skewed, np.sqrt(x3 * np.maximum(x4 + 2.5, 0)) * skewed])
    scale = np.sqrt(1.5 * mean.var() / errors.var(1, keepdims=True))
    return np.stack([np.ones(PEOPLE), x1, x2, x3, x4], 1), mean + scale * errors


def main(picture="long_ervin.png"):
    X, Y = populations(np.random.default_rng(2000))
    truth = np.linalg.lstsq(X, Y.T)[0].T  # each null is the population's own coefficient
    X, Y, truth = map(jnp.asarray, (X, Y, truth))

    def replicate(key, unequal, n):
        rows = jax.random.randint(key, (int(max(SIZES)),), 0, PEOPLE)
        sample, which = X[rows], unequal.astype(int)
        y = Y[which, rows] - sample @ truth[which]
        first_n = jnp.arange(len(rows)) < n  # a row of weight 0 is not in the sample
        fits = {cov: hx.ols(sample, y, weights=first_n, cov=cov) for cov in METHODS}
        return {cov: {"pvalue": fit.pvalue[1:]} for cov, fit in fits.items()}

    conditions = {"unequal": [0.0, 1.0], "n": SIZES}
    study = hx.simulate(replicate, REPS, conditions=conditions, reduce="performance")

    figure, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for unequal, title in enumerate(["Equal variances", "Variance grows with x3 and x4"]):
        print(f"\n{title}: size of the 5% test of x3\n{'n':>5}", *(f"{m:>9}" for m in METHODS))
        for n, rates in zip(SIZES, study.rejection.value[unequal, :, :, 2], strict=True):
            print(f"{n:5.0f}", *(f"{rate:9.3f}" for rate in rates))
        ax = study.plot(
            x="n", where={"unequal": unequal, "term": 2}, nominal=0.05, ax=axes[unequal]
        )
        ax.set(title=title, xscale="log")
        ax.set_xticks(SIZES, [f"{n:g}" for n in SIZES])
    axes[1].get_legend().remove()
    print(f"\nMonte Carlo standard errors are at most {study.rejection.mcse[..., 2].max():.3f}.")
    figure.savefig(picture)
    plt.close(figure)
    return study


if __name__ == "__main__":
    main(*sys.argv[1:2])
