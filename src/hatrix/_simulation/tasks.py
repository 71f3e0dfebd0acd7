"""Cuts a study into tiles, and runs them on threads, devices or an executor, in order."""

import collections
import contextlib
import dataclasses
import heapq
import itertools
import threading
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from typing import Any

import jax
import numpy as np

from hatrix._execution import cores, on_cpu, thread_pool
from hatrix._execution.ledger import forced_engine
from hatrix._simulation.conditions import Cell, Grid, trace_cells
from hatrix._simulation.pieces import joined, once_each
from hatrix._simulation.program import Program, x64_enabled

_TASKS = 256  # that an executor has in hand, and into which a study of moderate size is cut
_TASK_BYTES = 4 << 20
_TASK_TILES = 256
_ROUND_TILES = 64  # of one condition, which bounds the work that an interruption loses


@dataclasses.dataclass(frozen=True)
class Study:
    """All that a worker must know. `summarise` is applied to each tile's results, if given."""

    replicate: Callable
    grid: Grid
    seed: np.ndarray
    summarise: Callable | None
    whole: tuple[bool, ...] = ()
    """For each cell, whether its replicate is compiled whole, or else runs in pieces."""
    x64: bool = dataclasses.field(default_factory=x64_enabled)
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def seed_number(self) -> int:
        return int(self.seed[0]) << 32 | int(self.seed[1])


@dataclasses.dataclass(frozen=True, order=True)
class Task:
    """Replicates from `start` to `stop` under one condition, in tiles of `size`.

    Compiled code takes `width` replicates at a time.
    """

    start: int
    cell: int
    stop: int
    size: int
    width: int


def choose_engines(
    cells: list[Cell], reps: int, earlier: Sequence[bool] | None
) -> tuple[bool, ...]:
    """`Study.whole`, for a study with `reps` replicates to run. An `earlier` choice is kept."""
    engine = forced_engine()
    if engine is None and earlier is not None:
        return tuple(earlier)
    whole = {
        program: engine == "jax"
        or (engine is None and program.repays_compiling(reps, count))
        or not program.pieces.rehearsals
        for program, count in collections.Counter(cell.program for cell in cells).items()
    }
    return tuple(whole[cell.program] for cell in cells)


class Runner:
    """Runs tasks in this process, on each device in turn."""

    def __init__(
        self, study: Study, cells: list[Cell], devices: Sequence[Any] | None = None
    ) -> None:
        self.study, self.cells = study, cells
        # Simulated CPU devices share the cores that threads use already.
        self.devices = devices or jax.local_devices()[: 1 if on_cpu() else None]
        self._turns, self._lock = itertools.cycle(self.devices), threading.Lock()
        self._on_device = once_each(Program.on_device, None)

    def __call__(self, task: Task) -> list[Any]:
        starts = range(task.start, task.stop, task.size)
        with jax.enable_x64(self.study.x64), jax.disable_jit(False):
            return [self._tile(task, start) for start in starts]

    def _tile(self, task: Task, start: int) -> Any:
        program, numbers = self.cells[task.cell]
        count, seed = min(task.size, task.stop - start), self.study.seed
        with self._lock:
            device = next(self._turns)
        if self.study.whole[task.cell]:
            compiled = self._on_device(program, task.width, device)
            firsts = range(start, start + count, task.width)
            parts = joined((compiled(seed, np.uint32(first), numbers) for first in firsts), count)
        else:
            shared = [*program.constants, seed], numbers
            parts = program.pieces.run(*shared, range(start, start + count), task.width, device)
        if self.study.summarise is None:
            return parts
        return self.study.summarise(self.cells[0].program.unflatten(parts))


_runners: dict[str, Runner] = {}  # in a worker, for the latest studies
_registry = threading.Lock()


def _run_task(study: Study, task: Task) -> list[Any]:
    with _registry, jax.enable_x64(study.x64):
        if study.name not in _runners:
            for name in list(_runners)[:-3]:
                del _runners[name]
            _runners[study.name] = Runner(study, trace_cells(study.replicate, study.grid))
        runner = _runners[study.name]
    return runner(task)


