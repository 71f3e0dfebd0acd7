"""What a structure V(θ) must provide, in the three forms that it passes through.

A `Structure` is what the user wrote. It is checked against a problem to give `Errors`, which hold
only arrays. One pass over a model's rows then gives a `Summary`, which is all that the likelihood
reads.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from hatrix._errors.columns import Columns
from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    Tree,
    as_arrays,
    broadcast_batches,
    count,
    is_traced,
    namespace,
    xp,
)
from hatrix._layouts import Problem, encode

Role: TypeAlias = Literal["labels", "numbers", "matrix"]
Names: TypeAlias = str | list[str] | tuple[str, ...]


class Search(NamedTuple):
    """Where to look for θ. Arrays broadcast to `(b, k)`, and a unit of θ is a large change."""

    start: Array
    far: Array | float
    """Past this |θ|, a flat likelihood has reached a limit, such as a correlation of 1."""
    limit: Array | float
    fixed: Array | bool = False
    """Parameters that a model does not have."""
    roots: tuple[int, ...] | None = None
    """If θ holds square roots of variances: a code for each, equal for those that vanish as one."""
    squared: Array | bool = True
    """The models for which that is so."""
    relative: bool = False
    """Whether steps are measured against the size of θ."""
    beyond: float = 0.0
    """How far past the `limit` a likelihood is followed that still rises steeply there."""


class Report(NamedTuple):
    """What a structure has to say about a fitted model."""

    parameters: dict[str, Any]
    between: Array
    """`(b,)`: the mean variance over σ² that random effects add to a row."""
    within: Array
    """`(b,)`: the mean variance over σ² of a row's own error, at weight 1."""
    effects: tuple[Array, ...] = ()
    """`(b, levels, q)`: the predicted random effects of each term."""


class Summary(Tree):
    """A tile of models after their rows have been read."""

    def gram(self, theta: Array) -> tuple[Array, Array]:
        """AᵀV⁻¹A `(b, m, m)` for the columns A, and log det V `(b,)`, which is NaN for a bad θ."""
        raise NotImplementedError

    def search(self) -> Search:
        raise NotImplementedError

    def probes(self, theta: Array) -> Array | None:
        """`(b, s, k)`: points that may be higher than the maximum that was found at `theta`."""
        return None

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        """θ for the `values` of the parameter that `report` names. NaN if they are not allowed."""
        raise NotImplementedError

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        """The residuals, in the units of y, are the columns times `residual (b, m)`."""
        raise NotImplementedError


class Errors(Tree):
    """A structure as arrays with batch axes."""

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array | bool]:
        """Given √w `(b, n)`, which the columns include. Also where the structure is valid."""
        raise NotImplementedError

    def scratch(self, n: int, m: int) -> int:
        """About how many numbers one model needs while it is fitted."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        """How many `directions` it has, or 0 if V is not made of fixed matrices."""
        return 0

    def directions(self, E: Array, roots: Array) -> Array:
        """`(b, count, s, s)`: EᵀBE for `E (b, n, s)` and each matrix B that θ multiplies."""
        raise NotImplementedError


class Labels(NamedTuple):
    """A grouping of each model's rows."""

    codes: Array
    """`(..., n)`: each row's level, among those of its own model."""
    keys: Array
    """`(..., levels)`, ascending: each level's place in `names`, or else its traced label."""
    names: tuple | None


