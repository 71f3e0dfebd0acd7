"""What the kernel knows about a model once it has read the rows."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, ops, precision, xp
from hatrix._kernel.columns import total, trailing


class Status(enum.IntFlag):
    """The bit flags in `Fit.status`. An ordinary fit has none.

    Test for one with `fit.status & hx.Status.RANK_DEFICIENT`, and name those of a single model
    with `hx.Status(int(fit.status))`.
    """

    NON_FINITE = 1
    """A row in use holds NaN or infinity. Every result is NaN."""
    INVALID_WEIGHTS = 2
    """A weight is negative, NaN or infinite. Every result is NaN."""
    NO_ROWS = 4
    """No row is in use. Every result is NaN."""
    RANK_DEFICIENT = 8
    """Some column depends on earlier ones."""
    SATURATED = 16
    """No residual degrees of freedom are left. Standard errors and tests are NaN."""
    PERFECT_FIT = 32
    """The residuals are rounding noise. Standard errors are 0 and t tests are NaN."""
    CONSTANT_RESPONSE = 64
    """The response has no variation to explain. R² is NaN."""
    ACCURACY_LOST = 128
    """The working precision cannot resolve or hold the solution. Every result is NaN."""
    COVARIANCE_UNDEFINED = 256
    """The residuals cannot show some robust variance, which is NaN: as with a row of leverage 1."""
    BOUNDARY = 512
    """An error parameter is at the edge of its range, such as a variance of 0. The fit is valid."""
    NOT_CONVERGED = 1024
    """The error parameters or the absorbed effects did not converge. Every result is NaN."""
    NOT_IDENTIFIED = 2048
    """The data cannot tell some values of the error parameters apart. Every result is NaN."""


FAILED = int(Status.NON_FINITE | Status.INVALID_WEIGHTS | Status.NO_ROWS | Status.ACCURACY_LOST)
FAILED |= int(Status.NOT_CONVERGED | Status.NOT_IDENTIFIED)


class Absorbed(NamedTuple):
    """Fixed effects that were taken out of X and y before the kernel read them."""

    rank: Array
    """`(...)`: that of their dummies."""
    tss: Array
    """`(...)`: the sum of squares of the original y about its mean, over `scale`²."""


class Solution(NamedTuple):
    """The factor of [X y] for each model, with W the weights.

    The factor R is kept as its inverse, the form that inference needs. Only `coef` is ever NaN, so
    that a failed model cannot poison the gradients of its neighbours.
    """

    inverse: Array
    """`(..., p, p)`, upper triangular. Its live columns T make Q = XT orthonormal under W, so
    TTᵀ = (XᵀWX)⁻. An aliased column is a null vector u of X, scaled so that Σ|uₖ|‖xₖ‖ = 1."""
    aliased: Array
    """`(..., p)`: the columns that depend on earlier ones."""
    centered: Array
    """`(...)`: whether X spans a constant."""
    amplification: Array
    """`(...)`: the largest Σₖ|Tₖⱼ|‖xₖ‖ of a live column, by which Q = XT magnifies rounding."""
    coef: Array
    """`(..., p)`, and 0 where aliased."""
    effects: Array
    """`(..., p)`: QᵀWy over `scale`, with y taken about its mean if `centered`."""
    baseline: Array
    """`(...)`: the effect of that mean, ȳ√Σw over `scale`, and 0 unless `centered`."""
    rss: Array
    """`(...)`: the residual sum of squares over `scale`²."""
    mss: Array
    """`(...)`: the explained sum of squares, ‖effects‖²."""
    scale: Array
    """`(...)`: a power of two that keeps these squares in range."""
    nobs: Array
    """`(...)`: the number of rows in use."""
    log_weight: Array
    """`(...)`: the sum of the logarithms of their weights."""
    status: Array
    """`(...)`: `Status` flags."""
    absorbed: Absorbed | None = None

    @property
    def failed(self) -> Array:
        return (self.status & FAILED) != 0

    @property
    def live(self) -> Array:
        """The columns that are not aliased, and 0 for a failed model."""
        return xp.where(self.failed, 0, total((~self.aliased).astype(np.int32), -1))

    @property
    def rank(self) -> Array:
        """With that of any absorbed effects, and 0 for a failed model."""
        if self.absorbed is None:
            return self.live
        return xp.where(self.failed, 0, xp.minimum(self.live + self.absorbed.rank, self.nobs))

    @property
    def df_resid(self) -> Array:
        """0 for a failed model."""
        return xp.where(self.failed, 0, self.nobs - self.rank)

    @property
    def live_inverse(self) -> Array:
        """T, with zeros in the aliased columns."""
        return ops.shortcut(
            lambda: not self.aliased.any(),
            lambda: self.inverse,
            lambda: xp.where(self.aliased[..., None, :], 0, self.inverse),
        )

    @property
    def null_vectors(self) -> Array:
        """The null vectors, with zeros in the live columns."""
        return xp.where(self.aliased[..., None, :], self.inverse, 0)

    @property
    def finite_coef(self) -> Array:
        return xp.where(self.failed[..., None], 0, self.coef)


DESIGN_FIELDS = ("inverse", "aliased", "centered", "amplification", "nobs", "log_weight")
"""What X and the weights alone determine."""


def flag(condition: Array, status: Status) -> Array:
    return xp.where(condition, np.int32(status), np.int32(0))


def finish(solution: Solution) -> Solution:
    """Complete a solution whose model axis is last and whose `status` holds only its failures."""
    rank = total((~solution.aliased).astype(xp.int32))
    saturated = solution.nobs <= rank
    rss = xp.where(saturated, 0, solution.rss)
    described = (
        flag(rank < len(solution.aliased), Status.RANK_DEFICIENT)
        | flag(saturated, Status.SATURATED)
        | flag((rss == 0) & ~saturated, Status.PERFECT_FIT)
        | flag((rss == 0) & (solution.mss == 0), Status.CONSTANT_RESPONSE)
    )
    complete = solution._replace(rss=rss, status=described)
    moved = jax.tree.map(lambda leaf: leaf.transpose(-1, *range(leaf.ndim - 1)), complete)
    return fail(moved, solution.status)


def fail(solution: Solution, failures: Array) -> Solution:
    """Blank the models whose `failures (b,)` are not 0."""
    failures = ops.once(failures)
    good = failures == 0

    def unless_failed(values: Array, blank: Any) -> Array:
        return xp.where(trailing(good, values.ndim), values, blank)

    blanks: dict[str, Any] = dict.fromkeys(Solution._fields, 0) | {
        "aliased": False,
        "centered": False,
    }
    blanks = blanks | {"coef": np.nan, "scale": 1, "nobs": solution.nobs, "status": failures}

    def blanked() -> Solution:
        fields = map(unless_failed, solution[:-1], blanks.values())
        return Solution._make([*fields, solution.absorbed])

    return ops.shortcut(good.all, lambda: solution, blanked)


def scale_null_vectors(vectors: Array, terms: Array, units: Array | float = 1) -> Array:
    """Null vectors `(p, p, b)` as a solution holds them, given the summed lengths of their terms.

    A column of zeros has no scale, and any multiple of its coefficient is undetermined.
    """
    huge = float(np.finfo(precision()).tiny) ** -0.5
    return xp.where(terms[:, None] == 0, vectors * huge, vectors / terms[:, None] / units)
