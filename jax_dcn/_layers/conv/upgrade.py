"""Replaces a plain Flax convolution by a `DeformConv` that has its output."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import window
from jax_dcn._layers.common import Arguments, Params, refuse_options
from jax_dcn._layers.conv.flax_arguments import refuse_unsupported, translated_padding
from jax_dcn._layers.conv.placement import new_predictor
from jax_dcn._layers.conv.predictor import offset_channels, output_channels
from jax_dcn._layers.options import AnyConv
from jax_dcn._static.spec import ZERO_BORDERS


def kernel_gain(layer: AnyConv) -> int:
    """Makes up for the mask of a new predictor. With "identity", the logits start at 1 instead."""
    return {"sigmoid": 2, "softmax": math.prod(window.taps(layer))}.get(layer.modulation or "", 1)


def upgraded(layer: AnyConv, params: Mapping[str, Any], channels: int) -> Params:
    """Parameters that give the output of the plain convolution that has `params`.

    The leaves of `params` may be abstract, stacked along leading axes, or in Linen's boxes.
    """

    def copy(leaf: Any, gain: int = 1) -> Any:
        return leaf if isinstance(leaf, jax.ShapeDtypeStruct) else gain * jnp.copy(leaf)

    is_logit = np.arange(output_channels(layer)) >= offset_channels(layer)
    dtype = jax.dtypes.canonicalize_dtype(layer.param_dtype)
    bias = (is_logit & (layer.modulation == "identity")).astype(dtype)
    (kernel,) = jax.tree.leaves(params["kernel"])
    return jax.tree.map(copy, dict(params)) | {
        "kernel": jax.tree.map(lambda leaf: copy(leaf, kernel_gain(layer)), params["kernel"]),
        "predictor": new_predictor(kernel, len(layer.kernel_size), channels, bias),
    }


def check_kernel(found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found[-len(expected) :] != expected:
        raise ValueError(
            f"The convolution's kernel has shape {found}; expected {expected}, after any axes "
            "along which layers are stacked. If they are stacked along another axis, map from_conv "
            "over that axis with vmap."
        )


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
    refuse_unsupported(conv, "conv")
    taps = (conv.kernel_size,) if isinstance(conv.kernel_size, int) else conv.kernel_size
    kept = ("strides", "padding", "kernel_dilation", "use_bias", "param_dtype", own)
    fixed = {"kernel_size": taps, **{name: getattr(conv, name) for name in kept}}
    refused = (*fixed, "feature_group_count", "predictor", "hidden_features")
    refuse_options("from_conv", options, refused, "keep the convolution's output")
    return {"dtype": conv.dtype, "precision": conv.precision, **fixed, **options}


def conv_arguments(conv: Any, flax_conv: Any, options: Arguments) -> Arguments:
    """The arguments of the layer that replaces `conv`, an instance of `flax_conv`."""
    arguments = kept_arguments(conv, flax_conv, options, "feature_group_count")
    taps = _arguments.kernel_taps(arguments["kernel_size"])
    own = {"padding": conv.padding, "border": "zeros"} | translated_padding(conv, taps)
    border, rule = options.get("border", own["border"]), own["border"]
    mode = "SAME" if str(own["padding"]).upper() == "SAME_LOWER" else own["padding"]
    steps = 1 if conv.kernel_dilation is None else conv.kernel_dilation
    margins = _arguments.make_window(taps, taps, 1, mode, steps).padding
    for given, margin in zip(_arguments.border_rules(border, len(taps)), margins, strict=True):
        if max(margin) > 0 and ("zeros" if given in ZERO_BORDERS else given) != rule:
            raise ValueError(
                f"border is {border!r}, but conv, with padding={conv.padding!r}, extends its input "
                f"by the rule {rule!r}: its output would change."
            )
    return arguments | own | {"border": border}
