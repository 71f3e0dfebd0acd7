"""CR2 beside absorbed factors that cut across the clusters, without writing out their dummies D.

The scores need AᵢQᵢ = (I − Hᵢᵢ)^(+1/2)·Qᵢ, where Hᵢᵢ is cluster i's block of the hat matrix of
[D X]. Lanczos' method finds that from a few products with Hᵢᵢ, for all clusters at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from hatrix._execution import Array, ops, xp
from hatrix._inference.hats import Factored, Shares, Solved, each_column
from hatrix._inference.numerics import positive, root
from hatrix._inference.roots import inverse_root
from hatrix._inference.satterthwaite import Long, Pairs, products
from hatrix._kernel import Block, Solution, orthonormal_basis, row_products
from hatrix._layouts import Levels, pick

HARD = 256
"""So many clusters may take every step. Those of high leverage need them, and they are few."""

BELOW_ONE = 1 - 5e-10  # rounding must not lift an eigenvalue of Hᵢᵢ above 1


class Adjusted(NamedTuple):
    """What CR2 needs of the design."""

    rows: Array
    """`(b, n, p)`: AᵢQᵢ."""
    blind: Array
    sampling: Long | Pairs
    counted: Array | None
    """`(b,)`: how much of the rank of D an approximate Hᵢᵢ accounts for."""


def adjust(
    design: Solution,
    block: Block,
    codes: Array,
    tables: tuple[Array, ...],
    hat: Factored | Solved | Shares,
) -> Adjusted:
    """The `tables` list the rows of each cluster, in the order of the `codes`."""
    Q, rough = orthonormal_basis(block, design), hat if isinstance(hat, Shares) else None
    clusters = Levels(codes, sum(table.shape[1] for table in tables))

    def listed(values: Array) -> list[Array]:
        taken = (xp.take(values, xp.maximum(table[0], 0), 1, mode="clip") for table in tables)
        return [a * (t >= 0)[..., None] for a, t in zip(taken, tables, strict=True)]

    pulls = listed(Q * block.row_weights[..., None])

    def inner(values: Array) -> Array:
        """`(b, clusters, p, k)`: Qᵢᵀ·valuesᵢ."""
        return xp.concatenate(list(map(products, pulls, listed(values))), 1)

    def times(v: Array) -> Array:
        along = pick(inner(v[..., None])[..., 0], codes)
        return hat.times(v, clusters) + row_products(Q[:, :, None], along)[..., 0]

    def column(q: Array) -> tuple[Array, Array]:
        a, alone = _lanczos(times, q, block, clusters, steps, 1e-6 if rough else 1e-10)
        return rough.further(a) if rough else a, alone

    # Each column of X can add an eigenvalue, and rounding can make the method find it twice.
    steps = min(24 + 2 * Q.shape[-1], 2 * max(table.shape[2] for table in tables))
    rows, alone = each_column(column, Q)
    blind = ops.einsum("bni,bnj->bij", alone * block.row_weights[..., None], alone)
    sampling = hat.sampling(rows, inner(rows), inner(Q - alone), clusters)
    return Adjusted(rows, blind, sampling, rough.counted if rough else None)


def _lanczos(
    times: Callable[[Array], Array],
    q: Array,
    block: Block,
    clusters: Levels,
    steps: int,
    goal: float,
) -> tuple[Array, Array]:
    """(I − Hᵢᵢ)^(+1/2)·qᵢ in each cluster, and the part of qᵢ in that matrix's null space.

    In an orthonormal basis of q, Hq, H²q and so on, H is tridiagonal and its root is easily taken.
    A cluster is done once conjugate gradients would have left less than `goal` of (I − H)x = q.
    """

    def dot(one: Array, two: Array) -> Array:
        return clusters.sums(block.weighted(block.kept(one * two)))

    def advance(v: Array, last: Array, beta: Array, pivot: Array, left: Array) -> tuple:
        image = times(v)
        alpha = dot(v, image)
        rest = image - clusters.at_rows(alpha) * v - clusters.at_rows(beta) * last
        new, pivot = root(dot(rest, rest)), 1 - alpha - beta * beta / pivot
        pivot = ops.stop_gradient(xp.maximum(xp.abs(pivot), 1e-30))
        left = ops.stop_gradient(left * new / pivot)
        new = xp.where((left > goal * typical) & (new > 1e-8), new, 0)
        following = rest * clusters.at_rows((new > 0) / positive(new))
        return (following, v, new, pivot, left * (new > 0)), (v, alpha, new)

    def step(state: tuple, _: Any) -> tuple:
        idle = state, (state[0], state[2], state[2])  # which are zeros by then
        return ops.cond(state[-1].any(), lambda: advance(*state), lambda: idle)

    size, typical = root(dot(q, q)), clusters.size**-0.5
    first = q / clusters.at_rows(positive(size))
    state = first, first, 0 * size, 1 + 0 * size, ops.stop_gradient(size)
    if ops.FUSES:
        basis, alpha, beta = ops.scan(step, state, xp.arange(steps))[1]
    else:  # which need not keep the idle steps
        taken: list[tuple] = []
        while not taken or (len(taken) < steps and state[-1].any()):
            state, found = advance(*state)
            taken.append(found)
        basis, alpha, beta = map(xp.stack, zip(*taken, strict=True))
    weights = (
        _first_columns(*(xp.moveaxis(a, 0, -1) for a in (alpha, beta))) * size[..., None, None]
    )

    def add(sums: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        return sums + item[0][..., None] * pick(item[1], clusters.codes), None

    sums = ops.scan(add, xp.zeros((*first.shape, 2)), (basis, xp.moveaxis(weights, 2, 0)))[0]
    return sums[..., 0], sums[..., 1]


def _first_columns(diagonal: Array, beside: Array) -> Array:
    """`(b, clusters, k, 2)`: those of `inverse_root`, for tridiagonal matrices of k rows."""

    def of(diagonal: Array, beside: Array) -> Array:
        upper = beside[..., None] * xp.eye(beside.shape[-1], k=1)
        matrix = diagonal[..., None] * xp.eye(beside.shape[-1]) + upper + upper.mT
        return xp.stack([a[..., 0] for a in inverse_root(BELOW_ONE * matrix)], -1)

    _, G, k = diagonal.shape
    few = max(4, int(((1 << 23) / G) ** (1 / 3)))
    if G <= HARD or k <= few:
        return of(diagonal, beside)
    order = xp.argsort(-xp.sum(beside > 0, -1), -1)
    easy = of(*(pick(a, order[:, HARD:])[..., :few] for a in (diagonal, beside)))
    easy = xp.pad(easy, ((0, 0), (0, 0), (0, k - few), (0, 0)))
    hard = of(*(pick(a, order[:, :HARD]) for a in (diagonal, beside)))
    return pick(xp.concatenate([hard, easy], 1), xp.argsort(order, -1))
