"""`jax.scipy.ndimage.map_coordinates`, with SciPy's cubic B-spline and its `spline_filter`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dcn._checks import arguments
from jax_dcn._checks.arguments import Options
from jax_dcn._checks.operands import as_array, promoted_dtype
from jax_dcn._core.mesh import explicit_mesh
from jax_dcn._ops import spline
from jax_dcn._ops.fill import is_plain_zero
from jax_dcn._ops.points import sample, sampling_spec
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Grid, Level
from jax_dcn._static.sizes import is_static, wide_dtype
from jax_dcn._static.spec import BorderRule, Spec

# For each of JAX's modes, our border rule.
_BORDERS: dict[str, BorderRule] = {
    "constant": "zeros",
    "nearest": "edge",
    "wrap": "wrap",
    "mirror": "reflect",
    "reflect": "symmetric",
}
# With these rules, the coefficients keep changing outside the array. The others' are periodic.
_ENDLESS = ("zeros", "edge")
_INTERPOLATIONS = {0: "nearest", 1: "linear", 3: "bspline"}
# The coefficients beyond each end of a short axis that a sample within two pixels of it reads.
_SHORT_MARGIN = 3
# At this distance from the array, its share of a spline is far below any rounding error.
_OUT_OF_REACH = 200


class _Default(str):
    """An argument's default, which can be told from the same text that a caller has passed."""


_CONSTANT = _Default("constant")


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike] | ArrayLike,
    order: int,
    mode: str = _CONSTANT,
    cval: ArrayLike = 0.0,
    *,
    prefilter: bool = True,
) -> jax.Array:
    """`jax.scipy.ndimage.map_coordinates`, for up to three axes, and with `order=3`.

    Args:
        input: An array of any numeric or boolean dtype, with 1, 2 or 3 axes.
        coordinates: For each axis, positions on it. The arrays broadcast together.
        order: 0 is nearest, with halves rounded away from zero; 1 is linear; and 3 is the cubic
            B-spline that passes through the pixels, as SciPy's does.
        mode: `"constant"`, `"nearest"`, `"wrap"`, `"mirror"` or `"reflect"`, as in JAX. SciPy calls
            the first `"grid-constant"` and the third `"grid-wrap"`.
        cval: The pixels outside the array, for `"constant"`. The filter needs it to be finite.
        prefilter: At order 3, `False` says that `input` already holds the spline's coefficients,
            such as those of `spline_filter`. `mode` must then be given, and be the filter's.

    Returns:
        An array with the coordinates' shape and the dtype of `input`. Integers are rounded.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import map_coordinates
        >>> wave = jnp.array([0.0, 1.0, 0.0, -1.0])
        >>> [round(map_coordinates(wave, [0.5], order, "wrap").item(), 4) for order in (0, 1, 3)]
        [1.0, 0.5, 0.6875]
    """
    x, lines = as_array("input", input), [as_array("coordinates", line) for line in coordinates]  # type: ignore[union-attr]
    if any(line.dtype.kind == "c" for line in lines):
        raise TypeError("coordinates are complex; expected real positions.")
    if len(lines) != x.ndim:
        raise ValueError(
            f"coordinates has {len(lines)} arrays; expected one for each axis of input {x.shape}."
        )
    if not 1 <= x.ndim <= 3:
        raise NotImplementedError(
            f"input has shape {x.shape}, but map_coordinates takes one to three axes. Use jax.vmap "
            "over a batch or channels, or jax.scipy.ndimage.map_coordinates."
        )
    if arguments.integer("order", order, None) not in _INTERPOLATIONS:
        raise NotImplementedError(f"order is {order}; expected 0, 1 or 3.")
    arguments.one_of("mode", mode, _BORDERS)
    filters = order == 3 and bool(prefilter)
    if order == 3 and not filters and mode is _CONSTANT:
        raise ValueError(
            "With prefilter=False, pass the mode in which the coefficients were made. That of "
            "spline_filter is mode='mirror' by default, whereas ours here would be 'constant'."
        )
    if filters:
        _check_has_pixels(x)
    if filters and mode == "constant":
        _check_is_finite(cval)
    options = Options(_BORDERS[mode], None, None, False)
    grid = Grid.of_points(Level(x.shape, 1))
    spec = sampling_spec(grid, options, _INTERPOLATIONS[order])  # type: ignore[index]
    fill = None if mode != "constant" or is_plain_zero(cval) else jnp.asarray(cval, x.dtype)
    return _staged_interpolate("map_coordinates", spec, filters, x, lines, fill)


