"""How the kernel reads rows. Everything it needs from them is a sum or a maximum."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from hatrix._kernel.columns import fold


class Block(NamedTuple):
    """`X (b, m, p)`, `y (b, m)` and `weights (b, m)` or None. Any b may be 1, for shared rows."""

    X: jax.Array
    y: jax.Array
    weights: jax.Array | None
    constant: jax.Array | None = None
    """What stands for a column of ones, in rows that summarize others. Only the careful solver
    reads such rows."""

    @property
    def models(self) -> int:
        return jnp.broadcast_shapes(*(a.shape[:1] for a in self if a is not None))[0]

    def kept(self, values: jax.Array) -> jax.Array:
        """Values of shape `(b, m, ...)`, with zeros for the rows of weight 0."""
        if self.weights is None:
            return values
        return jnp.where(jnp.expand_dims(self.weights != 0, range(2, values.ndim)), values, 0)

    def weighted(self, values: jax.Array) -> jax.Array:
        """Values that are already `kept`, times the weights."""
        if self.weights is None or self.weights.dtype == bool:
            return values
        return jnp.expand_dims(self.weights, range(2, values.ndim)) * values

    def ones(self) -> jax.Array:
        """The constant column, `kept`."""
        plain = jnp.ones((1, self.y.shape[1]), self.y.dtype)
        return self.kept(plain if self.constant is None else self.constant)

    def first_row(self) -> tuple[jax.Array, jax.Array]:
        """`(p, b)` and `(b,)`: the first row in use, or zeros. A shared X gives one for all."""
        X, y = self.X, self.y
        if self.weights is None:
            return X[:, 0].T, y[:, 0]
        used = self.weights != 0
        if len(X) < len(used):
            return _first(X, jnp.isfinite(X).all(-1)).T, _first(y, used)
        return _first(X, used).T, _first(y, used)


def _first(values: jax.Array, used: jax.Array) -> jax.Array:
    rows = used.shape[1]
    index = jnp.where(used, jnp.arange(rows, dtype=jnp.int32), rows).min(1)
    index = jnp.expand_dims(index, range(1, values.ndim))
    return jnp.take_along_axis(values, index, 1, mode="fill", fill_value=0)[:, 0]


def read_block(
    X: Any, y: Any, weights: Any = None, offset: Any = None, *, omit: bool = False
) -> Block:
    """The rows as the kernel sees them. With `omit`, an incomplete row gets weight 0."""
    y = jnp.zeros_like(X[:1, :, 0]) if y is None else y
    y = y if offset is None else y - offset
    if not omit:
        return Block(X, y, weights)
    complete = fold(jnp.logical_and, ~jnp.isnan(X), -1) & ~jnp.isnan(y)
    if weights is None or weights.dtype == bool:
        return Block(X, y, complete if weights is None else complete & weights)
    return Block(X, y, jnp.where(complete & ~jnp.isnan(weights), weights, 0))


def row_failures(block: Block) -> tuple[jax.Array, jax.Array]:
    """`(b, m)` each: the rows in use with a value that is not finite, or with an invalid weight."""
    finite = fold(jnp.logical_and, jnp.isfinite(block.X), -1) & jnp.isfinite(block.y)
    weights = block.weighted(block.ones())
    return ~finite & (weights != 0), ~jnp.isfinite(weights) | (weights < 0)


class Rows(Protocol):
    """The rows of b models.

    `function(block, *parameters)` reduces a block's rows. Its parameters and results have the
    model axis last.
    """

    @property
    def span(self) -> int:
        """The most rows that are summed in one run."""

    def first_row(self) -> tuple[jax.Array, jax.Array]: ...

    def sum(self, function: Callable, *parameters: Any) -> Any: ...

    def max(self, function: Callable, *parameters: Any) -> Any: ...


class DenseRows:
    """Models whose rows are all in one block, which is read anew for each pass."""

    def __init__(self, read: Callable[[], Block], span: int) -> None:
        self.read, self.span = read, span

    def first_row(self) -> tuple[jax.Array, jax.Array]:
        return self.read().first_row()

    def sum(self, function: Callable, *parameters: Any) -> Any:
        block = self.read()
        results = function(block, *parameters)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (*a.shape[:-1], block.models)), results)

    max = sum
