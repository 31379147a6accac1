"""`fill_value`: the primitive reads zeros outside the image, so the fill's share is added after."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._geometry import as_int32, corner_weights, cubic_weights, place_along
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.spec import ZERO_BORDERS, Spec


def is_plain_zero(value: Any) -> bool:
    return isinstance(value, numbers.Number) and value == 0


def checked_fill(value: Any, dtype: Any, spec: Spec) -> ArrayLike | None:
    """The value in `dtype`, or None if it changes nothing."""
    if is_plain_zero(value):
        return None
    if set(spec.borders).isdisjoint(ZERO_BORDERS):
        raise ValueError(
            f"fill_value is given, but the border {spec.borders} has no pixels to fill. Pass "
            "border='zeros' for at least one axis."
        )
    is_traced = isinstance(value, jax.core.Tracer)
    given = value if is_traced else np.asarray(value)
    if given.ndim or not (given.dtype.kind in "biu" or jnp.issubdtype(given.dtype, jnp.floating)):
        raise TypeError(f"fill_value is {value!r}; expected one real number.")
    has_floats = jnp.issubdtype(dtype, jnp.floating)
    with np.errstate(over="ignore", invalid="ignore"):
        held = given.astype(dtype)
    if is_traced:
        fits = has_floats or np.can_cast(given.dtype, dtype)
    else:
        fits = np.isfinite(held) == np.isfinite(given) if has_floats else held == given
    if not fits:
        what = f"a traced {given.dtype}, all of whose values" if is_traced else f"{value!r}, which"
        raise ValueError(f"fill_value is {what} the {dtype} of x cannot hold.")
    return held


def filled(
    spec: Spec, samples: jax.Array, offsets: jax.Array, fill: jax.Array, is_a_pixel: bool
) -> jax.Array:
    """Takes samples `(..., C)` of an image that has zeros around it, and offsets `(..., 1, 1, D)`.

    A fill that is not finite spares the samples that give it no weight, unless it `is_a_pixel`.
    """
    wide = wide_dtype(samples.dtype)
    outside, is_inside = _outside(spec, offsets.astype(wide_dtype(offsets.dtype, wide)))
    if spec.nearest:
        is_nan = jnp.isnan(offsets).any((-2, -1)) & jnp.issubdtype(samples.dtype, jnp.floating)
        return _select(is_inside | is_nan, samples, fill)
    outside, fill = outside.astype(wide), fill.astype(wide)
    is_finite = jnp.isfinite(fill)
    if not is_a_pixel:
        is_inside |= (outside == 0) & ~is_finite
    # Even a cotangent of zero, such as that of `nansum`, would turn a slope of NaN into NaN.
    outside = jnp.where(is_finite, outside, lax.stop_gradient(outside))
    return (samples.astype(wide) + jnp.where(is_inside, 0, fill) * outside).astype(samples.dtype)


@functools.partial(jax.checkpoint, static_argnums=0)  # Or training would keep every weight.
def _outside(spec: Spec, offsets: jax.Array) -> tuple[Any, Any]:
    """The weight of the pixels outside the image, and whether a sample reads none of them."""
    grid = spec.grid
    outside: Any = 0.0
    is_inside: Any = True
    for axis, (border, offset) in enumerate(
        zip(spec.borders, jnp.unstack(offsets[..., 0, :], axis=-1), strict=True)
    ):
        if border not in ZERO_BORDERS:
            continue
        size = as_int32(grid.levels[0].space[axis])
        base = as_int32(-grid.pad_low[axis])
        if grid.strides[axis]:
            base += lax.broadcasted_iota(
                jnp.int32, offset.shape, offset.ndim - 1 - grid.rank + axis
            )
        if spec.is_separable:
            # A cubic sample reaches further than `Along.inside` says for a border of zeros.
            along = place_along(offset, base, size, "wrap", False)._replace(border=border)
            first, weights = -1, cubic_weights(spec.interpolation, along.fraction)
        else:
            along = place_along(offset, base, size, border, spec.nearest)
            first, weights = 0, corner_weights([along.fraction])[: 2 - spec.nearest]
        exist = [along.pixel(first + step)[1] for step in range(len(weights))]
        pairs = zip(exist, weights, strict=True)
        missing = sum(jnp.where(exists, 0, weight) for exists, weight in pairs)
        missing = jnp.where(functools.reduce(jnp.logical_or, exist), missing, 1)
        outside += missing * (1 - outside)
        is_inside &= exist[0] & exist[-1]
    return outside, is_inside


def _select(is_kept: jax.Array, samples: jax.Array, fill: jax.Array) -> jax.Array:
    """ONNX Runtime's `Where` takes few dtypes, so labels pass through it as signed integers."""
    dtype: Any = samples.dtype
    if dtype.kind in "biu":
        dtype = np.int64 if dtype.itemsize == 8 else np.int32
    return jnp.where(is_kept, samples.astype(dtype), fill.astype(dtype)).astype(samples.dtype)
