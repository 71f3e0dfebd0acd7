"""Named groups of columns, and the subspace on which each type of ANOVA tests each of them."""

import numbers
from collections.abc import Hashable, Mapping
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
    rank_tolerance,
    row_products,
    triangular_factor,
)

Columns = tuple[int, ...]
Terms: TypeAlias = Mapping[Any, int | slice | ArrayLike]
"""Names, and the columns of each."""
AnovaType: TypeAlias = Literal[1, 2, 3]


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
    # In the order of X, the factor is triangular: each live column adds its own unit vector.
    distinct = sorted(dict.fromkeys(pairs), key=_in_order)
    moved = [pair for pair in distinct if not _in_order(pair)]
    terms = np.array([[*t, *[p] * (width - len(t))] for _, t in distinct[len(moved) :]], int)
    units = np.eye(p + 1, p)[terms.reshape(-1, width)]
    bases = xp.where(solution.aliased[:, None, None], 0, units)
    if moved:
        size = max(len(b) + len(t) for b, t in moved)
        order = [[*b, *t, *[p] * (size - len(b) - len(t))] for b, t in moved]
        rows = [[*range(len(b), len(b) + len(t)), *[size] * (width - len(t))] for b, t in moved]
        added = xp.pad(added_bases(solution, np.array(order)), ((0, 0), (0, 0), (0, 1), (0, 0)))
        bases = xp.concatenate([added[:, np.arange(len(moved))[:, None], np.array(rows)], bases], 1)
    tested, marginal = np.split(np.array([distinct.index(pair) for pair in pairs]), 2)
    ranks = dimension(bases)
    ambiguous = ranks[:, tested] < ranks[:, marginal]
    return xp.where(ambiguous[..., None, None], 0, bases[:, tested]), ambiguous


def _in_order(pair: tuple[Columns, Columns]) -> bool:
    """Whether a base and then a term are the first columns of X."""
    columns = [*pair[0], *sorted(pair[1])]
    return columns == list(range(len(columns)))


def effects_along(estimate: Estimate, bases: Array) -> Array:
    """`(b, terms, width)`: the response's coordinates in each term's basis.

    The stored effects leave out the mean, which may dwarf them. It is added back only for a term
    whose base does not span the constant.
    """
    whole = row_products(triangular_factor(estimate.solution), estimate.value(None))
    about = ops.einsum("btkp,bp->btk", bases, estimate.effects)
    mean = ops.einsum("btkp,bp->btk", bases, whole - estimate.effects)
    noise = max(16 * TOLERANCE, rank_tolerance()) * length(whole)[:, None]
    counts = (length(mean) > noise) & estimate.solution.centered[:, None]
    return about + xp.where(counts[..., None], mean, 0)
