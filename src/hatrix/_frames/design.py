"""From the variables of a formula to the columns of a design matrix."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hatrix._execution import require_memory
from hatrix._frames.expressions import Categories, Expression, Numbers, categories
from hatrix._frames.extras import transforms
from hatrix._frames.formula import Formula, Term
from hatrix._frames.table import Series, Table, as_numbers, example_of_text, in_chunks, is_quantity
from hatrix._frames.times import require_same_kind

Values = dict[str, Numbers | Categories]
Product = tuple[tuple[str, bool], ...]
"""A product of variables, each with whether it is a factor reduced to its contrasts."""


class Coding(NamedTuple):
    matrix: np.ndarray
    """`(columns, levels)`."""
    names: list[str]


class Design:
    """The terms of a formula, with the levels and codings that the fitted rows gave them."""

    def __init__(
        self, formula: Formula, data: Mapping[str, Series], values: Values, used: np.ndarray
    ) -> None:
        self.formula, self.data, self.values = formula, data, dict(values)
        self.factors: dict[str, Categories] = {}
        self._rowwise: set[str] = set()
        for name, factor in values.items():
            if isinstance(factor, Categories):
                occurs = np.bincount(factor.codes[used], minlength=len(factor.levels)) > 0
                self.values[name] = self.factors[name] = factor.recoded(factor.levels[occurs])
        self.blocks = self.code_terms(share=True)
        self._require_memory(len(used))
        self.contrasts = {name: _contrasts(name, factor) for name, factor in self.factors.items()}
        self.names = [
            ":".join(reversed(parts)) or "Intercept"
            for block in itertools.chain(*self.blocks.values())
            for parts in itertools.product(*(self._names(*part) for part in reversed(block)))
        ]

    def code_terms(self, share: bool) -> dict[Term, list[Product]]:
        """The blocks of each term.

        A term spans the contrasts of every subset of its factors, times its covariates. It leaves
        out what the terms within it span and, if they `share`, what any earlier term does.
        """

        def pieces(term: Term) -> list[frozenset[str]]:
            options = [((name,), ()) if name in self.factors else ((name,),) for name in term]
            return [frozenset(sum(chosen, ())) for chosen in itertools.product(*options)]

        blocks, terms = {}, self.formula.terms
        if self.formula.absorbed:  # they span the intercept, which then has no column
            terms = [(), *filter(None, terms)]
        for i, term in enumerate(terms):
            earlier = [other for other in terms[:i] if share or set(other) < set(term)]
            spanned = {piece for other in earlier for piece in pieces(other)}
            new = sorted((piece for piece in pieces(term) if piece not in spanned), key=len)
            blocks[term] = _merge(
                [{name: name in self.factors for name in term if name in piece} for piece in new]
            )
        return {term: own for term, own in blocks.items() if term or not self.formula.absorbed}

    def width(self, blocks: Sequence[Product]) -> int:
        def count(name: str, reduced: bool) -> int:
            value = self.values[name]
            if isinstance(value, Numbers):
                return len(value.names)
            return max(len(value.levels) - reduced, 1)

        return sum(math.prod(count(*part) for part in block) for block in blocks)

    def coding(self, name: str, reduced: bool) -> Coding:
        if reduced:
            return self.contrasts[name]
        levels = self.factors[name].levels
        return Coding(np.eye(len(levels)), [f"{name}[{level}]" for level in levels])

    def _names(self, name: str, reduced: bool) -> list[str]:
        value = self.values[name]
        return (value if isinstance(value, Numbers) else self.coding(name, reduced)).names

    def _require_memory(self, n: int) -> None:
        p = sum(map(self.width, self.blocks.values()))
        sizes = ", ".join(f"{name} has {len(f.levels):,}" for name, f in self.factors.items())
        remedy = "Absorb a factor, as in y ~ x | g. For a model per level, pass by=."
        remedy = f"Of levels, {sizes}. {remedy}" if sizes else ""
        # A fit works on some tens of p × p matrices.
        require_memory(8 * p * (2 * n + 32 * p), f"A design of {n:,} × {p:,}", remedy)

    def columns(self, values: Values, name: str, reduced: bool) -> Sequence[np.ndarray]:
        """The columns of one variable, with NaN where it is missing."""
        value = values[name]
        if isinstance(value, Numbers):
            return value.columns
        matrix = self.coding(name, reduced).matrix
        return list(np.c_[matrix, np.full(len(matrix), np.nan)].take(value.codes, 1))

    def matrix(
        self, values: Values, n: int, blocks: Mapping[Term, list[Product]] | None = None
    ) -> np.ndarray:
        """`(n, p)`, with NaN in each incomplete row."""
        return self.multiply(functools.partial(self.columns, values), n, blocks)

    def multiply(
        self,
        columns: Callable[[str, bool], Sequence[np.ndarray]],
        n: int,
        blocks: Mapping[Term, list[Product]] | None = None,
    ) -> np.ndarray:
        """`(n, p)`: the products in each block. The first variable varies fastest, as in R."""
        flat = list(itertools.chain(*(blocks or self.blocks).values()))
        p = self.width(flat)
        what = f"A design of {n:,} × {p:,}"
        require_memory(16 * p * n, what, "Work on fewer rows, levels or groups.")
        X, columns = np.empty((n, p)), functools.cache(columns)
        products = [a for b in flat for a in itertools.product(*(columns(*c) for c in b[::-1]))]

        def fill(rows: slice) -> None:  # by columns, and turned while it is in the cache
            part = np.empty(X[rows].shape[::-1])
            for j, parts in enumerate(products):
                part[j] = functools.reduce(_times, (a[rows] for a in parts)) if parts else 1
            X[rows] = part.T

        in_chunks(fill, n)
        return X

    def at(self, table: Table) -> np.ndarray:
        """The `matrix` of new rows."""
        formula = self.formula
        expressions = [*formula.variables.values(), *formula.offsets]
        data = table.read(name for expression in expressions for name in expression.columns)
        for name, column in data.items():
            require_same_kind(self.data[name], column, name)
        values = {name: self.evaluate(e, data) for name, e in formula.variables.items()}
        for expression in formula.offsets:
            self._evaluate_rowwise(expression, data)
        return self.matrix(values, table.size)

    def evaluate(self, expression: Expression, data: Mapping[str, Series]) -> Numbers | Categories:
        """A variable on new rows, in the terms of the fitted ones."""
        name, value = expression.name, self._evaluate_rowwise(expression, data)
        if name in self.factors:
            if isinstance(value, Numbers):
                value = categories(value.columns[0])
            return value.within(self.factors[name].levels, name)
        if isinstance(value, Categories):
            raise TypeError(
                f"{name} was fitted as a number, but now holds {example_of_text(value.levels)!r}."
            )
        return value

    def _evaluate_rowwise(
        self, expression: Expression, data: Mapping[str, Series]
    ) -> Numbers | Categories:
        """Code such as `x.rank()` would mean something else on other rows, so it is refused."""
        if expression.code is not None and expression.name not in self._rowwise:
            _require_rowwise(expression, self.data, expression.evaluate(self.data))
            self._rowwise.add(expression.name)
        value = expression.evaluate(data)
        if expression.code is not None and len(value.missing) > 1:
            _require_rowwise(expression, data, value)
        return value


def _require_rowwise(
    expression: Expression, data: Mapping[str, Series], value: Numbers | Categories
) -> None:
    """Rows must have the same value alone. Those tried are the ends and the extremes."""
    known = np.flatnonzero(~value.missing)
    results = value.columns[:1] if isinstance(value, Numbers) else [value.codes]
    inputs = [as_numbers(data[c], c) for c in expression.columns if is_quantity(data[c])]
    orders = [a[known] for a in (*results, *inputs)] + [known] if known.size else []
    for row in {known[pick(a)] for a in orders for pick in (np.argmin, np.argmax)}:
        try:
            alone = expression.evaluate({c: data[c].iloc[[row]] for c in expression.columns})
        except ValueError:
            alone = None
        if not _same(alone, value, row):
            raise ValueError(
                f"{expression.name} depends on other rows, so it has no value at new ones. Use "
                "center, scale, poly or bs, which remember the fitted rows, or add a column."
            )


def _same(alone: Any, among: Any, row: np.intp) -> bool:
    if type(alone) is not type(among):
        return False
    if isinstance(among, Categories):
        return alone.recoded(among.levels).codes[0] == among.codes[row]
    expected = np.array([column[row] for column in among.columns])
    slack = 1e-9 * np.max(abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(np.ravel(alone.columns), expected, 0, slack)


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Infinity times 0 stays infinite: as NaN it would pass for a missing value."""
    with np.errstate(invalid="ignore", over="ignore"):
        product = a * b
    return np.where(np.isnan(product) & ~np.isnan(a) & ~np.isnan(b), np.inf, product)


