"""The score map, and its highest peaks."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_dcn
from flax_examples.aliked.checkpoint import Weights
from flax_examples.aliked.layers import Conv, selu, total
from jax_dcn.compat import torch_interpolate

_RADIUS = 2
_SIDE = 2 * _RADIUS + 1
_WINDOW = np.indices((_SIDE, _SIDE), np.float32).reshape(2, -1).T - _RADIUS
_TEMPERATURE = 0.1


class ScoreHead(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.mix = nnx.Param(jnp.asarray(weights["score_head.0.weight"][..., 0, 0].T))
        self.convs = nnx.List([Conv(weights, f"score_head.{index}") for index in (2, 4, 6)])

    def __call__(self, maps: Sequence[jax.Array]) -> jax.Array:
        def enlarged(x: jax.Array) -> jax.Array:
            planes, size = jnp.moveaxis(x, -1, 0)[None], maps[0].shape[:2]
            planes = torch_interpolate(planes, size, mode="bilinear", align_corners=True)
            return jnp.moveaxis(planes[0], 0, -1)

        # The original enlarges and joins the maps, and then mixes them into a few channels. All
        # three steps are linear, so each map can be mixed while it is still small.
        parts = jnp.split(self.mix[...], len(maps))
        x = total(enlarged(x @ part) for x, part in zip(maps, parts, strict=True))
        for conv in self.convs:
            x = conv(selu(x))
        return jax.nn.sigmoid(x[..., 0])


def _window_maximum(x: jax.Array) -> jax.Array:
    """The maximum around each pixel, taken one axis at a time. `x` must not be negative."""
    height, width = x.shape
    x = jnp.pad(x, _RADIUS)
    x = functools.reduce(jnp.maximum, [x[start : start + height] for start in range(_SIDE)])
    return functools.reduce(jnp.maximum, [x[:, start : start + width] for start in range(_SIDE)])


def _peaks(scores: jax.Array) -> jax.Array:
    """Non-maximum suppression. Two more rounds add the maxima that lie near no earlier peak."""
    kept = scores == _window_maximum(scores)
    for _ in range(2):
        covered = _window_maximum(kept)
        rest = jnp.where(covered, 0, scores)
        kept |= ~covered & (rest == _window_maximum(rest))
    return kept


def detect(scores: jax.Array, count: int, implementation: Any) -> tuple[jax.Array, jax.Array]:
    """The `count` highest peaks as (y, x), and their scores. Past the last peak, scores are 0."""

    def scores_at(points: jax.Array) -> jax.Array:
        found = jax_dcn.sample_points(scores[..., None], points, implementation=implementation)
        return found[..., 0]

    rows, columns = (
        (np.arange(size) >= _RADIUS) & (np.arange(size) < size - _RADIUS) for size in scores.shape
    )
    candidates = jnp.where(_peaks(scores) & rows[:, None] & columns, scores, 0)
    heights, places = jax.lax.top_k(candidates.ravel(), min(count, scores.size))
    pixels = jnp.stack(jnp.divmod(places, scores.shape[1]), -1).astype(scores.dtype)
    points = pixels + jax.nn.softmax(scores_at(pixels[:, None] + _WINDOW) / _TEMPERATURE) @ _WINDOW
    return points, jnp.where(heights > 0, scores_at(points), 0)
