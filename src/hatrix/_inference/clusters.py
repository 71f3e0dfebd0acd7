"""Cluster-robust covariances: Liang and Zeger's, and Bell and McCaffrey's CR2.

CR2 multiplies the residuals of cluster i by Aᵢ = (I − QᵢQᵢᵀ)^(+1/2), with the rows whitened by
their weights. As AᵢQᵢ = Qᵢ(I − QᵢᵀQᵢ)^(+1/2), the root is taken of whichever matrix is smaller.
Where I − QᵢᵀQᵢ is singular, the cluster alone determines a direction, as its own dummy does. The
residuals then say nothing of that direction's variance, and tests that involve it are undefined.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hatrix._errors import join
from hatrix._execution import Array, ops, xp
from hatrix._inference.crossing import Adjusted
from hatrix._inference.hypotheses import dimension
from hatrix._inference.numerics import positive, root
from hatrix._inference.roots import inverse_root
from hatrix._inference.sandwich import Meat, Sandwich, mixed, sandwich
from hatrix._inference.satterthwaite import Long, Pairs, Sampling, Separate, Short, pool, products
from hatrix._kernel import (
    Block,
    Solution,
    is_fused,
    length,
    orthonormal_basis,
    trailing,
    weighted_sums,
)
from hatrix._layouts import Levels

Sizes = tuple[tuple[int, int], ...]
"""The `size` and `most` of each `Factor`."""


Others = tuple[Array, Solution] | Adjusted | None
"""Further columns of the design, orthogonal to these, and their solution. Or their result."""


class Clustered(Sandwich):
    """Its `degrees` are one fewer than the clusters in use."""

    def num_clusters(self, solution: Solution) -> Array:
        return self.degrees + 1


class SmallSample(Clustered):
    """CR2, whose tests have their own df."""

    sampling: Sampling

    def _wishart_df(self, basis: Array) -> Array:
        q = dimension(basis)
        unseen = xp.sum(ops.einsum("btki,bij->btkj", basis, self.blind) * basis, (2, 3))
        testable = (q > 0) & (q <= self.degrees[:, None] + 1) & (unseen < 1e-6)
        variation = ops.cond(
            testable.any(), lambda: self.sampling.variation(basis) + 0 * unseen, lambda: 0 * unseen
        )
        return xp.where(testable & (variation > 0), q * (q + 1) / positive(variation), xp.nan)

    def df(self, solution: Solution, loadings: Array) -> Array:
        unit = loadings / positive(length(loadings))[..., None]
        return _or(self._wishart_df(unit[:, :, None]), self.degrees[:, None])

    def joint_df(self, solution: Solution, basis: Array) -> tuple[Array, Array]:
        """Hotelling's T² on η df is a multiple of F on η − q + 1."""
        eta, q = _or(self._wishart_df(basis), 0), dimension(basis)
        df = xp.where(eta > 0, xp.maximum(eta - q + 1, 0), 0)
        return df, df / positive(eta)


def _or(values: Array, otherwise: Array | float) -> Array:
    return xp.where(xp.isnan(values), otherwise, values)


def _in_use(levels: Levels, codes: Array, block: Block) -> Array:
    """`(b,)`: the clusters with a row in use, or 0 if such a row has no label."""
    used = block.ones()
    count = xp.sum(levels.sums(used) > 0, -1, dtype=np.int32)
    return xp.where(xp.any((codes < 0) & (used > 0), -1), 0, count)


def clustered(
    solution: Solution, block: Block, counted: Array | None, *codes: Array, sizes: Sizes
) -> tuple[Sandwich, Array]:
    """With Stata's factor, in which absorbed effects are `counted (b,)` parameters.

    Two ways of clustering come with their cells, whose meat is taken off the sum of theirs.
    """
    levels = [Levels.of(own, *size) for own, size in zip(codes, sizes, strict=True)]
    counts = [_in_use(*each, block) for each in zip(levels, codes, strict=True)]
    count = functools.reduce(xp.minimum, counts)
    df = solution.nobs - solution.live - (0 if counted is None else counted)
    factor = (solution.nobs - 1) / positive(df)

    def meat(Q: Array, mixture: Array | None, pulls: Array) -> Meat:
        scores, parts = pulls[..., None] * Q, []
        for sign, own, number in zip((1, 1, -1), levels, counts, strict=False):
            sums = mixed(own.sums(scores), mixture)
            times = sign * factor * number / positive(number - 1)
            parts.append(times[:, None, None] * ops.einsum("bgi,bgj->bij", sums, sums))
        blind = (count < 2)[:, None, None] * xp.eye(Q.shape[-1])
        constant = weighted_sums(Q, block.row_weights)[0]
        return Meat(functools.reduce(xp.add, parts), blind, count - 1, constant)

    return sandwich(solution, block, meat, Clustered)


class _Class(NamedTuple):
    """What CR2 makes of the design's rows in some clusters."""

    sampling: Any
    blind: Array
    scores: Callable[[Array], Array]
    """`(b, g, p)` from the whitened residuals `(b, m)`."""


