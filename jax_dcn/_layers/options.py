"""The arguments of every layer, which its class in `jax_dcn.nnx` describes.

A field that is added here is an argument and an attribute of the layer, in NNX and in Linen. No
class defines equality or a repr, which would replace those of a Flax module.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer, zeros
from jax.typing import DTypeLike

from jax_dcn._checks.arguments import Border, Padding, PerAxis
from jax_dcn._static.spec import Implementation

Function = Callable[[jax.Array], jax.Array]
Modulation = Literal["sigmoid", "2sigmoid", "softmax", "identity"]
Norm = Literal["layer", "batch"]
Method = Literal["default", "discrete"]
ReferenceOrder = Literal["yx", "xy"]

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()
_XAVIER_UNIFORM = jax.nn.initializers.xavier_uniform()
_EXACT_GELU = functools.partial(jax.nn.gelu, approximate=False)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Options:
    """The options of every layer."""

    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: jax.lax.PrecisionLike = None
    implementation: Implementation | None = None
    workspace_bytes: int | None = None
    reproducible: bool = False


class _ConvAttributes(Options):
    """The attributes that the convolutions of NNX and Linen declare themselves.

    As fields of this class, the two would come before the numbers of features in a constructor.
    """

    kernel_size: Sequence[int]
    strides: PerAxis | None


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _SharedConvOptions(_ConvAttributes):
    padding: Padding = "SAME"
    kernel_dilation: PerAxis | None = 1
    feature_group_count: int = 1
    use_bias: bool = True
    offset_groups: int = 1
    modulation: Modulation | None = "2sigmoid"
    max_offset: float | None = None
    predictor: Function | None = None
    border: Border = "zeros"
    kernel_init: Initializer = _LECUN_NORMAL
    bias_init: Initializer = zeros
    mask: Any = None
    preferred_element_type: DTypeLike | None = None
    promote_dtype: Callable[..., Any] | None = None


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ConvOptions(_SharedConvOptions):
    offset_clip: float | None = None
    hidden_features: Sequence[int] = ()
    input_dilation: PerAxis | None = 1
    conv_general_dilated: Callable[..., jax.Array] | None = None


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TransposeOptions(_SharedConvOptions):
    transpose_kernel: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class BlockOptions(Options):
    features: int
    kernel_size: Sequence[int] = (3, 3)
    _: dataclasses.KW_ONLY
    strides: PerAxis | None = 1
    padding: Padding = "SAME"
    kernel_dilation: PerAxis | None = 1
    offset_groups: int = 4
    offset_scale: float = 1.0
    dw_kernel_size: Sequence[int] | None = None
    remove_center: bool = False
    center_feature_scale: bool = False
    border: Border = "open"
    kernel_init: Initializer = _XAVIER_UNIFORM
    bias_init: Initializer = zeros


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class V3Options(BlockOptions):
    activation: Function = _EXACT_GELU
    norm: Norm = "layer"
    use_running_average: bool = False


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class V4Options(BlockOptions):
    output_bias: bool = True
    without_pointwise: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class AttentionOptions(Options):
    features: int
    _: dataclasses.KW_ONLY
    num_heads: int = 8
    points_per_level: Sequence[int] = (4, 4, 4, 4)
    reference_order: ReferenceOrder = "yx"
    offset_scale: float = 0.5
    method: Method = "default"
    use_projections: bool = True
    value_features: int | None = None
    spatial_dims: int = 2
    checkpoint_style: str | None = None
    border: Border = "zeros"
    kernel_init: Initializer = _XAVIER_UNIFORM
    bias_init: Initializer = zeros


@dataclasses.dataclass(eq=False, repr=False)
class PoolOptions(Options):
    features: int
    output_size: Sequence[int]
    _: dataclasses.KW_ONLY
    spatial_scale: float = 1.0
    sampling_ratio: int | None = 2
    aligned: bool = True
    hidden_features: int = 1024
    offset_scale: float = 0.1
    modulated: bool = False


AnyConv = ConvOptions | TransposeOptions
AnyBlock = V3Options | V4Options
Windowed = AnyConv | BlockOptions
