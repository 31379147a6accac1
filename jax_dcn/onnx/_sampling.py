"""Any operator as GridSample and plain operators, and its transpose as a scatter."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

from jax_dcn._static.roles import offset_groups
from jax_dcn._static.spec import Spec
from jax_dcn._static.term import Term
from jax_dcn.onnx import _positions
from jax_dcn.onnx._graph import INDEX, Shape, Tensor, Tensors


class _Layout:
    """GridSample's batch has N entries: an offset group of an image.

    Batch axes that share an image count as *copies* of its positions, so it is never repeated.
    """

    def __init__(self, term: Term, operands: Tensors, images: Shape) -> None:
        self.batch, self.images = term.batch, images
        self.groups, self.taps = offset_groups(operands), term.spec.grid.tap_count
        self.positions = operands["offsets"].shape[-4]
        self.width = operands["x"].shape[-1] // self.groups
        self.own = [axis for axis, size in enumerate(images) if size != 1]
        self.shared = [axis for axis, size in enumerate(images) if size == 1]
        self.entries = math.prod(images) * self.groups
        self.copies = math.prod(self.batch[axis] for axis in self.shared)

    def field(self, array: Tensor) -> Tensor:
        """From `(*batch, P, G, K, ...)`, with any axes shared, to `(N, copies, P, K, ...)`."""
        at = len(self.batch)
        tail = (self.taps, *array.shape[at + 3 :])
        array = array.expand(*self.batch, self.positions, self.groups, *tail)
        array = array.transpose(
            *self.own, at + 1, *self.shared, at, *range(at + 2, len(array.shape))
        )
        return array.reshape(self.entries, self.copies, self.positions, *tail)

    def mask(self, operands: Tensors) -> Tensor | int:
        """`(N, 1, copies * P, K)`, as samples are `(N, C / G, copies * P, K)`."""
        if "mask" not in operands:
            return 1
        shape = (self.entries, 1, self.copies * self.positions, self.taps)
        return self.field(operands["mask"]).reshape(*shape)

    def _sample_axes(self) -> list[int]:
        """The axes of `(*batch, P, K, G, C / G)`, in the order of GridSample's result."""
        at = len(self.batch)
        return [*self.own, at + 2, at + 3, *self.shared, at, at + 1]

    def to_columns(self, samples: Tensor) -> Tensor:
        """Rearranges GridSample's result to `(*batch, P, K or 1, C)`."""
        order = self._sample_axes()
        shape = (*self.batch, self.positions, samples.shape[-1], self.groups, self.width)
        samples = samples.reshape(*(shape[axis] for axis in order))
        columns = samples.transpose(*map(order.index, range(len(order))))
        return columns.reshape(*shape[:-2], self.groups * self.width)

    def to_samples(self, columns: Tensor) -> Tensor:
        shape = (*self.batch, self.positions, columns.shape[-2], self.groups, self.width)
        columns = columns.expand(*shape[:-2], columns.shape[-1]).reshape(*shape)
        samples = columns.transpose(*self._sample_axes())
        return samples.reshape(self.entries, self.width, self.copies * self.positions, shape[-3])


