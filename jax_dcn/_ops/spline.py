"""The coefficients of the cubic B-spline that passes through an array's pixels.

On each axis they solve `c[i - 1] + 4 c[i] + c[i + 1] = 6 x[i]`. On an endless row, a pixel's share
of the coefficient j pixels away is `sqrt(3) * POLE ** j`. That dies away so fast that a short
filter over the extended row is as exact as the usual recursion, and it has no loop.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border
from jax_dcn._core.mesh import on_any_mesh
from jax_dcn._geometry import Along, as_int32
from jax_dcn._ops.staging import staged
from jax_dcn._static.sizes import is_static, wide_dtype

POLE = math.sqrt(3) - 2
# A sample at a pixel's centre gives weight to just one coefficient beyond the edge. These
# extensions of the pixels give that coefficient the value that the border rule reads there.
_EXTENSIONS = {"zeros": "odd", "edge": "symmetric"}


class Extension(NamedTuple):
    """How the pixels go on beyond both ends of an axis."""

    rule: str  # A border rule, or "odd": a zero, and then the mirror image with its sign changed.
    margin: int = 0  # The coefficients that are wanted beyond each end.


def spline_coefficients(x: ArrayLike, rank: int, *, border: Border = "zeros") -> jax.Array:
    """The coefficients of the cubic B-spline that passes through the pixels of `x`.

    Sampling them with `interpolation="bspline"` and the same `border` gives `x` at every pixel's
    centre, and a smooth curve in between.

    Args:
        x: `(*batch, *space, C)`.
        rank: The number of spatial axes: 1, 2 or 3.
        border: The rule with which the result will be sampled, or one per axis.

    Returns:
        An array of the same shape, in float32, or in float64 if `x` is.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> coefficients = jax_dcn.spline_coefficients(jnp.array([[1.0], [4.0], [9.0]]), 1)
        >>> found = jax_dcn.warp(coefficients, jnp.zeros((3, 1)), interpolation="bspline")
        >>> [round(value, 4) for value in found.ravel().tolist()]
        [1.0, 4.0, 9.0]
    """
    x, rank = operands.float_array("x", x), arguments.integer("rank", rank, None)
    if not 1 <= rank <= 3:
        raise ValueError(f"rank is {rank}; expected 1, 2 or 3, the number of spatial axes of x.")
    operands.spatial_shape(x, rank)
    borders = arguments.border_rules(border, rank)
    arguments.check_cubic_borders(borders)
    return _of_image("spline_coefficients", borders, x)


@staged(static=1)
def _of_image(borders: tuple[str, ...], x: jax.Array) -> jax.Array:
    x, batch_rank = x.astype(wide_dtype(x.dtype)), x.ndim - len(borders) - 1
    rules = (Extension(_EXTENSIONS.get(border, border)) for border in borders)
    return coefficients(x, dict(enumerate(rules, batch_rank))) if 0 not in x.shape else x


def reach(dtype: Any) -> int:
    """The distance beyond which a pixel's share of a coefficient is lost in rounding."""
    return math.ceil(math.log(np.finfo(dtype).eps, -POLE))


def is_short(size: Any, dtype: Any) -> bool:
    """Whether extending an axis by the filter's reach would add much to its size."""
    return is_static(size) and size <= 4 * reach(dtype)


def coefficients(x: jax.Array, axes: Mapping[int, Extension], fill: Any = None) -> jax.Array:
    """Filters `x` along `axes`. A `fill` replaces the zeros of the rule "zeros"."""

    def along_all(x: jax.Array, fill: Any) -> jax.Array:
        # A margin multiplies the size of a short axis, so those come last.
        for axis in sorted(axes, key=lambda axis: is_short(x.shape[axis], x.dtype)):
            step = _multiplied if is_short(x.shape[axis], x.dtype) else _filtered
            x = step(x, axis, axes[axis], fill)
        return x

    with jax.numpy_dtype_promotion("standard"):
        return on_any_mesh(along_all, min(axes, default=0))(x, fill)


def _multiplied(x: jax.Array, axis: int, extension: Extension, fill: Any) -> jax.Array:
    """`_filtered` as a product with its matrix, which needs no extended copy of x."""
    size = x.shape[axis]
    matrix = _filtered(jnp.eye(size, dtype=x.dtype), 0, extension, None)
    found = lax.dot_general(x, matrix, (((axis,), (1,)), ((), ())), precision="highest")
    if fill is not None:
        shares = _filtered(jnp.zeros(size, x.dtype), 0, extension, fill)
        found += jnp.expand_dims(shares, range(x.ndim - 1))
    return jnp.moveaxis(found, -1, axis)


def _filtered(x: jax.Array, axis: int, extension: Extension, fill: Any) -> jax.Array:
    size, far, margin = x.shape[axis], reach(x.dtype), extension.margin

    def inner(pixels: jax.Array) -> jax.Array:
        # Scaling before slicing lets XLA fuse the gradient too. The smallest are added first.
        steps = sorted(range(-far, far + 1), key=abs, reverse=True)
        length = pixels.shape[axis] - 2 * far
        terms = (
            lax.slice_in_dim(pixels * share, start, start + length, axis=axis)
            for start, share in ((far + s, math.sqrt(3) * POLE ** abs(s)) for s in steps)
        )
        return functools.reduce(jnp.add, terms)

    def near_border(first: Any, count: Any) -> jax.Array:
        return inner(_extended(x, axis, extension.rule, fill, first - far, count + 2 * far))

    if not is_static(size) or is_short(size, x.dtype):
        return near_border(-margin, size + 2 * margin)
    # Most coefficients need no border. Filtering an extended copy takes longer, and in the gradient
    # XLA would store each of its terms.
    low, high = (near_border(first, far + margin) for first in (-margin, size - far))
    return jnp.concatenate([low, inner(x), high], axis)


def _extended(x: jax.Array, axis: int, rule: str, fill: Any, first: Any, count: Any) -> jax.Array:
    """`count` pixels from the one at `first`, which may lie outside."""
    size = as_int32(x.shape[axis])

    def folded(cells: jax.Array, size: Any, border: str) -> tuple[jax.Array, jax.Array]:
        return Along(cells, cells, jnp.ones((), bool), size, border).pixel(0)

    cells = lax.iota(jnp.int32, count) + as_int32(first)
    if rule == "odd":  # The mirrors stand on the zeros at -1 and at `size`.
        index = folded(cells + 1, size + 2, "reflect")[0] - 1
    else:
        index = folded(cells, size, rule)[0]
    pixels = operands.take(x, index, axis)
    if rule not in ("zeros", "odd"):
        return pixels
    others = [other for other in range(x.ndim) if other != axis]
    if rule == "odd":
        is_mirrored = cells % (2 * size + 2) > size
        pixels = jnp.where(jnp.expand_dims(is_mirrored, others), -pixels, pixels)
    exists = jnp.expand_dims(folded(index, size, "zeros")[1], others)
    return jnp.where(exists, pixels, 0 if fill is None else fill)
