"""Computes a plain dense or convolutional sublayer in half precision, from its weights.

Flax has one dtype for a layer's product, its bias and their derivatives. Ours differ:

- A bias is added in float32, because a CPU sums its gradient in the dtype of the addition, and a
  bfloat16 sum stops growing once each term is below its rounding error.
- A head's result is float32, because bfloat16 rounds an offset of 20 pixels to eighths.
- In a bfloat16 layer, a head's derivatives are bfloat16 products like all others, which are about
  twice as fast on a GPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_dcn._layers.common import Arguments
from jax_dcn._layers.sublayers import Sublayer
from jax_dcn._static.sizes import wide_dtype

_Product = Callable[[jax.Array, jax.Array], jax.Array]


def _dtype(sublayer: Sublayer, own: Any, kernel_dtype: Any, source: jax.Array) -> Any:
    # A head's own dtype is not read, since `set_attributes(dtype=...)` overwrites it.
    given = own if sublayer.head_of is None else sublayer.head_of.dtype
    return jnp.dtype(given or jnp.promote_types(source.dtype, kernel_dtype))


def applies(sublayer: Sublayer, own: Any, kernel_dtype: Any, source: jax.Array) -> bool:
    """Whether a sublayer, whose Flax layer has the dtype `own`, works in half precision."""
    return _dtype(sublayer, own, kernel_dtype, source).itemsize == 2


def apply(
    sublayer: Sublayer, built: Any, kernel: jax.Array, bias: jax.Array | None, source: jax.Array
) -> jax.Array:
    """The result of `built`, the Flax layer that `sublayer` describes, given its weights."""
    dtype = _dtype(sublayer, built.dtype, kernel.dtype, source)
    # A derivative may be traced after the `default_matmul_precision` block has ended.
    precision = built.precision or jax.config.values["jax_default_matmul_precision"]
    product: _Product = functools.partial(jnp.matmul, precision=precision)
    if sublayer.kind == "conv":
        product = functools.partial(_convolve, sublayer.arguments, precision)
    if sublayer.head_of is None:
        y = _in_dtype(product, dtype, source, kernel)
    elif dtype == jnp.bfloat16:
        y = _with_bfloat16_derivatives(product, source, kernel)
    else:
        y = _wide(product, source, kernel)
    if bias is None:
        return y
    wide = wide_dtype(y.dtype)
    return (y.astype(wide) + jnp.expand_dims(bias.astype(wide), range(y.ndim - 1))).astype(y.dtype)


def _convolve(arguments: Arguments, precision: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    rank = kernel.ndim - 2
    batch, space, ones = x.shape[: -rank - 1], "DHW"[-rank:], (1,) * rank
    y = arguments.get("conv_general_dilated", lax.conv_general_dilated)(
        x.reshape(math.prod(batch), *x.shape[-rank - 1 :]),
        kernel,
        arguments.get("strides", ones),
        arguments.get("padding", "SAME"),
        rhs_dilation=arguments.get("kernel_dilation", ones),
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=arguments.get("feature_group_count", 1),
        precision=precision,
    )
    return y.reshape(*batch, *y.shape[1:])


def _in_dtype(product: _Product, dtype: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return product(x.astype(dtype), kernel.astype(dtype))


def _wide(product: _Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _in_dtype(product, wide_dtype(x.dtype, kernel.dtype), x, kernel)


def _narrow_tangent(product: _Product, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Calling `_wide` itself leaves a product that a policy of `jax.checkpoint` can see and save.
    y, (x, kernel), (x_tangent, kernel_tangent) = _wide(product, *primals), primals, tangents
    terms = [
        _in_dtype(product, jnp.bfloat16, *pair)
        for pair in ((x_tangent, kernel), (x, kernel_tangent))
        if not any(isinstance(operand, SymbolicZero) for operand in pair)
    ]
    return y, functools.reduce(jnp.add, terms).astype(y.dtype)


_with_bfloat16_derivatives = jax.custom_jvp(_wide, nondiff_argnums=(0,))
_with_bfloat16_derivatives.defjvp(_narrow_tangent, symbolic_zeros=True)
