"""Builds and calls described sublayers in NNX."""

import functools
from typing import Any

import jax
from flax import nnx

from jax_dcn._layers.sublayers import (
    HOOKS,
    Layers,
    Sublayer,
    Sublayers,
    apply_stack,
    call,
    changed_arguments,
)

# Together with `HOOKS`, these arguments decide what a Flax layer computes from its weights.
_GEOMETRY = ("strides", "padding", "kernel_dilation", "feature_group_count", "epsilon")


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
    return not changed_arguments(layer, make, (*HOOKS, *_GEOMETRY, "use_bias"), arguments)


def as_functions(owner: nnx.Module, sublayers: Sublayers) -> Layers:
    return {
        name: functools.partial(call, name, sublayer, getattr(owner, name))
        for name, sublayer in sublayers.items()
    }
