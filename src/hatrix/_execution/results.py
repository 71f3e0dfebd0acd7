"""The one kind of object that every function returns: a frozen pytree that indexes by batch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, dataclass_transform, overload

import jax
import numpy as np

from hatrix._execution.arrays import Array, is_traced, namespace


def static(**options: Any) -> Any:
    """A field that holds a plain Python value, which is the same for the whole batch."""
    return dataclasses.field(metadata={"static": True}, **options)


def common(**options: Any) -> Any:
    """A field that describes the batch as a whole, so that indexing leaves it alone."""
    return dataclasses.field(metadata={"common": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, common))
class Tree:
    """A subclass is a frozen dataclass of arrays, which passes through JAX's transformations."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        shown = cls.__repr__ is object.__repr__ or hasattr(cls.__repr__, "__wrapped__")
        dataclasses.dataclass(frozen=True, eq=False, repr=shown)(cls)
        jax.tree_util.register_dataclass(cls)

    def __reduce__(self) -> tuple[Callable, tuple]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return functools.partial(type(self), **fields), ()


class Result(Tree):
    """Results for a batch of models. `result[i]` indexes the batch."""

    _batched_like: ClassVar[tuple[str, int]] = "pvalue", 0
    """A field that has the full batch shape, and how many further axes it has."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The batch shape."""
        name, core = self._batched_like
        shape = getattr(self, name).shape
        return shape[: len(shape) - core]

    def __getitem__(self, key: Any) -> Self:
        own = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.metadata}
        return dataclasses.replace(self, **index_batch(own, self.shape, key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                f"This {type(self).__name__} is of a single model, with no batch axis. Read its "
                "fields by name."
            )
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return True


class lazy[Value]:
    """A property that is computed once. A NumPy value is read-only, as it is handed out again."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    @overload
    def __get__(self, owner: None, _: type) -> Self: ...

    @overload
    def __get__(self, owner: object, _: type) -> Value: ...

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        if owner is None:
            return self
        value: Any = self.compute(owner)
        if isinstance(value, np.ndarray):
            value = value.view()
            value.flags.writeable = False
            value = value[()]
        if not is_traced(value):
            owner.__dict__[self.compute.__name__] = value
        return value


def index_batch(tree: Any, batch: tuple[int, ...], key: Any) -> Any:
    """Index the batch axes of every leaf. What all models share stays shared."""
    key = tuple(map(_as_index, key if isinstance(key, tuple) else (key,)))
    if is_traced(key):
        tree = jax.tree.map(jax.numpy.asarray, tree)
        shape = jax.numpy.zeros(batch, bool)[key].shape
    else:  # NumPy also checks the bounds, which JAX does not
        shape = np.broadcast_to(False, batch)[key].shape

    def index(leaf: Array) -> Array:
        xp, core = namespace(leaf), leaf.shape[len(batch) :]
        if math.prod(leaf.shape[: len(batch)]) == 1 < math.prod(batch):
            return leaf.reshape((1,) * len(shape) + core)
        return xp.asarray(xp.broadcast_to(leaf, batch + core)[(*key, *[slice(None)] * len(core))])

    return jax.tree.map(index, tree)


def _as_index(part: Any) -> Any:
    """A list, range or column as an array, which JAX needs. NumPy takes `[]` for floats."""
    if isinstance(part, jax.Array) or not np.iterable(part):
        return part
    array = namespace(part).asarray(part)
    return array if array.size or array.dtype == bool else array.astype(int)
