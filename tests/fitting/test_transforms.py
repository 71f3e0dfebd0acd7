import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import check_derivatives, close, realistic, same_fit

import hatrix as hx

RNG = np.random.default_rng(0)
X, Y, LOG_W = RNG.normal(size=(2, 9, 2)) + 3, RNG.normal(size=(2, 9)), RNG.normal(size=(2, 9))
MASK = np.arange(9) != 4


def core_outputs(fit):
    return fit.coef, fit.stderr, fit.gram_inverse, fit.rss, fit.r2, fit.loglik, fit.loglik_reml


def test_second_derivatives_with_weights_a_mask_and_rank_deficiency():
    def outputs(X, y, log_w):
        design = hx.add_intercept(jnp.stack([X[..., 0], 2 * X[..., 0] - 1, X[..., 1]], -1))
        y = jnp.where(MASK, y, jnp.nan)
        return core_outputs(hx.ols(design, y, weights=MASK * jnp.exp(log_w), ginv="min_norm"))

    check_derivatives(outputs, X, Y, LOG_W, order=2)


def test_second_derivatives_with_a_balanced_shared_design():
    def outputs(X, y, offset):
        return core_outputs(hx.ols(X, y, offset=offset))

    design = np.repeat(np.eye(3), 3, 0) * np.where(np.arange(9) % 2, 1, -1)[:, None]
    check_derivatives(outputs, design, Y, LOG_W[0], order=2)


def test_derivatives_of_inference():
    def outputs(X, y):
        design, L = hx.add_intercept(X), np.array([[0, 1, -1], [0, 2, -2], [1, 0, 1]])
        fit, robust = hx.ols(design, y), hx.ols(design, y, cov="HC3")
        tables = [hx.anova(fit, {"a": [1], "b": [2]}).pvalue, fit.f_test(L).fvalue, robust.fvalue]
        return tables, fit.contrast(L)[:5], fit.predict_interval(L, "observation"), robust.cov

    check_derivatives(outputs, X, Y)


def test_derivatives_of_diagnostics_projections_and_the_mle():
    def outputs(X, y):
        found = hx.mle(X, y)
        return hx.influence(X, y), hx.projection(X).sum_of_squares(y), found.coef, found.sigma2

    check_derivatives(outputs, X, Y)


def test_min_norm_gradient_is_that_of_the_pseudoinverse():
    design = np.column_stack([X[0], X[0] @ [1, -2]])
    ours = jax.jit(jax.jacrev(lambda X: hx.ols(X, Y[0], ginv="min_norm").coef))
    close(ours(design), jax.jacrev(lambda X: jnp.linalg.pinv(X) @ Y[0])(design), atol=1e-12)


def test_a_bad_response_leaves_the_gradient_of_a_shared_design_alone():
    @jax.jit
    @jax.grad
    def gradient(X, y):
        fit = hx.ols(X, y)
        return jnp.nansum(fit.coef**2) + sum(map(jnp.nansum, (fit.pvalue, fit.r2, fit.loglik)))

    bad, worse = np.where(MASK, Y[1], np.nan), np.where(MASK, Y[1], np.inf)
    once = gradient(X[0], np.stack([Y[0], bad, worse]))
    close(3 * once, gradient(X[0], np.stack([Y[0]] * 3)), atol=1e-13)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
def test_nested_vmap_is_the_batched_call(axes):
    designs, y = realistic(1, (3, 2), 9, 3)
    designs[1, 0, :, 2] = designs[1, 0, :, 1]
    designs = designs if axes[0] == 0 else designs[1, 0]
    same_fit(jax.vmap(jax.vmap(hx.ols, axes), axes)(designs, y), hx.ols(designs, y))


def test_vmap_reaches_the_batched_kernel():
    """Mapped naively, each branch would be a select, and all would pay for the hard path."""
    program = jax.jit(jax.vmap(lambda X, y: hx.ols(X, y).coef)).lower(X, Y).as_text()
    batched = jax.jit(lambda X, y: hx.ols(X, y).coef).lower(X, Y).as_text()
    assert program.count("stablehlo.case") == batched.count("stablehlo.case") > 0


def test_vmap_of_grad():
    gradient = jax.vmap(jax.grad(lambda X, y: hx.ols(X, y).coef[0], 1))
    close(jax.jit(gradient)(X, Y), np.linalg.pinv(X)[:, 0])


def test_a_fit_passes_through_jit_and_vmap():
    fit = hx.ols(jnp.asarray(X), Y)
    close(jax.jit(jax.vmap(lambda fit, X: fit.predict(X)))(fit, X), fit.predict(X))
    close(jax.jit(lambda i: fit[i].stderr)(1), fit.stderr[1])
