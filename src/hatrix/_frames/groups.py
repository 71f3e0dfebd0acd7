"""The groups of `by=`: which rows each has, and what it is called."""

from collections.abc import Sequence

import numpy as np

from hatrix._frames.extras import pd
from hatrix._frames.table import Table, examples, factorize
from hatrix._frames.text import column_of_labels, read_labels


class Groups:
    """The combinations of labels that occur, in sorted order. A row that lacks one has code −1."""

    def __init__(self, table: Table, by: Sequence[str]) -> None:
        (codes, levels), *others = (read_labels(table, name, "by") for name in by)
        by = [column_of_labels(table, name) for name in by]
        columns = [table.column(name) for name in by]
        for inner, inner_levels in others:
            both = np.where((codes < 0) | (inner < 0), np.nan, codes * len(inner_levels) + inner)
            codes, levels = factorize(pd.Series(both))
        self.codes, self.size = codes.astype(np.int32), len(levels)
        rows = examples(codes, self.size)
        self.columns = {name: table.frame.get_column(name) for name in by}
        self.labels = {name: column[rows] for name, column in self.columns.items()}
        self.keys = [column.iloc[rows] for column in columns]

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
