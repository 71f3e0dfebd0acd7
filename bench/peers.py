"""What a careful user would write by hand. Each returns coefficients and standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import tiled
from jax.scipy.linalg import solve

import hatrix as hx


def hatrix(X, y, **options):
    fit = hx.ols(X, y, **options)
    return fit.coef, fit.stderr


def numpy_normal(X, y, weights=None):
    left = X.mT if weights is None else X.mT * weights[:, None]
    inverse = np.linalg.inv(left @ X)
    coef = (inverse @ (left @ y[..., None]))[..., 0]
    e = y - (X @ coef[..., None])[..., 0]
    variance = np.einsum("bn,bn->b", e, e if weights is None else weights * e)
    variance /= X.shape[1] - X.shape[2]
    return coef, np.sqrt(variance[:, None] * np.einsum("bii->bi", inverse))


def numpy_tiled(*arrays):
    return tiled(numpy_normal, *arrays)


def numpy_shared(X, Y):
    """QR once, and RSS by subtraction."""
    Q, R = np.linalg.qr(X)
    inverse = np.linalg.inv(R)
    unit = np.sqrt((inverse * inverse).sum(1) / (X.shape[0] - X.shape[1]))

    def tile(Y):
        effects = Y @ Q
        rss = np.vecdot(Y, Y) - np.vecdot(effects, effects)
        return effects @ inverse.T, np.sqrt(rss)[:, None] * unit

    return tiled(tile, Y)


@jax.vmap
def cholesky(X, y):
    """One solve gives both."""
    n, p = X.shape
    with jax.default_matmul_precision("highest"):
        right = jnp.column_stack([jnp.eye(p, dtype=X.dtype), X.T @ y])
        solved = solve(X.T @ X, right, assume_a="pos")
        e = y - X @ solved[:, -1]
        return solved[:, -1], jnp.sqrt(e @ e / (n - p) * jnp.diagonal(solved))


@jax.vmap
def cholesky_coef(X, y):
    return solve(X.T @ X, X.T @ y, assume_a="pos")


def lstsq(X, y):
    """Coefficients only, which flatters it."""
    return jax.vmap(lambda X, y: jnp.linalg.lstsq(X, y)[0])(X, y)


def read(*arrays):
    return [a.sum() for a in arrays]


def gradient(fit):
    """The gradient in X and y of the sum of all that a fit returns."""
    return jax.jit(jax.grad(lambda X, y: sum(a.sum() for a in jax.tree.leaves(fit(X, y))), (0, 1)))
