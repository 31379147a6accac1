"""`DeformConv` and `DeformConvTranspose` for Linen."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import Padding, PerAxis
from jax_dcn._layers import window
from jax_dcn._layers.common import Params, Prediction
from jax_dcn._layers.conv import checkpoint, forward
from jax_dcn._layers.conv.kernel import features_read, kernel_shape
from jax_dcn._layers.conv.placement import predictor_axes
from jax_dcn._layers.conv.upgrade import check_kernel, conv_arguments, upgraded
from jax_dcn._layers.options import ConvOptions, TransposeOptions
from jax_dcn._layers.shardings import OutSharding
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written, expect_params
from jax_dcn._layers.transposed import forward as transposed
from jax_dcn._layers.transposed.upgrade import transpose_arguments
from jax_dcn.linen._layer import Layer, from_loaded, sower
from jax_dcn.linen._sublayers import as_function


@dataclasses.dataclass(eq=False, repr=False)
class _Positional:
    """The arguments that both layers take by position. In their own bodies, all are keywords."""

    features: int
    kernel_size: Sequence[int]
    strides: PerAxis | None = 1


@dataclasses.dataclass(eq=False, repr=False)
class _PositionalPadding:
    """Overrides the keyword `padding`, which is the fourth argument of Linen's convolutions."""

    padding: Padding = "SAME"


def _kernel_and_bias(
    layer: "DeformConv | DeformConvTranspose", in_features: int
) -> tuple[jax.Array, jax.Array | None]:
    shape = kernel_shape(layer, in_features, layer.features)
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    if not layer.use_bias:
        return kernel, None
    return kernel, layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)


def _checked_input(layer: "DeformConv | DeformConvTranspose", x: ArrayLike) -> jax.Array:
    """Once the layer has a kernel, that says how many channels `x` must have."""
    kernel = nn.unbox(layer.get_variable("params", "kernel"))
    channels = None if kernel is None else features_read(layer, kernel.shape)
    return window.feature_map(layer, "x", x, channels)


def _upgraded(
    layer: "DeformConv | DeformConvTranspose",
    params: Mapping[str, Any],
    channels: int | None = None,
) -> Params:
    """The parameters of `layer`, given a plain convolution's. Its predictor reads `channels`."""
    expect_params(params, {}, ("kernel", "bias") if layer.use_bias else ("kernel",))
    box, (kernel,) = params["kernel"], jax.tree.leaves(params["kernel"])
    in_features = features_read(layer, kernel.shape)
    check_kernel(kernel.shape, kernel_shape(layer, in_features, layer.features))
    new = upgraded(layer, params, channels := channels or in_features)
    if isinstance(box, nn.Partitioned):
        names = predictor_axes(box.names, kernel, len(layer.kernel_size), channels)
        new["predictor"]["kernel"] = box.replace(value=new["predictor"]["kernel"], names=names)
    return new


