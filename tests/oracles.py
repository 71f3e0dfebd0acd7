"""Data that looks real, and answers that do not come from hatrix."""

import os
from unittest import mock

import jax
import mpmath
import numpy as np

BASE_X = np.column_stack([np.ones(6), np.arange(6.0)])
BASE_Y = np.array([1.0, 3, 2, 5, 4, 7])
DUMMIES = np.repeat(np.eye(2), 3, axis=0)


def on_numpy():
    """For the other side of a comparison. It then checks the engines too, and compiles nothing."""
    return mock.patch.dict(os.environ, HATRIX_ENGINE="numpy")


def realistic(seed, batch, n, p, rank=None):
    """An intercept and correlated columns with means and units. Columns past `rank` are derived."""
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-2, 2, p)
    X = rng.normal(size=(*batch, n, p)) + rng.normal(size=(*batch, n, 1)) + rng.uniform(0, 20, p)
    X *= units
    X[..., 0] = 1
    y = (X / units * rng.normal(size=(*batch, 1, p))).sum(-1) + rng.normal(size=(*batch, n))
    if rank is not None:
        X[..., rank:] = X[..., :rank] @ (rng.normal(size=(rank, p - rank)) / units[:rank, None])
    return X, y


def conditioned(rng, n, p, condition):
    """A design with this condition number, which no scaling of its columns improves."""
    left, right = np.linalg.qr(rng.normal(size=(n, p)))[0], np.linalg.qr(rng.normal(size=(p, p)))[0]
    return left * np.geomspace(1, 1 / condition, p) @ right.T


def exact_fit(X, y, weights=None):
    """Coefficients, standard errors and RSS of a full-rank model, in 100-digit arithmetic."""
    with mpmath.workdps(100):
        roots = [mpmath.sqrt(float(w)) for w in (np.ones(len(y)) if weights is None else weights)]
        A = mpmath.matrix([[r * float(v) for v in row] for r, row in zip(roots, X, strict=True)])
        b = mpmath.matrix([r * float(v) for r, v in zip(roots, y, strict=True)])
        inverse = (A.T * A) ** -1
        coef = inverse * (A.T * b)
        rss = sum(e**2 for e in b - A * coef)
        df = sum(r > 0 for r in roots) - A.cols
        stderr = [mpmath.sqrt(rss / df * inverse[j, j]) for j in range(A.cols)]
        return np.array(list(coef), float), np.array(stderr, float), float(rss)


def close(actual, expected, rtol=1e-9, atol=0.0):
    """Two pytrees are equal, with NaN in the same places."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=rtol, atol=atol)


def same_fit(fit, other, rtol=1e-9, atol=1e-11):
    for name in ("coef", "stderr", "rss", "r2", "loglik", "rank", "nobs", "status", "estimable"):
        np.testing.assert_allclose(
            getattr(fit, name), getattr(other, name), rtol=rtol, atol=atol, err_msg=name
        )


def check_derivatives(function, *point, order=1, seed=0, rtol=1e-6):
    """Forward and reverse derivatives along a random direction, against central differences."""
    rng = np.random.default_rng(seed)
    direction = [rng.normal(size=np.shape(a)) for a in point]

    def along(t):
        results = function(*(a + t * d for a, d in zip(point, direction, strict=True)))
        flat = jax.numpy.concatenate([leaf.ravel() for leaf in jax.tree.leaves(results)])
        return jax.numpy.where(jax.numpy.isfinite(flat), flat, 0)

    def with_derivatives(inner):
        """The values, their forward derivatives, and the reverse derivative of a mixture."""

        def outer(t):
            values, forward = jax.linearize(inner, t)
            mixture = np.cos(np.arange(len(values)))
            (reverse,) = jax.linear_transpose(forward, t)(mixture)
            return jax.numpy.concatenate([values, forward(1.0), reverse[None]])

        return outer

    for _ in range(order):
        along = with_derivatives(along)
    at, h = jax.jit(along), 1e-4
    slope = np.asarray(8 * (at(h) - at(-h)) - (at(2 * h) - at(-2 * h))) / (12 * h)
    found = np.asarray(at(0.0))
    for _ in range(order):
        size = len(found) // 2
        expected = np.append(slope[:size], slope[:size] @ np.cos(np.arange(size)))
        assert np.abs(expected).max() > 0
        np.testing.assert_allclose(found[size:], expected, rtol=rtol, atol=1e-7)
        found = found[:size]
