"""Any nesting of JAX's transformations, whatever the batch shares, gives a loop's answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import BASE_X, BASE_Y, close

import hatrix as hx

N, SIZE = 12, 3
FUNCTIONS = {
    "coef": lambda X, y, **options: hx.ols(X, y, **options).coef,
    "pvalue": lambda X, y, **options: hx.ols(X, y, **options).pvalue,
    "robust": lambda X, y, **options: hx.ols(X, y, cov="HC1", **options).stderr,
    "anova": lambda X, y, **options: hx.anova(hx.ols(X, y, **options), {"x": [1]}).sum_sq,
    "groups": lambda X, y, **options: hx.ols_groups(X, y, np.arange(N) % 2, **options).rss,
    "leverage": lambda X, y, **options: hx.influence(X, y, **options).rstandard,
}
NESTINGS = ["vmap grad", "vmap jit", "grad vmap jit", "jvp vmap", "vmap jvp jit", "vmap vmap jit"]


@pytest.mark.parametrize("seed", range(len(NESTINGS)))
def test_a_drawn_nesting_is_a_loop(seed):
    """The loop runs on NumPy arrays, and takes its derivatives by differences."""
    rng = np.random.default_rng(seed)
    function = FUNCTIONS[list(FUNCTIONS)[seed % len(FUNCTIONS)]]
    options = [{}, {"nan_policy": "omit"}, {"weights": rng.uniform(0.5, 2, N)}][rng.integers(3)]
    shapes = [(N, 2), (2, N)] if seed < 4 else [(2, 1, N, 2), (3, N)]

    def loss(X, y):
        return (function(X, y, **options) ** 2).sum()

    traced = looped = loss
    for name in reversed(NESTINGS[seed].split()):
        axes = [(0, 0), (0, None), (None, 0)][rng.integers(3)]
        if name == "vmap":
            shapes = [
                s if axis is None else (SIZE, *s) for s, axis in zip(shapes, axes, strict=True)
            ]
        direction = [rng.normal(size=shape) for shape in shapes]
        traced, looped = transformed(name, traced, looped, axes, direction)
    X, y = (rng.normal(size=shape) for shape in shapes)
    close(jax.jit(traced)(X, y), looped(X, y), 1e-6, 1e-8)


def transformed(name, traced, looped, axes, direction):
    def loop(*arrays):
        each = zip(
            *(a if i == 0 else [a] * SIZE for a, i in zip(arrays, axes, strict=True)), strict=True
        )
        return np.array([looped(*one) for one in each])

    def slope(X, y, h=1e-5):
        ahead, behind = (looped(X + t * direction[0], y + t * direction[1]) for t in (h, -h))
        return (ahead - behind) / (2 * h)

    def along_gradient(X, y):
        gradient = jax.grad(lambda X, y: traced(X, y).sum(), (0, 1))(X, y)
        return sum((a * d).sum() for a, d in zip(gradient, direction, strict=True))

    return {
        "jit": (jax.jit(traced), looped),
        "vmap": (jax.vmap(traced, axes), loop),
        "jvp": (lambda X, y: jax.jvp(traced, (X, y), tuple(direction))[1], slope),
        "grad": (along_gradient, lambda X, y: slope(X, y).sum()),
    }[name]


def test_several_responses_on_one_design_inside_a_study():
    def replicate(key):
        values = hx.normal(key, (5, 20))
        X, y = values[:2].T, values[2:]
        return X, y, hx.ols(X, y).pvalue

    for X, y, found in zip(*hx.simulate(replicate, 4), strict=True):
        close(found, hx.ols(X, y).pvalue)


def test_without_jit():
    with jax.disable_jit():
        close(hx.ols(jnp.asarray(BASE_X), BASE_Y).pvalue[1], 0.0172455, 1e-5)
        gradient = jax.grad(lambda y: hx.ols(BASE_X, y).coef[1])(BASE_Y)
        study = hx.simulate(lambda key: hx.ols(BASE_X, hx.normal(key, 6)).pvalue, 4)
    assert np.isfinite(study).all()
    close(gradient, np.linalg.pinv(BASE_X)[1])


def test_a_weight_of_zero_has_its_one_sided_derivative():
    @jax.jit
    def gradients(X, y):
        def slopes(weights):
            fits = hx.ols(X, y, weights=weights), hx.ols_rolling(X, y, 6, weights=weights)[-1]
            grouped = hx.ols_groups(X, y, np.zeros(6, int), weights=weights)[0]
            return jnp.stack([fit.coef[1] for fit in (*fits, grouped)])

        return jax.jacrev(slopes)(jnp.array([1.0, 1, 1, 1, 1, 0]))[:, -1]

    close(gradients(BASE_X, BASE_Y), np.full(3, 0.48))
    close(gradients(BASE_X, np.r_[BASE_Y[:5], np.nan]), np.zeros(3))
