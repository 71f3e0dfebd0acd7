"""What every batched result shares: indexing, and attributes that are computed when asked for."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._execution.boundary import Array, is_traced, namespace


class lazy:
    """A property that is computed once. A NumPy value is read-only, as it is handed out again."""

    def __init__(self, compute: Callable[[Any], Array]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, _: type | None = None) -> Array:
        if owner is None:
            return self
        value = self.compute(owner)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
            value = value[()]
        if not is_traced(value):
            owner.__dict__[self.compute.__name__] = value
        return value


def index_batch(tree: Any, batch: tuple[int, ...], key: Any) -> Any:
    """Index the batch axes of every leaf. What all models share stays shared."""
    key = key if isinstance(key, tuple) else (key,)
    if is_traced(key):
        tree = jax.tree.map(jax.numpy.asarray, tree)
        shape = jax.numpy.zeros(batch, bool)[key].shape
    else:  # NumPy also checks the bounds, which JAX does not
        shape = np.broadcast_to(False, batch)[key].shape

    def index(leaf: Array) -> Array:
        xp, core = namespace(leaf), leaf.shape[len(batch) :]
        if math.prod(leaf.shape[: len(batch)]) == 1 < math.prod(batch):
            return leaf.reshape((1,) * len(shape) + core)
        parts = (np.asarray(part) if isinstance(part, list) else part for part in key)
        return xp.asarray(xp.broadcast_to(leaf, batch + core)[(*parts, *[slice(None)] * len(core))])

    return jax.tree.map(index, tree)
