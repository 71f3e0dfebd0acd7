"""A `Problem` is the rows of a batch of models, with the options that say which of them count."""

import dataclasses
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    batch_shape,
    broadcast_batches,
    choice,
    concrete,
    data,
    execute,
    namespace,
    precision_of,
    same_rows,
    xp,
)

NanPolicy: TypeAlias = Literal["propagate", "omit", "raise"]


class Problem(NamedTuple):
    """`X (..., n, p)`, and `y`, `weights` and `offset (..., n)`, which may be absent."""

    X: Operand
    y: Operand = ABSENT
    weights: Operand = ABSENT
    offset: Operand = ABSENT
    omit: bool = False

    @property
    def rows(self) -> tuple[Operand, Operand, Operand, Operand]:
        return self.X, self.y, self.weights, self.offset

    @property
    def shape(self) -> tuple[int, int]:
        """(n, p)."""
        return self.X.value.shape[-2:]

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(self.rows)

    @property
    def dtype(self) -> np.dtype:
        """The precision of results."""
        return self.X.dtype

    def in_precision(self, dtype: np.dtype) -> "Problem":
        """For a call whose other arguments have a say in the precision."""
        X, y, weights, offset = (dataclasses.replace(a, dtype=dtype) for a in self.rows)
        return Problem(X, y, weights, offset, self.omit)


def design(X: Array, name: str = "X") -> tuple[int, int]:
    """(n, p) of a design matrix."""
    if X is None or X.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., n, p), but got {None if X is None else X.shape}. For a "
            f"single predictor, pass {name}[..., None] or hx.add_intercept({name})."
        )
    if X.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {X.shape}, with no columns. A model needs at least one."
        )
    return X.shape[-2], X.shape[-1]


def response(y: Array, n: int, axis: int, name: str = "y") -> Array:
    """A response with its observations on the last axis."""
    if y is None or y.ndim == 0:
        raise ValueError(f"{name} must have shape (..., {n}), but got {y!r}.")
    if not isinstance(axis, int | np.integer) or not -y.ndim <= axis < y.ndim:
        raise ValueError(f"axis must be an axis of {name}, of shape {y.shape}, but got {axis!r}.")
    if y.shape[axis] != n:
        if y.shape[-2:] == (n, 1):
            remedy = f"Pass {name}[..., 0] for a column vector, or axis={y.ndim - 2}."
        elif n in y.shape:
            remedy = (
                f"If the observations are on axis {y.shape.index(n)}, pass axis={y.shape.index(n)}."
            )
        else:
            remedy = "They must have the same observations."
        raise ValueError(
            f"X has {n} rows, but {name} has shape {y.shape}, with {y.shape[axis]} observations on "
            f"axis {axis}. {remedy}"
        )
    return y if axis in (-1, y.ndim - 1) else namespace(y).moveaxis(y, axis, -1)


def per_row(values: Array | None, n: int, name: str, axis: int = -1, ndim: int = 1) -> Any:
    """One value for each row. With the `ndim` axes of y, it may be laid out like y."""
    if values is None:
        return None
    if values.ndim == 0:
        return namespace(values).broadcast_to(values, (n,))
    if values.ndim == ndim and values.shape[axis] == n:
        return namespace(values).moveaxis(values, axis, -1)
    if values.shape[-1] != n:
        raise ValueError(
            f"{name} must have shape (..., {n}), one value for each row, but got {values.shape}."
        )
    return values


def with_ones(X: Array) -> Array:
    """X after a column of ones."""
    arrays = namespace(X)
    return arrays.concatenate([arrays.ones((*X.shape[:-1], 1), X.dtype), X], axis=-1)


def read_problem(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    nan_policy: NanPolicy = "propagate",
    axis: int = -1,
) -> Problem:
    """The arguments of `hx.ols`, checked."""
    same_rows(axis, X=X, y=y, weights=weights, offset=offset)
    arrays = as_arrays(X=X, y=y, weights=weights, offset=offset)
    observed = response(arrays[1], design(arrays[0])[0], axis)
    return _checked(arrays[0], observed, arrays[2], arrays[3], nan_policy, axis)


def read_design(
    X: ArrayLike, weights: ArrayLike | None = None, nan_policy: NanPolicy = "propagate"
) -> Problem:
    """A problem without a response."""
    same_rows(-1, X=X, weights=weights)
    rows, precisions = as_arrays(X=X, weights=weights)
    if design(rows)[0] == 0:
        raise ValueError(f"X has shape {rows.shape}, with no rows.")
    return _checked(rows, None, precisions, None, nan_policy, -1)


def _checked(X: Any, y: Any, weights: Any, offset: Any, nan_policy: str, axis: int) -> Problem:
    choice("nan_policy", nan_policy, get_args(NanPolicy))
    n, ndim, dtype = X.shape[-2], 1 if y is None else y.ndim, precision_of(X, y, weights, offset)
    mask = weights is not None and weights.dtype == bool
    problem = Problem(
        data(X, 2, dtype),
        data(y, 1, dtype),
        data(per_row(weights, n, "weights", axis, ndim), 1, None if mask else dtype),
        data(per_row(offset, n, "offset", axis, ndim), 1, dtype),
        nan_policy == "omit",
    )
    named = zip(Problem._fields, problem.rows, strict=False)
    broadcast_batches(**{name: rows.batch for name, rows in named if rows.value is not None})
    if n == 0:
        return _with_unused_row(problem)
    if nan_policy == "raise":
        _refuse_missing(problem)
    return problem


def _with_unused_row(problem: Problem) -> Problem:
    zeros, dtype = namespace(problem.rows).zeros, problem.dtype
    X, y = zeros((1, problem.shape[1])), zeros((*problem.batch, 1))
    return Problem(data(X, 2, dtype), data(y, 1, dtype), data(zeros(1, bool), 1))


def _find_missing(X: Array, y: Any, weights: Any, offset: Any) -> Array:
    used = True if weights is None else weights != 0
    columns = [
        xp.isnan(X).any(-1),
        *(xp.zeros((1, 1), bool) if a is None else xp.isnan(a) for a in (y, weights, offset)),
    ]
    return xp.stack(xp.broadcast_arrays(*((gaps & used).any(-1) for gaps in columns)), -1)


def _refuse_missing(problem: Problem) -> None:
    found = execute(_find_missing, *problem.rows)
    found = concrete(found, 'nan_policy="raise"', 'Under jit, use "propagate" and read fit.status.')
    if found.any():
        *model, which = np.argwhere(found)[0].tolist()
        where = f", first in model {tuple(model)}" if model else ""
        raise ValueError(
            f'{Problem._fields[which]} holds NaN{where}. Pass nan_policy="omit" to drop the '
            "incomplete rows of each model."
        )
