"""The computation of `DeformAttention`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._layers import common
from jax_dcn._layers.common import Sow
from jax_dcn._layers.options import AttentionOptions, Method, ReferenceOrder
from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers
from jax_dcn._ops.attention import Shapes, deform_attention, level_spaces
from jax_dcn._static.grid import Grid, Level
from jax_dcn._static.sizes import wide_dtype

PREDICTORS = ("sampling_offsets", "attention_weights")
PROJECTIONS = ("value_proj", "output_proj")


@dataclasses.dataclass(frozen=True)
class _Rays:
    """The initialiser that lines up each head's points in a direction of its own."""

    heads: int
    counts: tuple[int, ...]
    rank: int

    def __call__(self, key: jax.Array, shape: Sequence[int], dtype: DTypeLike) -> jax.Array:
        step = np.pi if self.rank == 1 else 2 * np.pi / self.heads
        angles = step * np.arange(self.heads)
        directions = np.stack([np.cos(angles), np.sin(angles), 0 * angles][: self.rank], -1)
        directions /= abs(directions).max(-1, keepdims=True)
        distances = np.concatenate([np.arange(1, count + 1) for count in self.counts])
        return jnp.asarray((directions[:, None] * distances[:, None]).reshape(shape), dtype)


def check(layer: AttentionOptions) -> None:
    _arguments.integer("features", layer.features)
    if layer.value_features is not None and not layer.use_projections:
        raise ValueError("value_features is the projections' width, so it needs them.")
    common.check_divides("num_heads", layer.num_heads, value_width(layer), "features of the values")
    common.check_finite("offset_scale", layer.offset_scale)
    _arguments.one_of("reference_order", layer.reference_order, get_args(ReferenceOrder))
    _arguments.one_of("method", layer.method, get_args(Method))
    if _arguments.integer("spatial_dims", layer.spatial_dims) > 3:
        raise ValueError(f"spatial_dims is {layer.spatial_dims}; expected 1, 2 or 3.")
    grid = Grid.of_points(Level((1,) * layer.spatial_dims, sum(point_counts(layer))))
    common.check_operator_options(layer, layer.border, grid)


def value_width(layer: AttentionOptions) -> int:
    given = layer.value_features
    return layer.features if given is None else _arguments.integer("value_features", given)


def point_counts(layer: AttentionOptions) -> tuple[int, ...]:
    given = layer.points_per_level
    if not _arguments.is_sequence(given) or len(given) == 0:
        raise TypeError(
            f"points_per_level is {given!r}; expected a tuple with a count for each level, "
            "such as (4, 4, 4)."
        )
    return tuple(_arguments.integer("points_per_level", count) for count in given)


def sublayers(layer: AttentionOptions) -> Sublayers:
    features, points = layer.features, layer.num_heads * sum(point_counts(layer))
    zero = common.sublayer_arguments(layer, kernel_init=jax.nn.initializers.zeros)
    rays = {"bias_init": _Rays(layer.num_heads, point_counts(layer), layer.spatial_dims), **zero}
    layers = {
        "sampling_offsets": Sublayer("dense", features, points * layer.spatial_dims, rays, layer),
        "attention_weights": Sublayer("dense", features, points, zero, layer),
    }
    if layer.use_projections:
        initialisers = {"kernel_init": layer.kernel_init, "bias_init": layer.bias_init}
        dense = common.sublayer_arguments(layer, dtype=layer.dtype, **initialisers)
        layers["value_proj"] = Sublayer("dense", features, value_width(layer), dense)
        layers["output_proj"] = Sublayer("dense", value_width(layer), features, dense)
    return layers


def _tokens(layer: AttentionOptions, name: str, value: ArrayLike, count: str) -> jax.Array:
    array = _operands.float_array(name, value)
    if array.ndim < 2 or array.shape[-1] != layer.features:
        raise ValueError(
            f"{name} has shape {array.shape}; this layer expects (*batch, {count}, "
            f"{layer.features})."
        )
    return array


def _spaces(layer: AttentionOptions, shapes: Shapes) -> tuple[tuple[Any, ...], ...]:
    spaces, counts = level_spaces(shapes), point_counts(layer)
    if (len(spaces), len(spaces[0])) != (len(counts), layer.spatial_dims):
        raise ValueError(
            f"shapes is {spaces}, but this layer has points_per_level={counts} and "
            f"spatial_dims={layer.spatial_dims}: it expects {len(counts)} levels of "
            f"{layer.spatial_dims} axes."
        )
    return spaces


