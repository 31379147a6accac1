"""`grid_sample` and deformable attention, with their originals' arguments and layouts."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import one_of
from jax_dcn._checks.operands import float_array, image
from jax_dcn._geometry import rounded_product
from jax_dcn._ops.attention import deform_attention, level_spaces
from jax_dcn._ops.points import sample_points
from jax_dcn._static.sizes import MAX_EXTENT, wide_dtype
from jax_dcn._static.spec import BorderRule, Interpolation

_TORCH_MODES: dict[str, Interpolation] = {
    "bilinear": "linear",
    "nearest": "nearest",
    "bicubic": "cubic",
}
# Opsets 16 to 19 have PyTorch's names.
_ONNX_MODES: dict[str, Interpolation] = {"linear": "linear", "cubic": "cubic", **_TORCH_MODES}


def torch_grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> jax.Array:
    """`torch.nn.functional.grid_sample`, with PyTorch's gradients on the borders too.

    Args:
        input: The image, `(N, C, *space)`, with 2 or 3 spatial axes.
        grid: `(N, *out, [x, y[, z]])`, where -1 to 1 spans the image. It may have another dtype
            than the image.
        mode: `"bilinear"`, `"bicubic"` or `"nearest"`. The last also takes integer and boolean
            images.
        padding_mode: What lies outside the image: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: Whether -1 and 1 are the centres of the first and last pixels. By default,
            they are their outer edges.

    Returns:
        `(N, C, *out)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import torch_grid_sample
        >>> image, middle = jnp.array([[[[0.0, 2.0], [4.0, 6.0]]]]), jnp.zeros((1, 1, 1, 2))
        >>> torch_grid_sample(image, middle).item()
        3.0
    """
    one_of("mode", mode, _TORCH_MODES)
    aligned = _flag("align_corners", False if align_corners is None else align_corners)
    border = _border(padding_mode, aligned)
    x, positions = _in_pixels("input", image(input, mode, "input"), grid, aligned, ranks=(2, 3))
    if border != "zeros" and mode != "bicubic":
        positions = list(map(functools.partial(_folded, border), positions, x.shape[2:]))
    return _sample(x, positions, _TORCH_MODES[mode], border)


def onnx_grid_sample(
    X: ArrayLike,
    grid: ArrayLike,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> jax.Array:
    """ONNX's `GridSample`. ONNX defines no gradients; these are those of `sample_points`.

    Args:
        X: The image, `(N, C, *space)`, with 1, 2 or 3 spatial axes.
        grid: `(N, *out, [x, y[, z]])`, where -1 to 1 spans the image. It may have another dtype
            than the image.
        align_corners: 1 if -1 and 1 are the centres of the first and last pixels, and 0 if they are
            their outer edges.
        mode: `"linear"`, `"cubic"` or `"nearest"`. The names of opsets 16 to 19, `"bilinear"` and
            `"bicubic"`, work too.
        padding_mode: What lies outside the image: `"zeros"`, `"border"` or `"reflection"`.

    Returns:
        `(N, C, *out)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import onnx_grid_sample
        >>> image, middle = jnp.array([[[[0.0, 2.0], [4.0, 6.0]]]]), jnp.zeros((1, 1, 1, 2))
        >>> onnx_grid_sample(image, middle).item()
        3.0
    """
    one_of("mode", mode, _ONNX_MODES)
    aligned = _flag("align_corners", align_corners)
    x, positions = _in_pixels("X", image(X, mode, "X"), grid, aligned, ranks=(1, 2, 3))
    return _sample(x, positions, _ONNX_MODES[mode], _border(padding_mode, aligned))


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} is {value!r}; expected True or False, known at trace time.")
    return bool(value)


def _border(padding_mode: str, aligned: bool) -> BorderRule:
    rules: dict[str, BorderRule] = {
        "zeros": "zeros",
        "border": "edge",
        "reflection": "reflect" if aligned else "symmetric",
    }
    one_of("padding_mode", padding_mode, rules)
    return rules[padding_mode]


def _in_pixels(
    name: str, x: jax.Array, grid: ArrayLike, aligned: bool, ranks: tuple[int, ...]
) -> tuple[jax.Array, list[jax.Array]]:
    """The image, checked, and the positions on each of its axes."""
    grid = float_array("grid", grid)
    rank = x.ndim - 2
    if rank not in ranks or 0 in x.shape[2:]:
        raise ValueError(
            f"{name} has shape {x.shape}; expected (N, C, *space) with a batch axis and "
            f"{' or '.join(map(str, ranks))} spatial axes, none of them empty."
        )
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        first = grid.shape[1:2] == (rank,) != grid.shape[-1:]
        raise ValueError(
            f"grid has shape {grid.shape}; for {name} {x.shape}, expected ({x.shape[0]}, *out, "
            f"{rank}) with {rank} axes in out."
            + " It looks channels-first: pass jnp.moveaxis(grid, 1, -1)."
            * first
        )
    # An infinite coordinate becomes a finite one that is still beyond every image. With aligned
    # corners, an axis of size 1 multiplies it by zero, which would otherwise give NaN.
    bound = 4.0 * MAX_EXTENT
    grid = jnp.clip(grid.astype(wide_dtype(grid.dtype, x.dtype)), -bound, bound)

    def position(axis: int, size: int) -> jax.Array:
        share = (grid[..., rank - 1 - axis] + 1) / 2
        return share * (size - 1) if aligned else rounded_product(share, size) - 0.5

    return x, [position(axis, size) for axis, size in enumerate(x.shape[2:])]


def _folded(border: str, position: jax.Array, size: int) -> jax.Array:
    """Moves positions into the image by the border rule, as PyTorch does before it samples.

    Doing that first decides which pixel a tie rounds to, and the gradient on the border.
    """
    near = abs(position) < MAX_EXTENT  # Huge and NaN positions are left to the operator.
    folded = jnp.where(near, position, 0)
    if border != "edge":
        mirror, period = (0, 2 * size - 2) if border == "reflect" else (-0.5, 2 * size)
        period = jax.core.max_dim(period, 1)
        distance = abs(folded - mirror) % period
        folded = jnp.minimum(distance, period - distance) + mirror
    clipped = lax.stop_gradient(jnp.clip(folded, 0, size - 1))
    return jnp.where(near, jnp.where((folded > 0) & (folded < size - 1), folded, clipped), position)


def _sample(
    x: jax.Array, positions: list[jax.Array], interpolation: Interpolation, border: BorderRule
) -> jax.Array:
    x, points = jnp.moveaxis(x, 1, -1), jnp.stack(positions, -1)
    return jnp.moveaxis(sample_points(x, points, interpolation=interpolation, border=border), -1, 1)


def mmcv_multi_scale_deformable_attention(
    value: ArrayLike,
    value_spatial_shapes: Any,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    *,
    border: BorderRule = "zeros",
) -> jax.Array:
    """MMCV's `multi_scale_deformable_attn_pytorch`: its attention as built on `grid_sample`.

    Args:
        value: `(N, S, G, C / G)`.
        value_spatial_shapes: Each level's (height, width), known at trace time.
        sampling_locations: `(N, Q, G, L, P, [x, y])`, where 0 to 1 spans a level.
        attention_weights: `(N, Q, G, L, P)`.
        border: `"zeros"` is this form's. `"open"`, the CUDA form's, differs only in gradients.

    Returns:
        `(N, Q, C)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import mmcv_multi_scale_deformable_attention as attention
        >>> value = jnp.arange(4.0).reshape(1, 4, 1, 1)
        >>> middle, weight = jnp.full((1, 1, 1, 1, 1, 2), 0.5), jnp.ones((1, 1, 1, 1, 1))
        >>> attention(value, [(2, 2)], middle, weight).item()
        1.5
    """
    one_of("border", border, ("open", "zeros"))
    value = float_array("value", value)
    points = float_array("sampling_locations", sampling_locations)
    weights = float_array("attention_weights", attention_weights)
    spaces = level_spaces(value_spatial_shapes)
    if value.ndim != 4 or len(spaces[0]) != 2:
        raise ValueError(
            f"value has shape {value.shape}, and value_spatial_shapes is {spaces}; expected "
            "(N, S, heads, C / heads), and a (height, width) for each level."
        )
    batch, pixels, heads, width = value.shape
    shape, levels = points.shape, len(spaces)
    if len(shape) != 6 or (shape[0], *shape[2:4], shape[5]) != (batch, heads, levels, 2):
        raise ValueError(
            f"sampling_locations has shape {shape}; for value {value.shape} and {levels} levels, "
            f"expected (N, Q, heads, levels, P, 2) = ({batch}, Q, {heads}, {levels}, P, 2)."
        )
    if weights.shape != shape[:-1]:
        raise ValueError(
            f"attention_weights has shape {weights.shape}; expected {shape[:-1]}, a weight for "
            "each of sampling_locations."
        )
    samples = (*shape[:3], levels * shape[4])
    return deform_attention(
        value.reshape(batch, pixels, heads * width),
        spaces,
        jnp.flip(points, -1).reshape(*samples, 2),
        weights.reshape(samples),
        border=border,
    )


def mmcv_multi_scale_deformable_attn_function(
    value: ArrayLike,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: ArrayLike,
    attention_weights: ArrayLike,
    im2col_step: Any,
) -> jax.Array:
    """MMCV's `MultiScaleDeformableAttnFunction.apply`: its CUDA form, whose border is `"open"`.

    Args:
        value: `(N, S, G, C / G)`.
        value_spatial_shapes: Each level's (height, width), known at trace time.
        value_level_start_index: Where each level starts in S. The levels must follow one another.
            Other starts are an error, or give NaN if they are traced.
        sampling_locations: `(N, Q, G, L, P, [x, y])`, where 0 to 1 spans a level.
        attention_weights: `(N, Q, G, L, P)`.
        im2col_step: Has no effect.

    Returns:
        `(N, Q, C)`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import mmcv_multi_scale_deformable_attn_function as attention
        >>> value = jnp.arange(4.0).reshape(1, 4, 1, 1)
        >>> middle, weight = jnp.full((1, 1, 1, 1, 1, 2), 0.5), jnp.ones((1, 1, 1, 1, 1))
        >>> attention(value, [(2, 2)], [0], middle, weight, 64).item()
        1.5
    """
    result = mmcv_multi_scale_deformable_attention(
        value, value_spatial_shapes, sampling_locations, attention_weights, border="open"
    )
    sizes = map(math.prod, level_spaces(value_spatial_shapes)[:-1])
    expected, given = [*itertools.accumulate(sizes, initial=0)], value_level_start_index
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        starts = jnp.asarray(given)
        return jnp.where(
            jnp.array_equal(starts, jnp.asarray(expected, starts.dtype)), result, np.nan
        )
    if np.asarray(given).tolist() != expected:
        raise ValueError(
            f"value_level_start_index is {given}; expected {expected}, where each of "
            "value_spatial_shapes starts if the levels follow one another."
        )
    return result
