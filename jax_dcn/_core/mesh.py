"""Reads the sharding from the arrays' types on explicit and manual meshes, at trace time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jax_dcn._core.shards import device_count
from jax_dcn._static.roles import Arrays, offset_groups, position_shape, traits
from jax_dcn._static.spec import MeshAxes, Shards, Spec


def vary_together(arrays: Arrays) -> Arrays:
    """Under `shard_map`, casts all arrays to vary over the same mesh axes.

    The cast's transpose is what sums the gradient of a replicated kernel over the devices.
    """
    varying = {role: jax.typeof(array).manual_axis_type.varying for role, array in arrays.items()}
    union = frozenset().union(*varying.values())
    missing = {role: tuple(sorted(union - axes)) for role, axes in varying.items()}
    return {
        role: lax.pcast(array, missing[role], to="varying") if missing[role] else array
        for role, array in arrays.items()
    }


def explicit_mesh(arrays: Any) -> Any:
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None)


def _partitions(array: jax.Array) -> tuple[Any, ...]:
    return jax.typeof(array).sharding.spec.partitions


def _left_to_compiler(function: Callable[..., jax.Array], mesh: Any, *result: Any) -> Any:
    sharding = jax.NamedSharding(mesh, jax.P(*result))
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
    if mesh.manual_axes:  # Residuals must not leave `shard_map` with the inner mesh's types.
        automatic = jax.checkpoint(automatic, prevent_cse=False)
    return lambda *arrays: automatic(*jax.tree.map(functools.partial(_plain, mesh), arrays))


def _plain(mesh: Any, array: Any) -> Any:
    """The array, with a type for which `auto_axes` gives a right gradient."""
    if not isinstance(array, jax.core.Tracer):
        return array
    if jax.typeof(array).sharding.spec.reduced:
        # `auto_axes` would label the whole gradient as each device's share of it.
        return jax.reshard(array, jax.NamedSharding(mesh, jax.P(*_partitions(array))))
    if not any(_partitions(array)):
        # An array that was made before `set_mesh` has no mesh, so `vmap` could not shard its
        # gradient. The result of any operation has one.
        return lax.squeeze(lax.expand_dims(array, [0]), [0])
    return array


def on_any_mesh(function: Callable[..., jax.Array], batch_rank: int) -> Callable[..., jax.Array]:
    """On an explicit mesh, leaves `function` to the compiler, and shards its result by batch."""

    def wrapped(*arrays: Any) -> jax.Array:
        if (mesh := explicit_mesh(arrays)) is None:
            return function(*arrays)
        batch = _partitions(jax.tree.leaves(arrays)[0])[:batch_rank]
        return _left_to_compiler(function, mesh, *batch)(*arrays)

    return wrapped


def sharded_like_operands(
    evaluate: Callable[..., jax.Array], spec: Spec, batch_rank: int, arrays: Arrays, *others: Any
) -> jax.Array:
    """Calls `evaluate(spec, batch_rank, arrays, *others)`, which applies the primitive.

    On an explicit mesh, the spec then tells the lowering how the work is sharded, and the result is
    sharded in that way. With a "result" among the arrays, `evaluate` is a transpose: it gives an x
    if they have none, and otherwise an array for each position. `evaluate` must give the
    primitive the arrays' own axes of the batch, the positions and the channels.
    """
    if (mesh := explicit_mesh((arrays, others))) is None:
        return evaluate(spec, batch_rank, arrays, *others)
    used: set[str] = set()

    def claim(size: Any, *candidates: tuple[jax.Array, int]) -> MeshAxes:
        """The first sharding of these axes that divides `size`, over mesh axes not yet used."""
        for array, axis in candidates:
            names = tuple(jax.tree.leaves(_partitions(array)[axis]))
            if names and used.isdisjoint(names) and size % device_count(mesh, names) == 0:
                used.update(names)
                return names
        return ()

    batched = [array for role, array in arrays.items() if role != "kernel"]
    fields = [array for role, array in arrays.items() if traits(role).per == "position"]
    batch = tuple(claim(0, *((array, axis) for array in batched)) for axis in range(batch_rank))
    sizes = dict(enumerate(position_shape(arrays)[batch_rank:], batch_rank))
    positions = {axis: claim(n, *((f, axis) for f in fields)) for axis, n in sizes.items()}
    channels = () if "result" in arrays else claim(*_channel_axes(spec, arrays))
    result = batch
    if "x" in arrays:
        # An x that is sharded in space must be gathered, and its devices then share the positions.
        for axis in sizes:
            if not positions[axis] and axis < arrays["x"].ndim - 1:
                positions[axis] = claim(sizes[axis], (arrays["x"], axis))
        taps = [()] * (spec.grid.rank if spec.operator == "pool" else spec.has_taps)
        result = (*batch, *positions.values(), *taps, channels)
    idle = tuple(name for name in mesh.explicit_axes if name not in used)
    shards = Shards(batch, tuple(positions.values()), channels, idle)
    function = functools.partial(evaluate, dataclasses.replace(spec, shards=shards), batch_rank)
    return _left_to_compiler(function, mesh, *(axes or None for axes in result))(arrays, *others)


def _channel_axes(spec: Spec, arrays: Arrays) -> list[Any]:
    """The number of pieces that the result's channels consist of, and the axes that follow them."""
    if "kernel" in arrays and spec.feature_groups == 1:
        return [arrays["kernel"].shape[-1], (arrays["kernel"], -1)]
    groups = [count for count in (offset_groups(arrays), spec.feature_groups) if count > 1]
    axes = [(array, traits(role).channel_axis) for role, array in arrays.items()]
    return [math.gcd(arrays["x"].shape[-1], *groups), *(pair for pair in axes if pair[1])]
