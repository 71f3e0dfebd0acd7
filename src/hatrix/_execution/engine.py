"""One body of numerical code, two engines.

A tile function computes with `xp`, which is NumPy or `jax.numpy`, and with `ops`, the few
primitives that differ between them. Its arithmetic is always float64. `precision()` is that of
the user's data, which decides only what counts as rounding noise.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution import on_jax, on_numpy


class _Current(threading.local):
    xp: Any = jnp
    ops: Any = on_jax
    precision = np.dtype(np.float64)


_current = _Current()


class _Arrays:
    def __getattribute__(self, name: str) -> Any:
        return getattr(_current.xp, name)


class _Primitives:
    def __getattribute__(self, name: str) -> Any:
        return getattr(_current.ops, name)


if TYPE_CHECKING:
    import jax.numpy as xp

    from hatrix._execution import on_jax as ops
else:
    xp, ops = _Arrays(), _Primitives()


def precision() -> np.dtype:
    """The dtype in which the data of the running call were stored: float32 or float64."""
    return _current.precision


@contextlib.contextmanager
def _using(**settings: Any) -> Iterator[None]:
    earlier = {name: getattr(_current, name) for name in settings}
    vars(_current).update(settings)
    try:
        yield
    finally:
        vars(_current).update(earlier)


def stored_as(dtype: np.dtype) -> contextlib.AbstractContextManager:
    return _using(precision=dtype)


@contextlib.contextmanager
def numpy_engine(arrays: Any = np) -> Iterator[None]:
    """Tile functions make and discard NaN freely, as they may under JAX."""
    with _using(xp=arrays, ops=on_numpy), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def jax_engine() -> Iterator[None]:
    """The caller's settings are for the caller's own code."""
    with (
        _using(xp=jnp, ops=on_jax),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
