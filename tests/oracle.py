"""The operators and their gradients in float64 NumPy, one sample at a time.

Shares no code with the package. Arrays have one batch axis and full G and K axes, and `padding`
is a (low, high) pair per axis.
"""

import itertools
import math

import numpy as np


def _samples(x, offsets, taps, strides, padding, dilation, border):
    """Yields each sample's index `(n, *out, g, k)`, its channels, and its corners in the image.

    A corner is (index into x, weight, the weight's derivative on each axis). A NaN offset has
    None for its corners.
    """
    space, rank = x.shape[1:-1], len(taps)
    width = x.shape[-1] // offsets.shape[-3]
    grid = list(np.ndindex(*taps))
    for index in np.ndindex(*offsets.shape[:-1]):
        n, *out, group, k = index
        channels = slice(group * width, (group + 1) * width)
        shift = [float(value) for value in offsets[index]]
        if any(map(math.isnan, shift)):
            yield index, channels, None
            continue
        if any(map(math.isinf, shift)):
            yield index, channels, []
            continue
        sides = []
        for a in range(rank):
            low = out[a] * strides[a] - padding[a][0] + grid[k][a] * dilation[a]
            low += math.floor(shift[a])
            fraction = shift[a] - math.floor(shift[a])
            pairs = [(low, 1 - fraction, -1.0), (low + 1, fraction, 1.0)]
            if border == "open" and low == -1 and fraction == 0:
                pairs = []
            sides.append([pair for pair in pairs if 0 <= pair[0] < space[a]])
        corners = []
        for corner in itertools.product(*sides):
            pixel, weights, signs = zip(*corner, strict=True)
            slopes = [signs[a] * math.prod(weights[:a] + weights[a + 1 :]) for a in range(rank)]
            corners.append(((n, *pixel, channels), math.prod(weights), np.array(slopes)))
        yield index, channels, corners


def _floats(x, offsets, mask):
    mask = np.ones(offsets.shape[:-1]) if mask is None else mask
    return [np.asarray(array).astype(np.float64) for array in (x, offsets, mask)]


def sample(x, offsets, mask, *, taps, strides, padding, dilation, border="zeros"):
    """`(N, *out, K, C)`."""
    x, offsets, mask = _floats(x, offsets, mask)
    columns = np.zeros((*offsets.shape[:-3], offsets.shape[-2], x.shape[-1]))
    for index, channels, corners in _samples(x, offsets, taps, strides, padding, dilation, border):
        value = np.nan if corners is None else sum(x[at] * weight for at, weight, _ in corners)
        columns[(*index[:-2], index[-1], channels)] = mask[index] * value
    return columns


def sample_gradients(
    x, offsets, mask, cotangent, *, taps, strides, padding, dilation, border="zeros"
):
    x, offsets, mask = _floats(x, offsets, mask)
    found = {"x": np.zeros_like(x), "offsets": np.zeros_like(offsets), "mask": np.zeros_like(mask)}
    for index, channels, corners in _samples(x, offsets, taps, strides, padding, dilation, border):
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
