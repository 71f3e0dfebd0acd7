"""Work spread over Python threads, which run side by side while JAX and NumPy compute."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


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

    if workers <= 1:
        return drain(0)
    with ThreadPoolExecutor(workers - 1, thread_name_prefix="hatrix") as pool:
        others = [pool.submit(drain, worker) for worker in range(1, workers)]
        drain(0)
        for other in others:
            other.result()
