"""Marginal means, slopes and their contrasts. The stored answers are from R's emmeans 1.8.4."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose as close
from scipy import integrate, special, stats

import hatrix as hx
from hatrix._distributions.dunnett import LargestT


def trial():
    i = np.arange(48)
    a, b = (i * i + i // 5) % 4, i // 3 % 2
    x, z = 1 + i * 7 % 11 + i / 16 + 2 * (a == 3), 1.0 * (i % 5 == 0)
    data = pd.DataFrame({"a": np.array([*"pqrs"])[a], "b": np.array([*"uv"])[b], "x": x, "z": z})
    data = data.assign(y=2 * np.sin(1.7 * i) + x * (a + 1) / 4 + b + z, k=(i % (2 + a)).astype(str))
    return data.assign(n=data.a + data.k)


DATA, ANCOVA, CURVE = trial(), "y ~ a * x + b + z", "y ~ b * log(x) + I(x**2)"
NESTED = (
    [2.9779981, 4.3553938, 6.6553539, 8.4523437],
    [0.44107879, 0.50682382, 0.47251786, 0.58960218],
)
# The formula, the call, the estimates, and their p-values or else their standard errors.
EMMEANS = {
    "at": (
        ANCOVA,
        lambda m: m.means("a", "x", at={"x": [2, 9], "a": ["s", "p"]}),
        [3.6647625, 1.4752578, 9.9786851, 3.3277255],
        [1.104084, 0.68571716, 0.61689459, 0.46039745],
    ),
    "averaged": (
        CURVE,
        lambda m: m.means("b", at={"x": [2, 9]}),
        [3.6252603, 5.1974093],
        [0.68048593, 0.89506054],
    ),
    "nested levels": ("y ~ a + n + x", lambda m: m.means("a"), *NESTED),
    "nested terms": ("y ~ a / k + x", lambda m: m.means("a"), *NESTED),
    "slopes": (
        ANCOVA,
        lambda m: m.trends("a", var="x"),
        [0.26463825, 0.24841172, 0.56587906, 0.90198894],
        [0.024278832, 0.15011168, 6.6359682e-05, 4.3219617e-07],
    ),
    "curved slopes": (
        CURVE,
        lambda m: m.trends("b", var="x", at={"x": 3}),
        [0.54240578, -0.16951261],
        [0.18810855, 0.76413109],
    ),
    "pairs of slopes": (
        ANCOVA,
        lambda m: m.pairs("a", var="x"),
        [0.01622653, -0.30124082, -0.6373507, -0.31746735, -0.65357723, -0.33610988],
        [0.99981059, 0.2968336, 0.0095498295, 0.44511074, 0.032230267, 0.32481014],
    ),
    "poly": (
        ANCOVA,
        lambda m: m.contrast_means("a", "poly"),
        [19.537137, 0.021966177, 0.26325485],
        [2.91063e-11, 0.98072819, 0.90176171],
    ),
    "eff": (
        ANCOVA,
        lambda m: m.contrast_means("a", "eff"),
        [-2.9382417, -0.94286016, 0.93187707, 2.9492248],
        [5.7452586e-09, 0.025211578, 0.025211578, 2.1512412e-07],
    ),
    "consec": (
        ANCOVA,
        lambda m: m.contrast_means("a", "consec", adjust="sidak"),
        [1.9953816, 1.8747372, 2.0173477],
        [0.0094009581, 0.018170542, 0.020616602],
    ),
    "revpairwise": (
        ANCOVA,
        lambda m: m.contrast_means("a", "revpairwise", adjust="holm"),
        [1.9953816, 3.8701188, 1.8747372, 5.8874665, 3.892085, 2.0173477],
        [0.0094305723, 2.1906655e-07, 0.012187815, 1.5041107e-09, 9.1377458e-06, 0.012187815],
    ),
    "own": (
        ANCOVA,
        lambda m: m.contrast_means(
            "a", {"c": [-1, 0.5, 0.5, 0], "d": {"p": -1, "q": 0.5, "r": 0.5}}
        ),
        [2.9327502] * 2,
        [1.1326678e-06] * 2,
    ),
}


@pytest.mark.parametrize("name", EMMEANS)
def test_against_emmeans(name):
    formula, call, estimates, second = EMMEANS[name]
    table = call(hx.lm(formula, pl.DataFrame(DATA)))
    close(table["estimate"], estimates, rtol=1e-6)
    close(table["pvalue" if "pvalue" in table.columns else "stderr"], second, rtol=1e-5)


def test_a_covariate_with_two_values_is_averaged_over_both():
    data = pd.DataFrame(
        {"a": [*"AAAABBBB"], "z": [0, 0, 0, 1, 0, 0, 1, 1], "y": [1, 2, 3, 6, 2, 4, 11, 13]}
    )
    for formula in ("y ~ a * z", "y ~ a * I((z + 1)**2)", "y ~ a * C(z)"):
        model = hx.lm(formula, data)
        close(model.means("a")["estimate"], [4, 7.5])
        close(model.pairs("z", by="a")["estimate"], [-4, -9])
    other = data.assign(z=[0, 1, 2, 3, 0, 0, 1, 1])
    both = hx.lm("y ~ a * z", pd.concat([data.assign(g=0), other.assign(g=1)]), by="g")
    close(both.means("a")["estimate"], [4, 7.5, *hx.lm("y ~ a * z", other).means("a")["estimate"]])


def test_nested_levels_are_shown_and_compared_within_their_parents():
    model, cells = hx.lm("y ~ a + n", DATA), DATA.groupby(["a", "n"]).y.mean()
    close(model.means("n").set_index(["a", "n"]).estimate, cells)
    sizes = DATA.groupby("a").n.nunique()
    assert list(model.pairs("n", by="a").groupby("a").size()) == list(sizes * (sizes - 1) // 2)
    halves = DATA.assign(half=np.arange(48) // 24)
    each = halves.groupby(["half", "a", "n"]).y.mean().groupby(["half", "a"]).mean()
    close(hx.lm("y ~ a + n", halves, by="half").means("a").estimate, each)


def test_units_nested_in_two_factors_leave_an_empty_cell_without_a_mean():
    data = DATA.assign(unit=DATA.n + DATA.b).query("a + b != 'pu'")
    each = data.groupby(["a", "b", "unit"]).y.mean().groupby(["a", "b"]).mean().unstack()
    close(hx.lm("y ~ a * b + unit", data).means("a").estimate, each.mean(axis=1, skipna=False))


def test_dates_offsets_and_splines_can_be_set_and_have_slopes():
    data = DATA.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(DATA.x, unit="D"))
    dated, plain = (hx.lm(f"y ~ b * bs({x}, df=4)", data) for x in ("day", "x"))
    close(dated.means("b").estimate, plain.means("b").estimate)
    slopes = dated.trends("b", var="day", at={"day": "2024-01-04"}).estimate
    close(slopes, plain.trends("b", var="x", at={"x": 3}).estimate, rtol=1e-6)
    assert plain.trends(var="x", at={"x": DATA.x.max()}).estimable.all()
    model = hx.lm("y ~ x + offset(2 * x)", DATA)
    theirs = smf.ols("y ~ x", DATA).fit()
    close(model.means("x", at={"x": [0, 1]}).estimate, theirs.params.cumsum())
    for table in (model.trends(var="x"), model.pairs("x", at={"x": [1, 0]})):
        close([table.estimate[0], table.pvalue[0]], [theirs.params.x, theirs.pvalues.x], rtol=1e-6)


def test_slopes_are_estimable_where_columns_are_aliased():
    aliased, full = (
        hx.lm(f"y ~ b * cr(x, df={k})", DATA).trends("b", var="x")
        for k in ("4", "3, constraints='center'")
    )
    close(aliased[["estimate", "stderr"]], full[["estimate", "stderr"]], rtol=1e-6)
    twice = hx.lm("y ~ x + I(3 * x + 7)", DATA).trends(var="x")
    close(twice.estimate, np.polyfit(DATA.x, DATA.y, 1)[0])


def one_factor_tail(loadings, t, df):
    """P(max |T| > t) where ρᵢⱼ = λᵢλⱼ, by Dunnett's double integral."""
    z, weights = np.polynomial.hermite_e.hermegauss(120)
    mean, sd = z[:, None] * loadings, np.sqrt(1 - loadings**2)

    def given(s):
        beyond = special.ndtr((mean - t * s) / sd) + special.ndtr((-mean - t * s) / sd)
        tail = -np.expm1(np.log1p(-np.minimum(beyond, 1 - 1e-16)).sum(1)) @ weights / weights.sum()
        return tail * stats.chi.pdf(s, df, scale=df**-0.5)

    return integrate.quad(given, 0, 9, points=[0.1, 0.5, 1], epsabs=0, epsrel=1e-7)[0]


