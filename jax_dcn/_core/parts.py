"""Cuts a term's batch into *parts*: equal pieces, over which the work is mapped with `vmap`.

There are two reasons to do so. Where `shards.py` cannot tell how the batch is sharded, the compiler
can give each device some of the parts, whereas a loop over the whole batch would make it gather the
batch. And the back ends index with 32 bits, which may be too few for a whole batch.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jax_dcn._core.shards import device_count, dividing_axes
from jax_dcn._static.roles import Arrays, kind, offset_groups
from jax_dcn._static.sizes import MAX_INDEX, is_static
from jax_dcn._static.term import Term


def count_parts(term: Term, operands: Arrays, mesh: Any, devices: int) -> list[int]:
    """The parts of each batch axis, if the compiler may shard the term over `devices`."""
    parts = [device_count(mesh, dividing_axes(mesh, mesh.auto_axes, n)) for n in term.batch]
    return _within_index_limit(term, operands, parts)


def with_whole_images(term: Term, arrays: Sequence[jax.Array], mesh: Any) -> list[jax.Array]:
    """Gathers an x that is sharded in space once. The compiler would gather it for every tile."""

    def whole(x: jax.Array) -> jax.Array:
        free, rank = jax.P.UNCONSTRAINED, len(term.batch)
        spec = jax.P(*[free] * rank, *[None] * (x.ndim - rank - 1), free)
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))

    pairs = zip(term.input_roles, arrays, strict=True)
    return [whole(array) if kind(role) == "x" else array for role, array in pairs]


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
