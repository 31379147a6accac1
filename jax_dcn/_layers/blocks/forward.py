"""The computation of the DCNv3 and DCNv4 blocks."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import common, window
from jax_dcn._layers.borders import extended
from jax_dcn._layers.common import Sow
from jax_dcn._layers.options import AnyBlock, BlockOptions, Norm, V3Options, V4Options
from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers
from jax_dcn._ops.conv import deform_aggregate
from jax_dcn._static.grid import Window


def check(layer: AnyBlock) -> None:
    window.check(layer)
    taps = window.taps(layer)
    common.check_finite("offset_scale", layer.offset_scale)
    features = _arguments.integer("features", layer.features)
    common.check_divides("offset_groups", layer.offset_groups, features, "features")
    if layer.remove_center and (_tap_count(layer) < 1 or math.prod(taps) % 2 == 0):
        raise ValueError(
            f"remove_center needs a middle tap and others around it, but kernel_size is "
            f"{taps}. Use odd sizes."
        )
    size = layer.dw_kernel_size
    if size is not None and np.shape(size) != (len(taps),):
        raise ValueError(
            f"dw_kernel_size is {size!r}; expected a tuple of {len(taps)} ints, like kernel_size."
        )
    if isinstance(layer, V3Options):
        _arguments.one_of("norm", layer.norm, get_args(Norm))
    sublayers(layer)  # Checks the entries of dw_kernel_size.


def _tap_count(layer: BlockOptions) -> int:
    """P, the number of taps that the block samples."""
    return math.prod(window.taps(layer)) - bool(layer.remove_center)


def sublayers(layer: AnyBlock) -> Sublayers:
    own = _v3_sublayers(layer) if isinstance(layer, V3Options) else _v4_sublayers(layer)
    return own | ({"center_gate": _head(layer, 1)} if layer.center_feature_scale else {})


def apply(layer: AnyBlock, layers: Layers, x: ArrayLike, sow: Sow) -> jax.Array:
    """The block's output, given the built `sublayers`."""
    x = window.feature_map(layer, "x", x, layer.features)
    if isinstance(layer, V3Options):
        return _apply_v3(layer, layers, x, sow)
    return _apply_v4(layer, layers, x, sow)


def _projection(layer: BlockOptions, use_bias: bool = True) -> Sublayer:
    own = {"kernel_init": layer.kernel_init, "bias_init": layer.bias_init, "use_bias": use_bias}
    arguments = common.sublayer_arguments(layer, dtype=layer.dtype, **own)
    return Sublayer("dense", layer.features, layer.features, arguments)


def _depthwise(layer: BlockOptions, size: Sequence[int]) -> Sublayer:
    taps = _arguments.per_axis("dw_kernel_size", size, len(layer.kernel_size))
    width = layer.features
    own = {"dtype": layer.dtype, "kernel_size": taps, "feature_group_count": width}
    return Sublayer("conv", width, width, window.conv_arguments(layer, **own))


def _head(layer: BlockOptions, per_group: int) -> Sublayer:
    arguments = common.sublayer_arguments(layer, kernel_init=jax.nn.initializers.zeros)
    return Sublayer("dense", layer.features, layer.offset_groups * per_group, arguments, layer)


def _center(layer: BlockOptions) -> tuple[int, ...]:
    """The pixel of a window about which its taps are stretched."""
    axes = zip(window.dilation(layer), window.taps(layer), strict=True)
    return tuple(step * (count - 1) // 2 for step, count in axes)


def _at_centers(layer: BlockOptions, features: jax.Array) -> jax.Array:
    """The pixel at the centre of each output's window, which may lie in the padding."""
    rank = len(layer.kernel_size)
    geometry = window.geometry(layer, features.shape[-rank - 1 : -1])
    out, margins = _operator_window(layer, geometry)[0].out, []
    for axis, center in enumerate(_center(layer)):
        first = center - geometry.padding[axis][0]
        span = out[axis] * geometry.strides[axis]
        margins.append((-first, first + span - geometry.space[axis]))
    features = extended(features, margins, window.borders(layer))
    if set(geometry.strides) == {1}:
        return features
    steps = (*[1] * (features.ndim - rank - 1), *geometry.strides, 1)
    return jax.lax.slice(features, (0,) * features.ndim, features.shape, steps)


def _by_group(layer: BlockOptions, array: jax.Array) -> jax.Array:
    groups = layer.offset_groups
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)


