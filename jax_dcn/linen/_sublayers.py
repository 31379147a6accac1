"""Builds and calls described sublayers in Linen."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers, apply_stack, call


class _Stack(nn.Module):
    build: Callable[[], Layers]

    @nn.compact
    def __call__(self, source: jax.Array) -> jax.Array:
        return apply_stack(self.build().values(), source)


def build(name: str, sublayer: Sublayer) -> Any:
    """Builds a sublayer. It must be called from a compact method."""
    kind, _, features, arguments, _ = sublayer
    if kind == "stack":
        return _Stack(functools.partial(build_all, arguments), name=name)
    if kind in ("layer_norm", "batch_norm"):
        return (nn.LayerNorm if kind == "layer_norm" else nn.BatchNorm)(**arguments, name=name)
    return (nn.Conv if kind == "conv" else nn.Dense)(features, **arguments, name=name)


def build_all(sublayers: Sublayers) -> Layers:
    return {
        name: functools.partial(call, name, sublayer, build(name, sublayer))
        for name, sublayer in sublayers.items()
    }
