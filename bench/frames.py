"""From a data frame to frames of results: many groups, rolling fits, and one small analysis."""

import os
import subprocess
import sys
import time

import formulaic  # noqa: F401
import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import check, heading, realistic, report, seconds
from statsmodels.stats import outliers_influence
from statsmodels.stats.multicomp import pairwise_tukeyhsd

import hatrix as hx

PREDICTORS = ["x1", "x2", "x3", "x4"]
FORMULA = "y ~ " + " + ".join(PREDICTORS)
LOOPED = 2000
"""statsmodels fits this many of the groups, and its time is scaled up to all of them."""


def table(rows, groups):
    """Shuffled rows in groups of unequal size."""
    X, y = realistic(1, rows, 5)
    rng = np.random.default_rng(1)
    columns = dict(zip(PREDICTORS, X[0, :, 1:].T.copy(), strict=True))
    return pl.DataFrame(columns | {"y": y[0], "g": rng.integers(groups, size=rows)})


def ours(data):
    return hx.lm(FORMULA, data, by="g").coefficients()


def with_polars_ds(data):
    fit = polars_ds.lin_reg_report(*PREDICTORS, target="y", add_bias=True).alias("fit")
    return data.group_by("g").agg(fit).explode("fit").unnest("fit")


def with_statsmodels(data):
    def fit(rows):
        result = sm.OLS(rows["y"], sm.add_constant(rows[PREDICTORS])).fit()
        return result.params.to_frame("estimate").assign(pvalue=result.pvalues)

    return data.groupby("g").apply(fit)


def many_groups(rows=2_000_000, groups=50_000):
    data = table(rows, groups)
    for kind, frame in (("integer", data), ("text", data.with_columns(g=pl.format("id{}", "g")))):
        found, theirs = (
            result.filter(pl.col(term) == "x4").sort("g")
            for result, term in ((ours(frame), "term"), (with_polars_ds(frame), "features"))
        )
        check(
            found.select("estimate", "stderr").to_numpy(),
            theirs["beta", "std_err"].to_numpy(),
            1e-4,
        )
        peers = {"polars-ds `lin_reg_report`": seconds(with_polars_ds, frame)}
        report(
            f"{groups:,} groups, {rows:,} rows, polars, {kind} labels", seconds(ours, frame), peers
        )

    data = data.to_pandas()
    part, start = data[data["g"] < LOOPED], time.perf_counter()
    theirs = with_statsmodels(part)
    looped = (time.perf_counter() - start) * groups / LOOPED
    check(ours(data)[["estimate", "pvalue"]][: len(theirs)].to_numpy(), theirs.to_numpy())
    peers = {f"`groupby` over statsmodels, scaled from {LOOPED:,} groups": looped}
    report(f"{groups:,} groups, {rows:,} rows, pandas", seconds(ours, data), peers)


def one_model(rows=100):
    data = table(rows, 3).with_columns(g=pl.format("id{}", "g")).to_pandas()
    for formula in ("y ~ x1 + x2", "y ~ g * x1 + np.log(x4 ** 2)"):

        def own(formula=formula):
            return hx.lm(formula, data).coefficients()

        def theirs(formula=formula):
            result = smf.ols(formula, data).fit()
            return result.params.to_frame("estimate").assign(pvalue=result.pvalues)

        check(np.sort(own()["pvalue"]), np.sort(theirs()["pvalue"]))
        peers = {"statsmodels' formula interface": seconds(theirs)}
        report(f"`{formula}`, {rows} rows, pandas", seconds(own), peers)


def our_analysis(data, formula):
    model = hx.lm(formula, data)
    str(model.summary())
    return model.anova()["fvalue"], model.pairs("a"), model.diagnostics()["cooks_distance"]


def their_analysis(data, formula):
    """Its Tukey's test compares raw means, which is the less work."""
    result = smf.ols(formula, data).fit()
    str(result.summary())
    pairs = pairwise_tukeyhsd(data["y"], data["a"])
    influence = outliers_influence.OLSInfluence(result)
    # summary_frame() would refit the model without each row. These need no refit.
    measures = influence.hat_matrix_diag, influence.resid_studentized, influence.cooks_distance[0]
    return sm.stats.anova_lm(result, typ=2)["F"], pairs, measures[-1]


