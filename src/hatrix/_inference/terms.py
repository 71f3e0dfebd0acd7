"""Named groups of columns, and the subspace on which each type of ANOVA tests each of them."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from hatrix._execution import Array, ArrayLike, choice, ops, xp
from hatrix._inference.estimate import Estimate
from hatrix._inference.hypotheses import dimension
from hatrix._kernel import (
    TOLERANCE,
    Solution,
    added_bases,
    length,
    orthonormalize,
    rank_tolerance,
    row_products,
    triangular_factor,
)

Columns = tuple[int, ...]
Pair = tuple[Columns, Columns]
"""A base and a term."""
Terms: TypeAlias = Mapping[Any, int | slice | ArrayLike]
"""Names, and the columns of each."""
AnovaType: TypeAlias = Literal[1, 2, 3]
_FEW = 4  # terms, which do not repay the compiling of a second method


class TermTest(NamedTuple):
    """The columns of a term, and those of the model to which it is added."""

    term: Columns
    base: Columns
    type2_base: Columns


def read_terms(terms: Terms, p: int) -> dict[Any, Columns]:
    if not isinstance(terms, Mapping) or not terms:
        raise TypeError(f'terms must map names to columns, as {{"a": [1, 2]}}, but got {terms!r}.')
    owners: dict[int, Hashable] = {}
    found = {}
    for name, given in terms.items():
        columns = list(range(p)[given]) if isinstance(given, slice) else np.ravel(given).tolist()
        whole = all(isinstance(j, numbers.Integral) and not isinstance(j, bool) for j in columns)
        if not columns or not whole or not all(-p <= j < p for j in columns):
            raise ValueError(
                f"Term {name!r} must list columns from 0 to {p - 1}, but got {given!r}."
            )
        found[name] = tuple(j % p for j in columns)
        for j in found[name]:
            if j in owners:
                raise ValueError(
                    f"Terms {owners[j]!r} and {name!r} overlap in column {j}. "
                    "A column belongs to at most one term."
                )
            owners[j] = name
    return found


def plan_tests(terms: dict[Any, Columns], p: int, type: int) -> tuple[TermTest, ...]:
    choice("type", type, (1, 2, 3))
    factors = [
        frozenset(name if isinstance(name, tuple) else map(str.strip, str(name).split(":")))
        for name in terms
    ]
    columns = list(terms.values())

    def without(dropped: list[int]) -> Columns:
        return tuple(sorted(set(range(p)).difference(*(columns[i] for i in dropped))))

    def compare(i: int) -> TermTest:
        marginal = without([i, *(j for j, other in enumerate(factors) if other > factors[i])])
        base = {1: without(list(range(i, len(columns)))), 2: marginal, 3: without([i])}[type]
        return TermTest(columns[i], base, marginal if type == 3 else base)

    return tuple(map(compare, range(len(columns))))


def term_bases(solution: Solution, plan: tuple[TermTest, ...]) -> tuple[Array, Array]:
    """`(b, terms, width, p)`: orthonormal or zero rows for what each term adds to its base.

    Also `(b, terms)`: where an interaction has absorbed part of a term. What is left of it then
    depends on the coding and is no test of the term, so its rows are 0.
    """
    p = solution.inverse.shape[-1]
    width = max(len(c.term) for c in plan)
    pairs = [(c.base, c.term) for c in plan] + [(c.type2_base, c.term) for c in plan]
    moved = [pair for pair in dict.fromkeys(pairs) if not _in_order(pair)]
    last = [(b, t) for b, t in moved if len(b) + len(t) == p]
    last = last if len(last) > _FEW else []
    kinds = {
        _leading: [pair for pair in dict.fromkeys(pairs) if _in_order(pair)],
        _added: [pair for pair in moved if pair not in last],
        _added_last: last,
    }
    bases = xp.concatenate([find(solution, own, width) for find, own in kinds.items() if own], 1)
    distinct = [pair for own in kinds.values() for pair in own]
    tested, marginal = np.split(np.array([distinct.index(pair) for pair in pairs]), 2)
    ranks = dimension(bases)
    ambiguous = ranks[:, tested] < ranks[:, marginal]
    return xp.where(ambiguous[..., None, None], 0, bases[:, tested]), ambiguous


def _in_order(pair: Pair) -> bool:
    """Whether a base and then a term are the first columns of X."""
    columns = [*pair[0], *sorted(pair[1])]
    return columns == list(range(len(columns)))


def _padded(rows: Sequence[Sequence[int]], width: int, filler: int) -> np.ndarray:
    return np.array([[*row, *[filler] * (width - len(row))] for row in rows])


def _rows_of(matrix: Array, pairs: list[Pair], width: int) -> Array:
    """`(b, pairs, width, p)`: each term's rows of `matrix (b, p, p)`, and then zeros."""
    rows = _padded([term for _, term in pairs], width, matrix.shape[1])
    return xp.pad(matrix, ((0, 0), (0, 1), (0, 0)))[:, rows]


