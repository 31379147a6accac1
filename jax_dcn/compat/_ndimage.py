"""`jax.scipy.ndimage.map_coordinates`, with SciPy's cubic B-spline and its `spline_filter`."""

import dataclasses
import functools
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
from jax_dcn._checks.operands import as_array
from jax_dcn._core.mesh import explicit_mesh, on_any_mesh
from jax_dcn._geometry import Along, as_int32
from jax_dcn._ops.fill import is_plain_zero
from jax_dcn._ops.points import sample, sampling_spec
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
# A pixel's share of the spline's coefficient that lies j pixels away is sqrt(3) * _POLE ** j.
_POLE = math.sqrt(3) - 2


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike] | ArrayLike,
    order: int,
    mode: str = "constant",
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
        cval: The pixels outside the array, for `"constant"`.
        prefilter: At order 3, `False` says that `input` already holds the spline's coefficients,
            such as those of `spline_filter`.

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
    options = Options(_BORDERS[mode], None, None, False)
    grid = Grid.of_points(Level(x.shape, 1))
    spec = sampling_spec(grid, options, _INTERPOLATIONS[order])  # type: ignore[index]
    fill = None if mode != "constant" or is_plain_zero(cval) else jnp.asarray(cval, x.dtype)
    return _interpolate(spec, order == 3 and bool(prefilter), x, lines, fill)


def spline_filter(input: ArrayLike, order: int = 3, *, mode: str = "mirror") -> jax.Array:
    """`scipy.ndimage.spline_filter`: the coefficients of the cubic B-spline through an array.

    Filter once, and then sample many times with `map_coordinates(..., prefilter=False)` in the same
    mode, or with `interpolation="bspline"`.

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
    return _coefficients(x, _BORDERS[mode], None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _interpolate(
    spec: Spec, filters: bool, x: jax.Array, lines: list[jax.Array], cval: Any
) -> jax.Array:
    if x.dtype.kind == "c":
        real, imaginary = (
            _interpolate(spec, filters, part(x), lines, None if cval is None else part(cval))
            for part in (jnp.real, jnp.imag)
        )
        return lax.complex(real, imaginary)
    dtype = wide_dtype(*(line.dtype for line in lines if not line.weak_type))
    lines = jnp.broadcast_arrays(
        *(_as_floats(line, size, dtype, spec) for line, size in zip(lines, x.shape, strict=True))
    )
    if spec.nearest:
        return _sample(spec, x, [lax.round(line) for line in lines], cval)
    has_floats = jnp.issubdtype(x.dtype, jnp.floating)
    wide = wide_dtype(x.dtype if has_floats else dtype)
    # The primitive sums floats in the wide dtype by itself, with no copy of a huge array.
    values = x if has_floats and not filters else x.astype(wide)
    cval = None if cval is None else cval.astype(wide)
    found = (_through_pixels if filters else _sample)(spec, values, lines, cval)
    # JAX calls any linear blend that is not zero True. A spline is hardly ever exactly zero.
    is_rounded = not has_floats and (x.dtype != bool or spec.is_separable)
    return (lax.round(found) if is_rounded else found).astype(x.dtype)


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
    coefficients = _coefficients(x, spec.borders[0], cval)
    if spec.borders[0] in _ENDLESS:
        grid = Grid.of_points(Level(coefficients.shape, 1))
        grid = dataclasses.replace(grid, pad_low=(-_reach(x) - 1,) * x.ndim)
        borders = spec.borders if cval is None else ("edge",) * x.ndim
        spec = dataclasses.replace(spec, grid=grid, borders=borders)
    return _sample(spec, coefficients, lines, None)


def _reach(x: jax.Array) -> int:
    """The distance beyond which a pixel's share of a coefficient is lost in rounding."""
    return math.ceil(math.log(np.finfo(x.dtype).eps, -_POLE))


@functools.partial(jax.jit, static_argnums=1)
def _coefficients(x: jax.Array, border: str, cval: Any) -> jax.Array:
    """Of the spline through the extended array. An endless border's have a margin.

    SciPy finds them by a recursion. Its effect dies away so fast that a short filter is as exact.
    """
    if 0 in x.shape:
        raise ValueError(f"input has shape {x.shape}, but a spline needs at least one pixel.")

    def along_all_axes(x: jax.Array, cval: Any) -> jax.Array:
        for axis in range(x.ndim):
            x = _along_axis(x, axis, border, cval)
        return x

    return on_any_mesh(along_all_axes, 0)(x, cval)


def _along_axis(x: jax.Array, axis: int, border: str, cval: Any) -> jax.Array:
    reach, size = _reach(x), x.shape[axis]
    # The outermost coefficients depend on no pixel but the border's, and stand for all beyond them.
    margin = reach + 1 if border in _ENDLESS else 0

    def filtered(pixels: jax.Array) -> jax.Array:
        # Scaling before slicing lets XLA fuse the gradient too. The smallest are added first.
        steps = sorted(range(-reach, reach + 1), key=abs, reverse=True)
        length = pixels.shape[axis] - 2 * reach
        terms = (
            lax.slice_in_dim(pixels * share, start, start + length, axis=axis)
            for start, share in ((reach + s, math.sqrt(3) * _POLE ** abs(s)) for s in steps)
        )
        return functools.reduce(jnp.add, terms)

    def near_border(first: Any, count: Any) -> jax.Array:
        cells = lax.iota(jnp.int32, count + 2 * reach) + as_int32(first - reach)
        index, _ = Along(cells, cells, jnp.ones((), bool), as_int32(size), border).pixel(0)
        pixels = jnp.take(x, index, axis, mode="clip")
        if border == "zeros":  # jax2onnx gives a broadcast of `exists` the wrong shape.
            at = lax.broadcasted_iota(jnp.int32, pixels.shape, axis) + as_int32(first - reach)
            pixels = jnp.where(
                (at >= 0) & (at < as_int32(size)), pixels, 0 if cval is None else cval
            )
        return filtered(pixels)

    if not is_static(size) or size <= 4 * reach:
        return near_border(-margin, size + 2 * margin)
    # Most coefficients need no border. Filtering an extended copy takes longer, and in the gradient
    # XLA would store each of its terms.
    low, high = (near_border(first, reach + margin) for first in (-margin, size - reach))
    return jnp.concatenate([low, filtered(x), high], axis)
