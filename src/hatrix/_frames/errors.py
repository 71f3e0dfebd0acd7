"""The random terms of a formula and the structures of `errors=`, read from a frame."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from hatrix._errors import (
    AR1,
    CustomErrors,
    Kinship,
    Method,
    RandomEffects,
    Structure,
    Structures,
    is_structure,
)
from hatrix._execution import choice, require_memory
from hatrix._fitting.gls import gls
from hatrix._fitting.mixed import MixedFit
from hatrix._frames.design import Design, Values
from hatrix._frames.expressions import Categories
from hatrix._frames.extras import nw, pd
from hatrix._frames.formula import RandomTerm
from hatrix._frames.groups import Groups, read_grouping
from hatrix._frames.pieces import UNUSED
from hatrix._frames.table import Table, as_numbers
from hatrix._frames.text import read_labels, read_variables


class Part(NamedTuple):
    """One structure, with values for all n rows. Its groups are codes into `levels`."""

    structure: Any
    group: str
    levels: Sequence[Any]
    names: list[str]
    """Of its random effects, or of the columns of a log-linear variance."""
    origin: tuple[RandomTerm, Design] | None = None
    """What reads a term at new rows. The design has a column for each of the `names`."""


class Errors(NamedTuple):
    parts: list[Part]
    method: Method

    @property
    def effects(self) -> list[Part]:
        """The parts that have predicted random effects."""
        return [p for p in self.parts if isinstance(p.structure, RandomEffects | Kinship)]

    @property
    def needs_all_rows(self) -> bool:
        return isinstance(self.parts[0].structure, CustomErrors)

    def fit(self, rows: np.ndarray | None, **arguments: Any) -> MixedFit:
        """`gls`, for arguments that hold these `rows ([groups], m)`, or all of them."""
        structures = [p.structure if rows is None else _at(p.structure, rows) for p in self.parts]
        covariance = structures if len(structures) > 1 else structures[0]
        fit = cast(MixedFit, gls(covariance=covariance, method=self.method, **arguments))
        # Whichever levels these rows have, a key is a level's place among all.
        keys = (
            np.array([*(codes or ()), UNUSED], np.int32).take(own, mode="clip")
            for own, codes in zip(fit._keys, fit._names, strict=True)
        )
        names = tuple(tuple(part.levels) for part in self.parts[: len(fit._names)])
        return dataclasses.replace(fit, _keys=tuple(keys), _names=names)


def _at(structure: Structure, rows: np.ndarray) -> Structure:
    if isinstance(structure, Kinship):
        require_memory(8 * rows.size * rows.shape[-1], "K for each group", "Fit fewer groups.")
        return Kinship(shared(np.asarray(structure.K)[rows[..., None], rows[..., None, :]], rows))
    return structure.with_columns(lambda values, _: shared(values[rows], rows))


def shared(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Once, if every group has the same: the models then share the work on it."""
    return values[0] if rows.ndim > 1 and np.all(values == values[0]) else values


def as_structures(
    errors: Structures | None, method: Method, random: bool = False
) -> list[Structure]:
    """The structures of `errors=`, if they go together and with any `random` terms."""
    choice("method", method, get_args(Method))
    if errors is None:
        return []
    if not is_structure(errors):
        raise TypeError(
            f'errors must be a structure such as hx.AR1("year"), but got {type(errors).__name__}. '
            "For a known covariance, use hx.gls."
        )
    found: list[Structure] = [errors] if isinstance(errors, Structure) else list(errors)
    if (random or len(found) > 1) and not all(isinstance(a, RandomEffects) for a in found):
        raise ValueError(
            "Random effects can be combined with each other, but with no other structure. Choose "
            "one, or write the covariance as hx.CustomErrors."
        )
    return found


def as_text(structure: Structure) -> str | None:
    """As a term of a formula, if it is random effects that are given by name alone."""
    if not isinstance(structure, RandomEffects) or not isinstance(structure.groups, str):
        return None
    slopes: Any = () if structure.slopes is None else structure.slopes
    slopes = [slopes] if isinstance(slopes, str) else slopes
    if not isinstance(slopes, list | tuple) or not all(isinstance(a, str) for a in slopes):
        return None
    group = structure.groups if structure.groups.startswith("C(") else f"`{structure.groups}`"
    return f"{int(structure.intercept)}{''.join(f' + `{name}`' for name in slopes)} | {group}"


