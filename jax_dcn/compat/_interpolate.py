"""PyTorch's `interpolate`. Its positions follow from the sizes alone, so it needs no kernel."""

import functools
import math
import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import check_result_size, integer, is_sequence, one_of
from jax_dcn._checks.operands import as_array, float_array, take
from jax_dcn._core.mesh import on_any_mesh
from jax_dcn._static.sizes import MAX_EXTENT, is_static, wide_dtype
from jax_dcn.compat._sampling import _flag

_LINEAR_MODES = ("linear", "bilinear", "trilinear")  # For 1, 2 and 3 spatial axes.
_NEAREST_MODES = ("nearest", "nearest-exact")
_MODES = (*_NEAREST_MODES, *_LINEAR_MODES, "bicubic")
# An unrolled sum over the taps fuses into one loop, but each term takes time to compile.
_MAX_UNROLLED_TAPS = 16


class _Taps(NamedTuple):
    """Along one axis, result j is the sum over k of `weights[k, j]` times pixel `pixels[k, j]`.

    The rows are NumPy arrays, unless a size is free. Then the program computes them.
    """

    pixels: Any
    weights: Any


def torch_interpolate(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> jax.Array:
    """`torch.nn.functional.interpolate` in its nearest, linear and cubic modes.

    Args:
        input: `(N, C, *space)`, with 1, 2 or 3 spatial axes. The nearest modes take any dtype,
            and `"bilinear"` and `"bicubic"` take uint8 too.
        size: The spatial size of the result: one int, or one for each axis.
        scale_factor: In place of `size`, what to multiply the sizes by before rounding them down.
            As in PyTorch, it also spaces the samples, unless the corners are aligned.
        mode: `"nearest"`, `"nearest-exact"`, whichever of `"linear"`, `"bilinear"` and
            `"trilinear"` suits the number of spatial axes, or `"bicubic"` for two.
        align_corners: In a linear or cubic mode, whether the first and last pixels of the result
            lie on those of `input`. By default, their outer edges do.
        recompute_scale_factor: Whether the rounded sizes space the samples, in place of
            `scale_factor`.
        antialias: Only `False`. `jax.image.resize` can antialias.

    Returns:
        `(N, C, *size)`, in the dtype of `input`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import torch_interpolate
        >>> row = jnp.array([[[0.0, 4.0]]])
        >>> torch_interpolate(row, 5, mode="linear", align_corners=True).tolist()
        [[[0.0, 1.0, 2.0, 3.0, 4.0]]]
        >>> torch_interpolate(row, scale_factor=2).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
    """
    if _flag("antialias", antialias) or mode in ("area", "lanczos"):
        raise ValueError(
            f"mode is {mode!r} and antialias is {antialias}, but torch_interpolate has no filter "
            "that widens as an image shrinks. Use jax.image.resize, which antialiases."
        )
    one_of("mode", mode, _MODES)
    nearest = mode in _NEAREST_MODES
    has_bytes = mode in ("bilinear", "bicubic") and getattr(input, "dtype", None) == np.uint8
    takes_any = has_bytes or (nearest and hasattr(input, "dtype"))
    x = (as_array if takes_any else float_array)("input", input)
    space = _checked_space(x.shape, mode)
    if nearest and align_corners is not None:
        raise ValueError(f"align_corners is {align_corners!r}; mode {mode!r} takes only None.")
    aligned = align_corners is not None and _flag("align_corners", align_corners)
    sizes, scales = _sizes_and_scales(space, size, scale_factor)
    check_result_size("size or scale_factor", (*x.shape[:2], *sizes))
    if recompute_scale_factor is not None and _flag(
        "recompute_scale_factor", recompute_scale_factor
    ):
        if size is not None:
            raise ValueError("recompute_scale_factor is True, which needs scale_factor, not size.")
        scales = [None] * len(space)
    static = tuple(sizes), tuple(scales), mode, aligned
    if has_bytes and not is_static(*space, *sizes):
        raise ValueError(
            f"input is uint8 and mode is {mode!r}, so the sizes {space} and {tuple(sizes)} cannot "
            "be symbolic. Convert it with input.astype(jnp.float32)."
        )
    resize = _interpolate_bytes if has_bytes else _interpolate
    return on_any_mesh(lambda x: resize(x, *static), 2)(x)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _interpolate_bytes(
    x: jax.Array, sizes: tuple[int, ...], scales: tuple[float | None, ...], mode: str, aligned: bool
) -> jax.Array:
    """As PyTorch does on a CPU: in fixed point, and rounding to bytes after each axis."""
    make_taps = _cubic_taps if mode == "bicubic" else _linear_taps
    for axis in (3, 2):
        if (old := x.shape[axis]) != (new := sizes[axis - 2]):
            taps = make_taps(old, new, scales[axis - 2], aligned, np.dtype(np.float64))
            taps, bits = _in_fixed_point(taps)
            total = _weighted_sum(x.astype(np.int32), taps, axis) + (1 << bits - 1)
            x = jnp.clip(total // (1 << bits), 0, 255).astype(np.uint8)
    return x


def _in_fixed_point(taps: _Taps) -> tuple[_Taps, int]:
    """Integer weights, with as many bits after the point as an int16 allows, and that number."""
    weights, largest = np.array(taps.weights), taps.weights[0].max()
    for tap in range(1, len(weights)):  # Taps that read the same pixel are rounded as one.
        repeats = taps.pixels[tap] == taps.pixels[tap - 1]
        weights[tap] += weights[tap - 1] * repeats
        weights[tap - 1] *= ~repeats
        largest = max(largest, weights[tap].max())
    bits = next(bits for bits in range(22) if int(largest * 2 ** (bits + 1) + 0.5) >= 2**15)
    rounded = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return _Taps(taps.pixels, rounded.astype(np.int32)), bits


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _interpolate(
    x: jax.Array, sizes: tuple[Any, ...], scales: tuple[float | None, ...], mode: str, aligned: bool
) -> jax.Array:
    # PyTorch's kernel for small 2D results ignores the scale of an axis that stays or doubles.
    repeats = mode == "nearest" and len(sizes) == 2 and is_static(*sizes) and sum(sizes) <= 128
    taps = {}
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], sizes, scales, strict=True), start=2):
        if repeats and new in (old, 2 * old):
            scale = None
        if mode in _NEAREST_MODES:
            taps[axis] = _nearest_taps(old, new, scale, exact=mode == "nearest-exact")
        elif mode == "bicubic":
            taps[axis] = _cubic_taps(old, new, scale, aligned, wide_dtype(x.dtype))
        elif old != new:  # PyTorch copies an axis that keeps its size, whatever the scale.
            taps[axis] = _linear_taps(old, new, scale, aligned, wide_dtype(x.dtype))
    return _resize(x, taps)


