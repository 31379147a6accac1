"""What every layer needs from NNX."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_dcn._layers.common import Params, Sow, sequences_as_tuples
from jax_dcn._layers.state import Loaded
from jax_dcn._layers.sublayers import Sublayers
from jax_dcn.nnx._sublayers import is_plain

_Layer = TypeVar("_Layer", bound=nnx.Module)


def make_options_hashable(layer: Any) -> None:
    for name, value in sequences_as_tuples(layer).items():
        setattr(layer, name, nnx.static(value))


def forget_initialisers(layer: Any) -> None:
    """Two layers that differ only in how they were initialised must have the same graph."""
    layer.kernel_init = layer.bias_init = None


def sower(layer: nnx.Module) -> Sow:
    def sow(**arrays: jax.Array | None) -> None:
        for name, array in arrays.items():
            if array is not None:
                layer.sow(nnx.Intermediate, name, array)

    # `nnx.capture` sets this attribute. Without it, `sow` would add variables to the layer.
    return sow if hasattr(layer, "__captures__") else None


def from_loaded(kind: type[_Layer], loaded: Loaded) -> _Layer:
    layer = kind(**{"rngs": nnx.Rngs(0), **loaded.arguments})
    assign(layer, loaded.params)
    assign(layer, loaded.batch_stats or {})
    return layer


def plain_params(layer: nnx.Module, sublayers: Sublayers) -> Params:
    """The values of the parameters. Raises if a sublayer has been replaced or wrapped."""
    for name, sublayer in sublayers.items():
        if not is_plain(getattr(layer, name), sublayer):
            raise ValueError(
                f"{name} is a {type(getattr(layer, name)).__name__} that differs from the one "
                "this layer was made with, so a checkpoint would compute something else. Merge "
                "its effect into the weights of a plain layer first."
            )
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def assign(module: nnx.Module, params: Mapping[str, Any]) -> None:
    """Sets values only: each parameter keeps its dtype and its metadata."""
    for name, value in params.items():
        target = getattr(module, name)
        if isinstance(value, Mapping):
            assign(target, value)
        else:
            target[...] = jnp.asarray(value, target.dtype)
