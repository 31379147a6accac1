"""Deformable convolution for JAX."""

from jax_dcn._api import deform_aggregate, deform_conv, deform_sample

__all__ = ["deform_aggregate", "deform_conv", "deform_sample"]
