"""Linear and nearest sampling in jnp, as gathers and scatters of whole rows of channels."""

import functools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.locate import locate, pixels_per_offset
from jax_dcn._backends.portable.scatter import add_rows
from jax_dcn._backends.portable.tables import BorderedTable, Samples, Table
from jax_dcn._backends.portable.tuning import Tuning, largest_divisor
from jax_dcn._backends.ranges import get_range
from jax_dcn._backends.tiled import Sampler, Tile
from jax_dcn._geometry import corner_weights
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import is_static

_WIDE = 64  # The channels of an offset group from which locating is a small share of sampling.


def _weighted_sum(values: Iterable[jax.Array], weights: Iterable[Any]) -> jax.Array:
    return functools.reduce(operator.add, map(operator.mul, values, weights))


def _side_weight(fraction: jax.Array, side: jax.Array) -> jax.Array:
    """`fraction` on side 1 and `1 - fraction` on side 0. LLVM would clone a loop for a choice."""
    high = side.astype(fraction.dtype)
    return (1 - high) + (2 * high - 1) * fraction


class RowSampler(Sampler):
    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        super().__init__(problem)
        self.tuning, self.column_dtype = tuning, self.wide
        self.table = (BorderedTable if BorderedTable.pays(problem) else Table)(problem)

    def _stage_bytes(self) -> int:
        """One position's share of an intermediate array."""
        return (1 if self.is_summed else self.taps) * self.channels * self.wide.itemsize

    def tile_size(self) -> int:
        rank, corners = self.grid.rank, 2**self.grid.rank
        # Backward: the cotangent, the columns, an update or a product per corner, and the sums.
        stages = 2 + (corners + rank + 1 if self.is_backward else 0)
        per_sample = (4 if self.is_backward else 3) * (rank + 1) + corners
        indices = per_sample * self.taps * self.groups * self.wide.itemsize
        fitting = self.spec.budget.count(stages * self._stage_bytes() + indices)
        cached = self.tuning.cached_bytes if self.is_summed else self.tuning.column_bytes
        return min(fitting, cached * self.tuning.core_pairs() // self._stage_bytes())

    def new_rows(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return super().new_rows(shape, self.tuning.working_dtype(dtype))

    def _locate(self, tile: Tile, order: tuple[int, int, int]) -> Samples:
        """Arrays of shape `(T, G, K)`, transposed by `order`."""

        def compute() -> Samples:
            located = locate(self.problem, tile, order)
            group = np.arange(self.groups, dtype=np.int32).reshape(1, -1, 1).transpose(order)
            fractions = [along.fraction for along in located.axes]
            mask = None if tile.mask is None else tile.mask.astype(self.wide).transpose(order)
            if self.spec.nearest:  # One corner, whose fractions are 0 or NaN.
                fractions, mask = [], corner_weights(fractions, mask)[0]
            return self.tuning.together(Samples(self.table.place(located, group), fractions, mask))

        # Locating is several times faster apart, but that takes long to compile, and only matters
        # beside the sampling of a few channels.
        return compute() if self.width >= _WIDE else self.tuning.apart(self.x, compute)

    def _all_taps(self, tile: Tile) -> Samples:
        """Flat, in the order (position, tap, group)."""
        order = (0, 2, 1) if self.groups > 1 else (0, 1, 2)
        return jax.tree.map(jnp.ravel, self._locate(tile, order))

    def _by_tap(self, tile: Tile) -> Samples:
        """`(K, T * G)`."""
        return jax.tree.map(lambda array: lax.collapse(array, 1), self._locate(tile, (2, 0, 1)))

    def _read(self, samples: Samples) -> list[jax.Array]:
        """For each corner, its pixels `(samples, C / G)`."""
        return [
            self.tuning.read_rows(self.table.rows, rows, self.table.mode)
            for rows in self.table.corners(samples.place)
        ]

    def _on_all_cores(self, samples: Samples) -> Samples:
        first, *others = samples.place
        return samples._replace(place=[self.tuning.on_all_cores(first), *others])

    def _blend(self, samples: Samples) -> jax.Array:
        pixels = (corner.astype(self.wide) for corner in self._read(self._on_all_cores(samples)))
        weights = corner_weights(samples.fractions, samples.mask)
        return _weighted_sum(pixels, (weight[:, None] for weight in weights))

    def _columns(self, samples: Samples, size: int) -> jax.Array:
        shape = (size, self.taps, self.column_groups, self.channels // self.column_groups)
        columns = self.tuning.apart(self.x, lambda: self._blend(samples))
        return jnp.moveaxis(columns.reshape(shape), 2, 0)

    def columns(self, tile: Tile) -> jax.Array:
        return self._columns(self._all_taps(tile), tile.size)

    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        def add_tap(total: jax.Array, tap: tuple[Samples, Any]) -> tuple[jax.Array, None]:
            samples, scales = tap
            values = self._blend(samples).reshape(total.shape)
            if scales is not None:
                values *= scales.reshape(1, self.groups, -1).astype(self.wide)
            return total + values, None

        zeros = jnp.zeros_like(self.x, self.wide, (tile.size, self.groups, self.width))
        return lax.collapse(lax.scan(add_tap, zeros, (self._by_tap(tile), weights))[0], 1)

    def new_x_gradient(self) -> jax.Array:
        return jnp.zeros_like(self.table.rows, self.wide)

    def backward(
        self, tile: Tile, cotangent: jax.Array, x_gradient: Any, wanted: Collection[str]
    ) -> Arrays:
        found = {}
        rows = jnp.moveaxis(cotangent.astype(self.wide), 0, 2).reshape(-1, self.width)
        pull_back = functools.partial(self._pull_back, wanted, rows)
        if self.is_summed:
            found["x"], fields = lax.scan(pull_back, x_gradient, self._by_tap(tile))
            shape, order = (self.taps, tile.size, self.groups), (1, 2, 0)
        else:
            samples = self._all_taps(tile)
            found["x"], fields = pull_back(x_gradient, samples)
            shape, order = (tile.size, self.taps, self.groups), (0, 2, 1)
            if self.groups == 1:
                shape, order = (tile.size, 1, self.taps), (0, 1, 2)
            if "columns" in wanted:
                found["columns"] = self._columns(samples, tile.size)
        found |= jax.tree.map(lambda field: field.reshape(shape).transpose(order), fields)
        if "offsets" in wanted:
            found["offsets"] = jnp.stack(found["offsets"], -1)
            if self.grid.normalized:
                found["offsets"] *= pixels_per_offset(self.problem, self.wide)
        return found

    def _pull_back(
        self, wanted: Collection[str], cotangent: jax.Array, x_gradient: Any, samples: Samples
    ) -> tuple[Any, dict[str, Any]]:
        """The new x gradient, and the wanted gradients of the mask and of each axis's offsets."""
        samples = self._on_all_cores(samples)
        fields: dict[str, Any] = {}
        if "mask" in wanted or "offsets" in wanted:
            # These gradients are all blends of one number for each corner: its pixel's dot product
            # with the cotangent.
            products = [corner.astype(self.wide) * cotangent for corner in self._read(samples)]
            blend = functools.partial(_weighted_sum, self.tuning.row_sums(products))
            if "mask" in wanted:
                fields["mask"] = blend(corner_weights(samples.fractions))
            if "offsets" in wanted:
                weights = functools.partial(corner_weights, samples.fractions, samples.mask)
                fields["offsets"] = [blend(weights(axis)) for axis in range(self.grid.rank)]
        if "x" in wanted:
            x_gradient = self._scatter(x_gradient, samples, cotangent)
        return x_gradient, fields

    def _scatter(self, total: jax.Array, samples: Samples, cotangent: jax.Array) -> jax.Array:
        """Adds a row of the cotangent to the corners of each flat sample.

        A step adds one corner of as many samples as fit the cache. XLA scatters on one thread, and
        on 16 cores separate loops for shares of the channels were no faster than this one.
        """
        count, rank = cotangent.shape[0], len(samples.fractions)
        pieces = 1
        if is_static(count):
            pieces = largest_divisor(
                count, count * self.width * self.wide.itemsize // self.tuning.scattered_bytes
            )
        size = count // pieces

        def add_corner(step: jax.Array, total: jax.Array) -> jax.Array:
            step = jnp.int32(step)
            start = (step >> rank) * size if pieces > 1 else jnp.int32(0)
            sides = [(step >> (rank - 1 - axis)) & 1 for axis in range(rank)]
            (place, fractions, mask), rows = jax.tree.map(
                lambda array: get_range(array, start, size), (samples, cotangent)
            )
            factors = [*([] if mask is None else [mask]), *map(_side_weight, fractions, sides)]
            parts = rows * functools.reduce(operator.mul, factors)[:, None]
            return add_rows(total, self.table.corner(place, sides), parts, self.table.mode)

        return lax.fori_loop(0, pieces << rank, add_corner, total, unroll=self.tuning.unrolls)

    def finish_x_gradient(self, x_gradient: Any) -> jax.Array:
        return self.table.to_x(x_gradient)


class LabelSampler(RowSampler):
    """Nearest sampling of integers or booleans, which no arithmetic may touch."""

    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        return self._read(self._on_all_cores(self._all_taps(tile)))[0]
