"""The computation of `DeformConvTranspose`, whose padding and kernel are Flax's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._layers import window
from jax_dcn._layers.common import Prediction, Sow
from jax_dcn._layers.conv import predictor as _predictor
from jax_dcn._layers.conv.flax_arguments import refuse_unsupported
from jax_dcn._layers.conv.forward import operator_arguments
from jax_dcn._layers.options import Function, TransposeOptions
from jax_dcn._layers.shardings import OutSharding, sharded_as
from jax_dcn._layers.sublayers import Sublayer
from jax_dcn._ops.transposed import deform_conv_transpose


def check(layer: TransposeOptions) -> None:
    refuse_unsupported(layer, "This layer")
    window.check(layer)
    _predictor.check(layer)
    _arguments.integer("feature_group_count", layer.feature_group_count)


def default_predictor(layer: TransposeOptions, channels: int = 0) -> Sublayer:
    """A convolution that keeps the size of an input of `channels`, which Linen need not know."""
    ones = (1,) * len(layer.kernel_size)
    return _predictor.describe(layer, channels, (), strides=ones, kernel_dilation=ones)


def predict(layer: TransposeOptions, default: Function | None, x: jax.Array) -> Prediction:
    space = _operands.spatial_shape(x, len(layer.kernel_size))
    return _predictor.offsets_and_mask(layer, default, x, space)


def _operator_kernel(layer: TransposeOptions, kernel: jax.Array) -> jax.Array:
    if layer.transpose_kernel:
        return kernel
    groups, (*taps, rows, columns) = layer.feature_group_count, kernel.shape
    kernel = jnp.flip(kernel, range(len(taps)))
    kernel = kernel.reshape(*taps, rows, groups, columns // groups).swapaxes(-1, -3)
    return kernel.reshape(*taps, columns // groups, groups * rows)


def _operator_geometry(layer: TransposeOptions, space: tuple[int, ...]) -> tuple[Any, list[Any]]:
    """The padding of the convolution whose adjoint this is, and Flax's size of the result."""
    own = window.geometry(layer, window.taps(layer))
    spans = [(n - 1) * step + 1 for n, step in zip(own.taps, own.dilation, strict=True)]
    axes = list(zip(space, own.strides, spans, strict=True))
    if isinstance(layer.padding, str):
        valid = layer.padding.upper() == "VALID"
        return layer.padding, [n * step + valid * max(span - step, 0) for n, step, span in axes]
    given = zip(spans, own.padding, strict=True)
    pairs = [(span - 1 - low, span - 1 - high) for span, (low, high) in given]
    return pairs, [
        (n - 1) * step + span - sum(pair) for (n, step, span), pair in zip(axes, pairs, strict=True)
    ]


def convolve(
    layer: TransposeOptions,
    x: ArrayLike,
    kernel: jax.Array,
    bias: jax.Array | None,
    prediction: Prediction,
    output_shape: Sequence[int] | None,
    sow: Sow,
    out_sharding: OutSharding,
) -> jax.Array:
    x = window.feature_map(layer, "x", x)
    if sow:
        sow(offsets=prediction[0], weights=prediction[1])
    padding, usual = _operator_geometry(layer, _operands.spatial_shape(x, len(layer.kernel_size)))
    dtype = layer.dtype or jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    y = deform_conv_transpose(
        x.astype(dtype),
        _operator_kernel(layer, kernel).astype(dtype),
        *prediction,
        output_shape=usual if output_shape is None else output_shape,
        bias=bias,
        padding=padding,
        **operator_arguments(layer),
    )
    return sharded_as(out_sharding, y)
