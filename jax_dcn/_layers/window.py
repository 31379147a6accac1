"""The geometry of the layers that slide a window."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._layers import common
from jax_dcn._layers.borders import BorderedConvolution
from jax_dcn._layers.common import Arguments
from jax_dcn._layers.options import ConvOptions, Windowed
from jax_dcn._static.grid import Window
from jax_dcn._static.spec import ZERO_BORDERS


def check(layer: Windowed) -> None:
    _arguments.integer("offset_groups", layer.offset_groups)
    common.check_operator_options(layer, layer.border, geometry(layer, taps(layer)).grid)


def taps(layer: Windowed) -> tuple[int, ...]:
    return _arguments.kernel_taps(layer.kernel_size)


def _per_axis(layer: Windowed, name: str) -> tuple[int, ...]:
    value = getattr(layer, name)
    return _arguments.per_axis(name, 1 if value is None else value, len(taps(layer)))


def strides(layer: Windowed) -> tuple[int, ...]:
    return _per_axis(layer, "strides")


def dilation(layer: Windowed) -> tuple[int, ...]:
    return _per_axis(layer, "kernel_dilation")


def borders(layer: Windowed) -> tuple[str, ...]:
    return _arguments.border_rules(layer.border, len(layer.kernel_size))


def operator_padding(layer: Windowed, space: tuple[int, ...]) -> _arguments.Padding:
    """The layer's padding as the operators take it. Only `DeformConv` has `"SAME_LOWER"`."""
    if not isinstance(layer, ConvOptions) or str(layer.padding).upper() != "SAME_LOWER":
        return layer.padding
    same = _arguments.make_window(space, taps(layer), strides(layer), "SAME", dilation(layer))
    return [(high, low) for low, high in same.padding]


def geometry(layer: Windowed, space: tuple[int, ...]) -> Window:
    padding = operator_padding(layer, space)
    return _arguments.make_window(space, taps(layer), strides(layer), padding, dilation(layer))


def conv_arguments(layer: Windowed, **own: object) -> Arguments:
    """The arguments of a Flax convolution that extends its input by the layer's border rule."""
    if not set(borders(layer)) <= set(ZERO_BORDERS):
        own["conv_general_dilated"] = BorderedConvolution(borders(layer))
    return common.sublayer_arguments(layer, **own)


def feature_map(
    layer: Windowed, name: str, value: ArrayLike, channels: int | None = None
) -> jax.Array:
    """Checks an input. Integer images are promoted, as by Flax's own layers."""
    if isinstance(value, jax.NamedSharding | jax.P):
        raise TypeError(f"{name} is {value}. Pass a sharding by keyword: out_sharding=...")
    if getattr(getattr(value, "dtype", None), "kind", None) in ("b", "i", "u"):
        value = jnp.asarray(value, layer.dtype or layer.param_dtype)
    array, rank = _operands.float_array(name, value), len(layer.kernel_size)
    _operands.spatial_shape(array, rank)
    if channels is not None:
        common.check_channels(name, array, channels, rank)
    return array
