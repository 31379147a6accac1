"""Which pixels a tile's samples lie between, in jnp."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.tiled import Tile
from jax_dcn._geometry import Along, as_int32, place_along, rounded_product
from jax_dcn._static.sizes import is_static, wide_dtype


class Located(NamedTuple):
    """Arrays that broadcast to `(T, G, K)`, transposed by `order`."""

    image: jax.Array
    first_pixel: Any  # Of the level, within its image.
    axes: list[Along]


def tap_position(problem: Problem, axis: int, tap: Any, output: Callable[[int], jax.Array]) -> Any:
    """Where taps lie before their offsets move them. `output(axis)` gives their output's index."""
    grid = problem.spec.grid
    base = tap * grid.dilation[axis] - as_int32(grid.pad_low[axis])
    if problem.origin is not None:
        base = base + problem.origin[axis]
    return base + output(axis) * grid.strides[axis] if grid.strides[axis] else base


def locate(problem: Problem, tile: Tile, order: tuple[int, int, int]) -> Located:
    spec, grid = problem.spec, problem.spec.grid
    wide = wide_dtype(problem.operands["x"].dtype)

    def per_tap(values: Sequence[Any]) -> Any:
        if len(values) == 1:
            return as_int32(values[0])
        counts = [level.tap_count for level in grid.levels]
        xp: Any = np if is_static(*values) else jnp
        spread = xp.repeat(xp.stack(list(map(as_int32, values))), np.array(counts))
        return spread.reshape(1, 1, -1).transpose(order)

    offsets = tile.offsets.astype(wide_dtype(tile.offsets.dtype, wide)).transpose(*order, 3)
    taps = np.indices(grid.taps, np.int32).reshape(grid.rank, 1, 1, -1)
    position = (tile.start + lax.iota(jnp.int32, tile.size))[:, None, None].transpose(order)

    def output(axis: int) -> jax.Array:
        lines = lax.div(position, as_int32(math.prod(grid.out[axis + 1 :])))
        return lax.rem(lines, as_int32(grid.out[axis]))

    axes = []
    for axis, border in enumerate(spec.borders):
        size, offset = per_tap([level.space[axis] for level in grid.levels]), offsets[..., axis]
        base = tap_position(problem, axis, taps[axis].transpose(order), output)
        if grid.normalized:
            offset = rounded_product(offset, size.astype(offset.dtype)) - 0.5
        along = place_along(offset, base, size, border, spec.nearest)
        axes.append(along._replace(fraction=along.fraction.astype(wide)))
    starts = itertools.accumulate((math.prod(level.space) for level in grid.levels), initial=0)
    image = lax.div(position, as_int32(problem.image_positions))
    return Located(image, per_tap(list(starts)[:-1]), axes)


def pixels_per_offset(problem: Problem, dtype: Any) -> jax.Array:
    """For a normalized grid, the factor of each slope: `(1, 1, K, D)`."""
    levels = problem.spec.grid.levels
    sizes = jnp.stack([jnp.asarray(level.space, dtype) for level in levels])
    return jnp.repeat(sizes, np.array([level.tap_count for level in levels]), 0)[None, None]
