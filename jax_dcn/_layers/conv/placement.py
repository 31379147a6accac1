"""Gives a new predictor's weights the stacking and the sharding of the kernel beside them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def named_sharding(kernel: Any) -> jax.NamedSharding | None:
    """A traced kernel shows its sharding only on an explicit mesh."""
    source = jax.typeof(kernel) if isinstance(kernel, jax.core.Tracer) else kernel
    sharding = getattr(source, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty else None


def predictor_axes(axes: Any, kernel: Any, rank: int, channels: int) -> tuple[Any, ...]:
    """The mesh axes, or logical ones, of a predictor of `channels`, where `kernel` has `axes`.

    A predictor's few outputs, such as 27, seldom divide. So its input channels are sharded like the
    kernel's inputs, or else like the kernel's outputs, provided that they divide.
    """
    axes = (*axes, *[None] * (kernel.ndim - len(axes)))
    sharding = named_sharding(kernel)
    shard = sharding.shard_shape(kernel.shape) if sharding else kernel.shape
    mesh = jax.sharding.get_abstract_mesh().shape

    def divides(axis: int) -> bool:
        size, names = kernel.shape[axis], jax.tree.leaves(axes[axis])
        if shard[axis] < size:
            return channels % (size // shard[axis]) == 0
        if all(name in mesh for name in names):
            return channels % math.prod(mesh[name] for name in names) == 0
        # With no mesh to ask, the number of shards may be any divisor of the kernel's size.
        return size > 0 and channels % size == 0

    chosen = next((axes[axis] for axis in (-2, -1) if axes[axis] and divides(axis)), None)
    return (*axes[: -rank - 2], *[None] * rank, chosen, None)


def new_predictor(kernel: Any, rank: int, channels: int, bias: np.ndarray) -> dict[str, Any]:
    """A zero kernel and `bias`, which are abstract if `kernel` is."""
    stack, sharding = kernel.shape[: -rank - 2], named_sharding(kernel)
    axes = predictor_axes(sharding.spec.partitions if sharding else (), kernel, rank, channels)

    def leaf(values: Any, shape: tuple[int, ...], spec: jax.P) -> Any:
        placement = sharding and sharding.update(spec=spec)
        if isinstance(kernel, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(shape, bias.dtype, sharding=placement)
        return placed(jnp.broadcast_to(values, shape), placement)

    shape = (*kernel.shape[:-2], channels, len(bias))
    return {
        "kernel": leaf(np.zeros((), bias.dtype), shape, jax.P(*axes)),
        "bias": leaf(bias, (*stack, len(bias)), jax.P(*axes[: len(stack)])),
    }


def placed(value: Any, sharding: jax.NamedSharding | None) -> Any:
    if sharding is None:
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value.update(sharding=sharding)
    if isinstance(sharding.mesh, jax.sharding.Mesh):
        return jax.device_put(value, sharding)
    return jax.sharding.reshard(value, sharding) if any(sharding.spec.partitions) else value
