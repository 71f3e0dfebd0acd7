"""Least squares on the dummies D of some factors, without forming them.

The first factor's block of DᵀWD is diagonal, and is eliminated exactly. Conjugate gradients solve
for the other factors' effects.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel import finite, power_of_two, rank_tolerance
from hatrix._layouts.factors import Levels

GOAL, ENOUGH = 1e-13, 1e-10
"""A column's part in the levels' means should end this small beside the column. If it is not small
`ENOUGH` beside what is left, as after large effects, another round starts from that."""
RIDGE = 1e-13  # D has no full rank, and rounding would otherwise grow along its null space
MOST_STEPS, MOST_ROUNDS = 10_000, 6


class Dummies(NamedTuple):
    """Each array has a model axis, which may have length 1."""

    codes: tuple[Array, ...]
    weights: Array | None
    totals: tuple[Array, ...]
    """The weight in each level."""
    cells: Array | None
    """The weight in each cell of two factors, if there are not many more cells than rows."""

    @property
    def factors(self) -> list[Levels]:
        return [Levels(c, t.shape[-1]) for c, t in zip(self.codes, self.totals, strict=True)]

    def weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * values

    def sums(self, values: Array) -> list[Array]:
        """Dᵀ·values."""
        return [factor.sums(values) for factor in self.factors]

    def at_rows(self, effects: Sequence[Array], first: int = 0) -> Array:
        """D·effects, for the factors from the `first` on."""
        return functools.reduce(xp.add, map(Levels.at_rows, self.factors[first:], effects))

    def means(self, sums: Sequence[Array], first: int = 0) -> list[Array]:
        totals = self.totals[first:]
        return [a / xp.where(t > 0, t, xp.inf) for a, t in zip(sums, totals, strict=False)]

    def solve(self, sums: list[Array]) -> list[Array]:
        """`effects`, with derivatives in the sums and the weights."""
        if not ops.FUSES:
            return self.effects(sums)[0]
        return jax.lax.custom_linear_solve(
            lambda effects: self.sums(self.weighted(self.at_rows(effects))),
            sums,
            lambda _, sums: ops.stop_gradient(self).effects(sums)[0],
            symmetric=True,
        )

    def effects(self, sums: Sequence[Array], square: Array | float = 0.0) -> tuple[list, Array]:
        """A solution of DᵀWD·θ = sums for a column of this squared length, and if it was found."""
        (first, *others), (own, *rest) = self.factors, sums
        if not others:
            return self.means(sums), xp.isfinite(own[:, 0])

        def into_first(effects: list[Array]) -> Array:
            if self.cells is not None:
                return ops.einsum("bij,bj->bi", self.cells, effects[0])
            return first.sums(self.weighted(self.at_rows(effects, 1)))

        def into_others(means: Array, rows: Array | float = 0.0) -> list[Array]:
            if self.cells is not None:
                return [ops.einsum("bij,bi->bj", self.cells, means)]
            values = self.weighted(first.at_rows(means) - rows)
            return [factor.sums(values) for factor in others]

        def times(effects: list[Array]) -> list[Array]:
            """By the others' block, with the first factor taken out."""
            if self.cells is not None:
                taken = into_others(self.means([into_first(effects)])[0])
                return [(1 + RIDGE) * self.totals[1] * effects[0] - taken[0]]
            rows = self.at_rows(effects, 1)
            taken = into_others(self.means([first.sums(self.weighted(rows))])[0], rows)
            return [
                RIDGE * t * e - a for t, e, a in zip(self.totals[1:], effects, taken, strict=True)
            ]

        def step(state: tuple) -> tuple:
            count, effects, left, direction, size = state
            image, going = times(direction), size > goal
            curvature = _dot(direction, image)
            stride = xp.where(going & (curvature > 0), size / curvature, 0)
            effects, left = _plus(effects, stride, direction), _plus(left, -stride, image)
            means = self.means(left, 1)
            new = xp.where(stride > 0, _dot(left, means), 0)
            return (
                count + 1,
                effects,
                left,
                _plus(means, xp.where(going, new / size, 0), direction),
                new,
            )

        goal = GOAL**2 * xp.maximum(square, _dot(sums, self.means(sums)))
        left = [a - b for a, b in zip(rest, into_others(self.means([own])[0]), strict=True)]
        means = self.means(left, 1)
        start = np.int32(0), [0 * a for a in left], left, means, _dot(left, means)
        _, found, _, _, size = ops.while_loop(
            lambda state: (state[0] < MOST_STEPS) & xp.any(state[-1] > goal), step, start
        )
        return [*self.means([own - into_first(found)]), *found], size <= goal


