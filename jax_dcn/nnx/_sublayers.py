"""Builds and calls described sublayers in NNX."""

import functools
import inspect
from typing import Any

import jax
from flax import nnx

from jax_dcn._core.mesh import explicit_mesh
from jax_dcn._layers import half
from jax_dcn._layers.options import Function
from jax_dcn._layers.shardings import whole
from jax_dcn._layers.sublayers import (
    Layers,
    Sublayer,
    Sublayers,
    apply_stack,
    call,
    for_flax,
)

# These arguments decide what a Flax layer computes from its weights.
_DECISIVE = {
    *("strides", "padding", "input_dilation", "kernel_dilation", "feature_group_count"),
    *("mask", "dot_general", "conv_general_dilated", "promote_dtype", "preferred_element_type"),
    *("epsilon", "use_bias"),
}


class _Stack(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs, **sublayers: Sublayer) -> None:
        self.names = tuple(sublayers)
        build_all(self, sublayers, rngs)

    def __call__(self, source: jax.Array) -> jax.Array:
        return apply_stack([getattr(self, name) for name in self.names], source)


# For each kind of sublayer, its class and how many of (inputs, outputs) that takes.
_CLASSES: dict[str, tuple[Any, int]] = {
    "dense": (nnx.Linear, 2),
    "conv": (nnx.Conv, 2),
    "layer_norm": (nnx.LayerNorm, 1),
    "batch_norm": (nnx.BatchNorm, 1),
    "stack": (_Stack, 0),
}


def build(sublayer: Sublayer, rngs: nnx.Rngs) -> Any:
    make, count = _CLASSES[sublayer.kind]
    return make(*(sublayer.inputs, sublayer.outputs)[:count], **sublayer.arguments, rngs=rngs)


def build_all(owner: nnx.Module, sublayers: Sublayers, rngs: nnx.Rngs) -> None:
    for name, sublayer in sublayers.items():
        setattr(owner, name, build(sublayer, rngs))


def is_plain(layer: Any, sublayer: Sublayer) -> bool:
    """Whether `layer` still computes what `sublayer` describes. Users may replace or wrap it."""
    make, arguments = _CLASSES[sublayer.kind][0], sublayer.arguments
    if type(layer) is not make:
        return False
    if make is _Stack:
        return all(is_plain(getattr(layer, name), part) for name, part in arguments.items())
    defaults = _defaults(sublayer.kind).items()
    pairs = [(getattr(layer, name), arguments.get(name, default)) for name, default in defaults]
    return all(not hasattr(found, "ndim") and found == expected for found, expected in pairs)


@functools.cache
def _defaults(kind: str) -> dict[str, Any]:
    parameters = inspect.signature(_CLASSES[kind][0].__init__).parameters
    return {name: parameters[name].default for name in _DECISIVE & set(parameters)}


def as_function(owner: nnx.Module, name: str, sublayer: Sublayer) -> Function:
    compute = functools.partial(_compute, getattr(owner, name), sublayer)
    return functools.partial(call, name, sublayer, compute)


def as_functions(owner: nnx.Module, sublayers: Sublayers) -> Layers:
    return {name: as_function(owner, name, sublayer) for name, sublayer in sublayers.items()}


def _compute(layer: Any, sublayer: Sublayer, source: jax.Array) -> jax.Array:
    if sublayer.kind == "stack" and type(layer) is _Stack:
        return apply_stack(as_functions(layer, sublayer.arguments).values(), source)
    layer = _gathered(layer)
    has_kernel = sublayer.kind in ("dense", "conv") and is_plain(layer, sublayer)
    if has_kernel and half.applies(sublayer, layer.dtype, layer.kernel.dtype, source):
        bias = None if layer.bias is None else layer.bias[...]
        return half.apply(sublayer, layer, layer.kernel[...], bias, source)
    return layer(for_flax(sublayer, source))


def _gathered(layer: Any) -> Any:
    """A copy of `layer` with whole weights, which shares the state that a call may update."""
    if not isinstance(layer, nnx.Module):
        return layer
    is_frozen = getattr(layer, "use_running_average", False)
    graph, weights, *rest = nnx.split(layer, (nnx.Param, is_frozen and nnx.BatchStat), ...)
    if explicit_mesh(weights) is None:
        return layer
    return nnx.merge(graph, jax.tree.map(whole, weights), *rest)
