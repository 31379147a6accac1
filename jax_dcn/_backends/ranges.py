"""Loops over consecutive ranges of a count, which may be symbolic."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import ceil_div, is_static

Carry = TypeVar("Carry")


def loop_over_ranges(
    step: Callable[[jax.Array, int, Carry], Carry], carry: Carry, count: Any, limit: int
) -> Carry:
    """Calls `step(start, size, carry)` on ranges of at most `limit` that cover `count` once."""

    def at(start: Any, size: int, carry: Carry) -> Carry:
        return step(jnp.asarray(start, jnp.int32), size, carry)

    def loop(steps: Any, size: int, carry: Carry, start: Any = 0) -> Carry:
        return lax.fori_loop(0, steps, lambda i, c: at(start + i * size, size, c), carry)

    def after(start: Any, carry: Carry) -> tuple[jax.Array, Carry]:
        # A range waits for the one before. XLA would otherwise hold both, or join their products.
        return lax.optimization_barrier((jnp.asarray(start, jnp.int32), carry))

    if limit <= 1 and count != 1:
        return loop(count, 1, carry)
    if is_static(count):
        size = _even_size(count, max(1, limit))
        steps, rest = divmod(count, size)
        carry = at(0, size, carry) if steps == 1 else loop(steps, size, carry)
        if not rest:
            return carry
        start, carry = after(steps * size, carry)
        return at(start, rest, carry)
    # No range is empty, and the bounds prove to JAX that each fits.
    steps = (count - 1) // limit
    rest = jax.core.min_dim(jax.core.max_dim(count - steps * limit, 1), count)
    # The odd range goes first: XLA's CPU compiler may copy a result that it updates after a loop.
    start, carry = after(rest, at(0, rest, carry))
    return loop(steps, jax.core.min_dim(limit, count), carry, start)


def loop_over_examples(
    solve: Callable[[Callable[[str, jax.Array], jax.Array], int], Arrays],
    totals: Arrays,
    rows: Callable[[str, jax.Array], Any],
    count: Any,
    limit: int,
    axis: int = 0,
) -> Arrays:
    """Calls `solve(cut, size)` for at most `limit` examples at a time, and collects its outputs.

    `cut(role, array)` takes those examples from an array. `rows(role, array)` says how many entries
    of `axis` one example has, or is None for an input that all share and an output that sums all.
    """

    def step(start: jax.Array, size: int, totals: Arrays) -> Arrays:
        def cut(role: str, array: jax.Array) -> jax.Array:
            each = rows(role, array)
            return array if each is None else get_range(array, start * each, size * each, axis)

        def collected(role: str, part: jax.Array) -> jax.Array:
            if (each := rows(role, totals[role])) is None:
                return totals[role] + part.astype(totals[role].dtype)
            return put_range(totals[role], start * each, part, axis)

        return {role: collected(role, part) for role, part in solve(cut, size).items()}

    return loop_over_ranges(step, totals, count, limit)


def _even_size(count: int, limit: int) -> int:
    """Prefers a size that divides `count`, since a shorter last range is compiled separately."""
    fewest = ceil_div(count, limit)
    for steps in range(fewest, min(2 * fewest, fewest + 4096) + 1):
        if count % steps == 0:
            return count // steps
    return limit


def get_range(array: jax.Array, start: jax.Array, size: int, axis: int = 0) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def put_range(array: jax.Array, start: jax.Array, part: jax.Array, axis: int = 0) -> jax.Array:
    part = part.astype(array.dtype)
    if part.shape == array.shape:
        return part
    return lax.dynamic_update_slice_in_dim(array, part, start, axis, allow_negative_indices=False)
