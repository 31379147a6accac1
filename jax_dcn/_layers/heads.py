"""The outputs of a dense predictor, which a layer rearranges before it uses them."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_dcn._layers.options import Function
from jax_dcn._static.sizes import wide_dtype


class Head(NamedTuple):
    """Stands for `source @ kernel + bias`, in float32 or better, with any axes of outputs.

    While the predictor is a plain dense layer, its weights are rearranged, because they are far
    fewer than its outputs. Any other predictor has been called: `kernel` is then None, and `bias`
    holds the outputs themselves.
    """

    source: jax.Array
    kernel: jax.Array | None
    bias: jax.Array
    precision: jax.lax.PrecisionLike = None

    @classmethod
    def of_weights(
        cls, source: jax.Array, kernel: jax.Array, bias: jax.Array, precision: jax.lax.PrecisionLike
    ) -> Self:
        dtype = wide_dtype(source.dtype, kernel.dtype)
        return cls(source.astype(dtype), kernel.astype(dtype), bias.astype(dtype), precision)

    @classmethod
    def of_outputs(cls, name: str, source: jax.Array, outputs: jax.Array, count: int) -> Self:
        if outputs.shape != (*source.shape[:-1], count):
            raise ValueError(
                f"{name} returned the shape {outputs.shape} for an input of {source.shape}; "
                f"expected {count} outputs on the last axis."
            )
        return cls(source, None, outputs.astype(wide_dtype(source.dtype, outputs.dtype)))

    def map(self, function: Function) -> Self:
        """Applies a linear function of the last axes to the outputs."""
        kernel = None if self.kernel is None else function(self.kernel)
        return self._replace(kernel=kernel, bias=function(self.bias))

    def plus(self, constant: jax.Array) -> Self:
        return self._replace(bias=self.bias + jnp.broadcast_to(constant, self.bias.shape))

    def reshape(self, *outputs: int) -> Self:
        old = self.bias.shape[self.source.ndim - 1 if self.kernel is None else 0 :]
        # NumPy works out a size of -1, which JAX cannot do for an empty batch.
        new = np.empty(old, bool).reshape(outputs).shape
        return self.map(lambda leaf: leaf.reshape(*leaf.shape[: -len(old)], *new))

    def outputs(self) -> jax.Array:
        if self.kernel is None:
            return self.bias
        kernel = self.kernel.reshape(len(self.kernel), math.prod(self.bias.shape))
        flat = jnp.matmul(self.source, kernel, precision=self.precision)
        flat += jnp.expand_dims(self.bias.reshape(-1), range(flat.ndim - 1))
        return flat.reshape(*flat.shape[:-1], *self.bias.shape)
