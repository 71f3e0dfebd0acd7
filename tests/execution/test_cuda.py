"""What would make a GPU wrong or slow shows in the program that is lowered for one."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import close, exact_fit, realistic

import hatrix as hx
from hatrix._execution import hardware, primitive
from hatrix._execution.hardware import compiling_for

L, TERMS, GROUPS = np.eye(3, dtype=np.float32)[1:], {"a": [1], "b": [2]}, np.arange(150) % 4


def attributes(X, y):
    fit = hx.ols(X, y, weights=y * y, ginv="min_norm")
    return fit.coef, fit.cov, fit.gram_inverse, fit.pvalue, fit.r2, fit.loglik_reml, fit.conf_int()


def inference(X, y):
    fit = hx.ols(X, y)
    found = fit.contrast(L), fit.f_test(L), fit.predict(X), hx.anova(fit, TERMS), hx.moderate(fit)
    return found, hx.compare(fit, fit), hx.adjust_pvalues(fit.pvalue, axis=0), hx.influence(X, y)


def robust(X, y):
    kinds = {"cov": "HC3"}, {"cov": "HAC", "lags": 2}, {"cov": "cluster", "clusters": GROUPS}
    tests = hx.breusch_pagan(X, y), hx.durbin_watson(X, y), hx.vif(X, TERMS)
    return [hx.ols(X, y, **kind).fvalue for kind in kinds], tests


def likelihood(X, y):
    found = [f(X[:, 0], y[:, 0], X, y) for f in (hx.loglik, hx.score, hx.information)]
    return found, hx.mle(X, y), hx.projection(X).residual(y), hx.projection(X).hat_matrix()


def shared(X, y):
    fits = hx.ols(X[0], y), hx.ols(X[0], y, nan_policy="omit"), hx.gls(X, y, y[0] + y[0][:, None])
    return [fit.coef for fit in fits], hx.ols_scan(y, y, X[0]), hx.manova(X[0], y, TERMS)


def layouts(X, y):
    fits = hx.ols_groups(X, y, GROUPS), hx.ols_rolling(X, y, 20), hx.ols(jnp.tile(X, 5), y)
    return [fit.stderr for fit in fits]


def resampling(X, y):
    drawn = hx.bootstrap(X, y, 8, method="wild").draws, hx.sample_fits(X, X[:, 0], 1, 8).coef
    return drawn, hx.permutation_test(X[0], y, L[0], 8), hx.power(X, X[:, 0], 1, L)


@pytest.mark.parametrize(
    "function", [attributes, inference, robust, likelihood, shared, layouts, resampling]
)
def test_no_tf32_no_callback_and_no_loop_over_matrices(function):
    def summed(X, y):
        leaves = jax.tree.leaves(function(X, y))
        return sum(a.sum() for a in leaves if jnp.issubdtype(a.dtype, jnp.floating))

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(4, 150, 3), (4, 150)]]
    traced = jax.jit(jax.value_and_grad(summed, (0, 1))).trace(*shapes)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    # Of the library calls, only Cholesky and triangular solves are batched on CUDA.
    calls = set(re.findall(r"custom_call @(\w+)", text))
    assert all(re.search("potrf|trsm|threefry", call) for call in calls), calls


def test_the_platform_of_a_lowering_decides_its_steps():
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(20_000, 100, 3), (20_000, 100)]]
    traced = jax.jit(lambda X, y: hx.ols(X, y).coef).trace(*shapes)
    for platform in ("cpu", "cuda", "cpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        tiles = set(re.findall(r"tensor<(\d+)x100x3xf64>", text))
        assert any(1000 < int(models) < 20_000 for models in tiles) == (platform == "cpu")


@pytest.mark.parametrize("p", [3, 8])
def test_a_gpus_choices_give_the_right_answers_on_a_cpu(p, monkeypatch):
    monkeypatch.setattr(primitive, "compiling_for", lambda cpu: compiling_for(cpu=False))
    X, y = realistic(0, (2,), 301, p)
    X[1, :, 2] = X[1, :, 1] + 1e-6 * X[1, :, 2]
    codes = np.arange(301) // 200

    def fits(X, y):
        return hx.ols(X, y) if p == 3 else hx.ols_groups(X, y, codes)[:, 0]

    rows = 301 if p == 3 else 200
    fit = jax.jit(fits)(X, y)
    for i in range(2):
        coef, stderr, _ = exact_fit(X[i, :rows], y[i, :rows])
        close((fit.coef[i], fit.stderr[i]), (np.array(coef, float), np.array(stderr, float)), 1e-8)


def test_a_gpus_choices_for_gaps_groups_and_gradients_agree_with_a_cpus():
    X, y = realistic(1, (3,), 40, 3)
    late, codes = np.where(np.arange(40) < [[0], [3], [20]], np.nan, y + 1e4), np.arange(40) % 3

    def results(X, y):
        def loss(X, y):
            fit = hx.ols(X, y, weights=1.0 + codes)
            return fit.coef.sum() + fit.stderr.sum() + fit.rss.sum() + fit.r2.sum()

        fits = hx.ols(X[0], late + y, nan_policy="omit"), hx.ols_groups(X[0], y, codes)
        return jax.grad(loss, (0, 1))(X, y), [(fit.coef, fit.stderr) for fit in fits]

    with pytest.MonkeyPatch.context() as patch, compiling_for(cpu=False):
        patch.setattr(primitive, "compiling_for", lambda cpu: compiling_for(cpu=False))
        found = jax.jit(results)(X, y)
    close(found, results(X, y), 1e-8)


def test_a_device_may_not_report_its_memory(monkeypatch):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(hardware, "local_devices", lambda: [device])
    hardware.require_memory(1 << 40, "It", "", on_device=True)
    assert hardware.tile_bytes(1 << 40) == 4 << 30
    device.memory_stats = lambda: {"bytes_limit": 12 << 30}
    assert hardware.tile_bytes(1 << 40) == 1 << 30
    with pytest.raises(MemoryError):
        hardware.require_memory(1 << 40, "It", "", on_device=True)
