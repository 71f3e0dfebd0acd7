"""How much a CR2 covariance varies from sample to sample, which sets the df of its tests.

Pustejovsky and Tipton (2018), "Small-sample methods for cluster-robust variance estimation and
hypothesis testing in fixed effects models". With independent normal errors of variance 1, the
adjusted scores of clusters i and j have covariance Pᵢᵢ = QᵢᵀQᵢ and Pᵢⱼ = −UᵢᵀUⱼ, where
Uᵢ = QᵢᵀAᵢQᵢ. For q orthonormal directions, the variances of the q² entries of their estimated
covariance then add up to Σᵢⱼ tr(Pᵢⱼ²) + tr(Pᵢⱼ)². Those of a Wishart matrix on η df add up to
q(q + 1)/η, which gives η. For one direction it is Satterthwaite's df.

The sum over pairs is a product of sums over clusters, so nothing is quadratic in their number.
"""

from collections.abc import Callable
from typing import NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._kernel import is_fused, total


class Short(NamedTuple):
    """Clusters with fewer rows than the basis has columns, r. Only its last p are ever tested."""

    rows: Array
    """`(b, g, m, r)`: Qᵢ, less what the cluster alone determines."""
    adjusted: Array
    """`(b, g, m, p)`: AᵢQᵢ."""

    @property
    def width(self) -> int:
        return self.rows.shape[-1]

    def along(self, C: Array) -> tuple[Array, Array]:
        """Uᵢ `(b, t, g, r, q)` and Pᵢᵢ `(b, t, g, q, q)`, for the directions `C (b, t, q, p)`."""
        own, adjusted = (ops.einsum("bgmp,btqp->btgmq", a[..., -C.shape[-1] :], C) for a in self)
        U = ops.einsum("bgmr,btgmq->btgrq", self.rows, adjusted)
        return U, ops.einsum("btgms,btgmq->btgsq", own, own)

    def whole(self) -> tuple[Array, Array]:
        """The same, without the axis t, for all p directions."""
        own = self.rows[..., -self.adjusted.shape[-1] :]
        return products(self.rows, self.adjusted), products(own, own)


class Long(NamedTuple):
    """Other clusters: `U (b, g, r, p)` and Pᵢᵢ `(b, g, p, p)`."""

    U: Array
    own: Array

    @property
    def width(self) -> int:
        return self.U.shape[-2]

    def along(self, C: Array) -> tuple[Array, Array]:
        U, half = (ops.einsum("bgrp,btqp->btgrq", a, C) for a in self)
        return U, ops.einsum("btsp,btgpq->btgsq", C, half)

    def whole(self) -> tuple[Array, Array]:
        return self.U, self.own


