"""Our operators for PyTorch models that torchax runs on JAX."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from jax_dcn import compat

try:
    import torch
    import torchax
    import torchvision  # noqa: F401  # Importing it defines `torch.ops.torchvision`.
    from torchax.interop import call_jax
    from torchax.ops import ops_registry
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'jax_dcn.torchax needs {error.name}. Install the extra: pip install ".[torchax]"',
        name=error.name,
    ) from error

__all__ = ["register"]

# PyTorch's dispatcher passes these options of `grid_sample` as indices.
_MODES = ("bilinear", "nearest", "bicubic")
_PADDING_MODES = ("zeros", "border", "reflection")


def register() -> None:
    """Gives torchax our `deform_conv2d`, `roi_align` and `grid_sample`.

    It changes `torchax.default_env()` and `torchax.export` for the rest of the process, so call it
    before a model is traced. Calling it again does no harm, and plain tensors stay with PyTorch.
    `jax_dcn.default_implementation` chooses the operators' implementation.
    Gradients are taken with JAX, and PyTorch's `backward()` raises where it meets these operators.

    Returns:
        `None`.

    Examples:
        >>> import jax, jax.numpy as jnp, torchax, torchvision
        >>> from jax_dcn.torchax import register
        >>> register()
        >>> state, apply = torchax.extract_jax(torchvision.ops.RoIAlign(1, 1.0, 2))
        >>> row, box = jnp.array([[[[0.0, 2.0, 4.0]]]]), jnp.array([[0.0, 0.0, 0.0, 2.0, 1.0]])
        >>> jax.jit(apply)(state, (row, box)).tolist()
        [[[[2.0]]]]
    """
    aten, vision = torch.ops.aten, torch.ops.torchvision
    missing = {vision.deform_conv2d.default: _deform_conv2d, vision.roi_align.default: _roi_align}
    # Under `torch.inference_mode()`, the first of these arrives before a rank has been chosen.
    samplers = aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d
    override = torchax.default_env().override_op_definition
    for operator, definition in (
        missing | {one.default: _grid_sampler for one in samplers}
    ).items():
        override(operator, functools.partial(_WithoutBackward.apply, definition))
    for operator in (aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward):
        override(operator.default, _WithoutBackward.backward)
    # `torchax.export` reads only this table, and has taken `grid_sample` apart by then.
    for operator, definition in missing.items():
        if operator not in ops_registry.all_aten_ops:
            ops_registry.register_torch_dispatch_op(operator, definition)


class _WithoutBackward(torch.autograd.Function):
    """Keeps a call in PyTorch's graph, without which `backward()` would skip it in silence.

    Giving the gradient would only hide the next fault, since it skips torchax's own `linear`.
    """

    @staticmethod
    def forward(ctx: Any, definition: Callable[..., jax.Array], *arguments: Any) -> torch.Tensor:
        return call_jax(definition, *arguments)

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError(
            "PyTorch's backward() does not pass through jax_dcn's operators on torchax. Take "
            "gradients with JAX, as with jax.grad of the function from torchax.extract_jax."
        )


# Each of these has the arguments of the operator's schema, which differ from its Python function's.


def _deform_conv2d(
    input: jax.Array,
    weight: jax.Array,
    offset: jax.Array,
    mask: jax.Array,
    bias: jax.Array,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> jax.Array:
    del groups, offset_groups  # The stand-in infers them from the shapes, as torchvision did.
    window = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return compat.torchvision_deform_conv2d(
        input, offset, weight, bias, *window, mask if use_mask else None
    )


def _roi_align(
    input: jax.Array,
    rois: jax.Array,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> jax.Array:
    # torchvision gives boxes no gradient, so a model that predicts them need not detach them.
    boxes, size = jax.lax.stop_gradient(rois), (pooled_height, pooled_width)
    return compat.torchvision_roi_align(input, boxes, size, spatial_scale, sampling_ratio, aligned)


def _grid_sampler(
    input: jax.Array,
    grid: jax.Array,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> jax.Array:
    modes = _MODES[interpolation_mode], _PADDING_MODES[padding_mode]
    return compat.torch_grid_sample(input, grid, *modes, align_corners)
