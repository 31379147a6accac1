"""Cuts a term into *parts*: independent pieces, of which one device may get some.

The work is mapped over the parts, because a loop across a sharded axis would make the compiler
gather that axis. Batch axes are cut as they are. An axis of positions or of channels is cut by
turning its parts into one more batch axis, along which the other arrays are shared.

An explicit mesh says how positions and channels are sharded. Everything else is a guess, and a
wrong guess copies the shared arrays.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_dcn._static.roles import Arrays, kind, offset_groups, position_shape, traits
from jax_dcn._static.sizes import MAX_INDEX, is_static
from jax_dcn._static.term import Output, Term

Shaped = jax.ShapeDtypeStruct
# Takes a term, its arrays, the shapes of its outputs, and the parts of each batch axis.
Solve = Callable[[Term, Sequence[jax.Array], Sequence[Shaped], Sequence[int]], list[jax.Array]]


class _Cut(NamedTuple):
    parts: int
    position_axis: int | None  # None for the channels.


def in_parts(
    solve: Solve, term: Term, arrays: Sequence[jax.Array], outputs: Sequence[Shaped], devices: int
) -> list[jax.Array]:
    operands, cuts = term.unflatten(arrays)[0], []
    if shards := term.spec.shards:
        cuts = [_Cut(parts, axis) for axis, parts in enumerate(shards.positions)]
        cuts.append(_Cut(shards.channels, None))
    # An axis is sharded over whole axes of the mesh. With no mesh in sight, any divisor may be.
    mesh = jax.typeof(operands["x"]).sharding.mesh
    counts = {1} if mesh.auto_axes else set(range(1, devices + 1))
    for name in mesh.auto_axes:
        counts |= {count * mesh.shape[name] for count in counts}

    def most_parts(size: Any, spare: int) -> int:
        return max(n for n in counts if spare % n == 0 and size % n == 0)

    spare = max(1, devices // math.prod(cut.parts for cut in cuts))
    parts = [most_parts(size, spare) for size in term.batch]
    if not shards:
        spare //= math.gcd(spare, math.prod(parts))
        cuts = _guessed_cuts(term, operands, lambda size: most_parts(size, spare))
    cuts = [cut for cut in cuts if cut.parts > 1]
    # Where only one axis of the mesh can be meant, a guess is made true, and so copies nothing.
    (sole, *others), rank = [n for n in mesh.auto_axes if mesh.shape[n] > 1] or [None], len(parts)
    is_sure = cuts and not (shards or others)

    def placed(role: str, array: jax.Array) -> jax.Array:
        spec: list[Any] = [jax.P.UNCONSTRAINED] * array.ndim
        if sole and kind(role) == "x":
            # The compiler would otherwise gather an image that is sharded in space for every tile.
            spec[rank:-1] = [None] * (array.ndim - rank - 1)
        elif sole and is_sure and traits(role).per == "position":
            spec[rank + (cuts[0].position_axis or 0)] = sole
        else:
            return array
        return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, jax.P(*spec)))

    arrays = list(map(placed, term.input_roles, arrays))
    found = _apply(cuts, solve, term, arrays, outputs, _within_index_limit(term, operands, parts))
    return list(map(placed, term.output_roles, found))


def _guessed_cuts(term: Term, operands: Arrays, most_parts: Callable[[int], int]) -> list[_Cut]:
    """The first axis of positions goes to the devices that the batch leaves over."""
    x, positions = operands["x"], position_shape(operands)[len(term.batch) :]
    if not positions or not is_static(*term.batch, *positions, x.size):
        return []
    axis = next((axis for axis, size in enumerate(positions) if size > 1), 0)
    parts = most_parts(positions[axis])
    samples = math.prod((*term.batch, *positions)) * term.spec.position_samples
    # A few samples of a huge image are not worth the risk of copying it.
    if samples * x.shape[-1] < x.size and parts * x.nbytes > term.spec.budget.bytes:
        return []
    return [_Cut(parts, axis)]


def _within_index_limit(term: Term, operands: Arrays, parts: list[int]) -> list[int]:
    """Cuts the batch further, until each part's indices fit 32 bits."""
    stack, positions = term.example_sizes(operands)
    images = dict(term.outputs).get("x", operands["x"].shape[: len(parts)])

    def counts() -> tuple[int, int]:
        own, every = (
            [size // n if size != 1 else 1 for size, n in zip(sizes, parts, strict=True)]
            for sizes in (images, term.batch)
        )
        groups = offset_groups(operands)
        return term.spec.grid.index_counts([*own, *stack], [*every, *positions], groups)

    for count, sizes in enumerate((images, term.batch)):
        for axis, size in enumerate(sizes):
            step = parts[axis]
            while counts()[count] > MAX_INDEX and is_static(size) and parts[axis] < size:
                more = range(parts[axis] + step, size + 1, step)
                parts[axis] = next(n for n in more if size % n == 0)
    return parts


def _apply(
    cuts: Sequence[_Cut],
    solve: Solve,
    term: Term,
    arrays: Sequence[jax.Array],
    outputs: Sequence[Shaped],
    parts: Sequence[int],
) -> list[jax.Array]:
    if not cuts:
        return solve(term, arrays, outputs, parts)
    (cut, *others), rank = cuts, len(term.batch)
    is_dense = "kernel" in term.inputs[0] and term.spec.feature_groups == 1

    def axis_of(role: str, shape: tuple[int, ...]) -> int | None:
        """The axis that is cut, or None if the parts share the array."""
        if cut.position_axis is not None:
            return rank + cut.position_axis if traits(role).per == "position" else None
        axis = traits(role).channel_axis
        # Each output feature of an ungrouped convolution needs all channels of x.
        if (
            axis is None
            or shape[axis] == 1
            or (is_dense and kind(role) not in ("kernel", "result"))
        ):
            return None
        return axis % len(shape)

    def split(role: str, array: jax.Array) -> jax.Array:
        if (axis := axis_of(role, array.shape)) is None:
            return array[None]
        shape = (*array.shape[:axis], cut.parts, -1, *array.shape[axis + 1 :])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    def join(role: str, array: jax.Array, output: Shaped) -> jax.Array:
        return jnp.moveaxis(array, 0, axis_of(role, output.shape) or 0).reshape(output.shape)

    inputs = term.unflatten(list(map(split, term.input_roles, arrays)))
    shapes = [
        jax.eval_shape(lambda array, role=role: split(role, array), output)
        for role, output in zip(term.output_roles, outputs, strict=True)
    ]
    spec, grid, axis = term.spec, term.spec.grid, cut.position_axis
    if axis is None:
        spec = dataclasses.replace(spec, feature_groups=max(1, spec.feature_groups // cut.parts))
    elif any(grid.strides):  # The positions are then the output's pixels, which know their place.
        out = tuple(size // cut.parts if a == axis else size for a, size in enumerate(grid.out))
        spec = dataclasses.replace(spec, grid=dataclasses.replace(grid, out=out))
        shape = (cut.parts, *(1,) * (rank + 1), grid.rank)
        part, component = (jax.lax.broadcasted_iota(jnp.int32, shape, a) for a in (0, rank + 2))
        origin = jnp.where(component == axis, part * (out[axis] * grid.strides[axis]), 0)
        inputs[0]["origin"] = inputs[0].get("origin", 0) + origin
    batches = [shape.shape[: rank + 1] for shape in shapes]
    inner = Term(
        spec,
        (cut.parts, *term.batch),
        tuple(map(tuple, inputs)),
        tuple(map(Output, term.output_roles, batches)),
    )
    flat = [array for some in inputs for array in some.values()]
    found = _apply(others, solve, inner, flat, shapes, (cut.parts, *parts))
    return list(map(join, term.output_roles, found, outputs))
