"""`DeformAttention` to and from the checkpoints of Deformable DETR and its descendants."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_dcn._checks import arguments as _arguments
from jax_dcn._layers import state as torch_state
from jax_dcn._layers.attention import forward
from jax_dcn._layers.attention.forward import PREDICTORS, PROJECTIONS, point_counts
from jax_dcn._layers.common import Arguments, check_exportable, options_among, refuse_options
from jax_dcn._layers.options import AttentionOptions
from jax_dcn._layers.state import Checkpoint, Loaded, Written, weights_and_biases


class _Style(NamedTuple):
    use_projections: bool
    # The buffer that holds, for each point, one over its level's count. A style without one has
    # equal counts, and no choice of scale or method.
    shares: str | None = None
    has_value_features: bool = False


_STYLES = {
    "deformable_detr": _Style(True),
    "rt_detr": _Style(True),
    "rt_detr_v2": _Style(True, "n_points_scale"),
    "rt_detr_v2_original": _Style(True, "num_points_scale"),
    "d_fine": _Style(False, "num_points_scale"),
    "mmcv": _Style(True, has_value_features=True),
}
_STEMS = {name: f"{name}." for name in (*PREDICTORS, *PROJECTIONS)}


def _shares(layer: AttentionOptions) -> np.ndarray:
    counts = point_counts(layer)
    return 1 / np.repeat(counts, counts)


def load(checkpoint: Checkpoint, options: Arguments) -> Loaded:
    fixed = ("features", "use_projections", "value_features")
    refuse_options("from_torch", options, fixed, "follow the checkpoint")
    projected = any(
        name in checkpoint for name in weights_and_biases(map(_STEMS.__getitem__, PROJECTIONS))
    )
    names = tuple(_STEMS) if projected else PREDICTORS
    buffers = [s.shares for s in _STYLES.values() if s.shares and s.shares in checkpoint][:1]
    checkpoint.expect("DeformAttention", weights_and_biases(_STEMS[n] for n in names), buffers)
    params = {name: checkpoint.module(_STEMS[name], 2) for name in names}
    features = len(params["sampling_offsets"]["kernel"])
    width = len(params["value_proj"]["bias"]) if projected else features
    found = (features, projected, None if width == features else width)
    arguments = options | dict(zip(fixed, found, strict=True))

    layer = options_among(AttentionOptions, arguments)
    forward.check(layer)
    told = f"num_heads={layer.num_heads} and points_per_level={point_counts(layer)}"
    cure = "Take both from the model's configuration."
    checkpoint.check_shapes(params, _STEMS, forward.sublayers(layer), told, cure)
    for buffer in buffers:
        stored, shares = checkpoint.array(buffer).astype(float), _shares(layer)
        # The tolerance is loose enough for a checkpoint in bfloat16.
        if stored.shape != shares.shape or not np.allclose(stored, shares, rtol=2**-7):
            raise ValueError(
                f"{checkpoint.key(buffer)} is {stored.round(3).tolist()}, one over the count of "
                f"each point's level, which does not fit {told}."
            )
    same_keys = (n for n in _holding(layer) if _STYLES[n].shares == next(iter(buffers), None))
    return Loaded({"checkpoint_style": next(same_keys, None), **arguments}, params)


def _obstacle(style: _Style, layer: AttentionOptions) -> str | None:
    """Why the original module would compute something else."""
    counts = point_counts(layer)
    fixed: Arguments = {"use_projections": style.use_projections}
    if not style.has_value_features and forward.value_width(layer) != layer.features:
        fixed["value_features"] = None
    if not style.shares:
        equal = counts[:1] * len(counts)
        fixed |= {"points_per_level": equal, "offset_scale": 0.5, "method": "default"}
    for name, expected in fixed.items():
        found = counts if name == "points_per_level" else getattr(layer, name)
        if found != expected:
            return f"{name} is {found!r}, where it needs {expected!r}"
    return None


def _holding(layer: AttentionOptions) -> list[str]:
    return [name for name, style in _STYLES.items() if not _obstacle(style, layer)]


def save(
    layer: AttentionOptions, params: Mapping[str, Any], prefix: str, name: str | None
) -> Written:
    # If no style holds the layer, it has `value_features`. Only MMCV's style takes that option, so
    # its error best says what else is in the way.
    name = name or layer.checkpoint_style or next(iter(_holding(layer)), "mmcv")
    _arguments.one_of("style", name, _STYLES)
    check_exportable(layer.border)
    style = _STYLES[name]
    if obstacle := _obstacle(style, layer):
        raise ValueError(f"Style {name!r} cannot hold this layer: {obstacle}.")
    torch_state.expect_params(params, forward.sublayers(layer))
    state = torch_state.write_modules(prefix, _STEMS, params)
    if style.shares:
        state[torch_state.key(prefix, style.shares)] = _shares(layer).astype(np.float32)
    return state
