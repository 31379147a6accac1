"""The operators on a convolution's window."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments as _arguments
from jax_dcn._checks import operands as _operands
from jax_dcn._checks.arguments import Border, Options, Padding, PerAxis
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Window
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.spec import Implementation, Operator, Spec


def deform_conv(
    x: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    kernel_dilation: PerAxis = 1,
    feature_group_count: int = 1,
    border: Border = "zeros",
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """Deformable convolution (DCNv1, or DCNv2 with a mask) over 1, 2 or 3 spatial axes.

    On each axis, tap `t` of output `o` reads `x` at
    `o * stride - pad_low + t * dilation + offset`, by multilinear interpolation.

    Args:
        x: `(*batch, *space, C)`, with any number of batch axes.
        kernel: `(*taps, C / feature_group_count, F)`. Its rank gives the number D of spatial axes.
        offsets: `(*batch, *out, G, K, D)`, in input pixels and in axis order (dy, dx). The kernel's
            K taps are row-major. There are G offset groups, and channel `c` uses group
            `c // (C / G)`. Batch, G and K axes of size 1 broadcast.
        mask: `(*batch, *out, G, K)`, a plain multiplier of each sample. Broadcasts as `offsets`.
        bias: `(F,)`.
        strides: An int, or one per axis.
        padding: `"SAME"`, `"VALID"`, an int, an int per axis, or a (low, high) pair per axis.
        kernel_dilation: An int, or one per axis.
        feature_group_count: As in `jax.lax.conv_general_dilated`. It divides C and F, and is
            independent of G.
        border: A rule, or one per axis. `"zeros"`, `"edge"`, `"reflect"`, `"symmetric"` and
            `"wrap"` extend x as `jnp.pad` does. `"open"` has the values of `"zeros"`, but a
            sample's gradients are zero unless `-1 < position < size`.
        precision: The precision of the matrix products, as in `jax.lax.dot`. `None` follows
            `jax.default_matmul_precision`.
        implementation: `"ffi"` for the platform's compiled kernels; `"jnp"`; `"auto"` for the
            kernels wherever they load, and otherwise jnp; or `None` for `default_implementation` if
            one is set, else CUDA on an NVIDIA GPU and jnp elsewhere.
        workspace_bytes: Bounds the memory of the samples that are held at once, by default to
            256 MiB on a GPU and 64 MiB elsewhere. It changes results by rounding only.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, *out, F)`, in the promoted dtype of `x` and `kernel`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x, kernel = jnp.ones((2, 8, 8, 4)), jnp.ones((3, 3, 4, 16))
        >>> offsets = jnp.zeros((2, 8, 8, 1, 9, 2))  # One group, nine taps, and (dy, dx).
        >>> jax_dcn.deform_conv(x, kernel, offsets).shape
        (2, 8, 8, 16)
    """
    x, kernel = _operands.float_array("x", x), _operands.float_array("kernel", kernel)
    taps = _operands.taps_of(kernel)
    space = _operands.spatial_shape(x, len(taps))
    groups = _arguments.integer("feature_group_count", feature_group_count)
    _operands.check_kernel(x, kernel, groups)
    window = _arguments.make_window(space, taps, strides, padding, kernel_dilation)
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = _arguments.make_spec("conv", window.grid, options, groups, precision)
    if bias is not None:
        bias = _operands.float_array("bias", bias)
        _operands.check_bias(bias, kernel.shape[-1])
    return _apply("deform_conv", spec, window, x, *_floats(offsets, mask), kernel, bias)


def deform_sample(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    kernel_size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    kernel_dilation: PerAxis = 1,
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """The masked samples that `deform_conv` multiplies by its kernel.

    Args:
        x: `(*batch, *space, C)`.
        offsets: `(*batch, *out, G, K, D)`.
        mask: `(*batch, *out, G, K)`.
        kernel_size: A tuple with the number of taps on each spatial axis.
        strides: An int, or one per axis.
        padding: `"SAME"`, `"VALID"`, an int, an int per axis, or a (low, high) pair per axis.
        kernel_dilation: An int, or one per axis.
        border: What lies outside the image, as in `deform_conv`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, *out, K, C)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> row, offsets = jnp.array([[0.0], [10.0], [20.0]]), jnp.full((1, 1, 3, 1), -0.5)
        >>> jax_dcn.deform_sample(row, offsets, kernel_size=(3,), padding="VALID").ravel().tolist()
        [0.0, 5.0, 15.0]
    """
    options = Options(border, implementation, workspace_bytes, reproducible)
    return _unfiltered(
        "sample", x, offsets, mask, kernel_size, strides, padding, kernel_dilation, options
    )


def deform_aggregate(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    kernel_size: Sequence[int],
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    kernel_dilation: PerAxis = 1,
    border: Border = "zeros",
    implementation: Implementation | None = None,
    workspace_bytes: int | None = None,
    reproducible: bool = False,
) -> jax.Array:
    """The sum of the masked samples over the taps: the core of DCNv3 and DCNv4.

    It equals `deform_sample(...).sum(-2)`, but never holds the samples.

    Args:
        x: `(*batch, *space, C)`.
        offsets: `(*batch, *out, G, K, D)`.
        mask: `(*batch, *out, G, K)`, the weight of each sample.
        kernel_size: A tuple with the number of taps on each spatial axis.
        strides: An int, or one per axis.
        padding: `"SAME"`, `"VALID"`, an int, an int per axis, or a (low, high) pair per axis.
        kernel_dilation: An int, or one per axis.
        border: What lies outside the image, as in `deform_conv`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes gradients bit-identical from run to run on one device.

    Returns:
        `(*batch, *out, C)`, in the dtype of `x`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> row, offsets = jnp.array([[0.0], [10.0], [20.0]]), jnp.full((1, 1, 3, 1), -0.5)
        >>> jax_dcn.deform_aggregate(row, offsets, kernel_size=(3,), padding="VALID").tolist()
        [[20.0]]
    """
    options = Options(border, implementation, workspace_bytes, reproducible)
    return _unfiltered(
        "aggregate", x, offsets, mask, kernel_size, strides, padding, kernel_dilation, options
    )


def _unfiltered(
    operator: Operator,
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    kernel_size: Sequence[int],
    strides: PerAxis,
    padding: Padding,
    kernel_dilation: PerAxis,
    options: Options,
) -> jax.Array:
    x = _operands.float_array("x", x)
    taps = _arguments.kernel_taps(kernel_size)
    space = _operands.spatial_shape(x, len(taps))
    window = _arguments.make_window(space, taps, strides, padding, kernel_dilation)
    spec = _arguments.make_spec(operator, window.grid, options)
    return _apply(f"deform_{operator}", spec, window, x, *_floats(offsets, mask))


def _floats(offsets: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
    offsets = _operands.float_array("offsets", offsets)
    return offsets, None if mask is None else _operands.float_array("mask", mask)


@staged(static=2)
def _apply(
    spec: Spec,
    window: Window,
    x: jax.Array,
    offsets: jax.Array,
    mask: jax.Array | None,
    kernel: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    fields = _operands.fields(x, offsets, mask, window)
    batch_rank = x.ndim - window.rank - 1

    def evaluate(spec: Spec, batch_rank: int, operands: Arrays, bias: Any) -> jax.Array:
        if "kernel" in operands:
            operands = with_promoted_kernel(operands, "x", batch_rank)
            spec = dataclasses.replace(spec, dtype=operands["kernel"].dtype)
        return with_bias(deform(spec, batch_rank, operands), bias)

    operands = {"x": x, **fields} | ({} if kernel is None else {"kernel": kernel})
    return sharded_like_operands(evaluate, spec, batch_rank, operands, bias)


def with_promoted_kernel(arrays: Arrays, role: str, batch_rank: int) -> Arrays:
    """With the kernel in its common dtype with `role`, and shared by the batch."""
    dtype = _operands.promoted_dtype(arrays[role], arrays["kernel"])
    kernel = jnp.expand_dims(arrays["kernel"].astype(dtype), range(batch_rank))
    return arrays | {"kernel": kernel}


def with_bias(result: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return result
    # The bias is added in float32 or better, because its gradient sums over every position.
    wide = wide_dtype(result.dtype)
    bias = jnp.expand_dims(bias.astype(wide), range(result.ndim - 1))
    return (result.astype(wide) + bias).astype(result.dtype)
