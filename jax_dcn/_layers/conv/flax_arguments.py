"""The arguments of Flax's convolutions that the operators lack."""

from typing import Any

import jax
from jax import lax

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers.common import Arguments
from jax_dcn._layers.options import ConvOptions

_OWN_PRODUCT = "samples and multiplies in one operator, which no convolution can replace"
# Why a layer takes each of these only at its default, and what to do instead.
_REASONS = {
    "input_dilation": "cannot spread its input out. Use DeformConvTranspose, or upsample first",
    "mask": (
        "moves its taps, so masking some would not hide any pixel. To fix weights at zero, mask "
        "the kernel's updates. For the mask that weights the samples, see modulation"
    ),
    "preferred_element_type": "sums in float32 or better, and returns dtype. Pass dtype instead",
    "promote_dtype": "chooses its dtypes so that positions stay exact. Pass dtype instead",
    "conv_general_dilated": _OWN_PRODUCT,
    "conv_general_dilated_cls": _OWN_PRODUCT,
}
_PADDING_RULES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def _is_default(name: str, value: Any) -> bool:
    if name == "input_dilation":
        return all(step == 1 for step in jax.tree.leaves(value))
    is_flaxs = getattr(value, "__module__", None) in ("flax.nnx.nn.dtypes", "flax.linen.dtypes")
    return value is None or value is lax.conv_general_dilated or is_flaxs


def refuse_unsupported(layer: Any, subject: str) -> None:
    """Raises if `layer`, which is ours or Flax's, sets an argument that ours cannot honour."""
    for name, reason in _REASONS.items():
        if not _is_default(name, getattr(layer, name, None)):
            raise ValueError(f"{subject} sets {name}, but a deformable convolution {reason}.")


def translated_padding(layer: Any, taps: tuple[int, ...]) -> Arguments:
    """The padding and the border that stand for `"CIRCULAR"`, `"REFLECT"` or `"CAUSAL"`."""
    mode = layer.padding
    if not isinstance(mode, str) or mode not in (*_PADDING_RULES, "CAUSAL"):
        return {}
    steps = 1 if layer.kernel_dilation is None else layer.kernel_dilation
    dilation = _arguments.per_axis("kernel_dilation", steps, len(taps))
    reaches = [(count - 1) * step for count, step in zip(taps, dilation, strict=True)]
    if mode != "CAUSAL":
        # Unlike "SAME", Flax pads these by the same amounts at every stride.
        pairs = tuple((n // 2, n - n // 2) for n in reaches)
        return {"padding": pairs, "border": _PADDING_RULES[mode]}
    if len(taps) != 1:
        raise ValueError(
            f"padding is 'CAUSAL', which needs a 1D kernel, but kernel_size is {taps}."
        )
    return {"padding": ((reaches[0], 0),)}


def adopt_padding(layer: ConvOptions) -> None:
    """Replaces a new layer's Flax padding mode by the arguments that the operators take."""
    translated = translated_padding(layer, _arguments.kernel_taps(layer.kernel_size))
    rule = translated.get("border")
    rules = set(_arguments.border_rules(layer.border, len(layer.kernel_size)))
    if rule and layer.border != "zeros" and rules != {rule}:
        raise ValueError(
            f"padding is {layer.padding!r}, which means border={rule!r}, but border is "
            f"{layer.border!r}. Leave border out, or pass padding='SAME'."
        )
    for name, value in translated.items():
        setattr(layer, name, value)
