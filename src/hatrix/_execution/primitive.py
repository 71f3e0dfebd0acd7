"""A JAX primitive that computes in float64, whatever the caller's x64 mode.

To JAX's transformations it is one operation on the caller's own types. Each of them turns it into
the same primitive around another function, and float64 appears only when that is lowered.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from hatrix._execution.dtypes import is_inexact, store, widen
from hatrix._execution.engine import jax_engine
from hatrix._execution.hardware import compiling_for, make_room_for_a_program

Flags = tuple[bool, ...]


class Rehearsal(NamedTuple):
    """What a run on NumPy showed: the results' types, the calls, and the numbers that they made."""

    types: list[Any]
    calls: int
    elements: int


class _Shapes(threading.local):
    rehearsed = False


_shapes = _Shapes()


@contextlib.contextmanager
def rehearsing() -> Iterator[None]:
    """For a trace that may never be compiled: a rehearsal gives shapes far sooner than tracing."""
    earlier, _shapes.rehearsed = _shapes.rehearsed, True
    try:
        yield
    finally:
        _shapes.rehearsed = earlier


@dataclasses.dataclass(frozen=True)
class Step:
    """A function of arrays that gives a list of them, and what each transformation makes of it."""

    def __call__(self, *arrays: Any) -> list[Any]:
        """The results in float64, from arguments in any precision."""
        raise NotImplementedError

    def stored(self, index: int) -> np.dtype:
        """The type in which the caller gets a floating-point result."""
        raise NotImplementedError

    bits = 23
    """How many bits of a result that is stored as a pair go in its first part."""

    def eagerly(self, *arrays: Any) -> list[Any]:
        with jax_engine():
            return _program(self)(*arrays)

    def lowered(self, *arrays: Any) -> list[Any]:
        return _program(self)(*arrays)

    def traced(self, *types: Any) -> Any:
        with jax_engine():
            return jax.make_jaxpr(_program(self))(*types)

    def rehearsal(self, *types: Any) -> Rehearsal | None:
        """None unless NumPy can run this step."""
        return None

    def on_numpy(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """A step that has a rehearsal, mapped over a first axis. Length 1 means shared."""
        raise NotImplementedError

    def result_types(self, *types: Any) -> list[Any]:
        rehearsal = self.rehearsal(*types) if _shapes.rehearsed else None
        return list(rehearsal.types) if rehearsal else self.traced(*types).out_avals

    def mapped(self, arrays: Sequence[Any], axes: tuple[int | None, ...]) -> tuple[list, list]:
        results = call(_Mapped(self, axes), *arrays)
        return results, [0] * len(results)

    def tangents(
        self, arrays: Sequence, results: Sequence, moving: Flags, changes: Sequence
    ) -> list:
        """The tangent of each floating-point result, from those of the `moving` arguments."""
        return call(_Tangent(self, moving, tuple(map(is_inexact, results))), *arrays, *changes)


def call(step: Step, *arrays: Any) -> list[Any]:
    return _primitive.bind(*arrays, step=step)


def step_of(equation: Any) -> Step | None:
    """The step that an equation of a trace calls, if it is one of hatrix's."""
    return equation.params["step"] if equation.primitive is _primitive else None


def without_constants(trace: core.ClosedJaxpr) -> core.Jaxpr:
    """The same steps, which take the constants as their first arguments."""
    inputs = [*trace.constvars, *trace.invars]
    origin = trace.debug_info.with_unknown_names()
    return core.Jaxpr([], inputs, trace.outvars, trace.eqns, trace.effects, origin)


def merged(flags: Flags, chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """One list, from the items at its flagged places and the items at the others."""
    sources = iter(others), iter(chosen)
    return [next(sources[flag]) for flag in flags]


def where(flags: Sequence[bool], items: Sequence[Any], wanted: bool = True) -> list[Any]:
    return [item for flag, item in zip(flags, items, strict=True) if flag == wanted]


@dataclasses.dataclass(frozen=True)
class _Mapped(Step):
    step: Step
    axes: tuple[int | None, ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        return jax.vmap(self.step.__call__, self.axes)(*arrays)

    def stored(self, index: int) -> np.dtype:
        return self.step.stored(index)

    @property
    def bits(self) -> int:  # type: ignore[override]
        return self.step.bits


@dataclasses.dataclass(frozen=True)
class _Tangent(Step):
    """Takes a step's arguments, and then the tangents of those that are `moving`."""

    step: Step
    moving: Flags
    inexact: Flags

    def __call__(self, *arrays: Any) -> list[Any]:
        values = [widen(a) for a in arrays]
        point, changes = values[: len(self.moving)], values[len(self.moving) :]

        def function(*moved: Any) -> list[Any]:
            arguments = merged(self.moving, moved, where(self.moving, point, False))
            return where(self.inexact, self.step(*arguments))

        return jax.jvp(function, where(self.moving, point), changes)[1]

    def stored(self, index: int) -> np.dtype:
        return self.step.stored(where(self.inexact, range(len(self.inexact)))[index])


@dataclasses.dataclass(frozen=True)
class _Transposed(Step):
    """Takes the arguments in which a step is not `linear`, and the cotangents that are `given`."""

    step: Step
    linear: Flags
    given: Flags
    types: tuple[Any, ...]

    bits = 15  # JAX adds cotangents in float32, which the spare bits keep exact

    def __call__(self, *arrays: Any) -> list[Any]:
        fixed, cotangents = arrays[: -sum(self.given)], arrays[-sum(self.given) :]

        def function(*changes: Any) -> list[Any]:
            return where(self.given, self.step(*merged(self.linear, changes, fixed)))

        like = [ad.zeros_like_aval(aval.update(dtype=np.dtype(float))) for aval in self.types]
        return list(jax.linear_transpose(function, *like)([widen(a) for a in cotangents]))

    def stored(self, index: int) -> np.dtype:
        return self.types[index].dtype


@functools.lru_cache(maxsize=1024)
def _program(step: Step) -> Callable:
    def hatrix(*arrays: Any) -> list[Any]:
        make_room_for_a_program()
        results = map(jnp.asarray, step(*arrays))
        return [
            store(a, step.stored(i) if is_inexact(a) else a.dtype, step.bits)
            for i, a in enumerate(results)
        ]

    return jax.jit(hatrix)


def _lower(context: Any, *arguments: Any, step: Step, cpu: bool) -> Any:
    with jax_engine(), compiling_for(cpu=cpu):
        return mlir.lower_fun(step.lowered)(context, *arguments)


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, step: Step) -> tuple[list, list]:
    results = call(step, *arrays)
    moving = tuple(type(t) is not ad.Zero and is_inexact(t) for t in tangents)
    inexact = tuple(map(is_inexact, results))
    found = [None] * sum(inexact)
    if any(moving) and any(inexact):
        found = step.tangents(arrays, results, moving, where(moving, tangents))
    changes = merged(inexact, found, [None] * len(results))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if t is None else t for t, zero in zip(changes, zeros, strict=True)]


def _transpose(cotangents: Sequence[Any], *arrays: Any, step: Step) -> list[Any]:
    linear = tuple(map(ad.is_undefined_primal, arrays))
    given = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(given):
        return [None] * len(arrays)
    transposed = _Transposed(step, linear, given, tuple(a.aval for a in where(linear, arrays)))
    found = call(transposed, *where(linear, arrays, False), *where(given, cotangents))
    # XLA would compute with a cotangent that is all zeros, so say which those are.
    types = (a.aval if flag else jax.typeof(a) for flag, a in zip(linear, arrays, strict=True))
    used = partial_eval.dce_jaxpr(without_constants(step.traced(*types)), given)[1][-len(arrays) :]
    found = [a if flag else None for flag, a in zip(where(linear, used), found, strict=True)]
    return merged(linear, found, [None] * len(arrays))


_primitive = core.Primitive("hatrix")
_primitive.multiple_results = True
_primitive.def_impl(lambda *arrays, step: step.eagerly(*arrays))
_primitive.def_abstract_eval(lambda *types, step: step.result_types(*types))
mlir.register_lowering(_primitive, functools.partial(_lower, cpu=False))
mlir.register_lowering(_primitive, functools.partial(_lower, cpu=True), platform="cpu")
batching.primitive_batchers[_primitive] = lambda arrays, axes, step: step.mapped(arrays, (*axes,))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
