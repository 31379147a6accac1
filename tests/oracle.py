"""The operators and their gradients in float64 NumPy, one sample at a time.

Shares no code with the package. Arrays have one batch axis and full G and K axes, and `padding`
is a (low, high) pair per axis.
"""

import fractions
import functools
import itertools
import math

import numpy as np


@functools.cache
def _extended(index, size, border):
    """The pixel at `index` of an axis that NumPy pads, or None for a zero."""
    if border in ("zeros", "open"):
        return index if 0 <= index < size else None
    reach = abs(index) + 1
    return int(np.pad(np.arange(size), reach, border)[index + reach])


def _keys(distance, a=-0.75):
    """Keys' cubic kernel and its derivative."""
    inner = np.polynomial.Polynomial([1, 0, -(a + 3), a + 2])
    piece = inner if abs(distance) <= 1 else np.polynomial.Polynomial([-4 * a, 8 * a, -5 * a, a])
    return piece(abs(distance)), np.sign(distance) * piece.deriv()(abs(distance))


def _bspline(distance):
    """The cubic B-spline and its derivative."""
    outer, inner = (max(reach - abs(distance), 0) for reach in (2, 1))
    return (outer**3 - 4 * inner**3) / 6, np.sign(distance) * (4 * inner**2 - outer**2) / 2


def _sides(base, shift, size, border, interpolation):
    """The pixels that a sample reads on one axis, each with its weight and that weight's slope."""
    if abs(shift) >= 2**30:
        return [(size - 1 if shift > 0 else 0, 1.0, 0.0)] if border == "edge" else []
    low, fraction = base + math.floor(shift), shift - math.floor(shift)
    if interpolation == "nearest":
        sides = [(round(base + fractions.Fraction(shift)), 1.0, 0.0)]
    elif interpolation in ("cubic", "bspline"):
        kernel = _keys if interpolation == "cubic" else _bspline
        sides = [(low + step, *kernel(fraction - step)) for step in (-1, 0, 1, 2)]
    elif border == "open" and low == -1 and fraction == 0:
        sides = []
    else:
        sides = [(low, 1 - fraction, -1.0), (low + 1, fraction, 1.0)]
    sides = [(_extended(index, size, border), *rest) for index, *rest in sides]
    return [side for side in sides if side[0] is not None]


def _samples(x, offsets, taps, strides, padding, dilation, border="zeros", interpolation="linear"):
    """Yields each sample's index `(n, *out, g, k)`, its channels, and its corners in the image.

    A corner is (index into x, weight, the weight's derivative on each axis). A NaN offset has
    None for its corners.
    """
    space, rank = x.shape[1:-1], len(taps)
    borders = (border,) * rank if isinstance(border, str) else border
    width = x.shape[-1] // offsets.shape[-3]
    grid = list(np.ndindex(*taps))
    for index in np.ndindex(*offsets.shape[:-1]):
        n, *out, group, k = index
        channels = slice(group * width, (group + 1) * width)
        shift = [float(value) for value in offsets[index]]
        if any(map(math.isnan, shift)):
            yield index, channels, None
            continue
        sides = []
        for a in range(rank):
            base = out[a] * strides[a] - padding[a][0] + grid[k][a] * dilation[a]
            sides.append(_sides(base, shift[a], space[a], borders[a], interpolation))
        corners = []
        for corner in itertools.product(*sides):
            pixel, weights, signs = zip(*corner, strict=True)
            slopes = [signs[a] * math.prod(weights[:a] + weights[a + 1 :]) for a in range(rank)]
            corners.append(((n, *pixel, channels), math.prod(weights), np.array(slopes)))
        yield index, channels, corners


def _floats(x, offsets, mask):
    mask = np.ones(offsets.shape[:-1]) if mask is None else mask
    return [np.asarray(array).astype(np.float64) for array in (x, offsets, mask)]


def sample(x, offsets, mask, **geometry):
    """`(N, *out, K, C)`."""
    x, offsets, mask = _floats(x, offsets, mask)
    columns = np.zeros((*offsets.shape[:-3], offsets.shape[-2], x.shape[-1]))
    for index, channels, corners in _samples(x, offsets, **geometry):
        value = np.nan if corners is None else sum(x[at] * weight for at, weight, _ in corners)
        columns[(*index[:-2], index[-1], channels)] = mask[index] * value
    return columns


