"""Frames as they come: every library and dtype, gaps, odd names, and mistakes."""

import datetime
import decimal
import subprocess
import sys

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose as close

import hatrix as hx

X, Y = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]
COEF, BASE = [1.0952381, 1.0285714], {"x": X, "y": Y}
DAYS = [datetime.date(1970, 1, 1 + x) for x in X]
libraries = pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table, dict])


def estimates(model):
    return np.asarray(model.coefficients()["estimate"])


@libraries
def test_nan_and_null_are_dropped_alike_and_counted(library):
    data = library(
        {"x": [*map(float, X), np.nan, None, 1.0], "y": [*Y, 1, 2, None], "g": [*"uvw"] * 3}
    )
    model = hx.lm("y ~ center(x)", data)
    close(estimates(model)[1], COEF[1], rtol=1e-7)
    assert "6 rows used, 3 dropped" in repr(model)
    assert list(np.isnan(model.predict(data))) == [False] * 6 + [True, True, False]
    grouped = hx.lm("y ~ x", data, by="g")
    for table in (grouped.statistics(), grouped.anova(), grouped.diagnostics()):
        assert type(table) is (pd.DataFrame if library is dict else type(data))
        assert set(np.asarray(table["g"])) == {*"uvw"}
    assert len(model.predictions(library({"x": np.zeros(0)}))) == 0


@libraries
@pytest.mark.parametrize(
    "x",
    [
        DAYS,
        [datetime.datetime(1970, 1, 1 + x, tzinfo=datetime.UTC) for x in X],
        [datetime.timedelta(days=x) for x in X],
        [decimal.Decimal(x) for x in X],
        X,
    ],
)
def test_dates_are_days_and_decimals_are_numbers(library, x):
    model = hx.lm("y ~ x", library({"x": [*x, None], "y": [*Y, 0]}))
    close(estimates(model), COEF, rtol=1e-7)
    close(hx.lm("y ~ center(x)", library({"x": x, "y": Y})).X[:, 1], np.arange(6) - 2.5)


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_labels_too_long_for_a_float_stay_apart(library):
    data = library({"id": [2**60] * 3 + [2**60 + 1] * 3 + [None], "y": [*Y, 0]})
    close(estimates(hx.lm("y ~ C(id)", data)), [2, 10 / 3])


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_dtypes(backend):
    data = {
        "x": [*X, None],
        "y": [*Y, 0.5],
        "g": [*"aaabbb", None],
        "f": [False] * 3 + [True] * 3 + [None],
    }
    data = pd.DataFrame(data).convert_dtypes(dtype_backend=backend)
    close(estimates(hx.lm("y ~ I(x + 0)", data)), COEF, rtol=1e-7)
    for factor in ("g", "f", "I(x > 2)", "I(~f == False)", "C(x // 3)"):
        close(estimates(hx.lm(f"y ~ {factor}", data)), [2, 10 / 3])


@libraries
def test_booleans_are_factors_or_responses(library):
    data = library({"f": [False] * 3 + [True] * 3 + [None], "y": [*Y, 0]})
    model = hx.lm("y ~ f", data)
    assert model.names == ["Intercept", "f[T.True]"]
    assert list(np.asarray(model.means("f")["f"])) == [False, True]
    close(estimates(hx.lm("f ~ I(y > 3)", data)), [0, 1], atol=1e-14)


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"g": pd.Categorical([*"zzzaaa", "m"], [*"uzma"]), "y": [*Y, None]}),
        pl.DataFrame({"g": pl.Series([*"zzzaaa", "m"], dtype=pl.Enum([*"uzma"])), "y": [*Y, None]}),
        pa.table({"g": pa.array(pd.Categorical([*"zzzaaa"], [*"uzma"], True)), "y": Y}),
    ],
)
def test_categories_keep_their_order_and_lose_unused_levels(data):
    model = hx.lm("y ~ g", data)
    assert model.names == ["Intercept", "g[T.a]"]
    close(model.predict({"g": ["a", None, "z"]}), [16 / 3, np.nan, 2])


