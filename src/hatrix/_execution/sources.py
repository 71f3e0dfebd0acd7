"""Reads an array in host memory tile by tile.

Copying a whole array into JAX costs more than fitting it, and JAX reads host memory in place only
from an aligned address. So a tile is handed over as a view that starts a few elements early or, to
cast or broadcast it, as a copy in a small buffer that its thread keeps.
"""

import dataclasses
import functools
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
    """One argument of a compiled program, with its axes in the `order` in which they are stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...]
    real: bool
    spare: int
    """With these extra elements, the argument is a flat array and the first model's offset."""

    def abstract(self, where: Any) -> Any:
        if not self.spare:
            return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=where)
        flat = jax.ShapeDtypeStruct(
            (math.prod(self.shape) + self.spare,), self.dtype, sharding=where
        )
        return flat, jax.ShapeDtypeStruct((), np.int32, sharding=where)

    def blank(self) -> Any:
        """An argument for a program that does not read it. It takes no memory."""
        return jax.tree.map(
            lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), self.abstract(None)
        )

    def read(self, argument: Any, start: Any, size: int) -> Array:
        """`size` models from `start`, as a tile function reads them."""
        if self.spare:
            (flat, offset), core = argument, self.shape[1:]
            tile = _window(flat, offset + start * math.prod(core), size * math.prod(core))
            return read_leaf(tile.reshape(size, *core), self.real)
        tile = argument.transpose(np.argsort(self.order))
        return read_leaf(_window(tile, start, size) if len(tile) > size else tile, self.real)


_window = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)


class Source:
    """One leaf of an operand, for calls of up to `depth` tiles of `size` models."""

    def __init__(
        self, leaf: Any, operand: Operand, batch: tuple[int, ...], size: int, depth: int = 1
    ) -> None:
        self.size, self.batch = size, batch
        if isinstance(leaf, Gathered) and batch != (1,):
            self.array: Any = leaf
            self.shared, self.flat, self.copied = False, True, True
            self.numbers = math.prod(leaf.shape[1:])
            dtype = DOUBLE if operand.real and leaf.dtype not in _CAST_BY_XLA else leaf.dtype
            shape = (size * depth, *leaf.shape[1:])
            self.spec = Spec(shape, dtype, tuple(range(len(shape))), operand.real, 0)
            return
        self.array = array = np.asarray(leaf)
        own, core = array.shape[: operand.ndim], array.shape[operand.ndim :]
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
        shape = (1 if self.shared else size * depth, *core)
        self.numbers = 0 if self.shared else math.prod(core)
        dtype = DOUBLE if operand.real and array.dtype not in _CAST_BY_XLA else array.dtype
        large = not self.shared and math.prod(shape) >= IN_PLACE
        usable = self.flat and dtype == array.dtype and array.flags.c_contiguous
        self.copied = large and not (usable and math.prod(shape) < 1 << 30)
        # hatrix's own results are aligned, and so is each whole tile of them.
        in_place = large and not self.copied and (operand.real or dtype.itemsize == 1 or depth > 1)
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
        """An argument of the compiled program. A short tile is filled with the first model."""
        if not self.spec.spare:
            return self._tile(models, buffers)
        if isinstance(models, slice) and (models.stop - models.start) % self.size == 0:
            flat, first = self.array.reshape(-1), models.start * self.numbers
            length = math.prod(self.spec.shape) + self.spec.spare
            start = min(first, flat.size - length)
            start -= (flat.ctypes.data // flat.itemsize + start) % self.spec.spare
            if start >= 0 and models.stop * self.numbers <= start + length:
                return flat[start : start + length], np.int32(first - start)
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
        if not self.shared and filled % self.size:
            rest = slice(filled, filled + -filled % self.size)
            buffer[(*before, rest)] = part[(*before, slice(1))]
        return buffer
