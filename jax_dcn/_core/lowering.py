"""Lowers a `Term`: cuts it into parts, merges their batch axes, and hands them to a back end."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jax_dcn._backends import select
from jax_dcn._backends.base import Problem
from jax_dcn._core import parts, shards
from jax_dcn._core.batch import Batch
from jax_dcn._static.budget import Budget
from jax_dcn._static.term import Term


def lower(platform: str | None, ctx: mlir.LoweringRuleContext, *args: Any, term: Term) -> Any:
    devices = _device_count(ctx.module_context.axis_context)
    spec = dataclasses.replace(term.spec, budget=term.spec.budget.on(platform))
    term = dataclasses.replace(term, spec=spec)
    evaluate = functools.partial(_evaluate, platform, term, devices, ctx.avals_out)
    rule = mlir.lower_fun(jax.named_scope(term.pass_name)(evaluate), multiple_results=True)
    # A user's stricter rules of promotion are for their own code, and not for the back ends'.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return rule(ctx, *args)


def _device_count(context: Any) -> int:
    """The number of devices over which the compiler may still shard this operation."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[axis] for axis in sizes if axis not in context.manual_axes)
    return context.num_devices


def flat_shape(term: Term, role: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """An array's shape, with its axes of pixels, positions or taps merged into one."""
    rank, end = len(term.batch), -term.spec.tail(role)
    return (*shape[:rank], math.prod(shape[rank:end]), *shape[end:])


def _evaluate(
    platform: str | None, term: Term, devices: int, avals_out: Sequence[Any], *args: jax.Array
) -> list[jax.Array]:
    if 0 in term.batch or any(0 in array.shape for array in (*args, *avals_out)):
        return [jnp.zeros(aval.shape, aval.dtype) for aval in avals_out]
    found = _on_the_mesh(platform, devices, term, args)
    return [array.astype(aval.dtype) for array, aval in zip(found, avals_out, strict=True)]


def _on_the_mesh(
    platform: str | None, devices: int, term: Term, arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    mesh, operands = shards.mesh_of(arrays, devices), term.unflatten(arrays)[0]
    if devices == 1:
        return _solve(platform, devices, mesh, None, term, arrays)
    division = shards.choose(term, operands, mesh)
    manual = {*division.dividing, *division.idle}
    if not manual:
        return _solve(platform, devices, mesh, None, term, arrays)
    in_specs = [
        shards.partition(term, division, role, array.shape)
        for role, array in zip(term.input_roles, arrays, strict=True)
    ]
    out_specs = [
        shards.partition(term, division, role, output.shape)
        for role, output in term.output_types(operands).items()
    ]

    def on_device(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        own, origin = shards.on_one_device(term, division, mesh)
        left = devices // shards.device_count(mesh, list(manual))
        found = _solve(platform, left, jax.sharding.get_abstract_mesh(), origin, own, arrays)
        return [shards.summed(a, division, spec) for a, spec in zip(found, out_specs, strict=True)]

    return jax.shard_map(
        on_device,
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        axis_names=manual,
        check_vma=False,
    )(list(arrays))


def _solve(
    platform: str | None,
    devices: int,
    mesh: Any,
    origin: jax.Array | None,
    term: Term,
    args: Sequence[jax.Array],
) -> list[jax.Array]:
    avals_out = term.output_types(term.unflatten(args)[0]).values()
    counts = parts.count_parts(term, term.unflatten(args)[0], mesh, devices)
    if devices > 1 and mesh.auto_axes:
        args = parts.with_whole_images(term, args, mesh)

    def solve(arrays: Sequence[jax.Array], budget: Budget) -> list[jax.Array]:
        operands, *factors = term.unflatten(arrays)
        cotangents = [factor["result"] for factor in factors if "result" in factor]
        problem = Problem(
            dataclasses.replace(term.spec, budget=budget),
            operands,
            tuple(factor for factor in factors if "result" not in factor),
            cotangents[0] if cotangents else None,
            tuple(term.output_roles),
            origin,
            is_partitioned=devices > 1,
        )
        backend = select.choose(platform, problem)
        with jax.named_scope(f"{backend.implementation}_{type(backend).__name__}"):
            found = backend.solve(problem)
        return [found[role] for role in term.output_roles]

    arrays = [
        array.reshape(flat_shape(term, role, array.shape))
        for role, array in zip(term.input_roles, args, strict=True)
    ]
    outputs = [
        jax.ShapeDtypeStruct(flat_shape(term, role, aval.shape), aval.dtype)
        for role, aval in zip(term.output_roles, avals_out, strict=True)
    ]
    batch = Batch(term.spec, term.batch, term.input_roles, term.output_roles, outputs, solve)
    # The parts on one device run side by side, so they share its budget.
    found = batch.in_parts(counts, arrays, term.spec.budget.shared_by(math.prod(counts) // devices))
    return [a.reshape(aval.shape) for a, aval in zip(found, avals_out, strict=True)]
