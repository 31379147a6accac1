"""Lowers a `Term` in stages, which follow one another down this file.

Each stage divides a term into simpler ones, runs the next stage on them, and merges their outputs.
`shards`, `parts` and `batch` say how to divide and merge. The stages after `_flattened` may return
a wider dtype than the term's, so that a sum is rounded only once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_dcn._backends import select
from jax_dcn._backends.ranges import loop_over_examples
from jax_dcn._core import batch, parts, shards
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.term import Term

Inputs = Sequence[jax.Array]  # In the order of `Term.input_roles`.


class _Place(NamedTuple):
    """Where a term runs."""

    platform: str | None
    devices: int  # Over which the compiler may still shard it.
    origin: jax.Array | None = None  # See `Problem.origin`.


def lower(platform: str | None, ctx: Any, *args: Any, term: Term) -> Any:
    place = _Place(platform, _device_count(ctx.module_context.axis_context))

    @jax.named_scope(term.pass_name)
    def evaluate(*arrays: jax.Array) -> list[jax.Array]:
        if 0 in term.batch or any(0 in array.shape for array in (*arrays, *ctx.avals_out)):
            return [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out]
        found = _on_devices(place, term.with_budget(term.spec.budget.on(platform)), arrays)
        return [found[role] for role in term.output_roles]

    # A user's stricter rules of promotion are for their own code, and not for the back ends'.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return mlir.lower_fun(evaluate, multiple_results=True)(ctx, *args)


def _device_count(context: Any) -> int:
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)
    return context.num_devices


def _on_devices(place: _Place, term: Term, arrays: Inputs) -> Arrays:
    """Gives each device its shard, as far as the sharding is known or can be guessed."""
    mesh = shards.mesh_of(arrays, place.devices)
    if place.devices == 1 or not (division := shards.choose(term, arrays, mesh)).manual:
        return _flattened(place, term, arrays)
    inputs, outputs, sums = shards.partitions(term, arrays, division)
    devices = place.devices // shards.device_count(mesh, division.manual)

    def on_device(*arrays: jax.Array) -> Arrays:
        own, origin = shards.on_one_device(term, division, mesh)
        found = _flattened(_Place(place.platform, devices, origin), own, arrays, sums)
        return found | {role: found[role][None] for role in sums}

    options: dict[str, Any] = {"mesh": mesh, "axis_names": set(division.manual), "check_vma": False}
    found = jax.shard_map(on_device, in_specs=inputs, out_specs=outputs, **options)(*arrays)
    # Unlike a `psum`, this sum becomes a reduce-scatter if its result is wanted sharded.
    types = term.output_types(arrays)
    return found | {role: found[role].sum(0).astype(types[role].dtype) for role in sums}


def flat_shape(term: Term, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An array's shape, with its axes of pixels, positions or taps merged into one."""
    rank, end = len(term.batch), -term.spec.tail(role)
    return (*shape[:rank], math.prod(shape[rank:end]), *shape[end:])


def _flattened(place: _Place, term: Term, arrays: Inputs, sums: Sequence[str] = ()) -> Arrays:
    """Gives the arrays flat shapes. The outputs in `sums` come in the dtype that sums run in."""
    counts, outputs = parts.count(term, arrays, place.devices), term.output_types(arrays)
    if place.devices > 1:
        arrays = parts.with_whole_images(term, arrays)
    pairs = zip(term.input_roles, _with_widened_x(term, arrays), strict=True)
    flat = [array.reshape(flat_shape(term, role, array.shape)) for role, array in pairs]
    # The parts on one device run side by side, so they share its budget.
    budget = term.spec.budget.shared_by(math.prod(counts) // place.devices)
    found = _in_parts(place, term.with_budget(budget), flat, *enumerate(counts))
    for role, output in outputs.items():
        dtype = wide_dtype(output.dtype) if role in sums else output.dtype
        found[role] = found[role].astype(dtype).reshape(output.shape)
    return found


def _with_widened_x(term: Term, arrays: Inputs) -> Inputs:
    """Gives x the result's dtype, unless jnp can widen the few pixels that it reads instead."""
    dtype, x = term.spec.dtype, term.operands(arrays)["x"]
    reads_few = term.is_sparse(arrays) and "x" not in term.output_roles
    if dtype is None or (reads_few and dtype == wide_dtype(x.dtype)):
        return arrays
    pairs = zip(term.input_roles, arrays, strict=True)
    return [array.astype(dtype) if role == "x" else array for role, array in pairs]


def _in_parts(place: _Place, term: Term, arrays: Inputs, *cuts: tuple[int, int]) -> Arrays:
    """Maps over the parts. Each of `cuts` is a batch axis and its number of parts."""
    if not (cuts := tuple(cut for cut in cuts if cut[1] != 1)):
        return _as_one_batch(place, term, arrays)
    (axis, count), *others = cuts
    part, split, axes = parts.split(term, arrays, axis, count)
    mapped = jax.vmap(
        lambda *some: _in_parts(place, part, some, *others), axes, axis, axis_size=count
    )
    return parts.merge(term, mapped(*split), axis)


def _as_one_batch(place: _Place, term: Term, arrays: Inputs) -> Arrays:
    """Removes each batch axis that no back end can take, and solves what is left."""
    for axis in (axis for axis, size in enumerate(term.batch) if size != 1):
        if batch.suits_channels(term, arrays, axis):
            merged = batch.into_channels(term, arrays, axis)
            found = _as_one_batch(place, term.resized(axis, 1), merged)
            return batch.out_of_channels(term, arrays, found, axis)
        if roles := batch.separate_roles(term, arrays, axis):
            return _in_chunks(place, term, arrays, axis, roles)
    problem = batch.as_problem(term, arrays, place.origin, is_partitioned=place.devices > 1)
    backend = select.choose(place.platform, problem)
    with jax.named_scope(f"{backend.implementation}_{type(backend).__name__}"):
        found = backend.solve(problem)
    return batch.with_batch_axes(term, arrays, found)


def _in_chunks(place: _Place, term: Term, arrays: Inputs, axis: int, roles: set[str]) -> Arrays:
    """Gives each example on `axis` its own arrays of `roles`, for some examples at a time."""
    limit, budget = batch.plan_chunks(term, arrays, axis, roles)

    def solve(cut: Callable[[str, jax.Array], jax.Array], size: int) -> Arrays:
        chunk = term.resized(axis, size).with_budget(budget)
        some = list(map(cut, term.input_roles, arrays))
        if "kernel" in roles:  # A back end takes one kernel, so each example is a part.
            return _in_parts(place, chunk, some, (axis, size))
        copies = batch.with_copies(chunk, some, axis, roles)
        found = _as_one_batch(place, chunk.resized(axis, size, roles), copies)
        return batch.summed_over_copies(chunk, found, axis)

    def rows(_: str, array: jax.Array) -> int | None:
        return None if array.shape[axis] == 1 else 1

    count = term.batch[axis]
    if limit is None:
        return solve(lambda _, array: array, count)
    return loop_over_examples(solve, batch.zero_outputs(term, arrays), rows, count, limit, axis)
