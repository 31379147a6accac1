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
from jax_dcn._core.batch import Batch
from jax_dcn._core.parts import in_parts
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
    outputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals_out]
    return in_parts(functools.partial(_solve, platform, devices), term, args, outputs, devices)


def _solve(
    platform: str | None,
    devices: int,
    term: Term,
    args: Sequence[jax.Array],
    avals_out: Sequence[jax.ShapeDtypeStruct],
    parts: Sequence[int],
) -> list[jax.Array]:
    def solve(arrays: Sequence[jax.Array], budget: Budget) -> list[jax.Array]:
        operands, *factors = term.unflatten(arrays)
        origin = operands.pop("origin")[0] if "origin" in operands else None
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
    found = batch.in_parts(parts, arrays, term.spec.budget.shared_by(math.prod(parts) // devices))
    return [
        a.astype(aval.dtype).reshape(aval.shape) for a, aval in zip(found, avals_out, strict=True)
    ]
