"""Every public array function compiles, on a spread of cards, precisions and memory orders."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import card, compile_for

import hatrix as hx
from hatrix._execution import host
from hatrix._execution.hardware import compiling_for
from hatrix._simulation import program

MODELS, ROWS, P = 20_000, 100, 3
L, TERMS, GROUPS = np.eye(P, dtype=np.float32)[1:], {"a": [1], "b": [2]}, np.arange(ROWS) % 10
ORDERS = {"C": (0, 1, 2), "Fortran": (2, 1, 0), "time-major": (1, 0, 2)}


def attributes(X, y):
    fit = hx.ols(hx.add_intercept(X), y, weights=y * y, ginv="min_norm")
    return fit.coef, fit.cov, fit.pvalue, fit.r2, fit.loglik_reml, fit.conf_int(), fit.estimable


def hypotheses(X, y):
    fit = hx.ols(X, y)
    found = fit.contrast(L), fit.f_test(L), fit.predict(X), hx.anova(fit, TERMS), hx.moderate(fit)
    return found, hx.compare(fit, fit), hx.adjust_pvalues(fit.pvalue, axis=0)


def diagnostics(X, y):
    tests = hx.breusch_pagan(X, y), hx.durbin_watson(X, y), hx.vif(X, TERMS)
    return tests, hx.influence(X, y)


def robust(X, y):
    kinds = {"cov": "HC3"}, {"cov": "HAC", "lags": 2}, {"clusters": GROUPS}
    return [hx.ols(X, y, **kind).pvalue for kind in kinds]


def absorbed(X, y):
    return hx.ols(X, y, absorb=[GROUPS, np.arange(ROWS) // 10]).stderr


def likelihood(X, y):
    found = [f(X[:, 0], y[:, 0], X, y) for f in (hx.loglik, hx.score, hx.information)]
    return found, hx.mle(X, y), hx.projection(X).residual(y)


def shared(X, y):
    return hx.ols_scan(y[:500], y, X[0]), hx.manova(X[0], y.reshape(-1, 2, ROWS), TERMS)


def known_errors(X, y):
    return hx.gls(X, y, y[0] + y[0][:, None]).stderr


def mixed(X, y):
    return hx.gls(X[0], y, [hx.RandomEffects(GROUPS)]).stderr


def windows(X, y):
    return hx.ols_rolling(X[:100], y[:100], 20).stderr


def groups(X, y):
    return hx.ols_groups(X, y, GROUPS, nan_policy="omit").stderr


def resampling(X, y):
    drawn = hx.bootstrap(X[0], y, 64, method="wild").draws
    return drawn, hx.permutation_test(X[0], y, L[0], 64), hx.bootstrap_test(X[0], y, L[0], 64)


def planning(X, y):
    drawn = hx.sample_fits(X, X[:, 0], 1, 8).coef, hx.normal(jax.random.key(0), y.shape, y.dtype)
    sizes = hx.sample_size(X, X[:, 0], 1, L)
    return drawn, sizes, hx.power(X, X[:, 0], 1, L)


def penalised(X, y):
    return hx.ridge(X, y, 1.0).coef, hx.ridge_cv(X, y, np.array([0.1, 1, 10])).coef


def gradient(X, y):
    return jax.grad(lambda X, y: hx.ols(X, y).tvalue.sum(), (0, 1))(X, y)


# Only the A100 has refused a program so far, for float64 that is not in C order.
SPREAD = [
    (attributes, "A100", "float64", "Fortran"),
    (hypotheses, "T4", "float32", "C"),
    (diagnostics, "A100", "float64", "time-major"),
    (robust, "A100", "float32", "Fortran"),
    (absorbed, "H100", "float64", "C"),
    (likelihood, "H100", "float32", "time-major"),
    (shared, "A100", "float64", "Fortran"),
    (known_errors, "T4", "float64", "time-major"),
    (mixed, "A100", "float64", "time-major"),
    (windows, "T4", "float32", "Fortran"),
    (groups, "H100", "float64", "Fortran"),
    (resampling, "H100", "float32", "C"),
    (planning, "T4", "float64", "C"),
    (penalised, "H100", "float32", "Fortran"),
    (gradient, "A100", "float64", "time-major"),
]


def check(compiled):
    text = compiled.as_text()
    assert " fusion(" in text
    assert not re.search('custom_call_target="[^"]*(callback|lapack)', text)


@pytest.mark.parametrize(("function", "name", "dtype", "order"), SPREAD)
def test_on_device_arrays(function, name, dtype, order):
    axes = ORDERS[order], tuple(axis for axis in ORDERS[order] if axis < 2)

    def stored(*arrays):
        return function(*map(jnp.transpose, arrays, map(np.argsort, axes)))

    shapes = [tuple((MODELS, ROWS, P)[axis] for axis in each) for each in axes]
    with jax.enable_x64(dtype == "float64"):
        check(compile_for(name, stored, *((shape, dtype) for shape in shapes)))


def fortran(X, y):
    return hx.ols(np.asfortranarray(X), np.asfortranarray(y))


def long_table(X, y):
    return hx.ols_groups(X.reshape(-1, 5), y.ravel(), np.arange(y.size) % 5000)


def stream(X, y):
    chunks = [(X[0], y[0]), (X[1], y[1])]
    return hx.ols_stream(chunks), hx.partial_fit(chunks).fit()


@pytest.mark.parametrize(
    ("function", "name"), [(fortran, "A100"), (long_table, "T4"), (stream, "H100")]
)
def test_on_tiles_of_numpy_arrays(function, name, monkeypatch):
    """NumPy does the work here, and each tile program that a GPU would get is compiled."""
    programs, run = {}, host.HostLoop.run

    def recorded(loop, *_):
        programs[loop.program] = None
        return run(loop, "numpy")

    monkeypatch.setattr(host.HostLoop, "run", recorded)
    rng = np.random.default_rng(0)
    with compiling_for(cpu=False):
        function(rng.normal(size=(MODELS, ROWS, 5)), rng.normal(size=(MODELS, ROWS)))
    assert programs
    for each in programs:
        check(host._compile(*each, card(name))[0])


def test_a_study():
    def replicate(key):
        z = hx.normal(key, (ROWS, P))
        return hx.ols(hx.add_intercept(z[:, 1:]), z[:, 0]).pvalue

    with compiling_for(cpu=False):
        traced = program.Program(replicate, ())
        check(program._compile(traced.code, traced.tile_size(10**6, True), card("H100")))


def test_no_function_is_left_out():
    public = {name for name in hx.__all__ if inspect.isfunction(getattr(hx, name))}
    called = set(re.findall(r"hx\.(\w+)", Path(__file__).read_text()))
    # These work on the host, and compile only through the others or as in `test_a_study`.
    assert public - called == {"lm", "ols_xarray", "merge_studies", "performance", "simulate"}