class Separate(NamedTuple):
    """The clusters themselves, in classes of like size."""

    classes: tuple[Short | Long, ...]

    def variation(self, C: Array) -> Array:
        """`(b, t)`: the summed variances, for t sets of directions `C (b, t, q, p)`."""
        _, t, q, p = C.shape
        r = self.classes[0].width
        numbers = q * r * (r + sum(kind[0].shape[1] for kind in self.classes))
        turns = -(-t // max(1, (1 << 14) // numbers))  # many sets are taken a few at a time
        size = -(-t // turns)
        padded = xp.pad(C, ((0, 0), (0, turns * size - t), (0, 0), (0, 0)))

        def turn(_: None, C: Array) -> tuple[None, Array]:
            parts = zip(*(kind.along(C) for kind in self.classes), strict=True)
            U, own = (a.reshape(-1, *a.shape[2:]) for a in (xp.concatenate(a, 2) for a in parts))
            return None, _over_pairs(U, own, _traces, _all_traces).reshape(-1, size)

        found = ops.scan(turn, None, padded.reshape(-1, turns, size, q, p).swapaxes(0, 1))[1]
        return found.swapaxes(0, 1).reshape(-1, turns * size)[:, :t]


class Pooled(NamedTuple):
    """For few columns: the summed variances as a quadratic `form (b, p², p²)` in CᵀC."""

    form: Array

    def variation(self, C: Array) -> Array:
        projector = ops.einsum("btqi,btqj->btij", C, C).reshape(*C.shape[:2], -1)
        return xp.sum(ops.einsum("btx,bxy->bty", projector, self.form) * projector, -1)


class Pairs(NamedTuple):
    """For few clusters: every Pᵢⱼ, `(b, g², p, p)`."""

    P: Array

    def variation(self, C: Array) -> Array:
        def one(_: None, C: Array) -> tuple[None, Array]:
            half = ops.einsum("bgrp,bqp->bgrq", self.P, C)
            return None, _traces(ops.einsum("bsr,bgrq->bgsq", C, half), xp.ones((1, 1)))

        return ops.scan(one, None, C.swapaxes(0, 1))[1].T


Sampling = Pooled | Separate | Pairs


def pool(classes: tuple[Short | Long, ...]) -> Pooled:
    U, own = (xp.concatenate(a, 1) for a in zip(*(kind.whole() for kind in classes), strict=True))
    return _as_form(_over_pairs(U, own, _outer, _all_outer))


def as_pooled(sampling: Sampling) -> Pooled:
    if isinstance(sampling, Pairs):
        return _as_form(_outer(sampling.P, xp.ones((1, 1))))
    return sampling if isinstance(sampling, Pooled) else pool(sampling.classes)


def _as_form(moments: Array) -> Pooled:
    p = moments.shape[-1]
    return Pooled((moments + xp.moveaxis(moments, 1, -1)).reshape(-1, p * p, p * p))


def _over_pairs(U: Array, own: Array, listed: Callable, all_pairs: Callable) -> Array:
    """The sum over i and j of a quadratic function of Pᵢⱼ.

    `listed(P, weights)` sums it over some matrices, and `all_pairs(U)` over every UᵢᵀUⱼ. The terms
    i = j must come off the second again. They would swamp the rest for a cluster of leverage near
    1, so the pairs of such clusters, which are no more than the columns, are listed instead.
    """
    heavy = xp.sum(U * U, (2, 3)) > 1e3 * U.shape[-1]
    light, ones = xp.where(heavy[..., None, None], 0, U), xp.ones((1, U.shape[1]))
    found = listed(own, ones) - listed(products(light, light), ones) + all_pairs(light)
    place = xp.where(heavy, xp.cumsum(heavy, 1), 0)

    def add_heavy(k: Array, found: Array) -> Array:
        def add() -> Array:
            one = ops.einsum("bg,bgrq->brq", 1.0 * (place == k), U)
            times = xp.where(place == k, 0.0, xp.where(heavy, 1.0, 2.0))
            return found + listed(ops.einsum("brs,bgrq->bgsq", one, U), times)

        return ops.cond(xp.any(place == k), add, lambda: found)

    most = min(U.shape[1], U.shape[2] + 1)
    return ops.cond(
        heavy.any(), lambda: ops.fori_loop(1, most + 1, add_heavy, found), lambda: found
    )


def products(left: Array, right: Array) -> Array:
    """leftᵀ·right for each cluster. Compiled code is faster with tiny ones written out."""
    if is_fused(max(*left.shape[-2:], right.shape[-1])):
        return total(left[..., None] * right[..., None, :], -3)
    return ops.einsum("bgmi,bgmj->bgij", left, right)


def _traces(P: Array, weights: Array) -> Array:
    return xp.sum(weights * (xp.sum(P * P.mT, (2, 3)) + xp.trace(P, axis1=2, axis2=3) ** 2), 1)


def _all_traces(U: Array) -> Array:
    def add(found: Array, column: Array) -> tuple[Array, None]:
        K = ops.einsum("bge,bgfq->befq", column, U)
        return found + xp.sum(K * (K + K.swapaxes(1, 2)), (1, 2, 3)), None

    return ops.scan(add, 0 * U[:, 0, 0, 0], xp.moveaxis(U, -1, 0))[0]


def _outer(P: Array, weights: Array) -> Array:
    return ops.einsum("bgij,bgkl->bijkl", P * weights[..., None, None], P)


def _all_outer(U: Array) -> Array:
    K = ops.einsum("bgei,bgfk->befik", U, U)
    return ops.einsum("befik,befjl->bijkl", K, K)
