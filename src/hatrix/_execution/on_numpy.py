"""The primitives of the NumPy engine. `on_jax` has the same names, and says what each does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

FUSES, UNROLLED = False, 0
_SMALL = 500_000  # multiplications up to which OpenBLAS starts no threads to compete with ours
_STRIP = 32  # columns


def stop_gradient(values: Any) -> Any:
    return values


once = stop_gradient


def cond(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    return if_true() if condition else if_false()


def shortcut(applies: Callable[[], Any], short: Callable[[], Any], usual: Callable[[], Any]) -> Any:
    return short() if applies() else usual()


def while_loop(unfinished: Callable, step: Callable, state: Any) -> Any:
    while unfinished(state):
        state = step(state)
    return state


def fori_loop(start: Any, stop: Any, step: Callable, state: Any) -> Any:
    for i in range(start, stop):
        state = step(i, state)
    return state


def scan(step: Callable, state: Any, items: Any, reverse: bool = False, unroll: int = 1) -> Any:
    leaves, tree = jax.tree.flatten(items)
    order, outputs = slice(None, None, -1 if reverse else 1), []
    for item in zip(*(leaf[order] for leaf in leaves), strict=True):
        state, output = step(state, jax.tree.unflatten(tree, item))
        outputs.append(output)
    if not outputs or outputs[0] is None:
        return state, None
    return state, jax.tree.map(lambda *rows: np.array(rows), *outputs[order])


over_columns = scan


def einsum(subscripts: str, *operands: np.ndarray) -> np.ndarray:
    """Products of two arrays go to BLAS, which `np.einsum` finds only after a slow search."""
    if len(operands) != 2:
        return np.einsum(subscripts, *operands, optimize="greedy")
    left, right = operands
    plan = _plan(subscripts, left.shape, right.shape)
    if plan is None:
        return np.einsum(subscripts, left, right)
    (left_order, left_shape), (right_order, right_shape), (shape, order) = plan
    left = left.transpose(left_order).reshape(left_shape)
    right = right.transpose(right_order).reshape(right_shape)
    return _matmul(left, right).reshape(shape).transpose(order)


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A product with a short side goes in small pieces, which takes half the time."""
    (count, m, k), n = left.shape, right.shape[-1]
    rows = _SMALL // max(k * min(m, n), 1) // 8 * 8
    if not 16 <= rows < max(m, n):
        return left @ right
    if m < n:
        return _matmul(right.mT, left.mT).mT
    out, whole = np.empty((count, m, n), np.result_type(left, right)), m - m % rows
    right = np.ascontiguousarray(right)
    pieces, into = (a[:, :whole].reshape(count, -1, rows, a.shape[-1]) for a in (left, out))
    np.matmul(pieces, right[:, None], out=into)
    np.matmul(left[:, whole:], right, out=out[:, whole:])
    return out


@functools.lru_cache(maxsize=4096)
def _plan(subscripts: str, *shapes: tuple[int, ...]) -> tuple | None:
    """How to lay two arrays out for one `matmul`, and its result. None if that would not pay."""
    inputs, result = subscripts.split("->")
    spare = [
        len(s) - len(t.replace("...", "")) for t, s in zip(inputs.split(","), shapes, strict=True)
    ]
    spread = "".join(map(chr, range(945, 945 + max(spare))))
    left, right = (
        t.replace("...", spread[len(spread) - k :])
        for t, k in zip(inputs.split(","), spare, strict=True)
    )
    result = result.replace("...", spread)
    a, b = (
        dict(zip(names, s, strict=True)) for names, s in zip((left, right), shapes, strict=True)
    )
    summed = [c for c in left if c not in result]
    if sorted(summed) != sorted(c for c in right if c not in result):
        return None
    # An axis that only one array has in full belongs to its matrices, and needs no loop.
    rows = [c for c in result if a.get(c, 1) != 1 and b.get(c, 1) == 1]
    columns = [c for c in result if b.get(c, 1) != 1 and a.get(c, 1) == 1]
    loop = [c for c in result if c not in rows + columns]
    size = {c: a[c] if a.get(c, 1) != 1 else b.get(c, 1) for c in result + left}
    m, k, n = (math.prod(size[c] for c in group) for group in (rows, summed, columns))
    if any(a[c] != b[c] for c in summed) or (m * k * n <= 32 and min(m, n) == 1):
        return None

    def layout(names: str, *groups: list[str]) -> list[int]:
        order = [names.index(c) for group in groups for c in group if c in names]
        return order + [i for i in range(len(names)) if i not in order]

    count, found = math.prod(size[c] for c in loop), loop + rows + columns
    return (
        (layout(left, loop, rows, summed), (count, m, k)),
        (layout(right, loop, summed, columns), (count, k, n)),
        ([size[c] for c in found], [found.index(c) for c in result]),
    )


