"""Deformable convolution for JAX."""

from jax_dcn._api import deform_aggregate, deform_conv, deform_sample
from jax_dcn._inspect import offset_summary, sampling_positions

__all__ = ["deform_aggregate", "deform_conv", "deform_sample", "offset_summary", "sampling_positions"]