def check_executor(executor: Any) -> None:
    if not hasattr(executor, "submit"):
        raise TypeError(f"executor must be a concurrent.futures.Executor, but got {executor!r}.")
    context = getattr(executor, "_mp_context", None)
    if context is not None and context.get_start_method() == "fork":
        raise ValueError(
            "executor forks its workers, in which JAX can hang. Create it with "
            'mp_context=multiprocessing.get_context("spawn").'
        )


def run_rounds(
    runner: Runner, reps: range, finished: int, batch_size: int | None, executor: Executor | None
) -> Generator[tuple[int, list[list[Any]]], None, None]:
    """Run all but the first `finished` replicates. Yields how many are done, and the new tiles.

    A round holds the same replicates under every condition, as a list of tiles for each cell.
    """
    sizes = [
        batch_size or cell.program.tile_size(len(reps), whole)
        for cell, whole in zip(runner.cells, runner.study.whole, strict=True)
    ]
    # Sizes are all equal, or all powers of two, so each divides the largest.
    stride = min(max(sizes), _ROUND_TILES * min(sizes))
    sizes, rest = [min(size, stride) for size in sizes], reps[finished:]

    def tasks(cell: int, size: int) -> Iterator[Task]:
        tiles = 1
        if executor is not None:
            tiles = min(len(rest) * len(sizes) // (size * _TASKS), _TASK_TILES)
            if runner.study.summarise is None:
                each = size * runner.cells[cell].program.result_bytes
                tiles = min(tiles, _TASK_BYTES // (each + 1))
        step = size * max(tiles, 1)
        width = runner.cells[cell].program.width(len(reps))
        if batch_size:  # heeded, unless that would pad a short study at length
            width = min(batch_size, max(width, len(reps)))
        width = min(width, size)
        return (Task(at, cell, min(at + step, rest.stop), size, width) for at in rest[::step])

    pending = heapq.merge(*itertools.starmap(tasks, enumerate(sizes)))
    if executor is None:
        done = _on_threads(runner, pending)
    else:
        study = runner.study
        done = _in_order(lambda task: executor.submit(_run_task, study, task), pending, _TASKS)
    waiting = [collections.deque[Any]() for _ in sizes]
    with contextlib.closing(done):
        while finished < len(reps):
            length, found = min(stride, len(reps) - finished), []
            for queue, size in zip(waiting, sizes, strict=True):
                while len(queue) * size < length:
                    task, tiles = next(done)
                    waiting[task.cell].extend(tiles)
                found.append([queue.popleft() for _ in range(0, length, size)])
            finished += length
            yield finished, found


def _on_threads(runner: Runner, tasks: Iterable[Task]) -> Generator[tuple[Task, Any], None, None]:
    """Run tasks in hatrix's pool, of which a study uses a few threads. None outlives the study."""
    workers = max(cores() + 1 if on_cpu() else 0, 2 * len(runner.devices))
    turns, stop = threading.Semaphore(workers), threading.Event()
    latest = collections.deque[Future](maxlen=2 * workers)

    def run(task: Task) -> list[Any]:
        with turns:
            return [] if stop.is_set() else runner(task)

    def submit(task: Task) -> Future:
        latest.append(thread_pool.submit(run, task))
        return latest[-1]

    try:
        yield from _in_order(submit, tasks, 2 * workers)
    finally:
        stop.set()
        wait([future for future in latest if not future.cancelled()])


def _in_order(
    submit: Callable, tasks: Iterable[Task], ahead: int
) -> Generator[tuple[Task, Any], None, None]:
    """Like `Executor.map`, but with a bounded number of tasks submitted at a time."""
    tasks, queue = iter(tasks), collections.deque[tuple[Task, Any]]()
    try:
        while True:
            for task in itertools.islice(tasks, ahead - len(queue)):
                queue.append((task, submit(task)))
            if not queue:
                return
            yield queue[0][0], queue[0][1].result()
            queue.popleft()
    finally:
        for _, future in queue:
            future.cancel()
