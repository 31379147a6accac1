"""The predictor of `DeformConv` and `DeformConvTranspose`, and what its outputs mean."""

import functools
import math
from collections.abc import Sequence, Sized
from typing import Any

import jax
import jax.numpy as jnp

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import common, window
from jax_dcn._layers.common import Prediction
from jax_dcn._layers.options import AnyConv, Function, Modulation
from jax_dcn._layers.sublayers import Sublayer

_ACTIVATIONS: dict[Modulation, Function] = {
    "sigmoid": jax.nn.sigmoid,
    "2sigmoid": lambda logits: 2 * jax.nn.sigmoid(logits),
    "softmax": functools.partial(jax.nn.softmax, axis=-1),
    "identity": lambda logits: logits,
}


def check(layer: AnyConv) -> None:
    _arguments.one_of("modulation", layer.modulation, (None, *_ACTIVATIONS))
    check_bound("max_offset", layer.max_offset)


def check_bound(name: str, bound: float | None) -> None:
    if bound is not None and not (_arguments.is_finite_number(bound) and bound > 0):
        raise ValueError(f"{name} is {bound!r}; expected a positive number, or None.")


def offset_channels(layer: AnyConv) -> int:
    return layer.offset_groups * math.prod(window.taps(layer)) * len(layer.kernel_size)


def output_channels(layer: AnyConv) -> int:
    logits = layer.offset_groups * math.prod(window.taps(layer)) if layer.modulation else 0
    return offset_channels(layer) + logits


def stack_names(hidden: Sized) -> list[str]:
    """The names of the convolutions of a default predictor that has `hidden` layers."""
    return [*(f"hidden_{index}" for index in range(len(hidden))), "head"]


def describe(
    layer: AnyConv, channels: int, hidden_features: Sequence[int], **geometry: Any
) -> Sublayer:
    """A default predictor that reads `channels`, and whose last convolution has `geometry`."""
    taps, zeros = window.taps(layer), jax.nn.initializers.zeros
    last = window.conv_arguments(layer, kernel_size=taps, kernel_init=zeros, **geometry)
    hidden = window.conv_arguments(layer, kernel_size=taps, dtype=layer.dtype)
    widths = (channels, *hidden_features, output_channels(layer))
    stack = {
        name: Sublayer("conv", widths[n], widths[n + 1], hidden)
        for n, name in enumerate(stack_names(hidden_features)[:-1])
    }
    stack["head"] = Sublayer("conv", widths[-2], widths[-1], last, layer)
    return Sublayer("stack", channels, widths[-1], stack) if len(stack) > 1 else stack["head"]


def offsets_and_mask(
    layer: AnyConv,
    default: Function | None,
    source: jax.Array,
    out: tuple[int, ...],
    clip: Any = None,
) -> Prediction:
    """The prediction from `source`, for the positions of `out`, with no offset beyond `clip`.

    `default` is the built default predictor, or None if the layer was given one of its own.
    """
    if default is not None:
        flat = common.in_mixed_precision(default, source)
    else:
        assert layer.predictor is not None
        flat = layer.predictor(source)
    split, expected = offset_channels(layer), (*out, output_channels(layer))
    if getattr(flat, "shape", ())[-len(expected) :] != expected:
        raise ValueError(
            f"predictor returned {getattr(flat, 'shape', type(flat).__name__)}; expected an "
            f"array of (*batch, {', '.join(map(str, expected))}): at each output position, "
            f"{split} offsets in (G, K, D) order, then {expected[-1] - split} mask logits."
        )
    flat = common.widened(layer, flat)
    shape = (*flat.shape[:-1], layer.offset_groups, math.prod(window.taps(layer)))
    offsets = flat[..., :split].reshape(*shape, len(out))
    if layer.max_offset is not None:
        offsets = float(layer.max_offset) * jnp.tanh(offsets)
    if clip is not None:
        offsets = jnp.clip(offsets, -clip, clip)
    if layer.modulation is None:
        return offsets, None
    return offsets, _ACTIVATIONS[layer.modulation](flat[..., split:].reshape(shape))