@pytest.mark.parametrize(
    ("k", "df", "rtol"), [(1, 1, 1e-5), (2, 2.5, 1e-5), (5, 30, 1e-4), (20, 60, 1e-3)]
)
def test_the_largest_t_is_accurate_far_into_its_tail(k, df, rtol):
    loadings = np.random.default_rng(k).uniform(0.4, 0.85, k)
    law = LargestT(np.outer(loadings, loadings) + np.diag(1 - loadings**2))
    t = np.array([0.5, 2.5, 4, 9])
    close(law.pvalue(t, np.full(4, df)), [one_factor_tail(loadings, a, df) for a in t], rtol=rtol)
    close(one_factor_tail(loadings, law.critical(0.05, np.array([df]))[0], df), 0.05, rtol=rtol)


def test_dunnett_in_a_one_way_layout_and_with_a_covariate():
    table, sizes = hx.lm("y ~ a", DATA).pairs("a", ref="q"), DATA.a.value_counts()
    assert list(table.contrast) == ["p - q", "r - q", "s - q"]
    loadings = np.sqrt(sizes / (sizes + sizes.q))[[*"prs"]].to_numpy()
    close(table.pvalue, [one_factor_tail(loadings, abs(t), 44) for t in table.tvalue], rtol=1e-4)
    critical = (table.upper - table.estimate) / table.stderr
    close(one_factor_tail(loadings, critical[0], 44), 0.05, rtol=1e-4)

    table = hx.lm("y ~ a + x", DATA, cov="HC3").contrast_means("a", "trt.vs.ctrl")
    cov = smf.ols("y ~ a + x", DATA).fit(cov_type="HC3").cov_params().to_numpy()[1:4, 1:4].copy()
    limit, law = (
        abs(table.tvalue[0]) * np.sqrt(np.diag(cov)),
        stats.multivariate_t(shape=cov, df=43),
    )
    inside = law.cdf(limit, lower_limit=-limit, maxpts=200_000, random_state=0)
    close(table.pvalue[0], 1 - inside, atol=2e-5)


