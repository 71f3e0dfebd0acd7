"""AᵀV⁻¹A for random effects, by taking the terms out one after another.

In each group of the first term Z = UR, with U orthonormal. What U leaves of the other columns does
not depend on θ, and their coordinates t = UᵀA add tᵀ(I + RΨRᵀ)⁻¹t to it. Both parts are positive,
so a large variance costs no digits. Each later term, with Ψ = ΛΛᵀ and C the cross-products so far,
takes away CᵀΛ(I + ΛᵀC_zzΛ)⁻¹ΛᵀC. A term that nests the one before it does so group by group, and
the crossed terms do so together, as one dense block.
"""

from typing import Any, NamedTuple

import numpy as np

from hatrix._errors.columns import Columns, join
from hatrix._errors.factor import TINY, inverse_factor, log_determinant, product
from hatrix._errors.lone import Lone, lone_term
from hatrix._errors.structure import Errors, Report, Search, Summary, mean_over
from hatrix._execution import Array, Tree, ops, static, xp
from hatrix._kernel import finite, over_triangle, rank_tolerance, row_products
from hatrix._layouts import pick


class Term(Tree):
    codes: Array
    slopes: Array | None
    levels: int = static()
    intercept: bool = static()

    @property
    def width(self) -> int:
        return self.intercept + (0 if self.slopes is None else self.slopes.shape[-1])

    def standardized(self, roots: Array) -> tuple[Array, Array, Array]:
        """√W·ZBᵀ, which is orthonormal in an average group; B; and the mean square of ZBᵀ."""
        ones, shift = xp.ones((1, roots.shape[1], 1)), xp.eye(self.width)[None]
        Z = ones if self.slopes is None else finite(self.slopes)
        if self.slopes is not None and self.intercept:
            mean = ops.stop_gradient(mean_over(Z.mT, roots[:, None] > 0))
            Z = join([ones, Z - mean[:, None]], -1)
            shift = shift - xp.pad(mean, ((0, 0), (1, 0)))[..., None] * shift[:, :1]
        present = xp.sum(ops.level_sums(roots, self.codes, self.levels) > 0, -1)
        gram = _squares(Z * roots[..., None]) / xp.maximum(present, 1)[:, None, None]
        B = inverse_factor(ops.stop_gradient(gram))[0]
        Z = product(Z, B.mT) * (roots > 0)[..., None]
        typical = _squares(Z) / xp.maximum(xp.sum(roots > 0, -1), 1)[:, None, None]
        return Z * roots[..., None], product(B, shift), typical


def _squares(rows: Array) -> Array:
    """`(b, k, k)`: the cross-products of `rows (b, ..., k)`."""
    flat = rows.reshape(len(rows), -1, rows.shape[-1])
    return ops.einsum("bni,bnj->bij", flat, flat)


def _sums(term: Term, left: Array, right: Array, other: Term | None = None) -> Array:
    """`(b, levels, q, k)`: leftᵀ·right in each group. `right` may be split by another's levels."""
    products = left[..., None] * right[..., None, :]
    if other is None:
        return ops.level_sums(products, term.codes, term.levels)
    found = ops.level_sums(
        products, term.codes * other.levels + other.codes, term.levels * other.levels
    )
    found = found.reshape(len(found), term.levels, other.levels, *products.shape[2:])
    return found.swapaxes(2, 3).reshape(len(found), term.levels, left.shape[-1], -1)


