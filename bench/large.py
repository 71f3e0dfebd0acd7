"""The work that a GPU is measured on, each with the fastest way that we found to do it by hand."""

import jax
import jax.numpy as jnp
import peers
from jax.scipy.linalg import solve

import hatrix as hx


def from_sums(gram, cross, squares, rows):
    """Coefficients and standard errors by Cholesky, from one model's cross-products."""
    solved = solve(
        gram, jnp.column_stack([jnp.eye(len(gram), dtype=gram.dtype), cross]), assume_a="pos"
    )
    variance = (squares - cross @ solved[:, -1]) / (rows - len(gram))
    return solved[:, -1], jnp.sqrt(variance * jnp.diagonal(solved))


def shared_by_hand(X, Y):
    return jax.vmap(lambda y: from_sums(X.T @ X, y @ X, y @ y, len(y)))(Y)


def gaps_by_hand(X, Y):
    def one(y):
        used, y = ~jnp.isnan(y), jnp.nan_to_num(y)
        gram = jnp.tensordot(used.astype(X.dtype), X[:, :, None] * X[:, None], 1)
        return from_sums(gram, y @ X, y @ y, used.sum(dtype=X.dtype))

    return jax.vmap(one)(Y)


def with_gaps(X, Y):
    return peers.hatrix(X, Y, nan_policy="omit")


GROUP = 40  # rows, on average


def groups(X, y, codes):
    fit = hx.ols_groups(X, y, codes, len(y) // GROUP)
    return fit.coef, fit.stderr


def groups_by_hand(X, y, codes):
    terms = X[:, :, None] * X[:, None], X * y[:, None], y * y, jnp.ones_like(y)
    sums = (jax.ops.segment_sum(term, codes, len(y) // GROUP) for term in terms)
    return jax.vmap(from_sums)(*sums)


def own(models, n, p):
    return (models, n, p), (models, n)


def shared(models, n, p):
    return (n, p), (models, n)


PLAIN = peers.hatrix, peers.cholesky
WORK = {
    "1,000,000 × 100 × 5": (PLAIN, own(1_000_000, 100, 5)),
    "100,000 × 500 × 20": (PLAIN, own(100_000, 500, 20)),
    "Shared 200 × 10, 2,000,000 responses": (
        (peers.hatrix, shared_by_hand),
        shared(2_000_000, 200, 10),
    ),
    "The same with gaps": ((with_gaps, gaps_by_hand), shared(2_000_000, 200, 10)),
    "Shared 10,000 × 20 with gaps, 6,000 responses": (
        (with_gaps, gaps_by_hand),
        shared(6000, 10_000, 20),
    ),
    "1,000,000 groups of 40 × 5": (
        (groups, groups_by_hand),
        ((40_000_000, 5), (40_000_000,), (40_000_000,)),
    ),
    "Gradient, 1,000,000 × 100 × 5": (tuple(map(peers.gradient, PLAIN)), own(1_000_000, 100, 5)),
}
