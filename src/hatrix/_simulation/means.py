"""The result of `reduce="mean"`: the replicate's own structure, with a table."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hatrix._simulation.averages import Measure, Source, Tally, tidy


class Means:
    """Gives a table to a `Measure`, or to a dict, tuple or list that holds some."""

    _origin: Source

    def table(self) -> dict[str, list[Any]]:
        """Tidy columns for a data frame, with a row for each condition and quantity."""
        grid, entries = self._origin.grid, {}
        for name, measure in _named(self, ""):
            for place in np.ndindex(np.shape(measure.value)[len(grid) :]):
                entry = Measure(*(np.asarray(field)[(..., *place)] for field in measure))
                entries[(name or "mean") + (str(list(place)) if place else "")] = entry
        return tidy(grid, entries, "quantity")


class Mean(Means, Measure):
    pass


class MeanDict(Means, dict):
    pass


class MeanTuple(Means, tuple):
    pass


class MeanList(Means, list):
    pass


def _flatten(plain: type, found: Means) -> tuple[list[Any], None]:
    return [plain(found)], None


_WITH_TABLE: dict[type, type] = {dict: MeanDict, tuple: MeanTuple, list: MeanList}

# JAX takes a subclass of a container for a leaf. Mapping over these gives the plain container.
for _plain, _subclass in _WITH_TABLE.items():
    jax.tree_util.register_pytree_node(
        _subclass, functools.partial(_flatten, _plain), lambda _, only: next(iter(only))
    )


def tally_leaves(results: Any) -> dict[int, Tally]:
    return dict(enumerate(map(Tally.of, jax.tree.leaves(results))))


def means(source: Source, unflatten: Callable[[list[Measure]], Any]) -> Any:
    """A `Mean` for each tally, in the structure that `unflatten` builds."""
    leaves: list[Any] = [Mean(*tally.average()) for tally in source.tallies.values()]
    for leaf, tally in zip(leaves, source.tallies.values(), strict=True):
        leaf._origin = Source({0: tally}, source.grid, source.runs)
    found = unflatten(leaves)
    if type(found) in _WITH_TABLE:
        found = _WITH_TABLE[type(found)](found)
        found._origin = source
    return found


def _named(found: Any, name: str) -> Iterator[tuple[str, Measure]]:
    """Each measure, with the keys that lead to it joined by dots."""
    if isinstance(found, Measure):
        yield name, found
        return
    if isinstance(found, Mapping):
        items = list(found.items())
    elif isinstance(found, tuple | list):
        items = list(zip(getattr(found, "_fields", range(len(found))), found, strict=True))
    else:
        paths = jax.tree.leaves_with_path(found, is_leaf=lambda part: isinstance(part, Measure))
        items = [(jax.tree_util.keystr(path, simple=True, separator="."), m) for path, m in paths]
    for key, part in items:
        yield from _named(part, f"{name}.{key}" if name else str(key))
