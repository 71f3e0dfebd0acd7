"""Robust covariances, as R's sandwich package defines them.

In the orthonormal basis the bread is the identity, so only the meat is summed: products of the
scores wᵢeᵢqᵢ. One huge residual would round the other variances away. The meat is then summed
again, for combinations of the scores that its first sum found to be uncorrelated.
"""

from collections.abc import Callable
from typing import NamedTuple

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
    read_fitted,
    total,
    weighted_sums,
    whitener,
)

UNSEEN = 1e-12
"""The share of a direction's variance that may be hidden from the residuals by rounding alone."""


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
        noise = 4096 * EPSILON * _quadratic(xp.abs(framed), xp.abs(self.meat)) + self.floor[:, None]
        # A perfect fit has no variance in any direction, and is flagged as that.
        clear = (variance > noise) | (solution.rss == 0)[:, None] | xp.all(directions == 0, -1)
        return variance, clear & (_quadratic(directions, self.blind) <= UNSEEN)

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
        return xp.sum(white * white, -1), xp.all(known.reshape(-1, t, k) & (pivots > 0), -1)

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
    constant: Array
    """QᵀW1, which comes from the same pass over the rows."""


Kind = Callable[[Array, Array | None, Array], Meat]
"""Takes Q, the `mixture` of its columns to sum the meat for, and the pulls wᵢeᵢ/σ̂."""


def mixed(scores: Array, mixture: Array | None) -> Array:
    """Combinations of the columns of `scores (b, m, p)`, or those columns themselves."""
    return scores if mixture is None else ops.einsum("bmi,bji->bmj", scores, mixture)


def _largest_first(meat: Array) -> tuple[Array, Array]:
    """A mixture that leaves the scores uncorrelated, and its inverse.

    Each step takes the score with the largest variance out of those that remain. No multiple is
    then above 1, so a score that is only rounding, as a cluster's own dummy has, is not magnified.
    """
    index = xp.arange(meat.shape[-1])

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, mixture, frame, waiting = state
        sizes = xp.where(waiting, xp.abs(xp.diagonal(left, axis1=1, axis2=2)), -1)
        chosen = index == xp.argmax(sizes, -1)[:, None]
        row, mix = (xp.sum(xp.where(chosen[..., None], a, 0), 1) for a in (left, mixture))
        pivot, waiting = xp.sum(row * chosen, -1, keepdims=True), waiting & ~chosen
        times = xp.where(waiting, xp.clip(row / xp.where(pivot == 0, 1, pivot), -1, 1), 0)
        times = times[..., None]
        frame = frame + times * chosen[:, None]
        return left - times * row[:, None], mixture - times * mix[:, None], frame, waiting

    identity = xp.eye(len(index)) + 0 * meat
    return ops.fori_loop(1, len(index), step, (meat, identity, identity, identity[:, 0] < 2))[1:3]


def sandwich(
    solution: Solution,
    block: Block,
    kind: Kind,
    make: Callable[..., Sandwich] = Sandwich,
    once: bool = False,
) -> tuple[Sandwich, Array]:
    """A robust covariance and the model's new status, flagged if any coefficient's is unknown.

    If the meat is only summed `once`, a model that needs the second sum gets the status −1.
    """
    p, root_df = solution.coef.shape[-1], root(1.0 * solution.df_resid)[:, None]

    def summed(mixture: Array | None) -> Meat:
        Q, residuals = read_fitted(block, solution, accurately=mixture is not None)
        return kind(Q, mixture, block.weighted(residuals) * root_df)

    first = summed(None)
    rough = ops.stop_gradient(first.meat)

    def again() -> tuple[Meat, Array]:
        mixture, frame = _largest_first(rough)
        return summed(mixture), frame

    cancelled = xp.maximum(decorrelate(rough)[1], magnification(solution))
    doubted = (cancelled > MAGNIFIED) | xp.any(first.blind > UNSEEN, (1, 2))
    plain = first, xp.eye(p) + 0 * rough
    found, frame = plain if once else ops.cond(doubted.any(), again, lambda: plain)
    rounding = 16 * EPSILON * xp.minimum(magnification(solution), MAGNIFIED) * root_df[:, 0]
    floor = ops.stop_gradient(xp.maximum(rounding, 1e-11) ** 2)
    blind = ops.stop_gradient(found.blind)
    covariance = make(found.meat, frame, blind, floor, found.constant, found.degrees)
    known = covariance.spread(solution, solution.live_inverse)[1]
    undefined = ~xp.all(known, -1) | (xp.trace(blind, axis1=1, axis2=2) > UNSEEN)
    undefined = undefined & ~solution.failed
    status = solution.status | flag(undefined, Status.COVARIANCE_UNDEFINED)
    return covariance, xp.where(doubted, -1, status) if once else status


def heteroskedastic(
    solution: Solution,
    block: Block,
    absorbed: Array | None = None,
    *,
    kind: str,
    once: bool = False,
) -> tuple[Sandwich, Array]:
    """HC0 to HC3. `absorbed (b, m)` is the leverage that each row has from absorbed effects."""
    df, ones = solution.df_resid, block.row_weights

    def meat(Q: Array, mixture: Array | None, pulls: Array) -> Meat:
        squares, p = pulls * pulls, Q.shape[-1]
        blind: Array = xp.zeros((1, p, p))
        if kind in ("HC2", "HC3"):
            left = 1 - leverages(block, Q)[0] - (0 if absorbed is None else absorbed)
            share = xp.where(left < 1e-10, 1, left if kind == "HC2" else left * left)
            # One array marks the rows of leverage 1 too, so that it is stored in a vector loop.
            marked = xp.where(left < 1e-10, -1, squares) / share
            pinned = marked < 0
            squares = xp.where(pinned, 0, marked)
            if mixture is None:  # such rows are rare, so the first sum only looks for them
                blind = xp.any(pinned, -1)[:, None, None] * xp.eye(p)
            else:
                blind = ops.einsum("bmi,bmj->bij", Q * (pinned * ones)[..., None], Q)
        constant, found = weighted_sums(mixed(Q, mixture), ones, squares)
        constant = constant if mixture is None else weighted_sums(Q, ones)[0]
        constant = xp.broadcast_to(constant, found.shape[:-1])  # alike in both sums
        factor = (solution.nobs / positive(df))[:, None, None] if kind == "HC1" else 1
        return Meat(factor * found, blind, df, constant)

    return sandwich(solution, block, meat, once=once)


def newey_west(solution: Solution, block: Block, *, lags: int) -> tuple[Sandwich, Array]:
    n = block.X.shape[1]
    reach = min(lags, n)

    def meat(Q: Array, mixture: Array | None, pulls: Array) -> Meat:
        scores = consecutive(block, pulls[..., None] * mixed(Q, mixture))
        padded = xp.pad(scores, ((0, 0), (reach, 0), (0, 0)))

        def add_lag(lag: Array, earlier: Array) -> Array:
            return earlier + (1 - lag / (lags + 1)) * ops.window_at(padded, reach - lag, n, 1)

        half = ops.einsum("bmi,bmj->bij", scores, ops.fori_loop(1, reach + 1, add_lag, scores / 2))
        constant = weighted_sums(Q, block.row_weights)[0]
        return Meat(half + half.mT, xp.zeros_like(half), solution.df_resid, constant)

    return sandwich(solution, block, meat)
