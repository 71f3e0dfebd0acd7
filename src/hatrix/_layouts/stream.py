"""Rows that arrive in chunks, of which only a digest is kept."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hatrix._execution import Array, Operand, aligned_empty, redo, round_down, run, tile_bytes
from hatrix._kernel import Digest, digest_quickly, digest_stably, merge, read_block

SPAN = 512  # rows in one Householder factorisation, which then stays in cache
RADIX = 16  # digests in one merge


class DigestTree:
    """Merges digests in a balanced tree, so that rounding and memory grow as log n."""

    def __init__(self, batch: tuple[int, ...]) -> None:
        self.batch, self.levels = batch, list[Digest]()

    def _join(self, parts: Sequence[Digest]) -> Digest:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, len(self.batch)), *parts)

    def _merge(self, parts: Digest) -> Digest:
        """Each `RADIX` of the `parts (..., k)` as one. Digests of no rows fill the last."""
        axis = len(self.batch)

        def fold(leaf: np.ndarray) -> np.ndarray:
            widths = [(0, -leaf.shape[axis] % RADIX if i == axis else 0) for i in range(leaf.ndim)]
            groups = -(-leaf.shape[axis] // RADIX)
            return np.pad(leaf, widths).reshape(*self.batch, groups, RADIX, *leaf.shape[axis + 1 :])

        return run(merge, Operand(jax.tree.map(fold, parts), axis + 1))

    def add(self, parts: Digest, level: int = 0) -> None:
        """Take in `parts (..., k)`."""
        if level == len(self.levels):
            self.levels.append(parts)
        else:
            self.levels[level] = self._join([self.levels[level], parts])
        waiting = self.levels[level]
        full = waiting.nobs.shape[-1] // RADIX * RADIX
        if full:
            before = (slice(None),) * len(self.batch)
            self.levels[level] = jax.tree.map(lambda a: a[(*before, slice(full, None))], waiting)
            self.add(
                self._merge(jax.tree.map(lambda a: a[(*before, slice(full))], waiting)), level + 1
            )

    def result(self) -> Digest:
        parts = self._join(self.levels)
        while parts.nobs.shape[-1] > 1:
            parts = self._merge(parts)
        return jax.tree.map(lambda leaf: leaf.take(0, len(self.batch)), parts)


class RowBuffer:
    """Collects chunks of any size, and summarizes them in blocks of one shape."""

    def __init__(self, tree: DigestTree, p: int, omit: bool) -> None:
        self.tree, self.omit, self.filled, self.weighted = tree, omit, 0, False
        rows = 2 * tile_bytes() // (max(math.prod(tree.batch), 1) * (p + 2) * 8)
        self.span = max(min(SPAN, rows), 4 * (p + 2))
        self.size = self.span * round_down(rows // self.span)
        shape = (*tree.batch, self.size)
        self.columns = [aligned_empty(shape + core, float) for core in [(p,), (), ()]]

    def add(self, X: np.ndarray, y: np.ndarray, weights: Any, offset: Any) -> None:
        done, n = 0, X.shape[-2]
        self.weighted |= weights is not None
        ready = offset is None and not self.weighted and X.shape[:-1] == y.shape
        while done < n:
            count = min(n - done, self.size - self.filled)
            source, target = slice(done, done + count), slice(self.filled, self.filled + count)
            done += count
            if ready and count == self.size:
                self._digest(X[..., source, :], y[..., source])
                continue
            self.columns[0][..., target, :] = X[..., source, :]
            self.columns[1][..., target] = y[..., source]
            if offset is not None:
                self.columns[1][..., target] -= offset[..., source]
            self.columns[2][..., target] = 1 if weights is None else weights[..., source]
            self.filled = (self.filled + count) % self.size
            if not self.filled:
                self._digest(*self.columns[: 2 + self.weighted])

    def flush(self) -> None:
        """Summarize the last rows. A short stream need not compile both ways of doing that."""
        before, stop = (slice(None),) * len(self.tree.batch), max(self.filled, 1)
        rest = [column[(*before, slice(stop + -stop % self.span))] for column in self.columns]
        for column in rest:
            column[(*before, slice(self.filled, None))] = 0
        self._digest(*rest, quickly=False)

    def _digest(self, *columns: np.ndarray, quickly: bool = True) -> None:
        batch = self.tree.batch

        def cut(column: np.ndarray) -> Operand:
            length, *core = column.shape[len(batch) :]
            blocks = column.reshape(*batch, length // self.span, self.span, *core)
            return Operand(blocks, len(batch) + 1, real=True)

        rows = [*map(cut, columns)]
        options: dict[str, Any] = {"scratch": 3 * self.span * columns[0].shape[-1]}
        options["omit"] = self.omit
        found = run(_digest_quickly if quickly else _digest_stably, *rows, **options)
        self.tree.add(redo(_digest_stably, *found, *rows, **options) if quickly else found)


def _digest_quickly(*rows: Any, omit: bool) -> tuple[Digest, Array]:
    return digest_quickly(read_block(*rows, omit=omit))


def _digest_stably(*rows: Any, omit: bool) -> Digest:
    return digest_stably(read_block(*rows, omit=omit))
