"""Deformable convolution and learned sampling for JAX."""

from jax_dcn import _clone
from jax_dcn._backends.kernels import modules as _native
from jax_dcn._ops.attention import deform_attention
from jax_dcn._ops.conv import deform_aggregate, deform_conv, deform_sample
from jax_dcn._ops.correlate import correlate
from jax_dcn._ops.counting import count_flops
from jax_dcn._ops.info import BackendInfo, backend_info, default_implementation
from jax_dcn._ops.inspection import offset_summary, sampling_positions
from jax_dcn._ops.points import sample_points, warp
from jax_dcn._ops.policies import export_checks, results_saveable
from jax_dcn._ops.roi import roi_align
from jax_dcn._ops.splat import splat, splat_points
from jax_dcn._ops.spline import spline_coefficients
from jax_dcn._ops.transposed import deform_conv_transpose

__version__ = "0.4.0"
__all__ = [
    "BackendInfo",
    "backend_info",
    "correlate",
    "count_flops",
    "default_implementation",
    "deform_aggregate",
    "deform_attention",
    "deform_conv",
    "deform_conv_transpose",
    "deform_sample",
    "export_checks",
    "offset_summary",
    "results_saveable",
    "roi_align",
    "sample_points",
    "sampling_positions",
    "splat",
    "splat_points",
    "spline_coefficients",
    "warp",
]

_clone.warn_if_it_hides_an_install()
_native.load_all()
