"""The transposed deformable convolution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments, operands
from jax_dcn._checks.arguments import Border, Options, Padding, PerAxis
from jax_dcn._core.mesh import sharded_like_operands
from jax_dcn._core.primitive import deform_adjoint
from jax_dcn._ops.conv import with_bias, with_promoted_kernel
from jax_dcn._ops.staging import staged
from jax_dcn._static.grid import Window
from jax_dcn._static.roles import Arrays
from jax_dcn._static.spec import Implementation, Spec


def deform_conv_transpose(
    x: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    output_shape: Sequence[int],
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
    """The adjoint of `deform_conv(., kernel, offsets, mask)` on an image of `output_shape`.

    On each axis, tap `t` of pixel `p` of `x` is added to the result at
    `p * stride - pad_low + t * dilation + offset`, shared among the pixels around that position.
    A NaN offset could land anywhere, so it makes the whole result of its example NaN.

    Args:
        x: `(*batch, *space, C)`.
        kernel: `(*taps, F / feature_group_count, C)`: that of the convolution from F channels to C.
        offsets: `(*batch, *space, G, K, D)`, on the grid of `x` but in the result's pixels. The G
            groups divide the F channels of the result.
        mask: `(*batch, *space, G, K)`.
        output_shape: The result's spatial size, which the convolution must turn into that of `x`.
        bias: `(F,)`.
        strides: The strides of that convolution: an int, or one per axis.
        padding: The padding of that convolution, as in `deform_conv`.
        kernel_dilation: An int, or one per axis.
        feature_group_count: Divides C and F, and is independent of G.
        border: Where a tap outside the result lands, as in `splat`.
        precision: The precision of the matrix products, as in `deform_conv`.
        implementation: Chooses jnp or the compiled kernels, as in `deform_conv`.
        workspace_bytes: Bounds the temporary memory, as in `deform_conv`.
        reproducible: Makes the result and its gradients bit-identical from run to run on one
            device.

    Returns:
        `(*batch, *output_shape, F)`, in the promoted dtype of `x` and `kernel`.

    Examples:
        >>> import jax.numpy as jnp, jax_dcn
        >>> x, kernel = jnp.ones((4, 4, 8)), jnp.ones((3, 3, 2, 8))
        >>> offsets = jnp.zeros((4, 4, 1, 9, 2))
        >>> jax_dcn.deform_conv_transpose(x, kernel, offsets, output_shape=(8, 8), strides=2).shape
        (8, 8, 2)
    """
    x, kernel = operands.float_array("x", x), operands.float_array("kernel", kernel)
    taps = operands.taps_of(kernel)
    space = operands.spatial_shape(x, len(taps))
    groups = arguments.integer("feature_group_count", feature_group_count)
    _check_kernel(x, kernel, groups)
    sizes = arguments.output_sizes(output_shape, len(taps))
    window = arguments.make_window(sizes, taps, strides, padding, kernel_dilation)
    if not window.gives(space):
        raise ValueError(
            f"output_shape is {sizes}, which strides {window.strides}, padding {window.padding} "
            f"and a {taps} kernel turn into {window.out}, but x {x.shape} has the size {space}. "
            "With 'SAME' padding, that size times the strides fits."
        )
    options = Options(border, implementation, workspace_bytes, reproducible)
    spec = arguments.make_spec("conv", window.grid, options, groups, precision)
    features = kernel.shape[-2] * groups
    fields = _fields(x, offsets, mask, window, features)
    if bias is not None:
        bias = operands.float_array("bias", bias)
        if bias.shape != (features,):
            raise ValueError(
                f"bias has shape {bias.shape}; expected ({features},), a value for each output "
                "feature (the kernel's last axis but one, times feature_group_count)."
            )
    return _apply("deform_conv_transpose", spec, x, kernel, fields, bias)


@staged(static=1)
def _apply(spec: Spec, x: jax.Array, kernel: jax.Array, fields: Arrays, bias: Any) -> jax.Array:
    arrays = {"result": x, "kernel": kernel, "offsets": fields["offsets"]} | fields
    return sharded_like_operands(_evaluate, spec, x.ndim - spec.grid.rank - 1, arrays, bias)


def _evaluate(spec: Spec, batch_rank: int, arrays: Arrays, bias: Any) -> jax.Array:
    offsets, features = arrays["offsets"], arrays["kernel"].shape[-2] * spec.feature_groups
    arrays = with_promoted_kernel(arrays, "result", batch_rank)
    arrays["result"] = arrays["result"].astype(arrays["kernel"].dtype)
    result = deform_adjoint(spec, batch_rank, arrays, features)
    # The adjoint drops a tap whose position is NaN, which would hide that training has diverged.
    nans = jax.lax.stop_gradient(jnp.where(jnp.isnan(offsets), offsets, 0))
    one_or_nan = 1 + nans.sum(range(batch_rank, offsets.ndim)).astype(result.dtype)
    return with_bias(result * jnp.expand_dims(one_or_nan, range(batch_rank, result.ndim)), bias)


def _check_kernel(x: jax.Array, kernel: jax.Array, groups: int) -> None:
    channels, rank = x.shape[-1], kernel.ndim - 2
    if kernel.shape[-1] != channels:
        cure = ""
        if kernel.shape[-2] == channels:
            cure = (
                " For a kernel of lax.conv_transpose without transpose_kernel, pass "
                f"jnp.flip(kernel, {tuple(range(rank))}).swapaxes(-1, -2)."
            )
        elif kernel.shape[-1] == x.shape[-rank - 1]:
            cure = " x looks channels-first: move the channels last with jnp.moveaxis(x, 1, -1)."
        raise ValueError(
            f"x has shape {x.shape}, so {channels} channels, but kernel has shape {kernel.shape}; "
            f"expected (*taps, F / feature_group_count, {channels}).{cure}"
        )
    if channels % groups:
        raise ValueError(
            f"feature_group_count is {groups}, which does not divide the {channels} channels of "
            f"x {x.shape}. Choose a number of feature groups that does."
        )


def _fields(x: jax.Array, offsets: Any, mask: Any, window: Window, features: int) -> Arrays:
    """Checks the offsets and the mask, as `deform_conv` does.

    Their spatial size and their groups are checked here first, because the convolution's messages
    for those would confuse x with the result.
    """
    at, batch = x.ndim - 1, x.shape[: -window.rank - 1]
    for name, field, ndim in (("offsets", offsets, at + 3), ("mask", mask, at + 2)):
        shape = getattr(field, "shape", ())
        if len(shape) != ndim:
            continue
        if not window.gives(shape[len(batch) : at]):
            raise ValueError(
                f"{name} has shape {shape}, but needs an entry for each pixel of x {x.shape}, and "
                "not of the result. Predict it from x, with strides of 1."
            )
        if isinstance(shape[at], int) and (shape[at] == 0 or features % shape[at]):
            raise ValueError(
                f"{name} has shape {shape}, so {shape[at]} offset groups, which do not divide the "
                f"{features} channels of the result. Choose a number of offset groups that does."
            )
    image: Any = jax.ShapeDtypeStruct((*batch, *window.space, features), x.dtype)
    return operands.fields(image, offsets, mask, window)
