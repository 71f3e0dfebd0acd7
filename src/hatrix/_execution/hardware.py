"""Every choice that depends on the machine."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np


def local_devices() -> list[Any]:
    """The devices that work from host memory goes to, heeding `jax.default_device`."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


# JAX keeps a separate trace for each value of such a context.
_compiling_for_cpu = jax.make_user_context(None)


def on_cpu() -> bool:
    """Whether the work at hand is for a CPU: the program being lowered, or the default device's."""
    chosen = _compiling_for_cpu.value
    return local_devices()[0].platform == "cpu" if chosen is None else chosen


def compiling_for(*, cpu: bool) -> contextlib.AbstractContextManager:
    """Make the choices for a CPU or for an accelerator, whichever the default device is."""
    return contextlib.nullcontext() if cpu == on_cpu() else _compiling_for_cpu(cpu)


def cores() -> int:
    """The processor cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def tile_bytes(resident: int = 0) -> int:
    """How much input to work on at a time.

    On a CPU a tile and its temporaries should stay in the last-level cache: 8 MB timed best
    of 2 to 16. An accelerator needs enough models to fill it, and launches some hundred kernels
    for each tile. So its tiles grow with the input that is `resident` on it, as scratch may.
    """
    if on_cpu():
        return 8 << 20
    if not resident:
        return 256 << 20
    return int(min(max(1.5 * resident, 512 << 20), 4 << 30, device_memory() / 12))


def device_memory() -> float:
    """The bytes on one accelerator. Infinite if it does not say, or is only being compiled for."""
    statistics = local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit", float("inf"))


def tile_options(models: int) -> dict[str, Any]:
    """Compiler options for a tile that has a thread of its own."""
    # XLA would split each small loop over the cores, which costs a third more.
    return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if models > 1 else {}


@functools.cache
def keep_temporaries() -> None:
    """glibc hands freed arrays back to the system until it has seen one as large as this.

    Without that, page faults made a first call on NumPy half as long again.
    """
    np.empty(31 << 20, np.uint8)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


@functools.cache
def host_memory(root: Path = Path("/")) -> float:
    """The machine's memory, or less if this process's control group or one above it has a limit."""
    if not hasattr(os, "sysconf"):
        return float("inf")  # Windows does not overcommit, so the allocation itself fails at once.
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = [line.split(":", 2)[-1] for line in _read(root / "proc/self/cgroup").splitlines()]
    for group in map(Path, {"", *(group.lstrip("/") for group in groups)}):
        for folder in (group, *group.parents):
            for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                text = _read(root / "sys/fs/cgroup" / file).strip()
                limits += [int(text)] if text.isdigit() else []
    return min(limits)


def require_memory(nbytes: int, what: str, remedy: str, *, on_device: bool = False) -> None:
    """Refuse, before any work starts, something that cannot be held."""
    if on_device and not on_cpu():
        limit = device_memory() * jax.device_count()
    else:
        limit = host_memory() * (jax.process_count() if on_device else 1)
    if nbytes > limit:
        raise MemoryError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and there are {limit / 1e9:,.1f} GB of "
            f"memory. {remedy}"
        )


_programs = itertools.count(1)


def make_room_for_a_program() -> bool:
    """Have JAX forget its compiled code if that nears Linux's limit on memory maps.

    A program holds some 400 of them, and XLA crashes when none is left. They are counted for every
    eighth program, as counting takes milliseconds. Returns whether the code was forgotten.
    """
    if next(_programs) % 8:
        return False
    limit = _read(Path("/proc/sys/vm/max_map_count"))
    crowded = bool(limit) and _read(Path("/proc/self/maps")).count("\n") > 0.6 * int(limit)
    if crowded:
        jax.clear_caches()
    return crowded


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            "The device ran out of memory. Pass NumPy arrays, which go to it a tile at a time, use "
            "float32, or work on slices of the batch."
        ) from error


def host_workers(tiles: int) -> list[Any]:
    """The device of each thread that feeds this many tiles from host memory.

    A spare thread copies while the others wait for their results.
    """
    devices = local_devices()
    threads = max(cores() + 1, len(devices)) if on_cpu() else 2 * len(devices)
    return [devices[i % len(devices)] for i in range(max(1, min(tiles, threads)))]
