"""A whole simulation study, from one replicate."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hatrix._distributions.draws import read_reps, read_seed
from hatrix._execution import choice, count, is_traced, progress_bar, require_memory
from hatrix._simulation.averages import Source
from hatrix._simulation.checkpoint import Checkpoint, identify
from hatrix._simulation.conditions import Cell, Conditions, read_conditions, trace_cells
from hatrix._simulation.gather import Stacked, Summarise, Tallied
from hatrix._simulation.means import means, tally_leaves
from hatrix._simulation.outcomes import tally_outcomes
from hatrix._simulation.performance import from_tallies
from hatrix._simulation.program import Program
from hatrix._simulation.tasks import Runner, Study, check_executor, choose_engines, run_rounds

_SUMMARIES: dict[str, Summarise] = {"mean": tally_leaves, "performance": tally_outcomes}


def simulate(
    replicate: Callable,
    reps: int | range,
    seed: int | jax.Array = 0,
    batch_size: int | None = None,
    *,
    conditions: Conditions | None = None,
    reduce: Literal["mean", "performance"] | None = None,
    devices: Sequence[Any] | None = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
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
        conditions: Values for keyword arguments of `replicate`. A dict of lists runs every
            combination. A list of dicts, or a data frame, runs those scenarios, along one axis.
            Floats share compiled code. Any other value, such as an integer, is compiled in.
        reduce: `"mean"` gives a `Measure` for each array. `"performance"` gives a `Performance`,
            for a replicate that returns a dict of arguments of `performance`, or such a dict for
            each method. Neither stacks, and both have a `table()`.
        devices: The local devices to use. By default, every accelerator or else the CPU.
        executor: A `concurrent.futures.Executor` that runs the tiles.
        checkpoint: A file in which progress is saved. The same call resumes from it, and a call
            with more `reps` extends it. A file from another study is refused.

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
    if checkpoint is not None and not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file, but got {checkpoint!r}.")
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
        if any(option is not None for option in (reduce, devices, executor, checkpoint)):
            raise TypeError(
                "Under jit, vmap or grad, leave out reduce, devices, executor and checkpoint."
            )
        return _traced(cells, numbers, words, batch_size, shape)

    study = Study(replicate, grid, np.asarray(words), _SUMMARIES.get(reduce or ""))
    results = Tallied(cells, study.summarise) if study.summarise else Stacked(cells, len(numbers))
    file = None
    if checkpoint is not None:
        file = Checkpoint(checkpoint, identify(study, cells, reduce), numbers, results)
    whole = choose_engines(cells, len(numbers) - results.finished, file.whole if file else None)
    if file is not None:
        file.whole = whole
    study = dataclasses.replace(study, whole=whole)
    _run(Runner(study, cells, devices), numbers, batch_size, executor, results, file)

    unflatten = cells[0].program.unflatten
    if isinstance(results, Stacked):
        return unflatten([_reps_first(array, shape, np) for array in results.arrays()])
    runs = ((study.seed_number, numbers[: results.finished]),)
    source = Source(results.tallies(shape), grid, runs)
    return from_tallies(source) if reduce == "performance" else means(source, unflatten)


def _run(
    runner: Runner,
    reps: range,
    batch_size: int | None,
    executor: Executor | None,
    results: Stacked | Tallied,
    file: Checkpoint | None,
) -> None:
    """Add to `results` until they hold all of `reps`, or until Ctrl-C."""
    rounds = run_rounds(runner, reps, results.finished, batch_size, executor)
    bar = progress_bar(len(reps) - results.finished, "reps")
    try:
        with contextlib.closing(rounds), bar as advance:
            for finished, tiles in rounds:
                advance(finished - results.finished)
                results.add(finished, tiles)
                if file is not None:
                    file.save_if_due()
    except KeyboardInterrupt:
        if not results.finished:
            raise
        if rest := reps[results.finished :]:
            remedy = f"The rest are reps={rest}." if file is None else "The same call resumes."
            message = f"Interrupted after {results.finished:,} of {len(reps):,} replicates."
            warnings.warn(f"{message} {remedy}", stacklevel=3)
    finally:
        if file is not None:
            file.save()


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


def _reps_first(array: Any, grid: tuple[int, ...], xp: Any) -> Any:
    """`(reps, *grid, ...)` from `(cells, reps, ...)`."""
    return xp.moveaxis(array.reshape(grid + array.shape[1:]), len(grid), 0)


def _traced(
    cells: list[Cell],
    reps: range,
    seed: Any,
    batch_size: int | None,
    grid: tuple[int, ...],
) -> Any:
    """The study as part of the caller's JAX program."""

    def run(program: Program, numbers: tuple) -> list[jax.Array]:
        # Equal tiles need one trace, where a remainder would need a second.
        tiles = math.ceil(len(reps) / (batch_size or program.most))
        size = math.ceil(len(reps) / tiles)
        last = np.uint32(len(reps) - 1)
        indices = np.uint32(reps.start) + jnp.minimum(lax.iota(jnp.uint32, tiles * size), last)
        one = functools.partial(program.code, program.constants, seed, numbers=numbers)
        return [a[: len(reps)] for a in lax.map(one, indices, batch_size=size)]

    alike = zip(*(run(*cell) for cell in cells), strict=True)
    arrays = [_reps_first(jnp.stack(each), grid, jnp) for each in alike]
    return cells[0].program.unflatten(arrays)
