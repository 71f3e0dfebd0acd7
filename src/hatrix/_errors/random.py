"""Random effects: V = Σ ZΨZᵀ + I, with a Ψ for each term that all its levels share."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np

from hatrix._errors.elimination import Term, Terms
from hatrix._errors.structure import (
    Labels,
    Resolved,
    Role,
    Structure,
    as_operand,
    few_classes,
    is_regular,
    read_labels,
    read_numbers,
)
from hatrix._execution import ArrayLike, is_traced, require_memory
from hatrix._layouts import Problem

MOST_CROSSED = 2000  # each step factors a dense matrix of this size


@dataclasses.dataclass(frozen=True, eq=False)
class RandomEffects(Structure):
    """A random intercept for each group, and random slopes that are correlated with it.

    Give `hx.gls` a list of these for nested or crossed factors. `error_parameters["random_cov"]`
    has a covariance `(..., q, q)` for each, of the intercept and then the slopes.

    Args:
        groups: `(..., n)` labels. Those of a nested factor must differ between the outer groups.
        slopes: `(n,)`, or `(..., n, k)`.
        intercept: Without it, only the slopes are random.
        num_groups: The most levels that traced `groups` have. It saves time, as n are assumed.
    """

    groups: ArrayLike | str
    slopes: ArrayLike | str | None = None
    _: dataclasses.KW_ONLY
    intercept: bool = True
    num_groups: int | None = None

    _roles: ClassVar[dict[str, Role]] = {"groups": "labels", "slopes": "matrix"}

    def __post_init__(self) -> None:
        if self.slopes is None and not self.intercept:
            raise ValueError("RandomEffects without an intercept needs slopes.")

    def resolve(self, problem: Problem) -> Resolved:
        return resolve_terms([self], problem)


def resolve_terms(given: Sequence[RandomEffects], problem: Problem) -> Resolved:
    """Order the terms for elimination: the largest, those that nest it in turn, then the others."""
    n, terms = problem.shape[0], []
    labels = tuple(read_labels(term.groups, n, term.num_groups) for term in given)
    for term, own in zip(given, labels, strict=True):
        slopes = None if term.slopes is None else read_numbers(term.slopes, n, "slopes", "matrix")
        terms.append(Term(own.codes, slopes, own.keys.shape[-1], bool(term.intercept)))
    head = max(range(len(terms)), key=lambda j: terms[j].levels * terms[j].width)
    chain, parents = [head], []
    crossed: list[int] = []
    for j in sorted(set(range(len(terms))) - {head}, key=lambda j: -terms[j].levels):
        found = _parents(labels[chain[-1]], labels[j])
        (crossed if found is None else chain).append(j)
        parents += [] if found is None else [found]
    if (width := sum(terms[j].levels * terms[j].width for j in crossed)) > MOST_CROSSED:
        raise ValueError(
            f"The random effects that are crossed with the largest term have {width:,} columns, "
            f"and the limit is {MOST_CROSSED:,}. If the groups are traced, give num_groups."
        )

    sizes = classes = None
    if len(terms) == 1 and terms[0].slopes is None and is_regular(problem, terms[0].codes):
        counts = np.bincount(np.asarray(terms[0].codes)).astype(float)
        sizes, classes = few_classes(counts) or (None, None)
    order = *chain, *crossed
    errors = Terms(tuple(terms[j] for j in order), tuple(parents), sizes, classes, order)
    needed = 8 * errors.scratch(n, problem.shape[1] + 1)
    require_memory(needed, "These random effects", "Use fewer crossed levels.")
    cores = jax.tree.map(lambda a: 1 + (a.dtype.kind == "f" and a is not sizes), errors)
    shapes = tuple((term.width, term.width) for term in terms)
    return Resolved(as_operand(errors, cores, problem), "random_cov", shapes, labels)


def _parents(inner: Labels, outer: Labels) -> np.ndarray | None:
    """`(..., levels)`: the outer level that holds each inner one, if they are seen to nest."""
    if is_traced(inner.codes, outer.codes):
        return None
    fine, coarse = np.broadcast_arrays(inner.codes, outer.codes)
    found = np.zeros((*fine.shape[:-1], inner.keys.shape[-1]), np.int32)
    np.put_along_axis(found, fine, coarse, -1)
    return found if np.array_equal(np.take_along_axis(found, fine, -1), coarse) else None
