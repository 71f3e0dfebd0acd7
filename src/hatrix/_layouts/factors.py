"""Labels that divide each model's rows into clusters, or into the levels of an absorbed factor."""

from typing import Any, NamedTuple

import jax
import numpy as np

from hatrix._execution import (
    Array,
    ArrayLike,
    Operand,
    broadcast_batches,
    data,
    is_traced,
    namespace,
    ops,
    xp,
)
from hatrix._kernel import trailing
from hatrix._layouts.labels import encode
from hatrix._layouts.problem import Problem, per_row


class Factor(NamedTuple):
    """`codes (..., n)` below `size`, of which no model has more than `most` different ones.

    A traced label that is NaN has the code −1.
    """

    codes: Operand
    size: int
    most: int

    @property
    def fixed(self) -> np.ndarray | None:
        """`(n,)`: the codes, if they are known now and the same for every model."""
        codes = self.codes.value
        return None if is_traced(codes) or codes.size != codes.shape[-1] else np.ravel(codes)

    def compact(self) -> "Factor":
        """With codes that each model counts from 0."""
        if self.most == self.size:
            return self
        return Factor(self.codes.map(renumber), self.most, self.most)

    def within(self, groups: Array) -> "Factor":
        """For models that each have the rows of one of `groups (n,)`, and perhaps one more row."""
        codes = self.fixed
        if codes is None or is_traced(groups):
            return self
        cells = np.unique(groups.astype(np.int64) * self.size + codes)
        return self._replace(most=min(self.most, int(np.bincount(cells // self.size).max()) + 1))

    def in_windows(self, window: int) -> "Factor":
        """For models that each have consecutive rows, and perhaps rows with the code 0."""
        codes, most = self.fixed, min(self.most + 1, window)
        if codes is not None:
            runs = np.cumsum(np.diff(codes, prepend=codes[0]) != 0)
            most = min(most, int(np.max(runs[window - 1 :] - runs[: len(runs) - window + 1])) + 2)
        return self._replace(most=most)


def read_factor(labels: ArrayLike, problem: Problem, name: str) -> Factor:
    n, traced = problem.shape[0], is_traced(labels)
    if traced:
        codes: Array = jax.lax.stop_gradient(jax.numpy.asarray(labels))
    else:
        distinct, codes = encode(labels, name)
    if codes.ndim == 0:
        raise ValueError(f"{name} must hold a label for each row, but got {labels!r}.")
    if codes.shape == (0,) and n == 1:  # no rows: one that is not in use stands in for them
        return Factor(data(np.zeros(1, np.int32), 1), 1, 1)
    codes, batch = per_row(codes, n, name), problem.batch
    if broadcast_batches(models=batch, **{name: codes.shape[:-1]}) != batch:
        raise ValueError(f"{name} has batch axes {codes.shape[:-1]}, but the models have {batch}.")
    if traced:
        return Factor(data(jax.numpy.where(codes == codes, renumber(codes), -1), 1), n, n)
    most = len(distinct) if codes.ndim == 1 else int(renumber(codes).max(initial=0)) + 1
    return Factor(data(codes.astype(np.int32), 1), len(distinct), most)


def is_several(labels: Any) -> bool:
    """Whether this is a list or tuple of label arrays, and not itself one."""
    first: Any = labels[0] if isinstance(labels, list | tuple) and labels else None
    return isinstance(first, list | tuple | range) or np.ndim(first) > 0


def each_of(labels: Any, name: str) -> dict[str, Any]:
    """The label arrays in an argument, by the names that messages give them."""
    several = is_several(labels)
    return {f"{name}[{i}]": a for i, a in enumerate(labels)} if several else {name: labels}


def renumber(*labels: Array) -> Array:
    """`(..., n)`: codes from 0 for each model's own combinations of labels."""
    arrays = namespace(labels)
    keys = arrays.stack(arrays.broadcast_arrays(*labels))
    order = arrays.lexsort(keys, axis=-1)
    ordered = arrays.take_along_axis(keys, order[None], -1)
    before = arrays.concatenate([ordered[..., :1], ordered[..., :-1]], -1)
    runs = arrays.cumsum((ordered != before).any(0), -1, dtype=np.int32)
    return arrays.take_along_axis(runs, arrays.argsort(order, -1), -1)


def crossed(one: Factor, two: Factor) -> Factor:
    """The cells in which two factors meet."""
    a, b = one.codes.value, two.codes.value
    if is_traced(a, b):
        return Factor(data(renumber(a, b), 1), a.shape[-1], a.shape[-1])
    cells, codes = encode(a.astype(np.int64) * two.size + b, "cells")
    return Factor(data(codes.astype(np.int32), 1), len(cells), min(len(cells), a.shape[-1]))


class Levels(NamedTuple):
    """A factor inside a tile function: `codes (b, m)` below `size`. Its b may be 1."""

    codes: Array
    size: int

    @staticmethod
    def of(codes: Array, count: int, most: int) -> "Levels":
        """With no more levels than one model can have."""
        most, codes = min(most, codes.shape[-1]), codes * (codes > 0)
        return Levels(codes, count) if count <= most else Levels(renumber(codes), most)

    def sums(self, values: Array) -> Array:
        """`(b, size, ...)` from `values (b, m, ...)`."""
        return ops.level_sums(values, self.codes, self.size)

    def at_rows(self, values: Array) -> Array:
        """`(b, m)` from `values (b, size)`."""
        return ops.level_values(values, self.codes)


def by_level(codes: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The rows of each level, as tables `(levels, size)` of like sizes that are padded with −1."""
    sizes, order = np.bincount(codes, minlength=count), np.argsort(codes, kind="stable")
    starts, tables = np.cumsum(sizes) - sizes, []
    even = sizes.max() * count <= 2 * len(codes)
    kinds = np.zeros(count) if even else np.ceil(np.log2(np.maximum(sizes, 1)))
    for kind in np.unique(kinds):
        members = np.flatnonzero(kinds == kind)
        within = np.arange(sizes[members].max())
        rows = order.take(starts[members, None] + within, mode="clip")
        tables.append(np.where(within < sizes[members, None], rows, -1).astype(np.int32))
    return tuple(tables)


def pick(values: Array, index: Array) -> Array:
    """`(b, k, ...)`: each model's `values (b, n, ...)` at its `index (b, k)`."""
    if len(index) == 1:
        return xp.take(values, index[0], 1, mode="wrap")
    return xp.take_along_axis(values, trailing(index, values.ndim), 1)
