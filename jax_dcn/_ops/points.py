"""Sampling at any points, and along a flow."""

import functools
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border, Options
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform
from jax_dcn._ops.fill import checked_fill, filled
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid, Level
from jax_dcn._static.roles import Arrays
from jax_dcn._static.spec import INTERPOLATIONS, Implementation, Interpolation, Spec


def sample_points(
    x: ArrayLike,
    points: ArrayLike,
    *,
    interpolation: Interpolation = "linear",
    border: Border = "zeros",
    fill_value: ArrayLike = 0,
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Reads `x` at any points, over 1, 2 or 3 spatial axes.

    Args:
        x: `(*batch, *space, C)`. Nearest sampling also takes integers and booleans, exactly.
        points: `(*batch, *any, D)`, in pixels and in axis order (y, x). Pixel centres are at whole
            numbers. Batch axes of size 1 broadcast.
        interpolation: `"linear"`; `"nearest"`, which rounds half to even and has zero gradients for
            the points; `"cubic"`, Keys' kernel with a = -0.75; or `"bspline"`, for which `x` holds
            the coefficients of a cubic B-spline, such as those of `spline_coefficients`.
        border: What lies outside the image, as in `deform_conv`.
        fill_value: The pixels outside the image, on axes whose border is zeros. It may be traced.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, *any, C)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x = jnp.arange(8.0).reshape(2, 4, 1)
        >>> jax_dcn.sample_points(x, jnp.array([[0.5, 1.0]])).tolist()
        [[3.0]]
    """
    x = operands.image(x, interpolation)
    points, space = checked_field(x, "points", points, "*any")
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = sampling_spec(Grid.of_points(Level(space, 1)), options, interpolation)
    return _sample("sample_points", spec, x, points, checked_fill(fill_value, x.dtype, spec))


def warp(
    x: ArrayLike,
    flow: ArrayLike,
    *,
    interpolation: Interpolation = "linear",
    border: Border = "zeros",
    fill_value: ArrayLike = 0,
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Warps `x` by a flow: pixel p of the result reads `x` at p + `flow`.

    That sum is never rounded to floating point, so a large image is as accurate as a small one.

    Args:
        x: `(*batch, *space, C)`. Nearest sampling also takes integers and booleans, exactly.
        flow: `(*batch, *space, D)`, in pixels and in axis order (dy, dx). Batch axes of size 1
            broadcast.
        interpolation: As in `sample_points`.
        border: What lies outside the image, as in `deform_conv`.
        fill_value: The pixels outside the image, as in `sample_points`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        An array like `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> row = jnp.array([[1.0], [2.0], [3.0]])
        >>> jax_dcn.warp(row, jnp.full((3, 1), 0.5), border="edge").ravel().tolist()
        [1.5, 2.5, 3.0]
    """
    x = operands.image(x, interpolation)
    flow, grid = checked_flow(x, flow)
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = sampling_spec(grid, options, interpolation)
    return _sample("warp", spec, x, flow, checked_fill(fill_value, x.dtype, spec))


def checked_flow(x: jax.Array, flow: ArrayLike) -> tuple[jax.Array, Grid]:
    """The checked flow, and a grid whose one tap lies on the output's own pixel."""
    flow, space = checked_field(x, "flow", flow, "*space")
    if flow.ndim != x.ndim or flow.shape[-len(space) - 1 : -1] != space:
        raise ValueError(
            f"flow has shape {flow.shape}; for x {x.shape}, expected (*batch, *space, D) = "
            f"{(*x.shape[:-1], len(space))}. Resize the flow, or use sample_points or splat_points."
        )
    return flow, _flow_grid(space)


@functools.lru_cache  # For the sake of small calls outside jit.
def _flow_grid(space: tuple[int, ...]) -> Grid:
    return arguments.make_window(space, (1,) * len(space), 1, 0, 1).grid


def checked_field(
    x: jax.Array, name: str, value: ArrayLike, middle: str
) -> tuple[jax.Array, tuple[int, ...]]:
    field = operands.float_array(name, value)
    layout = f"(*batch, {middle}, D), with a component for each of x's 1, 2 or 3 spatial axes"
    if field.shape[-1:] not in ((1,), (2,), (3,)):
        first = f" If it is channels-first, use jnp.moveaxis({name}, 1, -1)." * (field.ndim > 2)
        raise ValueError(f"{name} has shape {field.shape}; expected {layout}.{first}")
    space = operands.spatial_shape(x, field.shape[-1])
    batch = x.shape[: -len(space) - 1]
    if not operands.batches_fit(field.shape[:-1][: len(batch)], batch):
        raise ValueError(
            f"{name} has shape {field.shape}; expected {layout}. With D = {len(space)}, x "
            f"{x.shape} has the batch shape {batch}. Each batch axis must match, or have size 1 to "
            f"be shared: to read every image at the same {name}, pass {name}[None]. x must have "
            "its channels last."
        )
    return field, space


def sampling_spec(grid: Grid, options: Options, interpolation: Any) -> Spec:
    arguments.one_of("interpolation", interpolation, INTERPOLATIONS)
    spec = arguments.make_spec("aggregate", grid, options, interpolation=interpolation)
    if spec.is_separable:
        arguments.check_cubic_borders(spec.borders)
    return spec


def as_offsets(spec: Spec, field: jax.Array) -> Arrays:
    """Points or a flow, as the primitive takes them: with one group and one tap."""
    return {"offsets": (lax.stop_gradient(field) if spec.nearest else field)[..., None, None, :]}


def sample(
    spec: Spec,
    x: jax.Array,
    field: jax.Array,
    fill: jax.Array | None,
    fill_is_a_pixel: bool = False,
) -> jax.Array:
    def evaluate(spec: Spec, batch_rank: int, arrays: Arrays, fill: jax.Array | None) -> jax.Array:
        found = deform(spec, batch_rank, arrays)
        if fill is None:
            return found
        return filled(spec, found, arrays["offsets"], fill, fill_is_a_pixel)

    arrays = {"x": x, **as_offsets(spec, field)}
    return sharded_like_operands(evaluate, spec, x.ndim - spec.grid.rank - 1, arrays, fill)


_sample = staged(static=1)(sample)
