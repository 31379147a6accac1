"""The pixels that a RoIAlign bin or a cubic sample reads, and their weights, in jnp.

Those pixels are the output's *footprint*. It is separable: a pixel's weight is the product of a
weight on each axis. Here each axis lists its pixels in *pairs*. xla_ffi/common/footprints.h has the
same rules.
"""

import abc
import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.locate import locate
from jax_dcn._backends.tiled import Tile
from jax_dcn._geometry import as_int32, cubic_weights, rounded_product
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_EXTENT, wide_dtype

# Adaptive samples are over half a pixel apart, so at most 6 touch a pair of pixels. One more at
# each end makes rounding harmless.
CANDIDATES = 8


class Pairs(NamedTuple):
    """Pairs of pixels on one axis. Each array is `(pairs, outputs)`."""

    pixels: list[jax.Array]  # The low and the high one, or -1 where nothing is read.
    weights: list[jax.Array]


class Footprints(abc.ABC):
    """The footprints of a problem. Methods take *outputs*: the numbers of some bins or samples."""

    # The pairs on each axis, or None if that depends on the data.
    pair_count: int | None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        # The operands that place the footprints, as matrices.
        self.fields = {
            role: array.reshape(-1, array.shape[-1])
            for role, array in problem.operands.items()
            if role in ("boxes", "offsets")
        }
        self.dtype = wide_dtype(
            problem.operands["x"].dtype, *(f.dtype for f in self.fields.values())
        )

    def field_rows(self, outputs: jax.Array) -> Arrays:
        """Where each field has the entries of these outputs."""
        rows = {"boxes": outputs // self.problem.spec.grid.tap_count, "offsets": outputs}
        return {role: rows[role] for role in self.fields}

    def read_fields(self, outputs: jax.Array) -> Arrays:
        return {
            role: take(self.fields[role], rows).astype(self.dtype)
            for role, rows in self.field_rows(outputs).items()
        }

    def is_unknown(self, outputs: jax.Array, fields: Arrays) -> jax.Array:
        """Such an output is NaN. It reads no pixel, and has no gradient."""
        return functools.reduce(operator.or_, (jnp.isnan(f).any(-1) for f in fields.values()))

    def images(self, outputs: jax.Array) -> jax.Array:
        rows = outputs // self.problem.spec.grid.tap_count
        return rows // as_int32(self.problem.image_positions)

    def levels(self, outputs: jax.Array) -> Any:
        """The map that each output reads."""
        return 0

    def space(self, outputs: jax.Array) -> list[Any]:
        """For each axis, the size of each output's map."""
        spaces = [level.space for level in self.problem.spec.grid.levels]
        by_axis = [list(map(as_int32, sizes)) for sizes in zip(*spaces, strict=True)]
        if len(spaces) == 1:
            return [size for (size,) in by_axis]
        return [take(jnp.stack(sizes), self.levels(outputs)) for sizes in by_axis]

    def patch_counts(self, outputs: jax.Array) -> jax.Array:
        """How many calls of `pairs` each output needs."""
        return jnp.ones_like(outputs)

    @abc.abstractmethod
    def pairs(self, outputs: jax.Array, fields: Arrays, patch: Any) -> list[Pairs]:
        """For each axis: all pairs or, if their count depends on the data, those of one patch."""


def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Cubic(Footprints):
    """Its outputs must be consecutive."""

    pair_count = 2

    def pairs(self, outputs: jax.Array, fields: Arrays, patch: Any) -> list[Pairs]:
        spec, offsets = self.problem.spec, fields["offsets"]
        tile = Tile(
            outputs[0], jnp.where(jnp.isnan(offsets), 0, offsets)[:, None, None], None, None
        )

        def linear_sample(shift: int) -> list[Any]:
            pads = tuple(pad - shift for pad in spec.grid.pad_low)
            moved = dataclasses.replace(spec, grid=dataclasses.replace(spec.grid, pad_low=pads))
            return locate(dataclasses.replace(self.problem, spec=moved), tile, (1, 2, 0)).axes

        found = []
        # The two pairs are those of linear samples a pixel before and a pixel after.
        for before, after in zip(linear_sample(-1), linear_sample(1), strict=True):
            pixels = []
            for side in (0, 1):
                indices, exists = zip(before.pixel(side), after.pixel(side), strict=True)
                pixels.append(jnp.where(jnp.stack(exists), jnp.stack(indices), -1).reshape(2, -1))
            weights = cubic_weights(spec.interpolation, before.fraction.ravel())
            found.append(Pairs(pixels, [jnp.stack(weights[side::2]) for side in (0, 1)]))
        return found


def _quotient(numerator: jax.Array, divisor: Any) -> jax.Array:
    """XLA would multiply by the reciprocal of a divisor that is constant or broadcast.

    That makes 21 / 7 come out above 3, and moves a sample on the map's edge off the map.
    """
    return numerator / jnp.where(jnp.isnan(numerator), 1, divisor).astype(numerator.dtype)


class _Line(NamedTuple):
    """The samples of some bins on one axis."""

    start: jax.Array
    length: jax.Array
    sample_count: jax.Array  # A float, which is 0 for a bin that reads nothing.
    size: Any  # Of the map.

    def position(self, sample: Any) -> jax.Array:
        return self.start + _quotient(
            (sample + 0.5) * self.length, jnp.maximum(self.sample_count, 1)
        )

    def cell(self, position: jax.Array) -> jax.Array:
        limited = jnp.clip(lax.stop_gradient(position), 0, MAX_EXTENT)
        return jnp.minimum(limited.astype(jnp.int32), self.size - 1)

    def pairs(self, samples: jax.Array) -> Pairs:
        """Each sample's own pair. A sample at most a pixel outside the map is moved onto it."""
        position, size = self.position(samples), self.size.astype(self.start.dtype)
        cell = self.cell(position)
        exists = (samples < self.sample_count) & (position >= -1) & (position <= size)
        fraction = jnp.where((position >= 0) & (cell < self.size - 1), position - cell, 0)
        share = 1 / jnp.maximum(self.sample_count, 1)
        pixels = [jnp.where(exists & (p < self.size), p, -1) for p in (cell, cell + 1)]
        return Pairs(pixels, [(1 - fraction) * share, fraction * share])

    def window(self) -> tuple[jax.Array, jax.Array]:
        """The first pixel that the samples read, and the number of pairs from there on."""
        low, high = self.position(0), self.position(self.sample_count - 1)
        first, last = self.cell(low), jnp.minimum(self.cell(high) + 1, self.size - 1)
        reads = (self.sample_count > 0) & (high >= -1) & (low <= self.size.astype(low.dtype))
        return first, jnp.where(reads, (last - first) // 2 + 1, 0)

    def joined(self, pixel: jax.Array) -> Pairs:
        """The pair from `pixel` on, with the weights that all samples give it."""
        spacing = jnp.maximum(self.length / jnp.maximum(self.sample_count, 1), 0.5)
        first = jnp.floor(lax.stop_gradient((pixel - 1 - self.start) / spacing) - 0.5)
        nth = lax.broadcasted_iota(first.dtype, (CANDIDATES, 1), 0)
        near = self.pairs(jnp.maximum(jnp.minimum(first, self.sample_count - 1), 0) + nth)
        found = Pairs([], [])
        for own in (pixel, pixel + 1):
            low, high = (other == own for other in near.pixels)
            found.pixels.append(jnp.where((low | high).any(0, keepdims=True), own, -1))
            weights = jnp.where(low, near.weights[0], jnp.where(high, near.weights[1], 0))
            found.weights.append(weights.sum(0, keepdims=True))
        return found


class Bins(Footprints):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.pair_count, maps = problem.spec.sampling_ratio, problem.spec.grid.levels
        self.stacked_images = as_int32(problem.operands["x"].shape[1] // math.prod(maps[0].space))

    def _sources(self, outputs: jax.Array) -> tuple[Any, Any]:
        """The image and the level that each output's box names."""
        if "sources" not in self.problem.operands:
            return 0, 0
        rows = outputs // self.problem.spec.grid.tap_count
        image, level = take(self.problem.operands["sources"], rows).T
        return image, level

    def levels(self, outputs: jax.Array) -> Any:
        """A box that names no map goes to the closest one, and is unknown."""
        last = len(self.problem.spec.grid.levels) - 1
        return jnp.clip(self._sources(outputs)[1], 0, last) if last else 0

    def is_unknown(self, outputs: jax.Array, fields: Arrays) -> jax.Array:
        image, level = self._sources(outputs)
        unnamed = (image < 0) | (image >= self.stacked_images) | (level != self.levels(outputs))
        return super().is_unknown(outputs, fields) | unnamed

    def images(self, outputs: jax.Array) -> jax.Array:
        return super().images(outputs) * self.stacked_images + self._sources(outputs)[0]

    def _lines(self, outputs: jax.Array, fields: Arrays) -> list[_Line]:
        shape, space, lines = self.problem.spec.grid.taps, self.space(outputs), []
        for axis, bins in enumerate(shape):
            start, side = fields["boxes"][:, axis], fields["boxes"][:, len(shape) + axis]
            move = fields["offsets"][:, axis] if "offsets" in fields else jnp.zeros_like(start)
            near = functools.reduce(
                operator.and_, (abs(value) < MAX_EXTENT for value in (start, start + side, move))
            )
            start, side, move = (jnp.where(near, value, 0) for value in (start, side, move))
            length = _quotient(side, bins)
            index = (outputs // math.prod(shape[axis + 1 :]) % bins).astype(self.dtype)
            start = start + rounded_product(index, length) + rounded_product(move, side)
            if self.pair_count is None:  # In integers, so that no rounding can add a sample.
                pixels = jnp.ceil(jnp.maximum(lax.stop_gradient(side), 0)).astype(jnp.uint32)
                count = ((pixels + (bins - 1)) // bins).astype(self.dtype)
            else:
                count = jnp.where(near, self.pair_count, 0).astype(self.dtype)
            lines.append(_Line(start, length, count, jnp.asarray(space[axis])))
        return lines

    def patch_counts(self, outputs: jax.Array) -> jax.Array:
        if self.pair_count is not None:
            return super().patch_counts(outputs)
        fields = self.read_fields(outputs)
        counts = math.prod(line.window()[1] for line in self._lines(outputs, fields))
        return jnp.where(self.is_unknown(outputs, fields), 1, counts)

    def pairs(self, outputs: jax.Array, fields: Arrays, patch: Any) -> list[Pairs]:
        lines = self._lines(outputs, fields)
        if self.pair_count is not None:
            samples = lax.broadcasted_iota(self.dtype, (self.pair_count, 1), 0)
            return [line.pairs(samples) for line in lines]
        found: list[Pairs] = []
        for line in reversed(lines):
            first, count = line.window()
            patch, pair = divmod(patch, jnp.maximum(count, 1))
            found.insert(0, line.joined(first + 2 * pair))
        return found
