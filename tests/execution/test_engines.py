"""The two engines agree, and hatrix chooses between them by the work alone."""

import contextlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import close, conditioned, realistic

import hatrix as hx
from hatrix._execution import ledger, on_jax, on_numpy


@contextlib.contextmanager
def compilations():
    found = []

    def listen(event, *_, **__):
        found.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def own_choice(monkeypatch, on_a_cpu):
    monkeypatch.delenv("HATRIX_ENGINE", raising=False)
    ledger.account.cache_clear()


def awkward():
    rng = np.random.default_rng(0)
    X, y = realistic(0, (64,), 30, 4)
    for k in range(1, 12):
        X[k] = conditioned(rng, 30, 4, 10.0**k)
    X[12, :, 3], X[13, :, 2], X[14, 3, 1] = X[12, :, 1] / 3, 0, np.nan
    X[15, :, 1], X[16, 0, 2] = 1e200 * X[15, :, 1], np.inf
    y[17], y[18], y[19] = 0.1, X[18].sum(-1), 1e-200 * y[19]
    return X, y


@pytest.mark.filterwarnings("error")
def test_the_engines_agree(monkeypatch):
    def results(engine):
        monkeypatch.setenv("HATRIX_ENGINE", engine)
        with np.errstate(all="raise"):
            fit = hx.ols(X, y)
            return (fit.status, fit.aliased), (fit.tvalue, fit.r2, fit.pvalue)

    X, y = awkward()
    (flags, values), expected = results("numpy"), results("jax")
    close(flags, expected[0], 0)
    close(values, expected[1], 1e-10, 1e-10)


def test_both_engines_have_every_primitive():
    def names(module):
        homes = {name: getattr(value, "__module__", "") for name, value in vars(module).items()}
        return {name for name, home in homes.items() if home == module.__name__ and name[0] != "_"}

    assert names(on_jax) <= set(vars(on_numpy))
    assert names(on_numpy) <= set(vars(on_jax))


@pytest.mark.parametrize("seed", range(20))
def test_products_by_blas_are_those_of_einsum(seed):
    rng = np.random.default_rng(seed)
    subscripts = rng.choice(["bmi,bmj->ijb", "btki,bij->btkj", "...mp,...p->...m", "mk,bm->kb"])
    sizes = {c: rng.integers(1, 9) for c in "bmijtkp."}
    inputs = subscripts.split("->")[0].replace("...", ".").split(",")
    shapes = [[1 if c in "b." and rng.random() < 0.4 else sizes[c] for c in s] for s in inputs]
    arrays = [rng.normal(size=shape) for shape in shapes]
    close(on_numpy.einsum(str(subscripts), *arrays), np.einsum(subscripts, *arrays), atol=1e-13)


def test_ordinary_work_compiles_nothing(own_choice):
    X, y = realistic(1, (1000,), 40, 3)
    L, terms, codes = np.eye(3)[1:], {"a": [1], "b": [2]}, np.arange(40) % 8
    with compilations() as found:
        fit = hx.ols(X, y)
        repr(fit), fit.pvalue, fit.conf_int(), fit.f_pvalue, fit.aic, fit.cov, fit.predict(X)
        fit.contrast(L), fit.f_test(L), hx.anova(fit, terms), hx.moderate(fit)
        hx.compare(fit, hx.ols(X[..., :2], y)), hx.manova(X[0], y.reshape(-1, 2, 40), terms)
        for options in ({"cov": "HC3"}, {"cov": "HAC", "lags": 2}, {"clusters": codes}):
            hx.ols(X, y, **options).pvalue  # noqa: B018
        hx.influence(X, y), hx.vif(X), hx.breusch_pagan(X, y), hx.durbin_watson(X, y)
        hx.projection(X).leverage, hx.loglik(fit.coef, fit.sigma2, X, y), hx.gls(X, y, np.eye(40))
        hx.ols_groups(X[:125], y[:125], codes), hx.ols_rolling(X[:25], y[:25], 9)
        hx.ols_stream([(X, y)]), hx.ols_scan(y, y[0], X[0]).pvalue
        hx.bootstrap(X[0], y, 99).conf_int(), hx.permutation_test(X[0], y, L, 99)
        hx.power(X, [1, 0, 1], 1, L), hx.sample_fits(X[0], [1, 0, 1], 1, 1000).pvalue
    assert not found


def test_an_empty_batch_compiles_nothing(own_choice):
    X, y = realistic(1, (3,), 40, 3)
    with compilations() as found:
        for fit in (hx.ols(X, y)[[]], hx.ols(X[0], y[:0], cov="HC3")):
            assert fit.pvalue.shape == fit.conf_int()[0].shape == (0, 3)
            assert fit.pvalue.dtype == np.float64
        assert hx.manova(X[0], np.zeros((0, 2, 40)), {"a": [1]}).pvalue.shape == (0, 1)
    assert not found


def test_repeated_work_is_compiled_once_it_pays(own_choice):
    fit, calls = hx.ols(*realistic(2, (2000,), 10, 2)), 0
    with compilations() as found:
        while not found and calls < 10_000:
            fit.contrast(np.ones((1, 2)))
            calls += 1
    assert 20 < calls < 10_000


def test_a_large_job_is_compiled_at_once(own_choice):
    fit = hx.ols(*realistic(3, (), 10, 2))
    with compilations() as found:
        fit.contrast(np.ones((1, 2)), np.zeros((16_000_000, 1)))
    assert found


def test_a_script_gives_the_same_bits_each_time(own_choice):
    script = (
        "import hashlib, numpy as np, hatrix as hx\n"
        "fit = hx.ols(*(np.random.default_rng(0).normal(size=s) for s in [(9, 3), (40_000, 9)]))\n"
        "found = [fit.contrast(np.eye(3)).pvalue.tobytes() for _ in range(150)]\n"
        "print(len(set(found)), hashlib.sha256(b''.join(found)).hexdigest())"
    )
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second
    assert first.startswith(b"2 ")


def test_a_misspelt_engine_is_refused(monkeypatch):
    monkeypatch.setenv("HATRIX_ENGINE", "torch")
    with pytest.raises(ValueError, match="HATRIX_ENGINE"):
        hx.ols([[1], [2]], [1, 2])
