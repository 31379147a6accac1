"""The forward pass of a warp or of sampling at points, as one expression.

XLA's CPU compiler fuses it into a single parallel loop, which is faster than a loop over tiles and
needs no copy of x.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Backend, Problem
from jax_dcn._backends.portable.tuning import CpuTuning
from jax_dcn._geometry import Along, corner_weights
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_EXTENT, is_static, wide_dtype


class Fused(Backend):
    implementation, platforms = "jnp", ("cpu",)

    def takes(self, problem: Problem) -> bool:
        return takes(problem)

    def solve(self, problem: Problem) -> Arrays:
        return {"result": CpuTuning().apart(problem.operands["x"], lambda: forward(problem))}


def takes(problem: Problem) -> bool:
    spec, operands = problem.spec, problem.operands
    if (
        problem.cotangent is not None
        or problem.directions
        or problem.origin is not None
        or set(operands) != {"x", "offsets"}
    ):
        return False
    is_linear = spec.operator == "aggregate" and spec.interpolation == "linear"
    one_sample = spec.grid.tap_count == operands["offsets"].shape[1] == len(spec.grid.levels) == 1
    # XLA stores whole arrays for steps that are too costly to repeat, such as a remainder.
    is_cheap = set(spec.borders) <= {"zeros", "edge"} and not spec.grid.normalized
    is_wide = operands["x"].dtype == wide_dtype(operands["x"].dtype)
    return is_linear and one_sample and is_cheap and is_wide and is_static(*spec.grid.sizes)


def forward(problem: Problem) -> jax.Array:
    spec, grid, x = problem.spec, problem.spec.grid, problem.operands["x"]
    space, rows = grid.levels[0].space, lax.collapse(x, 0, 2)
    # With an axis for each of the output's, a pixel's own position needs no division.
    out = grid.out if any(grid.strides) else ()
    shape = (x.shape[0], problem.image_positions // math.prod(out), *out)
    offsets = problem.operands["offsets"].reshape(-1, grid.rank)
    limit = wide_dtype(offsets.dtype, x.dtype).type(MAX_EXTENT)
    axes, is_nan = [], jnp.zeros(shape, bool)
    for axis, (size, border) in enumerate(zip(space, spec.borders, strict=True)):
        # This is shorter than `locate`, whose several results XLA would each hold in memory.
        offset = offsets[:, axis].reshape(shape).astype(limit.dtype)
        if border == "edge":
            offset = lax.clamp(-limit, offset, limit)
        # Without the clamp, a huge offset's cell saturates or wraps, but stays outside the image.
        whole = jnp.floor(offset)
        cell = whole.astype(jnp.int32) - grid.pad_low[axis]
        if out:
            cell += lax.broadcasted_iota(jnp.int32, shape, 2 + axis) * grid.strides[axis]
        axes.append(Along(cell, (offset - whole).astype(x.dtype), jnp.ones((), bool), size, border))
        is_nan |= jnp.isnan(offset)

    def blend(row: jax.Array, remaining: list[Along]) -> jax.Array:
        """Interpolates along the remaining axes, from the row that the earlier ones chose."""
        if not remaining:
            return rows.at[row].get(mode="clip", wrap_negative_indices=False)
        along, sides = remaining[0], []
        for side, weight in enumerate(corner_weights([along.fraction])):
            pixel, exists = along.pixel(side)
            values = blend(row * along.size + pixel, remaining[1:]) * weight[..., None]
            sides.append(jnp.where(exists[..., None], values, 0))
        return sides[0] + sides[1]

    total = blend(lax.broadcasted_iota(jnp.int32, shape, 0), axes)
    # A NaN offset must reach the result even where another axis lies outside the image.
    return (total * jnp.where(is_nan, jnp.nan, 1)[..., None]).reshape(problem.result_shape)
