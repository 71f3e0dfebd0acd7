"""Arrays are matched by position, so the labels that pandas and xarray give rows must agree."""

import itertools
import weakref
from typing import Any

from hatrix._execution.arrays import Array

# The indexes of live arrays that were made from labelled ones, by the arrays' ids.
_inherited: dict[int, Any] = {}


def with_index_of(X: Any, array: Array) -> Array:
    """`array`, unchanged, whose rows `same_rows` now knows by the labels of X's."""
    if (index := _index(X, -2)) is not None:
        _inherited[id(array)] = index
        weakref.finalize(array, _inherited.pop, id(array), None)
    return array


def same_rows(axis: int = 0, **named: Any) -> None:
    """Refuse arguments whose rows have different labels.

    In any but `X`, the observations lie on `axis`. A list holds an object for each model.
    """
    found = {name: _indexes(value, -2 if name == "X" else axis) for name, value in named.items()}
    for (first, ours), (name, theirs) in itertools.combinations(found.items(), 2):
        shared = 1 in (len(ours), len(theirs))
        for a, b in itertools.product(ours, theirs) if shared else zip(ours, theirs, strict=False):
            if a is not None and b is not None and len(a) == len(b) and not a.equals(b):
                raise ValueError(
                    f"The indexes of {first} and {name} differ, so their rows may not be the same "
                    f"observations. Put them in one order, as with {name}.loc[index], or pass "
                    f"{name}.to_numpy() to match them by position."
                )


def _indexes(value: Any, axis: int) -> list[Any]:
    if isinstance(value, list | tuple) and value and axis in (-1, -2):
        # Under X, a list of series is one of rows.
        whole = getattr(value[0], "ndim", 0) >= -axis and _index(value[0], axis) is not None
        return [_index(item, axis) for item in value] if whole else []
    return [_index(value, axis)]


def _index(value: Any, axis: int) -> Any:
    """The labels along `axis`, or None. A frame's numbered columns count as unlabelled."""
    if hasattr(value, "iloc") and hasattr(value, "axes"):
        if value.ndim == 1 or axis not in (1, -1):
            return value.index
        return None if type(value.columns).__name__ == "RangeIndex" else value.columns
    if hasattr(value, "indexes") and isinstance(dims := getattr(value, "dims", None), tuple):
        known = len(dims) > 1 and axis in range(-len(dims), len(dims))
        return value.indexes.get(dims[axis if known else -1]) if dims else None
    return _inherited.get(id(value))
