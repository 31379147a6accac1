"""x as a table whose entries hold all the corners of a cell, so that a sample reads one row."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.locate import Located
from jax_dcn._backends.portable.scatter import add_rows, read_rows
from jax_dcn._geometry import Along
from jax_dcn._static.sizes import ceil_div, is_static
from jax_dcn._static.spec import ZERO_BORDERS, Spec

# A TPU stores the last axis of an array in multiples of this many numbers.
LANES = 128
SUBLANES = 8  # And the axis before it in multiples of this many.


def round_up(size: Any, step: int) -> Any:
    return ceil_div(size, step) * step


def resize(array: jax.Array, size: Any, axis: int) -> jax.Array:
    """Cuts off the end of an axis, or extends it with zeros."""
    widths = [(0, 0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis], 0)
    return lax.pad(array, np.zeros((), array.dtype), widths)


@dataclasses.dataclass(frozen=True)
class Packing:
    """An *entry* has `width` channels of each corner along the last `axes` spatial axes.

    A row has `slots` entries, since a narrow one would take all the lanes anyway.
    """

    spec: Spec
    groups: int
    width: int
    axes: int
    slots: int

    @property
    def corners(self) -> int:
        return 2**self.axes

    @property
    def reads(self) -> int:
        """The rows that one sample needs."""
        return 1 if self.spec.nearest else 2 ** (self.spec.grid.rank - self.axes)

    @property
    def lanes(self) -> int:
        return round_up(self.slots * self.corners * self.width, LANES)

    def is_packed(self, axis: int) -> bool:
        return axis >= self.spec.grid.rank - self.axes

    def bordered(self, space: Sequence[Any]) -> list[Any]:
        return [size + 2 * self.is_packed(axis) for axis, size in enumerate(space)]

    @property
    def image_entries(self) -> Any:
        """Of one group."""
        return sum(math.prod(self.bordered(level.space)) for level in self.spec.grid.levels)

    @property
    def image_size(self) -> Any:
        """The numbers that the table stores for one image."""
        return self.groups * ceil_div(self.image_entries, self.slots) * self.lanes


class Place(NamedTuple):
    """Where samples `(K, G, T)` find one of their entries."""

    row: jax.Array
    slot: jax.Array


class PackedTable:
    """Entries run by group, level, image and cell. Packed axes have a border pixel at each end.

    A sample outside the image reads zeros from past the last cell, and other slots are left out by
    selection. Multiplying by zero instead would leak a NaN.
    """

    def __init__(self, packing: Packing, x: jax.Array) -> None:
        self.packing, self.x, self.grid = packing, x, packing.spec.grid
        self.entries = x.shape[0] * packing.image_entries
        # With nothing to rearrange, a few samples of a large image need no copy of it.
        self.is_plain = packing.axes == 0 and packing.slots == 1 and len(self.grid.levels) == 1
        self.group_rows = (
            self.entries
            if self.is_plain
            else round_up(ceil_div(self.entries + 1, packing.slots), LANES)
        )
        self.mode = "fill" if self.is_plain else "promise_in_bounds"
        self.rows = self._pack(x)

    def _pack(self, x: jax.Array) -> jax.Array:
        packing, levels, start = self.packing, [], 0
        for space, _ in self.grid.levels:
            pixels = lax.slice_in_dim(x, start, start + math.prod(space), axis=1)
            start += math.prod(space)
            levels.append(self._cells(pixels.reshape(x.shape[0], *space, x.shape[-1])))
        table = resize(jnp.concatenate(levels, 2), packing.slots * self.group_rows, 2)
        table = table.reshape(packing.groups, -1, packing.slots, self.group_rows)
        return table.transpose(0, 3, 2, 1).reshape(packing.groups * self.group_rows, -1)

    def _cells(self, pixels: jax.Array) -> jax.Array:
        """One level's entries, `(G, corners * width, cells)`."""
        packing = self.packing
        for axis, border in enumerate(packing.spec.borders):
            if packing.is_packed(axis):
                widths = [(int(other == axis + 1),) * 2 for other in range(pixels.ndim)]
                mode = (
                    "constant" if border in ZERO_BORDERS else "wrap" if border == "wrap" else "edge"
                )
                pixels = jnp.pad(pixels, widths, mode)
        packed = filter(packing.is_packed, range(self.grid.rank))
        steps = [math.prod(pixels.shape[axis + 2 : -1]) for axis in packed]
        count = math.prod(pixels.shape[:-1])
        flat = pixels.reshape(count, pixels.shape[-1]).T.reshape(
            packing.groups, packing.width, count
        )
        zero = np.zeros((), flat.dtype)
        distances = map(sum, itertools.product(*[(0, step) for step in steps]))
        return jnp.concatenate(
            [lax.pad(flat, zero, [(0, 0, 0), (0, 0, 0), (-d, d, 0)]) for d in distances], 1
        )

    def to_x(self, gradient: jax.Array) -> jax.Array:
        return jax.vjp(self._pack, jnp.zeros_like(self.x, gradient.dtype))[1](gradient)[0]

    def places(self, located: Located, valid: jax.Array) -> tuple[list[Place], list[Any]]:
        """The entries of each sample, in row-major order.

        Also, for each axis, where an entry has the two pixels in reverse order, or None.
        """
        packing, choices, mirrored = self.packing, [], []
        for axis, along in enumerate(located.axes):
            if packing.is_packed(axis):
                cell, backwards = _bordered_cell(along)
                choices.append([(cell, along.inside)])
            else:
                backwards = None
                choices.append([along.pixel(side) for side in range(2 - packing.spec.nearest)])
            mirrored.append(backwards)
        sizes = packing.bordered([along.size for along in located.axes])
        rows = jnp.asarray(self.group_rows, jnp.int32)
        first_row = rows * np.arange(packing.groups, dtype=np.int32).reshape(1, -1, 1)
        places = []
        for choice in itertools.product(*choices):
            entry = located.image
            for size, (index, _) in zip(sizes, choice, strict=True):
                entry = entry * size + index
            entry += self._level_starts()
            exists = functools.reduce(operator.and_, (exists for _, exists in choice), valid)
            if self.is_plain:
                places.append(Place(jnp.where(exists, first_row + entry, -1), entry))
                continue
            entry = jnp.where(exists, entry, jnp.asarray(self.entries, jnp.int32))
            slot = lax.div(entry, rows) if packing.slots > 1 else jnp.zeros_like(entry)
            places.append(Place(first_row + entry - slot * rows, slot))
        return places, mirrored

    def _level_starts(self) -> Any:
        """The first entry of each tap's level, `(K, 1, 1)`."""
        levels = self.grid.levels
        if len(levels) == 1:
            return 0
        sizes = [self.x.shape[0] * math.prod(self.packing.bordered(space)) for space, _ in levels]
        xp: Any = np if is_static(*sizes) else jnp
        starts = [xp.asarray(n, np.int32) for n in itertools.accumulate(sizes[:-1], initial=0)]
        return xp.repeat(xp.stack(starts), np.array([n for _, n in levels]))[:, None, None]

    def _in_slot(self, place: Place) -> jax.Array:
        slots = np.arange(self.packing.slots, dtype=np.int32).reshape(1, 1, -1, 1, 1)
        return place.slot[:, :, None, None] == slots

    def read(self, place: Place) -> list[jax.Array]:
        """Each corner of the entries, `(K, G, width, T)`."""
        taps, groups, count = place.row.shape
        rows = read_rows(self.rows, place.row, self.mode)
        rows = rows.reshape(taps, groups, count, -1).swapaxes(2, 3)
        if self.packing.slots > 1:
            rows = rows.reshape(taps, groups, self.packing.slots, -1, count)
            rows = jnp.where(self._in_slot(place), rows, 0).sum(2, rows.dtype)
        if 2 * self.packing.width >= LANES:
            return jnp.split(rows, self.packing.corners, 2)
        # After a reshape of the channels, the compiler puts the positions in the lanes.
        rows = rows.reshape(taps, groups, self.packing.corners, -1, count)
        return list(jnp.unstack(rows, axis=2))

    def add(
        self, gradient: jax.Array, place: Place, values: jax.Array, weights: Sequence[jax.Array]
    ) -> jax.Array:
        """Adds `values` `(K, G, width, T)`, times each corner's weights, to the entries."""
        values, stacked = values[:, :, None], jnp.stack(weights, 2)[:, :, :, None]
        if self.packing.width % LANES == 0 and values.shape[-1] % SUBLANES == 0:
            # In this order, the product is already stored as its rows will be.
            def blocks(array: jax.Array) -> jax.Array:
                array = array.reshape(*array.shape[:-1], -1, SUBLANES)
                return array.transpose(0, 1, 4, 2, 5, 3)

            rows = (blocks(values) * blocks(stacked)).swapaxes(3, 4)
        else:
            rows = lax.collapse(values * stacked, 2, 4)
            if self.packing.slots > 1:
                rows = lax.collapse(jnp.where(self._in_slot(place), rows[:, :, None], 0), 2, 4)
            rows = rows.swapaxes(2, 3)
        rows = rows.reshape(-1, gradient.shape[1])
        return add_rows(gradient, place.row, rows, self.mode)


def _bordered_cell(along: Along) -> tuple[jax.Array, jax.Array | None]:
    """The lower of a sample's pixels on a bordered axis, and whether a mirror swapped the two."""
    if along.border in ZERO_BORDERS:
        return along.cell + 1, None
    (first, _), (second, _) = along.pixel(0), along.pixel(1)
    if along.border == "wrap":
        return first + 1, None
    # The same pixel twice is an end of the axis, which the border repeats.
    cell = jnp.where((first == 0) & (second == 0), 0, jnp.minimum(first, second) + 1)
    return cell, None if along.border == "edge" else first > second
