"""Ridge regression as least squares: of a tall design with more rows, or of a wide one's transpose.

Tall: a penalty λⱼβⱼ² is a row eⱼ with response 0 and weight λⱼ, and the kernel solves that.

Wide: scale the rows by √w, and let M project off the columns that have no penalty. With
B = MXΛ^(-1/2), the residuals are (I + BBᵀ)⁻¹My, and Λ^(1/2)β is Bᵀ times them. Both follow from
orthonormal rows U = L⁻¹[B I], so nothing of size p × p is formed.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, Operand, ops, precision, prepare, xp
from hatrix._kernel import (
    Block,
    Status,
    finite,
    flag,
    length,
    orthonormalize,
    over_triangle,
    rank_tolerance,
    row_failures,
    whitener,
)
from hatrix._layouts.problem import Problem


def constant_columns(block: Block) -> Array:
    """`(b, p)`: the columns with one value, other than 0, in every row that is in use."""
    X = ops.stop_gradient(block.X)
    if block.weights is None:
        return (X[:, :1] == X).all(1) & (X[:, 0] != 0)
    used = (block.weights != 0)[..., None]
    top = xp.where(used, X, -xp.inf).max(1)
    return (top == xp.where(used, X, xp.inf).min(1)) & (top != 0)


def column_penalties(X: Array, weights: Any, penalty: Array) -> Array:
    """`(b, p)`. A penalty `(b, 1)` for all columns spares the first constant one."""
    if penalty.shape[1] > 1:
        return penalty
    constant = constant_columns(Block(X, X[..., 0], weights))
    first = constant & (xp.arange(X.shape[-1]) == xp.argmax(constant, -1)[:, None])
    return xp.where(first & (penalty >= 0) & (penalty < xp.inf), 0, penalty)


def _joined(first: Array, second: Array) -> Array:
    models = max(len(first), len(second))
    return xp.concatenate([xp.broadcast_to(a, (models, *a.shape[1:])) for a in (first, second)], 1)


def _more_rows(X: Array) -> Array:
    return _joined(X, xp.eye(X.shape[-1])[None])


def _more_responses(y: Array, offset: Any, *, p: int) -> Array:
    return _joined(y if offset is None else y - offset, xp.zeros((1, p)))


def _more_weights(X: Array, weights: Any, penalty: Array) -> Array:
    own = xp.ones((1, X.shape[1])) if weights is None else weights.astype(float)
    return _joined(own, column_penalties(X, weights, penalty))


def augmented(problem: Problem, penalty: Operand) -> Problem:
    """The least-squares problem whose last p rows are the penalties. Gaps must have weight 0."""
    X, y, weights, offset = problem.rows
    if y.value is not None:
        y = prepare(_more_responses, y, offset, p=problem.shape[1])
    return Problem(prepare(_more_rows, X), y, prepare(_more_weights, X, weights, penalty))


def _cancelled(U: Array, A: Array) -> Array:
    """`(b,)`: the most by which a square shrank on the way from A = [B I] to U = L⁻¹A."""
    return xp.sum(U[..., -A.shape[1] :] ** 2 * xp.sum(A * A, -1)[:, None], -1).max(-1)


def _orthonormal(A: Array) -> Array:
    """Orthonormal rows with the span of A = [B I], from cross-products where those keep enough."""
    inverse, pivots = whitener(ops.einsum("bik,bjk->bij", A, A))
    U, most = ops.einsum("bij,bjk->bik", inverse, A), 1e5 if precision() == np.float64 else 1e9
    enough = (pivots > 0).all() & (_cancelled(U, A) < most).all()
    return ops.cond(enough, lambda: U, lambda: orthonormalize(A)[0])


_differentiable = jax.custom_jvp(_orthonormal)


@_differentiable.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Only the span of U matters, so it moves by L⁻¹dA, less the part within that span."""
    U = _differentiable(*primals)
    moved = ops.einsum("bij,bjk->bik", U[..., -U.shape[1] :], tangents[0])
    within = ops.einsum("bik,bjk->bij", moved, U)
    return U, moved - ops.einsum("bij,bjk->bik", within, U)


def _free_columns(X: Array, free: Array, count: int) -> tuple[Array, Array, Array]:
    """Orthonormal or zero rows Q `(b, count, n)` for the first `count` columns that are `free`.

    Also T `(b, count, p)` with Q = TXᵀ, and whether any free column is outside their span.
    """
    place = xp.where(free, xp.cumsum(free, -1), 0)

    def first(X: Array, q: int) -> tuple[Array, Array, Array]:
        chosen = (place[:, None] == 1 + xp.arange(q)[:, None]).astype(float)
        F = ops.einsum("bqp,bnp->bqn", chosen, X)
        if q == 1:
            size = length(F)[..., None]
            unit = xp.where(size > 0, 1 / xp.where(size > 0, size, 1), 0)
            Q, T, outside = F * unit, chosen * unit, xp.zeros(len(F), bool)
        else:
            Q, left = orthonormalize(F, rank_tolerance() * length(F))
            R = ops.einsum("bin,bjn->bij", Q, F) + xp.eye(q) * (left == 0)[:, None]
            T = xp.where(left[..., None] > 0, over_triangle(chosen.mT, R).mT, 0)
            rest = ops.stop_gradient(length(_off(Q, X.mT)) - 1e3 * rank_tolerance() * length(X.mT))
            outside = ((place > q) & (rest > 0)).any(-1)
        room = (0, 0), (0, count - q), (0, 0)
        return xp.pad(Q, room), xp.pad(T, room), outside

    if count == 1:
        return first(X, 1)
    # Without a checkpoint, reverse mode fills all that the loops store, even if they do not run.
    many = jax.checkpoint(first, static_argnums=(1,)) if ops.FUSES else first
    return ops.cond(place.max() > 1, lambda: many(X, count), lambda: first(X, 1))


