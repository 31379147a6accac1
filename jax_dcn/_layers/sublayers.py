"""Describes the Flax layers inside a layer, so that NNX and Linen build the same ones."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_dcn._layers.common import Arguments, in_mixed_precision, widened
from jax_dcn._layers.options import Function, Options

# The built sublayers, as functions of an array.
Layers = Mapping[str, Any]

# The arguments by which a Flax layer can be made to compute something else from its weights.
HOOKS = (
    "mask",
    "dot_general",
    "conv_general_dilated",
    "conv_general_dilated_cls",
    "promote_dtype",
    "preferred_element_type",
)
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
    if sublayer.head_of is None:
        return built(source)
    outputs = in_mixed_precision(built, widened(sublayer.head_of, source))
    if outputs.shape != (*source.shape[:-1], sublayer.outputs):
        raise ValueError(
            f"{name} returned the shape {outputs.shape} for an input of {source.shape}; "
            f"expected {sublayer.outputs} outputs on the last axis."
        )
    return widened(sublayer.head_of, outputs)


def apply_stack(layers: Iterable[Function], source: jax.Array) -> jax.Array:
    """Puts a leaky ReLU between `layers`. The last computes in the dtype of `source`, or better."""
    *hidden, last = layers
    features = source
    for layer in hidden:
        features = jax.nn.leaky_relu(layer(features), _STACK_SLOPE)
    return last(features.astype(jnp.promote_types(features.dtype, source.dtype)))


def changed_arguments(
    layer: Any, flax_class: Any, names: Iterable[str], given: Mapping[str, Any] | None = None
) -> list[str]:
    """Those of `names` in which `layer` differs from `given`, or else from Flax's default."""
    parameters = inspect.signature(flax_class.__init__).parameters
    expected = {name: parameter.default for name, parameter in parameters.items()} | {
        **(given or {})
    }
    found = {name: getattr(layer, name) for name in names if name in parameters}
    return [n for n, value in found.items() if hasattr(value, "ndim") or value != expected[n]]
