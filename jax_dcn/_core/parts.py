"""Cuts a term's batch into *parts*: equal pieces, over which the lowering maps with `vmap`.

Parts serve two ends. Where `shards.py` cannot tell how the batch is sharded, the compiler can give
each device some of the parts, whereas a loop over the whole batch would make it gather the batch.
And the back ends index with 32 bits, which may be enough for a part but not for the whole batch.
"""

from collections.abc import Sequence

import jax

from jax_dcn._core.shards import device_count, dividing_axes, mesh_of
from jax_dcn._static.roles import Arrays, kind, offset_groups
from jax_dcn._static.sizes import MAX_INDEX, is_static, wide_dtype
from jax_dcn._static.term import Term


def count(term: Term, arrays: Sequence[jax.Array], devices: int) -> list[int]:
    """The number of parts on each batch axis, if the compiler may shard the term over `devices`."""
    mesh, operands = mesh_of(arrays, devices), term.operands(arrays)
    parts = [device_count(mesh, dividing_axes(mesh, mesh.auto_axes, size)) for size in term.batch]
    stack, positions = term.example_sizes(operands)
    images = dict(term.outputs).get("x", operands["x"].shape[: len(parts)])

    def indices() -> tuple[int, int]:
        """The rows of x and the output positions in one part."""
        own, every = (
            [size // n if size != 1 else 1 for size, n in zip(sizes, parts, strict=True)]
            for sizes in (images, term.batch)
        )
        groups = offset_groups(operands)
        return term.spec.grid.index_counts([*own, *stack], [*every, *positions], groups)

    for which, sizes in enumerate((images, term.batch)):
        for axis, size in enumerate(sizes):
            step = parts[axis]
            while indices()[which] > MAX_INDEX and is_static(size) and parts[axis] < size:
                more = range(parts[axis] + step, size + 1, step)
                parts[axis] = next(n for n in more if size % n == 0)
    return parts


def with_whole_images(term: Term, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Gathers an x that is sharded in space once. The compiler would gather it for every tile."""

    def whole(role: str, array: jax.Array) -> jax.Array:
        mesh, free, rank = jax.typeof(array).sharding.mesh, jax.P.UNCONSTRAINED, len(term.batch)
        if kind(role) != "x" or not mesh.auto_axes:
            return array
        spec = jax.P(*[free] * rank, *[None] * (array.ndim - rank - 1), free)
        return jax.lax.with_sharding_constraint(array, jax.NamedSharding(mesh, spec))

    return list(map(whole, term.input_roles, arrays))


def split(
    term: Term, arrays: Sequence[jax.Array], axis: int, parts: int
) -> tuple[Term, list[jax.Array], list[int | None]]:
    """One part's term, the arrays with an axis of parts, and that axis, or None if it is shared."""
    size = term.batch[axis] // parts
    axes = [None if array.shape[axis] == 1 else axis for array in arrays]
    arrays = [
        a if at is None else a.reshape(*a.shape[:axis], parts, size, *a.shape[axis + 1 :])
        for a, at in zip(arrays, axes, strict=True)
    ]
    return term.resized(axis, size), arrays, axes


def merge(term: Term, found: Arrays, axis: int) -> Arrays:
    """Joins the parts' outputs, or sums them where the term's output has size 1."""

    def merged(array: jax.Array, size: int) -> jax.Array:
        if size == 1:
            array = array.sum(axis, wide_dtype(array.dtype), keepdims=True)
        return jax.lax.collapse(array, axis, axis + 2)

    return {role: merged(found[role], sizes[axis]) for role, sizes in term.outputs}
