"""Dtypes, tiles, threads and devices. This layer knows no statistics."""

from hatrix._execution.boundary import (
    Array,
    ArrayLike,
    as_arrays,
    concrete,
    is_traced,
    namespace,
    working_dtype,
)
from hatrix._execution.chunks import aligned_empty
from hatrix._execution.drivers import evaluate, execute, redo, run
from hatrix._execution.extras import import_extra
from hatrix._execution.hardware import cores, on_cpu, require_memory, tile_bytes, tile_options
from hatrix._execution.operands import ABSENT, Operand, broadcast_batches, data
from hatrix._execution.options import choice, count
from hatrix._execution.products import einsum, fused_sums, once
from hatrix._execution.progress import progress_bar
from hatrix._execution.sharding import partitions, vary_like
from hatrix._execution.threads import compile_for_threads, for_each, thread_pool

__all__ = [
    "ABSENT",
    "Array",
    "ArrayLike",
    "Operand",
    "aligned_empty",
    "as_arrays",
    "broadcast_batches",
    "choice",
    "compile_for_threads",
    "concrete",
    "cores",
    "count",
    "data",
    "einsum",
    "evaluate",
    "execute",
    "for_each",
    "fused_sums",
    "import_extra",
    "is_traced",
    "namespace",
    "on_cpu",
    "once",
    "partitions",
    "progress_bar",
    "redo",
    "require_memory",
    "run",
    "thread_pool",
    "tile_bytes",
    "tile_options",
    "vary_like",
    "working_dtype",
]
