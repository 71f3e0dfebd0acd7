"""How the kernel reads rows. Everything it needs from them is a sum or a maximum."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from hatrix._execution import Array, ops, xp
from hatrix._kernel.columns import trailing

CACHED = 1 << 19  # numbers that NumPy reads at a time: few for the cache, but many for each call


def has_few_pairs(X: Array) -> bool:
    """Whether the products of all pairs of a design's columns take at most 64 MB."""
    return X.shape[1] * X.shape[2] ** 2 * 4 <= 64 << 20


class Block(NamedTuple):
    """`X (b, m, p)`, `y (b, m)` and `weights (b, m)` or None. Any b may be 1, for shared rows."""

    X: Array
    y: Array
    weights: Array | None
    constant: Array | None = None
    """What stands for a column of ones, in rows that summarize others. Only the careful solver
    reads such rows."""

    @property
    def models(self) -> int:
        return np.broadcast_shapes(*(a.shape[:1] for a in self if a is not None))[0]

    def kept(self, values: Array) -> Array:
        """Values of shape `(b, m, ...)`, with zeros for the rows of weight 0."""
        if self.weights is None:
            return values
        return xp.where(trailing(self.weights != 0, values.ndim), values, 0)

    def weighted(self, values: Array) -> Array:
        """Values that are already `kept`, times the weights."""
        if self.weights is None or self.weights.dtype == bool:
            return values
        return trailing(self.weights, values.ndim) * values

    def ones(self) -> Array:
        """The constant column, `kept`."""
        plain = xp.ones((1, self.y.shape[1]), self.y.dtype)
        return self.kept(plain if self.constant is None else self.constant)

    @property
    def row_weights(self) -> Array:
        """`(b, m)`: the weights as numbers."""
        return self.weighted(self.ones())

    def origin(self) -> tuple[Array, Array]:
        """`(p, b)` and `(b,)`: a point among the rows in use, or zeros. A shared X has one for all.

        A column that is constant equals it exactly.
        """
        X, y = self.X, self.y
        if self.weights is None:
            return _near_the_mean(X).T, _near_the_mean(y)
        used = self.weights != 0
        if len(X) < len(used):
            return _first(X, xp.isfinite(X).all(-1)).T, _first(y, used)
        return _first(X, used).T, _first(y, used)


def _near_the_mean(values: Array) -> Array:
    """The mean of four rows. About one row alone, squares are twice as large, and at times ten."""
    if values.shape[1] < 4:
        return values[:, 0]
    a, b, c, d = (values[:, i] / 4 for i in range(4))
    return ops.once((a + b) + (c + d))


def _first(values: Array, used: Array) -> Array:
    index = trailing(xp.argmax(used, 1), values.ndim)
    return xp.where(
        trailing(xp.any(used, 1), values.ndim), xp.take_along_axis(values, index, 1), 0
    )[:, 0]


def read_block(
    X: Any, y: Any, weights: Any = None, offset: Any = None, *, omit: bool = False
) -> Block:
    """The rows as the kernel sees them. With `omit`, an incomplete row gets weight 0."""
    y = xp.zeros_like(X[:1, :, 0]) if y is None else y
    y = y if offset is None else y - offset
    if not omit:
        return Block(X, y, weights)
    complete = ops.fold("logical_and", ~xp.isnan(X), -1) & ~xp.isnan(y)
    if weights is None or weights.dtype == bool:
        return Block(X, y, complete if weights is None else complete & weights)
    return Block(X, y, xp.where(complete & ~xp.isnan(weights), weights, 0))


def row_failures(block: Block) -> tuple[Array, Array]:
    """`(b, m)` each: the rows in use with a value that is not finite, or with an invalid weight."""
    finite = ops.fold("logical_and", xp.isfinite(block.X), -1) & xp.isfinite(block.y)
    weights = block.weighted(block.ones())
    return ~finite & (weights != 0), ~xp.isfinite(weights) | (weights < 0)


class Rows(Protocol):
    """The rows of b models.

    `function(block, *parameters)` reduces a block's rows. Its parameters and results have the
    model axis last.
    """

    @property
    def span(self) -> int:
        """The most rows that are summed in one run."""

    def origin(self) -> tuple[Array, Array]: ...

    def sum(self, function: Callable, *parameters: Any) -> Any: ...

    def max(self, function: Callable, *parameters: Any) -> Any: ...


class DenseRows:
    """Models whose rows are all in one block, which is read anew for each pass."""

    def __init__(self, read: Callable[[], Block], span: int) -> None:
        self.read, self.span = read, span

    def origin(self) -> tuple[Array, Array]:
        return self.read().origin()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        block = self.read()
        step = max(1, CACHED // math.prod(block.X.shape[1:]))
        # A shared design is copied for each model only where its pairs of columns are too many.
        designs = len(block.X) if has_few_pairs(block.X) else block.models
        if ops.FUSES or designs <= step + step // 2:
            return _for_each_model(function, block, parameters)

        def part(own: slice) -> Any:
            rows = Block._make(a if a is None or len(a) == 1 else a[own] for a in block)
            given = jax.tree.map(lambda a: a if a.shape[-1] == 1 else a[..., own], parameters)
            return _for_each_model(function, rows, given)

        parts = [part(slice(start, start + step)) for start in range(0, designs, step)]
        return jax.tree.map(lambda *each: xp.concatenate(each, -1), *parts)

    max = sum


def _for_each_model(function: Callable, block: Block, parameters: Any) -> Any:
    models = block.models

    def each(a: Array) -> Array:
        return a if a.shape[-1] == models else xp.broadcast_to(a, (*a.shape[:-1], models))

    return jax.tree.map(each, function(block, *parameters))


class TallRows:
    """Models with many rows, summed `span` at a time, so that rounding does not pile up."""

    def __init__(self, block: Block, omit: bool, span: int) -> None:
        self.block, self.omit, self.span = block, omit, span
        self.length = block.X.shape[1]

    def _read(self, step: Any) -> Block:
        """The last run overlaps the one before it, and gives those rows no weight."""
        start = xp.minimum(step * self.span, self.length - self.span)
        X, y, weights, _ = jax.tree.map(lambda a: ops.window_at(a, start, self.span, 1), self.block)
        if self.length % self.span:
            new = (start + xp.arange(self.span) >= step * self.span)[None]
            weights = new if weights is None else xp.where(new, weights, xp.zeros_like(weights))
        return read_block(X, y, weights, omit=self.omit)

    def origin(self) -> tuple[Array, Array]:
        return read_block(*self.block[:3], omit=self.omit).origin()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, xp.add)

    def max(self, function: Callable, *parameters: Any) -> Any:
        return self._reduce(function, parameters, xp.maximum)

    def _reduce(self, function: Callable, parameters: Any, merge: Callable) -> Any:
        def part(step: Any) -> Any:
            return DenseRows(lambda: self._read(step), self.span).sum(function, *parameters)

        return ops.accumulate(part, np.int32(-(-self.length // self.span)), merge, self.block)
