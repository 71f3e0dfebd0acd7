"""The ways in which users' rows reach the kernel."""

from hatrix._layouts.dense import solve
from hatrix._layouts.groups import Grouping, group_rows, solve_groups
from hatrix._layouts.rolling import solve_rolling
from hatrix._layouts.stream import DigestTree, RowBuffer

__all__ = [
    "DigestTree",
    "Grouping",
    "RowBuffer",
    "group_rows",
    "solve",
    "solve_groups",
    "solve_rolling",
]
