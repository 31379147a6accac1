"""RoIAlign as torchvision and MMCV have it: channels first, and an image's index in each box."""

import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import Options, PerAxis, integer, is_finite_number, is_sequence
from jax_dcn._checks.operands import float_array, require_static
from jax_dcn._core.mesh import on_any_mesh
from jax_dcn._ops.roi import Pooling, checked_maps
from jax_dcn._static.sizes import wide_dtype


def torchvision_roi_align(
    input: ArrayLike,
    boxes: ArrayLike | Sequence[ArrayLike],
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> jax.Array:
    """`torchvision.ops.roi_align`, with its arguments and layouts.

    Args:
        input: `(N, C, H, W)`.
        boxes: `(R, [image, x1, y1, x2, y2])`, or a list with an `(R, 4)` array for each image. A
            box whose index names no image gives NaN.
        output_size: The number of bins: an int, or (height, width).
        spatial_scale: Turns the boxes' coordinates into pixels of `input`.
        sampling_ratio: A bin's samples on each axis. Below 1, it is the bin's size in pixels,
            rounded up.
        aligned: Subtracts 0.5 after scaling. Without it, a box's sides are at least 1.

    Returns:
        `(R, C, *output_size)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import torchvision_roi_align
        >>> torchvision_roi_align(jnp.ones((1, 3, 8, 8)), jnp.array([[0.0, 1, 1, 5, 6]]), 2).shape
        (1, 3, 2, 2)
    """
    x = _image("input", input)
    rows = _joined(boxes, x) if isinstance(boxes, list | tuple) else _rows("boxes", boxes)
    return _pool(_pooling(output_size, [spatial_scale], sampling_ratio, aligned), [x], rows)


def torchvision_multi_scale_roi_align(
    x: Mapping[str, ArrayLike],
    boxes: Sequence[ArrayLike],
    image_shapes: Sequence[tuple[int, int]],
    *,
    featmap_names: Sequence[str],
    output_size: PerAxis,
    sampling_ratio: int,
    canonical_scale: float = 224,
    canonical_level: int = 4,
) -> jax.Array:
    """`torchvision.ops.MultiScaleRoIAlign`: pools each box from the map that suits its size.

    The positional arguments are those of the module's call, and the keywords of its constructor.

    Args:
        x: Maps of `(N, C, H, W)` by name. They are read from the largest to the smallest, and
            maps of one size in the order of `x`.
        boxes: For each image, `(R, [x1, y1, x2, y2])` in its pixels.
        image_shapes: Each image's (height, width), known at trace time. They give the maps' scales.
        featmap_names: The maps of `x` to use.
        output_size: The number of bins: an int, or (height, width).
        sampling_ratio: A bin's samples on each axis. Below 1, it is the bin's size in pixels,
            rounded up.
        canonical_scale: A box with the area of a square of this side reads the map whose stride is
            2 to the power of `canonical_level`. Each doubling of the side takes the next map.
        canonical_level: See `canonical_scale`.

    Returns:
        `(R, C, *output_size)`, for the boxes of all images in turn.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import torchvision_multi_scale_roi_align as pool
        >>> maps = {"0": jnp.ones((1, 1, 32, 32)), "1": jnp.full((1, 1, 16, 16), 2.0)}
        >>> boxes = [jnp.array([[0.0, 0, 40, 40], [0, 0, 120, 120]])]
        >>> options = {"featmap_names": ["0", "1"], "output_size": 1, "sampling_ratio": 2}
        >>> pool(maps, boxes, [(128, 128)], **options).ravel().tolist()
        [1.0, 2.0]
    """
    maps, height = _pyramid(x, featmap_names), _greatest_height(image_shapes)
    powers = [round(math.log2(height / one.shape[2])) for one in maps]
    # torchvision has a level for each doubling from the first stride to the last. Level i reads
    # map i, whatever its stride, so further maps go unread.
    level_powers = range(powers[0], powers[-1] + 1)
    if len(level_powers) > len(maps):
        raise ValueError(
            f"x has maps with the strides {[2**power for power in powers]} in an image of height "
            f"{height}, for which torchvision gives the largest boxes zeros; expected each stride "
            "to be at most twice the one before."
        )
    maps, powers = maps[: len(level_powers)], powers[: len(level_powers)]
    rows = _joined(boxes, maps[0])
    areas = (rows[:, 3] - rows[:, 1]) * (rows[:, 4] - rows[:, 2])
    # torchvision takes the floor of a logarithm plus 1e-6. These are the areas where that steps.
    steps = [canonical_scale**2 * 4 ** (p - canonical_level - 1e-6) for p in level_powers[1:]]
    levels = sum(
        ((areas >= step).astype(jnp.int32) for step in steps), jnp.zeros_like(areas, jnp.int32)
    )
    pooling = _pooling(output_size, [2.0**-power for power in powers], sampling_ratio, False)
    return _pool(pooling, maps, rows, None, levels)


def mmcv_deform_roi_pool(
    input: ArrayLike,
    rois: ArrayLike,
    offset: ArrayLike | None,
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> jax.Array:
    """`mmcv.ops.deform_roi_pool`: an aligned `torchvision_roi_align` whose bins are moved.

    Args:
        input: `(N, C, H, W)`.
        rois: `(R, [image, x1, y1, x2, y2])`.
        offset: `(R, [x, y], *output_size)`, in units of `gamma` times the box's size; or `None`, or
            empty. Its gradient is the true derivative, which MMCV's is not near the border.
        output_size: The number of bins: an int, or (height, width).
        spatial_scale: Turns the boxes' coordinates into pixels of `input`.
        sampling_ratio: A bin's samples on each axis. Below 1, it is the bin's size in pixels,
            rounded up.
        gamma: Turns `offset` into a fraction of the box's size.

    Returns:
        `(R, C, *output_size)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import mmcv_deform_roi_pool
        >>> rois, offset = jnp.array([[0.0, 1, 1, 5, 6]]), jnp.zeros((1, 2, 2, 2))
        >>> mmcv_deform_roi_pool(jnp.ones((1, 3, 8, 8)), rois, offset, 2).shape
        (1, 3, 2, 2)
    """
    x, pooling = (
        _image("input", input),
        _pooling(output_size, [spatial_scale], sampling_ratio, True),
    )
    rows, offsets = _rows("rois", rois), None
    if not is_finite_number(gamma):
        raise ValueError(f"gamma is {gamma!r}; expected a finite number.")
    if offset is not None and (moves := float_array("offset", offset)).shape != (0,):
        if moves.shape != (expected := (rows.shape[0], 2, *pooling.size)):
            raise ValueError(
                f"offset has shape {moves.shape}; expected (R, [x, y], *output_size) = {expected}."
            )
        offsets = jnp.moveaxis(jnp.flip(moves, 1), 1, -1)
        offsets = float(gamma) * offsets.astype(wide_dtype(offsets.dtype, x.dtype))
    return _pool(pooling, [x], rows, offsets)


def _image(name: str, value: ArrayLike) -> jax.Array:
    x = float_array(name, value)
    if x.ndim != 4:
        raise ValueError(f"{name} has shape {x.shape}; expected (N, C, H, W).")
    require_static(name, x, x.shape[1:2], "channels")
    return x


def _pyramid(x: Any, names: Sequence[str]) -> list[jax.Array]:
    """The named maps, ordered by size, because `jit` reorders a plain dict by its keys."""
    if not isinstance(x, Mapping) or not any(name in names for name in x):
        raise ValueError(f"x must be a dict that has some of featmap_names, {names!r}.")
    maps = {name: _image(f"x[{name!r}]", x[name]) for name in x if name in names}
    checked_maps("x", [jnp.moveaxis(one, 1, -1) for one in maps.values()], 2)

    def by_size(some: Sequence[str]) -> list[str]:
        return sorted(some, key=lambda name: maps[name].shape[2:], reverse=True)

    order = by_size(list(maps))
    if not isinstance(x, OrderedDict) and order != by_size(sorted(maps, key=names.index)):
        raise ValueError(
            f"x has maps of one size, whose order is {order} in x but {names!r} in featmap_names. "
            "jit reorders a plain dict, so pass an OrderedDict."
        )
    return [maps[name] for name in order]


def _greatest_height(image_shapes: Any) -> int:
    shapes = list(image_shapes) if is_sequence(image_shapes) else []
    if not shapes or not all(is_sequence(shape) and len(shape) == 2 for shape in shapes):
        raise ValueError(
            f"image_shapes is {image_shapes!r}; expected a list with a (height, width) for each "
            "image, known at trace time."
        )
    return max(integer("image_shapes", height) for height, _ in shapes)


def _pooling(size: Any, scales: Sequence[Any], ratio: Any, aligned: Any) -> Pooling:
    ratio = max(integer("sampling_ratio", ratio, None), 0) or None
    options = Options("zeros", None, None, False)
    return Pooling.checked(2, size, scales, ratio, aligned, options, len(scales))


def _rows(name: str, value: Any) -> jax.Array:
    rows = float_array(name, value)
    if rows.ndim != 2 or rows.shape[1] != 5:
        raise ValueError(
            f"{name} has shape {rows.shape}; expected (R, 5), with rows of (image, x1, y1, x2, y2)."
        )
    return rows


def _joined(boxes: Sequence[Any], x: jax.Array) -> jax.Array:
    arrays = [float_array(f"boxes[{image}]", some) for image, some in enumerate(boxes)]
    shapes = [array.shape for array in arrays]
    if not 0 < len(shapes) <= x.shape[0] or any(shape[1:] != (4,) for shape in shapes):
        raise ValueError(
            f"boxes is a list of the shapes {shapes}; expected an (R, 4) array for each of the "
            f"{x.shape[0]} images, with rows of (x1, y1, x2, y2)."
        )
    # An image's index must stay exact, and bfloat16 holds integers exactly only up to 256.
    wide = wide_dtype(*(array.dtype for array in arrays))
    return jnp.concatenate(
        [jnp.pad(a.astype(wide), ((0, 0), (1, 0)), constant_values=i) for i, a in enumerate(arrays)]
    )


def _pool(
    pooling: Pooling,
    maps: list[jax.Array],
    rows: jax.Array,
    offsets: Any = None,
    levels: Any = None,
) -> jax.Array:
    def evaluate(maps: list[jax.Array], rows: jax.Array, offsets: Any, levels: Any) -> jax.Array:
        index = rows[:, 0].astype(wide_dtype(rows.dtype))
        known = (index >= 0) & (index < jnp.asarray(maps[0].shape[0], index.dtype))
        images = jnp.where(known, index, -1).astype(jnp.int32)
        x1, y1, x2, y2 = jnp.unstack(rows[:, 1:], axis=1)
        boxes, maps = jnp.stack([y1, x1, y2, x2], 1), [jnp.moveaxis(x, 1, -1) for x in maps]
        return jnp.moveaxis(pooling.apply(maps, boxes, offsets, levels, images), -1, 1)

    return on_any_mesh(evaluate, 0)(maps, rows, offsets, levels)
