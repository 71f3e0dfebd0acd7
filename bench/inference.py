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

    def theirs(X, y):
        """Like hatrix, it is given the design, and compares nested fits."""
        main, whole = (sm.OLS(y, X[:, :k]).fit() for k in (6, 12))
        others = (sm.OLS(y, X[:, columns]).fit() for columns in ([0, 3, 4, 5], [0, 1, 2]))
        gains = [fit.ssr - main.ssr for fit in others] + [main.ssr - whole.ssr]
        return fdtrc([2, 3, 6], whole.df_resid, np.divide(gains, [2, 3, 6]) / whole.scale)

    def ours():
        return hx.anova(hx.ols(X, y), terms).pvalue

    full = np.flatnonzero(hx.ols(X, y).rank == 12)
    check(ours()[full[0]], theirs(X[full[0]], y[full[0]]))
    others = {"statsmodels loop": loop(theirs, X[full], y[full])}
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
