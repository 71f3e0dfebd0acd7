"""A large batch takes one pass, little scratch, and few kernels and round trips."""

import jax
import jax.numpy as jnp
import pytest
from compiled import compile_for, figures
from jax import lax

import hatrix as hx


def test_the_counts_of_a_program_that_is_known():
    def halves(x):
        def step(i, total):
            return total + lax.dynamic_slice_in_dim(x, i * 500, 500).sum(0)

        return lax.while_loop(lambda v: v[0] < 9, jnp.exp, lax.fori_loop(0, 4, step, x[0] * 0))

    found = figures(compile_for("T4", halves, ((1000, 4096), "float32")))
    assert found.passes == pytest.approx(2, abs=0.05)
    assert found.round_trips == 2
    assert 8 <= found.launches <= 25


def test_tall_responses_with_gaps_are_read_once_and_in_one_step():
    shapes = ((10_000, 3), "float32"), ((2000, 10_000), "float32")
    with jax.enable_x64(False):
        compiled = compile_for("A100", lambda *a: hx.ols(*a, nan_policy="omit").stderr, *shapes)
    found = figures(compiled)
    assert found.passes <= 1.1 and found.launches <= 150


def test_a_gradient_reads_the_rows_once_more():
    gradient = jax.grad(lambda X, y: hx.ols(X, y).stderr.sum(), (0, 1))
    with jax.enable_x64(False):
        shapes = ((10**6, 100, 3), "float32"), ((10**6, 100), "float32")
        assert figures(compile_for("A100", gradient, *shapes)).passes <= 2.2


@pytest.mark.parametrize(
    ("function", "shapes", "passes"),
    [
        (hx.ols, [(10**6, 100, 5), (10**6, 100)], 1.3),
        (lambda *rows: hx.ols_groups(*rows, 10**6), [(4 * 10**7, 5), *[(4 * 10**7,)] * 2], 1.1),
    ],
    ids=["own designs", "groups"],
)
def test_a_million_models(function, shapes, passes):
    arguments = zip(shapes, ["float32", "float32", "int32"], strict=False)
    with jax.enable_x64(False):
        found = figures(compile_for("A100", lambda *rows: function(*rows).stderr, *arguments))
    assert 0.9 <= found.passes <= passes
    assert found.scratch <= 3 * found.input
    assert found.launches <= 300 * found.input / 1e9
    assert found.round_trips <= 16