def _merge(pieces: list[dict[str, bool]]) -> list[Product]:
    """A block and the same block times a factor's contrasts are that block times its indicators."""
    for small, large in itertools.permutations(pieces, 2):
        extra = [name for name in large if name not in small]
        if len(extra) == 1 and large[extra[0]] and small.items() < large.items():
            merged = large | {extra[0]: False}
            return _merge([merged if p is large else p for p in pieces if p is not small])
    return [tuple(piece.items()) for piece in pieces]


def _contrasts(name: str, factor: Categories) -> Coding:
    levels, given = factor.levels.tolist(), factor.contrasts
    if len(levels) == 1:  # it has no contrasts, and shows as aliased
        return Coding(np.zeros((1, 1)), [f"{name}[T.{levels[0]}]"])
    kinds = transforms.contrasts
    try:
        given = kinds.TreatmentContrasts if given is None else given
        given = given() if isinstance(given, type) else given
        given = given if isinstance(given, kinds.Contrasts) else kinds.CustomContrasts(given)
        matrix = given.get_coding_matrix(levels)
    except ValueError as error:
        raise ValueError(f"Could not code {name}: {error}") from None
    values, k = matrix.to_numpy(float).T, len(levels)
    if isinstance(given, kinds.CustomContrasts) and not (
        len(values) == k - 1 and np.linalg.matrix_rank(np.r_[values, np.ones((1, k))]) == k
    ):
        raise ValueError(
            f"{name} has {k} levels, so it needs {k - 1} contrasts that are independent of each "
            "other and of a constant. For fewer, add the scores as numeric columns."
        )
    template = given.get_factor_format(levels)
    return Coding(values, [template.format(name=name, field=field) for field in matrix.columns])
