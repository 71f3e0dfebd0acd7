"""The tile loop for arrays in host memory: on a thread for each core, and on either engine."""

import functools
import math
import threading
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
    keep_temporaries,
    make_room_for_a_program,
    on_cpu,
    require_memory,
    tile_options,
)
from hatrix._execution.ledger import SOLVER, Meter, account, forced_engine, held
from hatrix._execution.operands import Operand
from hatrix._execution.progress import progress_bar
from hatrix._execution.sources import ALIGNMENT, Models, Source, Spec, aligned_empty
from hatrix._execution.threads import for_each, thread_pool
from hatrix._execution.tiles import Tile, call_tile, loop_tiles


@functools.lru_cache(maxsize=96)
def _compile(
    tile: Tile,
    tree: Any,
    specs: tuple[Spec, ...],
    size: int,
    depth: int,
    stored: np.dtype,
    device: Any,
) -> tuple[Callable, Any, list[bool]]:
    """The program for up to `depth` tiles, the shapes of its results, and which specs it reads."""

    def program(steps: Any, *arguments: Any) -> Any:
        def one(start: Any) -> Any:
            def read() -> Any:
                given = zip(specs, arguments, strict=True)
                return jax.tree.unflatten(tree, [spec.read(a, start, size) for spec, a in given])

            return call_tile(tile, read, size, stored)

        return one(0) if depth == 1 else loop_tiles(one, size * depth, size, steps)

    def build() -> tuple[Callable, Any, list[bool]]:
        where = jax.sharding.make_single_device_sharding(device)
        with jax_engine(), jax.default_device(device):
            steps = jax.ShapeDtypeStruct((), np.int32, sharding=where)
            lowered = jax.jit(program).lower(steps, *(spec.abstract(where) for spec in specs))
            compiled = lowered.compile(tile_options(size))
        read = [bool(jax.tree.leaves(given)) for given in compiled.input_shardings[0][1:]]
        return compiled, lowered.out_info, read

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
        leaves = [(leaf, each) for each in operands for leaf in jax.tree.leaves(each.value)]
        self.depth, self.sources = 1, [Source(*pair, batch, self.size) for pair in leaves]
        in_place = only is None and not any(source.copied for source in self.sources)
        if in_place and on_cpu() and self.count > self.size * max(5, 2 * cores()):
            # A call costs 0.25 ms with cold caches. With the loop over tiles inside the program,
            # calls can be four times as long, and tiles small enough for a core's own cache.
            size = max(self.size // 4, min(self.size, 8))
            self.size, self.depth = size, 4 * self.size // size
            self.sources = [Source(*pair, batch, size, self.depth) for pair in leaves]
        specs = tuple(source.spec for source in self.sources)
        self.program = tile, self.tree, specs, self.size, self.depth, stored

    def run(self, engine: str | None = None, at_least: int = 1) -> Any:
        """On the given `engine`, or the one that pays. NumPy's tiles hold `at_least` so many."""
        tiles = -(-self.count // self.limit)
        if held.arrays is not None:
            if self.tile.needs_autodiff or not self.count:
                raise NotImplementedError("Only the JAX engine can run this.")
            return self._collect(lambda i, _: self._on_numpy(i, self.limit, held.arrays), tiles, 1)
        engine = engine or forced_engine()
        if engine == "jax" or self.tile.needs_autodiff:
            return self._on_jax()
        if not self.count:
            return self._no_models()
        keep_temporaries()
        tiles = min(tiles, -(-self.count // at_least))
        size = -(-self.count // (tiles + -tiles % cores() if tiles > 1 else 1))
        parts, ledger = -(-self.count // size), account(self.program)
        if engine == "numpy":
            return self._collect(lambda i, _: self._on_numpy(i, size), parts, cores())

        @functools.cache
        def metered() -> Any:
            found = self._on_numpy(0, size, meter := Meter())
            least = getattr(self.tile.function, "compiles_in", 0) or SOLVER * self.tile.lazy
            ledger.assess(meter, size, [(s.spec, s.numbers) for s in self.sources], least)
            return found

        def compute(i: int, _: int) -> Any:
            return metered() if new and i == 0 else self._on_numpy(i, size)

        # A new program's first tile shows what compiling would save. A few do not wait for that.
        new = ledger.price is None
        waits = not new or tiles > 8
        if new and waits:
            metered()
        if waits and ledger.charge(tiles, self.count):
            return self._on_jax()
        results = self._collect(compute, parts, cores())
        if not waits:
            ledger.charge(tiles, self.count)
        return results

    def _part(self, i: int, size: int) -> Models:
        part = slice(i * size, min((i + 1) * size, self.count))
        return part if self.only is None else self.only[part]

    def _on_numpy(self, i: int, size: int, arrays: Any = np) -> tuple[Models, Any]:
        models = self._part(i, size)
        return models, self._numpy_tile([s.for_numpy(models) for s in self.sources], arrays)

    def _numpy_tile(self, leaves: list[Any], arrays: Any = np) -> Any:
        with numpy_engine(arrays):
            values = jax.tree.unflatten(self.tree, leaves)
            return jax.tree.map(lambda a: store(a, self.stored), self.tile(lambda: values))

    def _no_models(self) -> Any:
        """Empty results, whose shapes and dtypes one model of zeros shows."""
        parts = (source.for_numpy(slice(0, 0)) for source in self.sources)
        one = [a if len(a) else np.zeros((1, *a.shape[1:]), a.dtype) for a in parts]
        return self._allocate(self._numpy_tile(one))

    def _calls(self) -> tuple[int, Callable[[int], Models]]:
        """How many calls of the compiled program there are, and the models of each."""
        if self.depth == 1:
            return -(-self.count // self.size), lambda i: self._part(i, self.size)
        # Both ends are copied, as no aligned view holds them. The cores share the rest equally.
        end = min(self.size, ALIGNMENT)
        tiles = (self.count - 2 * end) // self.size
        calls = min(tiles, -(-tiles // (self.depth * cores())) * cores())

        def models(i: int) -> Models:
            start, stop = (end + self.size * (tiles * k // calls) for k in (i, i + 1))
            return slice(start, stop) if i < calls else np.r_[:end, start : self.count]

        return calls + 1, models

    def _on_jax(self) -> Any:
        calls, models_of = self._calls()
        devices = host_workers(calls)
        compiled = [_compile(*self.program, device) for device in devices]
        _, like, read = compiled[0]
        if not calls:
            return self._allocate(like)
        buffers: list[dict[int, np.ndarray]] = [{} for _ in devices]
        common = {i: s.for_jax(slice(1), {}) for i, s in enumerate(self.sources) if s.shared}
        shared = dict.fromkeys(devices, common)
        if not on_cpu():
            with jax.enable_x64(True), jax.core.eval_context():
                shared = {device: jax.device_put(common, device) for device in shared}
        unread = {i: s.spec.blank() for i, s in enumerate(self.sources) if not read[i]}

        def compute(call: int, worker: int) -> tuple[Models, Any]:
            models, ready = models_of(call), shared[devices[worker]] | unread
            arguments = [
                ready[i] if i in ready else source.for_jax(models, buffers[worker])
                for i, source in enumerate(self.sources)
            ]
            steps = np.int32(-(-_length(models) // self.size))
            with jax.enable_x64(True), jax.disable_jit(False):
                return models, compiled[worker][0](steps, *arguments)

        with explain_out_of_memory():
            return self._collect(compute, calls, len(devices))

    def _allocate(self, like: Any) -> Any:
        """Room for all the results, whose rows are `like` these."""
        row = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in jax.tree.leaves(like))
        what = f"The results for {self.count:,} models"
        require_memory(self.count * row, what, "Work on slices of the batch.")
        return jax.tree.map(lambda a: aligned_empty((self.count, *a.shape[1:]), a.dtype), like)

    def _collect(self, compute: Callable, parts: int, workers: int) -> Any:
        """All results, from `compute(part, worker)`, which gives some models and theirs."""
        results, lock = self.results, threading.Lock()

        def work(part: int, worker: int) -> None:
            nonlocal results
            models, found = compute(part, worker)
            with lock:
                results = self._allocate(found) if results is None else results
            for output, own in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                output[models] = np.asarray(own)[: _length(models)]
            advance(_length(models))

        with progress_bar(self.count, "models") as advance:
            for_each(work, range(parts), min(workers, parts))
        return results


def _length(models: Models) -> int:
    return models.stop - models.start if isinstance(models, slice) else len(models)
