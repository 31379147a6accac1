"""The forward pass of a warp or of sampling at points, with no loop over tiles.

XLA's CPU compiler fuses the whole pass into one or two parallel loops. They are faster than many
small tiles, and need no copy of x. `FusedLookup` uses the same code for one case on a GPU.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.locate import Located, tap_position
from jax_dcn._backends.portable.tables import Table
from jax_dcn._geometry import Along, corner_weights, place_value_along
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import is_static, wide_dtype

# From so many channels on, the work for each channel matters more than that for each sample.
_WIDE = 64


class Fused(Backend):
    implementation, platforms = "jnp", ("cpu",)

    def takes(self, problem: Problem) -> bool:
        spec, operands, grid = problem.spec, problem.operands, problem.spec.grid
        is_plain = problem.cotangent is None and not problem.directions and problem.origin is None
        if not is_plain or set(operands) != {"x", "offsets"} or spec.operator != "aggregate":
            return False
        x, offsets = operands["x"], operands["offsets"]
        is_single = grid.tap_count == offsets.shape[1] == len(grid.levels) == 1
        is_wide = x.dtype == wide_dtype(x.dtype)
        return (
            is_single and is_wide and not grid.normalized and is_static(*grid.sizes, offsets.size)
        )

    def solve(self, problem: Problem) -> Arrays:
        sample = _nearest if problem.spec.nearest else _linear
        return {"result": sample(Table(problem), *_locate(problem)).reshape(problem.result_shape)}


class FusedLookup(Fused):
    """Nearest sampling of one channel on a GPU, whose time is that of reading the positions.

    It beats the kernels, because XLA fuses it with whatever computes those positions.
    """

    platforms = ("cuda",)

    def takes(self, problem: Problem) -> bool:
        is_lookup = problem.spec.nearest and problem.operands["x"].shape[-1] == 1
        return is_lookup and super().takes(problem)


def _locate(problem: Problem) -> tuple[Located, jax.Array]:
    """Where the samples lie, and which have a NaN offset.

    The arrays are `(images, repeats, *out)`, so that no position has to be found by division.
    """
    spec, grid, x = problem.spec, problem.spec.grid, problem.operands["x"]
    out = grid.out if any(grid.strides) else ()
    shape = (x.shape[0], problem.image_positions // math.prod(out), *out)
    offsets = problem.operands["offsets"].reshape(-1, grid.rank)
    offsets = offsets.astype(wide_dtype(offsets.dtype, x.dtype))

    def output(axis: int) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, shape, 2 + axis)

    axes, is_nan = [], jnp.zeros(shape, bool)
    for axis, (size, border) in enumerate(zip(grid.levels[0].space, spec.borders, strict=True)):
        offset, base = offsets[:, axis].reshape(shape), tap_position(problem, axis, 0, output)
        axes.append(place_value_along(offset, base, size, border, spec.nearest))
        is_nan |= jnp.isnan(offset)
    return Located(lax.broadcasted_iota(jnp.int32, shape, 0), 0, axes), is_nan


def _read(table: Table, row: jax.Array) -> jax.Array:
    pixels = table.rows.at[row].get(mode="clip", wrap_negative_indices=False)
    return pixels.reshape(*row.shape, -1)


def _nearest(table: Table, located: Located, is_nan: jax.Array) -> jax.Array:
    row, is_inside = located.image, jnp.ones((), bool)
    for along in located.axes:
        pixel, exists = along.pixel(0)
        row, is_inside = row * along.size + pixel, is_inside & exists
    return jnp.where(
        is_nan[..., None], jnp.nan, jnp.where(is_inside[..., None], _read(table, row), 0)
    )


def _linear(table: Table, located: Located, is_nan: jax.Array) -> jax.Array:
    x = table.x
    if x.shape[-1] >= _WIDE:
        weights = corner_weights([along.fraction.astype(x.dtype) for along in located.axes])
        unread = jnp.where(is_nan, jnp.nan, 0).astype(x.dtype)
        terms = (
            jnp.where(row[..., None] >= 0, _read(table, row), 0)
            * jnp.where(row >= 0, weight, unread)[..., None]
            for row, weight in zip(table.place(located, 0), weights, strict=True)
        )
        total = functools.reduce(operator.add, terms)
    else:
        total = _axis_by_axis(table, located.image, located.axes)
        # A NaN offset must reach the result even where another axis lies outside the image.
        total = jnp.where(is_nan[..., None], jnp.nan, total)
    # If several operations read the result, XLA repeats its cheap last steps in each of them, and
    # stores every corner's pixels for that. It never repeats a division, so the result ends with a
    # division by one. The barrier and the `where` hide the one from XLA. LLVM still sees it.
    ones = lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype))
    return total / jnp.where(is_nan[..., None], ones, 1)


def _axis_by_axis(table: Table, row: jax.Array, axes: list[Along]) -> jax.Array:
    """Interpolates along these axes, starting from the row that the earlier axes chose."""
    if not axes:
        return _read(table, row)
    (along, *later), sides = axes, []
    for side, weight in enumerate(corner_weights([along.fraction.astype(table.x.dtype)])):
        pixel, exists = along.pixel(side)
        values = _axis_by_axis(table, row * along.size + pixel, later) * weight[..., None]
        sides.append(jnp.where(exists[..., None], values, 0))
    return sides[0] + sides[1]