def _checked_space(shape: tuple[int, ...], mode: str) -> tuple[int, ...]:
    space = shape[2:]
    if not 1 <= len(space) <= 3 or 0 in space:
        raise ValueError(
            f"input has shape {shape}; expected (N, C, *space) with a batch axis and 1, 2 or 3 "
            "spatial axes, none of them empty."
        )
    suited = _LINEAR_MODES[len(space) - 1]
    if mode not in (*_NEAREST_MODES, suited) and (mode, suited) != ("bicubic", "bilinear"):
        raise ValueError(
            f"mode is {mode!r}, but input {shape} is read as (N, C, *space), with the spatial "
            f"size {space}. Pass mode={suited!r}, or give input the axes that it lacks."
        )
    return space


def _for_each_axis(name: str, value: Any, space: tuple[int, ...]) -> tuple[Any, ...]:
    entries = tuple(value) if is_sequence(value) else (value,) * len(space)
    if len(entries) != len(space):
        raise ValueError(
            f"{name} is {value!r}; expected one number, or one for each axis of the spatial size "
            f"{space}. The batch and the channels come first, and have no entry."
        )
    return entries


def _sizes_and_scales(
    space: tuple[int, ...], size: Any, scale_factor: Any
) -> tuple[Sequence[Any], Sequence[float | None]]:
    if (size is None) == (scale_factor is None):
        raise ValueError("Pass exactly one of size and scale_factor.")
    scales: Sequence[float | None] = [None] * len(space)
    if size is not None:
        entries = _for_each_axis("size", size, space)
        sizes = [n if jax.export.is_symbolic_dim(n) else integer("size", n) for n in entries]
    else:
        scales = factors = list(map(_factor, _for_each_axis("scale_factor", scale_factor, space)))
        if is_static(*space):
            sizes = [math.floor(old * factor) for old, factor in zip(space, factors, strict=True)]
        else:
            sizes = list(map(_scaled_exactly, space, factors))
    if not all(1 <= new <= MAX_EXTENT for new in sizes if is_static(new)):
        raise ValueError(
            f"The spatial size {space} would become {tuple(sizes)}; expected 1 to {MAX_EXTENT} "
            "pixels on each axis. Check size or scale_factor."
        )
    return sizes, scales


