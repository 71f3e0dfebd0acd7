"""(I − B)^(+1/2) for many small symmetric matrices B whose eigenvalues lie between 0 and 1.

Only products of matrices are used. They vectorise over the batch, and have derivatives of every
order even where eigenvalues coincide, which those of an eigendecomposition do not.
"""

import functools
from collections.abc import Callable
from typing import Any

from hatrix._execution import Array, ops, xp

SQUARINGS = 28
"""B to the power 2²⁸ keeps the eigenvalues within 3e-9 of 1, which is ten times Q's rounding."""

WRITTEN_OUT = 6
"""Up to this size, products are fastest with the matrices side by side on the last axis."""


def inverse_root(B: Array) -> tuple[Array, Array]:
    """The inverse root of I − B on its range, and the projector on its null space."""
    size = B.shape[-1]
    small, flat = size <= WRITTEN_OUT, B.reshape(-1, size, size)
    flat, identity = (
        (xp.moveaxis(flat, 0, -1), xp.eye(size)[..., None]) if small else (flat, xp.eye(size))
    )
    axes = (0, 1) if small else (1, 2)

    def times(a: Array, b: Array) -> Array:
        if not small:
            return ops.einsum("nik,nkj->nij", a, b)
        if not ops.FUSES:
            return xp.einsum("ikn,kjn->ijn", a, b)
        return ops.once(functools.reduce(xp.add, (a[:, k, None] * b[k] for k in range(size))))

    def purify(P: Array) -> tuple[Array, Array]:
        """McWeeny's step sends eigenvalues above a half to 1, and the others to 0."""
        square = times(P, P)
        return 3 * square - 2 * times(square, P), xp.max(xp.abs(square - P))

    def find_null() -> Array:
        return _settle(purify, ops.fori_loop(0, SQUARINGS, lambda _, P: times(P, P), flat))

    def newton_schulz(state: tuple[Array, Array]) -> tuple[Any, Array]:
        """`left` is ZᵀSZ, which each step brings nearer to I."""
        Z, left = state
        step = 1.5 * identity - 0.5 * left
        return (times(Z, step), times(step, times(left, step))), xp.max(xp.abs(identity - left))

    may_reach_one = xp.any(xp.sum(flat * flat, axes) > 0.999)
    null = ops.cond(may_reach_one, find_null, lambda: 0 * flat)
    Z, _ = _settle(newton_schulz, (identity + 0 * flat, identity - flat + null))
    root, null = (xp.moveaxis(a, -1, 0) if small else a for a in (Z - null, null))
    return root.reshape(B.shape), null.reshape(B.shape)


def _settle(step: Callable[[Any], tuple[Any, Array]], start: Any) -> Any:
    """Repeat a step that squares its error, and that also returns the error it began with.

    Reverse mode needs a fixed bound. The smallest eigenvalue takes 30 steps, and two loops of six
    skip the unneeded ones in fewer turns than one loop would.
    """

    def repeat(advance: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def turn(_: Any, state: Any) -> Any:
            return ops.cond(state[1] > 1e-8, lambda: advance(state), lambda: state)

        return lambda state: ops.fori_loop(0, 6, turn, state)

    def once(state: Any) -> Any:
        new, error = step(state[0])
        return new, ops.stop_gradient(error)

    first = start[0] if isinstance(start, tuple) else start
    return repeat(repeat(once))((start, 1 + 0 * ops.stop_gradient(first).ravel()[0]))[0]