@libraries
def test_dates_as_groups_and_levels(library):
    data = library(BASE | {"day": DAYS[2::-1] * 2, "half": [DAYS[0]] * 3 + [DAYS[1]] * 3})
    close(hx.lm("y ~ x", data, by="day").predict(data), Y)
    close(np.asarray(hx.lm("y ~ C(half)", data).means("half")["estimate"]), [2, 16 / 3])


@libraries
@pytest.mark.parametrize("name", ["dose (mg)", "剂量", "µg", "C", "a.b", "it's"])
def test_any_name_works(library, name):
    data = library({name: X, "yield kg": Y})
    for term in (f"`{name}`", f"I(`{name}` + 0)"):
        close(estimates(hx.lm(f"`yield kg` ~ {term}", data)), COEF, rtol=1e-7)


@pytest.mark.parametrize(
    "right",
    [
        "a * b * x",
        "0 + a:b",
        "a / b + x:b",
        "0 + x + a + b",
        "a:x + b:x",
        "poly(x, 2) * a + bs(x, df=4)",
        "C(a, contr.sum) * C(b, contr.poly)",
        "a:b",
        "cr(x, df=3) + scale(x)",
    ],
)
def test_designs_are_formulaics(right, monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": [*"pqr"] * 8, "b": [*"uv"] * 12, "x": rng.normal(size=24), "y": 1.0})
    monkeypatch.setattr("hatrix._frames.sample.Sample.fit", lambda *_: None)  # nothing to compile
    model, theirs = hx.lm(f"y ~ {right}", data), formulaic.model_matrix(right, data)
    assert sorted(model.names) == sorted(theirs.columns)
    close(model.X, theirs[model.names], atol=1e-14)


def test_a_dot_leaves_out_groups_and_weights_and_context_adds_functions():
    assert hx.lm("y ~ .", BASE | {"g": [1, 2, 3] * 2}, by="g").names == ["Intercept", "x"]
    model = hx.lm("y ~ half(x * k)", BASE, context={"half": lambda x: x / 2, "k": 2})
    close(estimates(model), COEF, rtol=1e-7)


def test_labelled_samples_are_matched_by_name():
    samples = pd.DataFrame({"x": X, "id": [*"abcdef"]})
    genes = pd.DataFrame([Y, Y[::-1]], ["g1", "g2"], [*"abcdef"]).iloc[:, ::-1]
    for data, matrix, axis in (
        (samples, genes, -1),
        (samples.set_index("id"), genes.T, 0),
        (pl.from_pandas(samples), pl.from_pandas(genes.reset_index()), -1),
    ):
        table = hx.lm("~ x", data, responses=matrix, axis=axis).coefficients()
        assert list(table["response"]) == ["g1", "g1", "g2", "g2"]
        close(table["estimate"], [*COEF, COEF[0] + 5 * COEF[1], -COEF[1]], rtol=1e-7)


def test_a_series_is_matched_by_index():
    data = pd.DataFrame(BASE, [*"abcdef"])
    model = hx.lm("y ~ x", data, offset=data.x[::-1])
    close(estimates(model), [COEF[0], COEF[1] - 1], rtol=1e-5)


def test_infinity_is_not_missing():
    model = hx.lm("y ~ 0 + log(x):g", BASE | {"g": [*"aaabbb"]})
    assert model.statistics()["status"].item() == "non-finite input"


@libraries
def test_an_unseen_level_is_named(library):
    model = hx.lm("y ~ g", library({"g": [*"aabb"], "y": [1, 3, 4, 6]}))
    with pytest.raises(ValueError, match="no level 'c' in the factor g"):
        model.predict(library({"g": ["a", "c"]}))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ doze", {}, "no column 'doze'.*Did you mean 'dose'"),
        ("y ~ . - doze", {}, "no column 'doze'"),
        ("y ~ log(doze)", {}, "'doze'.*Did you mean 'dose'"),
        ("y ~ dose", {"by": "G"}, "no column 'G'.*Did you mean 'g'"),
        ("y ~ dose", {"weights": [1, 2]}, "each of the 60 rows"),
        ("y ~ dose", {"weights": "g"}, "weights column 'g' must hold real numbers"),
        ("g ~ dose", {}, "response 'g' must hold real numbers"),
        ("price ~ dose", {}, "response 'price'.*'n/a'"),
        ("y ~ price", {}, "'price' looks like numbers.*'n/a'.*60 levels"),
        ("y ~ log(price)", {}, "Could not evaluate log.price."),
        ("y ~ padded", {}, "'a' and 'a '"),
        ("y ~ empty", {}, "None of the 60 rows.*60 lack empty"),
        ("y ~ C(g, levels=['a'])", {}, "no level 'b'"),
        ("y ~ C(g, contr.treatment('z'))", {}, "Could not code"),
        ("y - dose ~ g", {}, "inside I"),
        ("y / dose ~ g", {}, "inside I"),
        ("y | g ~ dose", {}, "outside brackets"),
        ("y ~ lag(dose)", {}, "across groups"),
        ("y ~ I(dose^2)", {}, r"Write I\(dose \*\* 2\)"),
        ("y ~ I(dose.shift(1))", {"by": "g"}, "from one group of by into another"),
        ("y ~ my dose", {}, "backticks"),
        ("y ~ 0", {}, "no terms"),
        ("~ dose", {}, "responses"),
        ("~ dose", {"responses": np.ones((60, 2))}, "axis=0"),
        ("y ~ C(y) * C(dose) * C(price) * C(-y)", {}, "C.price. has 60"),
    ],
)
def test_mistakes_are_named(formula, options, message):
    data = {"y": np.arange(60.0), "dose": np.arange(60), "g": [*"ab"] * 30, "empty": [None] * 60}
    data |= {"price": [f"{i}.5" for i in range(59)] + ["n/a"], "padded": ["a", "a "] * 30}
    for library in (pd.DataFrame, pl.DataFrame):
        with pytest.raises((ValueError, TypeError, MemoryError), match=message):
            hx.lm(formula, library(data), **options)