class Resolved(NamedTuple):
    errors: Operand
    parameter: str
    """The entry of `error_parameters` that determines V."""
    shapes: tuple[tuple[int, ...], ...]
    """Its shape for one model, or that of each of its terms."""
    labels: tuple[Labels, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A covariance V(θ) for `hx.gls`. Where it takes a column, it also takes the column's name."""

    _roles: ClassVar[dict[str, Role]] = {}

    @property
    def columns(self) -> dict[str, Role]:
        """The names that it holds, and what each must be read as."""
        given = ((getattr(self, field), role) for field, role in self._roles.items())
        return {name: role for value, role in given for name in _names(value, role)}

    def with_columns(self, read: Callable[[Any, Role], Any]) -> Self:
        """The same structure, with `read(value, role)` for each of its values that has rows.

        A value is a name, a list of names for a `"matrix"`, or what the user gave in their place.
        """
        given = {field: getattr(self, field) for field in self._roles}
        found = {k: read(v, self._roles[k]) for k, v in given.items() if v is not None}
        return dataclasses.replace(self, **found)

    def with_stand_ins(self, labels: np.ndarray, missing: np.ndarray) -> "Structure":
        """With `labels` as its groups, where the `missing` rows have borrowed another row's."""
        return dataclasses.replace(self, groups=labels)  # type: ignore[call-arg]

    def resolve(self, problem: Problem) -> Resolved:
        raise NotImplementedError


def _names(value: Any, role: Role) -> list[str]:
    if isinstance(value, str):
        return [value]
    listed = role == "matrix" and isinstance(value, list | tuple)
    return [name for name in value if isinstance(name, str)] if listed else []


def is_regular(problem: Problem, *per_row: Array | None) -> bool:
    """Whether all models use all rows, and share these concrete `(n,)` arrays."""
    shared = all(a is None or (a.ndim == 1 and not is_traced(a)) for a in per_row)
    return shared and problem.weights.value is None and not problem.omit


def as_operand(errors: Errors, cores: Errors, problem: Problem) -> Operand:
    """With batch axes alike, given a twin that holds each array's number of other axes."""
    leaves, ranks = jax.tree.leaves(errors), jax.tree.leaves(cores)
    shapes = {a.shape[: a.ndim - core] for a, core in zip(leaves, ranks, strict=True)}
    named = {f"the structure{' ' * i}": shape for i, shape in enumerate(shapes)}
    broadcast_batches(models=problem.batch, **named)
    ndim = max(map(len, shapes), default=0)
    aligned = [a[(None,) * (ndim + core - a.ndim)] for a, core in zip(leaves, ranks, strict=True)]
    return Operand(jax.tree.unflatten(jax.tree.structure(errors), aligned), ndim, problem.dtype)


def read_numbers(values: ArrayLike, n: int, name: str, role: Role = "numbers") -> Array:
    """Floats `(..., n)` or, for a matrix, `(..., n, k)`, of which a vector is one column."""
    (array,) = as_arrays(**{name: values})
    array = array[:, None] if role == "matrix" and array.ndim == 1 else array
    axis, wanted = (-2, f"({n},) or (..., {n}, k)") if role == "matrix" else (-1, f"(..., {n})")
    if array.ndim == 0 or array.shape[axis] != n or 0 in array.shape[axis:]:
        raise ValueError(f"{name} must have shape {wanted}, but got {np.shape(values)}.")  # type: ignore[arg-type]
    return array if array.dtype.kind == "f" else array.astype(float)


def read_labels(groups: ArrayLike, n: int, num_groups: int | None = None) -> Labels:
    """Traced labels are integers, and are given room for n levels unless `num_groups` is known."""
    names, values = (None, groups) if is_traced(groups) else encode(groups, "groups")
    arrays = namespace(values)
    values = arrays.asarray(values)
    if values.shape[-1:] != (n,):
        raise ValueError(f"groups must have shape (..., {n}), but got {values.shape}.")
    if names is not None and values.ndim == 1:
        return Labels(values.astype(np.int32), np.arange(len(names), dtype=np.int32), (*names,))
    if values.dtype.kind == "f":
        raise TypeError(f"Traced groups must be integers, but have dtype {values.dtype}.")
    order = arrays.argsort(values.astype(np.int32), -1)
    ordered = arrays.take_along_axis(values.astype(np.int32), order, -1)
    new = arrays.diff(ordered, prepend=ordered[..., :1]) != 0
    runs, unused = arrays.cumsum(new, -1, np.int32), np.int32(np.iinfo(np.int32).max)
    if names is not None:
        levels = int(runs.max(initial=0)) + 1
    else:
        levels = n if num_groups is None else count("num_groups", num_groups)
    keys = arrays.sort(
        arrays.where(new | (np.arange(n) == 0)[(None,) * (new.ndim - 1)], ordered, unused), -1
    )
    codes = arrays.take_along_axis(runs, arrays.argsort(order, -1), -1)
    return Labels(codes, keys[..., :levels], None if names is None else (*names,))


def few_classes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct values and each one's code, if pooling rows by them pays."""
    distinct, codes = np.unique(values, return_inverse=True)
    return (
        (distinct, codes.astype(np.int32)) if len(distinct) <= math.sqrt(4 * len(values)) else None
    )


def mean_over(values: Array, used: Array) -> Array:
    """`(b,)`: over the rows in use."""
    return xp.where(used, values, 0).sum(-1) / xp.maximum(used.sum(-1), 1)