def two_formulas(analysis, rows=60):
    rng = np.random.default_rng(0)
    factors = {"a": rng.choice([*"pqr"], rows), "b": rng.choice([*"uv"], rows)}
    data = pd.DataFrame(factors | {"x": rng.normal(40, 9, rows), "y": rng.normal(5, 1, rows)})
    nw.from_native(data[:0])  # narwhals imports its support for pandas at first use
    start = time.perf_counter()
    results = [analysis(data, formula) for formula in ("y ~ a + x", "y ~ a * b + x")]
    return time.perf_counter() - start, [(np.sort(F), np.array(cook)) for F, _, cook in results]


def small_analysis(processes=3):
    def fresh(name):
        code = f"import frames; print(frames.two_formulas(frames.{name})[0])"
        here = os.path.dirname(os.path.abspath(__file__))
        run = [sys.executable, "-c", code]
        return min(float(subprocess.check_output(run, cwd=here)) for _ in range(processes))

    check(two_formulas(our_analysis)[1], two_formulas(their_analysis)[1])
    work = "Two formulas with summary, ANOVA, Tukey's pairs and diagnostics"
    report(f"{work}, first call", fresh("our_analysis"), {"statsmodels": fresh("their_analysis")})
    own, theirs = (seconds(two_formulas, a) for a in (our_analysis, their_analysis))
    report("The same, warm", own, {"statsmodels": theirs})


def rolling(stocks=2000, days=750, window=60):
    """Daily returns, date by date, of stocks that are listed at different times."""
    rng = np.random.default_rng(0)
    day, stock = np.nonzero(np.arange(days)[:, None] >= rng.integers(-days, days - 100, stocks))
    factors = rng.normal(3e-4, 0.01, (days, 3))[day]
    y = np.sum(factors * rng.normal(1, 0.4, (stocks, 3))[stock], 1) + rng.normal(0, 0.02, len(day))
    data = pl.DataFrame(factors, PREDICTORS[:3]).with_columns(y=y, stock=stock, day=day)
    for names in (PREDICTORS[:1], PREDICTORS[:3]):

        def own(names=names):
            formula = "y ~ " + " + ".join(names)
            return hx.lm(formula, data, by="stock", time="day", window=window).coefficients()

        def theirs(names=names):
            fit = polars_ds.rolling_lin_reg(*names, target="y", window_size=window, add_bias=True)
            return data.select(fit.over("stock", order_by="day").alias("fit"))

        slopes = theirs()["fit"].struct["coeffs"].list.get(0, null_on_oob=True)
        check(own()["x1"].to_numpy(), slopes.to_numpy())
        work = f"Windows of {window}, {stocks:,} stocks, {len(day):,} rows, p = {len(names) + 1}"
        report(work, seconds(own), {"polars-ds `rolling_lin_reg`": seconds(theirs)})


def one_mixed_model(processes=3):
    """The whole process is timed, with its imports."""
    data = (
        "import numpy as np, pandas as pd; rng = np.random.default_rng(0);"
        "g, x = np.divmod(np.arange(180), 10); b = rng.normal(size=(2, 18))[:, g];"
        "y = 25 * (b[0] + rng.normal(size=180)) + (9 + 6 * b[1]) * x;"
        "d = pd.DataFrame(dict(g=g, x=x, y=y));"
    )
    ours = "import hatrix as hx; str(hx.lm('y ~ x + (x | g)', d).summary())"
    theirs = (
        "import statsmodels.formula.api as smf;"
        "str(smf.mixedlm('y ~ x', d, groups='g', re_formula='x').fit().summary())"
    )

    def wall(code):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", data + code], check=True)
        return time.perf_counter() - start

    own, peer = (min(wall(code) for _ in range(processes)) for code in (ours, theirs))
    report("Random slopes from a formula, a whole process", own, {"statsmodels' `mixedlm`": peer})


def main():
    heading("Data frames")
    many_groups()
    rolling()
    one_model()
    small_analysis()
    one_mixed_model()


if __name__ == "__main__":
    main()
