"""One replicate, traced, and compiled for a tile of replicates.

A replicate is traced afresh for every study, so a changed global or closure is never missed, as it
would be under `jax.jit`. Compiled code is found again by what the trace holds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from hatrix._execution import compile_for_threads, once, tile_bytes, tile_options

_LARGEST_TILE = 1 << 16


class Program:
    """`replicate(key, **numbers)` as a trace, for numbers with these `names`."""

    def __init__(self, replicate: Callable, names: tuple[str, ...]) -> None:
        def one(seed: jax.Array, index: jax.Array, *numbers: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index)
            return replicate(key, **dict(zip(names, numbers, strict=True)))

        arguments = np.zeros(2, np.uint32), np.uint32(0), *[0.0] * len(names)
        try:
            closed, self.shapes = jax.make_jaxpr(one, return_shape=True)(*arguments)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(
                "replicate cannot be traced by JAX: it needs the value of something random, or of "
                "a float condition. Use jax.numpy and jax.random in place of NumPy and SciPy, "
                "jnp.where in place of `if`, and weights in place of a boolean index. Give a "
                "condition that sets a shape as integers."
            ) from error
        leaves = jax.tree.leaves(self.shapes)
        if not leaves or any(jnp.issubdtype(a.dtype, jax.dtypes.extended) for a in leaves):
            raise TypeError(f"replicate must return arrays of numbers, but gave {self.shapes}.")
        self.constants = list(closed.consts)
        self.code = _Code(closed.jaxpr, _outline(closed.jaxpr), x64_enabled())
        self.result_bytes = sum(map(_bytes, leaves))
        self.largest, random = _follow(closed.jaxpr, {closed.jaxpr.invars[-len(arguments) + 1]})
        self.is_random = any(random)
        self.fitting = max(1, tile_bytes() // (2 * self.largest + self.result_bytes + 1))

    def tile_size(self, reps: int) -> int:
        """A power of two that keeps a tile in cache, and leaves several tiles to share out."""
        wanted = min(reps, max(64, reps // 8))
        return min(1 << self.fitting.bit_length() - 1, _LARGEST_TILE, _round_up(wanted))

    def on_device(self, size: int, device: Any) -> Callable:
        """The function `(seed, first replicate, numbers) -> leaves` for a tile."""
        with jax.enable_x64(self.code.x64):
            compiled = _compile(self.code, size, device)
            return functools.partial(compiled, jax.device_put(self.constants, device))


@dataclasses.dataclass(frozen=True)
class _Code:
    jaxpr: Any = dataclasses.field(compare=False)
    outline: tuple
    x64: bool

    def __call__(self, constants: list, seed: Any, index: Any, numbers: Any) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr, constants, seed, index, *numbers)


def x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


@functools.lru_cache(maxsize=64)
def _compile(code: _Code, size: int, device: Any) -> Callable:
    code = dataclasses.replace(code, jaxpr=_with_flat_draws(code.jaxpr))

    def tile(constants: list, seed: jax.Array, first: jax.Array, numbers: tuple) -> list[jax.Array]:
        indices = first + jnp.arange(size, dtype=jnp.uint32)
        return jax.vmap(lambda index: code(constants, seed, index, numbers))(indices)

    # XLA stops at 256 bits by default. With AVX-512, full width took a quarter off a study.
    options = tile_options(size) | {"xla_cpu_prefer_vector_width": 512}
    where = jax.sharding.make_single_device_sharding(device)
    seed, first, *numbers = (a.aval for a in code.jaxpr.invars)
    shapes = [a.aval for a in code.jaxpr.constvars], seed, first, tuple(numbers)
    lowered = jax.jit(tile, in_shardings=where, out_shardings=where).lower(*shapes)
    return compile_for_threads(lowered, options)


def _with_flat_draws(jaxpr: Any) -> Any:
    """The same trace, in which `jax.random.normal` fills a flat array, once, with equal values.

    Otherwise XLA draws again for each use, and does not vectorise over a short last axis. A call
    is recognised by its inner trace, which `jax.jit` shares between equal calls.
    """

    def rewrite(step: Any) -> Any:
        if step.params.get("name") != "_normal" or not len(step.invars) == len(step.outvars) == 1:
            return step
        key, result = step.invars[0].aval, step.outvars[0].aval
        key = jax.ShapeDtypeStruct(key.shape, key.dtype)

        def flat(key: jax.Array) -> jax.Array:
            draws = jax.random.normal(key, (result.size,), result.dtype)
            return once(draws).reshape(result.shape)

        if key.shape or not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            return step
        usual = jax.make_jaxpr(lambda k: jax.random.normal(k, result.shape, result.dtype))(key)
        if usual.eqns[-1].params.get("jaxpr") is not step.params.get("jaxpr"):
            return step
        return step.replace(params={**step.params, "jaxpr": jax.make_jaxpr(flat)(key)})

    return jaxpr.replace(eqns=[rewrite(step) for step in jaxpr.eqns])


def _outline(jaxpr: Any) -> tuple:
    """What decides the compiled code, as a hashable value. Inner traces count by identity."""
    places: dict[Any, int] = {}

    def name(atom: Any) -> tuple:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, places.setdefault(atom, len(places))

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    steps = tuple(
        (step.primitive, *step.params.items(), *map(name, [*step.invars, *step.outvars]))
        for step in jaxpr.eqns
    )
    return inputs, steps, tuple(map(name, jaxpr.outvars))


def _follow(jaxpr: Any, random: set) -> tuple[int, list[bool]]:
    """The bytes of the largest value made from the `random` ones, and which results are such."""

    def among(atoms: list) -> list[bool]:
        return [not isinstance(atom, core.Literal) and atom in random for atom in atoms]

    largest = 0
    for step in jaxpr.eqns:
        if not any(flags := among(step.invars)):
            continue
        random.update(step.outvars)
        largest = max([largest, *(_bytes(result.aval) for result in step.outvars)])
        if step.primitive.name != "custom_vmap_call":  # the kernel makes its own tiles
            for inner in core.jaxprs_in_params(step.params):
                alike = len(inner.invars) == len(flags)
                inputs = {v for i, v in enumerate(inner.invars) if not alike or flags[i]}
                largest = max(largest, _follow(inner, inputs)[0])
    return largest, among(jaxpr.outvars)


def _bytes(value: Any) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if hasattr(value, "dtype") else 0


def _round_up(number: int) -> int:
    return 1 << (number - 1).bit_length()
