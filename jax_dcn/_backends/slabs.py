"""A problem, a *slab* of images at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Problem
from jax_dcn._backends.ranges import get_range, loop_over_ranges, put_range
from jax_dcn._static.roles import Arrays, traits
from jax_dcn._static.sizes import wide_dtype


def in_slabs(
    problem: Problem,
    limit: int,
    solve: Callable[[Problem], Arrays],
    new_rows: Callable[[tuple[int, ...], jnp.dtype], jax.Array],
) -> Arrays:
    """Calls `solve` on at most `limit` images. `new_rows` makes an array that they will fill."""
    operands = problem.operands

    def step(start: jax.Array, size: int, totals: Arrays) -> Arrays:
        def rows(role: str) -> int:
            return 1 if traits(role).per == "image" else problem.image_positions

        def share(role: str, array: jax.Array) -> jax.Array:
            return (
                array
                if traits(role).per == "call"
                else get_range(array, start * rows(role), size * rows(role))
            )

        def shares(arrays: Arrays) -> Arrays:
            return {role: share(role, array) for role, array in arrays.items()}

        slab = dataclasses.replace(
            problem,
            operands=shares(operands),
            directions=tuple(map(shares, problem.directions)),
            cotangent=None if problem.cotangent is None else share("result", problem.cotangent),
        )
        return {
            role: totals[role] + part.astype(totals[role].dtype)
            if traits(role).per == "call"
            else put_range(totals[role], start * rows(role), part)
            for role, part in solve(slab).items()
        }

    def initial(role: str) -> jax.Array:
        like = operands.get(role, operands["x"])
        if traits(role).per == "call":
            return jnp.zeros_like(like, wide_dtype(like.dtype))
        return new_rows(problem.result_shape if role == "result" else like.shape, like.dtype)

    totals = {role: initial(role) for role in problem.wanted}
    return loop_over_ranges(step, totals, operands["x"].shape[0], limit)