def forward(term: Term, operands: Tensors) -> Tensor:
    spec, x = term.spec, operands["x"]
    layout = _Layout(term, operands, x.shape[:-2])
    maps = x.permute_last(1, 0).reshape(layout.entries, layout.width, x.shape[-2])
    parts = []
    for level in _positions.by_level(spec, layout.field(operands["offsets"])):
        if 0 in level.space:
            shape = (*maps.shape[:2], layout.copies * layout.positions, level.tap_count)
            parts.append(x.graph.constant(0.0).expand(*shape))
        else:
            pixels = maps.slice(2, level.first_pixel, math.prod(level.space))
            parts.append(
                _grid_sample(spec, pixels.reshape(*maps.shape[:2], *level.space), level.axes)
            )
    samples = x.graph.concatenate(parts, 3) * layout.mask(operands)
    columns = layout.to_columns(samples.sum(3) if spec.operator == "aggregate" else samples)
    if spec.operator != "conv":
        return columns
    *front, taps, channels = columns.shape
    groups = spec.feature_groups
    rows = columns.reshape(*front, taps, groups, channels // groups).permute_last(2, 0, 1, 3)
    rows = rows.reshape(*rows.shape[:-2], taps * channels // groups)
    return (rows @ _matrices(spec, operands["kernel"])).permute_last(1, 0, 2)


def mask_gradient(term: Term, operands: Tensors, cotangent: Tensor) -> Tensor:
    """Of an aggregation: each sample's dot product with the cotangent of its position."""
    mask, groups = operands["mask"], offset_groups(operands)
    offsets = operands["offsets"]
    offsets = offsets.expand(*offsets.shape[:-3], groups, *offsets.shape[-2:])
    sampling = dataclasses.replace(term, spec=dataclasses.replace(term.spec, operator="sample"))
    columns = forward(sampling, {"x": operands["x"], "offsets": offsets})
    products = columns * cotangent.reshape(*cotangent.shape[:-1], 1, cotangent.shape[-1])
    *front, taps, channels = products.shape
    found = products.reshape(*front, taps, groups, channels // groups).sum(len(front) + 2)
    found = found.reshape(*front, taps, groups).permute_last(1, 0)
    for axis, size in enumerate((*term.outputs[0].batch, *mask.shape[len(term.batch) :])):
        if size == 1 and found.shape[axis] != 1:
            found = found.sum(axis)
    return found


def labels(term: Term, operands: Tensors) -> Tensor:
    """Nearest sampling of integers or booleans, which GridSample would round to floats."""
    x, graph = operands["x"], operands["x"].graph
    layout, pixels = _Layout(term, operands, x.shape[:-2]), x.shape[-2]
    maps = x.permute_last(1, 0).reshape(layout.entries, layout.width, pixels)
    zero = graph.constant(0, x.value.dtype).expand(*maps.shape[:2], 1)
    (level,) = _positions.by_level(term.spec, layout.field(operands["offsets"]))
    ((index, _),) = _corners(term.spec, level, pixels)
    shape = (*maps.shape[:2], index.shape[1])
    inputs = [graph.concatenate([maps, zero], 2), index.permute_last(1, 0).expand(*shape)]
    return layout.to_columns(graph.node("GatherElements", inputs, shape, axis=2).reshape(*shape, 1))


def _matrices(spec: Spec, kernel: Tensor) -> Tensor:
    """`(*batch, groups, K * C / groups, F / groups)`."""
    *batch, taps, channels, features = kernel.shape
    groups = spec.feature_groups
    return kernel.reshape(*batch, taps * channels, groups, features // groups).permute_last(1, 0, 2)


def _grid_sample(spec: Spec, maps: Tensor, axes: list[Tensor]) -> Tensor:
    """Reads `(N, C / G, *space)` at positions `(N, copies * P, taps)`."""
    graph, (entries, positions, taps) = maps.graph, axes[0].shape
    out = (1,) * (len(axes) - 2) + (positions, taps)
    units: list[Tensor] = []
    for axis, (position, border) in enumerate(zip(axes, spec.borders, strict=True), 2):
        if border == "wrap":
            maps = graph.concatenate([maps, maps.slice(axis, 0, 1)], axis)
        unit = (position * 2 - (maps.shape[axis] - 1)) / maps.shape[axis]
        units.insert(0, unit.reshape(entries, *out, 1))
    if len(axes) == 1:  # ONNX Runtime has no GridSample for lines.
        maps = maps.reshape(*maps.shape[:2], 1, maps.shape[2])
        units.append(graph.constant(0.0).expand(*units[0].shape))
    samples = graph.node(
        "GridSample",
        [maps, graph.concatenate(units, -1)],
        (*maps.shape[:2], *out),
        padding_mode="zeros",
        align_corners=0,
        # Linear is the default, and TensorRT's parser takes that word for nearest.
        **({"mode": "nearest"} if spec.nearest else {}),
    )
    return samples.reshape(*maps.shape[:2], positions, taps)


def x_gradient(term: Term, operands: Tensors, cotangent: Tensor) -> Tensor:
    spec, graph = term.spec, cotangent.graph
    layout = _Layout(term, operands, term.outputs[0].batch)
    pixels, channels = operands["x"].shape[-2:]
    if spec.operator == "conv":
        groups, (*front, features) = spec.feature_groups, cotangent.shape
        rows = cotangent.reshape(*front, groups, features // groups).permute_last(1, 0, 2)
        rows = rows @ _matrices(spec, operands["kernel"]).permute_last(1, 0)
        rows = rows.reshape(*rows.shape[:-1], layout.taps, channels // groups)
        cotangent = rows.permute_last(1, 2, 0, 3)
        cotangent = cotangent.reshape(*cotangent.shape[:-2], channels)
    elif spec.operator == "aggregate":
        cotangent = cotangent.reshape(*cotangent.shape[:-1], 1, channels)
    samples = layout.to_samples(cotangent) * layout.mask(operands)
    samples = samples.expand(*samples.shape[:-1], layout.taps)
    # Corners outside the image go to one more pixel, which is then dropped.
    total = graph.constant(0.0).expand(layout.entries, layout.width, pixels + 1)
    for level in _positions.by_level(spec, layout.field(operands["offsets"])):
        if 0 in level.space:
            continue
        own = samples.slice(3, level.first_tap, level.tap_count)
        flat = (*own.shape[:2], math.prod(own.shape[2:]))
        own = own.reshape(*flat)
        for index, weight in _corners(spec, level, pixels):
            index, weight = (a.reshape(flat[0], 1, flat[2]) for a in (index, weight))
            inputs = [total, index.expand(*flat), own * weight]
            total = graph.node("ScatterElements", inputs, total.shape, axis=2, reduction="add")
    return total.slice(2, 0, pixels).reshape(*layout.images, channels, pixels).permute_last(1, 0)


def _corners(spec: Spec, level: _positions.Level, outside: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The pixel of each corner, and its weight."""
    graph = level.axes[0].graph
    sides = []
    for axis, (position, size) in enumerate(zip(level.axes, level.space, strict=True)):
        step = graph.sizes(math.prod(level.space[axis + 1 :]))
        low = position.apply("Floor")
        fraction, found = position - low, []
        for cell, weight in [(low, fraction * -1 + 1), (low + 1, fraction)][: 2 - spec.nearest]:
            if spec.borders[axis] == "wrap":
                cell = cell.test("Less", size).where(cell, cell - size)
            exists = cell.test("Equal", cell.apply("Clip", 0, size - 1))
            found.append((cell.astype(INDEX) * step, weight, exists))
        sides.append(found)
    for corner in itertools.product(*sides):
        indices, weights, tests = zip(*corner, strict=True)
        index = sum(indices, graph.sizes(level.first_pixel))
        exists = functools.reduce(operator.and_, tests)
        yield exists.where(index, graph.sizes(outside)), functools.reduce(operator.mul, weights)
