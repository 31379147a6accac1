"""What every layer needs from Linen."""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_dcn._layers.common import Params, Sow, sequences_as_tuples
from jax_dcn._layers.state import Loaded


class Layer(nn.Module, kw_only=True):
    _check: ClassVar[Callable[..., None]]

    def __post_init__(self: Any) -> None:
        for name, value in sequences_as_tuples(self).items():
            setattr(self, name, value)
        self._check(self)
        super().__post_init__()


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
