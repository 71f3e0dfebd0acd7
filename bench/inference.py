"""p-values, ANOVA, robust errors and diagnostics."""

import numpy as np
import statsmodels.api as sm
from harness import check, heading, realistic, report, seconds, tiled
from scipy.special import fdtrc, stdtr

import hatrix as hx

MODELS, SAMPLE = 10_000, 10  # a statsmodels loop is timed on a sample and scaled up


def loop(function, *arrays):
    return seconds(lambda: list(map(function, *(a[:SAMPLE] for a in arrays)))) * MODELS / SAMPLE


def pvalues():
    X, rng = realistic(1, 100, 5)[0][0], np.random.default_rng(0)
    Y = 0.2 * rng.standard_normal((200_000, 5)) / X.std(0).clip(1e-2) @ X.T
    Y += rng.standard_normal(Y.shape)
    t = -np.abs(hx.ols(X, Y).tvalue)
    check(hx.ols(X, Y).pvalue, 2 * stdtr(95, t), 1e-9)
    others = {"tiled SciPy, p-values alone": seconds(tiled, lambda t: stdtr(95, t), t)}
    report("200,000 fits and their p-values", seconds(lambda: hx.ols(X, Y).pvalue), others)


def anova():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 3, (MODELS, 60)), rng.integers(0, 4, (MODELS, 60))
    A, B = np.eye(3)[a][..., 1:], np.eye(4)[b][..., 1:]
    both = (A[..., None] * B[..., None, :]).reshape(MODELS, 60, 6)
    X, y = hx.add_intercept(np.concatenate([A, B, both], -1)), 50 + a + rng.standard_normal(a.shape)
    terms = {"a": [1, 2], "b": [3, 4, 5], "a:b": range(6, 12)}

    nested = [[0, 3, 4, 5], [0, 1, 2], range(6), range(12)]

    def tests(rss, rank):
        """From the four nested fits, on the last axis. A layout may have empty cells."""
        small, large = [0, 1, 2], [2, 2, 3]
        df, df_resid = rank[..., large] - rank[..., small], 60 - rank[..., 3:]
        gain = (rss[..., small] - rss[..., large]) / rss[..., 3:]
        return fdtrc(df, df_resid, gain * df_resid / df)

    def statsmodels(X, y):
        fits = [sm.OLS(y, X[:, columns]).fit() for columns in nested]
        return tests(*np.transpose([(fit.ssr, 60 - fit.df_resid) for fit in fits]))

    def numpy(X, y):
        gram, cross, found = X.mT @ X, (y[:, None] @ X), []
        for columns in nested:
            values, vectors = np.linalg.eigh(gram[:, columns][..., columns])
            effects, live = (cross[..., columns] @ vectors)[:, 0], values > 1e-9
            explained = np.sum(effects**2 / np.where(live, values, np.inf), -1)
            found.append((np.sum(y * y, -1) - explained, live.sum(-1)))
        return tests(*np.moveaxis(found, 0, -1))

    def ours():
        return hx.anova(hx.ols(X, y), terms).pvalue

    check([ours(), ours()[0]], [tiled(numpy, X, y), statsmodels(X[0], y[0])])
    others = {
        "statsmodels loop": loop(statsmodels, X, y),
        "tiled NumPy": seconds(tiled, numpy, X, y),
    }
    report("Type II ANOVA, 10,000 layouts of 3 × 4", seconds(ours), others)


def numpy_hc3(X, y):
    inverse = np.linalg.inv(X.mT @ X)
    pinv = X @ inverse
    e = y - (X @ (pinv.mT @ y[..., None]))[..., 0]
    e /= 1 - np.einsum("bnp,bnp->bn", pinv, X)
    pinv *= pinv
    return np.sqrt((e * e)[:, None] @ pinv)[:, 0]


def robust_and_influence():
    X, y = realistic(MODELS, 100, 5)

    def hc3(X, y):
        return sm.OLS(y, X).fit(cov_type="HC3").bse

    def influence(X, y):
        found = sm.OLS(y, X).fit().get_influence()
        return found.resid_studentized_external, found.cooks_distance[0], found.dfbetas

    ours, found = hx.ols(X, y, cov="HC3").stderr, hx.influence(X[0], y[0])
    check([ours, ours[0]], [numpy_hc3(X, y), hc3(X[0], y[0])])
    check([found.rstudent, found.cooks_distance, found.dfbetas], influence(X[0], y[0]))
    others = {"statsmodels loop": loop(hc3, X, y), "tiled NumPy": seconds(tiled, numpy_hc3, X, y)}
    report("HC3, 10,000 × 100 × 5", seconds(lambda: hx.ols(X, y, cov="HC3").stderr), others)
    others = {"statsmodels loop": loop(influence, X, y)}
    report("influence, 10,000 × 100 × 5", seconds(hx.influence, X, y), others)


def main():
    heading("Inference")
    for part in (pvalues, anova, robust_and_influence):
        part()


if __name__ == "__main__":
    main()
