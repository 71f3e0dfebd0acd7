"""The groups of `by=` fitted in batches of like size, for models that need equal batches."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from hatrix._execution import Array, Operand, common, prepare, require_memory
from hatrix._fitting.fit import Fit
from hatrix._fitting.mixed import MixedFit
from hatrix._inference.clusters import SmallSample
from hatrix._inference.estimate import Estimate
from hatrix._inference.satterthwaite import as_pooled

UNUSED = np.iinfo(np.int32).max
"""The key of a place that a model with fewer levels leaves empty."""


def in_batches(
    rows: np.ndarray, codes: np.ndarray, size: int, spare: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of `size` groups, and their `rows` in order `(groups, m)`, padded with −1.

    `codes` are the groups of those rows. A batch is at least a third full, but for `spare` places.
    """
    counts, ordered = np.bincount(codes, minlength=size), rows[np.argsort(codes, kind="stable")]
    ordered = np.append(ordered, -1)
    starts, left = np.cumsum(counts) - counts, np.argsort(-counts, kind="stable")
    while len(left):
        places = np.arange(max(int(counts[left[0]]), 1))
        fitting = np.cumsum(len(places) - 3 * np.maximum(counts[left], 1)) <= spare
        members, left = np.split(left, [max(int(fitting.sum()), 1)])
        members = np.sort(members)
        found = ordered.take(starts[members, None] + places, mode="clip")
        yield members, np.where(places < counts[members, None], found, -1)


class Piece(NamedTuple):
    """The random effects of some groups: `([k], groups, levels, q)` for each term, with keys."""

    groups: np.ndarray
    effects: tuple[Array, ...]
    keys: tuple[Array, ...]


class PiecedFit(MixedFit):
    """Its random effects are padded to the most levels of any group only when asked for."""

    _pieces: tuple[Piece, ...] = common(default=())

    def _padded(self) -> MixedFit:
        own = {f.name: getattr(self, f.name) for f in dataclasses.fields(MixedFit)}
        if self._pieces:
            groups, effects, keys = zip(*self._pieces, strict=True)
            own["_effects"] = _joined(effects, groups, self.shape)
            own["_keys"] = _joined(keys, groups, self.shape, UNUSED)
        return MixedFit(**own)

    @property
    def random_effects(self) -> tuple[Array, ...]:
        return self._padded().random_effects

    @property
    def levels(self) -> tuple[np.ndarray, ...]:
        return self._padded().levels

    def predict(self, X_new: Any, *, offset: Any = None, random_effects: Any = None) -> Array:
        fit: Any = super() if random_effects is None else self._padded()
        return fit.predict(X_new, offset=offset, random_effects=random_effects)

    def __getitem__(self, key: Any) -> Self:
        return self._padded()[key]  # type: ignore[return-value]


def pieces_of(fit: MixedFit, count: int) -> tuple[Piece, ...]:
    """For a fit to `count` groups."""
    if isinstance(fit, PiecedFit):
        return fit._pieces
    return (Piece(np.arange(count), fit.random_effects, fit._keys),)


def join(fits: Sequence[Fit], groups: Sequence[np.ndarray]) -> Fit:
    """One fit, from those whose last batch axes run over these groups."""
    first, shape = fits[0], (*fits[0].shape[:-1], sum(map(len, groups)))
    if len(fits) == 1:
        return first
    estimates = [fit._estimate for fit in fits]
    if isinstance(first._estimate.covariance, SmallSample):
        estimates = [_with_pooled_df(estimate, len(shape)) for estimate in estimates]
    elif len(set(map(jax.tree.structure, estimates))) > 1:
        estimates = list(map(_without_fingerprint, estimates))
    joined = dataclasses.replace(first, _estimate=_joined(estimates, groups, shape))
    mixed = [fit for fit in fits if isinstance(fit, MixedFit)]
    if not mixed:
        return joined
    own = {field.name: getattr(joined, field.name) for field in dataclasses.fields(joined)}
    own["_parameters"] = _joined([fit._parameters for fit in mixed], groups, shape, np.nan)
    if mixed[0]._effects and mixed[0]._keys:
        pieces = (Piece(g, f._effects, f._keys) for g, f in zip(groups, mixed, strict=True))
        own.update(_effects=(), _keys=())
        return PiecedFit(**own, _pieces=tuple(pieces))
    own["_effects"] = _joined([fit._effects for fit in mixed], groups, shape, np.nan)
    return MixedFit(**own | {"_keys": _joined([f._keys for f in mixed], groups, shape, UNUSED)})


def _with_pooled_df(estimate: Any, ndim: int) -> Estimate:
    """That form does not depend on the number of clusters."""
    pooled = prepare(as_pooled, Operand(estimate.covariance.sampling, ndim)).value
    return estimate._replace(covariance=dataclasses.replace(estimate.covariance, sampling=pooled))


def _without_fingerprint(estimate: Any) -> Estimate:
    evidence = estimate.covariance.evidence._replace(fingerprint=None)
    return estimate._replace(covariance=dataclasses.replace(estimate.covariance, evidence=evidence))


def _joined(trees: Sequence, groups: Sequence, shape: tuple[int, ...], fill: float = 0) -> Any:
    """Leaves that are longer for some groups are padded with `fill`."""
    ndim = len(shape)

    def join(*leaves: Array) -> Array:
        whole = np.max([leaf.shape for leaf in leaves], 0)
        whole[ndim - 1] = shape[-1]
        require_memory(8 * math.prod(whole.tolist()), "These groups, padded", "Fit fewer groups.")
        found = np.full(whole, fill, leaves[0].dtype)
        for members, leaf in zip(groups, leaves, strict=True):
            found[(*[slice(None)] * (ndim - 1), members, *map(slice, leaf.shape[ndim:]))] = leaf
        return found

    return jax.tree.map(join, *trees)
