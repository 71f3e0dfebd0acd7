"""Work spread over Python threads, which run side by side while JAX and NumPy compute."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")

_lapack = threading.Lock()
thread_pool = ThreadPoolExecutor(1024, thread_name_prefix="hatrix")  # starts threads as needed


def compile_for_threads(lowered: Any, options: dict[str, Any]) -> Callable:
    """A compiled program that several threads may call at once.

    A batched LAPACK call blocks one of XLA's threads until the others have done its work, and
    hangs when they all do that. So programs that hold one take turns.
    """
    compiled = lowered.compile(options)
    if "@lapack_" not in lowered.as_text():
        return compiled

    def in_turn(*arguments: Any) -> Any:
        with _lapack:
            return jax.block_until_ready(compiled(*arguments))

    return in_turn


def for_each(work: Callable[[Item, int], None], items: Iterable[Item], workers: int) -> None:
    """Call `work(item, worker)` on every item. An error or Ctrl-C stops all after their item."""
    queue, lock, stop = iter(items), threading.Lock(), threading.Event()

    def drain(worker: int) -> None:
        try:
            while not stop.is_set():
                with lock:
                    item = next(queue, None)
                if item is None:
                    return
                work(item, worker)
        except BaseException:
            stop.set()
            raise

    others = [thread_pool.submit(drain, worker) for worker in range(1, workers)]
    try:
        drain(0)
    finally:
        # One that has not begun has nothing left to do, and may be queued behind this very call.
        errors = [other.exception() for other in others if not other.cancel()]
    for error in filter(None, errors):
        raise error
