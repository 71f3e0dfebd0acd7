"""A replicate cut at hatrix's steps, so that a short study never compiles the solver.

Those steps run on NumPy, over a whole tile. The pieces between them are compiled, and are found
again by their outline, so conditions that differ only in their analysis share one for their draws.
Every value has a first axis for the replicates, of length 1 if they all share it.
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hatrix._execution import make_room_for_a_program, tile_options
from hatrix._execution.ledger import CALL, COMPILE, COMPILE_CALL, ELEMENT, MOST_CALLS, Account
from hatrix._execution.primitive import step_of
from hatrix._execution.twins import copies
from hatrix._simulation.traces import follow, outline, rehearsal, with_flat_draws

_WIDTH = 256  # replicates that a piece takes at a time: the same for most n, so that they share it
_SOLVER = 1.5  # the ledger's seconds for what a rehearsal does not show, such as the careful solver
_STORED = 4  # what a number costs that passes between pieces, in numbers that NumPy makes


@dataclasses.dataclass(frozen=True)
class _Piece:
    trace: core.Jaxpr = dataclasses.field(compare=False)
    outline: tuple


class Pieces:
    """The stages of a trace. It has no `rehearsals` if it cannot be cut."""

    def __init__(self, trace: core.Jaxpr) -> None:
        self._trace, self._constants = trace, dict[core.Var, Any]()
        names: dict[core.Var, Any] = {var: var for var in trace.invars}
        steps = list(_inlined(trace, names, self._constants))
        self._results = [_renamed(atom, names) for atom in trace.outvars]
        steps = _needed(steps, self._results)
        self.rehearsals = [found for found in map(rehearsal, steps) if found]
        self._stages = list(self._cut(steps))
        self._passed = [var for stage in self._stages for var in _ends(stage)]
        # NumPy holds no keys, and cutting would change the order of effects.
        if trace.effects or any(not isinstance(a.aval.dtype, np.dtype) for a in self._passed):
            self.rehearsals = []

    def _cut(self, steps: list[core.JaxprEqn]) -> Iterator[_Piece | core.JaxprEqn]:
        """Each step goes as early as it can, so that all the draws are in the first piece."""
        ready: dict[core.Var, int] = {}
        stages = collections.defaultdict[int, list[core.JaxprEqn]](list)
        for step in steps:  # even stages are compiled, and odd ones run on NumPy
            stage = max((ready.get(var, 0) for var in _variables(step.invars)), default=0)
            stage += stage % 2 != (rehearsal(step) is not None)
            stages[stage].append(step)
            ready.update(dict.fromkeys(step.outvars, stage))
        reads = ((var, at) for at in stages for s in stages[at] for var in _variables(s.invars))
        passed = {var for var, at in reads if ready.get(var) != at} | {*_variables(self._results)}
        for at, own in sorted(stages.items()):
            if at % 2:
                yield from own
                continue
            inputs = {
                var: None for s in own for var in _variables(s.invars) if ready.get(var) != at
            }
            outputs = [var for step in own for var in step.outvars if var in passed]
            origin = self._trace.debug_info.with_unknown_names()
            trace = core.Jaxpr([], list(inputs), outputs, own, set(), origin)
            yield _Piece(trace, outline(trace))

    def assess(self, ledger: Account) -> None:
        """Enter what compiling the replicate whole would cost and save."""
        stored = sum(var.aval.size for var in self._passed)
        made = sum(each.elements for each in self.rehearsals)
        ledger.per_tile = CALL * sum(each.calls for each in self.rehearsals)
        ledger.per_model = ELEMENT * (made + _STORED * stored)
        ledger.price = _SOLVER + sum(
            COMPILE + COMPILE_CALL * min(each.calls, MOST_CALLS) for each in self.rehearsals
        )

    def run(
        self, before: Sequence, after: Sequence, reps: range, width: int, device: Any
    ) -> list[np.ndarray]:
        """The results of `reps`. The trace's arguments are those `before` and `after` an index."""
        inputs, count = self._trace.invars, max(len(reps), 2)  # a length of 1 would mean shared
        given = dict(zip(inputs, [*before, None, *after], strict=True)) | self._constants
        values = {inputs[len(before)]: np.uint32(reps.start) + np.arange(count, dtype=np.uint32)}

        def read(atom: Any) -> np.ndarray:
            dtype = atom.aval.dtype
            if isinstance(atom, core.Literal):
                return np.asarray(atom.val, dtype)[None]
            return values[atom] if atom in values else np.asarray(given[atom], dtype)[None]

        for stage in self._stages:
            if isinstance(stage, _Piece):
                arrays = list(map(read, stage.trace.invars))
                found = _run_piece(stage, arrays, count, min(width, _WIDTH), device)
                values.update(zip(_variables(stage.trace.outvars), found, strict=True))
            elif step := step_of(stage):
                found = step.on_numpy(*map(read, stage.invars))
                values.update(zip(stage.outvars, found, strict=True))
        results = map(read, self._results)
        return [np.broadcast_to(a[: len(reps)], (len(reps), *a.shape[1:])) for a in results]


