"""Robust covariances, as R's sandwich package defines them.

In the orthonormal basis the bread is the identity, so only the meat is summed: products of the
scores wᵢeᵢqᵢ. One huge residual would round the other variances away. The meat is then summed
again, for combinations of the scores that its first sum found to be uncorrelated.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._inference.estimate import Covariance
from hatrix._inference.numerics import positive, root
from hatrix._inference.rows import consecutive, leverages
from hatrix._kernel import (
    EPSILON,
    MAGNIFIED,
    Block,
    Solution,
    Status,
    decorrelate,
    flag,
    length,
    magnification,
    over_triangle,
    read_fitted,
    total,
    weighted_sums,
    whitener,
)


class Sandwich(Covariance):
    """The covariance of the effects is σ̂²·frame·meat·frameᵀ."""

    meat: Array
    frame: Array
    blind: Array
    """`(..., p, p)`: a projector on the directions whose variance the residuals cannot show."""
    floor: Array
    """`(...)`: a variance of a unit direction, over σ̂², that rounding alone could give."""
    constant: Array
    degrees: Array
    """`(...)`: the df of every test."""

    def _variances(self, solution: Solution, directions: Array) -> tuple[Array, Array]:
        """Of unit or zero `directions (b, k, p)`, and whether they stand out from rounding."""
        framed = ops.einsum("bki,bij->bkj", directions, self.frame)
        variance = _quadratic(framed, self.meat)
        noise = 16 * EPSILON * _quadratic(abs(framed), abs(self.meat)) + self.floor[:, None]
        # A perfect fit has no variance in any direction, and is flagged as that.
        clear = (variance > noise) | (solution.rss == 0)[:, None] | xp.all(directions == 0, -1)
        return variance, clear & (_quadratic(directions, self.blind) <= 1e-12)

    def spread(self, solution: Solution, loadings: Array) -> tuple[Array, Array]:
        size = length(loadings)
        variance, known = self._variances(solution, loadings / positive(size)[..., None])
        return size * root(variance), known

    def matrix(self, solution: Solution, loadings: Array) -> Array:
        return self._between(loadings[:, None])[:, 0]

    def _between(self, rows: Array) -> Array:
        """`(b, t, k, k)`: the covariances among `rows (b, t, k, p)`."""
        framed = ops.einsum("btki,bij->btkj", rows, self.frame)
        return ops.einsum(
            "btkj,btlj->btkl", ops.einsum("btki,bij->btkj", framed, self.meat), framed
        )

    def df(self, solution: Solution, loadings: Array) -> Array:
        return self.degrees[:, None]

    def wald(self, solution: Solution, basis: Array, along: Array) -> tuple[Array, Array]:
        """Each step of a Cholesky factorisation is the variance of a direction, and must be known.

        With fewer clusters than restrictions one is not, and there is no test.
        """
        _, t, k, p = basis.shape
        unused = xp.eye(k) * xp.all(basis == 0, -1)[..., None]
        # The variances may differ by too much for one factorisation, so there are two.
        inner = ops.stop_gradient(self._between(basis) + unused)
        mixture = decorrelate(inner.reshape(-1, k, k))[0].reshape(inner.shape)
        basis, along = (ops.einsum("btkl,btl...->btk...", mixture, a) for a in (basis, along))
        inner = self._between(basis) + unused
        whiten, pivots = whitener(inner.reshape(-1, k, k))
        whiten, pivots = whiten.reshape(inner.shape), pivots.reshape(inner.shape[:-1])
        steps = ops.einsum("btkl,btlp->btkp", whiten, basis).reshape(-1, t * k, p)
        known = self._variances(solution, steps / positive(length(steps))[..., None])[1]
        white = ops.einsum("btkl,btl->btk", whiten, along)
        return xp.sum(white * white, -1), (known.reshape(-1, t, k) & (pivots > 0)).all(-1)

    def joint_df(self, solution: Solution, basis: Array) -> tuple[Array, Array | float]:
        return self.degrees[:, None], 1.0

    def constant_effects(self, solution: Solution) -> Array:
        return self.constant


def _quadratic(directions: Array, matrix: Array) -> Array:
    return total(ops.einsum("bki,bij->bkj", directions, matrix) * directions, -1)


class Meat(NamedTuple):
    """What one kind of robust covariance makes of a model's rows."""

    meat: Array
    blind: Array
    degrees: Array


Kind = Callable[[Array, Array, Array], Meat]
"""Takes Q, the combinations of Q's columns to sum the meat for, and the pulls wᵢeᵢ/σ̂."""


