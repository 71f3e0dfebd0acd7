"""Moderated tables, against limma's stored answers for simulated genes."""

import functools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm

import hatrix as hx

STORED = pd.read_csv(Path(__file__).parent / "limma/genes.csv", index_col=0)
LIMMA = pd.read_csv(Path(__file__).parent / "limma/answers.csv").set_axis(STORED.index)
GENES = STORED.iloc[:, :9]
WEIGHTS = STORED.iloc[:, 9:].set_axis(GENES.columns, axis=1)
SAMPLES = pd.DataFrame({"arm": [*"aaabbbccc"]}, GENES.columns)
B, C = "arm[T.b]", "arm[T.c]"
close = functools.partial(np.testing.assert_allclose, atol=1e-13)  # one gene has t = 0


def fit(genes=GENES, **options):
    return hx.lm("~ arm", SAMPLES, responses=genes, **options)


@pytest.mark.parametrize(
    ("case", "genes", "weights", "hypotheses"),
    [
        ("plain", GENES, None, B),
        ("trend", GENES, None, B),
        ("weighted", GENES, WEIGHTS, C),
        ("few", GENES[:12], None, B),
        ("joint", GENES.dropna(), None, [B, C, f"{B} - {C}"]),
    ],
)
def test_tables_match_limma(case, genes, weights, hypotheses):
    table = fit(genes, weights=weights).top_table(hypotheses, trend=case != "plain")
    assert table.pvalue.is_monotonic_increasing and len(table) == len(genes)
    theirs, statistic = LIMMA.loc[table.response], "F" if case == "joint" else "t"
    close(table[f"{statistic.lower()}value"], theirs[f"{case}.{statistic}"], rtol=1e-6)
    close(table.adjusted_pvalue, theirs[f"{case}.adj.P.Val"], rtol=1e-6)
    close(table["mean"], theirs["plain.AveExpr"], rtol=1e-8)


def test_each_named_contrast_is_a_family_of_its_own():
    model = fit()
    table = model.top_table({"up": B, "any": [B, C], "shift": f"{C} = 1"})
    assert list(table.contrast.unique()) == ["up", "any", "shift"]
    for name, alone in (("up", model.top_table(B)), ("any", model.top_table([B, C]))):
        own = table[table.contrast == name].reset_index(drop=True)
        pd.testing.assert_frame_equal(own[alone.columns], alone, check_dtype=False)
    shift = table[table.contrast == "shift"]
    close(shift.tvalue, (shift.estimate - 1) / shift.stderr)


def test_groups_are_analyses_of_their_own_or_stand_for_responses():
    both = pd.concat([SAMPLES.assign(site="n"), SAMPLES.assign(site="s")])
    values = np.c_[GENES, 5 * GENES[::-1]]
    table = hx.lm("~ arm", pl.from_pandas(both), by="site", responses=values).top_table(B, True)
    for site, rows in (("n", LIMMA), ("s", LIMMA[::-1])):
        own = table.filter(site=site).sort("response")
        close(own["adjusted_pvalue"], rows["trend.adj.P.Val"], rtol=1e-6)
    long = GENES.T.join(SAMPLES).melt("arm", var_name="gene")
    table = hx.lm("value ~ arm", long, by="gene").top_table(B, trend=True)
    close(table.tvalue, LIMMA["trend.t"][table.gene], rtol=1e-6)


def test_genes_without_a_test_come_last_and_change_no_other():
    spoilt = pd.DataFrame([[np.nan] * 9, [np.inf] * 9], ["empty", "infinite"], GENES.columns)
    table = fit(pd.concat([spoilt, GENES])).top_table(B, trend=True)
    assert list(table.response[-2:]) == ["empty", "infinite"] and table.pvalue[-2:].isna().all()
    close(table.adjusted_pvalue[:-2], LIMMA["trend.adj.P.Val"][table.response[:-2]], rtol=1e-6)


def test_weights_follow_their_names_or_the_layout_of_the_responses():
    expected, turned = fit(weights=WEIGHTS).fit.stderr, np.s_[:, ::-1]
    theirs = sm.WLS(GENES.iloc[0], fit().X, WEIGHTS.iloc[0]).fit()
    close(expected[0], theirs.bse)
    close(fit(weights=WEIGHTS.iloc[::-1, ::-1]).fit.stderr, expected)
    close(fit(GENES.iloc[turned], weights=WEIGHTS.to_numpy()[turned]).fit.stderr, expected)
    close(fit(GENES.T, weights=WEIGHTS.to_numpy().T, axis=0).fit.stderr, expected)
    one = fit(GENES[:1], weights=WEIGHTS[:1])
    close(one.anova().fvalue[0], theirs.fvalue)
    close(
        one.diagnostics().leverage,
        WEIGHTS.iloc[0] / WEIGHTS.iloc[0].groupby(SAMPLES.arm).transform("sum"),
    )
    with pytest.raises(ValueError, match="Only in weights: 'other'"):
        fit(weights=WEIGHTS.rename({"g1": "other"}))
    with pytest.raises(ValueError, match="for 39 responses, but there are 40"):
        fit(weights=WEIGHTS[1:])


def test_a_trend_of_arrays_is_indexed_with_the_batch():
    batch, mean = fit().fit, GENES.mean(axis=1).to_numpy()
    found = hx.moderate(batch, trend=mean)
    close(found.tvalue[:, 1], LIMMA["trend.t"], rtol=1e-6)
    assert found[3].s2_prior == found.s2_prior[3]
    close(hx.moderate(batch, trend=0 * mean).tvalue[:, 1], LIMMA["plain.t"], rtol=1e-6)
    with pytest.raises(ValueError, match="a number for each model"):
        hx.moderate(batch, trend=True)


def test_the_volcano_names_its_best_hits_apart():
    table = fit().top_table({"up": B, "other": C}, trend=True)
    ax = hx.plot.volcano(table, "up", labels=4)
    assert {text.get_text() for text in ax.texts} == set(LIMMA["trend.t"].abs().nlargest(4).index)
    assert f"{np.sum(LIMMA['trend.adj.P.Val'] <= 0.05)} of 40" in ax.get_title()
    assert np.diff(sorted(text.get_position()[1] for text in ax.texts)).min() > 0.1
    assert "40 tests" in hx.plot.qq(table, "other").get_title()
    with pytest.raises(ValueError, match="Name the contrast"):
        hx.plot.volcano(table)
    with pytest.raises(ValueError, match="no single estimate"):
        hx.plot.volcano(fit().top_table([B, C]))
    plt.close("all")
