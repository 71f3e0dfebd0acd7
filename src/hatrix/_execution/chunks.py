"""The tile loop for arrays in host memory.

Copying a whole array into JAX costs more than fitting it, and JAX reads host memory in place only
from an aligned address. So each thread hands over one tile at a time: as a view that starts a few
elements early or, to cast or broadcast it, as a copy in a small buffer of its own. Only the tile's
shape is ever compiled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from hatrix._execution.hardware import (
    explain_out_of_memory,
    host_workers,
    on_cpu,
    require_memory,
    tile_options,
)
from hatrix._execution.operands import Operand, pick
from hatrix._execution.progress import progress_bar
from hatrix._execution.threads import compile_for_threads, for_each
from hatrix._execution.tiles import call_tile

ALIGNMENT = 64  # bytes; JAX reads host memory without a copy only at this alignment
IN_PLACE = 1 << 16  # elements in a tile, from which on it pays to avoid its copy


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < 4096:
        return np.empty(shape, dtype)
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % ALIGNMENT
    return raw[skip : skip + nbytes].view(dtype).reshape(shape)


class _Spec(NamedTuple):
    """One argument of a compiled tile, with its axes in the `order` in which they are stored."""

    shape: tuple[int, ...]
    dtype: np.dtype
    order: tuple[int, ...]
    spare: int = 0
    """With these extra elements, the argument is a flat array and the tile's offset in it."""

    def abstract(self, where: Any) -> Any:
        if not self.spare:
            return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=where)
        flat = jax.ShapeDtypeStruct(
            (math.prod(self.shape) + self.spare,), self.dtype, sharding=where
        )
        return flat, jax.ShapeDtypeStruct((), np.int32, sharding=where)

    def upright(self, argument: Any) -> jax.Array:
        if not self.spare:
            return argument.transpose(np.argsort(self.order))
        flat, offset = argument
        size = math.prod(self.shape)
        tile = lax.dynamic_slice_in_dim(flat, offset, size, allow_negative_indices=False)
        return tile.reshape(self.shape)


class _Source:
    """One leaf of an operand, read tile by tile."""

    def __init__(self, leaf: Any, operand: Operand, batch: tuple[int, ...], size: int) -> None:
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
        dtype = np.dtype(operand.dtype or array.dtype)
        in_place = operand.dtype is not None and dtype == array.dtype and array.flags.c_contiguous
        in_place &= self.flat and not self.shared and IN_PLACE <= math.prod(shape) < 1 << 30
        spare = ALIGNMENT // dtype.itemsize if in_place else 0
        self.spec = _Spec(tuple(shape[axis] for axis in order), dtype, order, spare)

    def read(self, models: slice | np.ndarray, buffers: dict[int, np.ndarray]) -> Any:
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

    def _tile(self, models: slice | np.ndarray, buffers: dict[int, np.ndarray]) -> np.ndarray:
        shape, dtype, order, spare = self.spec
        if self.shared or self.flat:
            part = self.array if self.shared else self.array[models]
        else:
            index = np.arange(models.start, models.stop) if isinstance(models, slice) else models
            part = pick(self.array, index, self.batch, np)
        part = part.transpose(order)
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


class _Program(NamedTuple):
    call: Callable
    shapes: list[Any]
    tree: Any


# A program holds up to 400 of the 65,530 memory maps that Linux allows, past which XLA crashes.
@functools.lru_cache(maxsize=128)
def _compile(
    function: Callable, tree: Any, specs: tuple[_Spec, ...], size: int, x64: bool, device: Any
) -> _Program:
    def tile(*arguments: Any) -> Any:
        def read() -> Any:
            return jax.tree.unflatten(tree, map(_Spec.upright, specs, arguments))

        return call_tile(function, read, size)

    where = jax.sharding.make_single_device_sharding(device)
    shapes = [spec.abstract(where) for spec in specs]

    def build() -> _Program:
        with jax.enable_x64(x64):
            lowered = jax.jit(tile).lower(*shapes)
            compiled = compile_for_threads(lowered, tile_options(size))
        return _Program(compiled, *jax.tree.flatten(lowered.out_info))

    # A fresh thread knows nothing of the caller's mesh or transformations.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(build).result()


def _tile_size(count: int, limit: int) -> int:
    """A power of two, so that a new batch size seldom compiles anything.

    A moderate batch is cut into several tiles, to keep the cores busy and the last tile's padding
    small, but not so many that their calls cost more than that saves.
    """
    wanted = min(limit, max(count // 2, limit // 4, 1)) if on_cpu() else limit
    return min(1 << wanted.bit_length() - 1, 1 << max(count - 1, 0).bit_length())


def map_chunks(
    function: Callable,
    operands: Sequence[Operand],
    batch: tuple[int, ...],
    limit: int,
    only: np.ndarray | None = None,
    results: Any = None,
) -> Any:
    """Apply a function to tiles of at most `limit` models. Results have one flat batch axis.

    Given `only` and earlier `results`, recompute just those models, in place.
    """
    count = math.prod(batch) if only is None else len(only)
    size = _tile_size(count, limit)
    sources = [
        _Source(leaf, operand, batch, size)
        for operand in operands
        for leaf in jax.tree.leaves(operand.value)
    ]
    specs = tuple(source.spec for source in sources)
    x64 = any(spec.dtype.itemsize == 8 for spec in specs)
    tree = jax.tree.structure([operand.value for operand in operands])
    starts = range(0, count, size)
    devices = host_workers(len(starts))
    compiled = [_compile(function, tree, specs, size, x64, device) for device in devices]

    _, shapes, out_tree = compiled[0]
    if results is None:
        nbytes = count * sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in shapes)
        require_memory(nbytes, f"The results for {count:,} models", "Work on slices of the batch.")
        outputs = [aligned_empty((count, *a.shape[1:]), a.dtype) for a in shapes]
    else:
        outputs = jax.tree.leaves(results)

    buffers: list[dict[int, np.ndarray]] = [{} for _ in devices]
    common = {i: source.read(slice(1), {}) for i, source in enumerate(sources) if source.shared}
    with jax.enable_x64(x64), jax.core.eval_context():
        shared = {d: common if on_cpu() else jax.device_put(common, d) for d in set(devices)}

    def work(start: int, worker: int) -> None:
        stop = min(start + size, count)
        models = slice(start, stop) if only is None else only[start:stop]
        tile = [
            shared[devices[worker]][i] if source.shared else source.read(models, buffers[worker])
            for i, source in enumerate(sources)
        ]
        with jax.enable_x64(x64):
            parts = jax.tree.leaves(compiled[worker].call(*tile))
        for output, part in zip(outputs, parts, strict=True):
            output[models] = np.asarray(part)[: stop - start]
        advance(stop - start)

    with progress_bar(count, "models") as advance, explain_out_of_memory():
        for_each(work, starts, len(devices))
    return jax.tree.unflatten(out_tree, outputs)
