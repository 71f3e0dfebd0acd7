"""Missing values, groups, scans, windows, streams and xarray."""

import jax
import numpy as np
import peers
import polars as pl
import polars_ds
import xarray as xr
from harness import check, heading, realistic, report, seconds, tiled
from statsmodels.regression.rolling import RollingOLS

import hatrix as hx


def table(n, p):
    return (a[0] for a in realistic(1, n, p))


def with_gaps(models=20_000):
    (X, y), rng = table(200, 10), np.random.default_rng(0)
    Y = y + rng.standard_normal((models, 200))
    Y[rng.random(Y.shape) < 0.05] = np.nan
    return X, Y


def grouped(groups=50_000):
    return *table(40 * groups, 5), np.random.default_rng(0).integers(0, groups, 40 * groups)


def genotypes(candidates=20_000):
    (X, y), rng = table(1000, 10), np.random.default_rng(0)
    G = rng.binomial(2, rng.uniform(0.05, 0.5, (candidates, 1)), (candidates, 1000))
    return G.astype(np.int8), y + rng.standard_normal((25, 1000)), X


def missing():
    X, Y = with_gaps()

    pairs = (X[:, :, None] * X[:, None]).reshape(len(X), -1)

    def by_hand(Y):
        used = ~np.isnan(Y)
        filled = np.where(used, Y, 0)
        inverse = np.linalg.inv((used @ pairs).reshape(-1, 10, 10))
        coef = (inverse @ (filled @ X)[..., None])[..., 0]
        e = (filled - coef @ X.T) * used
        variance = np.einsum("bn,bn->b", e, e) / (used.sum(1) - 10)
        return coef, np.sqrt(variance[:, None] * np.einsum("bii->bi", inverse))

    check(peers.hatrix(X, Y, nan_policy="omit"), by_hand(Y))
    ours = seconds(lambda: peers.hatrix(X, Y, nan_policy="omit"))
    report("20,000 × 200 × 10, 5% missing", ours, {"tiled NumPy": seconds(tiled, by_hand, Y)})


def groups():
    X, y, labels = grouped()
    names = [f"x{j}" for j in range(1, 5)]
    frame = pl.DataFrame({"g": labels, "y": y} | dict(zip(names, X.T[1:], strict=True)))
    columns = list(np.column_stack([X, y]).T.copy())

    def polars():
        return frame.group_by("g").agg(polars_ds.lin_reg(*names, target="y", add_bias=True))

    def bincount():
        return [np.bincount(labels, a * b) for i, a in enumerate(columns) for b in columns[: i + 1]]

    theirs = np.array(polars().sort("g")["coeffs"].to_list()).reshape(-1, 5)
    check(hx.ols_groups(X, y, labels).coef, np.roll(theirs, 1, -1), 1e-4)
    others = {"polars-ds": seconds(polars), "np.bincount, cross-products alone": seconds(bincount)}
    report("50,000 groups in 2 million rows", seconds(hx.ols_groups, X, y, labels), others)


def scan():
    G, Y, X = genotypes()

    def by_hand():
        """One matrix product for each tile."""
        Q = np.linalg.qr(X)[0]
        e = Y - Y @ Q @ Q.T
        readers = np.hstack([Q, (e / np.linalg.norm(e, axis=1, keepdims=True)).T])

        def tile(g):
            g = g.astype(float)
            own, cross = np.split(g @ readers, [10], 1)
            squares = (np.vecdot(g, g) - np.vecdot(own, own))[:, None]
            return cross * np.sqrt(989 / (squares - cross * cross))

        return tiled(tile, G, nbytes=1 << 17).T

    def ours(G, **options):
        return hx.ols_scan(G, Y, X, **options).tvalue

    check(ours(G), by_hand())
    report("scan, 20,000 × 1,000 × 25", seconds(ours, G), {"tiled NumPy": seconds(by_hand)})
    gaps = np.random.default_rng(1).random(G.shape) < 0.01
    kinds = {"masked": (np.ma.array(G, mask=gaps), G), "NaN": (np.where(gaps, np.nan, G), 1.0 * G)}
    for kind, (called, complete) in kinds.items():
        omitted = seconds(lambda G: ours(G, nan_policy="omit"), called)
        report(f"scan, 1% {kind}", omitted, {"no gaps": seconds(ours, complete)})


def rolling():
    X, y = table(50_000, 5)
    for window in (60, 250, 5000):

        def ours(window=window):
            fit = hx.ols_rolling(X, y, window)
            return fit.coef, fit.stderr

        def theirs(window=window):
            fit = RollingOLS(y, X, window).fit()
            return fit.params, fit.bse

        check(ours(), theirs(), 1e-3)
        report(
            f"rolling, 50,000 × 5, window {window:,}",
            seconds(ours),
            {"RollingOLS": seconds(theirs)},
        )


def stream():
    X, y = table(5_000_000, 20)
    chunks = [(X[i : i + 77_777], y[i : i + 77_777]) for i in range(0, len(y), 77_777)]
    check(hx.ols_stream(chunks).coef, np.linalg.lstsq(X, y, 0)[0])
    others = {"np.linalg.lstsq": seconds(np.linalg.lstsq, X, y)}
    report("stream, 5 million × 20", seconds(hx.ols_stream, chunks), others)


def pixels():
    rng = np.random.default_rng(0)
    values = 280 + rng.standard_normal((120, 250, 400))
    values[rng.random(values.shape) < 0.05] = np.nan
    field = xr.DataArray(values, {"time": 1900.0 + np.arange(120)}, ("time", "lat", "lon"))

    def theirs():
        return field.polyfit("time", 1, skipna=True).polyfit_coefficients.sel(degree=1).values

    def ours():
        return hx.ols_xarray(None, field, "time").coef.sel(term="trend").values

    check(ours(), theirs())
    report("trends of 100,000 series with gaps", seconds(ours), {"xarray polyfit": seconds(theirs)})


def under_jit():
    """There is no peer under jit, so each is timed beside the same call on NumPy arrays."""
    X, y, labels = grouped(10_000)
    design, Y = X[:100], y.reshape(-1, 100)
    calls = {
        "10,000 groups": (lambda *a: hx.ols_groups(*a, 10_000).stderr, X, y, labels),
        "50,000 windows": (lambda *a: hx.ols_rolling(*a, 250).stderr, X[:50_000], y[:50_000]),
        "stream, 400,000 × 5": (lambda X, y: hx.ols_stream([(X, y)]).stderr, X, y),
        "199 wild resamples of 4,000": (
            lambda *a: hx.bootstrap(*a, 199, method="wild").stderr,
            design,
            Y,
        ),
        "199 permutations of 4,000": (
            lambda *a: hx.permutation_test(*a, np.eye(5)[1], 199).pvalue,
            design,
            Y,
        ),
    }
    for work, (call, *arrays) in calls.items():
        ours = seconds(jax.jit(call), *jax.device_put(arrays))
        report(f"{work}, jit", ours, {"hatrix on NumPy arrays": seconds(call, *arrays)})


def main():
    heading("Layouts")
    for part in (missing, groups, scan, rolling, stream, pixels, under_jit):
        part()


if __name__ == "__main__":
    main()