def _in_tap_order(layer: BlockOptions, grouped: jax.Array) -> jax.Array:
    """Turns `(..., G, P * n)` into `(..., G, P, n)`: n numbers for each of a group's P taps.

    The originals list their taps column by column, and the operator takes them row by row. With
    `remove_center` the order is kept, and `_tap_pixels` says where each tap lies.
    """
    (*leading, width), count = grouped.shape, _tap_count(layer)
    if not layer.remove_center:
        axes = range(-len(layer.kernel_size) - 1, -1)
        columns = grouped.reshape(*leading, *window.taps(layer)[::-1], width // count)
        grouped = jnp.moveaxis(columns, axes, axes[::-1])
    return grouped.reshape(*leading, count, width // count)


def _tap_pixels(layer: BlockOptions) -> np.ndarray:
    """`(P, D)`: where each of `_in_tap_order`'s taps lies in its window."""
    if not layer.remove_center:
        return np.array([*np.ndindex(window.taps(layer))]) * window.dilation(layer)
    pixels = np.array([*np.ndindex(window.taps(layer)[::-1])])[:, ::-1] * window.dilation(layer)
    return np.delete(pixels, len(pixels) // 2, axis=0)


def _operator_window(layer: BlockOptions, own: Window) -> tuple[Window, Any]:
    """The window that the operator slides, and its `padding` argument.

    With `remove_center`, the window is one row of P taps, which the offsets move into place. Giving
    the centre a zero weight instead would let a NaN pixel through.
    """
    if not layer.remove_center:
        return own, layer.padding
    row, padding = (*[1] * (own.rank - 1), _tap_count(layer)), layer.padding
    if not (isinstance(padding, str) and padding.upper() == "SAME"):
        padding = [
            (low + count // 2 - center, high + (count - 1) // 2 - center)
            for (low, high), count, center in zip(own.padding, row, _center(layer), strict=True)
        ]
    return _arguments.make_window(own.space, row, own.strides, padding, 1), padding


def _aggregate(
    layer: BlockOptions, values: jax.Array, predicted: jax.Array, weights: jax.Array, sow: Sow
) -> jax.Array:
    """Sums the weighted samples of `values`, given each group's offsets in the original's order."""
    own = window.geometry(layer, values.shape[-len(layer.kernel_size) - 1 : -1])
    scale = float(layer.offset_scale)
    applied, padding = _operator_window(layer, own)
    offsets = scale * jnp.flip(_in_tap_order(layer, predicted), -1)

    def plus(constant: Any) -> jax.Array:
        return offsets + jnp.expand_dims(constant.astype(offsets.dtype), range(offsets.ndim - 2))

    stretch = (scale - 1) * (_tap_pixels(layer) - _center(layer))
    if sow:
        moved = _on_whole_window(layer, plus(stretch), -2)
        sow(offsets=moved, weights=_on_whole_window(layer, weights, -1))
    moves = stretch + _tap_pixels(layer) - np.array([*np.ndindex(applied.taps)]) * applied.dilation
    lows = [a[0] - b[0] for a, b in zip(applied.padding, own.padding, strict=True)]
    return deform_aggregate(
        values,
        plus(jnp.asarray(moves, offsets.dtype) + jnp.asarray([lows], offsets.dtype)),
        weights,
        kernel_size=applied.taps,
        strides=applied.strides,
        padding=padding,
        kernel_dilation=applied.dilation,
        border=layer.border,
        **common.operator_options(layer),
    )


def _on_whole_window(layer: BlockOptions, array: jax.Array, axis: int) -> jax.Array:
    """Gives `array` all K taps on `axis`, in `deform_aggregate`'s order.

    A centre that `remove_center` left out gets zeros.
    """
    if not layer.remove_center:
        return array
    order = np.arange(_tap_count(layer) + 1).reshape(window.taps(layer)[::-1]).T.ravel()
    return jnp.take(jnp.insert(array, _tap_count(layer) // 2, 0, axis), order, axis)


def _gated(
    layer: BlockOptions, layers: Layers, source: jax.Array, y: jax.Array, values: jax.Array
) -> jax.Array:
    if not layer.center_feature_scale:
        return y
    gate = jax.nn.sigmoid(layers["center_gate"](source))[..., None]
    centers = _at_centers(layer, values)
    sums, centers = (_by_group(layer, a).astype(gate.dtype) for a in (y, centers))
    return ((1 - gate) * sums + gate * centers).reshape(y.shape).astype(y.dtype)


def _norm(layer: V3Options) -> Sublayer:
    # The variance is computed as in PyTorch, which stays accurate when the mean is large.
    shared = {"use_fast_variance": False, "dtype": layer.dtype, "param_dtype": layer.param_dtype}
    width = layer.features
    if layer.norm == "layer":
        return Sublayer("layer_norm", width, width, {"epsilon": 1e-6, **shared})
    running = {"momentum": 0.9, "use_running_average": layer.use_running_average}
    return Sublayer("batch_norm", width, width, {"epsilon": 1e-5, **running, **shared})


def _v3_sublayers(layer: V3Options) -> Sublayers:
    size = window.taps(layer) if layer.dw_kernel_size is None else layer.dw_kernel_size
    return {
        "input_proj": _projection(layer),
        "dw_conv": _depthwise(layer, size),
        "dw_norm": _norm(layer),
        "offset": _head(layer, _tap_count(layer) * len(layer.kernel_size)),
        "mask": _head(layer, _tap_count(layer)),
        "output_proj": _projection(layer),
    }


def _apply_v3(layer: V3Options, layers: Layers, x: jax.Array, sow: Sow) -> jax.Array:
    values = layers["input_proj"](x)
    # A batch norm's statistics are in float32 whatever the parameters' dtype.
    source = layer.activation(common.in_mixed_precision(layers["dw_norm"], layers["dw_conv"](x)))
    source = _at_centers(layer, source)
    offsets, logits = (_by_group(layer, layers[name](source)) for name in ("offset", "mask"))
    y = _aggregate(
        layer, values, offsets, jax.nn.softmax(_in_tap_order(layer, logits)[..., 0]), sow
    )
    return layers["output_proj"](_gated(layer, layers, source, y, values))


def _v4_sublayers(layer: V4Options) -> Sublayers:
    layers = {"offset_mask": _head(layer, _tap_count(layer) * (len(layer.kernel_size) + 1))}
    if layer.dw_kernel_size is not None:
        layers["offset_mask_dw"] = _depthwise(layer, layer.dw_kernel_size)
    if not layer.without_pointwise:
        layers["value_proj"] = _projection(layer)
        layers["output_proj"] = _projection(layer, layer.output_bias)
    return layers


def _apply_v4(layer: V4Options, layers: Layers, x: jax.Array, sow: Sow) -> jax.Array:
    values = common.promoted(layer, x) if layer.without_pointwise else layers["value_proj"](x)
    source = x if layer.dw_kernel_size is None else layers["offset_mask_dw"](x)
    packed = _by_group(layer, layers["offset_mask"](_at_centers(layer, source)))
    offsets, weights = jnp.split(packed, [packed.shape[-1] - _tap_count(layer)], -1)
    y = _aggregate(layer, values, offsets, _in_tap_order(layer, weights)[..., 0], sow)
    y = _gated(layer, layers, y, y, values)
    return y if layer.without_pointwise else layers["output_proj"](y)
