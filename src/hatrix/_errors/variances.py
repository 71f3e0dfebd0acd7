"""Independent errors with unequal variances: V is diagonal, and AᵀV⁻¹A a weighted sum."""

import dataclasses
from typing import ClassVar

from hatrix._errors.columns import Columns, Pool, pool
from hatrix._errors.factor import inverse_factor, product
from hatrix._errors.structure import (
    Errors,
    Report,
    Resolved,
    Role,
    Search,
    Structure,
    Summary,
    as_operand,
    mean_over,
    read_labels,
    read_numbers,
)
from hatrix._execution import Array, ArrayLike, ops, static, xp
from hatrix._kernel import finite, row_products
from hatrix._layouts import Problem

MOST_GROUPS = 1000  # each step factors a Hessian of this size


@dataclasses.dataclass(frozen=True, eq=False)
class UnequalVariances(Structure):
    """Independent errors with a variance for each group, or with a log-linear variance.

    Args:
        groups: `(..., n)` labels. `error_parameters["variances"]` is `(..., levels)`, and NaN for a
            level without rows. `"sigma2"` is that of the first level with rows.
        log_linear: Z `(..., n, k)`, for the variance σ²·exp((Z − mean)γ). `error_parameters` has
            `"gamma"` `(..., k)`, with 0 for a column that is constant or depends on earlier ones.
        num_groups: The most levels that traced `groups` have.
    """

    groups: ArrayLike | str | None = None
    _: dataclasses.KW_ONLY
    log_linear: ArrayLike | str | None = None
    num_groups: int | None = None

    _roles: ClassVar[dict[str, Role]] = {"groups": "labels", "log_linear": "matrix"}

    def __post_init__(self) -> None:
        if (self.groups is None) == (self.log_linear is None):
            raise ValueError("UnequalVariances needs either groups or log_linear, and not both.")

    def resolve(self, problem: Problem) -> Resolved:
        if self.groups is None:
            Z = read_numbers(self.log_linear, problem.shape[0], "log_linear", "matrix")  # type: ignore[arg-type]
            errors = as_operand(_Covariates(Z), _Covariates(2), problem)  # type: ignore[arg-type]
            return Resolved(errors, "gamma", (Z.shape[-1:],))
        labels = read_labels(self.groups, problem.shape[0], self.num_groups)
        levels = labels.keys.shape[-1]
        if levels > MOST_GROUPS:
            raise ValueError(
                f"UnequalVariances takes up to {MOST_GROUPS:,} groups, but got {levels:,}. Use "
                'log_linear or hx.ols(..., cov="HC3"). If the groups are traced, give num_groups.'
            )
        errors = as_operand(_Groups(labels.codes, levels), _Groups(1, levels), problem)  # type: ignore[arg-type]
        return Resolved(errors, "variances", ((levels,),), (labels,))


class _Groups(Errors):
    codes: Array
    levels: int = static()

    @property
    def count(self) -> int:
        return self.levels if self.levels <= 32 else 0

    def directions(self, E: Array, roots: Array) -> Array:
        return ops.level_sums(E[..., None] * E[..., None, :], self.codes, self.levels)

    def scratch(self, n: int, m: int) -> int:
        return 2 * n * m + 12 * self.levels * (self.levels + 4 * m * m)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array]:
        counts = ops.level_sums(1.0 * (roots > 0), self.codes, self.levels)
        rows = pool(columns, self.codes, self.levels)
        return _ByGroup(rows, counts), xp.all(self.codes < self.levels, -1)


