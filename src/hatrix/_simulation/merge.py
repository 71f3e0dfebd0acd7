"""One result from those of separate ranges of replicates."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from hatrix._simulation.averages import Measure, Source
from hatrix._simulation.conditions import combinations, label
from hatrix._simulation.means import Mean, MeanDict, Means, means
from hatrix._simulation.performance import Performance, from_tallies
from hatrix._simulation.traces import digest


def merge_studies[Result](parts: Iterable[Result]) -> Result:
    """Join what `simulate` gave for separate ranges of replicates, or for separate seeds.

    Stacked results are joined in the order given. Reduced results are refused if they have
    replicates in common, or differ in their conditions or in what they measure.

    Examples:
        >>> import hatrix as hx
        >>> parts = [hx.simulate(hx.normal, r, reduce="mean") for r in (range(64), range(64, 128))]
        >>> int(hx.merge_studies(parts).reps)
        128
    """
    if isinstance(parts, Means | Performance | dict | np.ndarray):
        raise TypeError("parts must be a list of results of simulate, but got a single result.")
    found: list[Any] = list(parts)
    if not found:
        raise ValueError("parts is empty. Give it at least one result of simulate.")
    if len({type(part) for part in found}) > 1:
        raise ValueError("The parts must come from one replicate, with the same reduce.")
    first = found[0]
    if isinstance(first, Performance):
        merged: Any = from_tallies(_merged([part._origin for part in found]))
        return merged

    if len({jax.tree.structure(part, is_leaf=_is_measure) for part in found}) > 1:
        raise ValueError("The parts must come from one replicate, but hold different results.")
    merged = jax.tree.map(_merged_leaf, *found, is_leaf=_is_measure)
    if type(first) in (dict, MeanDict):  # JAX has sorted the keys
        merged = {key: merged[key] for key in first}
    if isinstance(first, Means) and not isinstance(first, Mean):
        merged = type(first)(merged)  # type: ignore[call-arg]
        merged._origin = _merged([part._origin for part in found])
    return merged


def _is_measure(part: Any) -> bool:
    return isinstance(part, Measure)


def _merged_leaf(*leaves: Any) -> Any:
    if not isinstance(leaves[0], Measure):
        return np.concatenate(leaves)
    return means(_merged([getattr(leaf, "_origin", None) for leaf in leaves]), lambda only: only[0])


def _merged(sources: list[Any]) -> Source:
    if None in sources:
        raise TypeError("Only results of simulate and performance, as they were returned, merge.")
    first = sources[0]
    for other in sources[1:]:
        if _conditions(other) != _conditions(first):
            raise ValueError(f"The parts differ in their conditions: {first.grid}, {other.grid}.")
        if _layout(other) != _layout(first):
            raise ValueError("The parts differ in their methods, measures or shapes.")
    runs = sorted((run for s in sources for run in s.runs), key=lambda run: (run[0], run[1].start))
    for (seed, reps), (next_seed, next_reps) in itertools.pairwise(runs):
        if seed == next_seed and next_reps.start < reps.stop:
            raise ValueError(
                f"The parts {reps} and {next_reps} of seed {seed} overlap, so some replicates "
                "would count twice. Give each part its own range or its own seed."
            )
    tallies = {
        name: functools.reduce(operator.add, (source.tallies[name] for source in sources))
        for name in first.tallies
    }
    return Source(tallies, first.grid, tuple(runs))


def _conditions(source: Source) -> str:
    return digest([{k: label(v) for k, v in row.items()} for row in combinations(source.grid)])


def _layout(source: Source) -> list[tuple]:
    return [(name, np.shape(tally.reps)) for name, tally in source.tallies.items()]
