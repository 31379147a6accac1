"""The two passes over a slab of images whose packed table fits, a tile of positions at a time.

Positions are the last axis of a tile's arrays, because no other axis is sure to fill the lanes.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.locate import locate, pixels_per_offset
from jax_dcn._backends.tiled import Tile
from jax_dcn._backends.tpu.filter import column_filter
from jax_dcn._backends.tpu.table import (
    LANES,
    SUBLANES,
    PackedTable,
    Packing,
    Place,
    resize,
    round_up,
)
from jax_dcn._geometry import corner_weights
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import ceil_div, is_static, wide_dtype

# Enough to hide a step's fixed costs, and little to pad when the count is symbolic.
_MOST_TILE_POSITIONS = 8192


def _weighted_sum(values: Iterable[jax.Array], weights: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, map(operator.mul, values, weights))


def _reversed(tiles: jax.Array) -> jax.Array:
    """Reverses the order of each tile's axes."""
    return tiles.transpose(0, *range(tiles.ndim - 1, 0, -1))


def _tile_size(problem: Problem, packing: Packing) -> int:
    """A tile's positions: whole lanes if the workspace allows, and little padding at the end."""
    x, count = problem.operands["x"], problem.operands["offsets"].shape[0]
    wide = wide_dtype(x.dtype).itemsize
    # Rows are held as they are gathered or scattered, and again with the positions last.
    rows = 2 * packing.reads * packing.lanes * (x.dtype.itemsize + wide * ("x" in problem.wanted))
    sample = rows + wide * (2 * packing.width + 8 * packing.reads * packing.corners)
    samples = problem.spec.grid.tap_count * packing.groups
    most = problem.spec.budget.for_tpu_tile().count(samples * sample)
    most = min(most, _MOST_TILE_POSITIONS)
    step = next(n for n in (LANES, 2 * SUBLANES, 1) if n <= most)
    if not is_static(count):
        return most - most % step
    if count <= most:
        return round_up(count, LANES if count >= 8 * LANES else min(step, SUBLANES))
    fewest = ceil_div(count, most - most % step)
    sizes = [round_up(ceil_div(count, tiles), step) for tiles in range(fewest, 2 * fewest + 1)]
    size = next((size for size in sizes if -count % size <= count // 32), sizes[-1])
    # With few positions, empty lanes cost less than the rows that would fill them.
    return size if -count % size <= count // 10 else round_up(ceil_div(count, fewest), SUBLANES)


class _Samples(NamedTuple):
    """Arrays `(K, G, T)`."""

    places: list[Place]
    fractions: list[jax.Array]
    mirrored: list[Any]  # See `PackedTable.places`.
    mask: jax.Array | None


class SlabSampler:
    def __init__(self, problem: Problem, packing: Packing) -> None:
        self.problem, self.spec, self.size = problem, problem.spec, _tile_size(problem, packing)
        self.x = problem.operands["x"]
        self.wide, self.table = wide_dtype(self.x.dtype), PackedTable(packing, self.x)
        self.filter = column_filter(problem)
        self.count = problem.operands["offsets"].shape[0]
        self.shape = (self.spec.grid.tap_count, packing.groups, packing.width, self.size)

    def _to_tiles(self, array: jax.Array) -> jax.Array:
        tiles = ceil_div(self.count, self.size)
        return resize(array, tiles * self.size, 0).reshape(tiles, self.size, *array.shape[1:])

    def _from_tiles(self, tiles: jax.Array) -> jax.Array:
        return resize(lax.collapse(tiles, 0, 2), self.count, 0)

    def run(self) -> Arrays:
        operands, wanted = self.problem.operands, self.problem.wanted
        fields: Arrays = {role: operands[role] for role in ("offsets", "mask") if role in operands}
        tiles = {role: _reversed(self._to_tiles(field)) for role, field in fields.items()}
        tiles["start"] = lax.iota(jnp.int32, ceil_div(self.count, self.size)) * self.size
        if self.problem.cotangent is not None:
            tiles["result"] = self._to_tiles(self.problem.cotangent)
        like = operands | {"x": self.table.rows}
        sums: Arrays = {
            role: jnp.zeros_like(like[role], self.wide)
            for role in ("x", "kernel")
            if role in wanted
        }
        step = self._forward if self.problem.cotangent is None else self._backward
        sums, found = lax.scan(step, sums, tiles)
        if "x" in sums:
            sums["x"] = self.table.to_x(sums["x"])
        return sums | {
            role: self._from_tiles(_reversed(part) if role in fields else part)
            for role, part in found.items()
        }

    def _locate(self, tile: Arrays) -> _Samples:
        taps, groups, _, size = self.shape
        offsets = jnp.broadcast_to(tile["offsets"], (self.spec.grid.rank, taps, groups, size))
        located = locate(self.problem, Tile(tile["start"], offsets.T, None, None), (2, 1, 0))
        position = tile["start"] + lax.broadcasted_iota(jnp.int32, (1, 1, size), 2)
        places, mirrored = self.table.places(located, position < jnp.asarray(self.count, jnp.int32))
        fractions = [along.fraction for along in located.axes]
        mask = tile["mask"].astype(self.wide) if "mask" in tile else None
        return _Samples(places, fractions, mirrored, mask)

    def _weights(self, samples: _Samples, slope_axis: int | None = None) -> list[jax.Array]:
        """In the order of the table's corners."""
        weights = corner_weights(samples.fractions, samples.mask, slope_axis)
        if self.spec.nearest:  # The fractions are 0 or NaN.
            return weights[:1]
        for bit, mirrored in enumerate(reversed(samples.mirrored)):
            if mirrored is not None:
                weights = [
                    jnp.where(mirrored, weights[corner ^ (1 << bit)], weight)
                    for corner, weight in enumerate(weights)
                ]
        shape = samples.fractions[0].shape
        return [jnp.broadcast_to(jnp.asarray(weight, self.wide), shape) for weight in weights]

    def _corners(self, samples: _Samples) -> list[jax.Array]:
        """Each is `(K, G, C / G, T)`."""
        return [c.astype(self.wide) for place in samples.places for c in self.table.read(place)]

    def _columns(self, samples: _Samples, corners: list[jax.Array]) -> jax.Array:
        weights = (weight[:, :, None] for weight in self._weights(samples))
        return lax.collapse(_weighted_sum(corners, weights), 1, 3)

    def _forward(self, sums: Arrays, tile: Arrays) -> tuple[Arrays, Arrays]:
        samples = self._locate(tile)
        result = self.filter.apply(self._columns(samples, self._corners(samples)))
        return sums, {"result": result.astype(self.x.dtype)}

    def _backward(self, sums: Arrays, tile: Arrays) -> tuple[Arrays, Arrays]:
        samples, sums, found = self._locate(tile), dict(sums), {}
        corners, cotangent = self._corners(samples), self.filter.columns_cotangent(tile["result"])
        cotangent = cotangent.reshape(len(cotangent), *self.shape[1:])
        products = [(corner * cotangent).sum(2) for corner in corners]
        blend = functools.partial(_weighted_sum, products)
        if "mask" in self.problem.wanted:
            found["mask"] = blend(self._weights(samples._replace(mask=None)))
        if "offsets" in self.problem.wanted:
            axes = range(self.spec.grid.rank)
            found["offsets"] = jnp.stack([blend(self._weights(samples, axis)) for axis in axes])
            if self.spec.grid.normalized:
                found["offsets"] *= pixels_per_offset(self.problem, self.wide).T
        for role, field in found.items():
            shared = [axis for axis in (-3, -2) if tile[role].shape[axis] < field.shape[axis]]
            found[role] = field.sum(shared, keepdims=True).astype(tile[role].dtype)
        if "kernel" in sums:
            columns = self._columns(samples, corners)
            sums["kernel"] += self.filter.kernel_cotangent(columns, tile["result"])
        if "x" in sums:
            weights = self._weights(samples)
            each = self.table.packing.corners
            for index, place in enumerate(samples.places):
                some = weights[index * each : (index + 1) * each]
                sums["x"] = self.table.add(sums["x"], place, cotangent, some)
        return sums, found
