"""RoIAlign, on one map or a pyramid, with bins that may each be moved."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Options, PerAxis
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform
from jax_dcn._geometry import rounded_product
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_EXTENT, wide_dtype
from jax_dcn._static.spec import Implementation, Spec

_MOST_BIN_SAMPLES = 2**24  # The jnp path lists the samples of a bin together.
_LAYOUT = "(*batch, R, 2 * D), with two corners on x's 1, 2 or 3 spatial axes"


def roi_align(
    x: ArrayLike | Sequence[ArrayLike],
    boxes: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    output_size: PerAxis,
    spatial_scale: float | Sequence[float] = 1.0,
    sampling_ratio: int | None = 2,
    aligned: bool = True,
    levels: ArrayLike | None = None,
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Cuts each box into bins, and averages samples of `x` in each, over 1, 2 or 3 spatial axes.

    A sample below -1 or above the image's size counts as zero; any other is clamped into the image.

    Args:
        x: `(*batch, *space, C)`, or a pyramid: a list of such maps, each of its own size.
        boxes: `(*batch, R, 2 * D)`: the low corner and then the high one, each in axis order, such
            as (y1, x1, y2, x2). Batch axes of size 1 broadcast.
        offsets: `(*batch, R, *output_size, D)`. They move each bin, in units of its box's size.
        output_size: The number of bins: an int, or one per axis.
        spatial_scale: Turns the boxes' coordinates into pixels of `x`. A pyramid needs one for each
            map.
        sampling_ratio: A bin's samples on each axis, or `None` for its size in pixels, rounded up.
        aligned: Subtracts 0.5 after scaling. Without it, a box's sides are at least 1.
        levels: `(*batch, R)`, each box's map in a pyramid, as integers. A box whose level names no
            map gives NaN.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, R, *output_size, C)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x, boxes = jnp.arange(16.0).reshape(4, 4, 1), jnp.array([[0.0, 0.0, 2.0, 4.0]])
        >>> jax_dcn.roi_align(x, boxes, output_size=(1, 2)).ravel().tolist()
        [2.5, 4.5]
    """
    boxes = operands.float_array("boxes", boxes)
    rank = _rank_of(boxes)
    maps = checked_maps("x", x, rank)
    _check_batch(maps[0], boxes)
    options = Options("zeros", implementation, workspace_bytes, reproducible)
    pooling = Pooling.checked(
        rank, output_size, spatial_scale, sampling_ratio, aligned, options, len(maps)
    )
    if offsets is not None:
        offsets = operands.float_array("offsets", offsets)
        _check_offsets(offsets, maps[0].shape[: -rank - 1], (boxes.shape[-2], *pooling.size, rank))
    levels = _checked_levels(levels, maps, boxes)
    return pooling.apply(maps, boxes, offsets, levels)


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The static arguments of `roi_align`."""

    size: tuple[int, ...]
    scales: tuple[float, ...]  # One for each map.
    ratio: int | None
    aligned: bool
    options: Options

    @classmethod
    def checked(
        cls,
        rank: int,
        size: Any,
        scale: Any,
        ratio: Any,
        aligned: Any,
        options: Options,
        maps: int = 1,
    ) -> "Pooling":
        if arguments.is_sequence(size) and len(size) != rank:
            raise ValueError(
                f"output_size is {size!r}; expected one int, or one for each of the boxes' {rank} "
                "spatial axes."
            )
        scales = tuple(scale) if isinstance(scale, list | tuple) else (scale,)
        if not all(isinstance(s, numbers.Real) and not isinstance(s, bool) for s in scales):
            raise TypeError(
                f"spatial_scale is {scale!r}; expected a Python number. For a scale that is an "
                "array, multiply the boxes by it."
            )
        if len(scales) != maps or not all(0 < float(s) < math.inf for s in scales):
            raise ValueError(
                f"spatial_scale is {scale!r}; expected a positive, finite number"
                + (f" for each of the {maps} maps." if maps > 1 else ".")
            )
        if ratio is not None and (ratio := arguments.integer("sampling_ratio", ratio, None)) < 1:
            raise ValueError(
                f"sampling_ratio is {ratio}; expected at least 1, or None for adaptive sampling."
            )
        if ratio is not None and ratio**rank > _MOST_BIN_SAMPLES:
            raise ValueError(
                f"sampling_ratio is {ratio}, which gives each bin more than 2**24 samples. Lower "
                "it, or pass None to follow each bin's size."
            )
        if not isinstance(aligned, bool | np.bool_):
            raise TypeError(f"aligned is {aligned!r}; expected True or False.")
        arguments.check_options(options, rank)
        size = arguments.per_axis("output_size", size, rank)
        return cls(size, tuple(map(float, scales)), ratio, bool(aligned), options)

    def apply(
        self,
        maps: Sequence[jax.Array],
        boxes: jax.Array,
        offsets: jax.Array | None = None,
        levels: jax.Array | None = None,
        images: jax.Array | None = None,
    ) -> jax.Array:
        """Pools the boxes.

        With `images`, each map is a stack of images, and `images` has each box's index in the
        stack.
        """
        grid = Grid.of_boxes([x.shape[-len(self.size) - 1 : -1] for x in maps], self.size)
        spec = arguments.make_spec("pool", grid, self.options, sampling_ratio=self.ratio)
        return _pool(
            "roi_align", spec, self.scales, self.aligned, maps, boxes, offsets, levels, images
        )


@staged(static=3)
def _pool(
    spec: Spec,
    scales: tuple[float, ...],
    aligned: bool,
    maps: Sequence[jax.Array],
    boxes: jax.Array,
    offsets: jax.Array | None,
    levels: jax.Array | None,
    images: jax.Array | None,
) -> jax.Array:
    grid = spec.grid
    dtype = wide_dtype(*(array.dtype for array in jax.tree.leaves((maps, boxes, offsets))))

    def evaluate(
        spec: Spec, batch_rank: int, given: Arrays, offsets: Any, levels: Any, images: Any
    ) -> jax.Array:
        arrays = given | {
            "boxes": _in_pixels(given["boxes"].astype(dtype), levels, scales, aligned)
        }
        if offsets is not None:
            shape = (*offsets.shape[: -grid.rank - 1], 1, grid.tap_count, grid.rank)
            arrays["offsets"] = offsets.reshape(shape)
        if levels is not None or images is not None:
            like = images if levels is None else levels
            named = [jnp.zeros_like(like) if one is None else one for one in (images, levels)]
            arrays["sources"] = jnp.stack(named, -1)
        ordered = {role: arrays.pop(role) for role in spec.map_roles} | arrays
        pooled = deform(spec, batch_rank, ordered)
        return pooled.reshape(*pooled.shape[:-2], *grid.taps, pooled.shape[-1])

    given = dict(zip(spec.map_roles, maps, strict=True)) | {"boxes": boxes}
    return sharded_like_operands(evaluate, spec, boxes.ndim - 2, given, offsets, levels, images)


def _in_pixels(boxes: jax.Array, levels: Any, scales: Sequence[float], aligned: bool) -> jax.Array:
    """The low corners and the sides, rounded as torchvision rounds them."""
    rank, scale = _rank_of(boxes), jnp.asarray(scales[0], boxes.dtype)
    # No constant arrays here: `shard_map` over part of an explicit mesh cannot close over them.
    for level, own in enumerate(scales[1:], 1):
        scale = jnp.where(levels[..., None] == level, jnp.asarray(own, boxes.dtype), scale)
    corners = rounded_product(boxes, scale) - 0.5 * aligned
    low, high = corners[..., :rank], corners[..., rank:]
    sides = high - low
    if not aligned:  # A huge coordinate must stay huge, so that its box reads nothing.
        sides = jnp.where((sides < 1) & (high > -MAX_EXTENT), 1, sides)
    return jnp.concatenate([low, sides], -1)


def checked_maps(name: str, x: Any, rank: int) -> list[jax.Array]:
    """One map, or those of a pyramid, with their channels last."""
    if not isinstance(x, list | tuple):
        return [operands.float_array(name, x)]
    maps = [operands.float_array(f"{name}[{level}]", some) for level, some in enumerate(x)]
    kinds = {(m.ndim, m.shape[: -rank - 1], m.shape[-1:], m.dtype) for m in maps}
    if len(kinds) != 1 or any(0 in m.shape[-rank - 1 : -1] for m in maps):
        raise ValueError(
            f"{name} has the maps {[f'{m.dtype}{list(m.shape)}' for m in maps]}; expected one or "
            "more with the same batch, channels and dtype, and with at least one pixel each."
        )
    return maps


def _checked_levels(levels: Any, maps: Sequence[jax.Array], boxes: jax.Array) -> jax.Array | None:
    if levels is None:
        if len(maps) > 1:
            raise ValueError(f"x has {len(maps)} maps, so levels must name each box's map.")
        return None
    levels, batch = operands.integer_array("levels", levels), maps[0].shape[: boxes.ndim - 2]
    if levels.shape[-1:] != boxes.shape[-2:-1] or not operands.batches_fit(
        levels.shape[:-1], batch
    ):
        raise ValueError(
            f"levels has shape {levels.shape}; expected (*batch, R) = {(*batch, boxes.shape[-2])}."
        )
    # The range is tested before the conversion to int32, which would turn 2^32 into 0.
    return jnp.where((levels >= 0) & (levels < len(maps)), levels.astype(jnp.int32), -1)


def _rank_of(boxes: jax.Array) -> int:
    if boxes.ndim < 2 or boxes.shape[-1] not in (2, 4, 6):
        indexed = " For rows that begin with an image's index, use compat.torchvision_roi_align."
        cure = indexed * (boxes.shape[-1:] == (5,))
        raise ValueError(f"boxes has shape {boxes.shape}; expected {_LAYOUT}.{cure}")
    return boxes.shape[-1] // 2


def _check_batch(x: jax.Array, boxes: jax.Array) -> None:
    rank = _rank_of(boxes)
    operands.spatial_shape(x, rank)
    if not operands.batches_fit(boxes.shape[:-2], x.shape[: -rank - 1]):
        raise ValueError(
            f"boxes has shape {boxes.shape}; expected {_LAYOUT}. With D = {rank}, x {x.shape} has "
            f"the batch shape {x.shape[: -rank - 1]}. Each batch axis must match, or have size 1 "
            "to be shared."
        )


def _check_offsets(offsets: jax.Array, batch: tuple[int, ...], tail: Sequence[int]) -> None:
    shape, at = offsets.shape, len(batch)
    if shape[at:] != tail or not operands.batches_fit(shape[:at], batch):
        first = shape[at:] == (tail[0], tail[-1], *tail[1:-1]) != tail
        raise ValueError(
            f"offsets has shape {shape}; expected (*batch, R, *output_size, D) = {(*batch, *tail)}."
            + " It looks like MMCV's layout: use compat.mmcv_deform_roi_pool." * first
        )
