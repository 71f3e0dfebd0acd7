"""Two engines, precision, tiles, threads and devices. This layer knows no statistics."""

from hatrix._execution.arrays import (
    Array,
    ArrayLike,
    as_arrays,
    concrete,
    is_traced,
    namespace,
    precision_of,
)
from hatrix._execution.autodiff import always_on_jax
from hatrix._execution.drivers import (
    evaluate,
    execute,
    prepare,
    redo,
    run,
    within,
)
from hatrix._execution.dtypes import DOUBLE, rounded, widen
from hatrix._execution.elementwise import elementwise, partial_derivative
from hatrix._execution.engine import ops, precision, stored_as, xp
from hatrix._execution.extras import import_extra
from hatrix._execution.hardware import (
    cores,
    make_room_for_a_program,
    on_cpu,
    require_memory,
    tile_bytes,
    tile_options,
)
from hatrix._execution.indexes import same_rows, with_index_of
from hatrix._execution.ledger import compiles_in, needs_autodiff
from hatrix._execution.operands import (
    ABSENT,
    Operand,
    batch_shape,
    broadcast_batches,
    common_precision,
    data,
)
from hatrix._execution.options import choice, count, round_down, round_up
from hatrix._execution.progress import progress_bar
from hatrix._execution.results import Result, Tree, common, index_batch, lazy, static
from hatrix._execution.sharding import partitions, vary_like
from hatrix._execution.sources import Gathered, aligned_empty
from hatrix._execution.threads import for_each, thread_pool
from hatrix._execution.transforms import in_host_memory
from hatrix._execution.twins import either, twinned

__all__ = [
    "ABSENT",
    "DOUBLE",
    "Array",
    "ArrayLike",
    "Gathered",
    "Operand",
    "Result",
    "Tree",
    "aligned_empty",
    "always_on_jax",
    "as_arrays",
    "batch_shape",
    "broadcast_batches",
    "choice",
    "common",
    "common_precision",
    "compiles_in",
    "concrete",
    "cores",
    "count",
    "data",
    "either",
    "elementwise",
    "evaluate",
    "execute",
    "for_each",
    "import_extra",
    "in_host_memory",
    "index_batch",
    "is_traced",
    "lazy",
    "make_room_for_a_program",
    "namespace",
    "needs_autodiff",
    "on_cpu",
    "ops",
    "partial_derivative",
    "partitions",
    "precision",
    "precision_of",
    "prepare",
    "progress_bar",
    "redo",
    "require_memory",
    "round_down",
    "round_up",
    "rounded",
    "run",
    "same_rows",
    "static",
    "stored_as",
    "thread_pool",
    "tile_bytes",
    "tile_options",
    "twinned",
    "vary_like",
    "widen",
    "with_index_of",
    "within",
    "xp",
]
