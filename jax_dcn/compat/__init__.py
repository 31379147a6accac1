"""Other frameworks' sampling operators, with their arguments, and converters for layouts."""

from jax_dcn.compat._affine import torch_affine_grid
from jax_dcn.compat._frameworks import (
    mmcv_deform_conv2d,
    mmcv_modulated_deform_conv2d,
    mxnet_modulated_deformable_convolution,
    npu_deformable_conv2d,
    onnx_deform_conv,
    paddle_deform_conv2d,
    torchvision_deform_conv2d,
)
from jax_dcn.compat._interpolate import torch_interpolate
from jax_dcn.compat._layouts import (
    kernel_from_oihw,
    kernel_to_oihw,
    mask_from_standard,
    mask_to_standard,
    offsets_from_flow,
    offsets_from_packed,
    offsets_from_standard,
    offsets_to_packed,
    offsets_to_standard,
)
from jax_dcn.compat._ndimage import map_coordinates, spline_filter
from jax_dcn.compat._roi import (
    mmcv_deform_roi_pool,
    torchvision_multi_scale_roi_align,
    torchvision_roi_align,
)
from jax_dcn.compat._sampling import (
    mmcv_multi_scale_deformable_attention,
    mmcv_multi_scale_deformable_attn_function,
    onnx_grid_sample,
    torch_grid_sample,
)

__all__ = [
    "kernel_from_oihw",
    "kernel_to_oihw",
    "map_coordinates",
    "mask_from_standard",
    "mask_to_standard",
    "mmcv_deform_conv2d",
    "mmcv_deform_roi_pool",
    "mmcv_modulated_deform_conv2d",
    "mmcv_multi_scale_deformable_attention",
    "mmcv_multi_scale_deformable_attn_function",
    "mxnet_modulated_deformable_convolution",
    "npu_deformable_conv2d",
    "offsets_from_flow",
    "offsets_from_packed",
    "offsets_from_standard",
    "offsets_to_packed",
    "offsets_to_standard",
    "onnx_deform_conv",
    "onnx_grid_sample",
    "paddle_deform_conv2d",
    "spline_filter",
    "torch_affine_grid",
    "torch_grid_sample",
    "torch_interpolate",
    "torchvision_deform_conv2d",
    "torchvision_multi_scale_roi_align",
    "torchvision_roi_align",
]