def _dot(one: Sequence[Array], two: Sequence[Array]) -> Any:
    """Not by BLAS, whose own threads would compete with those of the columns."""
    return sum(xp.einsum("bi,bi->b", a, b) for a, b in zip(one, two, strict=True))


def _plus(one: Sequence[Array], times: Array, two: Sequence[Array]) -> list[Array]:
    return [a + times[:, None] * b for a, b in zip(one, two, strict=True)]


def usable(weights: Array | None) -> Array | None:
    """As numbers, with 0 for those that the kernel will flag."""
    return None if weights is None else xp.maximum(finite(1.0 * weights), 0)


def has_cells(counts: Sequence[int], n: int) -> bool:
    """Whether factors with so many levels are worked with as a dense table."""
    return len(counts) == 2 and counts[0] * counts[1] <= min(4 * n, 1 << 30)


def make_dummies(weights: Array | None, *codes: Array, counts: tuple[int, ...]) -> Dummies:
    weights = usable(weights)
    each = xp.ones(codes[0].shape) if weights is None else weights
    if has_cells(counts, each.shape[-1]):
        cells = Levels(codes[0] * counts[1] + codes[1], counts[0] * counts[1]).sums(each)
        cells = cells.reshape(-1, *counts)
        totals = ops.einsum("bij,j->bi", cells, xp.ones(counts[1])), cells.sum(1)
        return Dummies(codes, weights, totals, cells)
    factors = map(Levels, codes, counts)
    return Dummies(codes, weights, tuple(factor.sums(each) for factor in factors), None)


def residualize(column: Array, dummies: Dummies) -> tuple[Array, Array, Array]:
    """`column (b, n)` less its fit, the length of the rounding in that, and whether it converged.

    By the kernel's rule, a column becomes 0 if what is left is rounding beside the column itself.
    Values that are not finite stay, for the kernel to flag.
    """
    used = column if dummies.weights is None else xp.where(dummies.weights > 0, column, 0)
    largest = xp.maximum(used.max(-1), -used.min(-1))
    sound = xp.isfinite(largest)
    unit = power_of_two(xp.where(sound & (largest > 0), largest, 1))[:, None]

    def measured(x: Array) -> tuple[Array, list[Array], Array, Array]:
        pulls = dummies.weighted(x)
        sums = dummies.sums(pulls)
        return x, sums, _dot([pulls], [x]), _dot(sums, dummies.means(sums))

    def take_out(state: tuple) -> tuple:
        count, (x, sums, square, before), going = state
        effects, found = dummies.effects(sums, square)
        new = measured(x - dummies.at_rows([a * going[:, None] for a in effects]))
        unfinished = (new[3] > ENOUGH**2 * new[2]) & (new[2] > floor)
        return count + 1, new, going & found & unfinished & (new[3] < before / 16)

    start = measured(used * (1 / unit))
    floor = ((len(dummies.codes) + 1) * rank_tolerance()) ** 2 * start[2]
    _, (x, _, square, left), _ = ops.while_loop(
        lambda state: (state[0] < MOST_ROUNDS) & state[2].any(),
        take_out,
        (np.int32(0), start, sound & (start[2] > 0)),
    )
    explained = sound & (square <= floor)
    # Where few rows tie the levels together, the error is larger than what is left in the means.
    error = xp.sqrt(floor) + (len(dummies.codes) > 1) * 256 * xp.sqrt(left + GOAL**2 * square)
    converged = ~sound | explained | (left <= ENOUGH**2 * square)
    x = ops.cond(sound.all(), lambda: x, lambda: xp.where(sound[:, None], x, used))
    return x * xp.where(explained[:, None], 0, unit), finite(error * unit[:, 0]), converged
