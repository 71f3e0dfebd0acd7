"""The groups of `by=` and the factors after a bar: which rows each has, and what it is called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hatrix._frames.expressions import Categories, categories
from hatrix._frames.extras import pd
from hatrix._frames.formula import Grouping
from hatrix._frames.table import Table, examples, factorize
from hatrix._frames.text import column_of_labels, read_labels, require_labels


class Groups:
    """The combinations of labels that occur, in sorted order. A row that lacks one has code −1."""

    def __init__(self, table: Table, by: Sequence[str]) -> None:
        (codes, levels), *others = (read_labels(table, name, "by") for name in by)
        by = [column_of_labels(table, name) for name in by]
        for inner, inner_levels in others:
            codes, levels = _crossed(codes, inner, len(inner_levels))
        self.codes, self.size = codes.astype(np.int32), len(levels)
        rows = examples(codes, self.size)
        self.columns = {name: table.frame.get_column(name) for name in by}
        self.labels = {name: column[rows] for name, column in self.columns.items()}
        self.keys = [Table(self.labels[name].to_frame().to_native()).column(name) for name in by]

    def crossed(self, codes: np.ndarray) -> np.ndarray:
        """Codes that give each group its own copy of these levels."""
        return _crossed(self.codes, codes, int(codes.max()) + 1)[0]

    def match(self, table: Table) -> np.ndarray:
        """The group of each new row."""
        columns = [table.column(name) for name in self.labels]
        own, new = (pd.MultiIndex.from_arrays(arrays) for arrays in (self.keys, columns))
        codes = own.get_indexer(new)
        unseen = (codes < 0) & np.all([column.notna() for column in columns], 0)
        if unseen.any():
            unseen &= np.all([factorize(column)[0] >= 0 for column in columns], 0)
        if unseen.any():
            labels = new[unseen].tolist()[0]
            listed = ", ".join(f"{n}={v!r}" for n, v in zip(self.labels, labels, strict=True))
            raise ValueError(f"No model was fitted to the group {listed} of {table.name}.")
        return codes


def determines(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """Whether rows that share one of these codes also share the other."""
    parent = np.zeros(fine.max(initial=0) + 1, int)
    parent[fine] = coarse
    return np.array_equal(parent[fine], coarse)


def _crossed(outer: np.ndarray, inner: np.ndarray, size: int) -> tuple[np.ndarray, Any]:
    both = outer.astype(np.int64) * size + inner
    return factorize(pd.Series(np.where((outer < 0) | (inner < 0), np.nan, both)))


def read_grouping(table: Table, grouping: Grouping, role: str | None = None) -> Categories:
    """Numbers are labels too. Given the `role` that it has in a fit, text is checked."""
    factors = []
    for expression in grouping:
        name, data = expression.name, table.read(expression.columns)
        value = categories(data[name]) if expression.code is None else expression.evaluate(data)
        if not isinstance(value, Categories):
            if len(value.columns) > 1:
                raise ValueError(f"{name} has several columns, so it cannot label groups.")
            value = categories(value.columns[0])
        if role and expression.code is None:
            remedy = f"To take it as it stands, write C({name})."
            require_labels(f"The {role} column {name!r}", value.levels, remedy)
        factors.append(value)
    codes, levels, _ = factors[0]
    for factor in factors[1:]:
        codes, levels = _crossed(codes, factor.codes, len(factor.levels))
    if len(factors) > 1:
        rows = examples(codes, len(levels))
        levels = pd.MultiIndex.from_arrays([f.levels[f.codes[rows]] for f in factors])
    return Categories(codes, levels)
