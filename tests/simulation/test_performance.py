import io

import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close

import hatrix as hx


def test_measures_follow_their_formulas_and_failures_are_counted():
    rng = np.random.default_rng(0)
    estimate, se, p = 2.1 + rng.normal(size=500), rng.uniform(0.8, 1.2, 500), rng.random(500)
    estimate[0], se[1], p[2] = np.inf, np.nan, np.nan
    interval = estimate - 2 * se, estimate + 2 * se
    found = hx.performance(estimate, 2, stderr=se, interval=interval, pvalue=p, alpha=0.1)

    error, se, p, n = estimate[3:] - 2, se[3:], p[3:], 497
    sd, model = error.std(ddof=1), np.sqrt(np.mean(se**2))
    covered, rejected = np.mean(np.abs(error) <= 2 * se), np.mean(p <= 0.1)
    expected = {
        "bias": (error.mean(), sd / n**0.5),
        "empirical_stderr": (sd, sd / (2 * (n - 1)) ** 0.5),
        "model_stderr": (model, np.sqrt(np.var(se**2, ddof=1) / (4 * n * model**2))),
        "mse": (np.mean(error**2), np.std(error**2, ddof=1) / n**0.5),
        "coverage": (covered, np.sqrt(covered * (1 - covered) / n)),
        "rejection": (rejected, np.sqrt(rejected * (1 - rejected) / n)),
    }
    for name, pair in expected.items():
        close(getattr(found, name), (*pair, n, 3))
    assert found.table()["measure"] == list(expected)
    assert "failed" in repr(found)


@pytest.mark.filterwarnings("error")
def test_nothing_is_claimed_when_every_replicate_fails():
    found = hx.performance(np.full(5, np.nan), 0, pvalue=np.zeros(5))
    close([found.bias, found.rejection], [(np.nan, np.nan, 0, 5)] * 2)
    assert found.coverage is None


def test_a_streamed_study_gives_the_stacked_table():
    def replicate(key, effect):
        z = effect + hx.normal(key, 2)
        z = jnp.where(z > 3, jnp.nan, z)
        return {"estimate": z, "truth": effect, "interval": (z - 1, z + 1)}

    grid = {"effect": [0.0, 1.0, 2.0]}
    streamed = hx.simulate(replicate, 3000, conditions=grid, reduce="performance").table()
    results = hx.simulate(replicate, 3000, conditions=grid)
    results["truth"] = results["truth"][..., None]
    stacked = hx.performance(**results, conditions=grid).table()
    assert list(streamed) == ["effect", "term", "measure", "value", "mcse", "reps", "failed"]
    assert len(streamed["value"]) == 3 * 2 * 4 and streamed["failed"][-1] > 300
    assert streamed.pop("measure") == stacked.pop("measure")
    close(streamed, stacked)
    with pytest.raises(TypeError, match="must return a dict"):
        hx.simulate(lambda key: hx.normal(key), 4, reduce="performance")


def test_the_plot_has_a_line_for_each_condition_and_plain_labels():
    plt = pytest.importorskip("matplotlib.pyplot")
    p = np.random.default_rng(0).random((200, 3, 2)) ** np.array([[3], [1], [2]])
    p[0, 0, 1] = np.nan
    found = hx.performance(pvalue=p, conditions={"n": [30, 10, 20], "_law": ["$a^$", "b"]})
    figure, given = plt.subplots()
    ax = found.plot(nominal=0.05, ax=given)
    figure.savefig(io.BytesIO())
    plt.close(figure)
    assert ax is given
    close(
        ax.containers[0][0].get_xydata().T,
        np.array([[10, 20, 30], np.mean(p <= 0.05, 0)[[1, 2, 0], 0]]),
    )
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == [r"_law = \$a^\$", "_law = b, 1 failed"]
    with pytest.raises(ValueError, match="measure must be one of"):
        found.plot("coverage")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs an estimate"),
        ({"estimate": np.ones(4), "stderr": np.ones(3)}, "one shape"),
        ({"interval": (np.ones(4), np.ones(4))}, "needs truth"),
        ({"estimate": np.ones((4, 2)), "truth": np.ones(3)}, "truth has shape"),
        ({"pvalue": np.ones(4), "alpha": 5}, "alpha must lie"),
        ({"pvalue": np.ones((4, 2)), "conditions": {"n": [1, 2, 3]}}, "conditions have lengths"),
    ],
)
def test_bad_results_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        hx.performance(**arguments)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("alpha", [0.01, 0.05, 0.1])
def test_an_exact_test_has_its_size_in_either_precision(dtype, alpha):
    pvalues = (np.arange(1, 101) / 100).astype(dtype)
    close(hx.performance(pvalue=pvalues, alpha=alpha).rejection.value, alpha)
