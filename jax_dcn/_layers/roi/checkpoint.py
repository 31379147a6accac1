"""MMCV's `DeformRoIPoolPack` and `ModulatedDeformRoIPoolPack`, to and from their checkpoints."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_dcn._checks.arguments import integer, per_axis
from jax_dcn._layers import state as torch_state
from jax_dcn._layers.common import Arguments, Params, options_among, refuse_options
from jax_dcn._layers.options import PoolOptions
from jax_dcn._layers.roi import forward
from jax_dcn._layers.roi.forward import MASK_LAYERS, OFFSET_LAYERS
from jax_dcn._layers.state import Checkpoint, Loaded, Written, weights_and_biases

_STEMS = {
    name: f"{sequence}.{2 * index}."
    for sequence, names in (("offset_fc", OFFSET_LAYERS), ("mask_fc", MASK_LAYERS))
    for index, name in enumerate(names)
}


def _reordered(params: Mapping[str, Any], layer: PoolOptions, saving: bool) -> Params:
    """Converts the dense layers' weights between MMCV's order and ours.

    MMCV flattens its input as (C, H, W) and its offsets as ([x, y], H, W). We put the bins first.
    """
    bins = math.prod(layer.output_size)
    inputs = np.arange(layer.features * bins).reshape(-1, bins).T.ravel()
    outputs = np.arange(2 * bins).reshape(2, bins)[::-1].T.ravel()
    if saving:
        inputs, outputs = np.argsort(inputs), np.argsort(outputs)
    result = {name: jax.tree.map(np.asarray, dict(module)) for name, module in params.items()}
    for name in {OFFSET_LAYERS[0], MASK_LAYERS[0]} & set(result):
        result[name]["kernel"] = result[name]["kernel"][inputs]
    result["offset_head"] = jax.tree.map(lambda leaf: leaf[..., outputs], result["offset_head"])
    return result


def load(checkpoint: Checkpoint, options: Arguments) -> Loaded:
    fixed = ("features", "hidden_features", "modulated", "aligned")
    refuse_options("from_torch", options, fixed, "follow the checkpoint")
    modulated = any(name.startswith("mask_fc.") for name in checkpoint.names())
    stems = {name: _STEMS[name] for name in OFFSET_LAYERS + MASK_LAYERS * modulated}
    checkpoint.expect("DeformRoIPool", weights_and_biases(stems.values()))
    params = {name: checkpoint.module(stem, 2) for name, stem in stems.items()}
    size, ratio = per_axis("output_size", options["output_size"], 2), options["sampling_ratio"]
    if ratio is not None and integer("sampling_ratio", ratio, None) < 1:
        ratio = None  # MMCV's configurations ask for adaptive sampling this way.
    inputs, width = params[OFFSET_LAYERS[0]]["kernel"].shape
    found = (max(inputs // math.prod(size), 1), width, modulated, True)
    arguments = options | {"output_size": size, "sampling_ratio": ratio}
    arguments |= dict(zip(fixed, found, strict=True))
    layer = options_among(PoolOptions, arguments)
    forward.check(layer)
    told, cure = f"output_size={size}", "Check output_size."
    checkpoint.check_shapes(params, stems, forward.sublayers(layer), told, cure)
    return Loaded(arguments, _reordered(params, layer, saving=False))


def save(layer: PoolOptions, params: Mapping[str, Any], prefix: str) -> Written:
    if len(layer.output_size) != 2 or not layer.aligned:
        raise ValueError(
            f"This layer has output_size={layer.output_size} and aligned={layer.aligned}, "
            "but MMCV's packs are 2D and aligned."
        )
    torch_state.expect_params(params, forward.sublayers(layer))
    return torch_state.write_modules(prefix, _STEMS, _reordered(params, layer, saving=True))
