"""Each keypoint's descriptor, made of samples at offsets that its neighbourhood predicts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_dcn
from flax_examples.aliked.checkpoint import Weights
from flax_examples.aliked.layers import Conv, inverse_length, selu, total

_PATCH = np.indices((3, 3), np.float32).reshape(2, -1).T - 1
_CORNERS = np.indices((2, 2), np.float32).reshape(2, -1).T


class JoinedMap(NamedTuple):
    """The map that descriptors are sampled from, computed only at the pixels that are read.

    In the original, the encoder's maps are enlarged, joined, scaled to unit length at each pixel,
    and cropped. Computed in full, that map would be the network's largest array.
    """

    maps: Sequence[jax.Array]
    size: tuple[int, ...]  # The photograph's, without padding.
    margin: np.ndarray  # The padding above it and to its left.
    implementation: Any

    def weighted_sum(self, pixels: jax.Array, weights: jax.Array) -> jax.Array:
        """Over whole `pixels` of `(..., count, 2)`. Those outside the photograph count as zero."""
        span = np.subtract(self.maps[0].shape[:2], 1)
        parts = [
            jax_dcn.sample_points(
                x,
                (pixels + self.margin) * (np.subtract(x.shape[:2], 1) / span).astype(np.float32),
                implementation=self.implementation,
            )
            for x in self.maps
        ]
        inside = ((pixels >= 0) & (pixels < np.array(self.size, np.float32))).all(-1)
        scale = inverse_length(total(jnp.square(part).sum(-1) for part in parts))
        weights = jnp.where(inside, weights * scale, 0)
        return jnp.concatenate([(part * weights[..., None]).sum(-2) for part in parts], -1)

    def at_pixels(self, pixels: jax.Array) -> jax.Array:
        return self.weighted_sum(pixels[..., None, :], jnp.ones(1, pixels.dtype))

    def at_points(self, points: jax.Array) -> jax.Array:
        """Interpolates bilinearly, between pixels that are already unit."""
        corners = jnp.floor(points)[..., None, :] + _CORNERS
        return self.weighted_sum(corners, (1 - abs(points[..., None, :] - corners)).prod(-1))


class DescriptorHead(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.read_patch = Conv(weights, "desc_head.offset_conv.0")
        self.predict = Conv(weights, "desc_head.offset_conv.2")
        self.mix = Conv(weights, "desc_head.sf_conv")
        self.aggregate = nnx.Param(jnp.asarray(weights["desc_head.agg_weights"]))

    def __call__(self, features: JoinedMap, points: jax.Array) -> jax.Array:
        patches = features.at_pixels(jnp.trunc(points)[:, None] + _PATCH)
        offsets = self.predict(selu(self.read_patch.at_centres(patches)))
        bound = max(features.size) / 4
        dx, dy = jnp.split(jnp.clip(offsets, -bound, bound), 2, axis=-1)
        samples = features.at_points(points[:, None] + jnp.stack([dy, dx], -1))
        summed = jnp.tensordot(selu(self.mix(samples)), self.aggregate[...])
        return summed * inverse_length(jnp.square(summed).sum(-1, keepdims=True))
