"""A batch of estimates, and how a statistic is applied to one."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from hatrix._execution import (
    ArrayLike,
    Operand,
    Result,
    as_arrays,
    broadcast_batches,
    data,
    either,
    execute,
    index_batch,
    is_traced,
    namespace,
    static,
    twinned,
)
from hatrix._inference.estimate import Estimate
from hatrix._layouts import per_row


class Estimates(Result):
    """The part of a `Fit` that statistics read."""

    _estimate: Estimate
    _dtype: np.dtype = static()
    ginv: str = static(default="drop")
    """The generalized inverse: `"drop"` or `"min_norm"`."""
    cov_type: str = static(default="classical")
    """The kind of covariance behind every test and interval."""

    _twins: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)
    """With x64 off, a second copy of the arrays whose gradients need more than float32."""

    _glimpse: ClassVar[Any] = None
    """Rows that `nesting` may set aside. They are no part of the pytree, nor of a pickle."""

    def __getitem__(self, key: Any) -> Self:
        found = super().__getitem__(key)
        if self._glimpse is not None and namespace(key) is np:
            vars(found)["_glimpse"] = index_batch(self._glimpse, self.shape, key)
        return found

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape."""
        return self._estimate.solution.status.shape

    @property
    def num_columns(self) -> int:
        """p, the number of columns of the design."""
        return self._estimate.solution.coef.shape[-1]


def require_fit(fit: Any, name: str = "fit") -> Estimates:
    if not isinstance(fit, Estimates):
        raise TypeError(f"{name} must be a Fit, as hx.ols returns, but got {type(fit).__name__}.")
    return fit


def precision_of_fit(fit: Estimates) -> np.dtype:
    """That of its results. A NumPy fit that has entered JAX follows JAX's rules."""
    return fit._dtype if namespace(fit) is np else jax.dtypes.canonicalize_dtype(fit._dtype)


def _twinned(tree: Any) -> tuple[Any, dict[str, Any]]:
    twins = {}

    def keep(path: Any, leaf: Any) -> Any:
        if (name := jax.tree_util.keystr(path)).endswith((".coef", ".inverse")):
            leaf, twins[name] = twinned(leaf)
        return leaf

    return jax.tree.map_with_path(keep, tree), twins


def _one_use(tree: Any, twins: dict[str, Any]) -> Any:
    def use(path: Any, leaf: Any) -> Any:
        return either(leaf, twins.get(jax.tree_util.keystr(path)))

    return jax.tree.map_with_path(use, tree) if twins else tree


def with_twins[AnyFit: Estimates](fit: AnyFit) -> AnyFit:
    """The fit, ready to have the gradients from several of its statistics added."""
    if fit._dtype != np.float32 or namespace(fit) is np:
        return fit
    estimate, twins = _twinned(fit._estimate)
    return dataclasses.replace(fit, _estimate=estimate, _twins=twins)


def for_two_uses(solved: Operand) -> tuple[Operand, Operand]:
    """The same solutions twice, ready to have the gradients from both added."""
    kept = _twinned(solved) if is_traced(solved) else (solved, {})
    return _one_use(*kept), _one_use(*kept)


def operand_of(fit: Estimates) -> Operand:
    return Operand(_one_use(fit._estimate, fit._twins), len(fit.shape), fit._dtype)


def apply(fit: Estimates, statistic: Callable, *operands: Operand, **options: Any) -> Any:
    """`statistic(estimate, *operands, **options)` for each model of a fit."""
    if operands:
        given = {f"argument {i + 1}": operand.batch for i, operand in enumerate(operands)}
        broadcast_batches(fit=fit.shape, **given)
    return execute(statistic, operand_of(fit), *operands, **options)


def linear_rows(fit: Estimates, L: ArrayLike, name: str) -> Operand:
    """Rows `(..., k, p)` to multiply the coefficients with. A vector is one row."""
    (rows,) = as_arrays(**{name: L})
    if rows is None or rows.ndim == 0 or rows.shape[-1] != fit.num_columns:
        raise ValueError(
            f"{name} must have shape (..., rows, {fit.num_columns}), with a column for each "
            f"coefficient (the intercept too), but got {np.shape(rows)}."
        )
    operand = data(rows[None] if rows.ndim == 1 else rows, 2, fit._dtype)
    broadcast_batches(**{"the fit": fit.shape, name: operand.batch})
    return operand


def beside(rows: Operand, values: ArrayLike | None, name: str) -> Operand:
    """One value for each of these rows, or None."""
    (array,) = as_arrays(**{name: values})
    return data(per_row(array, rows.value.shape[-2], name), 1, rows.dtype)
