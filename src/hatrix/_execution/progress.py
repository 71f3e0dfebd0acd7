"""A progress bar for work that turns out to be long."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

DELAY = 2.0  # seconds of work before a bar appears

_drawing = threading.Lock()  # held while a bar is shown, so that nested work draws no second one


@contextlib.contextmanager
def progress_bar(total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, which any thread may call. The bar needs the `progress` extra."""
    start, lock = time.monotonic(), threading.Lock()
    done, bar = 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        with lock:
            done += count
            if bar is not None:
                bar.update(count)
            elif time.monotonic() - start > DELAY and _can_draw() and _drawing.acquire(False):
                from tqdm import tqdm

                bar = tqdm(total=total, initial=done, unit=f" {unit}", unit_scale=True, leave=False)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
            _drawing.release()


def _can_draw() -> bool:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return watched and find_spec("tqdm") is not None
