"""A quicker AᵀV⁻¹A for a single term of random effects with few columns.

Each group adds tᵀMt, with M = (I + RΨRᵀ)⁻¹ as in `elimination`. That is a weighted sum of the
squares of the rows tᵢ and tᵢ + tⱼ, which do not depend on θ. The entries of M are written out, each
as one vector over the groups.
"""

import itertools
from typing import Any

from hatrix._errors.columns import Columns, Pool, pool
from hatrix._execution import Array, Tree, ops, xp


class Lone(Tree):
    rows: Pool
    R: Array
    """`(b, q, q, groups)`, or for the classes of groups that have the same size."""
    number: Array
    """`(b, groups)`: how many groups each stands for."""

    def added(self, factor: Array) -> tuple[Array, Array]:
        """Σ tᵀMt and log det V, for Ψ = factor·factorᵀ."""
        R, span = self.R, range(factor.shape[-1])
        F = [
            [sum(R[:, i, k] * factor[:, k, j, None] for k in span[j:]) for j in span] for i in span
        ]
        pairs = list(itertools.combinations_with_replacement(span, 2))
        M = {(i, j): sum(F[i][k] * F[j][k] for k in span) + (i == j) for i, j in pairs}
        determinant: Any = 1.0
        for k in span:  # sweeping every column leaves minus the inverse
            column, share = [M[min(i, k), max(i, k)] for i in span], 1 / M[k, k]
            determinant = determinant * M[k, k]
            for i, j in pairs:
                if k in (i, j):
                    M[i, j] = -share if i == j else column[i + j - k] * share
                else:
                    M[i, j] = M[i, j] - column[i] * column[j] * share
        own = [sum(M[min(i, j), max(i, j)] for j in span if j != i) - M[i, i] for i in span]
        weights = xp.concatenate(own + [-M[i, j] for i, j in pairs if i != j], -1)
        return self.rows.gram(weights), xp.sum(self.number * xp.log(determinant), -1)


def lone_term(totals: Columns, R: Array, sizes: Array | None, classes: Array | None) -> Lone:
    """From t `(b, groups, q, m)` and R `(b, groups, q, q)`."""

    def stacked(t: Array) -> Array:
        rows = xp.unstack(t, axis=2)
        return xp.concatenate([*rows, *(a + b for a, b in itertools.combinations(rows, 2))], 1)

    number: Array = xp.ones((1, R.shape[1]))
    R, rows = xp.moveaxis(R, 1, -1), totals.map(stacked)
    if sizes is None or classes is None:
        return Lone(pool(rows), R, number)
    count = sizes.shape[1]
    number = ops.level_sums(number, classes, count)
    R = ops.level_sums(R[:, 0, 0], classes, count) / number
    return Lone(pool(rows, classes, count), R[:, None, None], number)
