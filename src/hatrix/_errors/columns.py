"""The m = p + 1 columns that V is applied to, and their cross-products."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, Tree, ops, xp
from hatrix._kernel import Block, Solution, column_products, fitted_rows, total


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
        elif (
            len(Q) < len(weights) and Q.size * Q.shape[-1] <= 1 << 24
        ):  # one matrix product serves every model
            pairs = Q[..., None] * Q[..., None, :]
            top, pulled = ops.einsum("bn,bnij->bij", weights, pairs), weights * e
        else:
            top, pulled = ops.einsum("bni,bnj->bij", Q * weights[..., None], Q), weights * e
        return bordered(top, column_products(Q, pulled), xp.sum(pulled * e, -1))


def join(parts: Sequence[Array], axis: int) -> Array:
    """Concatenate arrays of which some may be shared by all models."""
    models = np.broadcast_shapes(*(part.shape[:1] for part in parts))
    return xp.concatenate([xp.broadcast_to(a, models + a.shape[1:]) for a in parts], axis)


def bordered(top: Array, side: Array, corner: Array) -> Array:
    """The symmetric matrix with `top (..., p, p)`, `side (..., p)` and `corner (...)`."""
    bottom = join([side, corner[..., None]], -1)[..., None, :]
    return join([join([top, side[..., None]], -1), bottom], -2)


def root_of(weights: Array) -> Array:
    """`(b, n)`: √w, and 0 for a row that is not in use."""
    used = (weights > 0) & xp.isfinite(weights)
    return xp.where(used, xp.sqrt(xp.where(used, weights, 1.0)), 0)


def read_columns(solution: Solution, block: Block) -> tuple[Columns, Array]:
    """√W times the plain fit's basis and residuals, each of length 1 or 0. Also QᵀW1 `(b, p)`."""
    Q, e = fitted_rows(block, solution)
    columns = Columns(Q, e[..., None])
    scaled = columns if block.weights is None else columns.times(root_of(block.weights))
    return scaled, column_products(Q, block.row_weights)


def empty_columns(solution: Solution) -> Array:
    """`(b, m)`: those that are 0: aliased ones, a perfect fit's residuals, all of a failure."""
    empty = join([solution.aliased, (solution.rss == 0)[:, None]], -1)
    return empty | solution.failed[:, None]


class Pool(Tree):
    """Rows whose cross-products are wanted under many weights.

    If the rows fall into a few classes that always share a weight, each class is summed once, and
    the cost of a new set of weights no longer depends on n.
    """

    rows: Columns | None
    sums: tuple[Array, Array, Array] | None
    """For each class, the parts of `bordered`, of which models may share the first."""

    def gram(self, weights: Array) -> Array:
        """`(b, m, m)`, for `weights` on the classes if there are any, and otherwise on the rows."""
        if self.rows is not None:
            return self.rows.gram(weights)
        assert self.sums is not None
        top, side, corner = self.sums
        if len(top) < len(weights):
            top = ops.einsum("bc,bcij->bij", weights, top)
        else:
            top = total(weights[..., None, None] * top, 1)
        return bordered(top, total(weights[..., None] * side, 1), total(weights * corner, 1))


def pool(columns: Columns, classes: Array | None = None, count: int = 0) -> Pool:
    """The rows, summed by their `classes (b, n)`, which are codes below `count`."""
    if classes is None:
        return Pool(columns, None)
    Q, e = columns.basis, columns.residual[..., 0]
    if count > 12:
        top = ops.level_sums(Q[..., None] * Q[..., None, :], classes, count)
        side, corner = (ops.level_sums(a, classes, count) for a in (Q * e[..., None], e * e))
        return Pool(None, (top, side, corner))
    member = 1.0 * (classes[..., None] == xp.arange(count))
    split = member[..., None] * Q[:, :, None]
    top, side = ops.einsum("bnci,bnj->bcij", split, Q), ops.einsum("bnci,bn->bci", split, e)
    return Pool(None, (top, side, ops.einsum("bnc,bn->bc", member, e * e)))
