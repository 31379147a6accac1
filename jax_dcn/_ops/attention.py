"""Multi-scale deformable attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border, Options
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid, Level
from jax_dcn._static.spec import Implementation, Spec

Shapes = Sequence[Sequence[int]]


def deform_attention(
    value: ArrayLike,
    shapes: Shapes,
    points: ArrayLike,
    weights: ArrayLike,
    *,
    points_per_level: Sequence[int] | None = None,
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """For each query and head, the weighted sum of K samples from several maps (Deformable DETR).

    Args:
        value: `(*batch, S, C)`: the levels, each flattened row-major, and then joined. Head g has
            the channels from `g * C / G`.
        shapes: The size of each level, such as `((80, 80), (40, 40))`, known at trace time.
        points: `(*batch, Q, G, K, D)`, in axis order (y, x). u means pixel `u * size - 0.5` of its
            level, so that 0 to 1 spans the map. Batch and G axes of size 1 broadcast.
        weights: `(*batch, Q, G, K)`, used as they are, with no softmax. Broadcasts as `points`.
        points_per_level: K runs level by level, with these counts. The default is equal shares.
        border: What lies outside the image, as in `deform_conv`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, Q, C)`, in the dtype of `value`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> value = jnp.array([[1.0], [2.0], [3.0], [4.0], [10.0]])  # A 2x2 level and a 1x1 level.
        >>> points, weights = jnp.full((1, 1, 2, 2), 0.5), jnp.ones((1, 1, 2))  # The middles.
        >>> jax_dcn.deform_attention(value, ((2, 2), (1, 1)), points, weights).tolist()
        [[12.5]]
    """
    value = operands.float_array("value", value)
    points = operands.float_array("points", points)
    weights = operands.float_array("weights", weights)
    spaces = level_spaces(shapes)
    _check_arrays(value, spaces, points, weights)
    counts = level_counts(points_per_level, len(spaces), points.shape)
    grid = Grid.of_points(*map(Level, spaces, counts), normalized=True)
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = arguments.make_spec("aggregate", grid, options)
    return _attend("deform_attention", spec, value, points, weights)


@staged(static=1)
def _attend(spec: Spec, value: jax.Array, points: jax.Array, weights: jax.Array) -> jax.Array:
    arrays = {"x": value, "offsets": points, "mask": weights}
    return sharded_like_operands(deform, spec, value.ndim - 2, arrays)


def level_spaces(shapes: Any) -> tuple[tuple[Any, ...], ...]:
    """Checks `shapes`, whose sizes may be symbolic."""
    if isinstance(shapes, jax.core.Tracer):
        arguments.integer("shapes", shapes)  # Raises an error that says what to pass.
    listed = shapes.tolist() if hasattr(shapes, "tolist") else shapes
    ranks = {0}
    if arguments.is_sequence(listed):
        ranks = {len(space) if arguments.is_sequence(space) else 0 for space in listed}
    if ranks not in ({1}, {2}, {3}):
        raise ValueError(
            f"shapes is {shapes!r}; expected the size of each level, all with the same 1, 2 or 3 "
            "axes, such as ((80, 80), (40, 40))."
        )
    return tuple(
        tuple(n if jax.export.is_symbolic_dim(n) else arguments.integer("shapes", n) for n in space)
        for space in listed
    )


def _check_arrays(value: jax.Array, spaces: Shapes, points: jax.Array, weights: jax.Array) -> None:
    pixels, rank = sum(map(math.prod, spaces)), len(spaces[0])
    if value.ndim < 2 or value.shape[-2] != pixels:
        split = value.shape[-3:-2] == (pixels,)
        raise ValueError(
            f"value has shape {value.shape}; expected (*batch, S, C), where the levels {spaces} "
            f"add up to S = {pixels}." + " Merge the heads into the channel axis." * split
        )
    operands.require_static("value", value, value.shape[-1:], "channels")
    batch = value.shape[:-2]
    for name, field, tail in (("points", points, (rank,)), ("weights", weights, ())):
        layout = f"(*batch, Q, G, K{', D' if tail else ''})"
        shape, at = field.shape, len(batch)
        if len(shape) != at + 3 + len(tail) or shape[at + 3 :] != tail:
            raise ValueError(
                f"{name} has shape {shape}; for value {value.shape} and {rank}D levels, expected "
                f"{layout} with {at + 3 + len(tail)} axes. All levels' points share the K axis."
            )
        operands.require_static(name, field, shape[at + 1 :], "heads and points")
        if not operands.batches_fit(shape[:at], batch):
            raise ValueError(
                f"{name} has shape {shape}, but value has the batch shape {batch}. Each batch axis "
                "must match, or have size 1 to be shared."
            )
        if shape[at + 1] == 0 or value.shape[-1] % shape[at + 1]:
            raise ValueError(
                f"{name} has shape {shape}, so {shape[at + 1]} heads in {layout}, which do not "
                f"divide the {value.shape[-1]} channels of value."
            )
    (queries, heads, count), (others, other_heads, other_count) = (
        points.shape[-4:-1],
        weights.shape[-3:],
    )
    if (queries, count) != (others, other_count) or min(heads, other_heads) not in (
        1,
        max(heads, other_heads),
    ):
        raise ValueError(
            f"points has shape {points.shape}, but weights has {weights.shape}. They need the same "
            "Q, G and K, unless one has a single head to be shared."
        )


def level_counts(given: Any, levels: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    count = shape[-2]
    if given is None:
        if count % levels:
            raise ValueError(
                f"points has shape {shape}, so K = {count}, which {levels} levels cannot share "
                "equally. Pass points_per_level."
            )
        return (count // levels,) * levels
    counts = ()
    if arguments.is_sequence(given):
        counts = tuple(arguments.integer("points_per_level", n, 0) for n in given)  # type: ignore[assignment]
    if len(counts) != levels or sum(counts) != count:
        raise ValueError(
            f"points_per_level is {given!r}; expected a count for each of the {levels} levels, "
            f"adding up to K = {count} of points {shape}."
        )
    return counts
