"""The portable sampler: gathers and scatters of whole channel rows, in plain jnp.

x is copied once into a table with a row for each pixel and offset group, and a border of zero rows.
A sample's corners are then at fixed distances from one row index, with no test of their own, and a
sample outside the image reads rows that are all zero instead of multiplying a pixel by zero.
"""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._geometry import MAX_EXTENT, Arrays, Call, wide_dtype
from jax_dcn._tiling import Tile

import os
MODE=os.environ.get("M","")
def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


class GatherSampler:
    def __init__(self, call: Call, point: Arrays, workspace: int) -> None:
        self.workspace = workspace
        self.call, self.geometry, self.x = call, call.geometry, point["x"]
        self.column_dtype = self.wide = wide_dtype(self.x.dtype)
        self.groups = point["offsets"].shape[1]
        self.width = self.x.shape[-1] // self.groups
        self.padded = tuple(size + 1 for size in self.geometry.space)
        self.steps = [self.groups * math.prod(self.padded[axis + 1 :]) for axis in range(self.geometry.rank)]
        self.corners = list(itertools.product((0, 1), repeat=self.geometry.rank))
        self.distances = [int(np.dot(corner, self.steps)) for corner in self.corners]
        # One border pixel before each axis also serves as the border after the previous line.
        bordered = jnp.pad(self.x, [(0, 0), *[(1, 0)] * self.geometry.rank, (0, 0)])
        rows = bordered.reshape(-1, self.width)
        self.outside = rows.shape[0]
        self.table = jnp.pad(rows, [(0, self.distances[-1] + 1), (0, 0)])

    def tile_size(self, backward: bool, summed: bool) -> int:
        per = self.geometry.tap_count * self.x.shape[-1] * self.wide.itemsize
        return self.workspace // per

    def _locate(self, tile: Tile) -> tuple[jax.Array, list[jax.Array]]:
        """Each sample's first row, and its fraction on each axis, all `(T, K, G)`."""
        geometry = self.geometry
        size = tile.offsets.shape[0]
        position = tile.start + lax.iota(jnp.int32, size)
        image = lax.div(position, np.int32(geometry.positions))
        row = (image * (math.prod(self.padded) * self.groups))[:, None, None]
        row = row + lax.iota(jnp.int32, self.groups)[None, None]
        taps = np.indices(geometry.taps, np.int32).reshape(geometry.rank, 1, -1, 1)
        inside: Any = True
        fractions = []
        offsets = tile.offsets.astype(wide_dtype(tile.offsets.dtype, self.wide)).swapaxes(1, 2)
        for axis, extent in enumerate(geometry.space):
            out = lax.div(position, np.int32(math.prod(geometry.out[axis + 1 :])))
            out = lax.rem(out, np.int32(geometry.out[axis]))[:, None, None]
            base = out * geometry.strides[axis] + (taps[axis] * geometry.dilation[axis] - geometry.padding[axis][0])
            offset = offsets[..., axis]
            offset = jnp.where(abs(offset) >= MAX_EXTENT, -MAX_EXTENT * 1.0, offset)
            whole = jnp.floor(offset)
            fraction = offset - whole
            near = abs(whole) < MAX_EXTENT
            cell = base + jnp.where(near, whole, 0).astype(jnp.int32)
            inside = inside & near & (cell >= -1) & (cell < extent)
            if self.call.border == "open":
                inside = inside & ((cell >= 0) | (fraction > 0))
            row = row + (cell + 1) * self.steps[axis]
            fractions.append(fraction.astype(self.wide))
        row = jnp.where(inside, row, jnp.asarray(self.outside, jnp.int32))
        return row, fractions

    def _weights(self, fractions: Sequence[jax.Array], slope_axis: int | None = None) -> list[Any]:
        def factor(axis, high):
            if axis == slope_axis:
                return 1.0 if high else -1.0
            return fractions[axis] if high else 1 - fractions[axis]
        return [functools.reduce(operator.mul, itertools.starmap(factor, enumerate(c))) for c in self.corners]

    def _read(self, row):
        dn = lax.GatherDimensionNumbers((row.ndim,), (0,), (0,))
        return [lax.gather(self.table, (row + d)[..., None], dn, (1, self.width), mode="promise_in_bounds").astype(self.wide) for d in self.distances]

    def _masked(self, tile, weights):
        if tile.mask is None: return weights
        mask = tile.mask.astype(self.wide).swapaxes(1, 2)
        return [w * mask for w in weights]

    def columns(self, tile: Tile) -> jax.Array:
        row, fractions = self._locate(tile)
        weights = self._masked(tile, self._weights(fractions))
        columns = _total(v * w[..., None] for v, w in zip(self._read(row), weights))
        return columns.reshape(*row.shape[:2], -1)

    def summed(self, tile, weights):
        c = self.columns(tile)
        return (c if weights is None else c * weights.astype(self.wide)[None]).sum(1)

    def new_x_gradient(self):
        return jnp.zeros_like(self.table, self.wide)

    def backward(self, tile, cotangent, x_gradient, wanted):
        row, fractions = self._locate(tile)
        plain = self._weights(fractions)
        weights = self._masked(tile, plain)
        cotangent = cotangent.astype(self.wide).reshape(*cotangent.shape[:2], self.groups, -1)
        values = self._read(row)
        dots = [(v * cotangent).sum(-1) for v in values]
        found = {}
        found["columns"] = _total(v * w[..., None] for v, w in zip(values, weights)).reshape(*row.shape[:2], -1)
        found["mask"] = _total(map(operator.mul, dots, plain)).swapaxes(1, 2)
        slopes = [_total(map(operator.mul, dots, self._weights(fractions, a))) for a in range(self.geometry.rank)]
        found["offsets"] = jnp.stack(self._masked(tile, slopes), -1).swapaxes(1, 2)
        if "x" in wanted:
            for d, w in zip(self.distances, weights):
                x_gradient = x_gradient.at[row + d].add(cotangent * w[..., None], mode="promise_in_bounds", wrap_negative_indices=False)
            found["x"] = x_gradient
        return found

    def finish_x_gradient(self, g):
        g = g[: self.outside].reshape(self.x.shape[0], *self.padded, -1)
        return g[(slice(None), *[slice(1, None)] * self.geometry.rank)]