def _leading(solution: Solution, pairs: list[Pair], width: int) -> Array:
    """In the order of X the factor is triangular, so each live column adds its own unit vector."""
    units = xp.where(solution.aliased[:, None], 0, xp.eye(solution.aliased.shape[1]))
    return _rows_of(units, pairs, width)


def _places(pairs: list[Pair], width: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    """The columns of each base and then its term, and where among those the term stands."""
    size = max(len(base) + len(term) for base, term in pairs)
    orders = _padded([base + term for base, term in pairs], size, p)
    rows = _padded([range(len(base), len(base) + len(term)) for base, term in pairs], width, size)
    return orders, rows


def _gram_schmidt(solution: Solution, orders: Array, rows: Array, reach: int) -> Array:
    added = xp.pad(added_bases(solution, orders, reach), ((0, 0), (0, 0), (0, 1), (0, 0)))
    return added[:, np.arange(len(orders))[:, None], rows]


def _added(solution: Solution, pairs: list[Pair], width: int) -> Array:
    """By Gram–Schmidt on each base and then its term."""
    reach = max(max(base + term) for base, term in pairs) + 1
    return _gram_schmidt(solution, *_places(pairs, width, solution.aliased.shape[1]), reach)


def _added_last(solution: Solution, pairs: list[Pair], width: int) -> Array:
    """A term's rows of the inverse factor are orthogonal to all other columns, if it is estimable.

    That spares each term that no null vector involves the p³ steps of Gram–Schmidt on the rest.
    """
    p = solution.aliased.shape[1]
    plain = orthonormalize(_rows_of(solution.live_inverse, pairs, width))[0]

    def one(_: None, item: tuple[Array, ...]) -> tuple[None, Array]:
        order, rows, involved, found = item
        return None, ops.cond(
            involved,
            lambda: _gram_schmidt(solution, order[None], rows[None], p)[:, 0],
            lambda: found,
        )

    def each() -> Array:
        involved = xp.any(_rows_of(solution.null_vectors, pairs, width) != 0, (0, 2, 3))
        items = *_places(pairs, width, p), involved, plain.swapaxes(0, 1)
        return ops.scan(one, None, items)[1].swapaxes(0, 1)

    return ops.cond(solution.aliased.any(), each, lambda: plain)


def effects_along(estimate: Estimate, bases: Array) -> Array:
    """`(b, terms, width)`: the response's coordinates in each term's basis.

    The stored effects leave out the mean, which may dwarf them. It is added back only for a term
    whose base does not span the constant. Its derivative always counts, as a change in X can tilt
    the base away from the constant.
    """
    whole = row_products(triangular_factor(estimate.solution), estimate.value(None))
    about = ops.einsum("btkp,bp->btk", bases, estimate.effects)
    mean = ops.einsum("btkp,bp->btk", bases, whole - estimate.effects)
    noise = max(16 * TOLERANCE, rank_tolerance()) * length(whole)[:, None]
    counts = (length(mean) > noise) & estimate.solution.centered[:, None]
    return about + (mean - xp.where(counts[..., None], 0, ops.stop_gradient(mean)))
