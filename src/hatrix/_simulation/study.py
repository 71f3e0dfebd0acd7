"""A whole simulation study, from one replicate."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions.draws import read_reps, read_seed
from hatrix._execution import choice, count, is_traced, progress_bar, require_memory
from hatrix._simulation.averages import Tally
from hatrix._simulation.conditions import Conditions, read_conditions, trace_cells
from hatrix._simulation.performance import from_tallies, tally_outcomes
from hatrix._simulation.program import Program
from hatrix._simulation.tasks import Runner, Study, check_executor, run_tiles


def simulate(
    replicate: Callable,
    reps: int | range,
    seed: Any = 0,
    batch_size: int | None = None,
    *,
    conditions: Conditions | None = None,
    reduce: str | None = None,
    devices: Sequence[Any] | None = None,
    executor: Any = None,
) -> Any:
    """Run `replicate(key)` many times, in tiles on every core, and stack what it returns.

    Replicate i gets the key `jax.random.fold_in(jax.random.key(seed), i)`, under every condition.
    Ctrl-C ends the study with a warning, and returns the replicates that were finished.

    Args:
        replicate: A JAX function of a key and the conditions, which returns a pytree of arrays.
            It computes in JAX's precision: float32 unless x64 is on.
        reps: How many replicates, or a `range` of them.
        seed: An integer or a JAX key.
        batch_size: Replicates in a tile. By default a tile fits the cache.
        conditions: Values for keyword arguments of `replicate`, of which every combination is run.
            Floats share compiled code. Any other value, such as an integer, is compiled in.
        reduce: `"mean"` gives a `Measure` for each array. `"performance"` gives a `Performance`,
            for a replicate that returns a dict of arguments of `performance`. Neither stacks.
        devices: The local devices to use. By default, every accelerator or else the CPU.
        executor: A `concurrent.futures.Executor` that runs the tiles.

    Returns:
        NumPy arrays `(reps, *conditions, ...)`, or JAX arrays if the study is being transformed.

    Examples:
        >>> import hatrix as hx
        >>> hx.simulate(lambda key: hx.normal(key, 10).mean(), 1000).shape
        (1000,)
    """
    if not callable(replicate):
        raise TypeError(f"replicate must be a function of a key, but got {replicate!r}.")
    numbers, words, grid = read_reps(reps), read_seed(seed), read_conditions(conditions)
    batch_size = None if batch_size is None else count("batch_size", batch_size)
    if reduce is not None:
        choice("reduce", reduce, tuple(_SUMMARIES))
    _check_placement(devices, executor)
    cells = trace_cells(replicate, grid)
    if not any(program.is_random for program, _ in cells):
        warnings.warn(
            "replicate does not use its key, so all replicates are equal. Draw with jax.random or "
            "hx.normal: NumPy's generators run only once, while it is traced.",
            stacklevel=2,
        )
    shape = tuple(map(len, grid.values()))
    if reduce is None:
        nbytes = len(numbers) * sum(program.result_bytes for program, _ in cells)
        remedy = 'Pass reduce="mean" or "performance", return less, or run ranges of replicates.'
        require_memory(nbytes, f"The results of {len(numbers):,} replicates", remedy)
    for program, _ in cells:
        size = min(batch_size or 1, len(numbers))
        remedy = "Lower batch_size, or make the replicate smaller."
        require_memory(size * program.largest, f"A tile of {size:,}", remedy, on_device=True)

    if is_traced(words, [(program.constants, values) for program, values in cells]):
        if reduce is not None or devices is not None or executor is not None:
            raise TypeError("Under jit, vmap or grad, leave out reduce, devices and executor.")
        return _traced(cells, numbers, words, batch_size, shape)

    study = Study(replicate, grid, np.asarray(words), _SUMMARIES.get(reduce or ""))
    results = _Tallied(len(cells)) if reduce else _Stacked(cells, len(numbers))
    tiles = run_tiles(Runner(study, cells, devices), numbers, batch_size, executor)
    try:
        with contextlib.closing(tiles), progress_bar(len(numbers) * len(cells), "reps") as advance:
            for cell, size, tile in tiles:
                results.add(cell, size, tile)
                advance(size)
    except KeyboardInterrupt:
        if not results.finished:
            raise
        warnings.warn(
            f"Interrupted after {results.finished:,} of {len(numbers):,} replicates. The rest are "
            f"reps={numbers[results.finished :]}.",
            stacklevel=2,
        )
    found = results.collect(shape)
    if reduce == "performance":
        return from_tallies(found, grid)
    return jax.tree.map(Tally.average, found) if reduce else found


_SUMMARIES: dict[str, Callable] = {
    "mean": functools.partial(jax.tree.map, Tally.of),
    "performance": tally_outcomes,
}


def _check_placement(devices: Any, executor: Any) -> None:
    if executor is not None:
        check_executor(executor)
        if devices is not None:
            raise ValueError("An executor's workers use their own devices. Leave out devices.")
    elif devices is not None:
        local = jax.local_devices
        known = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
        if not known or not devices or any(d not in local(backend=d.platform) for d in devices):
            raise ValueError(f"devices must be a list like jax.local_devices(), but got {devices}.")


def _common_leaves(cells: list[tuple[Program, tuple]]) -> list[tuple[tuple[int, ...], Any]]:
    """The shape of each result, and a dtype that holds it under every condition."""
    alike = zip(*(jax.tree.leaves(program.shapes) for program, _ in cells), strict=True)
    return [(each[0].shape, np.result_type(*{a.dtype for a in each})) for each in alike]


class _Stacked:
    def __init__(self, cells: list[tuple[Program, tuple]], reps: int) -> None:
        self.tree, self.done = jax.tree.structure(cells[0][0].shapes), [0] * len(cells)
        self.arrays = [
            np.empty((len(cells), reps, *s), dtype) for s, dtype in _common_leaves(cells)
        ]

    @property
    def finished(self) -> int:
        return min(self.done)

    def add(self, cell: int, size: int, parts: list[np.ndarray]) -> None:
        for array, part in zip(self.arrays, parts, strict=True):
            array[cell, self.done[cell] : self.done[cell] + size] = part
        self.done[cell] += size

    def collect(self, grid: tuple[int, ...]) -> Any:
        arrays = [_reps_first(a, grid, np)[: self.finished] for a in self.arrays]
        return jax.tree.unflatten(self.tree, arrays)


class _Tallied:
    def __init__(self, cells: int) -> None:
        self.cells: list[tuple[int, Any]] = [(0, None)] * cells

    @property
    def finished(self) -> int:
        return min(done for done, _ in self.cells)

    def add(self, cell: int, size: int, tallies: Any) -> None:
        done, earlier = self.cells[cell]
        merged = jax.tree.map(Tally.__add__, earlier, tallies) if done else tallies
        self.cells[cell] = done + size, merged

    def collect(self, grid: tuple[int, ...]) -> Any:
        return jax.tree.map(functools.partial(Tally.stack, grid), *(t for _, t in self.cells))


def _reps_first(array: Any, grid: tuple[int, ...], xp: Any) -> Any:
    """`(reps, *grid, ...)` from `(cells, reps, ...)`."""
    return xp.moveaxis(array.reshape(grid + array.shape[1:]), len(grid), 0)


def _traced(
    cells: list[tuple[Program, tuple]],
    reps: range,
    seed: Any,
    batch_size: int | None,
    grid: tuple[int, ...],
) -> Any:
    """The study as part of the caller's JAX program."""

    def run(program: Program, numbers: tuple) -> list[jax.Array]:
        # Equal tiles need one trace, where a remainder would need a second.
        tiles = math.ceil(len(reps) / (batch_size or program.fitting))
        size = math.ceil(len(reps) / tiles)
        last = np.uint32(len(reps) - 1)
        indices = np.uint32(reps.start) + jnp.minimum(lax.iota(jnp.uint32, tiles * size), last)
        one = functools.partial(program.code, program.constants, seed, numbers=numbers)
        return [a[: len(reps)] for a in lax.map(one, indices, batch_size=size)]

    alike = zip(*(run(*cell) for cell in cells), strict=True)
    arrays = [_reps_first(jnp.stack(each), grid, jnp) for each in alike]
    return jax.tree.unflatten(jax.tree.structure(cells[0][0].shapes), arrays)
