"""Named groups of columns, and the subspace on which each type of ANOVA tests each of them."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import choice
from hatrix._inference.hypotheses import dimension
from hatrix._kernel import Solution, orthonormalize, rank_tolerance, triangular_factor

Columns = tuple[int, ...]


class TermTest(NamedTuple):
    """The columns of a term, and those of the model to which it is added."""

    term: Columns
    base: Columns
    type2_base: Columns


def read_terms(terms: Mapping[Hashable, Any], p: int) -> dict[Any, Columns]:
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


def term_bases(solution: Solution, plan: tuple[TermTest, ...]) -> tuple[jax.Array, jax.Array]:
    """`(b, terms, width, p)`: orthonormal or zero rows for what each term adds to its base.

    Also `(b, terms)`: where an interaction has absorbed part of a term. What is left of it then
    depends on the coding and is no test of the term, so its rows are 0.
    """
    p = solution.inverse.shape[-1]
    width = max(len(c.term) for c in plan)
    pairs = [(c.base, c.term) for c in plan] + [(c.type2_base, c.term) for c in plan]
    distinct = list(dict.fromkeys(pairs))
    depth = max(len(base) for base, _ in distinct)
    # Column p is a column of zeros, which pads every comparison to the same shape.
    order = [[*b, *[p] * (depth - len(b)), *t, *[p] * (width - len(t))] for b, t in distinct]
    columns = jnp.pad(triangular_factor(solution).swapaxes(1, 2), ((0, 0), (0, 1), (0, 0)))
    # In a design of full rank nothing can be aliased. In others, R is rounded more than the rows.
    tolerance = solution.aliased.any(-1, keepdims=True) * 32 * rank_tolerance(columns.dtype)
    bases = orthonormalize(columns[:, np.array(order)], tolerance.astype(columns.dtype))[0]
    tested, marginal = np.split(np.array([distinct.index(pair) for pair in pairs]), 2)
    ranks = dimension(bases[:, :, depth:])
    ambiguous = ranks[:, tested] < ranks[:, marginal]
    return jnp.where(ambiguous[..., None, None], 0, bases[:, tested, depth:]), ambiguous
