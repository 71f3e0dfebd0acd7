"""First-order autoregressive errors.

A row depends on the past only through the row before it, at correlation φ = ρ to the power of their
gap. With a and b those two rows, and b = φ = 0 for the first row of a series,

    AᵀV⁻¹A = Σ (a − φb)²/(1 − φ²) = Σ [(a + b)²·h + (a − b)²/h]/4 + Σ (last rows)²/2,

where h = (1 − φ)/(1 + φ). No term is negative, so nothing cancels as ρ nears ±1.
"""

import dataclasses
from typing import ClassVar

import numpy as np

from hatrix._errors.columns import Columns, Pool, pool
from hatrix._errors.structure import (
    Errors,
    Report,
    Resolved,
    Role,
    Search,
    Structure,
    Summary,
    as_operand,
    few_classes,
    is_regular,
    read_labels,
    read_numbers,
)
from hatrix._execution import Array, ArrayLike, namespace, ops, precision, xp
from hatrix._kernel import finite
from hatrix._layouts import Problem, encode, pick

FINEST = 15  # the most steps of a grid of times in the smallest gap


@dataclasses.dataclass(frozen=True, eq=False)
class AR1(Structure):
    """Errors whose correlation is ρ to the power of their distance in time.

    `error_parameters` has `"rho"`, and `"sigma2"`, the variance of one error. |ρ| is per unit of
    `time`, and no test depends on that unit. ρ may be negative if the times lie on a grid, and the
    smallest gap is an odd number of its steps, up to 15. The sign then alternates with each step.

    Args:
        time: `(..., n)` numbers in any order, distinct within a group. By default, each row's
            position in its group. A row that is omitted leaves a gap.
        groups: `(..., n)` labels of independent series, which share ρ.
    """

    time: ArrayLike | str | None = None
    groups: ArrayLike | str | None = None

    _roles: ClassVar[dict[str, Role]] = {"time": "numbers", "groups": "labels"}

    def with_stand_ins(self, labels: np.ndarray, missing: np.ndarray) -> "AR1":
        """Such rows form a series of their own, so that they leave no gap in another."""
        return dataclasses.replace(self, groups=np.where(missing, -1, encode(labels, "groups")[1]))

    def resolve(self, problem: Problem) -> Resolved:
        n = problem.shape[0]
        time = None if self.time is None else read_numbers(self.time, n, "time")
        codes = np.zeros(n, np.int32) if self.groups is None else read_labels(self.groups, n).codes
        arrays, order = namespace(time, codes), None
        if time is not None or self.groups is not None:
            keys = arrays.broadcast_arrays(*([] if time is None else [time]), codes)
            order = arrays.lexsort(keys).astype(np.int32)
            *found, codes = (arrays.take_along_axis(key, order, -1) for key in keys)
            time = found[0] if found else None
        time = np.arange(float(n)) if time is None else time
        gaps = classes = None
        if is_regular(problem, time, codes):
            same = np.diff(codes, prepend=-1) == 0
            steps = np.where(same, np.diff(np.asarray(time, float), prepend=0), 0)
            if np.any(repeated := same & (steps == 0)):
                raise ValueError(
                    f"time holds {time[np.argmax(repeated)]:g} twice in one series. If the rows "
                    "belong to several series, give their groups."
                )
            gaps, classes = few_classes(np.where(np.isfinite(steps), steps, 0)) or (None, None)
            order = None if np.array_equal(order, np.arange(n)) else order  # type: ignore[arg-type]
        given = order, time, codes, gaps, classes
        cores = (None if a is None else 1 for a in given)
        return Resolved(as_operand(_Series(*given), _Series(*cores), problem), "rho", ((),))  # type: ignore[arg-type]


class _Series(Errors):
    order: Array | None
    time: Array
    """In that order, like the `codes` of the series."""
    codes: Array
    gaps: Array | None
    """The distinct gaps, if all rows are in use, and the `classes` of rows that have them."""
    classes: Array | None

    def scratch(self, n: int, m: int) -> int:
        return 40 * m * m + (n if self.gaps is not None else 12 * n * m)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array | bool]:
        index, used, order = xp.arange(roots.shape[1])[None], roots > 0, self.order
        if order is not None:
            columns, used = columns.map(lambda part: pick(part, order)), pick(used, order)
        valid: Array | bool = True
        if self.gaps is not None and self.classes is not None:
            gaps, follows = self.gaps, pick(self.gaps, self.classes) > 0
            before = columns.map(lambda part: xp.roll(part, 1, 1))
            counts: Array = xp.sum(self.classes[..., None] == xp.arange(gaps.shape[1]), 1)
            last = ~xp.roll(follows, -1, 1)
        else:
            latest = ops.running_max(xp.where(used, index, -1), 1)
            earlier = xp.where(index > 0, xp.roll(latest, 1, 1), -1)
            place, time = xp.maximum(earlier, 0), finite(self.time)
            follows = used & (earlier >= 0) & (pick(self.codes, place) == self.codes)
            gaps, counts = xp.where(follows, time - pick(time, place), 0), follows
            valid = xp.all(~follows | (gaps > 0), -1)
            before, last = columns.map(lambda part: pick(part, place)), None
        before, count = before.times(follows), gaps.shape[1]
        ends = columns.gram() - before.gram() if last is None else columns.gram(1.0 * last)
        sums = pool(columns.map(xp.add, before), self.classes, count)
        differences = pool(columns.map(xp.subtract, before), self.classes, count)

        unit = xp.where(gaps > 0, gaps, xp.inf).min(-1)
        unit = xp.where(xp.isfinite(unit), unit, 1)
        steps = gaps / unit[:, None]
        signed, odd = _grid(steps, xp.where(used, xp.abs(finite(self.time)), 0).max(-1) / unit)
        steps = xp.where(xp.abs(steps - xp.round(steps)) < 1e-9, xp.round(steps), steps)
        e, lagged = columns.residual[..., 0], before.residual[..., 0]
        # Fitting the design takes about this much off the residuals' correlation.
        rank, n = xp.sum(columns.basis**2, (1, 2)), used.sum(-1)
        taken = xp.sum(columns.basis * before.basis, (1, 2))
        guess = (xp.sum(e * lagged, -1) * n + taken) / xp.maximum(n - rank, 1)
        rows = _Autoregression(
            sums, differences, ends, steps, odd, 1.0 * counts, unit, signed, guess
        )
        return rows, valid


