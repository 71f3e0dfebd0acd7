"""Adjustment of p-values for many tests."""

from types import EllipsisType
from typing import Literal, TypeAlias

import jax
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    as_arrays,
    choice,
    is_traced,
    namespace,
    precision_of,
)

Adjustment: TypeAlias = Literal["bonferroni", "holm", "bh", "by", "BH", "BY"]


def adjust_pvalues(
    p: ArrayLike, method: Adjustment = "bh", *, axis: int | EllipsisType | None = ...
) -> Array:
    """Adjusted p-values, as R's `p.adjust`. A NaN stays NaN and is not counted as a test.

    Args:
        p: Of any shape.
        method: `"bonferroni"` or `"holm"` control the family-wise error rate. `"bh"` (Benjamini and
            Hochberg) or, under any dependence, `"by"` (Benjamini and Yekutieli) control the false
            discovery rate.
        axis: The axis along which each family lies. `None` makes the whole array one family. It is
            needed unless `p` has a single axis of tests: `fit.pvalue` also holds the intercepts.
    """
    name = method.lower() if isinstance(method, str) else method
    choice("method", name, ("bonferroni", "holm", "bh", "by"))
    (p,) = as_arrays(p=p)
    if axis is ... and sum(size > 1 for size in p.shape) > 1:
        raise ValueError(
            f"p has shape {p.shape}, so say which tests form a family. Pass axis=0 to adjust each "
            "coefficient across the models, or axis=None for one family of them all."
        )
    xp = namespace(p)
    if not is_traced(p) and np.any((np.asarray(p) < 0) | (np.asarray(p) > 1)):
        raise ValueError("p must hold probabilities between 0 and 1. For log_pvalue, take np.exp.")
    p = p.astype(precision_of(p))
    if axis is None or axis is ...:
        return _adjust(p.ravel(), name).reshape(p.shape)
    return xp.moveaxis(_adjust(xp.moveaxis(p, axis, -1), name), -1, axis)


def _adjust(p: Array, method: str) -> Array:
    """In the caller's own library, as NumPy sorts many times faster than XLA does on a CPU."""
    xp = namespace(p)
    valid = (p >= 0) & (p <= 1)
    tests = valid.sum(-1, keepdims=True).astype(p.dtype)
    adjusted = xp.where(valid, p, 1) * tests
    if method != "bonferroni" and p.size:
        order = xp.argsort(xp.where(valid, p, 2), -1)
        ranked = xp.take_along_axis(xp.where(valid, p, 1), order, -1)
        rank = xp.broadcast_to(xp.arange(1, p.shape[-1] + 1, dtype=p.dtype), p.shape)
        if method == "holm":
            ranked = _running_max(ranked * (tests - rank + 1))
        else:
            if method == "by":
                ranked = ranked * xp.where(rank <= tests, 1 / rank, 0).sum(-1, keepdims=True)
            scaled = xp.where(rank <= tests, ranked * tests / rank, 1)
            ranked = -_running_max(-scaled[..., ::-1])[..., ::-1]
        adjusted = xp.take_along_axis(ranked, xp.argsort(order, -1), -1)
    return xp.where(valid, xp.minimum(adjusted, 1), xp.nan)


def _running_max(values: Array) -> Array:
    if namespace(values) is np:
        return np.maximum.accumulate(values, -1)
    return jax.lax.cummax(jax.numpy.asarray(values), values.ndim - 1)