def alike(values: np.ndarray) -> np.ndarray:
    return values[:1] if len(values) > 1 and (values == values[:1]).all() else values


def sums(terms: Sequence[np.ndarray], axis: int = -1) -> list[np.ndarray]:
    terms = np.broadcast_arrays(*terms)
    if axis == -1 and terms[0].shape[-1] < 256:  # NumPy is slow to start each short sum
        return [term @ np.ones(term.shape[-1]) for term in terms]
    return [term.sum(axis) for term in terms]


dots = np.vecdot


def fold(operation: str, values: np.ndarray, axis: int) -> np.ndarray:
    combine = getattr(np, operation)
    if axis == -1 and 0 < values.shape[-1] < 12 and values.size > 2048:
        return functools.reduce(combine, (values[..., j] for j in range(values.shape[-1])))
    return combine.reduce(values, axis)


def contract(*factors: np.ndarray) -> np.ndarray:
    *matrices, last = factors
    if len(last) == 1 and last.shape[1] > 16 and matrices[0].strides[2] > 8 * last.shape[1]:
        return (functools.reduce(np.multiply, matrices).transpose(2, 0, 1) @ last.T)[..., 0].T
    return np.einsum(",".join(["kqb"] * len(factors)) + "->kb", *factors)


def models_last(matrices: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrices)


def subtract_outer(table: np.ndarray, multiples: Any, row: Any, j: Any) -> np.ndarray:
    later, multiples = table[j + 1 :], -multiples[j + 1 :]
    later += multiples[:, None] * row
    later[:, j] = multiples
    return table


def from_quarters(a: Any, b: Any, c: Any, d: Any) -> np.ndarray:
    half, size = len(a), len(a) + len(d)
    whole = np.empty((a.shape[-1], size, size)).transpose(1, 2, 0)  # as matrix products like it
    whole[:half, :half], whole[half:, half:] = a, d
    whole[:half, half:], whole[half:, :half] = (0 if part is None else part for part in (b, c))
    return whole


