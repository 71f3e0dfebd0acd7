"""The ways in which users' rows reach the kernel."""

from hatrix._layouts.dense import solve

__all__ = ["solve"]
