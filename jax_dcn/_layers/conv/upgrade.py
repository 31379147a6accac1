"""Replaces a plain Flax convolution by a `DeformConv` that has its output."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import window
from jax_dcn._layers.common import Arguments, Params, refuse_options
from jax_dcn._layers.conv.predictor import offset_channels, output_channels
from jax_dcn._layers.options import AnyConv
from jax_dcn._layers.sublayers import HOOKS, changed_arguments
from jax_dcn._static.spec import ZERO_BORDERS

_FLAX_PADDING_RULES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def upgraded(layer: AnyConv, params: Mapping[str, Any], channels: int) -> Params:
    """Parameters that give the output of the plain convolution that has `params`."""
    # A new predictor returns zeros, for which the mask may not be 1, so the kernel is scaled to
    # make up for it. With "identity" that mask would be 0, so its logits start at 1 instead.
    taps = window.taps(layer)
    gain = {"sigmoid": 2, "softmax": math.prod(taps)}.get(layer.modulation or "", 1)
    width, dtype = output_channels(layer), layer.param_dtype
    is_logit = jnp.arange(width) >= offset_channels(layer)
    predictor = {
        "kernel": jnp.zeros((*taps, channels, width), dtype),
        "bias": (is_logit & (layer.modulation == "identity")).astype(dtype),
    }
    # Mapping over the leaves keeps the wrappers in which Linen stores a parameter's sharding.
    copied = jax.tree.map(jnp.copy, dict(params))
    kernel = jax.tree.map(lambda leaf: gain * leaf, copied["kernel"])
    return {**copied, "kernel": kernel, "predictor": predictor}


def kept_arguments(conv: Any, flax_conv: Any, options: Arguments, own: str) -> Arguments:
    """The arguments that a layer takes over from `conv`.

    `own` names the one argument that Flax's plain and transposed convolutions do not share.
    """
    if not isinstance(conv, flax_conv):
        raise TypeError(f"conv is {type(conv)}; expected {flax_conv}.")
    if type(conv).__call__ is not flax_conv.__call__:
        raise TypeError(
            f"conv is a {type(conv).__name__}, which has its own __call__, so its output cannot "
            f"be kept. Copy its effective weights into a plain {flax_conv.__name__} first."
        )
    for name in changed_arguments(conv, flax_conv, HOOKS):
        raise ValueError(f"conv sets {name}, which this layer lacks: its output would change.")
    taps = (conv.kernel_size,) if isinstance(conv.kernel_size, int) else conv.kernel_size
    kept = ("strides", "padding", "kernel_dilation", "use_bias", "param_dtype", own)
    fixed = {"kernel_size": taps, **{name: getattr(conv, name) for name in kept}}
    refused = (*fixed, "feature_group_count", "predictor", "hidden_features")
    refuse_options("from_conv", options, refused, "keep the convolution's output")
    return {"dtype": conv.dtype, "precision": conv.precision, **fixed, **options}


def conv_arguments(conv: Any, flax_conv: Any, options: Arguments) -> Arguments:
    """The arguments of the layer that replaces `conv`, an instance of `flax_conv`."""
    arguments = kept_arguments(conv, flax_conv, options, "feature_group_count")
    if any(step != 1 for step in jax.tree.leaves(conv.input_dilation)):
        raise ValueError(
            f"conv has input_dilation={conv.input_dilation}, but DeformConv cannot be transposed. "
            "Upsample first, then convolve."
        )
    taps = _arguments.kernel_taps(arguments["kernel_size"])
    return arguments | _kept_padding(conv, taps, options)


def _kept_padding(conv: Any, taps: tuple[int, ...], options: Arguments) -> Arguments:
    """The padding and the border with which zero offsets read what `conv` reads."""
    padding, rule = conv.padding, "zeros"
    steps = 1 if conv.kernel_dilation is None else conv.kernel_dilation
    dilation = _arguments.per_axis("kernel_dilation", steps, len(taps))
    if isinstance(padding, str) and padding in _FLAX_PADDING_RULES:
        # Unlike "SAME", Flax pads these by the same amounts at every stride.
        reaches = [(count - 1) * step for count, step in zip(taps, dilation, strict=True)]
        rule = _FLAX_PADDING_RULES[padding]
        padding = tuple((n // 2, n - n // 2) for n in reaches)
    border = options.get("border", rule)
    margins = _arguments.make_window(taps, taps, 1, padding, dilation).padding
    for given, margin in zip(_arguments.border_rules(border, len(taps)), margins, strict=True):
        if max(margin) > 0 and ("zeros" if given in ZERO_BORDERS else given) != rule:
            raise ValueError(
                f"border is {border!r}, but conv, with padding={conv.padding!r}, extends its input "
                f"by the rule {rule!r}: its output would change."
            )
    return {"padding": padding, "border": border}
