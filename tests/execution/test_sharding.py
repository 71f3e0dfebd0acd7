import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType
from oracles import close, realistic

import hatrix as hx

pytestmark = pytest.mark.usefixtures("on_a_cpu")

B, N, COLUMNS = 16, 400, 3
X, Y = realistic(0, (B,), N, COLUMNS)
X[5, :, 2] = 2 * X[5, :, 1]


def summary(X, y):
    fit = hx.ols(X, y)
    return fit.coef, fit.stderr


def loss(X, y):
    return (hx.ols(X, y).rss / N).sum()


def with_gradient(X, y):
    return summary(X, y), jax.grad(loss, 1)(X, y)


def expected():
    fit = hx.ols(X, Y)
    return (fit.coef, fit.stderr), 2 * fit.residuals(X, Y) / N


def place(kind, spec, *arrays):
    mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    return mesh, [jax.device_put(a, NamedSharding(mesh, spec)) for a in arrays]


def largest_exchange(compiled):
    """The most numbers in any one array that devices send each other."""
    collective = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(collective, compiled.as_text())))
    return max((math.prod(int(n) for n in shape.split(",") if n) for shape in shapes), default=0)


@pytest.mark.parametrize(
    ("kind", "spec", "limit"),
    [
        (AxisType.Explicit, P("d"), 0),
        (AxisType.Auto, P("d"), B),
        (AxisType.Explicit, P(None, "d"), 4 * B * (COLUMNS + 3) ** 2),
        (AxisType.Auto, P(None, "d"), 4 * B * (COLUMNS + 3) ** 2),
    ],
    ids=["explicit models", "auto models", "explicit rows", "auto rows"],
)
def test_data_stays_where_it_lies(kind, spec, limit):
    mesh, arrays = place(kind, spec, X, Y)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradient).lower(*arrays).compile()
        close(compiled(*arrays), expected(), atol=1e-12)
    assert largest_exchange(compiled) <= limit


def test_eager_call_with_a_shared_design():
    _, (y,) = place(AxisType.Explicit, P("d"), Y)
    fit = hx.ols(X[0], y)
    assert fit.stderr.sharding.spec[0] == "d"
    close([fit.coef, fit.stderr], summary(X[0], Y))


def test_inside_shard_map():
    mesh, arrays = place(AxisType.Explicit, P("d"), X, Y)
    mapped = jax.shard_map(with_gradient, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    close(jax.jit(mapped)(*arrays), expected(), atol=1e-12)


TERMS = {"a": [1], "b": [2]}
FUNCTIONS = {
    "shared": lambda X, y: hx.ols(np.vander(np.arange(N), 3), y).pvalue,
    "robust": lambda X, y: hx.anova(hx.ols(X, y, cov="HC3", ginv="min_norm"), TERMS).pvalue,
    "clusters": lambda X, y: hx.ols(X, y, cov="cluster", clusters=np.arange(N) % 9).conf_int()[0],
    "contrast": lambda X, y: hx.ols(X, y, cov="HAC", lags=2).f_test(np.eye(3)).pvalue,
    "influence": lambda X, y: hx.influence(X, y).dfbetas,
    "mle": lambda X, y: hx.mle(X, y).coef,
    "groups": lambda X, y: hx.ols_groups(X, y, np.arange(N) % 3).coef,
    "rolling": lambda X, y: hx.ols_rolling(X, y, 50).coef,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_functions_trace_inside_shard_map(name):
    mesh, arrays = place(AxisType.Explicit, P("d"), X, Y)
    mapped = jax.shard_map(FUNCTIONS[name], mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    assert jax.eval_shape(mapped, *arrays).shape[0] == B


def test_numpy_batches_use_every_device(monkeypatch):
    from hatrix._execution import drivers, host

    monkeypatch.setenv("HATRIX_ENGINE", "jax")
    used, compile = set(), host._compile
    monkeypatch.setattr(drivers, "tile_bytes", lambda _: 30_000)
    monkeypatch.setattr(host, "_compile", lambda *a: used.add(a[-1]) or compile(*a))
    values = hx.loglik(jnp.zeros(3), 1.0, X[:13], Y[:13])
    assert used == set(jax.devices("cpu"))
    close(values, -(N * np.log(2 * np.pi) + (Y[:13] ** 2).sum(-1)) / 2)
