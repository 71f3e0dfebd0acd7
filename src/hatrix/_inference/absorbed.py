"""What each robust covariance must know of absorbed effects to be that of the dummy regression."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hatrix._execution import ABSENT, Array, Operand, ops, prepare, xp
from hatrix._inference.crossing import adjust
from hatrix._inference.hats import Factored, Shares, Solved
from hatrix._inference.numerics import positive
from hatrix._inference.robust import Robust
from hatrix._inference.rows import leverages, prepare_on_rows
from hatrix._kernel import Block, Solution, orthonormal_basis
from hatrix._layouts import (
    Factor,
    Levels,
    Problem,
    by_level,
    can_expand,
    crossed,
    design_of,
    dummies_of,
    expanded,
    has_cells,
)

FEW_CLUSTERS = 16
"""Up to this many, CR2 is exact whatever it costs, which is still linear in the rows."""


def for_covariance(
    robust: Robust,
    solved: Operand,
    problem: Problem,
    factors: Sequence[Factor],
    clusters: Sequence[Factor],
) -> Operand:
    """The `absorbed` of `estimate_with`."""
    rows = Problem(problem.X, weights=problem.weights)
    if robust.kind == "CR2":
        if any(factor.fixed is None for factor in (*factors, *clusters)):
            raise ValueError(
                "With absorb, CR2 needs labels (n,) that are shared and not traced. "
                'Close over them, or pass cov="cluster".'
            )
        return _for_cr2(design_of(solved), rows, factors, clusters[0])
    if robust.kind == "cluster":
        both = [*factors, *clusters[:2]]
        counts = tuple(factor.size for factor in factors)
        return prepare(_counted, problem.weights, *(f.codes for f in both), counts=counts)
    if robust.kind in ("HC2", "HC3"):
        first, *rest = factors
        if not can_expand(rest):
            raise ValueError(
                f"{robust.kind} needs a column for each absorbed level past the largest factor's, "
                'and those are too many, traced or not shared. Pass cov="HC1", or cluster the '
                "errors."
            )
        others = expanded(rows, rest, [first]) if rest else ABSENT
        operands = first.codes, others
        return prepare_on_rows(_leverage, design_of(solved), rows, *operands, count=first.size)
    return ABSENT


def _is_nested(factor: Factor, clusters: Factor) -> bool:
    owners = np.zeros(factor.size, np.int32)
    levels, labels = factor.codes.value, clusters.codes.value.ravel()
    owners[levels] = labels
    return bool(np.all(owners[levels] == labels))


def _for_cr2(
    design: Operand, rows: Problem, factors: Sequence[Factor], clusters: Factor
) -> Operand:
    """A factor within the clusters changes nothing. Others tie the clusters' residuals together."""
    nested = [factor for factor in factors if _is_nested(factor, clusters)]
    across = [factor for factor in factors if all(factor is not f for f in nested)]
    if not across:
        return ABSENT
    way = _way(across, nested, clusters.size, *rows.shape)
    if way == "expanded":
        return expanded(rows, across, nested)
    if way == "solved":
        hat = dummies_of(rows.weights, factors)
        hat = hat.holding(Solved(hat.value))
    else:
        both = [dummies_of(rows.weights, own) if own else ABSENT for own in (across, nested)]
        if way == "shares":
            cells = [_cells(across, clusters)] * 2
            if nested and nested[0].size != clusters.size:
                cells[1] = _cells(across, nested[0])
            both += cells
        hat = prepare(Factored.of if way == "factored" else Shares.of, *both)
    labels = clusters.codes.value.ravel()
    tables = by_level(labels, clusters.size)
    places = np.argsort(np.concatenate([labels[table[:, 0]] for table in tables])).astype(np.int32)
    return prepare_on_rows(adjust, design, rows, Operand(places[labels]), Operand(tables), hat)


def _way(
    across: Sequence[Factor], nested: Sequence[Factor], clusters: int, n: int, p: int
) -> Literal["factored", "solved", "expanded", "shares"]:
    """An exact way that takes seconds at a million rows, or else the approximation."""
    levels, sizes = sum(f.size for f in across), [f.size for f in (*across, *nested)]
    table = levels * max(levels, clusters, *(f.size for f in nested))
    fits = table <= min(8 * n + (1 << 20), 1 << 30) and table * levels <= 1 << 33
    if fits and len(nested) < 2 and levels <= 32 * clusters:
        return "factored"
    solving = clusters * (sizes[0] * sizes[1] // 16 + sum(sizes) if has_cells(sizes, n) else n)
    if clusters <= FEW_CLUSTERS or (solving <= 1 << 22 and clusters * p <= 1024):
        return "solved"
    return "expanded" if can_expand(across) else "shares"


def _cells(factors: Sequence[Factor], other: Factor) -> Operand:
    return Operand(tuple(crossed(factor, other).codes.value.ravel() for factor in factors))


def _counted(weights: Any, *codes: Array, counts: tuple[int, ...]) -> Array:
    """The absorbed parameters, as fixest counts them.

    That is one for the constant, and all but one level of each factor not within clusters.
    """
    used, counted = (
        xp.ones(codes[0].shape, bool) if weights is None else weights > 0,
        xp.ones(1, int),
    )
    for own, count in zip(codes, counts, strict=False):
        levels, nested = Levels(own, count), xp.zeros(1, bool)
        for clusters in codes[len(counts) :]:
            owners = ops.level_maxima(xp.where(used, clusters + 1, 0), own, count)
            nested = nested | xp.all(~used | (levels.at_rows(owners) == clusters + 1), -1)
        counted = counted + xp.where(nested, 0, xp.sum(owners > 0, -1) - 1)
    return counted


def _leverage(_: Solution, block: Block, codes: Array, others: Any, *, count: int) -> Array:
    levels, weights = Levels(codes, count), block.row_weights
    found = weights / positive(levels.at_rows(levels.sums(weights)))
    if others is None:
        return found
    return found + leverages(block, orthonormal_basis(block._replace(X=others[0]), others[1]))[0]
