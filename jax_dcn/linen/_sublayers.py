"""Builds and calls described sublayers in Linen."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jax_dcn._layers.heads import Head
from jax_dcn._layers.sublayers import Layers, Sublayer, Sublayers, apply_stack


class _Stack(nn.Module):
    build: Callable[[], Layers]

    @nn.compact
    def __call__(self, source: jax.Array) -> jax.Array:
        return apply_stack(self.build().values(), source)


class _Head(nn.Dense):
    """A dense layer that tells `report` what it returns, and which weights gave that."""

    report: Callable[[jax.Array, Head], None] = lambda *_: None

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape, dtype = (inputs.shape[-1], self.features), self.param_dtype
        kernel = self.param("kernel", self.kernel_init, shape, dtype)
        bias = self.param("bias", self.bias_init, shape[1:], dtype)
        head = Head.of_weights(inputs, kernel, bias, self.precision)
        self.report(outputs := head.outputs(), head)
        return outputs


def _head(name: str, features: int, **arguments: Any) -> Callable[[jax.Array], Head]:
    """Builds a dense predictor, as a function that returns a `Head`.

    The dense layer is always called, so that a Linen interceptor can change what it returns. If the
    outputs come back unchanged, the `Head` holds the layer's weights instead, and `jit` drops the
    unused product.
    """
    calls: list[tuple[jax.Array, Head]] = []
    dense = _Head(features, **arguments, report=lambda *call: calls.append(call), name=name)

    def predict(source: jax.Array) -> Head:
        outputs = dense(source)
        unchanged = (head for returned, head in calls if returned is outputs)
        return next(unchanged, None) or Head.of_outputs(name, source, outputs, features)

    return predict


def build(name: str, sublayer: Sublayer) -> Any:
    """Builds a sublayer. It must be called from a compact method."""
    kind, _, features, arguments = sublayer
    if kind == "head":
        return _head(name, features, **arguments)
    if kind == "stack":
        return _Stack(functools.partial(build_all, arguments), name=name)
    if kind in ("layer_norm", "batch_norm"):
        return (nn.LayerNorm if kind == "layer_norm" else nn.BatchNorm)(**arguments, name=name)
    return (nn.Conv if kind == "conv" else nn.Dense)(features, **arguments, name=name)


def build_all(sublayers: Sublayers) -> Layers:
    return {name: build(name, sublayer) for name, sublayer in sublayers.items()}
