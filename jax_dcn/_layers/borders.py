"""Gives a layer's plain convolutions the border rule of its samples."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._core.mesh import on_any_mesh
from jax_dcn._geometry import Along
from jax_dcn._static.spec import ZERO_BORDERS


def extended(x: jax.Array, margins: Sequence[tuple[int, int]], rules: Sequence[str]) -> jax.Array:
    """Pads each spatial axis of a channels-last `x` by its rule. A negative margin crops."""
    batch_rank = x.ndim - len(rules) - 1
    for axis, ((low, high), rule) in enumerate(zip(margins, rules, strict=True), batch_rank):
        before, after = jax.core.max_dim(low, 0), jax.core.max_dim(high, 0)
        if (before, after) != (0, 0):
            x = on_any_mesh(functools.partial(_padded, axis, before, after, rule), batch_rank)(x)
        if (before, after) != (low, high):
            kept = x.shape[axis] + low - before + high - after
            x = lax.dynamic_slice_in_dim(x, before - low, kept, axis)
    return x


def _padded(axis: int, before: int, after: int, rule: str, x: jax.Array) -> jax.Array:
    """Pads one axis by a border rule, without `jnp.pad` or `lax.pad`.

    `jnp.pad` refuses a symbolic size, and in the mode "edge" a sharded batch. Under jax2onnx,
    `lax.pad` refuses a symbolic batch.
    """
    size = jnp.asarray(x.shape[axis], jnp.int32)

    def margin(first: Any, count: int) -> jax.Array:
        if rule in ZERO_BORDERS:
            return jnp.zeros_like(x, shape=(*x.shape[:axis], count, *x.shape[axis + 1 :]))
        cells = lax.iota(jnp.int32, count) + first
        pixels, _ = Along(cells, jnp.zeros(()), jnp.ones((), bool), size, rule).pixel(0)
        return jnp.take(x, pixels, axis, mode="clip")

    return jnp.concatenate([margin(-before, before), x, margin(size, after)], axis)


@dataclasses.dataclass(frozen=True)
class BorderedConvolution:
    """A `conv_general_dilated` for Flax's `Conv`, which pads by `rules`."""

    rules: tuple[str, ...]

    def __call__(
        self, x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
    ) -> jax.Array:
        if isinstance(padding, str):
            axes = zip(kernel.shape[:-2], options["rhs_dilation"], strict=True)
            spans = [(count - 1) * step + 1 for count, step in axes]
            padding = lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
        x = extended(x, padding, self.rules)
        return lax.conv_general_dilated(x, kernel, strides, "VALID", **options)
