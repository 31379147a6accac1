"""What every layer needs from NNX."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_dcn._layers.common import Params, Sow, sequences_as_tuples
from jax_dcn._layers.state import Loaded
from jax_dcn._layers.sublayers import Sublayers
from jax_dcn.nnx._sublayers import build_all, is_plain

_Layer = TypeVar("_Layer", bound=nnx.Module)
_SIZES = ("in_features", "out_features", "features", "kernel_size", "output_size", "strides")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Layer(nnx.Module):
    # The module of `_layers` that checks this layer's options and describes its sublayers.
    _forward: ClassVar[Any]
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(self: Any, rngs: nnx.Rngs, *further: Any) -> None:
        for name, value in sequences_as_tuples(self).items():
            setattr(self, name, nnx.static(value))
        self._forward.check(self)
        self._build(rngs, *further)
        # Two layers that differ only in how they were initialised must have the same graph.
        for name in vars(self).keys() & {"kernel_init", "bias_init"}:
            setattr(self, name, None)

    def __nnx_repr__(self) -> Iterator[Any]:
        """Lists the sizes first, though a dataclass sets its inherited options before them."""
        ordered = dict.fromkeys(name for name in _SIZES if name in vars(self)) | vars(self)
        vars(self).clear()
        vars(self).update(ordered)
        return super().__nnx_repr__()

    def _build(self, rngs: nnx.Rngs, *further: Any) -> None:
        """Makes the parameters. `further` holds the values of a subclass's own `InitVar`s."""
        build_all(self, self._forward.sublayers(self), rngs)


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
