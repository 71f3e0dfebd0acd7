"""The primitives of the JAX engine. `on_numpy` has the same names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from hatrix._execution.arrays import Array
from hatrix._execution.hardware import on_cpu
from hatrix._execution.sharding import partitions, vary_like

FUSES = True
"""Whether a chain of elementwise steps runs as one loop, so that writing a product out pays."""

UNROLLED = 11
"""Up to this many columns, loops over columns are written out; past it a matrix product wins."""

stop_gradient = lax.stop_gradient
scan: Callable[..., Any] = lax.scan
while_loop: Callable[..., Any] = lax.while_loop
fori_loop: Callable[..., Any] = lax.fori_loop


def over_columns(step: Callable, start: Any, columns: Any) -> Any:
    """`scan`, for a short step on small matrices. On a GPU, a loop doubles its kernels."""
    short = len(jax.tree.leaves(columns)[0]) <= 16
    return lax.scan(step, start, columns, unroll=1 if on_cpu() else short or 5)


def cond(
    condition: Array | np.bool_, if_true: Callable[[], Any], if_false: Callable[[], Any]
) -> Any:
    """Only one of two computations, whose results must have the same shapes."""
    return lax.cond(condition, if_true, if_false)


def shortcut(applies: Callable[[], Any], short: Callable[[], Any], usual: Callable[[], Any]) -> Any:
    """`usual()`, which `short()` equals if it `applies()`. Compiled, a branch would not pay."""
    return usual()


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def once(values: Array) -> Array:
    """The same values, computed once and not again for each element that uses them.

    XLA copies any chain of cheap operations into all its consumers, but stops at a division.
    Integers must be below 2**24.
    """
    if jnp.issubdtype(values.dtype, jnp.floating):
        return values / jnp.where(jnp.isnan(values), 2, 1).astype(values.dtype)
    return once(values.astype(jnp.float32)).astype(values.dtype)


def alike(values: Array) -> Array:
    """The same values, cut to one model's where the engine can see that all models' are equal."""
    return values


@functools.partial(jax.custom_jvp, nondiff_argnums=[1])
def _fused_sums(terms: Sequence[Array], axis: int) -> list[Array]:
    terms = list(jnp.broadcast_arrays(*terms))
    zeros = [np.zeros((), term.dtype) for term in terms]
    axis, shape = axis % terms[0].ndim, terms[0].shape

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    if on_cpu():
        return lax.reduce(terms, zeros, add, [axis])
    # On a GPU, a joint `reduce` can need more shared memory than a kernel may have, and separate
    # ones read their inputs again. Windows need none: each thread keeps its sums in registers.
    if len(terms) > 4 and shape[axis] and partitions(terms) == 1:
        run = -(-shape[axis] // -(-shape[axis] // 128))
        window = [run if i == axis else 1 for i in range(len(shape))]
        padding = [(0, -length % size) for length, size in zip(shape, window, strict=True)]
        terms = lax.reduce_window(terms, zeros, add, window, window, padding)
    return [term.sum(axis) for term in terms]


@_fused_sums.defjvp
def _(axis: int, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return _fused_sums(*primals, axis), [t.sum(axis) for t in jnp.broadcast_arrays(*tangents[0])]


def sums(terms: Sequence[Array], axis: int = -1) -> list[Array]:
    """The sum of each term, in one loop that reads their common inputs once and stores no term."""
    return _fused_sums(terms, axis)


def dots(left: Array, right: Array) -> Array:
    """The sum of the products along the last axis."""
    return sums([left * right])[0]


def fold(operation: str, values: Array, axis: int) -> Array:
    """Reduce an axis by a ufunc. Written out, a short one fuses with the steps that feed it."""
    combine = getattr(jnp, operation)
    if not 0 < values.shape[axis] <= UNROLLED:
        return combine.reduce(values, axis)
    return once(functools.reduce(combine, jnp.unstack(values, axis=axis)))


def contract(*factors: Array) -> Array:
    """`(k, b)`: the product of arrays that broadcast to `(k, q, b)`, summed over q."""
    return fold("add", functools.reduce(jnp.multiply, factors), 1)


def models_last(matrices: Array) -> Array:
    """The same small arrays `(..., b)`, stored so that a loop over the models is quick."""
    return matrices


def subtract_outer(table: Array, multiples: Array, row: Array, j: Array) -> Array:
    """`table (q, q, b)` less `multiples (q, b)` of `row (q, b)`, from its rows after the j-th.

    In column j they are subtracted from 0, times 1. The table may be overwritten.
    """
    index = jnp.arange(len(table), dtype=jnp.int32)[:, None]
    multiples = jnp.where(index > j, multiples, 0)
    own_column = (index[:, None] > j) & (index[None] == j)
    return jnp.where(own_column, -multiples[:, None], table - multiples[:, None] * row[None])


def from_quarters(a: Array, b: Array | None, c: Array | None, d: Array) -> Array:
    """The matrices [[a, b], [c, d]], with the model axis last. None stands for zeros."""
    b = jnp.zeros_like(a, shape=(len(a), *d.shape[1:])) if b is None else b
    c = jnp.zeros_like(a, shape=(len(d), *a.shape[1:])) if c is None else c
    return jnp.concatenate([jnp.concatenate([a, b], 1), jnp.concatenate([c, d], 1)])


def cross_products(X: Array, y: Array, origin: Array, weights: Array | None) -> Array:
    """`(p+2, p+2, b)`: AᵀWA for A = [X − origin, y − origin, 1], without the rows of weight 0.

    The shapes are `X (b, m, p)`, `y (b, m)`, `origin (b, p+1)` and `weights (b, m)`.
    """
    q = X.shape[-1] + 2
    ones = jnp.ones_like(y, shape=(*y.shape, 1 + -q % 4))  # whole vectors are multiplied faster
    table = jnp.concatenate([X - origin[:, None, :-1], (y - origin[:, -1:])[..., None], ones], -1)
    left: Array = table
    if weights is not None:
        table = jnp.where(weights[..., None] != 0, table, 0)
        left = table if weights.dtype == bool else weights[..., None] * table
    return einsum("bmi,bmj->ijb", left, table)[:q, :q]


def sum_over(function: Callable[[Array], Any], nodes: Array, like: Array) -> Any:
    """Σ function(node) over the first axis of `nodes`, for an elementwise function.

    Each value that the function returns has the shape of `like`.
    """

    def add(total: Any, node: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(node)), None

    nodes = jnp.asarray(nodes, like.dtype)
    zeros = jax.tree.map(lambda _: jnp.zeros_like(like), jax.eval_shape(function, nodes[0]))
    return lax.scan(add, zeros, nodes)[0]


def accumulate(
    part: Callable[[Array], Any], steps: Array | np.int32, merge: Callable, *like: Any
) -> Any:
    """`part(0)`, `part(1)`, … merged leaf by leaf. `like` are the arrays that it reads."""
    part = jax.jit(part)
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(part, steps))
    return lax.fori_loop(
        jnp.zeros_like(steps),
        steps,
        lambda i, found: jax.tree.map(merge, found, part(i)),
        vary_like(zeros, like),
    )


def row_at(values: Array, index: Array | int) -> Array:
    """`values[index]`, for an index that is in range."""
    return lax.dynamic_index_in_dim(values, index, keepdims=False, allow_negative_indices=False)


def with_row(values: Array, index: Array | int, row: Array, axis: int = 0) -> Array:
    """The values, with `row` at `index` on an axis."""
    return lax.dynamic_update_index_in_dim(jnp.asarray(values), row, index, axis)


def window_at(values: Array, start: Array | int, size: int, axis: int = 0) -> Array:
    """`size` consecutive entries of an axis."""
    return lax.dynamic_slice_in_dim(values, start, size, axis)


def windows_at(values: Array, starts: Array, size: int) -> Array:
    """`(len(starts), size, ...)`: consecutive rows from each start."""
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(values, start, size))(starts)


def segment_sum(values: Array, owners: Array, count: int, ordered: bool = False) -> Array:
    """`(count, ...)`: the sum of the rows that each owner has. Owners out of range are dropped."""
    return jax.ops.segment_sum(values, owners, count, indices_are_sorted=ordered)


def segment_max(values: Array, owners: Array, count: int, ordered: bool = False) -> Array:
    """Like `segment_sum`, for the largest of values that are not negative."""
    return jnp.maximum(jax.ops.segment_max(values, owners, count, indices_are_sorted=ordered), 0)


def leading_half(values: Array) -> Array:
    """Float64 values rounded to 26 bits, so that a product of two is exact."""
    return lax.reduce_precision(values, 11, 25)


def each_matrix(function: Callable[..., Any], *matrices: Array) -> Any:
    """Apply a function of `xp.linalg` to matrices `(b, ., .)`.

    On a CPU they go one at a time. A batched LAPACK call makes one of XLA's threads wait for the
    others, and hangs when they all do that.
    """
    if on_cpu():
        return lax.map(lambda each: function(*each), matrices)
    return function(*matrices)


def threefry(*words: Array) -> tuple[Array, Array]:
    """The Threefry cipher of two uint32 of a key and two of a counter, which broadcast."""
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*words))


def _each_model(function: Callable, values: Array, codes: Array) -> Array:
    models = max(len(values), len(codes))
    if len(codes) == 1:
        return jax.vmap(function, (0, None))(values, codes[0])
    return jax.vmap(function)(jnp.broadcast_to(values, (models, *values.shape[1:])), codes)


def level_sums(values: Array, codes: Array, count: int) -> Array:
    """`(b, count, ...)`: the sums of `values (b, m, ...)` by `codes (b, m)`. Either b may be 1."""
    return _each_model(lambda v, c: jax.ops.segment_sum(v, c, count), values, codes)


def level_maxima(values: Array, codes: Array, count: int) -> Array:
    """Like `level_sums`, for the largest of `values (b, m)` that are not negative."""
    return _each_model(lambda v, c: segment_max(v, c, count), values, codes)


def level_values(values: Array, codes: Array) -> Array:
    """`(b, m)`: the entries of `values (b, count)` at `codes (b, m)`."""
    return _each_model(lambda v, c: jnp.take(v, c, mode="clip"), values, codes)


def running_max(values: Array, axis: int) -> Array:
    """The largest value so far, along an axis."""
    return lax.cummax(jnp.asarray(values), axis)


def running_sums(values: Array, axis: int, from_end: bool = False) -> Array:
    """Cumulative sums. On a CPU, a loop over rows took two thirds of the time of `cumsum`."""
    if not on_cpu():
        return lax.cumsum(jnp.asarray(values), axis, from_end)

    def step(total: Array, row: Array) -> tuple[Array, Array]:
        return total + row, total + row

    rows = jnp.moveaxis(values, axis, 0)
    return jnp.moveaxis(scan(step, jnp.zeros_like(rows[0]), rows, reverse=from_end)[1], 0, axis)