def test_the_joint_adjustment_of_balanced_pairs_is_tukeys():
    model = hx.lm("y ~ a", DATA.assign(a=[*"pqrs"] * 12))
    joint, tukey = model.pairs("a", adjust="mvt"), model.pairs("a")
    close(joint[["pvalue", "upper"]], tukey[["pvalue", "upper"]], rtol=2e-4)


def test_each_model_of_a_batch_has_its_own_family():
    data = DATA.assign(w=DATA.y.where(DATA.a != "r"), v=DATA.y.where(DATA.a != "p"))
    table = hx.lm("y + w + v ~ a", data).pairs("a", ref="p").set_index("response")
    alone = hx.lm("w ~ a", data).pairs("a", ref="p")
    close(table.loc["w"].dropna()[["pvalue", "upper"]], alone[["pvalue", "upper"]])
    assert not table.loc["v"].estimable.any() and table.loc["v"].pvalue.isna().all()


def test_the_memory_of_pairs_follows_their_number():
    k = 250
    data = pd.DataFrame({"g": np.arange(2 * k) % k, "y": np.sin(np.arange(2 * k))})
    model = hx.lm("y ~ C(g)", data)
    tracemalloc.start()
    table = model.pairs("g")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * k * len(table)  # less than one copy of every pair's row of coefficients
    means = data.groupby("g").y.mean().to_numpy()
    close(table.estimate, (means[:, None] - means)[np.triu_indices(k, 1)], atol=1e-12)


def test_type_3_blames_an_empty_cell_only_if_there_is_one():
    note = hx.lm("y ~ b * cr(x, df=4)", DATA).anova(3).note[0]
    assert "interaction" in note and "cell" not in note
    assert hx.lm("y ~ b * cr(x, df=4, constraints='center')", DATA).anova(3).note[0] == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.means("x"), "'x' is a covariate. Give its values"),
        (lambda m: m.means("a", at={"x": []}), "at must give values"),
        (lambda m: m.means("a", at={"b": "w"}), "no level 'w'"),
        (lambda m: m.trends("a", var="b"), "no covariate 'b'"),
        (lambda m: m.pairs("a", ref="P"), "no level 'P'.*'p'"),
        (lambda m: m.pairs("a", adjust="best"), "adjust must be"),
        (lambda m: m.contrast_means("a", {"c": [1, -1]}), "a finite weight for each"),
        (lambda m: m.contrast_means("a", "poly", adjust="tukey"), "differences of two means"),
        (lambda m: m.contrast_means("a", "poly", ref="p"), "ref names the control"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(hx.lm(ANCOVA, DATA))


def test_a_model_may_have_more_variables_than_an_array_has_axes():
    values = np.random.default_rng(0).normal(size=(90, 71))
    model = hx.lm("y ~ .", pd.DataFrame(values, columns=["y", *(f"x{j}" for j in range(70))]))
    close(model.trends(var="x7").estimate, model.fit.coef[8], rtol=1e-8)
    close(model.means("x0", at={"x0": [values[:, 1].mean()]}).estimate, values[:, 0].mean())


def test_a_level_that_names_two_cells_is_refused():
    data = {"a": ["x y", "x"] * 6, "b": ["z", "z", "y z", "y z"] * 3, "y": np.arange(12) ** 2}
    with pytest.raises(ValueError, match="Several means are called 'x y z'"):
        hx.lm("y ~ a * b", data).pairs(["a", "b"], ref=("x y", "z"))