def sandwich(solution: Solution, block: Block, kind: Kind) -> tuple[Sandwich, Array]:
    """A robust covariance and the model's new status, flagged if any coefficient's is unknown."""
    p, root_df = solution.coef.shape[-1], root(1.0 * solution.df_resid)[:, None]

    def summed(mixture: Array | None) -> tuple[Meat, Array]:
        Q, residuals = read_fitted(block, solution, accurately=mixture is not None)
        mixed = Q if mixture is None else ops.einsum("bmi,bji->bmj", Q, mixture)
        found = kind(Q, mixed, block.weighted(residuals) * root_df)
        return found, weighted_sums(Q, block.row_weights)[0]

    first, constant = summed(None)
    mixture, cancellation = decorrelate(ops.stop_gradient(first.meat))
    identity = xp.eye(p) + 0 * mixture
    found, constant, frame = ops.cond(
        xp.any(xp.maximum(cancellation, magnification(solution)) > MAGNIFIED),
        lambda: (*summed(mixture), over_triangle(identity, mixture.mT).mT),
        lambda: (first, constant, identity),
    )
    rounding = 16 * EPSILON * xp.minimum(magnification(solution), MAGNIFIED) * root_df[:, 0]
    floor = ops.stop_gradient(xp.maximum(rounding, 1e-11) ** 2)
    blind = ops.stop_gradient(found.blind)
    covariance = Sandwich(found.meat, frame, blind, floor, constant, found.degrees)
    known = covariance.spread(solution, solution.live_inverse)[1]
    undefined = (~xp.all(known, -1) | xp.any(blind != 0, (1, 2))) & ~solution.failed
    return covariance, solution.status | flag(undefined, Status.COVARIANCE_UNDEFINED)


def heteroskedastic(solution: Solution, block: Block, *, kind: str) -> tuple[Sandwich, Array]:
    """HC0 to HC3."""
    df, ones = solution.df_resid, block.row_weights

    def meat(Q: Array, mixed: Array, pulls: Array) -> Meat:
        if kind in ("HC0", "HC1"):
            found = weighted_sums(mixed, ones, pulls * pulls)[1]
            factor = (solution.nobs / positive(df))[:, None, None] if kind == "HC1" else 1
            return Meat(factor * found, xp.zeros_like(found), df)
        leverage, pinned = leverages(block, Q)
        left = xp.where(pinned, 1, 1 - leverage)
        squares = xp.where(pinned, 0, pulls * pulls / (left if kind == "HC2" else left * left))
        blind = weighted_sums(Q, ones, xp.where(pinned, ones, 0))[1]
        return Meat(weighted_sums(mixed, ones, squares)[1], blind, df)

    return sandwich(solution, block, meat)


def newey_west(solution: Solution, block: Block, *, lags: int) -> tuple[Sandwich, Array]:
    n = block.X.shape[1]
    reach = min(lags, n)

    def meat(Q: Array, mixed: Array, pulls: Array) -> Meat:
        scores = consecutive(block, pulls[..., None] * mixed)
        padded = xp.pad(scores, ((0, 0), (reach, 0), (0, 0)))

        def add_lag(lag: Array, earlier: Array) -> Array:
            return earlier + (1 - lag / (lags + 1)) * ops.window_at(padded, reach - lag, n, 1)

        half = ops.einsum("bmi,bmj->bij", scores, ops.fori_loop(1, reach + 1, add_lag, scores / 2))
        return Meat(half + half.swapaxes(1, 2), xp.zeros_like(half), solution.df_resid)

    return sandwich(solution, block, meat)


def clustered(solution: Solution, block: Block, labels: Array) -> tuple[Sandwich, Array]:
    """Liang and Zeger's covariance with Stata's factor, on one df fewer than there are clusters."""
    n, p = block.X.shape[1:]
    # Each model's labels as codes below n, and then all models' as codes below b·n.
    order = xp.argsort(labels, -1)
    ordered = xp.take_along_axis(labels, order, -1)
    runs = xp.cumsum(xp.diff(ordered, prepend=ordered[:, :1]) != 0, -1)
    codes = xp.take_along_axis(runs, xp.argsort(order, -1), -1)

    def add_up(values: Array) -> Array:
        if len(codes) == 1:
            return ops.segment_sum(values.swapaxes(0, 1), codes[0], n).swapaxes(0, 1)
        values = xp.broadcast_to(values, (len(codes), *values.shape[1:]))
        owners = (codes + n * xp.arange(len(codes))[:, None]).ravel()
        flat = values.reshape(-1, *values.shape[2:])
        return ops.segment_sum(flat, owners, len(owners)).reshape(values.shape)

    count = xp.sum(add_up(block.ones()) > 0, -1, dtype=np.int32)
    factor = count / positive(count - 1) * (solution.nobs - 1) / positive(solution.df_resid)

    def meat(Q: Array, mixed: Array, pulls: Array) -> Meat:
        sums = add_up(pulls[..., None] * mixed)
        found = factor[:, None, None] * ops.einsum("bgi,bgj->bij", sums, sums)
        return Meat(found, (count < 2)[:, None, None] * xp.eye(p), count - 1)

    return sandwich(solution, block, meat)
