"""Turns batch axes that any array may share into the one kind of batch that back ends take.

A back end takes N images, the same number of output positions for each, and one kernel. A batch
axis can therefore be merged into the images if every array but the kernel varies along it. It can
be merged into the positions if x is shared along it too. On any other axis the shared arrays must
be copied, so its examples are taken a *chunk* at a time, to keep those copies within the budget.

Narrow images that share all else are instead merged into the channels, and so located only once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_dcn._backends.ranges import get_range, loop_over_ranges, put_range
from jax_dcn._static.budget import Budget
from jax_dcn._static.roles import kind, offset_groups, position_shape, traits
from jax_dcn._static.sizes import is_static, wide_dtype
from jax_dcn._static.spec import Spec

Shape = tuple[int, ...]
# From this many channels in a group, locating a sample costs less than rearranging its channels.
_WIDE_GROUP = 8


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _summed(array: jax.Array, axis: int) -> jax.Array:
    return array.sum(axis, wide_dtype(array.dtype), keepdims=True)


@dataclasses.dataclass(frozen=True)
class Batch:
    """The batch axes of one call, and the function that solves it once they are merged.

    Each array starts with the axes of `sizes`, where a size of 1 means that the examples share it.
    Its next axis counts pixels, positions or taps. Outputs may come back in a wider dtype.
    """

    spec: Spec
    sizes: Shape
    input_roles: Sequence[str]
    output_roles: Sequence[str]
    outputs: Sequence[jax.ShapeDtypeStruct]
    solve: Callable[[Sequence[jax.Array], Budget], list[jax.Array]]

    def in_parts(
        self, parts: Sequence[int], arrays: Sequence[jax.Array], budget: Budget
    ) -> list[jax.Array]:
        def from_axis(axis: int, batch: Batch, arrays: Sequence[jax.Array]) -> list[jax.Array]:
            if axis == len(parts):
                return batch._run(arrays, budget)
            return batch._mapped(axis, parts[axis], functools.partial(from_axis, axis + 1), arrays)

        return from_axis(0, self, arrays)

    def _resized(self, axis: int, size: int, also: frozenset[str] = frozenset()) -> "Batch":
        """This batch with `size` examples on `axis`.

        An output that is summed over the axis keeps its size of 1, unless its role is in `also`.
        """
        outputs = [
            jax.ShapeDtypeStruct(_with(output.shape, axis, size), output.dtype)
            if output.shape[axis] != 1 or role in also
            else output
            for role, output in zip(self.output_roles, self.outputs, strict=True)
        ]
        return dataclasses.replace(self, sizes=_with(self.sizes, axis, size), outputs=outputs)

    def _mapped(
        self,
        axis: int,
        parts: int,
        run: Callable[["Batch", Sequence[jax.Array]], list[jax.Array]],
        arrays: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Maps `run` over equal parts of `axis`."""
        if parts == 1:
            return run(self, arrays)
        size = self.sizes[axis] // parts
        axes = [None if array.shape[axis] == 1 else axis for array in arrays]
        split = [
            a if at is None else a.reshape(*a.shape[:axis], parts, size, *a.shape[axis + 1 :])
            for a, at in zip(arrays, axes, strict=True)
        ]
        part = functools.partial(run, self._resized(axis, size))
        found = jax.vmap(part, (axes,), axis, axis_size=parts)(split)
        return [
            (_summed(array, axis) if output.shape[axis] == 1 else array).reshape(output.shape)
            for array, output in zip(found, self.outputs, strict=True)
        ]

    def _by_role(self, arrays: Sequence[Any]) -> list[tuple[str, Any]]:
        roles = (*self.input_roles, *self.output_roles)
        return list(zip(roles, (*arrays, *self.outputs), strict=True))

    def _spread_roles(self, arrays: Sequence[Any], axis: int) -> frozenset[str]:
        """The roles of which each example on `axis` needs its own arrays."""
        varying = {traits(r).per for r, array in self._by_role(arrays) if array.shape[axis] != 1}
        if "call" in varying:
            varying.add("image")
        roles = (*self.input_roles, *self.output_roles)
        return frozenset(role for role in roles if traits(role).per in {"position", *varying})

    def _run(self, arrays: Sequence[jax.Array], budget: Budget) -> list[jax.Array]:
        for axis, size in enumerate(self.sizes):
            if size != 1 and self._suits_channels(arrays, axis):
                return self._as_channels(axis, arrays, budget)
            roles = self._spread_roles(arrays, axis)
            sizes = [array.shape[axis] for role, array in self._by_role(arrays) if role in roles]
            if size != 1 and ("kernel" in roles or 1 in sizes):
                return self._in_chunks(axis, roles, arrays, budget)
        return self._solved(arrays, budget)

    def _suits_channels(self, arrays: Sequence[jax.Array], axis: int) -> bool:
        named = dict(reversed(self._by_role(arrays)))
        if "kernel" in named or not is_static(*self.sizes, *(a.size for a in named.values())):
            return False
        only_channels_vary = all(
            (array.shape[axis] != 1) == (kind(role) in ("x", "result"))
            for role, array in self._by_role(arrays)
        )
        x, positions = named["x"], position_shape(named)[-1] * math.prod(self.sizes)
        # Rearranging copies x, which a few samples must not do.
        is_dense = positions * self.spec.position_samples * x.shape[-1] >= x.size
        return only_channels_vary and is_dense and x.shape[-1] < _WIDE_GROUP * offset_groups(named)

    def _as_channels(
        self, axis: int, arrays: Sequence[jax.Array], budget: Budget
    ) -> list[jax.Array]:
        count, groups = self.sizes[axis], offset_groups(dict(self._by_role(arrays)))

        def by_group(array: jax.Array, *tail: int) -> jax.Array:
            return array.reshape(*array.shape[:-1], groups, *tail)

        def merge(array: jax.Array) -> jax.Array:
            if array.shape[axis] == 1:
                return array
            moved = jnp.swapaxes(by_group(array, 1, -1), axis, -2)
            return jax.lax.collapse(moved, array.ndim - 1)

        def restore(array: jax.Array, output: jax.ShapeDtypeStruct) -> jax.Array:
            if output.shape[axis] == 1:
                return array
            return jnp.swapaxes(by_group(array, count, -1), axis, -2).reshape(output.shape)

        outputs = [jax.eval_shape(merge, output) for output in self.outputs]
        merged = dataclasses.replace(self, sizes=_with(self.sizes, axis, 1), outputs=outputs)
        return list(map(restore, merged._run(list(map(merge, arrays)), budget), self.outputs))

    def _in_chunks(
        self, axis: int, roles: frozenset[str], arrays: Sequence[jax.Array], budget: Budget
    ) -> list[jax.Array]:
        count, copies = self.sizes[axis], budget.for_chunks()
        spread = [array for role, array in self._by_role(arrays) if role in roles]

        def example_bytes(some: Sequence[Any]) -> Any:
            return sum(
                math.prod(_with(a.shape, axis, 1)) * wide_dtype(a.dtype).itemsize for a in some
            )

        # A single call copies only the arrays that examples share. A loop over chunks also copies a
        # slice of every other array.
        each = example_bytes([array for array in spread if array.shape[axis] == 1])
        if is_static(count, each) and count * each <= copies.bytes:
            return self._chunk(axis, roles, arrays, budget.after(count * each), count)
        each = example_bytes(spread)
        limit = copies.count(each) if is_static(each) else 1

        def step(start: jax.Array, size: int, totals: list[jax.Array]) -> list[jax.Array]:
            chunk = [a if a.shape[axis] == 1 else get_range(a, start, size, axis) for a in arrays]
            batch = self._resized(axis, size)
            found = batch._chunk(axis, roles, chunk, budget.after(copies.bytes), limit)
            return [
                total + part.astype(total.dtype)
                if total.shape[axis] == 1
                else put_range(total, start, part, axis)
                for total, part in zip(totals, found, strict=True)
            ]

        totals = [
            jnp.zeros_like(arrays[0], wide_dtype(o.dtype) if self._sums(o) else o.dtype, o.shape)
            for o in self.outputs
        ]
        return loop_over_ranges(step, totals, count, limit)

    def _sums(self, output: jax.ShapeDtypeStruct) -> bool:
        """Whether the output is a sum over some examples."""
        return output.shape[: len(self.sizes)] != self.sizes

    def _chunk(
        self,
        axis: int,
        roles: frozenset[str],
        arrays: Sequence[jax.Array],
        budget: Budget,
        most: int,
    ) -> list[jax.Array]:
        """Solves all examples on `axis` at once. `most` is a bound on their number."""
        size = self.sizes[axis]
        if "kernel" in roles:
            share = budget.shared_by(most)
            return self._mapped(axis, size, lambda batch, some: batch._run(some, share), arrays)
        arrays = [
            jnp.broadcast_to(array, _with(array.shape, axis, size)) if role in roles else array
            for role, array in zip(self.input_roles, arrays, strict=True)
        ]
        found = self._resized(axis, size, roles)._run(arrays, budget)
        return [
            array if array.shape == output.shape else _summed(array, axis)
            for array, output in zip(found, self.outputs, strict=True)
        ]

    def _solved(self, arrays: Sequence[jax.Array], budget: Budget) -> list[jax.Array]:
        """Merges the batch axes: those of the images first, then those that add positions."""
        rank = len(self.sizes)
        x = arrays[self.input_roles.index("x")]
        order = sorted(range(rank), key=lambda axis: x.shape[axis] == 1)

        def merge(role: str, array: jax.Array) -> jax.Array:
            end = rank if traits(role).per == "image" else rank + 1
            array = jnp.moveaxis(array, order, range(rank))
            return array.reshape(math.prod(array.shape[:end]), *array.shape[end:])

        def restore(array: jax.Array, output: jax.ShapeDtypeStruct) -> jax.Array:
            array = array.reshape(*(output.shape[axis] for axis in order), *output.shape[rank:])
            return jnp.moveaxis(array, range(rank), order)

        found = self.solve(list(map(merge, self.input_roles, arrays)), budget)
        return list(map(restore, found, self.outputs))
