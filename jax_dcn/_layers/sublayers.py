"""Describes the Flax layers inside a layer, so that NNX and Linen build the same ones."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax

from jax_dcn._layers.common import Arguments, in_mixed_precision, widened
from jax_dcn._layers.options import Function, Options
from jax_dcn._layers.shardings import whole_from

# The built sublayers, as functions of an array.
Layers = Mapping[str, Function]

_STACK_SLOPE = 0.1


class Sublayer(NamedTuple):
    """The description of one Flax layer inside ours.

    The kind "stack" is several layers in turn, whose descriptions are its `arguments`. A *head* is
    the last layer of a predictor, and `head_of` is the layer for which it predicts.
    """

    kind: Literal["dense", "conv", "layer_norm", "batch_norm", "stack"]
    inputs: int
    outputs: int
    arguments: Arguments
    head_of: Options | None = None

    @property
    def shapes(self) -> dict[str, Any]:
        """The shapes of its parameters, in their tree."""
        if self.kind == "stack":
            return {name: part.shapes for name, part in self.arguments.items()}
        bias = {"bias": (self.outputs,)} if self.arguments.get("use_bias", True) else {}
        if self.kind.endswith("norm"):
            return {"scale": (self.outputs,), **bias}
        rows = self.inputs // self.arguments.get("feature_group_count", 1)
        return {"kernel": (*self.arguments.get("kernel_size", ()), rows, self.outputs), **bias}


Sublayers = dict[str, Sublayer]


def call(name: str, sublayer: Sublayer, built: Function, source: jax.Array) -> jax.Array:
    """Calls the layer that was built from `sublayer`, or whatever a user has put in its place."""
    source = whole_from(-1, source)
    if sublayer.head_of is None:
        return built(source)
    outputs = in_mixed_precision(built, source)
    if sublayer.kind == "dense" and outputs.shape != (*source.shape[:-1], sublayer.outputs):
        raise ValueError(
            f"{name} returned the shape {outputs.shape} for an input of {source.shape}; "
            f"expected {sublayer.outputs} outputs on the last axis."
        )
    return widened(sublayer.head_of, outputs)


def for_flax(sublayer: Sublayer, source: jax.Array) -> jax.Array:
    """The input with which Flax computes a head in float32 or better, and other layers as usual."""
    return source if sublayer.head_of is None else widened(sublayer.head_of, source)


def apply_stack(layers: Iterable[Function], source: jax.Array) -> jax.Array:
    """Puts a leaky ReLU between `layers`."""
    *hidden, last = layers
    for layer in hidden:
        source = jax.nn.leaky_relu(layer(source), _STACK_SLOPE)
    return last(source)
