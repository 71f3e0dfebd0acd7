"""Reads an array in host memory tile by tile.

Copying a whole array into JAX costs more than fitting it, and JAX reads host memory in place only
from an aligned address. So a tile is handed over as a view that starts a few elements early or, to
cast or broadcast it, as a copy in a small buffer that its thread keeps.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from hatrix._execution.arrays import Array
from hatrix._execution.dtypes import DOUBLE
from hatrix._execution.operands import Operand, pick, read_leaf

ALIGNMENT = 64  # bytes; JAX reads host memory without a copy only at this alignment
IN_PLACE = 1 << 16  # elements in a tile, from which on it pays to avoid its copy
_CAST_BY_XLA = {np.dtype(name) for name in ("float32", "complex64", "int8", "uint8")}

Models = slice | np.ndarray


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < 4096:
        return np.empty(shape, dtype)
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Gathered:
    """An array with one batch axis, whose entries `fill(i, out)` writes only as they are read."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Callable[[int, np.ndarray], None]

    def __getitem__(self, models: Models) -> np.ndarray:
        index = range(self.shape[0])[models] if isinstance(models, slice) else models
        part = aligned_empty((len(index), *self.shape[1:]), self.dtype)
        for i, out in zip(index, part, strict=True):
            self.fill(i, out)
        return part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[: self.shape[0]]


class Spec(NamedTuple):
    """One argument of a compiled tile, with its axes in the `order` in which they are stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...]
    real: bool
    spare: int
    """With these extra elements, the argument is a flat array and the tile's offset in it."""

    def abstract(self, where: Any) -> Any:
        if not self.spare:
            return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=where)
        flat = jax.ShapeDtypeStruct(
            (math.prod(self.shape) + self.spare,), self.dtype, sharding=where
        )
        return flat, jax.ShapeDtypeStruct((), np.int32, sharding=where)

    def upright(self, argument: Any) -> Array:
        if not self.spare:
            return read_leaf(argument.transpose(np.argsort(self.order)), self.real)
        flat, offset = argument
        size = math.prod(self.shape)
        tile = lax.dynamic_slice_in_dim(flat, offset, size, allow_negative_indices=False)
        return read_leaf(tile.reshape(self.shape), self.real)


class Source:
    """One leaf of an operand, for tiles of `size` models."""

    def __init__(self, leaf: Any, operand: Operand, batch: tuple[int, ...], size: int) -> None:
        if isinstance(leaf, Gathered) and batch != (1,):
            self.array: Any = leaf
            self.shared, self.flat, self.numbers = False, True, math.prod(leaf.shape[1:])
            dtype = DOUBLE if operand.real and leaf.dtype not in _CAST_BY_XLA else leaf.dtype
            shape = (size, *leaf.shape[1:])
            self.spec = Spec(shape, dtype, tuple(range(len(shape))), operand.real, 0)
            return
        array = np.asarray(leaf)
        own, core = array.shape[: operand.ndim], array.shape[operand.ndim :]
        self.batch, self.array = batch, array
        self.shared = math.prod(own) == 1
        self.flat = self.shared or (
            own == batch and (array.flags.c_contiguous or sum(n > 1 for n in own) == 1)
        )
        order = tuple(range(1 + len(core)))
        if self.flat:
            self.array = array = array.reshape(math.prod(own), *core)
            if not array.flags.c_contiguous and all(array.strides):
                # NumPy transposes slowly, so copy in memory order and leave the rest to XLA.
                order = tuple(sorted(order, key=lambda axis: -abs(array.strides[axis])))
        shape = (1 if self.shared else size, *core)
        self.numbers = 0 if self.shared else math.prod(core)
        dtype = DOUBLE if operand.real and array.dtype not in _CAST_BY_XLA else array.dtype
        in_place = (
            (operand.real or dtype.itemsize == 1)
            and dtype == array.dtype
            and array.flags.c_contiguous
        )
        in_place &= self.flat and not self.shared and IN_PLACE <= math.prod(shape) < 1 << 30
        spare = ALIGNMENT // dtype.itemsize if in_place else 0
        self.spec = Spec(tuple(shape[axis] for axis in order), dtype, order, operand.real, spare)

    def _part(self, models: Models) -> np.ndarray:
        if self.shared or self.flat:
            return self.array if self.shared else self.array[models]
        index = np.arange(models.start, models.stop) if isinstance(models, slice) else models
        return np.asarray(pick(self.array, index, self.batch, np))

    def for_numpy(self, models: Models) -> Array:
        part = np.asarray(read_leaf(self._part(models), self.spec.real)).view()
        part.flags.writeable = False  # so that a `+=` in a tile function cannot reach users' data
        return part

    def for_jax(self, models: Models, buffers: dict[int, np.ndarray]) -> Any:
        """An argument of the compiled tile. A short one is filled with its first model."""
        if not self.spec.spare:
            return self._tile(models, buffers)
        length = math.prod(self.spec.shape) + self.spec.spare
        if isinstance(models, slice):
            flat, first = self.array.reshape(-1), models.start * self.array[0].size
            offset = (flat.ctypes.data // flat.itemsize + first) % self.spec.spare
            if 0 <= first - offset <= flat.size - length:
                return flat[first - offset :][:length], np.int32(offset)
        self._tile(models, buffers)
        return buffers[id(self)], np.int32(0)

    def _tile(self, models: Models, buffers: dict[int, np.ndarray]) -> np.ndarray:
        shape, dtype, order, _, spare = self.spec
        part = self._part(models).transpose(order)
        usable = part.shape == shape and part.dtype == dtype and part.flags.c_contiguous
        if usable and not spare and (part.nbytes < 1 << 16 or part.ctypes.data % ALIGNMENT == 0):
            return part
        if id(self) not in buffers:
            buffers[id(self)] = aligned_empty((math.prod(shape) + spare,), dtype)
        buffer = buffers[id(self)][: math.prod(shape)].reshape(shape)
        before = (slice(None),) * order.index(0)
        filled = part.shape[len(before)]
        buffer[(*before, slice(filled))] = part
        if filled < shape[len(before)]:
            buffer[(*before, slice(filled, None))] = part[(*before, slice(1))]
        return buffer
