"""Any V(θ) that a user writes in JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._errors.columns import Columns
from hatrix._errors.factor import filled, inverse_factor, log_determinant, product
from hatrix._errors.known import is_symmetric, require_room
from hatrix._errors.structure import (
    Errors,
    Report,
    Resolved,
    Search,
    Structure,
    Summary,
    as_operand,
    mean_over,
)
from hatrix._execution import Array, ArrayLike, always_on_jax, as_arrays, static, xp
from hatrix._kernel import finite
from hatrix._layouts import Problem


@dataclasses.dataclass(frozen=True, eq=False)
class CustomErrors(Structure):
    """Errors with covariance σ²·`function(θ, *args)`, for any function written with `jax.numpy`.

    σ² is always estimated, so θ must not also scale V. `error_parameters` has `"theta"` and
    `"sigma2"`. The maximum is the one that is reached from `start`.

    Args:
        function: Gives V `(n, n)`, or its diagonal `(n,)`. Steps to a θ for which that is not
            positive definite are shortened.
        start: θ, a number or a vector `(k,)`.
        args: Arrays that all models share. Traced arrays must come this way, and not by closure.
    """

    function: Callable[..., Array]
    start: ArrayLike
    args: Sequence[ArrayLike] = ()

    def resolve(self, problem: Problem) -> Resolved:
        start, *args = as_arrays(
            start=self.start, **{f"args[{i}]": a for i, a in enumerate(self.args)}
        )
        if start is None or start.ndim > 1 or start.size == 0:
            raise ValueError(f"start must be a number or a vector, but got {self.start!r}.")
        start, n = start.astype(float), problem.shape[0]
        shape = getattr(jax.eval_shape(self.function, start, *args), "shape", None)
        if shape not in ((n,), (n, n)):
            raise ValueError(f"function must give shape ({n}, {n}) or ({n},), but gave {shape}.")
        if len(shape) == 2:
            require_room(n, 8 * start.size)
        errors = _Function(start, tuple(args), self.function, len(shape) == 2)
        operand = as_operand(errors, jax.tree.map(np.ndim, errors), problem)
        return Resolved(operand, "theta", (start.shape,))


class _Function(Errors):
    start: Array
    args: tuple[Array, ...]
    function: Callable = static()
    dense: bool = static()

    def scratch(self, n: int, m: int) -> int:
        return 16 * self.start.size * (n * (n if self.dense else m) + m * m)

    @always_on_jax
    def __call__(self, theta: Array) -> Array:
        def one(theta: Array, args: Any) -> Array:
            return self.function(theta.reshape(self.start.shape[1:]), *args)

        args = jax.tree.map(lambda a: xp.broadcast_to(a, (len(theta), *a.shape[1:])), self.args)
        return jax.vmap(one)(theta, args).astype(float)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, bool]:
        return _Custom(columns, roots > 0, self), True


class _Custom(Summary):
    rows: Columns
    used: Array
    errors: _Function

    def gram(self, theta: Array) -> tuple[Array, Array]:
        V = self.errors(theta)
        if not self.errors.dense:
            pivots = finite(xp.where(self.used, V, 1))
            gram = self.rows.gram(1 / xp.where(pivots > 0, pivots, 1))
        else:
            V = filled(V, ~self.used)
            inverse, pivots = inverse_factor(finite(V))
            pivots = xp.where(is_symmetric(V)[:, None], pivots, 0)
            gram = self.rows.map(lambda part: product(inverse, part)).gram()
        return gram, xp.where(xp.all(pivots > 0, -1), log_determinant(pivots), xp.nan)

    def search(self) -> Search:
        start = self.errors.start.reshape(len(self.errors.start), -1)
        return Search(start, xp.abs(start) + 6, xp.inf, relative=True)

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        return values[0].reshape(len(values[0]), -1)

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        V = self.errors(theta)
        mean = mean_over(xp.diagonal(V, axis1=1, axis2=2) if self.errors.dense else V, self.used)
        return Report({"theta": theta.reshape(-1, *self.errors.start.shape[1:])}, 0 * mean, mean)