def _off(Q: Array, vectors: Array) -> Array:
    return vectors - ops.einsum("bkq,bqn->bkn", ops.einsum("bkn,bqn->bkq", vectors, Q), Q)


class Unpenalized(NamedTuple):
    """The columns of a wide design that have no penalty, in their orthonormal basis Q = TXᵀ."""

    free: Array
    """`(b, p)`: which they are."""
    T: Array
    C: Array
    """`(b, q, p)`: QX. An aliased column j is the combination TᵀCⱼ of the others."""

    @property
    def aliased(self) -> Array:
        return self.free & (self.T == 0).all(1)

    def estimable(self, L: Array | None) -> Array:
        """`(b, k)`: whether the columns of `L (b, k, p)`, or of I, combine as those of X do."""
        (_, T, C), aliased = ops.stop_gradient(self), self.aliased[:, None]
        size, tolerance = length(C.mT)[:, None], 16 * rank_tolerance()
        if L is None:  # only the span of the aliased columns matters, and no p × p matrix is formed
            unit = xp.where(aliased, C / xp.where(size > 0, size, 1), 0)
            span = orthonormalize(unit, 1e-14 + 0 * unit[..., 0])[0]
            R = ops.einsum("bip,bjp->bij", span, unit)
            shares = length(ops.einsum("bij,bjp->bpi", R, T))
            return ~self.aliased & (shares <= tolerance * length(T.mT) * T.shape[1])
        L = ops.stop_gradient(finite(L))
        along = ops.einsum("bkp,bqp->bkq", L, T)
        slack = length(ops.einsum("bkp,bqp->bkq", xp.abs(L), xp.abs(T)))[..., None] * size
        off = xp.abs(L - ops.einsum("bkq,bqp->bkp", along, C))
        return xp.all(~aliased | (off <= tolerance * slack), -1)


class Dual(NamedTuple):
    """A wide design, ready for its responses. Its rows are scaled by `roots`, the √w."""

    roots: Array
    free_basis: Array
    unpenalized: Unpenalized
    whitening: Array
    """`(b, n, n)`: L⁻¹."""
    shrunk: Array
    """`(b, n, p)`: L⁻¹BΛ^(-1/2)."""
    df: Array
    status: Array

    def effects(self, Y: Array) -> Array:
        """L⁻¹My, for finite responses `(b, k, n)`."""
        rest = _off(self.free_basis, Y * self.roots[:, None])
        return ops.einsum("bkn,bin->bki", rest, self.whitening)

    def fit(self, Y: Array) -> tuple[Array, Array]:
        """The coefficients `(b, k, p)`, and the residuals `(b, k, n)` times √w."""
        effects, Q, (_, T, C) = self.effects(Y), self.free_basis, self.unpenalized
        coef = ops.einsum("bki,bip->bkp", effects, self.shrunk)
        along = ops.einsum("bkn,bqn->bkq", Y * self.roots[:, None], Q)
        along = along - ops.einsum("bkp,bqp->bkq", coef, C)
        coef = coef + ops.einsum("bkq,bqp->bkp", along, T)
        return coef, ops.einsum("bki,bin->bkn", effects, self.whitening)


def make_dual(X: Array, weights: Any, penalty: Array, free: int) -> Dual:
    """For at most `free` independent columns without a penalty."""
    (_, n, p), block = X.shape, Block(X, xp.zeros((1, X.shape[1])), weights)
    penalty, w = column_penalties(X, weights, penalty), block.row_weights
    spoilt, invalid = (xp.any(rows, -1) for rows in row_failures(block))
    invalid = invalid | ~xp.all((penalty >= 0) & (penalty < xp.inf), -1)
    status = (
        flag(spoilt, Status.NON_FINITE)
        | flag(invalid, Status.INVALID_WEIGHTS)
        | flag((w == 0).all(-1), Status.NO_ROWS)
    )
    good = (status == 0)[:, None]
    roots = xp.where(good & (w > 0), xp.sqrt(xp.where(good & (w > 0), w, 1)), 0)
    X, shrinks = finite(X) * roots[..., None], good & (penalty > 0)
    units = xp.where(shrinks, 1 / xp.sqrt(xp.where(shrinks, penalty, 1)), 0)[:, None]
    spared = good & (penalty == 0)
    Q, T, outside = _free_columns(X, spared, free)
    C = ops.einsum("bqn,bnp->bqp", Q, X)
    B = (X - ops.einsum("bqn,bqp->bnp", Q, C)) * units
    # B has nothing along Q. Filling that in changes no result, and keeps the rows well separated.
    size = xp.sqrt(ops.stop_gradient(B * B).sum((1, 2), keepdims=True) / n)
    A = xp.concatenate([B, size * Q.mT, xp.broadcast_to(xp.eye(n), (len(B), n, n))], -1)
    U = (_differentiable if ops.FUSES else _orthonormal)(A)
    lost = outside | ~(_cancelled(*ops.stop_gradient((U, A))) < 1e22)
    rank = (Q != 0).any(-1).sum(-1)
    status = status | flag(lost, Status.ACCURACY_LOST)
    status = xp.where(status != 0, status, flag(rank < spared.sum(-1), Status.RANK_DEFICIENT))
    df = rank + xp.sum(U[..., :p] ** 2, (1, 2))
    return Dual(roots, Q, Unpenalized(spared, T, C), U[..., -n:], U[..., :p] * units, df, status)
