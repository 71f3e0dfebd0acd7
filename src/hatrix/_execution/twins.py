"""Lets JAX add the gradients from several uses of one float32 pair without rounding them.

With x64 off, JAX adds cotangents in float32. That is too coarse for the coefficients of a year and
its square, whose cotangents cancel to seven digits. So such an array is kept twice, and its
cotangent is spread over the four float32 of the two pairs: bits 16k to 16k + 15, counted from a
fixed point, go to number k mod 4. Sums of up to 256 such parts are exact.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from hatrix._execution.arrays import is_traced
from hatrix._execution.dtypes import PAIR, widen
from hatrix._execution.primitive import Step, call


def twinned(values: Any) -> tuple[Any, Any]:
    """The array and its twin, which is None unless the array holds pairs."""
    if values.dtype != PAIR:
        return values, None
    return tuple(copies.bind(values)) if is_traced(values) else (values, values)


def either(values: Any, twin: Any) -> Any:
    """The array, for one use."""
    return copies.bind(values, twin)[0] if twin is not None and is_traced(values) else values


@dataclasses.dataclass(frozen=True)
class _Sum(Step):
    bits = 15

    def __call__(self, *arrays: Any) -> list[Any]:
        return [widen(arrays[0]) + widen(arrays[1])]

    def stored(self, index: int) -> np.dtype:
        return PAIR


def _spread(cotangent: jax.Array) -> list[jax.Array]:
    slots: list[Any] = [0] * 4
    for part in (cotangent.real, cotangent.imag):
        top = jnp.frexp(part)[1] // 16
        for below in range(3):  # 24 bits reach over no more than three of them
            k = top - below
            unit = jnp.ldexp(np.float32(1), jnp.maximum(16 * k, -126))
            whole = jnp.where(jnp.isfinite(part), jnp.rint(part / unit), 0)
            bits = part if below == 2 else whole * unit
            slots = [slot + jnp.where(k % 4 == i, bits, 0) for i, slot in enumerate(slots)]
            part = part - bits
    return [lax.complex(*slots[:2]), lax.complex(*slots[2:])]


def _other_count(*arrays: Any) -> list[Any]:
    """Two from one, or one from two."""
    return [arrays[0]] * (3 - len(arrays))


def _transpose(cotangents: Sequence[Any], *_: Any) -> list[Any]:
    given = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    return call(_Sum(), *given) if len(given) == 2 else spreads.bind(*given)


def _mapped(arrays: Sequence[Any], axes: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    results = copies.bind(*arrays) if len(set(axes)) == 1 else [arrays[0]]
    return results, _other_count(*axes)


copies = Primitive("hatrix_twins")
copies.multiple_results = True
copies.def_impl(_other_count)
copies.def_abstract_eval(_other_count)
mlir.register_lowering(copies, lambda _, *arrays: _other_count(*arrays))
batching.primitive_batchers[copies] = _mapped
ad.deflinear2(copies, _transpose)

# A primitive too, as JAX would take the halves of a pair for separate numbers in a second reverse
# pass. The two results are only ever added, so either one's cotangent is that of the whole.
spreads = Primitive("hatrix_spread")
spreads.multiple_results = True
spreads.def_impl(_spread)
spreads.def_abstract_eval(_other_count)
mlir.register_lowering(spreads, mlir.lower_fun(_spread))
batching.primitive_batchers[spreads] = lambda arrays, axes: (spreads.bind(*arrays), [*axes] * 2)
ad.deflinear2(spreads, lambda cotangents, _: cotangents[:1])
