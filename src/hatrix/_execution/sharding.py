"""Inputs that lie on several devices are worked on where they lie.

A batch that is known to be split over models runs as an ordinary local batch on each device. Any
other split, over rows or hidden by `jit` on automatic axes, is left to XLA's partitioner, which
turns each sum over rows into an exchange of partial sums.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from hatrix._execution.operands import Operand, batch_shape


def partitions(*trees: Any) -> int:
    """Over how many devices XLA's partitioner may have split these arrays."""
    meshes = [
        jax.typeof(a).sharding.mesh for a in jax.tree.leaves(trees) if isinstance(a, jax.Array)
    ]
    return max(
        (math.prod(mesh.shape[name] for name in mesh.auto_axes) for mesh in meshes), default=1
    )


def vary_like(tree: Any, *others: Any) -> Any:
    """Inside `shard_map`, type a pytree as differing between devices wherever these do."""

    def axes(leaf: Any) -> frozenset:
        return jax.typeof(leaf).manual_axis_type.varying

    wanted = frozenset().union(
        *(axes(a) for a in jax.tree.leaves(others) if isinstance(a, jax.Array))
    )
    if not wanted:
        return tree
    return jax.tree.map(lambda a: lax.pcast(a, tuple(wanted - axes(a)), to="varying"), tree)


def _sharding(leaf: jax.Array) -> Any:
    return jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding


def call_where_it_lies(function: Callable, operands: Sequence[Operand]) -> Any:
    """Call a function of whole batches on JAX arrays, however they are sharded."""
    batch, mesh = batch_shape(operands), None
    over_models: list[Any] = [None] * len(batch)
    over_rows: dict[int, Any] = {}
    for operand in operands:
        for leaf in jax.tree.leaves(operand.value):
            sharding = _sharding(leaf)
            for axis, names in enumerate(getattr(sharding, "spec", ())):
                if names is None:
                    continue
                mesh = sharding.mesh
                if axis >= operand.ndim:
                    over_rows[leaf.shape[axis]] = names
                elif names not in over_models:
                    over_models[len(batch) - operand.ndim + axis] = names
    if mesh is None or (over_rows and not mesh.explicit_axes):
        return function(*vary_like(operands, operands))
    split = _split_rows if over_rows else _split_models
    return _on_mesh(split, function, mesh, tuple(over_models), tuple(over_rows.items()), *operands)


@jax.jit(static_argnums=range(5))
def _on_mesh(split: Callable, function: Callable, mesh: Any, *rest: Any) -> Any:
    mesh = getattr(mesh, "abstract_mesh", mesh)
    over_models, over_rows, *operands = rest
    with jax.sharding.use_abstract_mesh(mesh):
        aligned = [operand.aligned(len(over_models)) for operand in operands]
        return split(function, mesh, over_models, dict(over_rows), aligned)


def _model_spec(shape: Sequence[int], over_models: Sequence[Any]) -> list[Any]:
    return [None if size == 1 else names for size, names in zip(shape, over_models, strict=False)]


def _plain(leaf: jax.Array, parts: Sequence[int] = ()) -> jax.ShapeDtypeStruct:
    """The type of a leaf, or of one device's part of it, without its sharding."""
    shape = [-(-size // count) for size, count in zip(leaf.shape, parts, strict=False)]
    return jax.ShapeDtypeStruct((*shape, *leaf.shape[len(shape) :]), leaf.dtype)


def _split_models(function: Callable, mesh: Any, over_models: Any, _: Any, operands: Any) -> Any:
    names = [() if a is None else a if isinstance(a, tuple) else (a,) for a in over_models]
    parts = [math.prod(mesh.shape[name] for name in group) for group in names]
    local = jax.tree.map(lambda leaf: _plain(leaf, parts), operands)
    own = batch_shape(local)

    def result_spec(result: Any) -> jax.P:
        # An axis of length 1 is shared, unless each device has only one model.
        sizes = [
            2 if models == 1 else size for size, models in zip(result.shape, own, strict=False)
        ]
        return jax.P(*_model_spec(sizes, over_models))

    in_specs = jax.tree.map(lambda leaf: jax.P(*_model_spec(leaf.shape, over_models)), operands)
    out_specs = jax.tree.map(result_spec, jax.eval_shape(function, *local))
    if mesh.explicit_axes:
        operands = jax.reshard(operands, in_specs)
    options = {
        "mesh": mesh,
        "in_specs": tuple(in_specs),
        "out_specs": out_specs,
        "check_vma": False,
    }
    return jax.shard_map(function, **options)(*operands)


def _split_rows(
    function: Callable, mesh: Any, over_models: Any, over_rows: Any, operands: Any
) -> Any:
    def result_spec(result: Any) -> jax.P:
        unused = dict(over_rows)
        core = [unused.pop(size, None) for size in result.shape[len(over_models) :]]
        return jax.P(*_model_spec(result.shape, over_models), *core)

    results = jax.eval_shape(function, *jax.tree.map(_plain, operands))
    return jax.sharding.auto_axes(function, out_sharding=jax.tree.map(result_spec, results))(
        *operands
    )
