"""Divides a term among the devices of a mesh, for `shard_map` to run.

On an explicit mesh, `mesh.py` has read the division from the arrays' types. On an automatic mesh,
and for an axis that `vmap` adds, the types do not show it, so it is guessed here. A wrong guess
makes the compiler move data, and never changes a value.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType

from jax_dcn._static.roles import position_shape, traits
from jax_dcn._static.spec import MeshAxes, Shards
from jax_dcn._static.term import Output, Term


def device_count(mesh: Any, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def dividing_axes(mesh: Any, axes: Sequence[str], size: Any) -> MeshAxes:
    """Those of `axes` that divide `size` among the most devices. Of equals, the first win."""
    subsets = (some for n in range(len(axes) + 1) for some in itertools.combinations(axes, n))
    fitting = (some for some in subsets if size % device_count(mesh, some) == 0)
    return max(fitting, key=lambda some: device_count(mesh, some))


def mesh_of(arrays: Sequence[jax.Array], devices: int) -> Any:
    """The mesh over which the compiler may shard these arrays."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    if found := [mesh for mesh in meshes if not mesh.empty]:
        return found[0]
    # `jit(in_shardings=...)` shows only a number of devices. This mesh can divide an axis among
    # any divisor of that number.
    sizes: list[int] = []
    for size in range(2, devices + 1):
        while devices % (size * math.prod(sizes)) == 0:
            sizes.append(size)
    names = tuple(f"jax_dcn_{index}" for index in range(len(sizes)))
    return jax.sharding.AbstractMesh(tuple(sizes), names, (AxisType.Auto,) * len(sizes))


def choose(term: Term, arrays: Sequence[jax.Array], mesh: Any) -> Shards:
    """The division. A mesh axis that it does not name is left to the compiler."""
    known, free = term.spec.shards, tuple(name for name in mesh.auto_axes if _can_map(mesh, name))
    positions = position_shape(term.operands(arrays))[len(term.batch) :]
    shards = known or Shards((), ((),) * len(positions))
    unknown = term.batch[: len(term.batch) - len(shards.batch)]
    if known and not unknown:
        return known._replace(idle=tuple(name for name in known.idle if name in free))

    guessed = [dividing_axes(mesh, free, size) for size in unknown]
    has_one_axis = sum(mesh.shape[name] > 1 for name in mesh.auto_axes) == 1
    if shards.dividing or sum(map(bool, guessed)) > (1 if has_one_axis else 0):
        # The batch may be sharded in several ways, among which `parts.py` lets the compiler choose.
        return shards._replace(batch=((),) * len(unknown) + shards.batch, idle=())
    shards = shards._replace(batch=(*guessed, *shards.batch))
    axis = next((axis for axis, size in enumerate(positions) if size != 1), None)
    if not (known or any(guessed) or axis is None):
        # The batch cannot be divided, so the first axis of positions is. But a few samples of a
        # huge image are not worth a sum of its gradient over the devices.
        axes, x = dividing_axes(mesh, free, positions[axis]), term.operands(arrays)["x"]
        gradients = device_count(mesh, axes) * x.size * x.dtype.itemsize
        if not (term.is_sparse(arrays) and gradients > term.spec.budget.bytes):
            divided = tuple(axes if other == axis else () for other in range(len(positions)))
            shards = shards._replace(positions=divided)
    return shards._replace(idle=tuple(name for name in free if name not in shards.dividing))


def _can_map(mesh: Any, name: str) -> bool:
    """`shard_map` refuses a mesh axis while an eager `vmap` over a sharded array is using it."""
    probe = jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names={name})
    try:
        jax.eval_shape(probe)
    except ValueError:
        return False
    return True


def partitions(
    term: Term, arrays: Sequence[jax.Array], shards: Shards
) -> tuple[Any, Any, list[str]]:
    """How the term's inputs and outputs are sharded, and the outputs that are sums over devices.

    Such an output has one more axis in front, for the devices' summands. Every device gets all of
    an axis of size 1.
    """
    # Each output feature of an ungrouped convolution needs all channels of x.
    is_dense = "kernel" in term.inputs[0] and term.spec.feature_groups == 1

    def partition(role: str, array: Any) -> Any:
        axes, channel_axis = dict(enumerate(shards.batch)), traits(role).channel_axis
        if traits(role).per == "position":
            axes |= dict(enumerate(shards.positions, len(term.batch)))
        if channel_axis and (not is_dense or role in ("kernel", "result")):
            axes[array.ndim + channel_axis] = shards.channels
        return [axes.get(axis) or None if n != 1 else None for axis, n in enumerate(array.shape)]

    outputs: dict[str, Any] = {}
    sums: list[str] = []
    for role, like in term.output_types(arrays).items():
        own = partition(role, like)
        if others := tuple(name for name in shards.dividing if name not in jax.tree.leaves(own)):
            own.insert(0, others)
            sums.append(role)
        outputs[role] = jax.P(*own)
    return tuple(jax.P(*own) for own in map(partition, term.input_roles, arrays)), outputs, sums


def on_one_device(term: Term, shards: Shards, mesh: Any) -> tuple[Term, jax.Array | None]:
    """Under `shard_map`: this device's share of the term, and the pixels by which its taps move."""

    def own(sizes: Sequence[int], axes: Sequence[MeshAxes]) -> tuple[int, ...]:
        pairs = zip(sizes, axes, strict=True)
        return tuple(
            size if size == 1 else size // device_count(mesh, some) for size, some in pairs
        )

    grid, origin = term.spec.grid, None
    if any(grid.strides) and any(shards.positions):
        # The positions are the output's pixels, and a tap's place depends on its pixel's.
        grid = dataclasses.replace(grid, out=own(grid.out, shards.positions))
        indices = [lax.axis_index(axes) if axes else jnp.int32(0) for axes in shards.positions]
        origin = jnp.stack(list(map(math.prod, zip(indices, grid.out, grid.strides, strict=True))))
    groups = max(1, term.spec.feature_groups // device_count(mesh, shards.channels))
    spec = dataclasses.replace(term.spec, grid=grid, feature_groups=groups)
    outputs = tuple(Output(role, own(batch, shards.batch)) for role, batch in term.outputs)
    return Term(spec, own(term.batch, shards.batch), term.inputs, outputs), origin