class _ByGroup(Summary):
    """θ is the logarithm of each variance, over that of the first level with rows."""

    rows: Pool
    counts: Array

    def gram(self, theta: Array) -> tuple[Array, Array]:
        return self.rows.gram(xp.exp(-theta)), xp.sum(self.counts * theta, -1)

    def _first(self) -> Array:
        return xp.arange(self.counts.shape[1]) == xp.argmax(self.counts > 0, -1)[:, None]

    def search(self) -> Search:
        top, _, squares = self.rows.sums  # type: ignore[misc]
        degrees = self.counts - xp.trace(top, axis1=2, axis2=3)
        pooled = 1 / xp.maximum(degrees.sum(-1, keepdims=True), 1)
        tells = (degrees > 0.01) & (squares > 0)
        guess = xp.log(xp.where(tells, squares / xp.where(tells, degrees, 1), pooled))
        guess = guess - xp.where(self._first(), guess, 0).sum(-1, keepdims=True)
        fixed = self._first() | (self.counts == 0)
        return Search(xp.where(fixed, 0, xp.clip(guess, -40, 40)), 10.0, 50.0, fixed)

    def probes(self, theta: Array) -> Array | None:
        """Groups that disagree about the mean give a maximum for believing each of them."""
        k, free = theta.shape[-1], ~self.search().fixed[:, None]  # type: ignore[index]
        if k > 32:
            return None
        moves = xp.eye(k) - xp.where(self._first(), 1.0, 0)[..., None]
        return xp.concatenate([theta[:, None] - size * free * moves for size in (2, 5, 10)], 1)

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        return xp.log(xp.where(self.counts > 0, values[0], 1) / sigma2[:, None])

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        ratios = xp.exp(theta)
        mean = xp.sum(self.counts * ratios, -1) / xp.maximum(self.counts.sum(-1), 1)
        variances = xp.where(self.counts > 0, sigma2[:, None] * ratios, xp.nan)
        return Report({"variances": variances}, 0 * mean, mean)


class _Covariates(Errors):
    Z: Array

    @property
    def count(self) -> int:
        return self.Z.shape[-1]

    def directions(self, E: Array, roots: Array) -> Array:
        Z, used = finite(self.Z).mT, roots[:, None] > 0
        Z = xp.where(used, Z - mean_over(Z, used)[..., None], 0)
        size = xp.abs(Z).max(-1, keepdims=True)
        return ops.einsum(
            "bkn,bnst->bkst", Z / xp.where(size > 0, size, 1), E[..., None] * E[..., None, :]
        )

    def scratch(self, n: int, m: int) -> int:
        return 8 * self.Z.shape[-1] * m * (n + 4 * m)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, bool]:
        used, Z = roots > 0, finite(self.Z)
        # θ belongs to centred, orthogonal columns of variance 1, so that no unit matters.
        origin = xp.take_along_axis(Z + 0 * roots[..., None], used.argmax(1)[:, None, None], 1)
        shift = mean_over((Z - origin).mT, used[:, None])[:, None]
        centred = xp.where(used[..., None], Z - origin - shift, 0)
        gram = product(centred.mT, centred) / xp.maximum(used.sum(-1), 1)[:, None, None]
        basis, pivots = inverse_factor(ops.stop_gradient(gram))
        fixed = pivots <= 1e-12 * xp.diagonal(gram, axis1=1, axis2=2)
        basis = xp.where(fixed[..., None], 0, basis)
        Z = product(centred, basis.mT)
        return _LogLinear(pool(columns), Z, basis, product(basis, gram), fixed, used), True


class _LogLinear(Summary):
    rows: Pool
    Z: Array
    basis: Array
    factor: Array
    """γ = basisᵀ·θ, and θ = factor·γ."""
    fixed: Array
    used: Array

    def gram(self, theta: Array) -> tuple[Array, Array]:
        logs = row_products(self.Z, theta)
        return self.rows.gram(xp.exp(-logs)), logs.sum(-1)

    def search(self) -> Search:
        return Search(0.0 * self.fixed, 10.0, 50.0, self.fixed)

    def probes(self, theta: Array) -> Array:
        moves = xp.eye(theta.shape[-1]) * ~self.fixed[:, None]
        return xp.concatenate([theta[:, None] + size * moves for size in (-3, -1, 1, 3)], 1)

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        return row_products(self.factor, values[0])

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        mean = mean_over(xp.exp(row_products(self.Z, theta)), self.used)
        return Report({"gamma": row_products(self.basis.mT, theta)}, 0 * mean, mean)