def spline_filter(input: ArrayLike, order: int = 3, *, mode: str = "mirror") -> jax.Array:
    """`scipy.ndimage.spline_filter`: the coefficients of the cubic B-spline through an array.

    Filter once, and then sample many times with `map_coordinates(..., prefilter=False)` in the same
    mode. For an image with channels, or for `interpolation="bspline"`, use `spline_coefficients`.

    Args:
        input: An array of any numeric dtype. Every axis is filtered.
        order: 3, the only one.
        mode: `"mirror"`, `"reflect"` or `"wrap"`, as in `map_coordinates`.

    Returns:
        An array of the same shape, in float32 or better.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import spline_filter
        >>> [round(c, 4) for c in spline_filter(jnp.array([1.0, -1.0]), mode="wrap").tolist()]
        [3.0, -3.0]
    """
    if arguments.integer("order", order, None) != 3:
        raise NotImplementedError(f"order is {order}; expected 3.")
    arguments.one_of("mode", mode, _BORDERS)
    if _BORDERS[mode] in _ENDLESS:
        raise ValueError(
            f"mode is {mode!r}, whose coefficients do not end at the array's edge. Use 'mirror', "
            "'reflect' or 'wrap', or let map_coordinates filter with prefilter=True."
        )
    x = as_array("input", input)
    if x.dtype.kind != "c":
        x = x.astype(wide_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else float)
    _check_has_pixels(x)
    return _filter("spline_filter", _BORDERS[mode], x)


@staged(static=1)
def _filter(border: str, x: jax.Array) -> jax.Array:
    return spline.coefficients(x, dict.fromkeys(range(x.ndim), spline.Extension(border)))


def _check_has_pixels(x: jax.Array) -> None:
    if 0 in x.shape:
        raise ValueError(f"input has shape {x.shape}, but a spline needs at least one pixel.")


def _check_is_finite(cval: Any) -> None:
    if not isinstance(cval, jax.core.Tracer) and not np.isfinite(np.asarray(cval)).all():
        raise ValueError(
            f"cval is {cval}, which the filter of order 3 would spread into the array. Sample with "
            "mode='nearest', and then use jnp.where to replace the samples that lie outside."
        )


def _interpolate(
    spec: Spec, filters: bool, x: jax.Array, lines: list[jax.Array], cval: Any
) -> jax.Array:
    if x.dtype.kind == "c":
        real, imaginary = (
            _interpolate(spec, filters, part(x), lines, None if cval is None else part(cval))
            for part in (jnp.real, jnp.imag)
        )
        return lax.complex(real, imaginary)
    has_floats = jnp.issubdtype(x.dtype, jnp.floating)
    through_pixels = filters or not spec.is_separable
    if through_pixels and not has_floats and all(line.dtype.kind in "biu" for line in lines):
        # Every sample is a pixel, which floats might not hold exactly.
        spec = dataclasses.replace(spec, interpolation="nearest")
    # Python's floats have the precision of the array, or else of JAX's default float.
    dtype = wide_dtype(*(promoted_dtype(a, x) if a.weak_type else a.dtype for a in lines))
    lines = jnp.broadcast_arrays(
        *(_as_floats(line, size, dtype, spec) for line, size in zip(lines, x.shape, strict=True))
    )
    if spec.nearest:
        return _sample(spec, x, [lax.round(line) for line in lines], cval)
    wide = wide_dtype(x.dtype if has_floats else dtype)
    # The primitive sums floats in the wide dtype by itself, with no copy of a huge array.
    values = x if has_floats and not filters else x.astype(wide)
    cval = None if cval is None else cval.astype(wide)
    found = (_through_pixels if filters else _sample)(spec, values, lines, cval)
    # JAX calls any linear blend that is not zero True. A spline is hardly ever exactly zero.
    is_rounded = not has_floats and (x.dtype != bool or spec.is_separable)
    return (lax.round(found) if is_rounded else found).astype(x.dtype)


_staged_interpolate = staged(static=2)(_interpolate)


