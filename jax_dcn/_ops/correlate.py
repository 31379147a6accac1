"""The dot products of queries with the samples in a window around their points."""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border, Options, PerAxis
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import sample_products
from jax_dcn._geometry import corner_weights
from jax_dcn._ops.points import checked_field
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid, check_extent
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_EXTENT, wide_dtype
from jax_dcn._static.spec import Implementation, Spec


def correlate(
    x: ArrayLike,
    queries: ArrayLike,
    points: ArrayLike,
    *,
    window: PerAxis = 1,
    dilation: PerAxis = 1,
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Each query's dot products with the linear samples of `x` in a window around its point.

    Entry t reads at `point + dilation * (t - (window - 1) / 2)`, and is not scaled. Neither the
    samples nor the products of all pairs are held.

    Args:
        x: `(*batch, *space, C)`.
        queries: `(*batch, *any, C)`.
        points: `(*batch, *any, D)`, in pixels and in axis order (y, x). Axes of size 1 broadcast
            between the three arrays.
        window: The entries on each axis: an int, or one per axis.
        dilation: The pixels from one entry to the next: an int, or one per axis.
        border: What lies outside the image, as in `deform_conv`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, *any, *window)`, in the promoted dtype of `x` and `queries`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> row = jnp.array([[0.0], [10.0], [20.0], [30.0]])
        >>> jax_dcn.correlate(row, jnp.array([2.0]), jnp.array([1.5]), window=3).tolist()
        [10.0, 30.0, 50.0]
    """
    x, queries = operands.float_array("x", x), operands.float_array("queries", queries)
    points, space = checked_field(x, "points", points, "*any")
    rank = len(space)
    if queries.shape[-1:] != x.shape[-1:] or not operands.batches_fit(
        queries.shape[:-1], points.shape[:-1]
    ):
        raise ValueError(
            f"queries has shape {queries.shape}; for x {x.shape} and points {points.shape}, "
            f"expected (*batch, *any, C) = {(*points.shape[:-1], x.shape[-1])}. An axis before the "
            "last may have size 1, to be shared."
        )
    taps = arguments.per_axis("window", window, rank)
    steps = arguments.per_axis("dilation", dilation, rank)
    for axis in range(rank):
        check_extent(axis, space[axis] + taps[axis] * steps[axis])
    # An even window's middle lies between two pixels, which `_evaluate` makes up for.
    pads = tuple(((count - 1) * step + 1) // 2 for count, step in zip(taps, steps, strict=True))
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = arguments.make_spec("aggregate", Grid.of_windows(space, taps, pads, steps), options)
    return _correlate("correlate", spec, x, queries, points)


@staged(static=1)
def _correlate(spec: Spec, x: jax.Array, queries: jax.Array, points: jax.Array) -> jax.Array:
    batch_rank = x.ndim - spec.grid.rank - 1
    if queries.shape[batch_rank:-1] != points.shape[batch_rank:-1]:
        # Only a batch axis can be shared without a copy.
        x, batch_rank = jnp.expand_dims(x, range(batch_rank, points.ndim - 1)), points.ndim - 1
    arrays = {"x": x, "offsets": points[..., None, None, :], "result": queries}
    return sharded_like_operands(_evaluate, spec, batch_rank, arrays)


def _evaluate(spec: Spec, batch_rank: int, arrays: Arrays) -> jax.Array:
    dtype, grid = operands.promoted_dtype(arrays["x"], arrays["result"]), spec.grid
    spec = dataclasses.replace(spec, dtype=dtype)
    arrays = arrays | {"result": arrays["result"].astype(dtype)}
    points = arrays["offsets"].astype(wide_dtype(dtype, arrays["offsets"].dtype))
    for axis, (count, step) in enumerate(zip(grid.taps, grid.dilation, strict=True)):
        if (count - 1) * step % 2:
            is_own = lax.broadcasted_iota(jnp.int32, points.shape, points.ndim - 1) == axis
            points += is_own.astype(points.dtype) / 2
    wider = tuple(count + 1 for count in grid.taps)
    # With fewer channels, the products with whole pixels would take more memory than the operands.
    pays = math.prod(wider) < min(2**grid.rank * grid.tap_count, arrays["x"].shape[-1] + 1)
    if not (pays and set(grid.dilation) == {1} and "open" not in spec.borders):
        found = sample_products(spec, batch_rank, arrays | {"offsets": points})
        return found.reshape(*found.shape[:-1], *grid.taps).astype(dtype)

    # The entries share one fraction, so they are blends of the products with whole pixels.
    cells = jnp.floor(lax.stop_gradient(points))
    pixels = Grid.of_windows(grid.levels[0].space, wider, grid.pad_low, grid.dilation)
    spec = dataclasses.replace(spec, grid=pixels, interpolation="nearest")
    found = sample_products(spec, batch_rank, arrays | {"offsets": cells})
    found = found.reshape(*found.shape[:-1], *wider)

    def fraction(line: jax.Array) -> jax.Array:
        # With the choice made for every entry, XLA's gradient holds an array of the result's size
        # for each axis, and not for each corner.
        line = line.reshape(*points.shape[:-3], *(1,) * grid.rank)
        part = (line - jnp.floor(line)).astype(found.dtype)
        part = jnp.broadcast_to(part, (*found.shape[: -grid.rank], *grid.taps))
        return jnp.where(abs(line) >= MAX_EXTENT, 0, part)

    weights = corner_weights(list(map(fraction, jnp.unstack(points, axis=-1))))
    terms = (
        weight * found[..., *(slice(s, s + n) for s, n in zip(sides, grid.taps, strict=True))]
        for weight, sides in zip(weights, itertools.product((0, 1), repeat=grid.rank), strict=True)
    )
    return functools.reduce(jnp.add, terms).astype(dtype)
