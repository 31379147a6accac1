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

from jax_dcn._static.roles import Arrays, kind, position_shape, traits
from jax_dcn._static.sizes import is_static, wide_dtype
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


def choose(term: Term, operands: Arrays, mesh: Any) -> Shards:
    """The division. A mesh axis that it does not name is left to the compiler."""
    known, free = term.spec.shards, tuple(name for name in mesh.auto_axes if _can_map(mesh, name))
    positions = position_shape(operands)[len(term.batch) :]
    shards = known or Shards((), ((),) * len(positions))
    unknown = term.batch[: len(term.batch) - len(shards.batch)]
    if known and not unknown:
        return known._replace(idle=tuple(name for name in known.idle if name in free))

    guessed = [dividing_axes(mesh, free, size) for size in unknown]
    is_line = sum(mesh.shape[name] > 1 for name in mesh.auto_axes) == 1
    if shards.dividing or sum(map(bool, guessed)) > is_line:
        # The batch may be sharded in several ways, among which `parts.py` lets the compiler choose.
        return shards._replace(batch=((),) * len(unknown) + shards.batch, idle=())
    shards = shards._replace(batch=(*guessed, *shards.batch))
    if not (known or any(guessed)):
        shards = shards._replace(positions=_guessed_positions(term, operands, mesh, free))
    return shards._replace(idle=tuple(name for name in free if name not in shards.dividing))


def _can_map(mesh: Any, name: str) -> bool:
    """`shard_map` refuses a mesh axis while an eager `vmap` over a sharded array is using it."""
    probe = jax.shard_map(lambda: None, mesh=mesh, in_specs=(), out_specs=None, axis_names={name})
    try:
        jax.eval_shape(probe)
    except ValueError:
        return False
    return True


def _guessed_positions(term: Term, operands: Arrays, mesh: Any, free: MeshAxes) -> Any:
    """Divides the first axis of positions that is longer than 1."""
    x, positions = operands["x"], position_shape(operands)[len(term.batch) :]
    found: list[MeshAxes] = [()] * len(positions)
    if positions and is_static(*term.batch, *positions, x.size):
        axis = next((axis for axis, size in enumerate(positions) if size > 1), 0)
        axes = dividing_axes(mesh, free, positions[axis])
        samples = math.prod((*term.batch, *positions)) * term.spec.position_samples
        # A few samples of a huge image are not worth a sum of its gradient over the devices.
        is_huge = device_count(mesh, axes) * x.nbytes > term.spec.budget.bytes
        if not (is_huge and samples * x.shape[-1] < x.size):
            found[axis] = axes
    return tuple(found)


def partition(term: Term, shards: Shards, role: str, shape: tuple[int, ...]) -> Any:
    """How an array of the term is sharded. Every device gets all of an axis of size 1."""
    axes = dict(enumerate(shards.batch))
    if traits(role).per == "position":
        axes |= dict(enumerate(shards.positions, len(term.batch)))
    # Each output feature of an ungrouped convolution needs all channels of x.
    is_dense = "kernel" in term.inputs[0] and term.spec.feature_groups == 1
    if (axis := traits(role).channel_axis) and (not is_dense or kind(role) in ("kernel", "result")):
        axes[len(shape) + axis] = shards.channels
    return jax.P(*(axes.get(axis) or None if n != 1 else None for axis, n in enumerate(shape)))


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


def summed(array: jax.Array, shards: Shards, spec: Any) -> jax.Array:
    """Under `shard_map`: an output, summed over the devices that each have a share of its terms."""
    axes = tuple(name for name in shards.dividing if name not in jax.tree.leaves(tuple(spec)))
    return lax.psum(array.astype(wide_dtype(array.dtype)), axes) if axes else array
