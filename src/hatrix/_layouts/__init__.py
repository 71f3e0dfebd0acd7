"""A `Problem`, and the ways in which its rows reach the kernel."""

from hatrix._layouts.absorbed import can_expand, dummies_of, expanded, read_absorbed, solve_absorbed
from hatrix._layouts.batches import by_size, by_window
from hatrix._layouts.dense import design_of, solve
from hatrix._layouts.effects import Dummies, has_cells
from hatrix._layouts.factors import (
    Factor,
    Levels,
    by_level,
    crossed,
    each_of,
    is_several,
    pick,
    read_factor,
)
from hatrix._layouts.groups import Grouping, read_groups, solve_groups
from hatrix._layouts.labels import encode, missing_labels
from hatrix._layouts.problem import (
    NanPolicy,
    Problem,
    design,
    per_row,
    read_design,
    read_problem,
    response,
    with_ones,
)
from hatrix._layouts.rank import dummy_rank, scattered
from hatrix._layouts.rolling import solve_rolling
from hatrix._layouts.stream import DigestTree, RowBuffer

__all__ = [
    "DigestTree",
    "Dummies",
    "Factor",
    "Grouping",
    "Levels",
    "NanPolicy",
    "Problem",
    "RowBuffer",
    "by_level",
    "by_size",
    "by_window",
    "can_expand",
    "crossed",
    "design",
    "design_of",
    "dummies_of",
    "dummy_rank",
    "each_of",
    "encode",
    "expanded",
    "has_cells",
    "is_several",
    "missing_labels",
    "per_row",
    "pick",
    "read_absorbed",
    "read_design",
    "read_factor",
    "read_groups",
    "read_problem",
    "response",
    "scattered",
    "solve",
    "solve_absorbed",
    "solve_groups",
    "solve_rolling",
    "with_ones",
]
