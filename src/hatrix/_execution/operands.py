"""Arrays whose leading axes index models, and how those axes broadcast."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution.arrays import Array, namespace
from hatrix._execution.dtypes import DOUBLE, SINGLE, is_inexact, store, widen, widest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A pytree of arrays whose first `ndim` axes are batch axes, each of full length or 1.

    `dtype` is the precision of the user's data behind them. A tile function reads floats as
    float64, and integers and booleans too if the operand is `real`.
    """

    value: Any
    ndim: int = dataclasses.field(default=0, metadata={"static": True})
    dtype: Any = dataclasses.field(default=None, metadata={"static": True})
    real: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def batch(self) -> tuple[int, ...]:
        shapes = {leaf.shape[: self.ndim] for leaf in jax.tree.leaves(self.value)}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    def map(self, function: Callable[..., Any], ndim: int | None = None) -> "Operand":
        return self.holding(jax.tree.map(function, self.value), ndim)

    def holding(self, value: Any, ndim: int | None = None) -> "Operand":
        """Another value that stems from the same data, such as a part of this one."""
        return Operand(value, self.ndim if ndim is None else ndim, self.dtype, self.real)

    def aligned(self, ndim: int) -> "Operand":
        """The same operand with leading axes of length 1, up to `ndim` batch axes."""
        extra = (None,) * (ndim - self.ndim)
        return self.map(lambda leaf: leaf[extra], ndim) if extra else self

    def widened(self) -> Any:
        """The value, as a tile function reads it."""
        return jax.tree.map(lambda leaf: read_leaf(leaf, self.real), self.value)

    def on_device(self) -> "Operand":
        """The same operand as JAX arrays, by JAX's rules."""

        def put(leaf: Array) -> Array:
            if isinstance(leaf, jax.Array):
                return leaf
            if self.real and leaf.dtype != SINGLE:
                return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(DOUBLE))
            return jnp.asarray(store(leaf, widest()) if leaf.dtype == DOUBLE else leaf)

        return self.map(put)


ABSENT = Operand(None)


def read_leaf(leaf: Array, real: bool) -> Array:
    return leaf.astype(DOUBLE) if real and not is_inexact(leaf) else widen(leaf)


def data(array: Array | None, core_ndim: int, dtype: Any = None) -> Operand:
    """An array, or None, whose last `core_ndim` axes belong to one model.

    With a `dtype` it holds real numbers of that precision, whatever its own type.
    """
    if array is None:
        return ABSENT
    return Operand(array, array.ndim - core_ndim, dtype, dtype is not None)


def common_precision(operands: Sequence[Operand]) -> np.dtype:
    """The precision of a call's results."""
    dtype = SINGLE if any(operand.dtype == SINGLE for operand in operands) else DOUBLE
    return dtype if namespace(operands) is np else jax.dtypes.canonicalize_dtype(dtype)


def batch_shape(operands: Sequence[Operand]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(operand.batch for operand in operands))


def broadcast_batches(**batches: tuple[int, ...]) -> tuple[int, ...]:
    """The common batch shape of named arguments, or an error that lists them."""
    try:
        return np.broadcast_shapes(*batches.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in batches.items())
        raise ValueError(
            f"The batch axes do not broadcast: {listed}. Make them equal, or insert axes of "
            "length 1 to fit every combination."
        ) from None


def model_bytes(operands: Sequence[Operand], shared_too: bool) -> int:
    """The input that one model does not share with the rest of its batch.

    With `shared_too`, add what it may make of the shared input: a few vectors as long as any axis
    there or, if it has a matrix of its own to multiply with, as much again.
    """
    own: list[tuple[int, ...]] = []
    shared: list[tuple[int, ...]] = []
    for operand in operands:
        for leaf in jax.tree.leaves(operand.value):
            is_shared = math.prod(leaf.shape[: operand.ndim]) == 1
            (shared if is_shared else own).append(leaf.shape[operand.ndim :])
    numbers = sum(map(math.prod, own))
    if shared_too and any(len(core) > 1 for core in own):
        numbers = 2 * (numbers + sum(map(math.prod, shared)))
    elif shared_too:
        numbers += 4 * max((size for core in own + shared for size in core), default=1)
    return 8 * numbers


def pick(leaf: Array, index: Array, batch: tuple[int, ...], xp: Any) -> Array:
    """The models at flat positions `index` of an aligned leaf, without broadcasting all of it."""
    position = xp.unravel_index(index, batch)
    return leaf[tuple(0 if size == 1 else i for i, size in zip(position, leaf.shape, strict=False))]