def cross_products(X: Any, y: Any, origin: Any, weights: Any) -> np.ndarray:
    """The lower triangle in strips, and rows in runs, so that every product is a small one.

    Column 0 goes apart, as NumPy would hand a square AᵀA to a routine that is slow on small ones.
    """
    models, rows, p = X.shape
    runs = -(-rows // max(_SMALL // (min(_STRIP, p) * p), 64))
    padded, found = rows + -rows % runs, np.empty((models, p + 2, p + 2))
    A, B = np.empty((models, padded, p)), np.ones((models, 2, padded))
    A[:, rows:], B[..., rows:], point = 0, 0, origin[:, None, :p]
    if p < 16:  # subtracting whole arrays is one loop, where broadcasting starts one for each row
        point = np.repeat(point, rows, 1)
        A = point if padded == rows else A
    np.subtract(X, point, out=A[:, :rows])
    np.subtract(y, origin[:, p:], out=B[:, 0, :rows])
    left, weighted = A, B
    if weights is not None:
        w = weights if padded == rows else np.pad(weights, [(0, 0), (0, padded - rows)])
        A[w == 0], B[:, 1] = 0, w != 0
        np.copyto(B[:, 0], 0, where=w == 0)
        if w.dtype != bool:
            left, weighted = A * w[..., None], B * w[:, None]
    np.vecdot(left[..., 0], A[..., 0], out=found[:, 0, 0])
    np.matmul(weighted, A, out=found[:, p:, :p])
    np.vecdot(weighted[:, :, None], B[:, None], out=found[:, p:, p:])
    left, A = (a.reshape(models, runs, -1, p) for a in (left, A))
    strips = [slice(max(j, 1), min(j + _STRIP, p)) for j in range(0, p, _STRIP)]
    for strip in strips:
        factors, part = (left[..., strip].mT, A[..., : strip.stop]), found[:, strip, : strip.stop]
        if runs == 1:
            np.matmul(*factors, out=part[:, None])
        else:
            np.matmul(*factors).sum(1, out=part)
    for strip in [*strips, slice(p, p + 2)]:
        found[:, : strip.start, strip] = found[:, strip, : strip.start].mT
    return found.transpose(1, 2, 0)


def sum_over(function: Callable[[np.ndarray], Any], nodes: np.ndarray, like: np.ndarray) -> Any:
    """As many nodes at a time as stay in the cache, on a new leading axis."""
    step = max(1, (1 << 14) // max(like.size, 1))
    columns = np.moveaxis(nodes, 0, -1).reshape(*nodes.shape[1:], -1, *[1] * like.ndim)
    before = (slice(None),) * (nodes.ndim - 1)

    def part(i: int) -> Any:
        values = function(columns[(*before, slice(i * step, (i + 1) * step))])
        return jax.tree.map(lambda a: a.sum(0), values)

    return accumulate(part, -(-len(nodes) // step), np.add)


def accumulate(part: Callable[[Any], Any], steps: Any, merge: Callable, *like: Any) -> Any:
    found = part(0)
    for i in range(1, steps):
        found = jax.tree.map(merge, found, part(i))
    return found


def row_at(values: np.ndarray, index: Any) -> np.ndarray:
    return values[index]


def with_row(values: np.ndarray, index: Any, row: np.ndarray, axis: int = 0) -> np.ndarray:
    values = np.array(values)
    values.swapaxes(0, axis)[index] = np.expand_dims(row, axis).swapaxes(0, axis)[0]
    return values


def window_at(values: np.ndarray, start: Any, size: int, axis: int = 0) -> np.ndarray:
    return values.swapaxes(0, axis)[start : start + size].swapaxes(0, axis)


def windows_at(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    return values.take(starts[:, None] + np.arange(size), 0)


def _segments(merge: np.ufunc, values: Any, owners: Any, count: int, ordered: bool = False) -> Any:
    if not ordered:
        order = np.argsort(owners, kind="stable")
        values, owners = values[order], owners[order]
    edges = np.searchsorted(owners, np.arange(count + 1))
    found, present = np.zeros((count, *values.shape[1:]), values.dtype), edges[1:] > edges[:-1]
    if present.any():
        found[present] = merge.reduceat(values[: edges[-1]], edges[:-1][present])
    return found


segment_sum = functools.partial(_segments, np.add)
segment_max = functools.partial(_segments, np.maximum)


def leading_half(values: np.ndarray) -> np.ndarray:
    return ((values.view(np.int64) + (1 << 26)) >> 27 << 27).view(np.float64)


def each_matrix(function: Callable[..., Any], *matrices: np.ndarray) -> Any:
    return function(*matrices)


def threefry(*words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Salmon and others' 20 rounds of add, rotate and xor, with the key added after each four."""
    keys = words[0], words[1], words[0] ^ words[1] ^ np.uint32(0x1BD11BDA)
    x, y = (a.copy() for a in np.broadcast_arrays(words[2] + keys[0], words[3] + keys[1]))
    carried = np.empty_like(y)
    for i in range(1, 6):
        for bits in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            x += y
            np.right_shift(y, 32 - bits, out=carried)
            y <<= bits
            y |= carried
            y ^= x
        x += keys[i % 3]
        y += keys[(i + 1) % 3] + np.uint32(i)
    return x, y


def _by_level(reduce: Callable, values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """`reduce(owners, numbers, size)` takes one column of all the models at a time."""
    models, core = max(len(values), len(codes)), values.shape[2:]
    owners = (codes if models == 1 else codes + count * np.arange(models)[:, None]).ravel()
    columns = np.broadcast_to(values, (models, *values.shape[1:])).reshape(len(owners), -1).T
    found = [reduce(owners, column, models * count) for column in columns]
    return np.stack(found, -1).reshape(models, count, *core)


def _maxima(owners: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    found = np.zeros(size, values.dtype)
    np.maximum.at(found, owners, values)
    return found


def _sums(owners: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    found = np.zeros(size, values.dtype)
    np.add.at(found, owners, values)
    return found


level_sums = functools.partial(_by_level, _sums)
level_maxima = functools.partial(_by_level, _maxima)


def level_values(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if len(codes) == 1:
        return values.take(codes[0], 1, mode="clip")
    return np.take_along_axis(values, codes, 1)


running_max = np.maximum.accumulate


def running_sums(values: np.ndarray, axis: int, from_end: bool = False) -> np.ndarray:
    turned = axis if from_end else ()
    return np.flip(np.cumsum(np.flip(values, turned), axis, values.dtype), turned)
