"""The m = p + 1 columns that V is applied to, and their cross-products."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel import Block, Solution, column_products, fitted_rows


class Columns(NamedTuple):
    """The design's columns and the response's. They are kept apart, as only the first is shared."""

    basis: Array
    """`(b, n, p)`."""
    residual: Array
    """`(b, n, 1)`."""

    def map(self, function: Callable[..., Array], *others: "Columns") -> "Columns":
        return Columns(*map(function, self, *others))

    def times(self, factors: Array) -> "Columns":
        """Each row times its factor `(b, n)`."""
        return self.map(lambda part: part * factors[..., None])

    def joined(self) -> Array:
        """`(b, n, m)`."""
        return join(self, -1)

    def gram(self, weights: Array | None = None) -> Array:
        """`(b, m, m)`: the sums of products, with `weights (b, n)` on the rows."""
        Q, e = self.basis, self.residual[..., 0]
        if weights is None:
            top, pulled = ops.einsum("bni,bnj->bij", Q, Q), e
        elif len(Q) < len(weights):  # one matrix product serves every model
            pairs = Q[..., None] * Q[..., None, :]
            top, pulled = ops.einsum("bn,bnij->bij", weights, pairs), weights * e
        else:
            top, pulled = ops.einsum("bni,bnj->bij", Q * weights[..., None], Q), weights * e
        return bordered(top, column_products(Q, pulled), xp.sum(pulled * e, -1))


def join(parts: tuple[Array, ...] | list[Array], axis: int) -> Array:
    """Concatenate arrays of which some may be shared by all models."""
    models = np.broadcast_shapes(*(part.shape[:1] for part in parts))
    return xp.concatenate([xp.broadcast_to(a, models + a.shape[1:]) for a in parts], axis)


def bordered(top: Array, side: Array, corner: Array) -> Array:
    """The symmetric matrix with `top (..., p, p)`, `side (..., p)` and `corner (...)`."""
    bottom = join([side, corner[..., None]], -1)[..., None, :]
    return join([join([top, side[..., None]], -1), bottom], -2)


def root_weights(block: Block) -> Array:
    """`(b, n)`: √w, and 0 for a row that is not in use."""
    weights = block.row_weights
    return xp.where(weights > 0, xp.sqrt(xp.where(weights > 0, weights, 1)), 0)


def read_columns(solution: Solution, block: Block) -> tuple[Columns, Array]:
    """√W times the plain fit's basis and residuals, each of length 1 or 0. Also QᵀW1 `(b, p)`."""
    Q, e = fitted_rows(block, solution)
    columns = Columns(Q, e[..., None])
    scaled = columns if block.weights is None else columns.times(root_weights(block))
    return scaled, column_products(Q, block.row_weights)


def empty_columns(solution: Solution) -> Array:
    """`(b, m)`: those that are 0: aliased ones, a perfect fit's residuals, all of a failure."""
    empty = join([solution.aliased, (solution.rss == 0)[:, None]], -1)
    return empty | solution.failed[:, None]
