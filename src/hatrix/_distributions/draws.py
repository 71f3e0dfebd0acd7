"""Seeds, and random draws that are functions of a seed and a counter.

Everything comes from the Threefry cipher behind JAX's default keys. Draws are made from its words
in float32, on flat arrays: XLA's CPU code for float64 logarithms, and for any array whose last
axis is short, is not vectorised.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from hatrix._execution import Array, count, ops, require_memory, xp

Seed: TypeAlias = int | np.integer | Array
"""An integer or a JAX key."""

_OWN = np.uint32(1 << 31)  # counters from here on are out of the reach of `split` and `fold_in`
_SINE = [(-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(6)]


def read_seed(seed: Seed, name: str = "seed") -> Array:
    """`(2,)` uint32: the Threefry key for an integer or a JAX key. NumPy for a Python integer."""
    if not isinstance(seed, Array):
        number = count(name, seed, minimum=0)
        if number >> 64:
            raise ValueError(f"{name} must be below 2**64, but got {seed}.")
        return np.array(divmod(number, 1 << 32), np.uint32)
    if xp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if not seed.shape:
            words = jax.random.key_data(seed)
            return words if words.shape == (2,) else jax.random.bits(seed, (2,), xp.uint32)
    elif seed.shape == (2,) and seed.dtype == xp.uint32:
        return seed
    elif not seed.shape and xp.issubdtype(seed.dtype, xp.integer):
        return jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
    raise TypeError(
        f"{name} must be one integer or one JAX key, but got {seed.dtype} of shape {seed.shape}. "
        "Use jax.vmap for several."
    )


def read_reps(reps: int | range) -> range:
    """The numbers of the replicates."""
    numbers = reps if isinstance(reps, range) else range(count("reps", reps))
    if not numbers or numbers.start < 0 or numbers.step != 1:
        raise ValueError(
            f"reps must be a count or a range of consecutive replicates, such as range(100, 200), "
            f"but got {reps!r}."
        )
    if numbers.stop > 1 << 32:
        raise ValueError(f"A seed has 2**32 replicates, but reps is {reps!r}. Use several seeds.")
    return numbers


def numbered(reps: range, bytes_each: int) -> np.ndarray:
    """The numbers as an array, if what is made for each of them can be held."""
    require_memory(len(reps) * bytes_each, f"{len(reps):,} replicates", "Ask for fewer at a time.")
    return np.arange(reps.start, reps.stop, dtype=np.uint32)


def words(seed: Array, slot: Array | int, index: Array) -> tuple[Array, Array]:
    """Two random uint32 for each broadcast `seed (..., 2)`, `slot` and `index`."""
    counters = _OWN + xp.asarray(slot, xp.uint32), xp.asarray(index, xp.uint32)
    return ops.threefry(seed[..., 0], seed[..., 1], *counters)


def _uniform(word: Array) -> Array:
    """In (0, 1], from the upper 31 bits."""
    return ((word >> 1).astype(xp.int32).astype(xp.float32) + 0.5) * 2.0**-31


def _quarter_sine(x: Array) -> Array:
    """sin(πx/2) on [−1, 1], to float32 rounding."""
    series: Any = 0.0
    for coefficient in reversed(_SINE):
        series = series * (x * x) + coefficient
    return series * x


def _normal_pair(first: Array, second: Array) -> tuple[Array, Array]:
    """Box and Muller's transform, with an angle on half the circle and a radius of either sign."""
    radius = xp.sqrt(xp.abs(2 * xp.log(_uniform(first))))
    signed = ops.once(xp.where(first & 1 == 1, radius, -radius))
    angle = second.astype(xp.int32).astype(xp.float32) * 2.0**-31
    pair = signed * _quarter_sine(angle), signed * _quarter_sine(1 - xp.abs(angle))
    return ops.once(pair[0]), ops.once(pair[1])


def normal(key: Seed, shape: int | Sequence[int] = (), dtype: Any = float) -> Array:
    """Standard normal draws, faster on a CPU than float64 ones from `jax.random.normal`.

    The draws have float32 resolution whatever the `dtype`, and reach 6.6 standard deviations.

    Examples:
        >>> import jax, hatrix as hx
        >>> hx.normal(jax.random.key(0), (100, 4)).shape
        (100, 4)
    """
    sizes = [count("shape", n, 0) for n in (shape if isinstance(shape, Sequence) else [shape])]
    size = math.prod(sizes)
    if not xp.issubdtype(dtype, xp.floating):
        raise TypeError(f"dtype must be a floating-point type, but got {dtype!r}.")
    if size > 1 << 32:
        raise ValueError(f"A key gives 2**32 draws, but shape is {shape}. Split the key.")
    pair = _normal_pair(*words(read_seed(key, "key"), 0, xp.arange(-(-size // 2), dtype=xp.uint32)))
    flat = ops.once(xp.concatenate(pair))
    return flat[:size].reshape(sizes).astype(jax.dtypes.canonicalize_dtype(dtype))


def normals(seed: Array, index: Array, number: int) -> Array:
    """`(number, b)` float32 standard normals, for the replicates `index (b,)`."""
    slots = np.arange(-(-number // 2))[:, None]
    pair = _normal_pair(*words(seed, slots, index))
    return ops.once(xp.concatenate(pair))[:number]


def chi_squares(seed: Array, index: Array, df: Array) -> Array:
    """`(k, b)` float32 χ² draws on whole `df (k, b)`, independent of `normals`.

    Marsaglia and Tsang's method: for x normal and w = x/√(9d), d(1 + w)³ is gamma of shape d + 1/3
    if kept with probability exp(3d·(log(1 + w) − w + w²/2 − w³/3)). Each round offers two
    candidates, so that a tile seldom needs a second.
    """
    d = xp.maximum(df, 2).astype(xp.float32) / 2 - 1 / 3
    k, stride = len(df), 1 / xp.sqrt(9 * d)

    def candidate(x: Array, word: Array) -> Array:
        w = xp.maximum(x * stride, -1)
        series = -((w * w) ** 2) * (1 / 4 - w * (1 / 5 - w * (1 / 6 - w * (1 / 7 - w / 8))))
        direct = xp.log(1 + w) - w * (1 - w * (1 / 2 - w / 3))
        kept = xp.log(_uniform(word)) < 3 * d * xp.where(xp.abs(w) < 0.125, series, direct)
        return xp.where(df < 2, x * x, xp.where(kept, 2 * d * (1 + w) * (1 + w) ** 2, -1))

    def offer(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        slot, found = carry
        first, second = words(seed, slot + xp.arange(2 * k, dtype=xp.uint32)[:, None], index)
        for x, word in zip(
            _normal_pair(first[:k], second[:k]), (first[k:], second[k:]), strict=True
        ):
            found = xp.where(found < 0, candidate(x, word), found)
        return slot + 2 * k, found

    shape = np.broadcast_shapes(df.shape, index.shape, seed.shape[:-1])
    start = xp.uint32(1 << 30), xp.full(shape, -1, xp.float32)
    return xp.where(df > 0, ops.while_loop(lambda c: xp.any(c[1] < 0), offer, start)[1], 0)