class DeformConv(Layer, _PositionalPadding, ConvOptions, _Positional, kw_only=True):
    """[`jax_dcn.nnx.DeformConv`][] for Linen, with the same options and parameters.

    This layer needs no `context_features`, and takes metadata from the initialisers, as Linen does.

    Args:
        features: The channels of the output, in place of `in_features` and `out_features`.
        conv_general_dilated_cls: Must be `None`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DeformConv
        >>> layer = DeformConv(4, (3,), offset_groups=2)
        >>> sorted(layer.init(jax.random.key(0), jnp.ones((1, 5, 2)))["params"])
        ['bias', 'kernel', 'predictor']
    """

    conv_general_dilated_cls: Any = None
    _check = staticmethod(forward.check)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        base_offsets: ArrayLike | None = None,
        *,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        """As [`jax_dcn.nnx.DeformConv.__call__`][]."""
        prediction, x = self.predict(x, context), _checked_input(self, x)
        kernel, bias = _kernel_and_bias(self, x.shape[-1])
        return forward.convolve(
            self, x, kernel, bias, prediction, base_offsets, sower(self), out_sharding
        )

    @nn.compact
    def predict(self, x: ArrayLike, context: ArrayLike | None = None) -> Prediction:
        """As [`jax_dcn.nnx.DeformConv.predict`][]."""
        x, default = _checked_input(self, x), None
        context = None if context is None else window.feature_map(self, "context", context)
        if self.predictor is None:
            default = as_function(self, "predictor", forward.default_predictor(self))
        return forward.predict(self, default, x, context)

    @classmethod
    def from_conv(
        cls,
        conv: nn.Conv,
        params: Mapping[str, Any],
        *,
        context_features: int | None = None,
        **options: Any,
    ) -> tuple[Self, Params]:
        """As [`jax_dcn.nnx.DeformConv.from_conv`][], but returns a layer and its parameters.

        Args:
            params: The convolution's own entry of `variables["params"]`.
            context_features: The channels of `context`, if they differ from the input's.
        """
        arguments = conv_arguments(conv, nn.Conv, options)
        layer = cls(conv.features, **arguments)
        return layer, _upgraded(layer, params, context_features)

    @classmethod
    def from_torch(
        cls,
        state: State,
        prefix: str = "",
        *,
        style: str,
        strides: PerAxis = 1,
        padding: Padding,
        kernel_dilation: PerAxis = 1,
        ignore: Ignore = (),
        **options: Any,
    ) -> tuple[Self, Params]:
        """As [`jax_dcn.nnx.DeformConv.from_torch`][], but returns a layer and its parameters."""
        options |= {"strides": strides, "padding": padding, "kernel_dilation": kernel_dilation}
        loaded = checkpoint.load(Checkpoint(state, prefix, ignore), style, options)
        del loaded.arguments["in_features"], loaded.arguments["context_features"]
        loaded.arguments["features"] = loaded.arguments.pop("out_features")
        return from_loaded(cls, loaded)

    @nn.nowrap
    def to_torch(
        self,
        params: Mapping[str, Any],
        prefix: str = "",
        *,
        style: str,
        allow_ambiguous: bool = False,
    ) -> Written:
        """As [`jax_dcn.nnx.DeformConv.to_torch`][].

        Args:
            params: The layer's own entry of `variables["params"]`.
        """
        is_default = self.predictor is None
        return checkpoint.save(self, nn.unbox(params), prefix, style, allow_ambiguous, is_default)


class DeformConvTranspose(Layer, _PositionalPadding, TransposeOptions, _Positional, kw_only=True):
    """[`jax_dcn.nnx.DeformConvTranspose`][] for Linen, with the same options and parameters.

    This layer takes metadata from the initialisers, as Linen does.

    Args:
        features: The channels of the output, in place of `in_features` and `out_features`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DeformConvTranspose
        >>> layer = DeformConvTranspose(4, (3,), 2)
        >>> layer.init(jax.random.key(0), jnp.ones((1, 5, 2)))["params"]["kernel"].shape
        (3, 2, 4)
    """

    _check = staticmethod(transposed.check)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        output_shape: Sequence[int] | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        """As [`jax_dcn.nnx.DeformConvTranspose.__call__`][]."""
        prediction, x = self.predict(x), _checked_input(self, x)
        kernel, bias = _kernel_and_bias(self, x.shape[-1])
        return transposed.convolve(
            self, x, kernel, bias, prediction, output_shape, sower(self), out_sharding
        )

    @nn.compact
    def predict(self, x: ArrayLike) -> Prediction:
        """As [`jax_dcn.nnx.DeformConvTranspose.predict`][]."""
        x, default = _checked_input(self, x), None
        if self.predictor is None:
            default = as_function(self, "predictor", transposed.default_predictor(self))
        return transposed.predict(self, default, x)

    @classmethod
    def from_conv(
        cls, conv: nn.ConvTranspose, params: Mapping[str, Any], **options: Any
    ) -> tuple[Self, Params]:
        """As [`jax_dcn.nnx.DeformConvTranspose.from_conv`][], but returns `(layer, params)`.

        Args:
            params: The convolution's own entry of `variables["params"]`.
        """
        arguments = transpose_arguments(conv, nn.ConvTranspose, options)
        layer = cls(conv.features, **arguments)
        return layer, _upgraded(layer, params)
