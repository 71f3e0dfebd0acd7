"""Work spread over Python threads, which run side by side while JAX and NumPy compute."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

thread_pool = ThreadPoolExecutor(
    1024, thread_name_prefix="hatrix"
)  # starts threads as it needs them


def for_each[Item](work: Callable[[Item, int], None], items: Iterable[Item], workers: int) -> None:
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
