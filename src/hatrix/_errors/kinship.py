"""V = γK + I. The eigenvectors of K make it diagonal for every γ, so they are applied once."""

import dataclasses
import math

from hatrix._errors.columns import Columns, root_of
from hatrix._errors.known import is_symmetric, read_matrix
from hatrix._errors.structure import (
    Errors,
    Report,
    Resolved,
    Search,
    Structure,
    Summary,
    as_operand,
    mean_over,
)
from hatrix._execution import Array, ArrayLike, ops, prepare, xp
from hatrix._kernel import finite, rank_tolerance, row_products
from hatrix._layouts import Problem


@dataclasses.dataclass(frozen=True, eq=False)
class Kinship(Structure):
    """A random effect for each row, with a known covariance: V = γK + I.

    `error_parameters` has `"gamma"`, `"sigma2"` and `"heritability"`, the effect's share of the
    variance of an average row. A shared K is decomposed once, unless models differ in their rows.

    Args:
        K: `(..., n, n)`, symmetric and positive semidefinite.
    """

    K: ArrayLike

    def resolve(self, problem: Problem) -> Resolved:
        K = read_matrix(self.K, problem.shape[0], "K")
        errors = as_operand(_Matrix(K), _Matrix(2), problem)  # type: ignore[arg-type]
        if not problem.omit and math.prod(problem.weights.batch) == 1:
            errors = prepare(_decompose, errors, problem.weights)
        return Resolved(errors, "gamma", ((),))


def _decompose(errors: "_Matrix", weights: Array | None) -> "_Spectrum":
    return errors.spectrum(
        xp.ones((1, errors.K.shape[-1])) if weights is None else root_of(weights)
    )


class _Matrix(Errors):
    K: Array

    def scratch(self, n: int, m: int) -> int:
        return 6 * n * n

    def spectrum(self, roots: Array) -> "_Spectrum":
        used = roots > 0
        K: Array = xp.where(used[:, None] & used[..., None], self.K, 0)
        valid, K = is_symmetric(K), finite(K)
        values, vectors = ops.each_matrix(xp.linalg.eigh, K * roots[:, None] * roots[..., None])
        valid = valid & (values[:, 0] >= -max(1e-6, 100 * rank_tolerance()) * values[:, -1])
        values = xp.where(values > rank_tolerance() * values[:, -1:], values, 0)
        return _Spectrum(values, vectors, mean_over(xp.diagonal(K, axis1=1, axis2=2), used), valid)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array]:
        return self.spectrum(roots).summarize(columns, roots)


class _Spectrum(Errors):
    values: Array
    vectors: Array
    diagonal: Array
    """The mean of that of K."""
    valid: Array

    def scratch(self, n: int, m: int) -> int:
        return 12 * n + 40 * m * m + (8 * n * m if math.prod(self.diagonal.shape) > 1 else 0)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array]:
        rotated = columns.map(lambda part: ops.einsum("bni,bnk->bik", self.vectors, part))
        unit = self.values.sum(-1) / xp.maximum(xp.sum(roots > 0, -1), 1)
        return _Rotated(rotated, self, xp.where(unit > 0, unit, 1), roots), self.valid


class _Rotated(Summary):
    """γ is sinh² θ, over the mean eigenvalue."""

    rows: Columns
    spectrum: _Spectrum
    unit: Array
    roots: Array

    def _gamma(self, theta: Array) -> Array:
        return xp.sinh(theta) ** 2 / self.unit[:, None]

    def gram(self, theta: Array) -> tuple[Array, Array]:
        added = self._gamma(theta) * self.spectrum.values
        return self.rows.gram(1 / (1 + added)), xp.log1p(added).sum(-1)

    def search(self) -> Search:
        return Search(xp.full((1, 1), 0.7), 5.0, 15.0, roots=(0,))

    def probes(self, theta: Array) -> Array:
        return xp.array([0, 0.15, 0.4, 0.9, 1.6, 2.5, 4, 7])[:, None] + 0 * theta[:, None]

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        return xp.arcsinh(xp.sqrt(values[0] * self.unit + 1e-30))[:, None]  # a slope at 0 too

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        gamma, (Q, e) = self._gamma(theta), self.rows
        added, between = gamma * self.spectrum.values, gamma[:, 0] * self.spectrum.diagonal
        left = row_products(Q, residual[:, :-1]) + e[..., 0] * residual[:, -1:]
        effects, used = (
            row_products(self.spectrum.vectors, left * added / (1 + added)),
            self.roots > 0,
        )
        effects = xp.where(used, effects / xp.where(used, self.roots, 1), xp.nan)
        parameters = {"gamma": gamma[:, 0], "heritability": between / (1 + between)}
        return Report(parameters, between, 1 + 0 * between, (effects[..., None],))
