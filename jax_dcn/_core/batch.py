"""Turns batch axes that any array may share into the one kind of batch that back ends take.

A back end takes N images, the same number of output positions for each, and one kernel. A batch
axis can therefore be merged into the images if every array but the kernel varies along it. It can
be merged into the positions if x is shared along it too. On any other axis the shared arrays must
be copied, so its examples are taken a *chunk* at a time, to keep those copies within the budget.

Narrow images that share all else are instead merged into the channels, and so located only once.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Problem
from jax_dcn._static.budget import Budget
from jax_dcn._static.roles import Arrays, kind, offset_groups, traits
from jax_dcn._static.sizes import is_static, wide_dtype, with_size
from jax_dcn._static.term import Term

# From this many channels in a group, locating a sample costs less than rearranging its channels.
_WIDE_GROUP = 8


def _inputs_and_outputs(term: Term, arrays: Sequence[jax.Array]) -> list[tuple[str, Any]]:
    return [*zip(term.input_roles, arrays, strict=True), *term.output_types(arrays).items()]


def suits_channels(term: Term, arrays: Sequence[jax.Array], axis: int) -> bool:
    operands, every = term.operands(arrays), _inputs_and_outputs(term, arrays)
    return (
        "kernel" not in operands
        and is_static(*term.batch, *(array.size for array in arrays))
        and all((a.shape[axis] != 1) == (kind(role) in ("x", "result")) for role, a in every)
        and operands["x"].shape[-1] < _WIDE_GROUP * offset_groups(operands)
        and not term.is_sparse(arrays)  # Rearranging copies x.
    )


def into_channels(term: Term, arrays: Sequence[jax.Array], axis: int) -> list[jax.Array]:
    """Puts the examples on `axis` side by side within each offset group."""
    groups = offset_groups(term.operands(arrays))
    return [a if a.shape[axis] == 1 else _swapped(a, axis, groups, 1) for a in arrays]


def out_of_channels(term: Term, arrays: Sequence[jax.Array], found: Arrays, axis: int) -> Arrays:
    groups = offset_groups(term.operands(arrays))
    return {
        role: found[role] if sizes[axis] == 1 else _swapped(found[role], axis, groups, sizes[axis])
        for role, sizes in term.outputs
    }


def _swapped(array: jax.Array, axis: int, groups: int, examples: int) -> jax.Array:
    """Exchanges a batch axis with the `examples` that lie side by side in each group."""
    by_example = array.reshape(*array.shape[:-1], groups, examples, -1)
    return jax.lax.collapse(jnp.swapaxes(by_example, axis, -2), array.ndim - 1)


def separate_roles(term: Term, arrays: Sequence[jax.Array], axis: int) -> set[str]:
    """The roles in which each example needs its own arrays, unless `axis` merges as it is."""
    every = _inputs_and_outputs(term, arrays)
    varying = {"position", *(traits(role).per for role, a in every if a.shape[axis] != 1)}
    if "call" in varying:
        return {role for role, _ in every}
    roles = {role for role, _ in every if traits(role).per in varying}
    return roles if any(a.shape[axis] == 1 for role, a in every if role in roles) else set()


def plan_chunks(
    term: Term, arrays: Sequence[jax.Array], axis: int, roles: set[str]
) -> tuple[int | None, Budget]:
    """The most examples in a chunk, or None for all, and the budget of the next stage."""
    count, budget, copies = term.batch[axis], term.spec.budget, term.spec.budget.for_chunks()
    separate = [array for role, array in _inputs_and_outputs(term, arrays) if role in roles]

    def example_bytes(some: Iterable[Any]) -> Any:
        return sum(
            math.prod(with_size(a.shape, axis, 1)) * wide_dtype(a.dtype).itemsize for a in some
        )

    # A single call copies only the arrays that examples share. A loop over chunks also copies a
    # slice of every other array.
    each = example_bytes(array for array in separate if array.shape[axis] == 1)
    if is_static(count, each) and count * each <= copies.bytes:
        limit, budget = None, budget.after(count * each)
    else:
        each = example_bytes(separate)
        limit, budget = copies.count(each) if is_static(each) else 1, budget.after(copies.bytes)
    # Examples with kernels of their own run side by side.
    return limit, budget.shared_by(limit or count) if "kernel" in roles else budget


def zero_outputs(term: Term, arrays: Sequence[jax.Array]) -> Arrays:
    """What a loop over chunks starts from. A sum over examples has the dtype that sums run in."""
    zeros = {}
    for role, output in term.output_types(arrays).items():
        is_sum = output.shape[: len(term.batch)] != term.batch
        dtype = wide_dtype(output.dtype) if is_sum else output.dtype
        zeros[role] = jnp.zeros_like(arrays[0], dtype, output.shape)
    return zeros


def with_copies(
    term: Term, arrays: Sequence[jax.Array], axis: int, roles: set[str]
) -> list[jax.Array]:
    return [
        jnp.broadcast_to(a, with_size(a.shape, axis, term.batch[axis])) if role in roles else a
        for role, a in zip(term.input_roles, arrays, strict=True)
    ]


def summed_over_copies(term: Term, found: Arrays, axis: int) -> Arrays:
    def summed(array: jax.Array, size: int) -> jax.Array:
        is_done = array.shape[axis] == size
        return array if is_done else array.sum(axis, wide_dtype(array.dtype), keepdims=True)

    return {role: summed(found[role], sizes[axis]) for role, sizes in term.outputs}


def _axis_order(term: Term, arrays: Sequence[jax.Array]) -> list[int]:
    """The batch axes that add images, and then those that only add positions."""
    x = term.operands(arrays)["x"]
    return sorted(range(len(term.batch)), key=lambda axis: x.shape[axis] == 1)


def as_problem(
    term: Term, arrays: Sequence[jax.Array], origin: jax.Array | None, is_partitioned: bool
) -> Problem:
    rank, order = len(term.batch), _axis_order(term, arrays)

    def merged(role: str, array: jax.Array) -> jax.Array:
        end = rank if traits(role).per == "image" else rank + 1
        array = jnp.moveaxis(array, order, range(rank))
        return array.reshape(math.prod(array.shape[:end]), *array.shape[end:])

    operands, *factors = term.unflatten(list(map(merged, term.input_roles, arrays)))
    directions = tuple(factor for factor in factors if "result" not in factor)
    cotangent = next((factor["result"] for factor in factors if "result" in factor), None)
    wanted = tuple(term.output_roles)
    return Problem(term.spec, operands, directions, cotangent, wanted, origin, is_partitioned)


def with_batch_axes(term: Term, arrays: Sequence[jax.Array], found: Arrays) -> Arrays:
    """Gives the outputs of `as_problem(term, arrays)` the term's batch axes."""
    rank, order = len(term.batch), _axis_order(term, arrays)

    def restored(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        array = array.reshape(*(shape[axis] for axis in order), *shape[rank:])
        return jnp.moveaxis(array, range(rank), order)

    return {role: restored(found[role], a.shape) for role, a in term.output_types(arrays).items()}