def _as_floats(line: jax.Array, size: int, dtype: np.dtype, spec: Spec) -> jax.Array:
    """Large integers are first moved to within a period of the array, where floats are exact."""
    if line.dtype.kind not in "iu" or line.dtype.itemsize < 4 or not is_static(size):
        return line.astype(dtype)
    periods = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}
    period = periods.get(spec.borders[0], 0)
    if max(size, period) > 2 ** (np.finfo(dtype).nmant + 1):
        raise ValueError(
            f"An axis of input has {size} entries, too many for integer coordinates in {dtype}. "
            "Pass float64 coordinates, or index the array directly."
        )
    return (line % period if period > 0 else line).astype(dtype)


def _sample(spec: Spec, x: jax.Array, lines: list[jax.Array], cval: Any) -> jax.Array:
    if explicit_mesh((x, lines)):  # Sharded axes cannot be merged, and a stack needs one sharding.
        zeros = sum(map(jnp.zeros_like, lines))
        points = jnp.stack([line + zeros for line in lines], -1)
    else:  # XLA can fuse the stack of flat coordinates, and need not store it.
        points = jnp.stack([line.ravel() for line in lines], -1)
    found = sample(spec, x[..., None], points, cval, fill_is_a_pixel=True)
    return found[..., 0].reshape(lines[0].shape)


def _through_pixels(spec: Spec, x: jax.Array, lines: list[jax.Array], cval: Any) -> jax.Array:
    """Samples the spline that passes through the pixels of the extended array."""
    border, margins = spec.borders[0], _margins(spec, x, lines[0].size)
    is_endless = border in _ENDLESS
    # The outermost coefficients of a whole margin are the border's, and stand for all beyond them.
    borders = (
        ("edge",) * x.ndim if is_endless and (cval is not None or 0 in margins) else spec.borders
    )
    extensions = {
        axis: spline.Extension(border, margin)
        for axis, margin in enumerate(margins)
        if margin or not is_endless
    }
    coefficients = spline.coefficients(x, extensions, cval)
    grid = Grid.of_points(Level(coefficients.shape, 1))
    grid = dataclasses.replace(grid, pad_low=tuple(-margin for margin in margins))
    padded = dataclasses.replace(spec, grid=grid, borders=borders)

    def blended(axis: int, lines: list[jax.Array]) -> jax.Array:
        """Makes up for the margins that the axes from `axis` on lack."""
        if axis == x.ndim:
            return _sample(padded, coefficients, lines, None)

        def at(line: jax.Array) -> jax.Array:
            return blended(axis + 1, [*lines[:axis], line, *lines[axis + 1 :]])

        line, size = lines[axis], x.shape[axis]
        if margins[axis] == _SHORT_MARGIN:
            near, share = _near_the_array(line, size)
        elif (margins[axis], border) == (0, "zeros"):
            row = dataclasses.replace(spec, grid=Grid.of_points(Level((1,), 1)), borders=(border,))
            near, share = line, _through_pixels(row, jnp.ones(1, x.dtype), [line], None)
        else:
            return at(line)
        far = at(jnp.clip(line, 0, size - 1)) if border == "edge" else 0 if cval is None else cval
        share = share.astype(x.dtype)
        return share * at(near) + (1 - share) * far

    return blended(0, lines)


def _margins(spec: Spec, x: jax.Array, samples: Any) -> list[int]:
    """The coefficients to keep beyond each end of each axis."""
    if spec.borders[0] not in _ENDLESS:
        return [0] * x.ndim
    whole = spline.reach(x.dtype) + 1
    padded = math.prod(size + 2 * whole for size in x.shape)
    if not is_static(padded, samples) or x.size == 1 or padded <= 4 * (x.size + samples):
        return [whole] * x.ndim
    # Along an axis of one pixel, the spline is that pixel times a fixed curve, so it needs none.
    return [_SHORT_MARGIN * (n > 1) if spline.is_short(n, x.dtype) else whole for n in x.shape]


def _near_the_array(line: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """Positions moved by whole pixels to within two of the array, and the weight of their samples.

    Further out, each pixel multiplies the spline's distance from the border's value by the pole.
    """
    line = jnp.clip(line, -_OUT_OF_REACH, size + _OUT_OF_REACH)
    steps = lax.stop_gradient(jnp.ceil(jnp.maximum(jnp.maximum(-2 - line, line - (size + 1)), 0)))
    return line - jnp.sign(line) * steps, spline.POLE**steps
