"""What every layer needs from Linen."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dcn._layers.common import Params, Sow, sequences_as_tuples
from jax_dcn._layers.state import Loaded


def make_options_hashable(layer: Any) -> None:
    for name, value in sequences_as_tuples(layer).items():
        setattr(layer, name, value)


def sower(layer: nn.Module) -> Sow:
    def sow(**arrays: jax.Array | None) -> None:
        for name, array in arrays.items():
            if array is not None:
                layer.sow("intermediates", name, array)

    return sow if layer.is_mutable_collection("intermediates") else None


def from_loaded(kind: Any, loaded: Loaded) -> tuple[Any, Params]:
    layer = kind(**loaded.arguments)
    return layer, as_dtype(loaded.params, layer.param_dtype)


def as_dtype(params: Params, dtype: DTypeLike) -> Params:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), params)
