"""Lets a tile function on NumPy hand one step to JAX, so that only that step is compiled."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hatrix._execution.engine import jax_engine, ops
from hatrix._execution.hardware import make_room_for_a_program

FEW = 1 << 17  # up to this many numbers, optimising the code takes longer than it saves


def always_on_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of pytrees of arrays that differentiates, or calls a user's JAX code."""

    def traced(*arguments: Any) -> Any:
        make_room_for_a_program()
        return function(*arguments)

    hasty = jax.jit(traced, compiler_options={"xla_backend_optimization_level": 0})
    thorough = jax.jit(traced)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if ops.FUSES:
            return function(*arguments)
        few = sum(map(np.size, jax.tree.leaves(arguments))) <= FEW
        with jax_engine(), jax.core.eval_context():
            return jax.tree.map(np.asarray, (hasty if few else thorough)(*arguments))

    return call
