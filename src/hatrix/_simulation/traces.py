"""What can be read from a trace, and the one change made to it.

A step is recognised by tracing the public function that would have made it, so nothing here
depends on what JAX calls its primitives or their parameters.
"""

import dataclasses
import functools
import hashlib
import math
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hatrix._execution import ops
from hatrix._execution.primitive import Rehearsal, step_of

_PLAIN = int, str, bytes, types.NoneType, core.Primitive
_ROUNDS = 100  # taken for a loop whose trace does not say how many it makes
_dtype_name = functools.cache(str)  # NumPy takes microseconds, and a trace has many values


def outline(trace: core.Jaxpr | core.ClosedJaxpr) -> tuple:
    """What decides the compiled code, as a hashable value. Inner traces count by identity."""
    places: dict[core.Var, int] = {}

    def name(atom: core.Var | core.Literal) -> tuple:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, places.setdefault(atom, len(places))

    inputs = tuple(map(name, [*trace.constvars, *trace.invars]))
    steps = tuple(
        (step.primitive, *step.params.items(), *map(name, [*step.invars, *step.outvars]))
        for step in trace.eqns
    )
    return inputs, steps, tuple(map(name, trace.outvars))


def digest(value: object) -> str:
    """A hash of traces, arrays and plain values, which another process can reproduce."""
    inner: dict[int, str] = {}  # a jitted function that is called twice is read once

    def pieces(part: object) -> Iterator[bytes]:
        if type(part) in _PLAIN:
            yield repr(part).encode()
        elif isinstance(part, jax.core.ShapedArray):
            yield from pieces((_dtype_name(part.dtype), repr(part.shape), part.weak_type))
        elif isinstance(part, tuple | list):
            yield b"%d items" % len(part)
            for item in part:
                yield from pieces(item)
        elif isinstance(part, core.Jaxpr | core.ClosedJaxpr):
            if id(part) not in inner:
                inner[id(part)] = hashed((outline(part), getattr(part, "consts", []), opened(part)))
            yield inner[id(part)].encode()
        elif isinstance(part, np.ndarray | np.generic | jax.Array):
            is_key = jnp.issubdtype(part.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(jnp.asarray(part)) if is_key else part)
            yield from pieces((str(part.dtype), array.shape))
            yield from pieces(array.tolist()) if array.dtype == object else [array.tobytes()]
        elif isinstance(part, Mapping | set | frozenset):
            items = part.items() if isinstance(part, Mapping) else part
            yield from pieces(sorted(map(hashed, items)))
        elif isinstance(part, types.FunctionType):
            yield from pieces((part.__code__, _own_name(part)))
        elif isinstance(part, jax.tree_util.PyTreeDef):
            yield from pieces((part.node_data(), part.children()))
        elif isinstance(part, types.CodeType):
            yield from pieces((part.co_code, part.co_consts, part.co_names))
        elif isinstance(part, functools.partial):
            yield from pieces((part.func, part.args, part.keywords))
        elif dataclasses.is_dataclass(part) and not isinstance(part, type):
            yield from pieces((type(part).__name__, _fields(part)))
        elif callable(part) and not isinstance(part, type | np.ufunc):
            yield type(part).__name__.encode()  # such as a derivative rule, whose text has paths
        elif hasattr(part, "__array__") and not isinstance(part, type):
            yield from pieces(np.asarray(part))
        else:
            yield re.sub(r"\b0x[0-9a-fA-F]{6,}", "", repr(part)).encode()

    def opened(trace: core.Jaxpr | core.ClosedJaxpr) -> list[str]:
        """What hatrix's steps do, where that depends on more than names, as with an optimiser."""
        steps = ((step_of(each), [a.aval for a in each.invars]) for each in trace.eqns)
        return [
            digest(step.traced(*avals)) for step, avals in steps if step and not _is_named(step)
        ]

    def hashed(part: object) -> str:
        found = hashlib.sha256()
        for piece in pieces(part):
            found.update(piece)
            found.update(b"\0")
        return found.hexdigest()

    return hashed(value)


