"""What each robust covariance must know of absorbed effects to be that of the dummy regression."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._execution import ABSENT, Array, Operand, ops, prepare, xp
from hatrix._inference.clusters import Crossing
from hatrix._inference.numerics import positive
from hatrix._inference.robust import Robust
from hatrix._inference.rows import leverages, prepare_on_rows
from hatrix._kernel import Block, Solution, orthonormal_basis
from hatrix._layouts import Factor, Levels, Problem, can_expand, crossed, design_of, expanded
from hatrix._layouts.effects import usable


def for_covariance(
    robust: Robust,
    chosen: bool,
    solved: Operand,
    problem: Problem,
    factors: Sequence[Factor],
    clusters: Sequence[Factor],
) -> Operand:
    """The `absorbed` of `estimate_with`.

    Unless CR2 was `chosen` by name, it is approximated where it is out of reach.
    """
    rows = Problem(problem.X, weights=problem.weights)
    if robust.kind == "CR2":
        if any(factor.fixed is None for factor in (*factors, *clusters)):
            raise ValueError(
                "With absorb, CR2 needs labels (n,) that are not traced. Close over them, or pass "
                'cov="cluster".'
            )
        # A factor within the clusters changes nothing. Others tie the clusters' residuals together.
        nested = [factor for factor in factors if _is_nested(factor, clusters[0])]
        across = [factor for factor in factors if all(factor is not f for f in nested)]
        if can_expand(across):
            return expanded(rows, across, nested) if across else ABSENT
        if chosen:
            raise ValueError(
                f"CR2 needs a column for each of the {sum(f.size for f in across):,} absorbed "
                "levels that cut across the clusters, which are too many. Leave cov out for "
                'an approximation, or pass cov="cluster".'
            )
        codes = [f.codes for f in (*across, *(crossed(f, clusters[0]) for f in across))]
        return prepare(_crossing, problem.weights, *codes, counts=tuple(f.size for f in across))
    if robust.kind == "cluster":
        both = [*factors, *clusters[:2]]
        counts = tuple(factor.size for factor in factors)
        return prepare(_counted, problem.weights, *(f.codes for f in both), counts=counts)
    if robust.kind in ("HC2", "HC3"):
        first, *rest = factors
        if not can_expand(rest):
            raise ValueError(
                f"{robust.kind} needs a column for each absorbed level past the largest factor's, "
                'and those are too many or traced. Pass cov="HC1", or cluster the errors.'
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


def _crossing(weights: Any, *codes: Array, counts: tuple[int, ...]) -> Crossing:
    """From the codes of each factor, and then those of its cells with the clusters."""
    w: Any = xp.ones(codes[0].shape) if weights is None else usable(weights)
    cells, gains = codes[len(counts) :], []
    for own, cell, count in zip(codes, cells, counts, strict=False):
        both = Levels(own, count), Levels(cell, w.shape[-1])
        whole, part = (positive(levels.at_rows(levels.sums(w))) for levels in both)
        left = 1 - part / whole
        gains.append(w / part * (xp.where(left > 1e-9, left, 1) ** -0.5 - 1))
    return Crossing(cells, tuple(gains))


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
