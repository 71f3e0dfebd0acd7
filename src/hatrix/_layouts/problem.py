"""Checks the arguments that many functions share, and turns them into operands."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import (
    ABSENT,
    Array,
    ArrayLike,
    Operand,
    as_arrays,
    broadcast_batches,
    choice,
    concrete,
    data,
    execute,
    namespace,
    working_dtype,
)


class Problem(NamedTuple):
    """The rows of a batch of models."""

    X: Operand
    y: Operand
    weights: Operand
    offset: Operand
    omit: bool

    @property
    def rows(self) -> tuple[Operand, Operand, Operand, Operand]:
        return self.X, self.y, self.weights, self.offset

    @property
    def shape(self) -> tuple[int, int]:
        """(n, p)."""
        return self.X.value.shape[-2:]

    @property
    def batch(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(rows.batch for rows in self.rows))

    @property
    def row_bytes(self) -> int:
        """The size of one model's design."""
        return self.shape[0] * self.shape[1] * self.X.dtype.itemsize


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
    return X.shape[-2:]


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


def per_row(values: Array, n: int, name: str, axis: int = -1, ndim: int = 1) -> Array:
    """One value for each row. With the `ndim` axes of y, it may be laid out like y."""
    if values is None:
        return None
    xp = namespace(values)
    if values.ndim == 0:
        return xp.broadcast_to(values, (n,))
    if values.ndim == ndim and values.shape[axis] == n:
        return xp.moveaxis(values, axis, -1)
    if values.shape[-1] != n:
        raise ValueError(
            f"{name} must have shape (..., {n}), one value for each row, but got {values.shape}."
        )
    return values


def read_problem(
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    nan_policy: str = "propagate",
    axis: int = -1,
) -> Problem:
    choice("nan_policy", nan_policy, ("propagate", "omit", "raise"))
    X, y, weights, offset = as_arrays(X=X, y=y, weights=weights, offset=offset)
    n, _ = design(X)
    observed = response(y, n, axis)
    # A plain number does not decide the precision.
    dtype = working_dtype(X, y, *(a for a in (weights, offset) if a is not None and a.ndim))
    weights, offset = (
        per_row(weights, n, "weights", axis, y.ndim),
        per_row(offset, n, "offset", axis, y.ndim),
    )
    mask = weights is not None and weights.dtype == bool
    problem = Problem(
        data(X, 2, dtype),
        data(observed, 1, dtype),
        data(weights, 1, np.dtype(bool) if mask else dtype),
        data(offset, 1, dtype),
        nan_policy == "omit",
    )
    named = zip(Problem._fields, problem.rows, strict=False)
    broadcast_batches(**{name: rows.batch for name, rows in named if rows.value is not None})
    if n == 0:
        return _with_unused_row(problem)
    if nan_policy == "raise":
        _refuse_missing(problem)
    return problem


def read_design(X: ArrayLike) -> Operand:
    (X,) = as_arrays(X=X)
    if design(X)[0] == 0:
        raise ValueError(f"X has shape {X.shape}, with no rows.")
    return data(X, 2, working_dtype(X))


def _with_unused_row(problem: Problem) -> Problem:
    xp = namespace(problem.rows)
    X, y = xp.zeros((1, problem.shape[1])), xp.zeros((*problem.batch, 1))
    dtype = problem.X.dtype
    return Problem(data(X, 2, dtype), data(y, 1, dtype), data(xp.zeros(1, bool), 1), ABSENT, False)


def _find_missing(X: Any, y: Any, weights: Any, offset: Any) -> jax.Array:
    used = True if weights is None else weights != 0
    columns = [
        jnp.isnan(X).any(-1),
        *(False if a is None else jnp.isnan(a) for a in (y, weights, offset)),
    ]
    found = jnp.broadcast_arrays(*(jnp.atleast_2d(gaps & used).any(-1) for gaps in columns))
    return jnp.stack(found, -1)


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