def _grid(steps: Array, reach: Array) -> tuple[Array, Array]:
    """Whether gaps of `steps (b, k)` times the smallest lie on a grid, and which are odd on it.

    Times as large as `reach (b,)` times the smallest gap have lost digits, in whatever unit.
    """
    parts = xp.arange(1.0, FINEST + 1, 2)
    ticks, eps = steps[..., None] * parts, np.finfo(precision()).eps
    slack = xp.minimum((1e-6 + 2 * eps * reach)[:, None, None] * ticks, 0.02)
    whole = xp.all(xp.abs(ticks - xp.round(ticks)) <= slack, 1)
    return whole.any(-1), xp.round(steps * parts[whole.argmax(-1)][:, None]) % 2 == 1


class _Autoregression(Summary):
    """The correlation at the smallest gap, the `unit`, is tanh θ if `signed`, else its square."""

    sums: Pool
    differences: Pool
    ends: Array
    steps: Array
    """The gap of each row or class in units, and 0 at the start of a series."""
    odd: Array
    counts: Array
    unit: Array
    signed: Array
    guess: Array
    """The residuals' correlation with the row before."""

    def _nearest(self, theta: Array) -> Array:
        root = xp.tanh(theta)
        return xp.where(self.signed[:, None], root, root * root)

    def gram(self, theta: Array) -> tuple[Array, Array]:
        r, steps = self._nearest(theta), self.steps
        power = xp.exp(steps * xp.log(xp.where(r == 0, 1, xp.abs(r))))
        phi = xp.where((r == 0) | (steps == 0), 0, xp.where(self.odd & (r < 0), -power, power))
        phi = xp.where(steps == 1, r, xp.where(steps == 2, r * r, phi))  # smooth through 0
        h = (1 - phi) / (1 + phi)
        gram = self.sums.gram(h / 4) + self.differences.gram(0.25 / h) + self.ends / 2
        return gram, xp.sum(self.counts * xp.log((1 - phi) * (1 + phi)), -1)

    def _theta(self, correlations: Array) -> Array:
        """`(b, s)`: θ for these correlations at the mean gap."""
        span = xp.sum(self.counts * self.steps, -1)
        mean = xp.maximum(span / xp.maximum(xp.sum(self.counts * (self.steps > 0), -1), 1), 1)
        signed = self.signed[:, None]
        nearest = xp.abs(correlations) ** (xp.where(signed, 1, 0.5) / mean[:, None])
        return xp.arctanh(nearest) * xp.where(signed, xp.sign(correlations), 1)

    def search(self) -> Search:
        # At the limit, even the ends of the series have a correlation of 0.9999.
        limit = xp.log(2e4 * (1 + xp.sum(self.counts * self.steps, -1)))[:, None] / 2
        guess = xp.clip(self.guess, xp.where(self.signed, -0.95, 0.05), 0.95)
        start = self._theta(guess[:, None])
        squared = ~self.signed[:, None]
        return Search(start, limit - 3, limit, roots=(0,), squared=squared, beyond=7.0)

    def probes(self, theta: Array) -> Array | None:
        if self.sums.rows is None and self.steps.shape[1] <= 2:
            return None
        grid = self._theta(xp.array([[-0.8, -0.4, 0, 1e-3, 0.15, 0.5, 0.85, 0.99]]))
        return (grid + 0 * theta)[..., None]

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        (rho,) = values
        power = xp.sign(rho) * xp.where(rho == 0, 1, xp.abs(rho)) ** self.unit
        r = xp.where(self.unit == 1, rho, power)
        root = xp.where(self.signed, r, xp.sqrt(xp.where(self.signed, 1, xp.abs(r) + 1e-200)))
        allowed = (xp.abs(rho) < 1) & (self.signed | (rho >= 0))
        return xp.where(allowed, xp.arctanh(xp.where(allowed, root, 0)), xp.nan)[:, None]

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        r = self._nearest(theta)[:, 0]
        rho = xp.sign(r) * xp.where(r == 0, 1, xp.abs(r)) ** (1 / self.unit)
        return Report({"rho": xp.where(self.unit == 1, r, rho)}, 0 * r, 1 + 0 * r)
