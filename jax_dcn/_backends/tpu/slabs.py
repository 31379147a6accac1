"""A problem, a *slab* of images at a time."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Problem
from jax_dcn._backends.ranges import loop_over_examples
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

    def rows(role: str, _: jax.Array) -> int | None:
        return {"image": 1, "position": problem.image_positions, "call": None}[traits(role).per]

    def solve_slab(cut: Callable[[str, jax.Array], jax.Array], _: int) -> Arrays:
        own, *directions = (
            {role: cut(role, array) for role, array in arrays.items()}
            for arrays in (operands, *problem.directions)
        )
        cotangent = None if problem.cotangent is None else cut("result", problem.cotangent)
        return solve(
            dataclasses.replace(
                problem, operands=own, directions=tuple(directions), cotangent=cotangent
            )
        )

    def initial(role: str) -> jax.Array:
        like = operands.get(role, operands["x"])
        if traits(role).per == "call":
            return jnp.zeros_like(like, wide_dtype(like.dtype))
        return new_rows(problem.result_shape if role == "result" else like.shape, like.dtype)

    totals = {role: initial(role) for role in problem.wanted}
    return loop_over_examples(solve_slab, totals, rows, operands["x"].shape[0], limit)