class Terms(Errors):
    terms: tuple[Term, ...]
    parents: tuple[Array, ...]
    """For each term that nests the one before it, the level that holds each level of that one."""
    sizes: Array | None
    """The distinct sizes of a lone intercept's groups, and the `classes` of groups with them."""
    classes: Array | None
    order: tuple[int, ...] = static()
    """Each term's place in the user's list."""

    @property
    def count(self) -> int:
        return sum(term.width * (term.width + 1) // 2 for term in self.terms)

    def directions(self, E: Array, roots: Array) -> Array:
        found = []
        for term in self.terms:
            totals = _sums(term, term.standardized(roots)[0], E)
            forms = ops.einsum("bgis,bgjt->bijst", totals, totals)
            found.append((forms + forms.mT)[:, *np.triu_indices(term.width)])
        return join(found, 1)

    def scratch(self, n: int, m: int) -> int:
        head, nested, k = self.terms[0], len(self.parents) + 1, self.count
        width = m + sum(term.levels * term.width for term in self.terms[nested:])
        groups = 0 if self.sizes is not None else head.levels * head.width
        return 4 * n * head.width + (2 + 2 * k) * width * (groups + 8 * width)

    def summarize(self, columns: Columns, roots: Array) -> tuple[Summary, Array]:
        Zs, bases, typical = zip(*(term.standardized(roots) for term in self.terms), strict=True)
        head, nested = self.terms[0], len(self.parents) + 1
        crossed = list(zip(self.terms[nested:], Zs[nested:], strict=True))

        gram = _sums(head, Zs[0], Zs[0])
        inverse, pivots = inverse_factor(gram)
        live = pivots > 1e-11 * xp.diagonal(gram, axis1=2, axis2=3)
        inverse = xp.where(live[..., None], inverse, 0)
        U = row_products(pick(inverse, head.codes), Zs[0])
        totals = columns.map(lambda part: _sums(head, U, part))
        left = columns.map(
            lambda part, t: part - product(U[:, :, None], pick(t, head.codes))[:, :, 0], totals
        )

        def against(term: Term, Z: Array) -> list[Array]:
            """Its cross-products with the nested terms, if it is one, and the crossed terms."""
            own = Zs[1:nested] if any(term is other for other in self.terms[:nested]) else ()
            return [_sums(term, Z, other) for other in own] + [
                _sums(term, Z, *c[::-1]) for c in crossed
            ]

        shared, local, table = against(head, U), None, left.gram()
        coordinates = join([*shared, totals.joined()], -1)
        if shared:
            known = join([*shared, 0 * totals.joined()], -1)
        if nested > 1:
            Z = join(Zs[1:nested], -1)
            local = join([*against(self.terms[1], Z), _sums(self.terms[1], Z, left.joined())], -1)
            taken = product(known[..., : Z.shape[-1]].mT, known)
            local = local - ops.level_sums(taken, self.parents[0], self.terms[1].levels)
        if crossed:
            rows = [join([*against(t, Z), _sums(t, Z, left.joined())], -1) for t, Z in crossed]
            top = join([row.reshape(len(row), -1, row.shape[-1]) for row in rows], 1)
            table = join([top, join([top[..., top.shape[1] :].mT, table], -1)], 1)
            table = table - _squares(known[..., -table.shape[-1] :])

        # The first term starts from its analysis of variance.
        between, degrees = xp.sum(totals.residual**2, (1, 2, 3)), live.sum((1, 2))
        within, rest = table[:, -1, -1], xp.sum(roots > 0, -1) - degrees
        tells = (rest > 0) & (within > 1e-20)
        ratio = between * rest / xp.where(tells, within * xp.maximum(degrees, 1), 1)
        guess = xp.where(tells, xp.clip(ratio - 1, 0.1, 1e12), 1)

        R, lone = product(inverse, gram), None
        if len(self.terms) == 1 and head.width <= TINY:
            lone = lone_term(totals, R, self.sizes, self.classes)
        summary = _Eliminated(
            R, coordinates, local, table, lone, self.parents,
            bases, typical, guess, tuple((t.levels, t.width) for t in self.terms), self.order,
        )  # fmt: skip
        fits = [xp.all(term.codes < term.levels, -1, keepdims=True) for term in self.terms]
        return summary, xp.all(join(fits, -1), -1)


class _Step(NamedTuple):
    """A term's effects are `back`·`rows`·(the coefficients of the later columns)."""

    back: Array
    rows: Array


class _Eliminated(Summary):
    """Ψ = ΛΛᵀ, where the lower triangle of Λ is sinh θ: linear near 0, and logarithmic far off."""

    R: Array
    coordinates: Array
    """`(b, levels, q, columns)`: t, for the nested terms, the crossed terms and A."""
    local: Array | None
    """`(b, levels, nested columns, columns)`: what U leaves, in each group of the second term."""
    table: Array
    """What U leaves of the crossed terms and A."""
    lone: Lone | None
    parents: tuple[Array, ...]
    bases: tuple[Array, ...]
    typical: tuple[Array, ...]
    guess: Array
    shapes: tuple[tuple[int, int], ...] = static()
    order: tuple[int, ...] = static()

    def _places(self) -> np.ndarray:
        """`(3, k)`: the term, row and column of each parameter."""
        widths = enumerate(q for _, q in self.shapes)
        return np.array([(t, i, j) for t, q in widths for j in range(q) for i in range(j, q)]).T

    def _factors(self, theta: Array) -> list[Array]:
        (term, row, column), values = self._places(), xp.sinh(theta)
        found: list[Array] = []
        for t, (_, q) in enumerate(self.shapes):
            cells = (term == t) & (row * q + column == np.arange(q * q)[:, None])
            found.append(xp.sum(cells * values[:, None], -1).reshape(-1, q, q))
        return found

    def _eliminate(self, theta: Array) -> tuple[Array, Array, list[_Step]]:
        factors, nested = self._factors(theta), len(self.parents) + 1
        F = product(self.R, factors[0][:, None])
        W, pivots = inverse_factor(product(F, F.mT) + xp.eye(F.shape[-1]))
        rows, size = product(W, self.coordinates), self.table.shape[-1]
        steps = [_Step(product(factors[0][:, None], product(W, F).mT), rows)]
        table, log_det = self.table + _squares(rows[..., -size:]), log_determinant(pivots).sum(-1)

        def take_out(factor: Array, own: Array) -> Array:
            q, factor = factor.shape[-1], factor[:, None]
            scaled = product(factor.mT, own)
            W, pivots = inverse_factor(product(scaled[..., :q], factor) + xp.eye(q))
            steps.append(_Step(product(factor, W.mT), product(W, scaled[..., q:])))
            return xp.where(xp.all(pivots > 0, -1), log_determinant(pivots), xp.nan).sum(-1)

        local = product(rows[..., :-size].mT, rows)
        for t in range(1, nested):
            levels, q = self.shapes[t]
            local = ops.level_sums(local, self.parents[t - 1], levels)
            if t == 1 and self.local is not None:
                local = local + self.local
            log_det, rows = log_det + take_out(factors[t], local[:, :, :q]), steps[-1].rows
            local = local[:, :, q:, q:] - product(rows[..., :-size].mT, rows)
            table = table - _squares(rows[..., -size:])
        if nested < len(factors):
            pairs = list(zip(self.shapes[nested:], factors[nested:], strict=True))
            width, start, blocks = sum(levels * q for (levels, q), _ in pairs), 0, []
            for (levels, q), factor in pairs:
                block = xp.kron(xp.eye(levels)[None], factor)
                blocks.append(xp.pad(block, ((0, 0), (0, 0), (start, width - start - levels * q))))
                start += levels * q
            log_det = log_det + take_out(xp.concatenate(blocks, 1), table[:, None, :width])
            table = table[:, width:, width:] - _squares(steps[-1].rows)
        return table, log_det, steps

    def gram(self, theta: Array) -> tuple[Array, Array]:
        if self.lone is None:
            return self._eliminate(theta)[:2]
        added, log_det = self.lone.added(self._factors(theta)[0])
        return self.table + added, log_det

    def search(self) -> Search:
        term, row, column = self._places()
        start = xp.where(term == 0, xp.arcsinh(xp.sqrt(self.guess))[:, None], 1) * (row == column)
        return Search(start, 5.0, 17.0, roots=tuple(term * len(term) + column))

    def probes(self, theta: Array) -> Array:
        """Each variance at several values: 0 is often a second maximum, as is a correlation ±1."""
        term, row, column = self._places()
        own = np.unique(term * len(term) + column)[:, None] == term * len(term) + column
        values = np.array([0, 0.5, 1.2, 2.2, 3.5])[:, None, None] * (row == column)
        found = [xp.where(own, values, theta[:, None, None]).reshape(len(theta), -1, len(term))]
        pairs = np.array([[0.25, 0.9], [0.25, -0.9], [0.9, 0.9], [0.9, -0.9]])
        for t, i in zip(
            term[(row > 0) & (column == 0)], row[(row > 0) & (column == 0)], strict=True
        ):
            line = pairs @ np.array([row == 0, (row == i) & (column == 0)])
            found.append(xp.where(term == t, line, theta[:, None]))
        return xp.concatenate(found, 1)

    def theta(self, values: tuple[Array, ...], sigma2: Array) -> Array:
        parts = []
        for B, place in zip(self.bases, self.order, strict=True):
            identity = xp.eye(B.shape[-1])
            back = over_triangle(
                identity + 0 * B, (B + identity * xp.all(B == 0, -1)[..., None]).mT
            )
            given = (values[place] + values[place].mT) / (2 * sigma2[:, None, None])
            psi = product(back, product(given, back.mT))
            # A singular Ψ has a factor, and a slope, as the limit of those near it.
            ridge = max(1e-10, 4 * rank_tolerance()) * xp.trace(psi, axis1=1, axis2=2) + 1e-30
            psi = psi + ops.stop_gradient(ridge)[:, None, None] * identity
            W, pivots = inverse_factor(psi)
            upper = over_triangle(identity + 0 * W, (W + identity * (pivots <= 0)[..., None]).mT)
            entries = upper[:, *np.triu_indices(len(identity))]
            parts.append(xp.where(xp.all(pivots > 0, -1, keepdims=True), entries, xp.nan))
        return xp.arcsinh(join(tuple(parts), -1))

    def report(self, theta: Array, sigma2: Array, residual: Array) -> Report:
        steps, nested = self._eliminate(theta)[2], len(self.parents) + 1
        effects, later = {}, residual[:, None]
        for t in reversed(range(len(steps))):
            if t + 1 < nested:
                later = pick(later, self.parents[t])
            effects[t] = row_products(steps[t].back, row_products(steps[t].rows, later))
            if t > 0:
                later = xp.broadcast_to(later, (*effects[t].shape[:2], later.shape[-1]))
                later = xp.concatenate([-effects[t], later], -1)
        dense: Any = effects.get(nested)
        for t, (levels, q) in list(enumerate(self.shapes))[nested:]:
            effects[t], dense = (
                dense[..., : levels * q].reshape(-1, levels, q),
                dense[..., levels * q :],
            )

        covariances = [product(factor, factor.mT) for factor in self._factors(theta)]
        between = sum(xp.sum(a * b, (1, 2)) for a, b in zip(covariances, self.typical, strict=True))
        given, B = np.argsort(self.order).tolist(), self.bases
        scaled = (
            sigma2[:, None, None] * product(B[t].mT, product(covariances[t], B[t])) for t in given
        )
        predicted = tuple(product(effects[t], B[t]) for t in given)
        return Report({"random_cov": tuple(scaled)}, between, 1 + 0 * sigma2, predicted)  # type: ignore[arg-type]
