import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx

SCENARIOS = [{"effect": 0.0, "law": "a"}, {"effect": 1.0, "law": "a"}, {"effect": 1.0, "law": "b"}]


def replicate(key, effect, law):
    z = jax.random.normal(key, (3,))
    first = effect + z[0]
    second = jnp.where(z[2] > 1, jnp.nan, effect + 0.3 * z[0] + 0.4 * z[1])
    return {
        "truth": effect,
        "plain": {"estimate": first, "interval": (first - 2, first + 2), "width": 4 + z[2]},
        "adjusted": {"estimate": second},
        "test": {"pvalue": jax.scipy.special.ndtr(-first)},
    }


@pytest.fixture(scope="module")
def study():
    return hx.simulate(replicate, 2000, conditions=SCENARIOS, reduce="performance")


def test_methods_are_compared_with_the_first_on_shared_replicates(study):
    stacked = hx.simulate(replicate, 2000, conditions=SCENARIOS)
    a, b = stacked["plain"]["estimate"][:, 1], stacked["adjusted"]["estimate"][:, 1]
    kept = ~np.isnan(b)
    ratio, n = a[kept].var() / b[kept].var(), kept.sum()
    mcse = 2 * ratio * np.sqrt((1 - np.corrcoef(a[kept], b[kept])[0, 1] ** 2) / (n - 1))
    assert study.conditions["method"] == ["plain", "adjusted", "test"]
    expected = [[1, ratio, np.nan], [0, mcse, np.nan], [2000, n, 0], [0, 2000 - n, 0]]
    close(np.array(study.relative_precision)[:, 1], np.array(expected))
    close(study.bias.value[1], np.array([a.mean() - 1, b[kept].mean() - 1, np.nan]))
    close(study.quantities["width"].value[:, 0], stacked["plain"]["width"].mean(0))

    table, again = study.table(), hx.performance(stacked, conditions=SCENARIOS).table()
    assert list(table)[:4] == ["effect", "law", "method", "measure"]
    rows = set(zip(table["method"], table["measure"], strict=True))
    assert {measure for method, measure in rows if method == "test"} == {"rejection"}
    assert ("plain", "width") in rows and ("adjusted", "coverage") not in rows
    assert table["measure"] == again["measure"]
    close(table["value"] + table["mcse"], again["value"] + again["mcse"])


def test_the_error_of_relative_precision_is_its_spread_over_studies():
    z = np.random.default_rng(0).normal(size=(2, 400, 3000))
    found = hx.performance({"a": {"estimate": z[0]}, "b": {"estimate": 0.4 * z[0] + 0.3 * z[1]}})
    value, mcse = found.relative_precision.value[1], found.relative_precision.mcse[1]
    close(value.mean(), 4, rtol=0.01)
    close(mcse.mean(), value.std(), rtol=0.05)


@pytest.mark.filterwarnings("error")
def test_what_a_method_cannot_have_is_not_claimed():
    x = np.arange(5.0)
    found = hx.performance({"a": {"estimate": x, "truth": 1.0}, "b": {"estimate": 0 * x}})
    close(found.bias.value, np.array([1, np.nan]))
    close(found.relative_precision.value, np.array([1, np.nan]))


def test_ranges_of_a_comparison_merge(study):
    options = {"conditions": SCENARIOS, "reduce": "performance", "batch_size": 256}
    parts = [hx.simulate(replicate, r, **options) for r in (range(700, 2000), 700)]
    merged, whole = hx.merge_studies(parts).table(), study.table()
    close([merged[name] for name in hx.Measure._fields], [whole[n] for n in hx.Measure._fields])


def test_the_plot_names_the_methods(study):
    plt = pytest.importorskip("matplotlib.pyplot")
    ax = study.plot("bias", "effect", where={"law": "a"})
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == [
        "method = plain",
        f"method = adjusted, {study.bias.failed[:2, 1].sum()} failed",
    ]
    close(ax.containers[1][0].get_xydata().T, np.array([[0, 1], study.bias.value[:2, 1]]))
    ax = study.plot("width", "law")
    assert [text.get_text() for text in ax.get_xticklabels()] == ["a", "b"]
    plt.close("all")
    with pytest.raises(ValueError, match="No condition"):
        study.plot("bias", where={"law": "c"})


@pytest.mark.parametrize(
    ("results", "words"),
    [
        ({"a": {"pvalue": np.ones(4)}, "b": {"pvalue": np.ones((4, 2))}}, "one shape"),
        ({"estimate": np.ones(4), "bias": np.ones(4)}, "quantity's name"),
        ({"estimate": np.ones(4), "width": np.ones((4, 2))}, "width has shape"),
        ({"estimates": np.ones(4)}, "needs an estimate"),
    ],
)
def test_bad_methods_are_refused(results, words):
    with pytest.raises(ValueError, match=words):
        hx.performance(results)


def test_the_example_finds_what_long_and_ervin_found(tmp_path):
    path = Path(__file__).parents[2] / "examples/long_ervin.py"
    spec = importlib.util.spec_from_file_location("long_ervin", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    size = example.main(tmp_path / "size.png").rejection.value[..., 2]  # of x3
    classical, hc0, hc1, hc2, hc3 = np.moveaxis(size, -1, 0)
    assert np.all((hc0 >= hc1) & (hc0 >= hc2) & (hc2 >= hc3))
    assert hc0[:, 0].min() > 0.09 and 0.02 < hc3.min() < hc3.max() < 0.11
    assert np.abs(classical[0] - 0.05).max() < 0.04 and classical[1, -1] > 0.12
    assert (tmp_path / "size.png").stat().st_size > 10_000