def test_importing_hatrix_imports_no_extra():
    extras = {"pandas", "narwhals", "formulaic", "matplotlib"}
    code = f"import sys, hatrix; hatrix.lm, hatrix.plot.qq; print(*{extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("term", ["x^2", "x**2", "log(x) ^ 2", "z:x**3"])
def test_a_power_that_would_be_dropped_is_refused(term):
    data = {"x": [1, 2, 3, 5, 8], "z": [0, 1, 1, 4, 2], "y": [1, 4, 2, 8, 9]}
    with pytest.raises(ValueError, match=r"For a power, write I\((x|log\(x\))\*\*2\)"):
        hx.lm(f"y ~ x + {term}", data)
    assert hx.lm("y ~ (x + z)^2", data).names == hx.lm("y ~ .**2", data).names


def test_a_name_in_the_index_is_pointed_out():
    data = pd.DataFrame({"t": [1, 2, 3], "y": [1, 4, 2]}).set_index("t")
    with pytest.raises(ValueError, match=r"data.reset_index"):
        hx.lm("y ~ 1", data, time="t", window=2)


def test_polars_needs_no_pyarrow():
    code = """
import sys; sys.modules["pyarrow"] = None
import numpy as np, polars as pl, hatrix as hx
i, rng = pl.int_range(24), np.random.default_rng(0)
data = pl.select(
    g=pl.format("g{}", i % 2), a=pl.format("a{}", i % 3).cast(pl.Enum(["a2", "a1", "a0"])),
    day=i.cast(pl.Date), at=i.cast(pl.Datetime("ms", "UTC")), flag=pl.when(i > 0).then(i % 5 > 1),
    price=(i * i).cast(pl.Decimal(9, 2)), y=rng.normal(size=24),
)
model = hx.lm("y ~ a + flag + price", data, by="g")
rolling = hx.lm("y ~ day", data, by="a", time="at", window=4).statistics()
assert rolling.select("a", "at").equals(data.select("a", "at"))
assert model.pairs("a")["contrast"][0] == "a2 - a1"
assert model.predictions(data)["estimate"].equals(model.diagnostics()["fitted"])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
