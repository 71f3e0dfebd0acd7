"""Arrays whose leading axes index models, and how those axes broadcast."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution.boundary import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A pytree of arrays whose first `ndim` axes are batch axes, each of full length or 1.

    With a `dtype`, the arrays are cast to it tile by tile as they are read.
    """

    value: Any
    ndim: int = dataclasses.field(default=0, metadata={"static": True})
    dtype: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def batch(self) -> tuple[int, ...]:
        shapes = {leaf.shape[: self.ndim] for leaf in jax.tree.leaves(self.value)}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    def map(self, function: Callable[[Array], Array], ndim: int | None = None) -> "Operand":
        value = jax.tree.map(function, self.value)
        return Operand(value, self.ndim if ndim is None else ndim, self.dtype)

    def aligned(self, ndim: int) -> "Operand":
        """The same operand with leading axes of length 1, up to `ndim` batch axes."""
        extra = (None,) * (ndim - self.ndim)
        return self.map(lambda leaf: leaf[extra], ndim) if extra else self

    def on_device(self) -> "Operand":
        """The same operand as JAX arrays, cast."""
        return self.map(lambda leaf: jnp.asarray(leaf, self.dtype))

    def on_host(self) -> "Operand":
        """The same operand as NumPy arrays, in the precision that JAX's rules would give it."""
        if self.dtype is not None:
            return self.map(np.asarray)
        return self.map(lambda leaf: np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)))


ABSENT = Operand(None)


def data(array: Array, core_ndim: int, dtype: Any = None) -> Operand:
    """An array, or None, whose last `core_ndim` axes belong to one model."""
    return Operand(array, 0 if array is None else array.ndim - core_ndim, dtype)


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


def model_bytes(operands: Sequence[Operand]) -> int:
    """The input that one model does not share with the rest of its batch."""
    return sum(
        math.prod(leaf.shape[operand.ndim :]) * np.dtype(operand.dtype or leaf.dtype).itemsize
        for operand in operands
        for leaf in jax.tree.leaves(operand.value)
        if math.prod(leaf.shape[: operand.ndim]) != 1
    )


def pick(leaf: Array, index: Array, batch: tuple[int, ...], xp: Any) -> Array:
    """The models at flat positions `index` of an aligned leaf, without broadcasting all of it."""
    position = xp.unravel_index(index, batch)
    return leaf[tuple(0 if size == 1 else i for i, size in zip(position, leaf.shape, strict=False))]
