"""Builds and calls described sublayers in Linen."""

import functools
import types
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jax_dcn._layers import half
from jax_dcn._layers.options import Function
from jax_dcn._layers.shardings import whole
from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers, apply_stack, call, for_flax


class _Stack(nn.Module):
    # Linen would adopt a module in a field as a child, and a head's description holds its parent.
    describe: Callable[[], Sublayer]

    @nn.compact
    def __call__(self, source: jax.Array) -> jax.Array:
        return apply_stack(as_functions(self, self.describe().arguments).values(), source)


class _Gathering(nn.Module):
    """Gives a Flax layer whole weights."""

    @nn.nowrap
    def param(self, *arguments: Any, **options: Any) -> Any:
        return whole(super().param(*arguments, **options))


class _Half(_Gathering, kw_only=True):
    """Has the parameters of a dense layer or a convolution, and computes with `half`."""

    describe: Callable[[], Sublayer]

    @nn.compact
    def __call__(self: Any, inputs: jax.Array) -> jax.Array:
        sublayer = self.describe()._replace(inputs=inputs.shape[-1])
        weights = {
            name: self.param(name, getattr(self, f"{name}_init"), shape, self.param_dtype)
            for name, shape in sublayer.shapes.items()
        }
        return half.apply(sublayer, self, weights["kernel"], weights.get("bias"), inputs)


# These derive from Flax's classes, by which interceptors find them.
class Dense(_Gathering, nn.Dense): ...


class HalfDense(_Half, nn.Dense): ...


class Conv(_Gathering, nn.Conv): ...


class HalfConv(_Half, nn.Conv): ...


class LayerNorm(_Gathering, nn.LayerNorm): ...


class BatchNorm(_Gathering, nn.BatchNorm):
    @nn.nowrap
    def variable(self, *arguments: Any, **options: Any) -> Any:
        statistic = super().variable(*arguments, **options)
        is_frozen = self.use_running_average
        return types.SimpleNamespace(value=whole(statistic.value)) if is_frozen else statistic


def as_function(owner: nn.Module, name: str, sublayer: Sublayer) -> Function:
    """A function that builds and calls a sublayer, once, in a compact method of `owner`."""
    return functools.partial(
        call, name, sublayer, functools.partial(_compute, owner, name, sublayer)
    )


def as_functions(owner: nn.Module, sublayers: Sublayers) -> Layers:
    return {name: as_function(owner, name, sublayer) for name, sublayer in sublayers.items()}


def _compute(owner: nn.Module, name: str, sublayer: Sublayer, source: jax.Array) -> jax.Array:
    kind, _, features, arguments, _ = sublayer
    if kind == "stack":
        return _Stack(lambda: sublayer, name=name)(source)
    if kind in ("layer_norm", "batch_norm"):
        return (LayerNorm if kind == "layer_norm" else BatchNorm)(**arguments, name=name)(source)
    params: Any = owner.get_variable("params", name, {})
    stored = jax.tree.leaves(params.get("kernel"))
    kernel_dtype = stored[0].dtype if stored else arguments["param_dtype"]
    if half.applies(sublayer, arguments.get("dtype"), kernel_dtype, source):
        make: Any = HalfConv if kind == "conv" else HalfDense
        return make(features, **arguments, describe=lambda: sublayer, name=name)(source)
    make = Conv if kind == "conv" else Dense
    return make(features, **arguments, name=name)(for_flax(sublayer, source))
