"""Splatting: the adjoints of `warp` and `sample_points`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border, Options
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform_adjoint
from jax_dcn._ops.points import as_offsets, checked_flow, sampling_spec
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid, Level
from jax_dcn._static.roles import Arrays
from jax_dcn._static.spec import Implementation, Interpolation, Spec


def splat(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    interpolation: Interpolation = "linear",
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Forward warping: adds pixel p of `x` at p + `flow`, shared among the pixels around there.

    This is the adjoint of `warp(., flow)`. A pixel whose flow is NaN is added nowhere.

    Args:
        x: `(*batch, *space, C)`.
        flow: `(*batch, *space, D)`, in pixels and in axis order (dy, dx). Batch axes of size 1
            broadcast.
        interpolation: As in `sample_points`.
        border: With `"zeros"`, what lands outside the image is dropped. With another rule, it is
            added to the pixel that `warp` would read there.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes the result and its gradients bit-identical from run to run on one
            device.

    Returns:
        An array like `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> row = jnp.array([[4.0], [0.0], [0.0]])
        >>> jax_dcn.splat(row, jnp.full((3, 1), 1.25)).ravel().tolist()
        [0.0, 3.0, 1.0]
    """
    x = operands.float_array("x", x)
    flow, grid = checked_flow(x, flow)
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = sampling_spec(grid, options, interpolation)
    return _splat("splat", spec, x.ndim - grid.rank - 1, x, flow)


def splat_points(
    values: ArrayLike,
    points: ArrayLike,
    *,
    output_shape: Sequence[int],
    interpolation: Interpolation = "linear",
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Adds each value to an empty image at its point: the adjoint of `sample_points(., points)`.

    Args:
        values: `(*batch, *any, C)`.
        points: `(*batch, *any, D)`, in pixels and in axis order (y, x). Batch axes of size 1
            broadcast. A value whose point is NaN is added nowhere.
        output_shape: `(*batch, *space)`, the result's shape without its channels. For values of
            `(Q, C)` or `(N, Q, C)`, the spatial size alone is enough.
        interpolation: As in `sample_points`.
        border: Where a point outside the image lands, as in `splat`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes the result and its gradients bit-identical from run to run on one
            device.

    Returns:
        `(*batch, *space, C)`, in the dtype of `values`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> values, points = jnp.array([[4.0], [1.0]]), jnp.array([[0.0, 0.5], [1.0, 1.0]])
        >>> jax_dcn.splat_points(values, points, output_shape=(2, 2))[..., 0].tolist()
        [[2.0, 2.0], [0.0, 1.0]]
    """
    values, points = operands.float_array("values", values), operands.float_array("points", points)
    if points.shape[-1:] not in ((1,), (2,), (3,)) or values.ndim != points.ndim:
        raise ValueError(
            f"values has shape {values.shape} and points {points.shape}; expected "
            "(*batch, *any, C) and (*batch, *any, D), where D is 1, 2 or 3."
        )
    operands.require_static("values", values, values.shape[-1:], "channels")
    rank = points.shape[-1]
    batch_rank = max(0, len(output_shape) - rank) if arguments.is_sequence(output_shape) else 0
    sizes = arguments.output_sizes(output_shape, batch_rank + rank)
    if not batch_rank and values.ndim == 3:
        batch_rank = 1
    pairs = zip(values.shape[:-1][:batch_rank], points.shape, strict=False)
    batch = tuple(other if own == 1 else own for own, other in pairs)
    sizes = sizes if len(sizes) > rank else (*batch, *sizes)
    if batch != sizes[:-rank] or (not batch and values.ndim > 3):
        raise ValueError(
            f"output_shape is {output_shape!r}, but must say which axes of values {values.shape} "
            f"are batch axes. Give their sizes, and then those of the {rank} spatial axes. With no "
            "batch, reshape the values to (Q, C) and the points to (Q, D)."
        )
    same_points = points.shape[batch_rank:-1] == values.shape[batch_rank:-1]
    if not (same_points and operands.batches_fit(points.shape[:batch_rank], batch)):
        raise ValueError(
            f"points has shape {points.shape}; expected a point for each value, "
            f"{(*values.shape[:-1], rank)}. Only a batch axis may have size 1, to be shared."
        )
    grid = Grid.of_points(Level(sizes[-rank:], 1))
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = sampling_spec(grid, options, interpolation)
    return _splat("splat_points", spec, batch_rank, values, points)


@staged(static=2)
def _splat(spec: Spec, batch_rank: int, values: jax.Array, field: jax.Array) -> jax.Array:
    arrays = {"result": values, **as_offsets(spec, field)}
    return sharded_like_operands(_evaluate, spec, batch_rank, arrays)


def _evaluate(spec: Spec, batch_rank: int, arrays: Arrays) -> jax.Array:
    # The adjoint drops what has a NaN position, but its gradients are samples, which would be NaN.
    # Both drop an infinite position, unless every axis brings it back to the edge.
    values, is_nan = arrays["result"], jnp.isnan(arrays["offsets"]).any(-1, keepdims=True)
    if set(spec.borders) == {"edge"}:
        values = jnp.where(is_nan[..., 0, 0, :], 0, values)
    arrays = {"result": values, "offsets": jnp.where(is_nan, jnp.inf, arrays["offsets"])}
    return deform_adjoint(spec, batch_rank, arrays, values.shape[-1])