def _fields(value: Any) -> list[Any]:
    """Without those that are filled in later, from the others."""
    given = (field for field in dataclasses.fields(value) if not field.metadata.get("derived"))
    return [getattr(value, field.name, None) for field in given]


def _own_name(function: types.FunctionType) -> str | None:
    """The name of one of hatrix's functions, if that says all there is to say about it."""
    name = f"{function.__module__}.{function.__qualname__}"
    return name if name.startswith("hatrix.") and not function.__closure__ else None


def _is_named(value: object) -> bool:
    """Whether it is made of plain values and hatrix's own functions, which `digest` sees whole."""
    if isinstance(value, types.FunctionType):
        return _own_name(value) is not None
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _is_named((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return all(map(_is_named, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value).__module__.startswith("hatrix.") and _is_named(_fields(value))
    return isinstance(value, (*_PLAIN, float, type, np.dtype, np.generic))


def with_flat_draws(trace: core.Jaxpr) -> core.Jaxpr:
    """The same trace, in which `jax.random.normal` fills a flat array, once, with equal values.

    Otherwise XLA draws again for each use, and does not vectorise over a short last axis.
    """

    def rewrite(step: core.JaxprEqn) -> core.JaxprEqn:
        if not len(step.invars) == len(step.outvars) == 1:
            return step
        key: Any = step.invars[0].aval
        result: Any = step.outvars[0].aval
        draws = jnp.issubdtype(getattr(key, "dtype", bool), jax.dtypes.prng_key) and not key.shape
        if not draws or not jnp.issubdtype(getattr(result, "dtype", bool), jnp.floating):
            return step

        def usual(key: jax.Array) -> jax.Array:
            return jax.random.normal(key, result.shape, result.dtype)

        @jax.jit
        def flat(key: jax.Array) -> jax.Array:
            values = ops.once(jax.random.normal(key, (result.size,), result.dtype))
            return jnp.reshape(values, result.shape)

        known = jax.make_jaxpr(usual)(key).eqns
        if [(s.primitive, digest(s.params)) for s in known] != [
            (step.primitive, digest(step.params))
        ]:
            return step
        return jax.make_jaxpr(flat)(key).eqns[0].replace(invars=step.invars, outvars=step.outvars)

    return trace.replace(eqns=[rewrite(step) for step in trace.eqns])


def follow(trace: core.Jaxpr, random: set[core.Var]) -> tuple[int, list[bool]]:
    """The bytes of the largest value made from the `random` ones, and which results are such."""

    def among(atoms: list) -> list[bool]:
        return [not isinstance(atom, core.Literal) and atom in random for atom in atoms]

    largest = 0
    for step in trace.eqns:
        if not any(flags := among(step.invars)):
            continue
        random.update(step.outvars)
        largest = max([largest, *(nbytes(result.aval) for result in step.outvars)])
        for inner in core.jaxprs_in_params(step.params):
            alike = len(inner.invars) == len(flags)
            inputs = {v for i, v in enumerate(inner.invars) if not alike or flags[i]}
            largest = max(largest, follow(inner, inputs)[0])
    return largest, among(trace.outvars)


def rehearsal(equation: core.JaxprEqn) -> Rehearsal | None:
    """That of one of hatrix's steps, if NumPy can run it."""
    step = step_of(equation)
    return None if step is None else step.rehearsal(*(a.aval for a in equation.invars))


def work(trace: core.Jaxpr) -> float:
    """Roughly how many numbers the steps make. Infinite if the trace does not show it."""
    total = 0.0
    for step in trace.eqns:
        if step_of(step) or "callback" in step.params:
            known = rehearsal(step)
            total += known.elements if known else math.inf
        rounds = _ROUNDS if step.primitive is jax.lax.while_p else step.params.get("length", 1)
        total += max(rounds, 1) * sum(map(work, core.jaxprs_in_params(step.params)))
        total += sum(getattr(result.aval, "size", 0) for result in step.outvars)
    return total


def nbytes(value: Any) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if hasattr(value, "dtype") else 0
