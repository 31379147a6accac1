"""Where a sample lies on one axis, and what its pixels weigh. xla_ffi/common has the same rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_dcn._static.sizes import MAX_EXTENT, is_static
from jax_dcn._static.spec import KEYS_A, ZERO_BORDERS


class Along(NamedTuple):
    """On one axis, a sample lies between the pixels `cell` and `cell + 1`."""

    cell: jax.Array
    fraction: jax.Array  # NaN for a NaN offset, which so reaches this sample's value alone.
    inside: jax.Array  # Whether it touches the image on this axis. If not, all corners read zero.
    size: Any  # Of its level.
    border: str

    def pixel(self, side: int) -> tuple[jax.Array, jax.Array]:
        """The pixel that `cell + side` reads by the border rule, and whether there is one."""
        index, size = self.cell + side, self.size
        if self.border in ZERO_BORDERS:
            return index, self.inside & (index >= 0) & (index < size)
        if self.border == "edge":
            return jnp.clip(index, 0, size - 1), self.inside
        if self.border == "wrap":
            return index % size, self.inside
        repeats_edge = self.border == "symmetric"
        period = 2 * size if repeats_edge else jnp.maximum(2 * size - 2, 1)
        index %= period
        return jnp.minimum(index, period - repeats_edge - index), self.inside


def place_along(offset: jax.Array, base: Any, size: Any, border: str, nearest: bool) -> Along:
    near, far = abs(offset) < MAX_EXTENT, abs(offset) >= MAX_EXTENT  # NaN is neither.
    whole = jnp.floor(jnp.where(near, offset, 0))
    fraction = jnp.where(far, 0, offset - whole)
    cell = base + whole.astype(jnp.int32)
    if nearest:
        cell += ((fraction > 0.5) | ((fraction == 0.5) & (cell & 1 == 1))).astype(jnp.int32)
        fraction = jnp.where(near, 0, fraction)
    inside = near
    if border in ZERO_BORDERS:
        inside &= (cell >= -1) & (cell < size)
    if border == "open":
        inside &= (cell >= 0) | (fraction > 0)
    if border == "edge":
        cell, inside = jnp.where(far, jnp.where(offset > 0, size, -2), cell), near | far
    return Along(cell, fraction, inside, size, border)


def place_value_along(offset: jax.Array, base: Any, size: int, border: str, nearest: bool) -> Along:
    """`place_along` in fewer steps, for a caller that tests each pixel and takes no gradient.

    A sample that reads nothing has an arbitrary cell and fraction, and a nearest one an arbitrary
    fraction. The caller must look for NaN offsets itself.
    """
    # Rounding the offset alone takes halves to an even pixel only if the base is even.
    if border == "open" or (nearest and (isinstance(base, jax.Array) or base % 2)):
        return place_along(offset, base, size, border, nearest)
    whole, far = jnp.round(offset) if nearest else jnp.floor(offset), abs(offset) >= MAX_EXTENT
    cell, fraction = whole.astype(jnp.int32), offset - whole
    if border == "edge":
        cell, fraction = jnp.clip(cell, -1 - base, size - 1 - base), jnp.where(far, 0, fraction)
    # A huge offset's cell saturates or overflows, but stays outside a border of zeros.
    inside = jnp.ones((), bool) if border in ("zeros", "edge") else ~far
    return Along(cell + base, fraction, inside, size, border)


def as_int32(size: Any) -> Any:
    return np.int32(size) if is_static(size) else jnp.asarray(size, jnp.int32)


def rounded_product(a: jax.Array, b: Any) -> jax.Array:
    """A product of coordinates, clipped to a value that is still beyond every image.

    The clip keeps it from being fused with a later sum, which would move a pixel's centre into the
    cell before it, and only on some processors.
    """
    product, limit = a * b, 2.0 * MAX_EXTENT
    return jnp.where(abs(product) > limit, jnp.sign(product) * limit, product)


def corner_weights(
    fractions: Sequence[jax.Array], scale: Any = None, slope_axis: int | None = None
) -> list[Any]:
    """The corners' weights in row-major order or, given `slope_axis`, their derivatives on it."""
    weights = [1.0 if scale is None else scale]
    for axis, fraction in enumerate(fractions):
        sides = (-1.0, 1.0) if axis == slope_axis else (1 - fraction, fraction)
        weights = [weight * side for weight in weights for side in sides]
    return weights


def cubic_weights(interpolation: str, fraction: Any) -> list[Any]:
    """Of the four pixels around a sample. Takes anything with arithmetic, such as ONNX values."""

    def inner(d: Any) -> Any:
        if interpolation == "bspline":
            return (d * 0.5 - 1) * d * d + 2 / 3
        return (d * (KEYS_A + 2) - (KEYS_A + 3)) * d * d + 1

    def outer(d: Any, rest: Any) -> Any:
        return rest * rest * (rest * (1 / 6) if interpolation == "bspline" else d * KEYS_A)

    rest = fraction * -1 + 1
    return [outer(fraction, rest), inner(fraction), inner(rest), outer(rest, fraction)]
