"""The forward pass of a warp or of sampling at points, as one expression.

XLA's CPU compiler fuses it into a few parallel loops, which are faster than many small tiles and
need no copy of x.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.portable.scatter import as_rows
from jax_dcn._geometry import Along, corner_weights, place_along
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_EXTENT, is_static, wide_dtype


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
        return {"result": _forward(problem)}


def _place(offset: jax.Array, base: Any, size: int, border: str, nearest: bool) -> Along:
    """`place_along`, less the steps that only a gradient needs. Those take half of the time."""
    if border == "open" or (nearest and not (isinstance(base, int) and base % 2 == 0)):
        return place_along(offset, base, size, border, nearest)
    # LLVM works out a gather's index one lane at a time, so every step towards the cell counts.
    whole = jnp.round(offset) if nearest else jnp.floor(offset)
    cell, fraction, far = whole.astype(jnp.int32), offset - whole, abs(offset) >= MAX_EXTENT
    if border == "edge":
        cell, fraction = jnp.clip(cell, -1 - base, size - 1 - base), jnp.where(far, 0, fraction)
    # A huge offset's cell saturates or overflows, but stays outside a border of zeros.
    inside = jnp.ones((), bool) if border in ("zeros", "edge") else ~far
    return Along(cell + base, fraction, inside, size, border)


def _forward(problem: Problem) -> jax.Array:
    spec, grid = problem.spec, problem.spec.grid
    x, offsets = problem.operands["x"], problem.operands["offsets"]
    space, rows = grid.levels[0].space, as_rows(x, x.shape[-1])
    # With an axis for each of the output's, a pixel's own position needs no division.
    out = grid.out if any(grid.strides) else ()
    shape = (x.shape[0], problem.image_positions // math.prod(out), *out)
    offsets = offsets.reshape(-1, grid.rank).astype(wide_dtype(offsets.dtype, x.dtype))
    axes, is_nan = [], jnp.zeros(shape, bool)
    for axis, (size, border) in enumerate(zip(space, spec.borders, strict=True)):
        offset = offsets[:, axis].reshape(shape)
        base: Any = -grid.pad_low[axis]
        if out:
            base += lax.broadcasted_iota(jnp.int32, shape, 2 + axis) * grid.strides[axis]
        axes.append(_place(offset, base, size, border, spec.nearest))
        is_nan |= jnp.isnan(offset)

    def blend(row: jax.Array, remaining: list[Along]) -> jax.Array:
        """Interpolates along the remaining axes, from the row that the earlier ones chose."""
        if not remaining:
            values = rows.at[row].get(mode="clip", wrap_negative_indices=False)
            return values.reshape(*shape, -1)
        along, sides = remaining[0], []
        weights = [None] if spec.nearest else corner_weights([along.fraction.astype(x.dtype)])
        for side, weight in enumerate(weights):
            pixel, exists = along.pixel(side)
            values = blend(row * along.size + pixel, remaining[1:])
            if weight is not None:
                values *= weight[..., None]
            sides.append(jnp.where(exists[..., None], values, 0))
        return sum(sides[1:], sides[0])

    total = blend(lax.broadcasted_iota(jnp.int32, shape, 0), axes)
    # A NaN offset must reach the result even where another axis lies outside the image.
    if spec.nearest:
        return jnp.where(is_nan[..., None], jnp.nan, total).reshape(problem.result_shape)
    # XLA repeats cheap steps in each consumer of the result, and stores every corner for them. It
    # does not repeat a division. The hidden ones keep it from making that a product.
    ones = lax.optimization_barrier(jnp.ones(x.shape[-1], x.dtype))
    divisor = jnp.where(is_nan[..., None], jnp.nan, 1) * ones
    return (total / divisor).reshape(problem.result_shape)
