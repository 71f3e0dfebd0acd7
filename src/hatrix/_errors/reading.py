"""Checks a user's structure against a problem."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from hatrix._errors.random import RandomEffects, resolve_terms
from hatrix._errors.structure import Resolved, Structure, read_numbers
from hatrix._execution import Array, data, is_traced, prepare, same_rows, xp
from hatrix._layouts import NanPolicy, Problem, missing_labels

Structures: TypeAlias = Structure | Sequence[RandomEffects]


def is_structure(value: Any) -> TypeGuard[Structures]:
    listed = isinstance(value, list | tuple) and any(isinstance(a, Structure) for a in value)
    return listed or isinstance(value, Structure)


def read_structure(
    given: Structures, problem: Problem, nan_policy: NanPolicy, X: Any
) -> tuple[Resolved, Problem]:
    """The structure as arrays, and the problem in which its missing values are missing too."""
    parts = [given] if isinstance(given, Structure) else list(given)
    if len(parts) > 1 and not all(isinstance(part, RandomEffects) for part in parts):
        raise TypeError("Only RandomEffects can be listed together. Use CustomErrors for the rest.")
    for part in parts:
        if part.columns:
            raise TypeError(
                f"{type(part).__name__} names the column {next(iter(part.columns))!r}, but "
                "there is no data frame. Pass the values, or use hx.lm."
            )
        for name, role in part._roles.items():
            same_rows(0, X=X, **{name: (values := getattr(part, name))})
            if values is not None and role != "labels":
                values = read_numbers(values, problem.shape[0], name, role)
                values = values if role == "matrix" else values[..., None]
                problem = _with_gaps(problem, values, name, nan_policy)
    if problem.omit or problem.weights.value is not None:
        parts, problem = _without_missing_labels(parts, problem, nan_policy)
    problem = without_idle_omit(problem)
    return parts[0].resolve(problem) if len(parts) == 1 else resolve_terms(parts, problem), problem  # type: ignore[arg-type]


def _without_missing_labels(
    parts: list, problem: Problem, nan_policy: NanPolicy
) -> tuple[list, Problem]:
    """A row without a label is a row with a NaN. It borrows all the labels of one complete row.

    So it adds no level, and factors that nest still do.
    """
    given: list[Any] = [getattr(part, "groups", None) for part in parts]
    if any(groups is None or is_traced(groups) for groups in given):
        return parts, problem
    masks = list(map(missing_labels, given))
    if not any(map(np.any, masks)) or any(a.shape[-1:] != problem.shape[:1] for a in masks):
        return parts, problem
    missing = np.any(np.broadcast_arrays(*masks), 0)
    filled = []
    for part, groups in zip(parts, given, strict=True):
        labels = np.broadcast_to(np.asarray(groups, object), missing.shape)
        own = np.take_along_axis(labels, missing.argmin(-1, keepdims=True), -1)
        spare = np.where(missing.all(-1, keepdims=True), labels.flat[[missing.argmin()]], own)
        filled.append(part.with_stand_ins(np.where(missing, spare, labels), missing))
    gaps = np.where(missing, np.nan, 0)[..., None]
    return filled, _with_gaps(problem, gaps, "groups", nan_policy)


def without_idle_omit(problem: Problem) -> Problem:
    """Models that are known to have all their rows can share more work."""
    if not problem.omit or is_traced(problem.rows):
        return problem
    leaves = (np.asarray(leaf) for leaf in jax.tree.leaves(problem.rows))
    return problem._replace(omit=any(np.isnan(leaf.min(initial=0)) for leaf in leaves))


def _with_gaps(problem: Problem, values: Array, name: str, nan_policy: NanPolicy) -> Problem:
    """A value that is not finite goes into the offset, where `nan_policy` will find it."""
    if not is_traced(values):
        if np.isfinite(np.asarray(values)).all():
            return problem
        if nan_policy == "raise" and np.isnan(np.asarray(values)).any():
            raise ValueError(f'{name} holds NaN. Pass nan_policy="omit" to drop those rows.')
    return problem._replace(offset=prepare(_spoil, data(values, 2, problem.dtype), problem.offset))


def _spoil(values: Array, offset: Array | None) -> Array:
    bad = xp.where(xp.isfinite(values), 0, xp.abs(values)).sum(-1)
    return bad if offset is None else offset + bad
