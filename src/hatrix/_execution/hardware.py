"""Every choice that depends on the machine."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cores() -> int:
    """The processor cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def tile_bytes() -> int:
    """How much input to work on at a time.

    On a CPU a tile and its temporaries should stay in the last-level cache: 8 MB timed best
    of 2 to 16. An accelerator needs enough models to fill it.
    """
    return 8 << 20 if on_cpu() else 256 << 20


def tile_options(models: int) -> dict[str, Any]:
    """Compiler options for a tile that has a thread of its own."""
    options: dict[str, Any] = {}
    if models > 1:  # XLA would split each small loop over the cores, which costs a third more
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if models <= 256 and jax.__version_info__ < (0, 11):  # half the compile time, and as fast
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def require_memory(nbytes: int, what: str, remedy: str, *, on_device: bool = False) -> None:
    """Refuse, before any work starts, something that cannot be held."""
    if on_device and not on_cpu():
        limit = jax.local_devices()[0].memory_stats()["bytes_limit"] * jax.device_count()
    elif hasattr(os, "sysconf"):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
    else:
        return  # Windows does not overcommit, so the allocation itself fails at once.
    if nbytes > limit:
        raise MemoryError(
            f"{what} would take {nbytes / 1e9:,.1f} GB, and there are {limit / 1e9:,.1f} GB of "
            f"memory. {remedy}"
        )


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
    chosen = jax.default_device.value
    devices = jax.local_devices() if chosen is None or isinstance(chosen, str) else [chosen]
    threads = max(cores() + 1, len(devices)) if on_cpu() else 2 * len(devices)
    return [devices[i % len(devices)] for i in range(max(1, min(tiles, threads)))]
