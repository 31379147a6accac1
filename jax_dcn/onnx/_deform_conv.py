"""A convolution as ONNX's DeformConv, which ONNX Runtime has for images alone.

TensorRT's plugin reads the node's pads, strides and dilations as (width, height), against ONNX's
order and with no error. So each of them is written with one value for both axes.
"""

import math

from jax_dcn._static.grid import Grid, Window
from jax_dcn._static.roles import offset_groups
from jax_dcn._static.sizes import is_static
from jax_dcn._static.spec import ZERO_BORDERS, Spec
from jax_dcn._static.term import Term
from jax_dcn.onnx._graph import Tensor, Tensors


def _dilations(grid: Grid) -> set[int]:
    """The dilations that have an effect, which that of an axis with one tap has not."""
    found = {step for step, taps in zip(grid.dilation, grid.taps, strict=True) if taps > 1}
    return found or {grid.dilation[0]}


def pads(spec: Spec, operands: Tensors) -> list[tuple[int, int]] | None:
    """The padding of each axis, if DeformConv can express the call."""
    grid = spec.grid
    if spec.operator != "conv" or grid.rank > 2 or not set(spec.borders) <= set(ZERO_BORDERS):
        return None
    if math.prod(operands["kernel"].shape[:-3]) != 1:
        return None
    if len(set(grid.strides)) > 1 or len(_dilations(grid)) > 1:
        return None
    if not is_static(*grid.pad_low) or min(grid.pad_low) < 0:
        return None
    found = []
    axes = (grid.levels[0].space, grid.out, grid.taps, grid.strides, grid.pad_low, grid.dilation)
    for size, out, taps, stride, low, step in zip(*axes, strict=True):
        # A `Grid` stores the output's size, but not the padding after the image. With a symbolic
        # size that padding cannot be computed, so each candidate is tried.
        needed = (out - 1) * stride + (taps - 1) * step + 1 - size - low
        others = [max(needed, 0)] if is_static(needed) else range(low + taps * step)
        for high in [low, *others]:
            if Window((size,), (taps,), (stride,), ((low, high),), (step,)).gives((out,)):
                found.append((low, high))
                break
    return found if len(found) == grid.rank else None


def convolve(term: Term, operands: Tensors, padding: list[tuple[int, int]]) -> Tensor:
    """Writes the DeformConv node. A 1D input becomes an image of one row."""
    grid, graph = term.spec.grid, operands["x"].graph
    images, row = math.prod(term.batch), (1,) * (2 - grid.rank)
    out, taps = (*row, *grid.out), (*row, *grid.taps)
    groups = offset_groups(operands)

    def channels_first(array: Tensor, space: tuple[int, ...], *tail: int) -> Tensor:
        array = array.expand(*term.batch, math.prod(space), *tail)
        return array.reshape(images, *space, math.prod(tail)).transpose(0, 3, 1, 2)

    x, kernel, offsets = operands["x"], operands["kernel"], operands["offsets"]
    if row:
        offsets = graph.concatenate([graph.constant(0.0).expand(*offsets.shape), offsets], -1)
    image = channels_first(x, (*row, *grid.levels[0].space), x.shape[-1])
    low, high = zip(*[(0, 0)] * len(row), *padding, strict=True)
    # TensorRT's parser also refuses pads that differ between an axis' ends, and an empty input in
    # the place of the bias.
    if len({*low, *high}) > 1:
        space = (sum(sizes) for sizes in zip(image.shape[2:], low, high, strict=True))
        widths = graph.sizes(0, 0, *low, 0, 0, *high)
        image, low = graph.node("Pad", [image, widths], (*image.shape[:2], *space)), (0, 0)
    inputs = [
        image,
        kernel.reshape(*taps, *kernel.shape[-2:]).transpose(3, 2, 0, 1),
        channels_first(offsets, out, groups, grid.tap_count, 2),
        graph.constant([0.0] * kernel.shape[-1]),
    ]
    if "mask" in operands:
        inputs.append(channels_first(operands["mask"], out, groups, grid.tap_count))
    result = graph.node(
        "DeformConv",
        inputs,
        (images, kernel.shape[-1], *out),
        kernel_shape=list(taps),
        strides=[grid.strides[0]] * 2,
        dilations=[*_dilations(grid)] * 2,
        pads=[*low, *low],
        group=term.spec.feature_groups,
        offset_group=groups,
    )
    return result.transpose(0, 2, 3, 1)
