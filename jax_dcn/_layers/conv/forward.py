"""The computation of `DeformConv`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._layers import common, window
from jax_dcn._layers.common import Arguments, Prediction, Sow
from jax_dcn._layers.conv import flax_arguments
from jax_dcn._layers.conv import predictor as _predictor
from jax_dcn._layers.options import AnyConv, ConvOptions, Function
from jax_dcn._layers.shardings import OutSharding, sharded_as
from jax_dcn._layers.sublayers import Sublayer
from jax_dcn._ops.conv import deform_conv
from jax_dcn._static.sizes import wide_dtype


def check(layer: ConvOptions) -> None:
    """Checks a new layer's options, after translating a padding mode that only Flax has."""
    flax_arguments.refuse_unsupported(layer, "This layer")
    flax_arguments.adopt_padding(layer)
    window.check(layer)
    _predictor.check(layer)
    _predictor.check_bound("offset_clip", layer.offset_clip)
    _arguments.integer("feature_group_count", layer.feature_group_count)
    if np.ndim(layer.hidden_features) != 1:
        raise TypeError(
            f"hidden_features is {layer.hidden_features!r}; expected a tuple, with the width "
            "of each hidden layer."
        )
    for width in layer.hidden_features:
        _arguments.integer("hidden_features", width)
    if layer.predictor is not None and len(layer.hidden_features):
        raise ValueError(
            "hidden_features shapes the default predictor, but predictor replaces that. "
            "Pass one of the two."
        )


def default_predictor(layer: ConvOptions, channels: int = 0) -> Sublayer:
    """The predictor for an input of `channels`, which Linen need not know."""
    own, given = window.geometry(layer, window.taps(layer)), layer.padding
    padding = given.upper() if isinstance(given, str) else own.padding
    geometry = {"strides": own.strides, "padding": padding, "kernel_dilation": own.dilation}
    return _predictor.describe(layer, channels, layer.hidden_features, **geometry)


def predict(
    layer: ConvOptions, default: Function | None, x: jax.Array, context: jax.Array | None
) -> Prediction:
    source = x if context is None else context
    space = _operands.spatial_shape(x, len(layer.kernel_size))
    if default is not None and _operands.spatial_shape(source, len(space)) != space:
        raise ValueError(
            f"context has shape {source.shape}, but x has {x.shape}. The default predictor "
            "needs the same spatial size: resize context, or pass a predictor of your own."
        )
    out, clip = window.geometry(layer, space).out, None
    if layer.offset_clip is not None:
        clip = float(layer.offset_clip) * functools.reduce(jax.core.max_dim, space)
    return _predictor.offsets_and_mask(layer, default, source, out, clip)


def operator_arguments(layer: AnyConv) -> Arguments:
    """The keywords that `deform_conv` and its transpose take from a layer, but for the padding."""
    return common.operator_options(layer) | {
        "strides": window.strides(layer),
        "kernel_dilation": window.dilation(layer),
        "feature_group_count": layer.feature_group_count,
        "border": layer.border,
        "precision": layer.precision,
    }


def convolve(
    layer: ConvOptions,
    x: ArrayLike,
    kernel: jax.Array,
    bias: jax.Array | None,
    prediction: Prediction,
    base_offsets: ArrayLike | None,
    sow: Sow,
    out_sharding: OutSharding,
) -> jax.Array:
    x, (offsets, mask) = window.feature_map(layer, "x", x), prediction
    if base_offsets is not None:
        base = _checked_base(base_offsets, offsets.shape, x.shape)
        wide = wide_dtype(offsets.dtype, base.dtype)
        offsets = offsets.astype(wide) + base.astype(wide)
    if sow:
        sow(offsets=offsets, weights=mask)
    dtype = layer.dtype or jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    operands = x.astype(dtype), kernel.astype(dtype), offsets, mask
    padding = window.operator_padding(layer, _operands.spatial_shape(x, len(layer.kernel_size)))
    y = deform_conv(*operands, bias=bias, padding=padding, **operator_arguments(layer))
    return sharded_as(out_sharding, y)


def _checked_base(
    value: ArrayLike, predicted: tuple[int, ...], x_shape: tuple[int, ...]
) -> jax.Array:
    base = _operands.float_array("base_offsets", value)
    rank = predicted[-1]
    full = (*x_shape[: -rank - 1], *predicted[-rank - 3 :])
    # All axes are required, since broadcasting would line up a flow's spatial axes with G and K.
    fits = base.ndim == len(full) and base.shape[-1] == rank
    if not fits or any(a not in (1, b) for a, b in zip(base.shape, full, strict=True)):
        raise ValueError(
            f"base_offsets has shape {base.shape}; expected (*batch, *out, G, K, D) = {full}, "
            "where any axis but the last may have size 1. For a flow of (*batch, *out, D) in "
            "axis order (dy, dx), pass flow[..., None, None, :]."
        )
    return base