def _long(B: Array, sums: Callable[[Array], Array], p: int) -> _Class:
    M, null = (a[..., -p:] for a in inverse_root(B))
    own, U = B[..., -p:, -p:] - null[..., -p:, :], products(B, M)
    blind = null[..., -p:, :].sum(1)
    return _Class(Long(U, own), blind, lambda e: products(sums(e)[..., None], M)[:, :, 0])


def _listed(Q: Array, table: Array, p: int, in_order: bool) -> _Class:
    """For the clusters whose rows are in `table (g, m)`, which −1 pads, or which are `in_order`."""
    (g, m), r = table.shape, Q.shape[-1]

    def arranged(values: Array) -> Array:
        if in_order:
            return values.reshape(len(values), g, m, *values.shape[2:])
        taken = xp.take(values, xp.maximum(table, 0), 1, mode="clip")
        return xp.where(trailing(table[None] >= 0, taken.ndim), taken, 0)

    rows = arranged(Q)

    def sums(of: Array, e: Array) -> Array:
        if not is_fused(r):
            return ops.einsum("bgm,bgmp->bgp", arranged(e), of)
        return xp.stack(ops.sums([arranged(e) * q for q in xp.unstack(of, axis=-1)]), -1)

    if m >= r:
        flat, ones = rows.reshape(-1, m, r), xp.ones((1, m))
        B = weighted_sums(flat, ones, ones)[1] if is_fused(r) else products(rows, rows)
        return _long(B.reshape(-1, g, r, r), functools.partial(sums, rows), p)
    A, null = inverse_root(ops.einsum("bgir,bgjr->bgij", rows, rows))
    alone, adjusted = (
        ops.einsum("bgij,bgjr->bgir", *a) for a in ((null, rows), (A, rows[..., -p:]))
    )
    blind = ops.einsum("bgmi,bgmj->bij", alone[..., -p:], alone[..., -p:])
    return _Class(Short(rows - alone, adjusted), blind, functools.partial(sums, adjusted))


def _classes(
    solution: Solution,
    block: Block,
    levels: Levels,
    tables: tuple | None,
    others: Others,
    in_order: bool,
) -> list[_Class]:
    if isinstance(others, Adjusted):
        rows = others.rows * root(block.row_weights)[..., None]
        return [_Class(others.sampling, others.blind, lambda e: levels.sums(e[..., None] * rows))]
    Q, p = orthonormal_basis(block, solution), block.X.shape[-1]
    if others is not None:
        Q = join([orthonormal_basis(block._replace(X=others[0]), others[1]), Q], -1)
    if block.weights is not None:
        Q = Q * root(block.row_weights)[..., None]
    if tables is not None:
        return [_listed(Q, table[0], p, in_order) for table in tables]
    columns = xp.moveaxis(Q, -1, 0)
    B = ops.scan(lambda _, q: (None, levels.sums(q[..., None] * Q)), None, columns)[1]
    return [_long(xp.moveaxis(B, 0, -1), lambda e: levels.sums(e[..., None] * Q), p)]


def _sampling(classes: list[_Class], most: int) -> Sampling:
    """In the form that is smaller, unless pooling would take long."""
    found = tuple(kind.sampling for kind in classes)
    if isinstance(first := found[0], Pairs):
        return first
    r, p = first.width, first[1].shape[-1]
    return pool(found) if p**3 <= (r + p) * most and r * p <= 100 else Separate(found)


def cr2_sampling(
    design: Solution,
    block: Block,
    codes: Array,
    tables: tuple | None,
    others: Others,
    *,
    sizes: Sizes,
    in_order: bool,
) -> Sampling:
    """The part of `cr2` that is the same for every response."""
    return _sampling(
        _classes(design, block, Levels.of(codes, *sizes[0]), tables, others, in_order), sizes[0][1]
    )


def cr2(
    solution: Solution,
    block: Block,
    codes: Array,
    tables: tuple[Array, ...] | None,
    others: Others,
    *,
    sizes: Sizes,
    in_order: bool,
    sampling: bool,
) -> tuple[Sandwich, Array]:
    """`tables` list the rows by cluster, if all models have the same clusters."""
    levels = Levels.of(codes, *sizes[0])
    classes, count = (
        _classes(solution, block, levels, tables, others, in_order),
        _in_use(levels, codes, block),
    )
    blind = sum(kind.blind for kind in classes)
    blind = xp.where((count < 2)[:, None, None], xp.eye(block.X.shape[-1]), blind)

    def meat(Q: Array, mixture: Array | None, pulls: Array) -> Meat:
        if isinstance(others, Adjusted) and others.counted is not None:
            # Leverage that the approximation has missed is spread evenly over the rows.
            left = solution.nobs - solution.live - others.counted
            pulls = pulls * xp.sqrt(xp.maximum(left / positive(solution.df_resid), 1))[:, None]
        e = pulls if block.weights is None else pulls / positive(root(block.row_weights))
        scores = mixed(xp.concatenate([kind.scores(e) for kind in classes], 1), mixture)
        constant = weighted_sums(Q, block.row_weights)[0]
        return Meat(ops.einsum("bgi,bgj->bij", scores, scores), blind, count - 1, constant)

    kept: Any = _sampling(classes, sizes[0][1]) if sampling else None
    return sandwich(solution, block, meat, functools.partial(SmallSample, sampling=kept))
