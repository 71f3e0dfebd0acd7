"""What a ridge fit holds in place of an `Estimate`, and its statistics."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._inference import linear
from hatrix._inference.estimate import Estimate
from hatrix._inference.numerics import only, positive
from hatrix._kernel import FAILED, Block, Solution, Status, finite, flag, row_products
from hatrix._layouts.penalized import Unpenalized, column_penalties, constant_columns, make_dual


def _refuse(_: Any) -> NoReturn:
    raise TypeError(
        "A ridge fit is biased, so it has no valid test or interval. Use hx.ols for inference, "
        "or hx.ridge_cv for the error of prediction."
    )


class Shrunk(NamedTuple):
    """All of it is finite, even for a failed model."""

    coef: Array
    rss: Array
    tss: Array
    df: Array
    nobs: Array
    status: Array
    design: Any = None
    """What it can estimate: the `Solution` of a tall design, or a wide one's `Unpenalized`."""

    solution = covariance = effects = loadings = stderr = property(_refuse)  # type: ignore[misc]

    @property
    def good(self) -> Array:
        return (self.status & FAILED) == 0


def _shrunk(block: Block, Y: Array, coef: Array, rss: Array, df: Array, status: Array) -> Shrunk:
    """With an axis for the k responses `Y (b, k, n)` of each design."""
    w = finite(block.row_weights)[:, None]
    nobs = xp.sum(w != 0, -1, dtype=np.int32)
    Y, failures = finite(Y), flag((~xp.isfinite(Y) & (w != 0)).any(-1), Status.NON_FINITE)
    failures = failures | (status[:, None] & FAILED) | flag(nobs == 0, Status.NO_ROWS)
    origin = xp.where(w != 0, ops.stop_gradient(Y), -np.finfo(float).max).max(-1, keepdims=True)
    about = xp.where(w != 0, Y - origin, 0)
    about = about - xp.sum(w * about, -1, keepdims=True) / positive(w.sum(-1, keepdims=True))
    about = xp.where(xp.any(constant_columns(block), -1)[:, None, None], about, Y)
    tss = xp.sum(w * about * about, -1)
    described = status[:, None] & Status.RANK_DEFICIENT.value
    described = described | flag(tss == 0, Status.CONSTANT_RESPONSE)
    described = described | flag(nobs - df[:, None] < 1e-9, Status.SATURATED)
    status = xp.where(failures != 0, failures, described)
    return Shrunk(coef, *xp.broadcast_arrays(rss, tss, df[:, None], nobs, status))


def tall_fit(solution: Solution, block: Block, penalty: Array) -> Shrunk:
    """From the solution of the augmented problem, whose added rows have leverage λⱼ(TTᵀ)ⱼⱼ."""
    coef, T = solution.finite_coef, solution.live_inverse
    penalty = finite(column_penalties(block.X, block.weights, penalty))
    df = solution.rank - xp.sum(penalty[..., None] * T * T, (1, 2))
    e = block.kept(finite(block.y) - row_products(finite(block.X), coef))
    rss = xp.sum(block.weighted(e) * e, -1, keepdims=True)
    found = _shrunk(block, block.y[:, None], coef[:, None], rss, df, solution.status)
    return Shrunk(*(a[:, 0] for a in found[:-1]))


def wide_fits(
    X: Array, weights: Any, penalty: Array, Y: Array, offset: Any, *, free: int
) -> Shrunk:
    """For k responses `(b, k, n)` of each design."""
    dual, Y = make_dual(X, weights, penalty, free), Y if offset is None else Y - offset
    coef, e = dual.fit(finite(Y))
    found = _shrunk(Block(X, X[..., 0], weights), Y, coef, xp.sum(e * e, -1), dual.df, dual.status)
    return found._replace(design=Unpenalized(*(a[:, None] for a in dual.unpenalized)))


def aliased(fit: Shrunk) -> Array:
    return fit.good[:, None] & fit.design.aliased


def rank(fit: Shrunk) -> Array:
    return xp.sum(fit.good[:, None] & ~fit.design.aliased, -1, dtype=np.int32)


def estimable(fit: Shrunk, L: Array | None = None) -> Array:
    if isinstance(fit.design, Solution):
        return fit.good[:, None] & linear.estimable(Estimate(fit.design), L)
    return fit.good[:, None] & fit.design.estimable(L)


def coef(fit: Shrunk) -> Array:
    return only(fit.good[:, None], fit.coef)


def rss(fit: Shrunk) -> Array:
    return only(fit.good, fit.rss)


def effective_df(fit: Shrunk) -> Array:
    return only(fit.good, fit.df)


def df_resid(fit: Shrunk) -> Array:
    return only(fit.good, xp.maximum(fit.nobs - fit.df, 0))


def sigma2(fit: Shrunk) -> Array:
    defined = fit.good & (fit.status & Status.SATURATED.value == 0)
    return only(defined, fit.rss / positive(fit.nobs - fit.df))


def r2(fit: Shrunk) -> Array:
    return only(fit.good & (fit.tss > 0), 1 - fit.rss / positive(fit.tss))


def predict(fit: Shrunk, X: Array, offset: Any) -> Array:
    means = only(estimable(fit, X) & xp.isfinite(X).all(-1), row_products(finite(X), fit.coef))
    return means if offset is None else means + offset
