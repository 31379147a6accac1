"""Where the samples lie, in ONNX operators. `_geometry` has the same rules."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jax_dcn._static.sizes import MAX_EXTENT
from jax_dcn._static.spec import ZERO_BORDERS, Spec
from jax_dcn.onnx._graph import Tensor

_OUTSIDE = -2.0


class Level(NamedTuple):
    space: tuple[Any, ...]
    first_pixel: Any
    first_tap: int
    tap_count: int
    # The samples' positions on each axis, `(N, copies * P, taps)`, in pixels. The border rule has
    # been applied to them, so a reader needs only zeros around the image. An axis that wraps must
    # also be extended by a copy of its first pixel.
    axes: list[Tensor]


def by_level(spec: Spec, offsets: Tensor) -> Iterator[Level]:
    """The levels that have taps, for offsets `(N, copies, P, K, D)`."""
    grid, graph, (entries, copies, positions, *_) = spec.grid, offsets.graph, offsets.shape
    taps = np.indices(grid.taps).reshape(grid.rank, -1)
    first_pixel = first_tap = 0
    for space, count in grid.levels:
        if count:
            own, axes = offsets.slice(3, first_tap, count), []
            for axis, (size, border) in enumerate(zip(space, spec.borders, strict=True)):
                position = own.slice(4, axis, 1).reshape(*own.shape[:-1])
                if grid.normalized:
                    position = position * size - 0.5
                steps = taps[axis, first_tap : first_tap + count] * grid.dilation[axis]
                if grid.strides[axis] or grid.pad_low[axis] != 0 or steps.any():
                    base = graph.constant(steps) - grid.pad_low[axis]
                    position += base + _origins(spec, own, axis)
                position = position.reshape(entries, copies * positions, count)
                if spec.nearest:
                    position = position.apply("Round")
                axes.append(_folded(position, size, border))
            yield Level(space, first_pixel, first_tap, count, axes)
        first_pixel, first_tap = first_pixel + math.prod(space), first_tap + count


def _origins(spec: Spec, offsets: Tensor, axis: int) -> Tensor | int:
    """`output position * stride` on one axis, as `(P, 1)`."""
    grid, positions = spec.grid, offsets.shape[2]
    if not grid.strides[axis]:
        return 0
    out = grid.out
    line = offsets.graph.arange(out[axis]) * grid.strides[axis]
    repeats = positions // math.prod(out) * math.prod(out[:axis])
    spread = line.reshape(1, out[axis], 1).expand(repeats, out[axis], math.prod(out[axis + 1 :]))
    return spread.reshape(positions, 1)


def _folded(position: Tensor, size: Any, border: str) -> Tensor:
    if border in ZERO_BORDERS:  # Clipped, since a runtime may turn an infinity into NaN.
        return position.apply("Clip", _OUTSIDE, size + 1)
    if border == "edge":
        return position.apply("Clip", 0, size - 1)
    if border == "wrap":
        folded = position - (position / size).apply("Floor") * size
    else:
        mirror = -0.5 if border == "symmetric" else 0
        period = position.graph.scalar(2 * size if mirror else 2 * size - 2).apply("Max", 1)
        moved = position - mirror
        folded = abs(moved - (moved / period).apply("Round") * period) + mirror
    folded = folded.apply("Clip", 0, size if border == "wrap" else size - 1)
    # A comparison with NaN is false, so testing for far positions leaves NaN as it is.
    far = abs(position).test("GreaterOrEqual", MAX_EXTENT)
    return far.where(position.graph.scalar(_OUTSIDE), folded)
