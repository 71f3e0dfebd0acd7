"""Which engine runs a tile function on arrays in host memory.

Work starts on NumPy, and a program is compiled once the work that it has been given would have paid
for the compiling. No rule that cannot see later calls does better than twice the best in hindsight.
Work is counted and never timed, so that a script gives the same bits each time it runs.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from hatrix._execution.hardware import on_cpu
from hatrix._execution.options import choice
from hatrix._execution.sources import Spec

# Seconds, fitted to `bench/engines.py`. Operators are not counted, so these stand for them too.
CALL = 4e-6  # what NumPy loses to compiled code in each counted call,
ELEMENT = 1.4e-9  # in each number that such a call makes or that a model reads of its data,
BYTE = 5e-10  # and in each genotype or entry of a mask
LAUNCH = 3e-5  # what a compiled call loses to NumPy,
HANDED = 2e-10  # and in each number of an earlier result that it is handed
COMPILE = 0.07  # what compiling takes for any program,
COMPILE_CALL = 4.5e-3  # and for each counted call,
MOST_CALLS = 250  # of which those past this many are the repeats of a loop
SOLVER = 1.05  # the least for a solver, whose branches NumPy seldom enters


def forced_engine() -> str | None:
    """`"numpy"` or `"jax"`, where hatrix has no choice."""
    name = os.environ.get("HATRIX_ENGINE")
    if name:
        choice("HATRIX_ENGINE", name, ("numpy", "jax"))
    return name or (None if on_cpu() else "jax")


class _Held(threading.local):
    arrays: Any = None


held = _Held()


@contextlib.contextmanager
def held_to_numpy(arrays: Any = np) -> Iterator[None]:
    """For a caller that has chosen the engine itself: tiles run on `arrays`, in this thread."""
    earlier, held.arrays = held.arrays, arrays
    try:
        yield
    finally:
        held.arrays = earlier


def needs_autodiff[Function: Callable](function: Function) -> Function:
    """Mark a tile function that only the JAX engine can run."""
    function.needs_autodiff = True  # type: ignore[attr-defined]
    return function


def compiles_in[Function: Callable](seconds: float) -> Callable[[Function], Function]:
    """Mark a tile function that takes another time to compile than its calls would suggest."""

    def mark(function: Function) -> Function:
        function.compiles_in = seconds  # type: ignore[attr-defined]
        return function

    return mark


class Meter:
    """NumPy, with a count of the calls made to it and of the numbers that they make."""

    def __init__(self) -> None:
        self.calls = self.elements = 0

    def __getattr__(self, name: str) -> Any:
        function = getattr(np, name)
        if not callable(function) or isinstance(function, type):
            return function

        def counted(*arguments: Any, **options: Any) -> Any:
            result = function(*arguments, **options)
            self.calls += 1
            if isinstance(result, np.ndarray) and result.base is None:
                self.elements += result.size
            return result

        setattr(self, name, counted)
        return counted


@dataclasses.dataclass
class Account:
    """What one program would have saved so far, and what it would cost to compile."""

    per_tile: float = 0.0
    per_model: float = 0.0
    price: float | None = None
    saved: float = 0.0

    def assess(
        self, meter: Meter, models: int, inputs: Sequence[tuple[Spec, int]], least: float
    ) -> None:
        """From a tile of so many `models`, each with so many numbers of each input."""
        self.per_tile = max(CALL * meter.calls - LAUNCH, 0)
        self.per_model = ELEMENT * meter.elements / models + sum(
            numbers * (ELEMENT if spec.real else BYTE if spec.dtype.itemsize == 1 else -HANDED)
            for spec, numbers in inputs
        )
        self.price = max(least, COMPILE + COMPILE_CALL * min(meter.calls, MOST_CALLS))

    def charge(self, tiles: int, models: int) -> bool:
        """Add a call's work, and say whether to compile now."""
        self.saved += tiles * self.per_tile + models * self.per_model
        return self.price is not None and self.saved >= self.price


@functools.lru_cache(maxsize=1 << 14)
def account(program: Hashable) -> Account:
    return Account()
