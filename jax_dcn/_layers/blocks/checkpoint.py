"""InternImage's DCNv3 and FlashInternImage's DCNv4, to and from their checkpoints."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import state as torch_state
from jax_dcn._layers import window
from jax_dcn._layers.blocks import forward
from jax_dcn._layers.common import (
    Arguments,
    Params,
    check_exportable,
    options_among,
    refuse_options,
)
from jax_dcn._layers.options import AnyBlock, V3Options, V4Options
from jax_dcn._layers.state import Checkpoint, Loaded, Written, weights_and_biases

_BATCH_NORM = "dw_conv.1.0."
_STATISTICS = {"mean": _BATCH_NORM + "running_mean", "var": _BATCH_NORM + "running_var"}
# PyTorch counts the batches that a norm has seen, but a norm with a momentum never reads the count.
_BATCH_COUNT = _BATCH_NORM + "num_batches_tracked"
_V4_ALIGNMENT = 8
# The original asserts that a group's channels are a multiple of this.
_V4_GROUP_WIDTH = 16


def _stems(names: Iterable[str], norm: str = "layer") -> dict[str, str]:
    """The prefix of each sublayer's keys in the original's checkpoint."""
    renamed = {
        "center_gate": "center_feature_scale_proj_",
        "dw_conv": "dw_conv.0.",
        "dw_norm": _BATCH_NORM if norm == "batch" else "dw_conv.1.1.",
    }
    return {name: renamed.get(name, f"{name}.") for name in names}


def _v4_width(outputs: int) -> int:
    return math.ceil(outputs / _V4_ALIGNMENT) * _V4_ALIGNMENT


def _present(checkpoint: Checkpoint, *names: str) -> tuple[str, ...]:
    """All of `names` if the checkpoint has a part of any of these modules, else none."""
    parts = weights_and_biases(_stems(names).values())
    return names if any(part in checkpoint for part in parts) else ()


def _read(
    checkpoint: Checkpoint, stems: dict[str, str], owner: str, other: str, optional: Sequence[str]
) -> Params:
    names = [name for name in weights_and_biases(stems.values()) if name not in optional]
    cure = "Its keys fit the other of DCNv3 and DCNv4." if other in checkpoint else ""
    checkpoint.expect(owner, names, optional, cure)
    axes = {"dw_norm": (1,), "dw_conv": (3, 4, 5), "offset_mask_dw": (3, 4, 5)}
    return {name: checkpoint.module(stem, *axes.get(name, (2,))) for name, stem in stems.items()}


def _arguments_of(
    checkpoint: Checkpoint,
    params: Params,
    options: Arguments,
    head: str,
    widths: Callable[[int], Collection[int]],
    usual_group_width: int = 1,
) -> Arguments:
    """Reads the groups from `head`, whose number of outputs is one of `widths(G * P)`."""
    fixed = ("dw_kernel_size", "center_feature_scale", "output_bias", "without_pointwise", "norm")
    refuse_options("from_torch", options, ("features", *fixed), "follow the checkpoint")
    features, channels = params[head]["kernel"].shape
    taps = _arguments.kernel_taps(options["kernel_size"])
    readings = [
        {"offset_groups": groups, "remove_center": remove_center}
        for groups in torch_state.divisors(features)
        for remove_center in (False, True)
        if channels in widths(groups * (math.prod(taps) - remove_center))
    ]

    def is_usual(reading: Arguments) -> bool:
        if "center_gate" in params:
            return reading["offset_groups"] == len(params["center_gate"]["bias"])
        return features // reading["offset_groups"] % usual_group_width == 0

    found = f"The checkpoint's {checkpoint.key(head)} has {channels} outputs"
    rule = f"a size that fits kernel_size={taps} and groups that divide {features} features"
    depthwise = params.get("dw_conv", params.get("offset_mask_dw"))
    return {
        "features": features,
        **options,
        **torch_state.only_reading(readings, options, found, rule, is_usual),
        "dw_kernel_size": depthwise and depthwise["kernel"].shape[:-2],
        "center_feature_scale": "center_gate" in params,
    }


def load_batch_stats(checkpoint: Checkpoint) -> Params:
    # The other keys are the parameters', which `from_torch` accounts for.
    names = [_BATCH_NORM + "weight", *_STATISTICS.values()]
    checkpoint.expect("a batch norm", names, checkpoint.names())
    shape = checkpoint.array(_BATCH_NORM + "weight").shape
    statistics = {ours: checkpoint.array(name) for ours, name in _STATISTICS.items()}
    for ours, name in _STATISTICS.items():
        if statistics[ours].shape != shape:
            raise ValueError(
                f"{checkpoint.key(name)} has shape {statistics[ours].shape}; expected {shape}, "
                "like the norm's weight."
            )
    return {"dw_norm": statistics}


def _check_shapes(
    checkpoint: Checkpoint, params: Params, stems: dict[str, str], layer: AnyBlock
) -> None:
    block = f"kernel_size={window.taps(layer)} and offset_groups={layer.offset_groups}"
    cure = "Take both from the model's configuration."
    checkpoint.check_shapes(params, stems, forward.sublayers(layer), block, cure)


def load_v3(checkpoint: Checkpoint, options: Arguments) -> Loaded:
    norm = "batch" if any(name.startswith(_BATCH_NORM) for name in checkpoint.names()) else "layer"
    names = ("input_proj", "offset", "mask", "output_proj", "dw_conv", "dw_norm")
    stems = _stems((*names, *_present(checkpoint, "center_gate")), norm)
    params = _read(
        checkpoint, stems, "DCNv3", "offset_mask.weight", (*_STATISTICS.values(), _BATCH_COUNT)
    )
    arguments = _arguments_of(checkpoint, params, options, "mask", lambda n: [n])
    layer = options_among(V3Options, arguments)
    forward.check(layer)
    _check_shapes(checkpoint, params, stems, layer)
    if norm == "layer":
        return Loaded(arguments, params)
    arguments = {"use_running_average": True, **arguments, "norm": norm}
    return Loaded(arguments, params, load_batch_stats(checkpoint))


def load_v4(checkpoint: Checkpoint, options: Arguments) -> Loaded:
    names = ["offset_mask"]
    for optional in (["center_gate"], ["offset_mask_dw"], ["value_proj", "output_proj"]):
        names += _present(checkpoint, *optional)
    params = _read(checkpoint, _stems(names), "DCNv4", "input_proj.weight", ["output_proj.bias"])
    taps = _arguments.kernel_taps(options["kernel_size"])
    per_point = len(taps) + 1

    def widths(points: int) -> tuple[int, int]:
        return points * per_point, _v4_width(points * per_point)

    arguments = _arguments_of(checkpoint, params, options, "offset_mask", widths, _V4_GROUP_WIDTH)
    arguments["without_pointwise"] = "value_proj" not in params
    arguments["output_bias"] = "output_proj" not in params or "bias" in params["output_proj"]
    layer = options_among(V4Options, arguments)
    forward.check(layer)
    used = forward.sublayers(layer)["offset_mask"].outputs
    params["offset_mask"] = jax.tree.map(lambda leaf: leaf[..., :used], params["offset_mask"])
    _check_shapes(checkpoint, params, _stems(names), layer)
    return Loaded(arguments, params)


def _write(layer: AnyBlock, params: Mapping[str, Any], prefix: str, norm: str = "layer") -> Written:
    check_exportable(layer.border)
    torch_state.expect_params(params, forward.sublayers(layer))
    return torch_state.write_modules(prefix, _stems(params, norm), params)


def save_v3(
    layer: V3Options, params: Mapping[str, Any], batch_stats: Mapping[str, Any], prefix: str
) -> Written:
    state = _write(layer, params, prefix, layer.norm)
    if layer.norm == "batch":
        if "dw_norm" not in batch_stats:
            raise ValueError(
                "This block has a batch norm: pass its own entry of variables['batch_stats'] as "
                "batch_stats."
            )
        for ours, name in _STATISTICS.items():
            value = batch_stats["dw_norm"][ours]
            state[torch_state.key(prefix, name)] = torch_state.write_array(value)
        state[torch_state.key(prefix, _BATCH_COUNT)] = np.zeros((), np.int64)
    return state


def save_v4(
    layer: V4Options,
    params: Mapping[str, Any],
    prefix: str,
    padded: bool,
    allow_ambiguous: bool,
) -> Written:
    state = _write(layer, params, prefix)
    if padded:
        for name in weights_and_biases([torch_state.key(prefix, "offset_mask.")]):
            array = state[name]
            rows = (0, _v4_width(len(array)) - len(array))
            state[name] = np.pad(array, [rows] + [(0, 0)] * (array.ndim - 1))
    if not allow_ambiguous:
        written, options = Checkpoint(state, prefix), {"kernel_size": window.taps(layer)}
        names = ("offset_groups", "remove_center")
        torch_state.check_reads_back(lambda: load_v4(written, options), layer, names)
    return state
