"""From a data frame to a frame of coefficients with p-values."""

import time

import numpy as np
import polars as pl
import polars_ds
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import check, heading, realistic, report, seconds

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


def main():
    heading("Data frames")
    many_groups()
    one_model()


if __name__ == "__main__":
    main()
