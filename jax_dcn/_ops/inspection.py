"""Where a layer samples, as positions and as a few numbers for a training log."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._checks.arguments import Padding, PerAxis
from jax_dcn._core.primitive import batch_shape
from jax_dcn._static.grid import Window
from jax_dcn._static.roles import Arrays, offset_groups
from jax_dcn._static.sizes import wide_dtype


def checked_fields(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    kernel_size: Sequence[int],
    strides: PerAxis,
    padding: Padding,
    kernel_dilation: PerAxis,
) -> tuple[Window, Arrays]:
    """The window of a call, and its offsets and mask at full shape, in float32 or better."""
    x = _operands.float_array("x", x)
    taps = _arguments.kernel_taps(kernel_size)
    space = _operands.spatial_shape(x, len(taps))
    window = _arguments.make_window(space, taps, strides, padding, kernel_dilation)
    fields = _operands.fields(x, offsets, mask, window)
    batch = batch_shape(x.ndim - len(taps) - 1, {"x": x, **fields})
    shape = (*batch, *window.out, offset_groups(fields), window.tap_count)
    return window, {
        name: jnp.broadcast_to(f.astype(wide_dtype(f.dtype)), shape + f.shape[len(shape) :])
        for name, f in fields.items()
    }


def regular_grid(window: Window) -> jax.Array:
    """The integer positions of the taps before any offset: `(*out, 1, K, D)`."""
    outputs = jnp.moveaxis(jnp.indices(window.out), 0, -1)[..., None, None, :]
    taps = np.indices(window.taps).reshape(window.rank, -1).T
    from_first = taps * window.dilation - [low for low, _ in window.padding]
    with jax.numpy_rank_promotion("allow"):
        return outputs * np.array(window.strides) + from_first


def sampling_positions(
    x: ArrayLike,
    offsets: ArrayLike,
    *,
    kernel_size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    kernel_dilation: PerAxis = 1,
) -> jax.Array:
    """The position in `x` of every sample, for plots and for losses on the positions.

    Args:
        x: `(*batch, *space, C)`. Only its shape is read.
        offsets: `(*batch, *out, G, K, D)`.
        kernel_size: A tuple with the number of taps on each spatial axis.
        strides: An int, or one per axis.
        padding: `"SAME"`, `"VALID"`, an int, an int per axis, or a (low, high) pair per axis.
        kernel_dilation: An int, or one per axis.

    Returns:
        `(*batch, *out, G, K, D)`, in pixels and in axis order (y, x). It is float32, or float64 if
        the offsets are.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x, offsets = jnp.ones((1, 1)), jnp.full((1, 1, 3, 1), 0.25)
        >>> jax_dcn.sampling_positions(x, offsets, kernel_size=(3,)).ravel().tolist()
        [-0.75, 0.25, 1.25]
    """
    window, fields = checked_fields(
        x, offsets, None, kernel_size, strides, padding, kernel_dilation
    )
    return _positions(window, fields["offsets"])


def _positions(window: Window, offsets: jax.Array) -> jax.Array:
    return offsets + jnp.broadcast_to(regular_grid(window).astype(offsets.dtype), offsets.shape)


def _lengths(offsets: jax.Array) -> jax.Array:
    # Training starts at zero, where a length's gradient would be NaN.
    zero = (offsets == 0).all(axis=-1)
    components = jnp.unstack(jnp.where(zero[..., None], 1, jnp.abs(offsets)), axis=-1)
    return jnp.where(zero, 0, functools.reduce(jnp.hypot, components))  # Squares could overflow.


def offset_summary(
    x: ArrayLike,
    offsets: ArrayLike,
    *,
    kernel_size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    kernel_dilation: PerAxis = 1,
) -> dict[str, jax.Array]:
    """Three scalars for a training log. It works under `jit`.

    Args:
        x: `(*batch, *space, C)`. Only its shape is read.
        offsets: `(*batch, *out, G, K, D)`.
        kernel_size: A tuple with the number of taps on each spatial axis.
        strides: An int, or one per axis.
        padding: `"SAME"`, `"VALID"`, an int, an int per axis, or a (low, high) pair per axis.
        kernel_dilation: An int, or one per axis.

    Returns:
        `"mean_offset"` and `"max_offset"`, Euclidean lengths in pixels, and `"outside"`, the share
        of samples that lie outside the image: not in `-1 < position < size` on some axis. Taps in
        the padding are outside, so the share is above 0 even for zero offsets. A NaN offset makes
        both lengths NaN and counts as outside. With no samples, all three are 0.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x, offsets = jnp.ones((4, 1)), jnp.full((4, 1, 1, 1), 2.0)
        >>> {k: v.item() for k, v in jax_dcn.offset_summary(x, offsets, kernel_size=(1,)).items()}
        {'mean_offset': 2.0, 'max_offset': 2.0, 'outside': 0.5}
    """
    window, fields = checked_fields(
        x, offsets, None, kernel_size, strides, padding, kernel_dilation
    )
    offsets = fields["offsets"]
    lengths = _lengths(offsets)
    positions = _positions(window, offsets)
    sizes = jnp.broadcast_to(jnp.array(window.space, offsets.dtype), offsets.shape)
    inside = ((positions > -1) & (positions < sizes)).all(axis=-1)
    count = float(max(1, lengths.size))
    mean = lengths.sum() / count
    return {
        "mean_offset": mean,
        # XLA's maximum can drop a NaN on CPU.
        "max_offset": jnp.where(jnp.isnan(mean), mean, lengths.max(initial=0)),
        "outside": (~inside).sum(dtype=offsets.dtype) / count,
    }