def sample_gradients(x, offsets, mask, cotangent, **geometry):
    x, offsets, mask = _floats(x, offsets, mask)
    found = {"x": np.zeros_like(x), "offsets": np.zeros_like(offsets), "mask": np.zeros_like(mask)}
    for index, channels, corners in _samples(x, offsets, **geometry):
        incoming = cotangent[(*index[:-2], index[-1], channels)]
        for at, weight, slopes in corners or []:
            found["x"][at] += mask[index] * weight * incoming
            found["mask"][index] += weight * (x[at] @ incoming)
            found["offsets"][index] += mask[index] * slopes * (x[at] @ incoming)
    return found


def _grouped(columns, kernel, groups):
    taps, channels = columns.shape[-2:]
    rows = math.prod(columns.shape[:-2])
    kernel = np.asarray(kernel).astype(np.float64)
    return (
        columns.reshape(rows, taps, groups, channels // groups),
        kernel.reshape(taps, channels // groups, groups, kernel.shape[-1] // groups),
    )


def conv(x, kernel, offsets, mask, bias=None, *, groups=1, **geometry):
    columns = sample(x, offsets, mask, taps=kernel.shape[:-2], **geometry)
    result = np.einsum("pkgc,kcgf->pgf", *_grouped(columns, kernel, groups))
    result = result.reshape(*columns.shape[:-2], kernel.shape[-1])
    return result if bias is None else result + np.asarray(bias).astype(np.float64)


def conv_gradients(x, kernel, offsets, mask, cotangent, *, groups=1, **geometry):
    geometry = {"taps": kernel.shape[:-2], **geometry}
    columns = sample(x, offsets, mask, **geometry)
    rows, weights = _grouped(columns, kernel, groups)
    incoming = np.asarray(cotangent).astype(np.float64)
    incoming = incoming.reshape(len(rows), groups, kernel.shape[-1] // groups)
    pulled = np.einsum("pgf,kcgf->pkgc", incoming, weights).reshape(columns.shape)
    return {
        **sample_gradients(x, offsets, mask, pulled, **geometry),
        "kernel": np.einsum("pkgc,pgf->kcgf", rows, incoming).reshape(kernel.shape),
        "bias": incoming.sum(0).reshape(-1),
    }


def points(x, positions, weights, cotangent, stride=0, **options):
    """The weighted sum over K of samples `(N, *out, G, K, D)`, and its gradients."""
    rank = positions.shape[-1]
    geometry = {
        "taps": (1,) * (rank - 1) + positions.shape[-2:-1],
        "strides": (stride,) * rank,
        "padding": ((0, 0),) * rank,
        "dilation": (0,) * rank,
        **options,
    }
    samples = sample(x, positions, weights, **geometry)
    incoming = np.broadcast_to(cotangent[..., None, :], samples.shape)
    return {
        "result": samples.sum(-2),
        **sample_gradients(x, positions, weights, incoming, **geometry),
    }


def attention(value, shapes, counts, units, weights, cotangent, **options):
    value, units, weights = _floats(value, units, weights)
    (images, queries), rank = units.shape[:2], units.shape[-1]
    levels = zip(
        shapes,
        np.split(value, np.cumsum([math.prod(shape) for shape in shapes])[:-1], 1),
        np.split(units, np.cumsum(counts)[:-1], 3),
        np.split(weights, np.cumsum(counts)[:-1], 3),
        strict=True,
    )

    def on_a_line(array):
        return array.reshape(images, *(1,) * (rank - 1), *array.shape[1:])

    result, parts = 0, {"x": [], "offsets": [], "mask": []}
    for shape, pixels, own_units, own_weights in levels:
        arrays = map(on_a_line, (own_units * shape - 0.5, own_weights, cotangent))
        found = points(pixels.reshape(images, *shape, value.shape[-1]), *arrays, **options)
        result = result + found["result"].reshape(images, queries, value.shape[-1])
        parts["x"].append(found["x"].reshape(pixels.shape))
        parts["offsets"].append(found["offsets"].reshape(own_units.shape) * shape)
        parts["mask"].append(found["mask"].reshape(own_weights.shape))
    joined = {name: np.concatenate(part, 1 if name == "x" else 3) for name, part in parts.items()}
    return {"result": result, **joined}
