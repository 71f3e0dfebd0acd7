"""The tile loop for arrays in host memory: on a thread for each core, and on either engine."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution.dtypes import store
from hatrix._execution.engine import jax_engine, numpy_engine
from hatrix._execution.hardware import (
    cores,
    explain_out_of_memory,
    host_workers,
    make_room_for_a_program,
    on_cpu,
    require_memory,
    tile_options,
)
from hatrix._execution.ledger import Meter, account, forced_engine, held
from hatrix._execution.operands import Operand
from hatrix._execution.progress import progress_bar
from hatrix._execution.sources import Models, Source, Spec, aligned_empty
from hatrix._execution.threads import for_each, thread_pool
from hatrix._execution.tiles import Tile, call_tile


@functools.lru_cache(maxsize=96)
def _compile(
    tile: Tile, tree: Any, specs: tuple[Spec, ...], size: int, stored: np.dtype, device: Any
) -> tuple[Callable, Any]:
    """The program for one tile, and the shapes of its results."""

    def program(*arguments: Any) -> Any:
        def read() -> Any:
            return jax.tree.unflatten(tree, map(Spec.upright, specs, arguments))

        return call_tile(tile, read, size, stored)

    def build() -> tuple[Callable, Any]:
        where = jax.sharding.make_single_device_sharding(device)
        with jax_engine(), jax.default_device(device):
            lowered = jax.jit(program).lower(*(spec.abstract(where) for spec in specs))
            return lowered.compile(tile_options(size)), lowered.out_info

    make_room_for_a_program()
    # Another thread knows nothing of the caller's mesh or transformations.
    return thread_pool.submit(build).result()


def _tile_size(count: int, limit: int) -> int:
    """A power of two, so that a new batch size seldom compiles anything.

    A moderate batch is cut into several tiles, to keep the cores busy and the last tile's padding
    small, but not so many that their calls cost more than that saves.
    """
    wanted = min(limit, max(count // 2, limit // 4, 1)) if on_cpu() else limit
    return min(1 << wanted.bit_length() - 1, 1 << max(count - 1, 0).bit_length())


class HostLoop:
    """Applies a function to tiles of at most `limit` models. Results have one flat batch axis.

    Given `only` and earlier `results`, it recomputes just those models, in place.
    """

    def __init__(
        self,
        tile: Tile,
        operands: Sequence[Operand],
        batch: tuple[int, ...],
        limit: int,
        stored: np.dtype,
        only: np.ndarray | None = None,
        results: Any = None,
    ) -> None:
        self.tile, self.stored, self.only, self.results = tile, stored, only, results
        self.count = math.prod(batch) if only is None else len(only)
        self.size, self.limit = _tile_size(self.count, limit), limit
        self.tree = jax.tree.structure([operand.value for operand in operands])
        self.sources = [
            Source(leaf, operand, batch, self.size)
            for operand in operands
            for leaf in jax.tree.leaves(operand.value)
        ]
        self.program = tile, self.tree, tuple(s.spec for s in self.sources), self.size, stored

    def run(self, engine: str | None = None) -> Any:
        if held.arrays is not None:
            return self._as_held()
        engine = engine or forced_engine()
        if engine == "jax" or self.tile.needs_autodiff:
            return self._on_jax()
        if not self.count:
            return self._no_models()
        tiles = -(-self.count // self.limit)
        size, ledger, first = -(-self.count // tiles), account(self.program), None
        if engine is None and ledger.price is None:
            first = self._numpy_tile(self._models(0, size), meter := Meter())
            least = getattr(self.tile.function, "compiles_in", 0)
            ledger.assess(meter, size, sum(s.numbers for s in self.sources), least)
        finished = first is not None and tiles == 1
        if engine is None and ledger.charge(tiles, self.count) and not finished:
            return self._on_jax()
        return self._on_numpy(size, first)

    def _models(self, start: int, size: int) -> Models:
        stop = min(start + size, self.count)
        return slice(start, stop) if self.only is None else self.only[start:stop]

    def _numpy_tile(self, models: Models, arrays: Any = np) -> Any:
        with numpy_engine(arrays):
            values = jax.tree.unflatten(self.tree, [s.for_numpy(models) for s in self.sources])
            return jax.tree.map(lambda a: store(a, self.stored), self.tile(lambda: values))

    def _no_models(self) -> Any:
        """Empty results, whose shapes and dtypes one model of zeros shows."""
        parts = (source.for_numpy(slice(0, 0)) for source in self.sources)
        one = [a if len(a) else np.zeros((1, *a.shape[1:]), a.dtype) for a in parts]
        with numpy_engine(np):
            like = self.tile(lambda: jax.tree.unflatten(self.tree, one))
            like = jax.tree.map(lambda a: store(a, self.stored), like)
        return self._gather(lambda *_: like, like, 1, 1)

    def _on_numpy(self, size: int, first: Any) -> Any:
        first = self._numpy_tile(self._models(0, size)) if first is None else first

        def compute(start: int, _: int) -> Any:
            return self._numpy_tile(self._models(start, size)) if start else first

        return self._gather(compute, first, size, cores())

    def _as_held(self) -> Any:
        if self.tile.needs_autodiff or not self.count:
            raise NotImplementedError("Only the JAX engine can run this.")

        def compute(start: int, _: int) -> Any:
            return self._numpy_tile(self._models(start, self.limit), held.arrays)

        first = compute(0, 0)
        return self._gather(lambda at, _: compute(at, 0) if at else first, first, self.limit, 1)

    def _on_jax(self) -> Any:
        devices = host_workers(-(-self.count // self.size))
        compiled = [_compile(*self.program, device) for device in devices]
        buffers: list[dict[int, np.ndarray]] = [{} for _ in devices]
        common = {i: s.for_jax(slice(1), {}) for i, s in enumerate(self.sources) if s.shared}
        shared = dict.fromkeys(devices, common)
        if not on_cpu():
            with jax.enable_x64(True), jax.core.eval_context():
                shared = {device: jax.device_put(common, device) for device in shared}

        def compute(start: int, worker: int) -> Any:
            models, own = self._models(start, self.size), shared[devices[worker]]
            arguments = [
                own[i] if source.shared else source.for_jax(models, buffers[worker])
                for i, source in enumerate(self.sources)
            ]
            with jax.enable_x64(True), jax.disable_jit(False):
                return compiled[worker][0](*arguments)

        with explain_out_of_memory():
            return self._gather(compute, compiled[0][1], self.size, len(devices))

    def _gather(self, compute: Callable, like: Any, size: int, workers: int) -> Any:
        """Write `compute(start, worker)` for each tile into results whose rows are `like` these."""
        shapes, tree = jax.tree.flatten(like)
        count, outputs = self.count, jax.tree.leaves(self.results)
        if self.results is None:
            nbytes = count * sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in shapes)
            what = f"The results for {count:,} models"
            require_memory(nbytes, what, "Work on slices of the batch.")
            outputs = [aligned_empty((count, *a.shape[1:]), a.dtype) for a in shapes]

        def work(start: int, worker: int) -> None:
            models, length = self._models(start, size), min(size, count - start)
            for output, part in zip(outputs, jax.tree.leaves(compute(start, worker)), strict=True):
                output[models] = np.asarray(part)[:length]
            advance(length)

        starts = range(0, count, size)
        with progress_bar(count, "models") as advance:
            for_each(work, starts, min(workers, len(starts)))
        return jax.tree.unflatten(tree, outputs)