def _factor(value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(
            f"scale_factor has the value {value!r}; expected a number known at trace time."
        )
    if not 0 < float(value) < math.inf:
        raise ValueError(f"scale_factor has the value {value}; expected a finite number above 0.")
    return float(value)


def _scaled_exactly(old: Any, factor: float) -> Any:
    """Free sizes have only whole arithmetic, which cannot round as a product of floats does."""
    times, over = factor.as_integer_ratio()
    if 1 not in (times, over):
        raise ValueError(
            f"scale_factor has the value {factor}, but input has a free spatial size; expected a "
            "whole number, or one of 0.5, 0.25 and so on. For another factor, pass size."
        )
    return old * times // over


def _arrays_for(old: Any, new: Any) -> ModuleType:
    return np if is_static(old, new) else jnp


def _step(old: Any, new: Any, scale: float | None, dtype: np.dtype) -> Any:
    """The distance between samples in pixels of the input, rounded as PyTorch rounds it."""
    xp = _arrays_for(old, new)
    if scale is not None:
        return dtype.type(1 / scale)
    return xp.asarray(old, dtype) / xp.maximum(xp.asarray(new, dtype), 1)


def _nearest_taps(old: Any, new: Any, scale: float | None, exact: bool) -> _Taps:
    # PyTorch's product is in float32, so a position that should be whole can fall just short and
    # select the pixel before. Exact arithmetic would not select the pixels that it does.
    xp = _arrays_for(old, new)
    places = xp.arange(new, dtype=np.float32) + np.float32(0.5 if exact else 0)
    positions = places * _step(old, new, scale, places.dtype)
    return _Taps([xp.minimum(positions.astype(np.int32), old - 1)], [xp.ones_like(places)])


def _positions(old: Any, new: Any, scale: float | None, aligned: bool, dtype: np.dtype) -> Any:
    xp = _arrays_for(old, new)
    places = xp.arange(new, dtype=np.float64 if xp is np else dtype)
    if aligned:
        return (places * _step(old - 1, new - 1, None, dtype)).astype(dtype)
    return ((places + 0.5) * _step(old, new, scale, dtype) - 0.5).astype(dtype)


def _linear_taps(old: Any, new: Any, scale: float | None, aligned: bool, dtype: np.dtype) -> _Taps:
    xp = _arrays_for(old, new)
    positions = xp.maximum(_positions(old, new, scale, aligned, dtype), 0)
    before = xp.minimum(positions.astype(np.int32), old - 1)
    share = xp.minimum(positions - before.astype(dtype), 1)
    return _Taps([before, xp.minimum(before + 1, old - 1)], [1 - share, share])


def _cubic_taps(old: Any, new: Any, scale: float | None, aligned: bool, dtype: np.dtype) -> _Taps:
    """Keys' weights with PyTorch's slope of -0.75. A tap outside reads the nearest pixel."""
    xp = _arrays_for(old, new)
    positions = _positions(old, new, scale, aligned, dtype)
    before = xp.floor(positions)
    past = positions - before
    left = 1 - past
    inner = [(1.25 * distance - 2.25) * distance * distance + 1 for distance in (past, left)]
    weights = [-0.75 * past * left * left, *inner, -0.75 * left * past * past]
    pixels = [before.astype(np.int32) + tap for tap in (-1, 0, 1, 2)]
    return _Taps([xp.minimum(xp.maximum(row, 0), old - 1) for row in pixels], weights)


def _transposed(taps: _Taps, old: int) -> _Taps:
    """For each of `old` pixels, the results that read it. Spare entries are -1."""
    new = len(taps.pixels[0])
    order = np.argsort(taps.pixels, axis=None, kind="stable")
    pixels = np.ravel(taps.pixels)[order]
    rows = np.arange(len(order)) - np.searchsorted(pixels, pixels)
    readers = np.full((rows.max() + 1, old), -1, np.int32)
    weights = np.zeros(readers.shape, taps.weights[0].dtype)
    readers[rows, pixels], weights[rows, pixels] = order % new, np.ravel(taps.weights)[order]
    return _Taps(readers, weights)


def _weighted_sum(x: jax.Array, taps: _Taps, axis: int, has_spares: bool = False) -> jax.Array:
    others = [other for other in range(x.ndim) if other != axis]

    def term(pixels: Any, weights: Any) -> jax.Array:
        # A spare entry reads the last pixel, which may be a NaN, so a weight of 0 cannot drop it.
        read = take(x, pixels % x.shape[axis] if has_spares else pixels, axis)
        if has_spares:
            read = jnp.where(jnp.expand_dims(pixels >= 0, others), read, 0)
        return read * jnp.expand_dims(weights.astype(x.dtype), others)

    def add_term(total: jax.Array, row: tuple[Any, Any]) -> tuple[jax.Array, None]:
        return total + term(*row), None

    pixels, weights = taps
    if len(pixels) <= _MAX_UNROLLED_TAPS:
        return functools.reduce(jax.lax.add, map(term, pixels, weights))
    first, rest = term(pixels[0], weights[0]), (pixels[1:], weights[1:])
    return jax.lax.scan(add_term, first, rest, unroll=_MAX_UNROLLED_TAPS)[0]


def _resize(x: jax.Array, taps: dict[int, _Taps]) -> jax.Array:
    shape, wide = x.shape, wide_dtype(x.dtype)

    @jax.custom_jvp
    def resize(x: jax.Array) -> jax.Array:
        y = x
        for axis in reversed(taps):
            if len(taps[axis].pixels) == 1:
                y = take(y, taps[axis].pixels[0], axis)
            else:
                y = _weighted_sum(y.astype(wide), taps[axis], axis)
        return y.astype(x.dtype)

    def adjoint(cotangent: jax.Array) -> jax.Array:
        total = cotangent.astype(wide)
        for axis in taps:
            total = _weighted_sum(
                total, _transposed(taps[axis], shape[axis]), axis, has_spares=True
            )
        return total.astype(cotangent.dtype)

    # JAX would transpose the gathers into scatters, which are slow. Defining the tangent as the
    # transpose of `adjoint` makes the gradient `adjoint` itself, which only gathers.
    @resize.defjvp
    def resize_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
        y = resize(*primals)
        return y, jax.linear_transpose(adjoint, y)(*tangents)[0]

    # With a free size, nobody knows how many results read a pixel, so the gradient does scatter.
    is_known = all(isinstance(one.pixels[0], np.ndarray) for one in taps.values())
    return resize(x) if is_known and jnp.issubdtype(x.dtype, jnp.floating) else resize.fun(x)
