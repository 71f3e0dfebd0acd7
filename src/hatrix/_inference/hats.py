"""Products with each cluster's own block of the hat matrix of absorbed dummies D, in three ways.

Each way also gives what the df of CR2 need, from the `rows` AᵢQᵢ, U = QᵢᵀAᵢQᵢ and the `own` Pᵢᵢ.
Vectors `(b, n)` are not whitened, and their inner products are weighted instead.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from hatrix._errors import inverse_factor, join
from hatrix._execution import Array, ops, xp
from hatrix._inference.numerics import positive
from hatrix._inference.satterthwaite import Long, Pairs
from hatrix._layouts import Dummies, Levels, dummy_rank


def _cells(outer: Levels, dummies: Dummies) -> list[Levels]:
    """Every combination of a level of `outer` with one of each factor."""
    return [Levels(outer.codes * f.size + f.codes, outer.size * f.size) for f in dummies.factors]


def _table(outer: Levels, dummies: Dummies, v: Array) -> Array:
    """`(b, outer levels, levels)`: DᵀWv within each level of `outer`."""
    sums = (cells.sums(dummies.weighted(v)) for cells in _cells(outer, dummies))
    return xp.concatenate([a.reshape(len(a), outer.size, -1) for a in sums], -1)


def _by_factor(table: Array, dummies: Dummies) -> list[Array]:
    sizes = [factor.size for factor in dummies.factors]
    return [*xp.split(table, list(itertools.accumulate(sizes[:-1])), -1)]


def _at_rows(outer: Levels, dummies: Dummies, table: Array) -> Array:
    parts = (a.reshape(len(a), -1) for a in _by_factor(table, dummies))
    return functools.reduce(xp.add, map(Levels.at_rows, _cells(outer, dummies), parts))


def _within(nested: Dummies | None, v: Array) -> Array:
    """Less its means in the levels of one factor."""
    return (
        v if nested is None else v - nested.at_rows(nested.means(nested.sums(nested.weighted(v))))
    )


class Factored(NamedTuple):
    """For few levels across the clusters, and at most one factor within them."""

    across: Dummies
    nested: Dummies | None
    whitener: Array
    """`(b, levels, levels)`: it makes orthonormal what `nested` leaves of the other dummies."""

    @staticmethod
    def of(across: Dummies, nested: Dummies | None) -> "Factored":
        ones, totals = xp.ones(across.codes[0].shape), xp.concatenate(across.totals, -1)
        gram = xp.concatenate([_table(factor, across, ones) for factor in across.factors], 1)
        if nested is not None:
            table = _table(nested.factors[0], across, ones)
            gram = gram - ops.einsum(
                "bki,bkj->bij", table / positive(nested.totals[0])[..., None], table
            )
        # D has no full rank. The ridge leaves its null vectors large, and D then removes them.
        ridge = xp.where(totals > 0, 1e-11 * totals, 1)[:, None] * xp.eye(totals.shape[-1])
        return Factored(across._replace(cells=None), nested, inverse_factor(gram + ridge)[0])

    def _coordinates(self, v: Array, clusters: Levels) -> Array:
        sums = _table(clusters, self.across, _within(self.nested, v))
        return ops.einsum("bgl,bkl->bgk", sums, self.whitener)

    def times(self, v: Array, clusters: Levels) -> Array:
        effects = ops.einsum("bgk,bkl->bgl", self._coordinates(v, clusters), self.whitener)
        return _within(self.nested, _at_rows(clusters, self.across, effects))

    def sampling(self, rows: Array, U: Array, own: Array, clusters: Levels) -> Long:
        found = each_column(lambda v: self._coordinates(v, clusters), rows)
        return Long(join([found, U], 2), own)


class Solved(NamedTuple):
    """For few clusters: the effects are solved for once for each."""

    dummies: Dummies

    def _effects(self, v: Array, clusters: Levels) -> tuple[Array, Array]:
        """`(b, clusters, levels)`: Dᵢᵀvᵢ, and its effects."""
        sums, G = _table(clusters, self.dummies, v), clusters.size
        each = jax.tree.map(lambda a: a if len(a) == 1 else xp.repeat(a, G, 0), self.dummies)
        effects = each.solve(_by_factor(sums.reshape(len(sums) * G, -1), each))
        return sums, xp.concatenate(effects, -1).reshape(sums.shape)

    def times(self, v: Array, clusters: Levels) -> Array:
        return _at_rows(clusters, self.dummies, self._effects(v, clusters)[1])

    def sampling(self, rows: Array, U: Array, own: Array, clusters: Levels) -> Pairs:
        sums, effects = each_column(lambda v: self._effects(v, clusters), rows)
        P = ops.einsum("bils,bjlq->bijsq", sums, effects) + ops.einsum("birs,bjrq->bijsq", U, U)
        P = xp.where(xp.eye(clusters.size)[..., None, None] > 0, own[:, :, None], -P)
        return Pairs(P.reshape(len(P), -1, *P.shape[3:]))


class Shares(NamedTuple):
    """For many of both, an approximation that is exact for a balanced panel.

    If a level has the share s of its weight in a cluster, its dummy alone gives that cell's mean
    the leverage s. The product takes that from the largest factor, on what the largest factor
    within the clusters leaves. Each `further` factor divides its cells' means by √(1 − s).
    """

    across: Dummies
    nested: Dummies | None
    cells: tuple[Array, ...]
    """The codes of the cells in which the factors meet the clusters."""
    counted: Array
    """`(b,)`: how much of the rank of D this accounts for."""

    @staticmethod
    def of(across: Dummies, nested: Dummies | None, cells: tuple, shared: tuple) -> "Shares":
        """The shares of a factor F add up to its levels, less tr(P_N·P_F) beside a nested one, N.

        That trace is a sum over the cells in which they meet, whose codes are `shared`.
        """
        counted: Any = sum(xp.sum(total > 0, -1) for total in across.totals)
        across, ones = across._replace(cells=None), xp.ones(cells[0].shape)
        if nested is not None:
            counted = counted + dummy_rank(ops.stop_gradient(nested))
            nested = Dummies(nested.codes[:1], nested.weights, nested.totals[:1], None)
            inside = nested.weighted(1 / nested.at_rows([positive(nested.totals[0])]))
            for k, codes in enumerate(shared):
                counted = counted - xp.sum(inside * _share(across, k, codes, ones), -1)
        return Shares(across, nested, cells, counted)

    def times(self, v: Array, clusters: Levels) -> Array:
        return _within(self.nested, _share(self.across, 0, self.cells[0], _within(self.nested, v)))

    def further(self, v: Array) -> Array:
        for k, cells in list(enumerate(self.cells))[1:]:
            share = _share(self.across, k, cells, xp.ones(cells.shape))
            gain = (xp.where(share < 1 - 1e-9, 1 - share, 1) ** -0.5 - 1) / positive(share)
            v = v + gain * _share(self.across, k, cells, v)
        return v

    def sampling(self, rows: Array, U: Array, own: Array, clusters: Levels) -> Long:
        """Where the shares are s, the pairs of clusters add s/(1 − s) of each one's term."""

        def squares(v: Array) -> list[Array]:
            fitted = sum(_share(self.across, k, cells, v) for k, cells in enumerate(self.cells))
            return [clusters.sums(self.across.weighted(v * a)) for a in (fitted, v)]

        part, whole = (a.sum(-1) for a in each_column(squares, rows))
        share = xp.minimum(part / xp.maximum(whole, 1e-20), 0.9)
        return Long(U, own / xp.sqrt(1 - share)[..., None, None])


def _share(dummies: Dummies, k: int, codes: Array, v: Array) -> Array:
    """The sum of Wv in each row's cell, over the weight of its level of factor k."""
    cells, whole = Levels(codes, v.shape[-1]), positive(dummies.totals[k])
    return cells.at_rows(cells.sums(dummies.weighted(v))) / dummies.factors[k].at_rows(whole)


def each_column(function: Callable[[Array], Any], columns: Array) -> Any:
    """Its results for each of `columns (b, n, p)` in turn, side by side on a last axis."""
    found = ops.scan(lambda _, v: (None, function(v)), None, xp.moveaxis(columns, -1, 0))[1]
    return jax.tree.map(lambda a: xp.moveaxis(a, 0, -1), found)
