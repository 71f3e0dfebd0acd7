"""Makes a function of whole batches behave well under `jit`, `vmap` and differentiation.

`vmap` calls the function again with one more batch axis, so that its loops and branches see the
whole batch. So the shape of a result must depend only on which operands have which batch axes.
The function is never differentiated: it comes with a rule for its derivative.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hatrix._execution.arrays import Array, namespace
from hatrix._execution.dtypes import DOUBLE, PAIR, is_inexact, store, widen, widest
from hatrix._execution.engine import jax_engine, stored_as
from hatrix._execution.hardware import local_devices, make_room_for_a_program, on_cpu
from hatrix._execution.ledger import Meter, held_to_numpy
from hatrix._execution.operands import Operand
from hatrix._execution.primitive import Flags, Rehearsal, Step, call, merged, where
from hatrix._execution.sharding import vary_like

_REHEARSED = 1 << 21  # numbers in the largest input on which a run is sooner than a trace


@dataclasses.dataclass(eq=False)
class Job:
    """`function(*operands)`, whose results have batch axes that broadcast like its operands'.

    `derivative(operands, tangents, results)` gives the tangents of the results, with None wherever
    a tangent is zero, both going in and coming out.
    """

    function: Callable
    derivative: Callable
    precision: np.dtype
    stored: np.dtype
    operands: Any
    """The structure of the operands."""
    results: Any = dataclasses.field(default=None, metadata={"derived": True})
    """The structure of the results, once the function has run or been traced."""


_job = functools.lru_cache(maxsize=1024)(Job)


def call_job(
    function: Callable, derivative: Callable, precision: np.dtype, stored: np.dtype, *operands: Any
) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    job = _job(function, derivative, precision, stored, tree)
    results = call(_Batched(job), *leaves)
    return job.results.unflatten(results)


def in_host_memory(arrays: Sequence[Any]) -> bool:
    home = {local_devices()[0]}
    return on_cpu() and all(
        a.sharding.device_set == home for a in arrays if isinstance(a, jax.Array)
    )


@dataclasses.dataclass(frozen=True)
class _Batched(Step):
    job: Job
    maps: tuple[tuple[int | None, ...], ...] = ()
    """For each `vmap`, from the outermost in: the mapped axis of each array."""

    def operands(self, arrays: Sequence[Any]) -> list[Operand]:
        """With a leading batch axis for each `vmap`. An array may be None."""
        arrays, depth = list(arrays), len(self.maps)
        for place, axes in enumerate(self.maps):
            arrays = [_lift(a, axis, place) for a, axis in zip(arrays, axes, strict=True)]
        operands = self.job.operands.unflatten(arrays)
        if not depth:
            return list(operands)
        ndim = max(operand.ndim for operand in operands)

        def aligned(operand: Operand) -> Operand:
            index = (slice(None),) * depth + (None,) * (ndim - operand.ndim)
            return operand.map(lambda leaf: leaf[index], depth + ndim)

        return [aligned(operand) for operand in operands]

    def __call__(self, *arrays: Any) -> list[Any]:
        with stored_as(self.job.precision):
            results, self.job.results = jax.tree.flatten(self.job.function(*self.operands(arrays)))
        return results

    def stored(self, index: int) -> np.dtype:
        return self.job.stored

    def on_host(self, *arrays: Any) -> list[Any]:
        return [store(a, self.job.stored) for a in self(*map(np.asarray, arrays))]

    def rehearsal(self, *types: Any) -> Rehearsal | None:
        return _rehearse(self, types)

    def on_numpy(self, *arrays: np.ndarray) -> list[np.ndarray]:
        with held_to_numpy():
            return _Batched(self.job, ((0,) * len(arrays), *self.maps)).on_host(*arrays)

    def eagerly(self, *arrays: Any) -> list[Any]:
        if not in_host_memory(arrays):
            return super().eagerly(*arrays)
        # Threads use the cores better than XLA does, and neither conversion copies.
        return jax.device_put(self.on_host(*arrays))

    def mapped(self, arrays: Sequence[Any], axes: tuple[int | None, ...]) -> tuple[list, list]:
        _note_shapes(tuple(np.shape(a) for a in arrays))
        size = next(a.shape[axis] for a, axis in zip(arrays, axes, strict=True) if axis is not None)
        results = call(_Batched(self.job, (axes, *self.maps)), *arrays)
        found = [(a, 0) if len(a) == size else (jax.lax.squeeze(a, [0]), None) for a in results]
        return [a for a, _ in found], [axis for _, axis in found]

    def tangents(
        self, arrays: Sequence, results: Sequence, moving: Flags, changes: Sequence
    ) -> list:
        rule = _Derivative(self, moving, tuple(map(is_inexact, results)))
        if widest() == DOUBLE:  # in the open, JAX drops whatever a gradient does not need
            return _in_the_open(rule)(*arrays, *results, *changes)
        return call(rule, *arrays, *results, *changes)


@functools.lru_cache(maxsize=1 << 12)
def _rehearse(step: _Batched, types: tuple[Any, ...]) -> Rehearsal | None:
    if sum(a.size for a in types) > _REHEARSED or any(not a.sharding.mesh.empty for a in types):
        return None
    generator, meter = np.random.default_rng(0), Meter()

    def made_up(like: Any) -> Array:
        """Values that serve as data, weights and probabilities, as a mask, or as indices."""
        if is_inexact(like):
            values = generator.uniform(0.5, 1, like.shape)
            return store(values, PAIR) if like.dtype == PAIR else values.astype(like.dtype)
        return np.full(like.shape, like.dtype == bool, like.dtype)

    try:
        with held_to_numpy(meter), jax.core.eval_context():
            results = step.on_host(*map(made_up, types))
    except Exception:  # it needs autodiff, or real values; a trace raises any error that matters
        return None
    found = [jax.core.ShapedArray(a.shape, a.dtype) for a in results]
    return Rehearsal(found, meter.calls, meter.elements)


@functools.lru_cache(maxsize=1024)
def _note_shapes(shapes: tuple) -> None:
    """Outside `jit`, JAX compiles a program for each step of a `vmap` at each new shape."""
    make_room_for_a_program()


def _lift(array: Any, axis: int | None, place: int) -> Any:
    if array is None:
        return None
    xp = namespace(array)
    return xp.expand_dims(array, place) if axis is None else xp.moveaxis(array, place + axis, place)


@dataclasses.dataclass(frozen=True)
class _Derivative(Step):
    """Takes a job's arrays, its results, and the tangents of the arrays that are `moving`."""

    step: _Batched
    moving: Flags
    inexact: Flags

    def __call__(self, *arrays: Any) -> list[Any]:
        job, given, known = self.step.job, len(self.moving), len(self.moving) + len(self.inexact)
        results = [widen(a) for a in arrays[given:known]]
        changes = merged(self.moving, [widen(a) for a in arrays[known:]], [None] * given)
        operands = [
            operand.holding(operand.widened()) for operand in self.step.operands(arrays[:given])
        ]
        with stored_as(job.precision):
            found = job.derivative(
                operands, self.step.operands(changes), job.results.unflatten(results)
            )
        pairs = where(
            self.inexact, list(zip(results, job.results.flatten_up_to(found), strict=True))
        )
        return [
            jnp.zeros_like(a) if t is None else vary_like(jnp.broadcast_to(t, a.shape), a)
            for a, t in pairs
        ]

    def stored(self, index: int) -> np.dtype:
        return self.step.job.stored


@functools.lru_cache(maxsize=1024)
def _in_the_open(rule: _Derivative) -> Callable:
    def derivative(*arrays: Any) -> list[Any]:
        make_room_for_a_program()
        with jax_engine():
            return [store(a, rule.stored(0)) for a in rule(*arrays)]

    return jax.jit(derivative)
