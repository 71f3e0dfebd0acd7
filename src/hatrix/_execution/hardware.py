"""Every choice that depends on the machine."""

import os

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