def _variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _ends(stage: _Piece | core.JaxprEqn) -> list[Any]:
    return [*stage.trace.invars, *stage.trace.outvars] if isinstance(stage, _Piece) else []


def _renamed(atom: Any, names: dict[core.Var, Any]) -> Any:
    return atom if isinstance(atom, core.Literal) else names[atom]


def _calls_hatrix(trace: Any) -> bool:
    return any(
        step_of(step) or any(map(_calls_hatrix, core.jaxprs_in_params(step.params)))
        for step in trace.eqns
    )


def _inlined(trace: Any, names: dict, constants: dict) -> Iterator[core.JaxprEqn]:
    """The steps, with those of each jitted function that calls hatrix written out in its place."""
    for step in trace.eqns:
        arguments = [_renamed(atom, names) for atom in step.invars]
        if step.primitive is core.primitives.jit_p and _calls_hatrix(step.params["jaxpr"]):
            inner = step.params["jaxpr"]
            own = {var: core.Var(var.aval) for var in inner.constvars}
            constants.update(zip(own.values(), inner.consts, strict=True))
            own.update(zip(inner.invars, arguments, strict=True))
            yield from _inlined(inner, own, constants)
            results = [_renamed(atom, own) for atom in inner.outvars]
        elif step.primitive is copies:  # they matter only to a gradient that is yet to be taken
            results = arguments[:1] * len(step.outvars)
        else:
            results = [core.Var(var.aval) for var in step.outvars]
            yield step.replace(invars=arguments, outvars=results)
        names.update(zip(step.outvars, results, strict=True))


def _needed(steps: list[core.JaxprEqn], results: list[Any]) -> list[core.JaxprEqn]:
    wanted, kept = set(_variables(results)), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outvars):
            wanted.update(_variables(step.invars))
            kept.append(step)
    return kept[::-1]


def _run_piece(
    piece: _Piece, arrays: list[np.ndarray], count: int, width: int, device: Any
) -> list[np.ndarray]:
    mapped = tuple(len(a) > 1 for a in arrays)
    compiled = _compile_piece(piece, mapped, width, device)

    def part(array: np.ndarray, start: int) -> np.ndarray:
        if len(array) == 1:
            return array[0]
        if start + width <= count:
            return array[start : start + width]
        return array.take(range(start, start + width), 0, mode="clip")

    starts = range(0, count if any(mapped) else 1, width)
    own, shared = zip(*(compiled(*(part(a, at) for a in arrays)) for at in starts), strict=True)
    found = dict(zip(own[0], joined((each.values() for each in own), count), strict=True))
    found |= {place: np.asarray(array)[None] for place, array in shared[0].items()}
    return [found[place] for place in range(len(found))]


def joined(parts: Iterable[Iterable[Any]], count: int) -> list[np.ndarray]:
    """The first `count` rows of each result, from calls that gave consecutive rows."""
    ready = [list(map(np.asarray, part)) for part in parts]
    alike = zip(*ready, strict=True)
    return [(np.concatenate(each) if len(each) > 1 else each[0])[:count] for each in alike]


def once_each(function: Callable, most: int | None = 256) -> Callable:
    """`lru_cache`, in which a thread waits for a result that another is working on."""
    guard = threading.Lock()

    @functools.lru_cache(most)
    def slot(*arguments: Any) -> tuple[threading.Lock, Callable]:
        return threading.Lock(), functools.cache(functools.partial(function, *arguments))

    def cached(*arguments: Any) -> Any:
        with guard:
            lock, result = slot(*arguments)
        with lock:
            return result()

    return cached


@once_each
def _compile_piece(piece: _Piece, mapped: tuple[bool, ...], width: int, device: Any) -> Callable:
    """It gives the results that vary between replicates and those that do not, each by place."""
    trace = with_flat_draws(piece.trace)
    inputs: list[Any] = list(zip(trace.invars, mapped, strict=True))
    varies = follow(trace, {var for var, flag in inputs if flag})[1]

    def one(*arrays: jax.Array) -> tuple[dict, dict]:
        found = list(enumerate(map(jnp.asarray, jax.core.eval_jaxpr(trace, [], *arrays))))
        return {i: a for i, a in found if varies[i]}, {i: a for i, a in found if not varies[i]}

    tile = jax.vmap(one, tuple(0 if flag else None for flag in mapped), (0, None), axis_size=width)
    types = [
        jax.core.ShapedArray((width,) * flag + var.aval.shape, var.aval.dtype, var.aval.weak_type)
        for var, flag in inputs
    ]
    return compile_tile(tile, types, width, device)


def compile_tile(tile: Callable, types: Sequence[Any], size: int, device: Any) -> Callable:
    # XLA stops at 256 bits by default. With AVX-512, full width took a quarter off a study.
    options: dict[str, Any] = tile_options(size) | {"xla_cpu_prefer_vector_width": 512}
    where = jax.sharding.make_single_device_sharding(device)
    lowered = jax.jit(tile, in_shardings=where, out_shardings=where).lower(*types)
    make_room_for_a_program()
    return lowered.compile(options)