class Reading:
    """The columns of the structures. Their `gaps` help to decide which rows are in use."""

    def __init__(
        self,
        table: Table,
        terms: Sequence[RandomTerm],
        structures: Sequence[Structure],
        groups: Groups | None = None,
    ) -> None:
        self.table, self.groups = table, groups
        self.gaps: dict[str, np.ndarray] = {}
        self._terms = [(term, *self._read_term(term)) for term in terms]
        self._parts = [self._read_structure(structure) for structure in structures]

    def errors(self, used: np.ndarray, method: Method) -> Errors | None:
        """With the levels that the `used (n,)` rows have."""
        parts = [part for term in self._terms for part in self._term_parts(*term, used)]
        parts = [_within(part, used) for part in (*parts, *self._parts)]
        return Errors(parts, method) if parts else None

    def _note(self, name: str, missing: np.ndarray) -> None:
        self.gaps[name] = self.gaps.get(name, False) | missing

    def _read_term(self, term: RandomTerm) -> tuple[Categories, Mapping, Values]:
        data = self.table.read(term.effects.columns)
        labels = read_grouping(self.table, term.groups, "grouping")
        values = read_variables(self.table, term.effects.variables, data)
        for name, value in (*values.items(), (term.name, labels)):
            self._note(name, value.missing)
        return labels, data, values

    def _term_parts(
        self, term: RandomTerm, labels: Categories, data: Mapping, values: Values, used: np.ndarray
    ) -> list[Part]:
        design = Design(term.effects, data, values, used)
        Z, q = design.matrix(design.values, self.table.size), len(design.names)
        parts = []
        for chosen in [list(range(q))] if term.correlated else [[j] for j in range(q)]:
            intercept = () in design.blocks and chosen[0] == 0
            slopes = Z[:, chosen[intercept:]] if chosen[intercept:] else None
            structure = RandomEffects(labels.codes, slopes, intercept=intercept)
            names = [design.names[j] for j in chosen]
            parts.append(Part(structure, term.name, labels.levels, names, (term, design)))
        return parts

    def _read_structure(self, given: Structure) -> Part:
        table, found = self.table, {}
        names: list[str] = []
        if isinstance(given, CustomErrors) and self.groups:
            raise ValueError("CustomErrors gives one covariance for all rows, so it excludes by=.")
        if isinstance(given, Kinship):
            index = table.writer.row_index
            rows = range(table.size) if index is None else index.tolist()
            return Part(Kinship(_kinship(table, given.K)), "Kinship", rows, ["Intercept"])

        def numbers(value: Any, otherwise: str) -> np.ndarray:
            name = value if isinstance(value, str) else otherwise
            column = as_numbers(table.beside(value, name), f"{name!r} in errors")
            self._note(name, np.isnan(column))
            return column

        def read(value: Any, role: str) -> np.ndarray:
            if role == "labels":
                codes, found["levels"] = read_labels(table, value, "groups")
                found["group"] = value if isinstance(value, str) else "groups"
                self._note(found["group"], codes < 0)
                return codes
            if role == "numbers":
                return numbers(value, "time")
            columns = _columns(value)
            names.extend(columns)
            return np.stack([numbers(column, name) for name, column in columns.items()], -1)

        structure = given.with_columns(read)
        if isinstance(structure, AR1) and structure.time is None:
            # Counted before any row is dropped, so that one leaves a gap.
            keys = 0 if structure.groups is None else structure.groups
            series = np.zeros(table.size, np.int64) + np.asarray(keys)
            outer = self.groups.codes if self.groups else 0 * series
            time = pd.Series(series).groupby([outer, series]).cumcount().to_numpy(float)
            structure = dataclasses.replace(structure, time=time)
        if isinstance(structure, RandomEffects) and structure.intercept:
            names.insert(0, "Intercept")
        return Part(structure, found.get("group", ""), found.get("levels", ()), names)


def _columns(matrix: Any) -> dict[str, Any]:
    """The columns of names, a frame, a vector or a matrix, by name."""
    if isinstance(matrix, str):
        return {matrix: matrix}
    if isinstance(matrix, list | tuple) and matrix and all(isinstance(a, str) for a in matrix):
        return dict(zip(matrix, matrix, strict=True))
    if nw.dependencies.is_into_dataframe(matrix):
        return {str(name): matrix[name] for name in Table(matrix).names}
    columns = np.transpose(matrix) if np.ndim(matrix) == 2 else [matrix]
    return {f"z{j}": column for j, column in enumerate(columns)}


def _kinship(table: Table, K: Any) -> np.ndarray:
    if np.shape(K) != (table.size,) * 2:
        raise ValueError(
            f"K must have a row and a column for each of the {table.size:,} rows of data, but has "
            f"shape {np.shape(K)}."
        )
    if not isinstance(K, pd.DataFrame):
        return np.asarray(K)
    rows = table.order_of(K.index, "K", ())
    same = set(K.columns) == set(K.index) and K.index.is_unique
    return (K[K.index] if same else K).to_numpy(float)[rows][:, rows]


def _within(part: Part, used: np.ndarray) -> Part:
    """Rows that no model uses get harmless values, and their levels are dropped."""
    levels: Any = part.levels

    def clean(values: np.ndarray, role: str) -> np.ndarray:
        nonlocal levels
        if role != "labels":
            return np.where(np.isnan(values), 0, values)
        occurs = np.bincount(values[used], minlength=len(levels)) > 0
        levels = levels[occurs].tolist()
        return np.where(used, np.cumsum(occurs)[values] - 1, 0)

    structure = part.structure.with_columns(clean)
    return part._replace(structure=structure, levels=levels)


def effect_columns(term: Any) -> np.ndarray:
    """`(n, q)`: what a term's random effects multiply."""
    ones = np.ones((len(term.groups), int(term.intercept)))
    return ones if term.slopes is None else np.c_[ones, term.slopes]
