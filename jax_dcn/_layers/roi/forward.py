"""The computation of `DeformRoIPool`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._layers import common
from jax_dcn._layers.common import Prediction, Sow
from jax_dcn._layers.options import PoolOptions
from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers
from jax_dcn._ops.roi import Pooling, roi_align

OFFSET_LAYERS = ("offset_hidden_0", "offset_hidden_1", "offset_head")
MASK_LAYERS = ("mask_hidden_0", "mask_head")
_POOLING = ("output_size", "spatial_scale", "sampling_ratio", "aligned")


def check(layer: PoolOptions) -> None:
    size = layer.output_size
    if not _arguments.is_sequence(size) or not 1 <= len(size) <= 3:
        raise ValueError(
            f"output_size is {size!r}; expected a tuple of 1, 2 or 3 ints, such as (7, 7)."
        )
    _arguments.integer("features", layer.features)
    _arguments.integer("hidden_features", layer.hidden_features)
    common.check_finite("offset_scale", layer.offset_scale)
    if not isinstance(layer.modulated, bool | np.bool_):
        raise TypeError(f"modulated is {layer.modulated!r}; expected True or False.")
    options = _arguments.Options(border="zeros", **common.operator_options(layer))
    Pooling.checked(
        len(size), size, layer.spatial_scale, layer.sampling_ratio, layer.aligned, options
    )


def sublayers(layer: PoolOptions) -> Sublayers:
    bins, width = math.prod(layer.output_size), layer.hidden_features
    hidden = common.sublayer_arguments(layer, dtype=layer.dtype)
    head = common.sublayer_arguments(layer, kernel_init=jax.nn.initializers.zeros)
    first, rank = (bins * layer.features, width, hidden), len(layer.output_size)
    layers: list[Any] = [first, (width, width, hidden), (width, bins * rank, head, layer)]
    layers += [first, (width, bins, head, layer)] * bool(layer.modulated)
    named = zip(OFFSET_LAYERS + MASK_LAYERS, layers, strict=False)
    return {name: Sublayer("dense", *sizes) for name, sizes in named}


def _align(
    layer: PoolOptions, x: ArrayLike, boxes: ArrayLike, offsets: jax.Array | None
) -> jax.Array:
    x, boxes = _operands.float_array("x", x), _operands.float_array("boxes", boxes)
    rank = len(layer.output_size)
    _operands.spatial_shape(x, rank)
    common.check_channels("x", x, layer.features, rank)
    if boxes.shape[-1:] != (2 * rank,):
        raise ValueError(
            f"boxes has shape {boxes.shape}; this layer expects (*batch, R, {2 * rank}): each "
            "image's own boxes, as a low and then a high corner in axis order."
        )
    arguments = {name: getattr(layer, name) for name in _POOLING} | common.operator_options(layer)
    return roi_align(common.promoted(layer, x), boxes, offsets, **arguments)


def predict(layer: PoolOptions, layers: Layers, x: ArrayLike, boxes: ArrayLike) -> Prediction:
    pooled, rank = _align(layer, x, boxes, None), len(layer.output_size)

    def through(names: Sequence[str], outputs: int) -> jax.Array:
        values = jax.lax.collapse(pooled, pooled.ndim - rank - 1)
        for name in names[:-1]:
            values = jax.nn.relu(layers[name](values))
        return layers[names[-1]](values).reshape(*pooled.shape[:-1], outputs)

    offsets = float(layer.offset_scale) * through(OFFSET_LAYERS, rank)
    return offsets, jax.nn.sigmoid(through(MASK_LAYERS, 1)[..., 0]) if layer.modulated else None


def apply(
    layer: PoolOptions, layers: Layers, x: ArrayLike, boxes: ArrayLike, sow: Sow
) -> jax.Array:
    offsets, mask = predict(layer, layers, x, boxes)
    if sow:
        sow(offsets=offsets, weights=mask)
    pooled = _align(layer, x, boxes, offsets)
    if mask is None:
        return pooled
    return (pooled.astype(mask.dtype) * mask[..., None]).astype(pooled.dtype)