def _reference_per_point(layer: AttentionOptions, value: ArrayLike, query: jax.Array) -> jax.Array:
    """Each point's reference, in axis order: `(*batch, Q, 1, K or 1, D or 2D)`."""
    reference, rank = _operands.float_array("reference", value), layer.spatial_dims
    shape, levels = reference.shape, len(point_counts(layer))
    if not (
        _operands.broadcasts(shape[:-1], (*query.shape[:-1], levels))
        and shape[-1] in (rank, 2 * rank)
    ):
        cure = " Add the level axis: reference[..., None, :]." * (len(shape) == query.ndim)
        raise ValueError(
            f"reference has shape {shape}; for query {query.shape}, expected (*batch, Q, "
            f"{levels} or 1, {rank} or {2 * rank}): a centre, or a centre and a size.{cure}"
        )
    if layer.reference_order == "xy":
        vectors = jnp.split(reference, shape[-1] // rank, -1)
        reference = jnp.concatenate([jnp.flip(vector, -1) for vector in vectors], -1)
    if shape[-2] > 1:
        parts = zip(jnp.split(reference, levels, -2), point_counts(layer), strict=True)
        reference = jnp.concatenate([part.repeat(count, -2) for part, count in parts], -2)
    return reference[..., None, :, :]


def predict(
    layer: AttentionOptions,
    layers: Layers,
    query: ArrayLike,
    shapes: Shapes,
    reference: ArrayLike,
    sow: Sow = None,
) -> tuple[jax.Array, jax.Array]:
    query = _tokens(layer, "query", query, "Q")
    spaces = _spaces(layer, shapes)
    reference = _reference_per_point(layer, reference, query)
    rank, counts = layer.spatial_dims, np.array(point_counts(layer))
    shape = (*query.shape[:-1], layer.num_heads, counts.sum())
    predicted = layers["sampling_offsets"](query).reshape(*shape, rank)
    wide = wide_dtype(predicted.dtype, reference.dtype)
    offsets = jnp.flip(predicted, -1).astype(wide)  # The originals predict (x, y).
    sizes = jnp.expand_dims(jnp.repeat(jnp.asarray(spaces, wide), counts, 0), range(query.ndim))
    centre, *size = jnp.split(reference.astype(wide), reference.shape[-1] // rank, -1)
    if size:
        shares = layer.offset_scale / np.repeat(counts, counts).reshape(*sizes.shape[:-1], 1)
        offsets = size[0] * (offsets * shares.astype(wide))
    else:
        offsets = offsets / sizes
    points = centre + offsets
    if layer.method == "discrete":
        points = _on_pixel_centres(points, sizes)
    weights = jax.nn.softmax(layers["attention_weights"](query).reshape(shape))
    if sow:
        sow(offsets=offsets, weights=weights, points=points)
    return points, weights


def apply(
    layer: AttentionOptions,
    layers: Layers,
    query: ArrayLike,
    value: ArrayLike,
    shapes: Shapes,
    reference: ArrayLike,
    valid: ArrayLike | None,
    sow: Sow,
) -> jax.Array:
    query, value = _tokens(layer, "query", query, "Q"), _tokens(layer, "value", value, "S")
    if not _operands.broadcasts(query.shape[:-2], value.shape[:-2]):
        raise ValueError(
            f"query has shape {query.shape}, but value has {value.shape}. Each batch axis of "
            "query must match, or have size 1 to be shared."
        )
    points, weights = predict(layer, layers, query, shapes, reference, sow)
    value = layers["value_proj"](value) if layer.use_projections else common.promoted(layer, value)
    if valid is not None:
        value = jnp.where(_checked_valid(valid, value)[..., None], value, 0)
    options = {"points_per_level": point_counts(layer), **common.operator_options(layer)}
    y = deform_attention(value, shapes, points, weights, border=layer.border, **options)
    return layers["output_proj"](y) if layer.use_projections else y


def _on_pixel_centres(points: jax.Array, sizes: jax.Array) -> jax.Array:
    pixels = jnp.clip(jnp.floor(points * sizes + 0.5), 0, sizes - 1)
    return jax.lax.stop_gradient((pixels + 0.5) / sizes)


def _checked_valid(given: ArrayLike, value: jax.Array) -> jax.Array:
    valid = jnp.asarray(given)
    fits = _operands.broadcasts(valid.shape, value.shape[:-1])
    if valid.dtype != bool or not fits or valid.shape[-1] != value.shape[-2]:
        raise ValueError(
            f"valid has dtype {valid.dtype} and shape {valid.shape}; expected booleans of "
            f"(*batch, S) = {value.shape[:-1]}, which are False on padding."
        )
    return valid
