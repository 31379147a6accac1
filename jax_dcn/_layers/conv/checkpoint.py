"""`DeformConv` to and from each style of PyTorch checkpoint."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import state as torch_state
from jax_dcn._layers import window
from jax_dcn._layers.common import Arguments, Params, check_exportable, refuse_options
from jax_dcn._layers.conv.forward import default_predictor
from jax_dcn._layers.conv.predictor import offset_channels, stack_names
from jax_dcn._layers.options import ConvOptions
from jax_dcn._layers.state import Checkpoint, Loaded, Written, weights_and_biases


class _Style(NamedTuple):
    conv: str
    # The names that the predictor's last layer may have in a checkpoint. Each entry lists the
    # convolutions that make up that layer, in the order of their output channels.
    heads: tuple[tuple[str, ...], ...]
    modulations: tuple[str | None, ...]
    border: str
    # The predictor's convolutions before its last layer. They read a context, not the input.
    hidden: tuple[str, ...] = ()
    dilates_predictor: bool = True
    max_offset: float | None = None
    offset_clip: float | None = None

    def names(self, head: tuple[str, ...]) -> list[str]:
        return [self.conv + "weight", *weights_and_biases((*self.hidden, *head))]

    def head_in(self, checkpoint: Checkpoint) -> tuple[str, ...] | None:
        whole = (head for head in self.heads if all(n in checkpoint for n in self.names(head)))
        return next(whole, None)

    def fits(self, checkpoint: Checkpoint) -> bool:
        head = self.head_in(checkpoint)
        return head is not None and not checkpoint.unread([*self.names(head), self.conv + "bias"])


_STYLES = {
    "mmcv": _Style("", (("conv_offset.",), ("_offset.",)), ("sigmoid", None), "open"),
    "detectron2": _Style("", (("_offset.",),), ("sigmoid", None), "open"),
    "dcnv2": _Style("", (("conv_offset_mask.",),), ("sigmoid",), "open", dilates_predictor=False),
    "birefnet": _Style(
        "regular_conv.", (("offset_conv.", "modulator_conv."),), ("2sigmoid",), "zeros"
    ),
    "aliked": _Style(
        "regular_conv.", (("offset_conv.",),), ("sigmoid", None), "zeros", offset_clip=0.25
    ),
    "basicvsr++": _Style(
        "",
        (("conv_offset.6.",),),
        ("sigmoid",),
        "open",
        hidden=("conv_offset.0.", "conv_offset.2.", "conv_offset.4."),
        dilates_predictor=False,
        max_offset=10,
    ),
    # BasicSR's modules have the keys of MMCV's and MMagic's, but call torchvision's operator.
    "basicsr_edvr": _Style("", (("conv_offset.",),), ("sigmoid",), "zeros"),
}
_STYLES["basicsr_basicvsr++"] = _STYLES["basicvsr++"]._replace(border="zeros")
_SIGMOID_GAINS = {"sigmoid": 1, "2sigmoid": 2}


def _style(name: str, taps: tuple[int, ...] = (), dilation: Any = 1) -> _Style:
    _arguments.one_of("style", name, _STYLES)
    steps = _arguments.per_axis("kernel_dilation", dilation, len(taps))
    dilated = any(step > 1 < count for step, count in zip(steps, taps, strict=True))
    if dilated and not _STYLES[name].dilates_predictor:
        raise ValueError(
            f"kernel_dilation is {dilation}, but style {name!r} does not dilate its predictor, "
            "and this layer does. Only a dilation of 1 means the same in both."
        )
    return _STYLES[name]


def _find_head(checkpoint: Checkpoint, name: str) -> tuple[str, ...]:
    style, cure = _style(name), ""
    head = style.head_in(checkpoint)
    others = [other for other in _STYLES if _STYLES[other].fits(checkpoint)]
    if not head:
        others = others or [other for other in _STYLES if _STYLES[other].head_in(checkpoint)]
    if others:
        cure = f"Its keys fit style {' or '.join(map(repr, others))}."
    elif not head and "weight" in checkpoint and not any("offset" in n for n in checkpoint.names()):
        cure = (
            "It has a weight but no predictor. If it is a plain convolution, copy it into a Flax "
            "Conv and use DeformConv.from_conv. If its offsets come from elsewhere, use "
            "jax_dcn.compat."
        )
    head = head or style.heads[0]
    checkpoint.expect(f"style {name!r}", style.names(head), [style.conv + "bias"], cure)
    return head


def _read(checkpoint: Checkpoint, name: str) -> tuple[Params, list[Params]]:
    """The layer's own parameters, and those of each of its predictor's layers."""
    style, head = _style(name), _find_head(checkpoint, name)
    modules = {s: checkpoint.module(s, 3, 4, 5) for s in (style.conv, *style.hidden, *head)}
    kernels = {stem: module["kernel"].shape for stem, module in modules.items()}
    shapes = {checkpoint.key(s + "weight"): torch_state.torch_shape(kernels[s]) for s in kernels}
    taps = kernels[style.conv][:-2]
    if any(shape[:-2] != taps for shape in kernels.values()):
        raise ValueError(
            f"The weights have shapes {shapes}; expected PyTorch's (out, in, *taps), with the same "
            "taps in the layer and its predictor."
        )
    links = itertools.pairwise(kernels[stem] for stem in (*style.hidden, head[0]))
    if any(a[-1] != b[-2] for a, b in links) or len({kernels[stem][-2] for stem in head}) > 1:
        raise ValueError(
            f"The weights have shapes {shapes}; expected PyTorch's (out, in, *taps), with each "
            "convolution of the predictor reading as many channels as reach it."
        )
    if len(head) == 2 and kernels[head[0]][-1] != len(taps) * kernels[head[1]][-1]:
        raise ValueError(
            f"The weights have shapes {shapes}; style {name!r} expects {len(taps)} offset "
            "channels for each modulator channel."
        )
    joined = {
        leaf: np.concatenate([modules[stem][leaf] for stem in head], axis=-1)
        for leaf in ("kernel", "bias")
    }
    return modules[style.conv], [*(modules[stem] for stem in style.hidden), joined]


def load(checkpoint: Checkpoint, name: str, options: Arguments) -> Loaded:
    """Reads a layer in the style `name`. Its numbers of channels have NNX's argument names."""
    sizes = ("in_features", "out_features", "context_features", "hidden_features", "kernel_size")
    fixed = (*sizes, "use_bias", "predictor")
    refuse_options("from_torch", options, fixed, "follow the checkpoint")
    params, stack = _read(checkpoint, name)
    *hidden, head = stack
    params["predictor"] = dict(zip(stack_names(hidden), stack, strict=True)) if hidden else head
    *taps, group_width, out_features = params["kernel"].shape
    context_features, channels = stack[0]["kernel"].shape[-2], head["kernel"].shape[-1]
    style = _style(name, tuple(taps), options["kernel_dilation"])

    if hidden:
        options = {"feature_group_count": 1, **options}
    if "feature_group_count" not in options and context_features % group_width:
        raise ValueError(
            f"The predictor reads {context_features} channels, which is no multiple of the "
            f"weight's {group_width}. If it reads a context, pass feature_group_count."
        )
    groups = options.get("feature_group_count", context_features // group_width)
    in_features = _arguments.integer("feature_group_count", groups) * group_width

    rank, count = len(taps), math.prod(taps)

    def readings(modulations: tuple[str | None, ...]) -> list[Arguments]:
        return [
            {"offset_groups": offset_groups, "modulation": modulation}
            for offset_groups in torch_state.divisors(in_features)
            for modulation in modulations
            if channels == offset_groups * count * (rank + (modulation is not None))
        ]

    widths = " or ".join(f"{rank + (m is not None)}*G*{count}" for m in style.modulations)
    rule = f"{widths} in style {name!r}, with G offset groups that divide {in_features} channels"
    if None not in style.modulations and readings((None,)):
        rule += ". That size fits DCNv1, which styles 'mmcv' and 'detectron2' have"
    found = f"The predictor under {checkpoint.prefix!r} has {channels} output channels"
    arguments = {
        "in_features": in_features,
        "out_features": out_features,
        "context_features": None if context_features == in_features else context_features,
        "kernel_size": tuple(taps),
        "feature_group_count": groups,
        "use_bias": "bias" in params,
        "border": style.border,
        "max_offset": style.max_offset,
        "offset_clip": style.offset_clip,
        "hidden_features": tuple(len(module["bias"]) for module in hidden),
        **options,
        **torch_state.only_reading(readings(style.modulations), options, found, rule),
    }
    return Loaded(arguments, params)


def _check_holds(name: str, layer: ConvOptions) -> None:
    """Refuses a layer that the original module would compute differently."""
    style = _STYLES[name]
    check_exportable(layer.border)
    if len(layer.hidden_features) != len(style.hidden):
        raise ValueError(
            f"hidden_features is {layer.hidden_features}, but the predictor of style {name!r} "
            f"has {len(style.hidden)} hidden layers."
        )
    # A style with a bound takes its size as an argument, so any will do.
    if (layer.max_offset is None) != (style.max_offset is None):
        has = "has no such bound" if style.max_offset is None else "always has that bound"
        raise ValueError(f"max_offset is {layer.max_offset}, but style {name!r} {has}.")
    if layer.offset_clip != style.offset_clip:
        raise ValueError(
            f"offset_clip is {layer.offset_clip}, but in style {name!r} it is {style.offset_clip}."
        )
    if layer.modulation not in (*_SIGMOID_GAINS, *style.modulations):
        raise ValueError(
            f"modulation is {layer.modulation!r}, but style {name!r} has only "
            f"{' or '.join(map(repr, style.modulations))}."
        )


def save(
    layer: ConvOptions,
    params: Mapping[str, Any],
    prefix: str,
    name: str,
    allow_ambiguous: bool,
    has_default_predictor: bool,
) -> Written:
    style = _style(name, window.taps(layer), window.dilation(layer))
    if not has_default_predictor:
        raise ValueError(f"Style {name!r} cannot hold a custom predictor.")
    _check_holds(name, layer)
    own = ("kernel", "bias") if layer.use_bias else ("kernel",)
    torch_state.expect_params(params, {"predictor": default_predictor(layer)}, own)
    stems = style.heads[0]
    if stems[0].startswith("_") and not prefix:
        raise ValueError(f"Style {name!r} names its predictor <prefix>_offset: pass a prefix.")
    state = torch_state.write_module(prefix, style.conv, params)
    if layer.modulation is not None:
        # The two sigmoids differ by a factor of 2, which the kernel absorbs exactly.
        ours, theirs = (_SIGMOID_GAINS[str(m)] for m in (layer.modulation, style.modulations[0]))
        state[torch_state.key(prefix, style.conv + "weight")] *= ours / theirs

    head = params["predictor"]
    if style.hidden:
        *hidden, head = (params["predictor"][part] for part in stack_names(style.hidden))
        for stem, module in zip(style.hidden, hidden, strict=True):
            state |= torch_state.write_module(prefix, stem, module)
    split = offset_channels(layer)
    parts = [slice(None)] if len(stems) == 1 else [slice(split), slice(split, None)]
    for stem, part in zip(stems, parts, strict=True):
        module = {leaf: np.asarray(array)[..., part] for leaf, array in head.items()}
        state |= torch_state.write_module(prefix, stem, module)
    if not allow_ambiguous:
        written, names = Checkpoint(state, prefix), ("feature_group_count", "offset_groups")
        options = {"kernel_dilation": window.dilation(layer)}
        torch_state.check_reads_back(lambda: load(written, name, options), layer, names)
    return state
