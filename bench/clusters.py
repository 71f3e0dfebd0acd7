"""Small-sample cluster tests and absorbed fixed effects."""

import sys

import numpy as np
import pandas as pd
from harness import check, heading, realistic, report, seconds, tiled
from scipy.special import stdtr

import hatrix as hx


def whiten(X, y):
    """T, Q = XT, the coefficients and the residuals."""
    T = np.linalg.inv(np.linalg.cholesky(X.mT @ X)).mT
    Q = X @ T
    effects = Q.mT @ y[..., None]
    return T, Q, (T @ effects)[..., 0], y - (Q @ effects)[..., 0]


def numpy_cr2(X, y, clusters=10):
    """p-values for equal clusters of consecutive rows, by p×p algebra in each."""
    T, Q, coef, e = whiten(X, y)
    Q, e = Q.reshape(len(X), clusters, -1, X.shape[-1]), e.reshape(len(X), clusters, 1, -1)
    B = Q.mT @ Q
    values, vectors = np.linalg.eigh(B)
    turned = vectors.mT @ T.mT[:, None]
    adjusted = turned / np.sqrt(1 - values)[..., None]
    variance = ((e @ Q @ vectors @ adjusted)[:, :, 0] ** 2).sum(1)
    own = np.einsum("bgi,bgik->bkg", values, turned**2)
    U = (vectors @ (values[..., None] * adjusted)).transpose(0, 3, 1, 2)
    P = U @ U.mT
    P[..., range(clusters), range(clusters)] = own
    df = own.sum(-1) ** 2 / np.einsum("bkij,bkij->bk", P, P)
    return 2 * stdtr(df, -np.abs(coef) / np.sqrt(variance))


def against_numpy(work, ours, theirs, X, y):
    check(ours(), theirs(X, y), 1e-4)
    peers = {"batched NumPy": seconds(theirs, X, y), "tiled NumPy": seconds(tiled, theirs, X, y)}
    report(work, seconds(ours), peers)


def cr2():
    (X, y), g = realistic(10_000, 200, 4), np.arange(200) // 20
    work = "CR2 p-values, 10,000 × 200 × 4, 10 clusters"
    against_numpy(work, lambda: hx.ols(X, y, clusters=g).pvalue, numpy_cr2, X, y)


def absorbed(responses=1, n=1_000_000):
    """An unbalanced panel of 50,000 firms and 30 years, with errors clustered by firm."""
    import pyfixest

    rng = np.random.default_rng(0)
    firm, year = (50_000 * rng.beta(1, 1.5, n)).astype(int), rng.integers(1990, 2020, n)
    effects = rng.standard_normal(50_000)[firm] + 0.1 * year
    X = rng.standard_normal((n, 3)) + effects[:, None]
    Y = rng.standard_normal((responses, n)) + X @ [1, 0.5, 0] + effects
    names = [f"y{k}" for k in range(responses)]
    frame = pd.DataFrame(dict(zip([*names, "a", "b", "c"], [*Y, *X.T], strict=True)))
    frame = frame.assign(firm=firm, year=year)

    def theirs():
        formula = f"{' + '.join(names)} ~ a + b + c | firm + year"
        lean = {"copy_data": False, "store_data": False, "lean": True, "fixef_rm": "none"}
        fits = pyfixest.feols(formula, frame, vcov={"CRV1": "firm"}, **lean)
        return np.array([fit.se() for fit in (fits.to_list() if responses > 1 else [fits])])

    def ours():
        return hx.ols(X, Y, absorb=[firm, year], cov="cluster", clusters=firm).stderr

    check(ours(), theirs())
    work = f"Two absorbed factors, {responses} × {n:,} × 3"
    report(work, seconds(ours), {"pyfixest": seconds(theirs)})


def many_responses():
    absorbed(100, 200_000)


def main(*names):
    heading("Clusters and absorbed effects")
    for part in (cr2, absorbed, many_responses):
        if not names or part.__name__ in names:
            part()


if __name__ == "__main__":
    main(*sys.argv[1:])
