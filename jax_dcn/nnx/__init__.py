"""Deformable layers for Flax NNX."""

from jax_dcn._layers.common import require_flax as _require_flax

_require_flax(__name__)

from jax_dcn._layers.predictors import is_offset_predictor  # noqa: E402
from jax_dcn.nnx._attention import DeformAttention  # noqa: E402
from jax_dcn.nnx._blocks import DCNv3, DCNv4  # noqa: E402
from jax_dcn.nnx._conv import DeformConv, DeformConvTranspose  # noqa: E402
from jax_dcn.nnx._convert import make_deformable  # noqa: E402
from jax_dcn.nnx._roi import DeformRoIPool  # noqa: E402

__all__ = [
    "DCNv3",
    "DCNv4",
    "DeformAttention",
    "DeformConv",
    "DeformConvTranspose",
    "DeformRoIPool",
    "is_offset_predictor",
    "make_deformable",
]
