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
    """`jax_dcn.nnx.DeformConv` for Linen, with the same options and parameter tree.

    It needs no `context_features`, and takes metadata from the initialisers, as Linen does.

    Args:
        features: The channels of the output, in place of `in_features` and `out_features`.
        conv_general_dilated_cls: It must be `None`.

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
        """Predicts the offsets and the mask, and convolves `x` with them.

        Args:
            x: `(*batch, *space, C)`.
            context: What the predictor reads in place of `x`.
            base_offsets: `(*batch, *out, G, K, D)`, where any axis but the last may have size 1. It
                is added to the offsets after `max_offset` and `offset_clip` have bounded them.
            out_sharding: The sharding of the result on an explicit mesh, as in `nnx.Conv`.

        Returns:
            `(*batch, *out, features)`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConv
            >>> layer, x = DeformConv(4, (3,)), jnp.ones((1, 5, 2))
            >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
            (1, 5, 4)
        """
        prediction, x = self.predict(x, context), _checked_input(self, x)
        kernel, bias = _kernel_and_bias(self, x.shape[-1])
        return forward.convolve(
            self, x, kernel, bias, prediction, base_offsets, sower(self), out_sharding
        )

    @nn.compact
    def predict(self, x: ArrayLike, context: ArrayLike | None = None) -> Prediction:
        """The offsets and the mask that a call would use, without any `base_offsets`.

        Args:
            x: `(*batch, *space, C)`.
            context: What the predictor reads in place of `x`.

        Returns:
            The offsets `(*batch, *out, G, K, D)`, and the mask `(*batch, *out, G, K)` or `None`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConv
            >>> layer, x = DeformConv(4, (3,)), jnp.ones((1, 5, 2))
            >>> offsets, mask = layer.apply(layer.init(jax.random.key(0), x), x, method="predict")
            >>> offsets.shape, mask.shape
            ((1, 5, 1, 3, 1), (1, 5, 1, 3))
        """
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
        """Upgrades a plain convolution.

        Args:
            conv: The convolution.
            params: Its own entry of `variables["params"]`, which is copied.
            context_features: The channels of `context`, if they differ from the input's.
            **options: Further arguments of the constructor, such as `offset_groups`.

        Returns:
            A layer and its parameters, which have the output of `conv` until they are trained.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from flax import linen as nn
            >>> from jax_dcn.linen import DeformConv
            >>> conv, x = nn.Conv(4, (3,)), jnp.ones((1, 5, 2))
            >>> y, variables = conv.init_with_output(jax.random.key(0), x)
            >>> layer, params = DeformConv.from_conv(conv, variables["params"])
            >>> bool(jnp.allclose(layer.apply({"params": params}, x), y, atol=1e-3))
            True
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
        """Loads one PyTorch module from a checkpoint.

        Args:
            state: A mapping of names to tensors or arrays, or an open safetensors file.
            prefix: The module's name in `state`.
            style: The original: `"mmcv"`, `"detectron2"`, `"dcnv2"`, `"birefnet"`, `"aliked"`,
                `"basicvsr++"` (MMagic's), `"basicsr_edvr"` or `"basicsr_basicvsr++"`. It sets the
                modulation, the bounds and the border rule. The shapes give the sizes and groups.
            strides: The original's strides, which a checkpoint does not record.
            padding: The original's padding, which is not recorded either.
            kernel_dilation: The original's dilation, which is not recorded either.
            ignore: Names or patterns, such as `"norm.*"`, of keys to leave out. Any other key under
                `prefix` that is not read is an error.
            **options: Further arguments of the constructor.

        Returns:
            The layer and its parameters, which are copies.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConv
            >>> state = {"weight": jnp.ones((4, 2, 3, 3)), "conv_offset.bias": jnp.zeros(27)}
            >>> state["conv_offset.weight"] = jnp.zeros((27, 2, 3, 3))
            >>> layer, params = DeformConv.from_torch(state, style="mmcv", padding=1)
            >>> layer.modulation, params["kernel"].shape
            ('sigmoid', (3, 3, 2, 4))
        """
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
        """The reverse of `from_torch`. It raises if the original would compute something else.

        Args:
            params: The layer's own entry of `variables["params"]`.
            prefix: The module's name in the result.
            style: As in `from_torch`.
            allow_ambiguous: Writes the layer even if its shapes would make `from_torch` infer other
                groups.

        Returns:
            NumPy arrays under the original's names. They are copies.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConv
            >>> layer = DeformConv(4, (3,))
            >>> params = layer.init(jax.random.key(0), jnp.ones((1, 5, 2)))["params"]
            >>> sorted(layer.to_torch(params, style="mmcv"))
            ['bias', 'conv_offset.bias', 'conv_offset.weight', 'weight']
        """
        is_default = self.predictor is None
        return checkpoint.save(self, nn.unbox(params), prefix, style, allow_ambiguous, is_default)


class DeformConvTranspose(Layer, _PositionalPadding, TransposeOptions, _Positional, kw_only=True):
    """`jax_dcn.nnx.DeformConvTranspose` for Linen, with the same options and parameter tree.

    It takes metadata from the initialisers, as Linen does.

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
        """Predicts the offsets and the mask, and spreads `x` with them.

        Args:
            x: `(*batch, *space, C)`.
            output_shape: One of the sizes that a strided convolution turns into `space`. The
                default is that of Flax's `ConvTranspose`.
            out_sharding: The sharding of the result on an explicit mesh, as in `nnx.Conv`.

        Returns:
            `(*batch, *output_shape, features)`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConvTranspose
            >>> layer, x = DeformConvTranspose(4, (3,), 2), jnp.ones((1, 5, 2))
            >>> layer.apply(layer.init(jax.random.key(0), x), x).shape
            (1, 10, 4)
        """
        prediction, x = self.predict(x), _checked_input(self, x)
        kernel, bias = _kernel_and_bias(self, x.shape[-1])
        return transposed.convolve(
            self, x, kernel, bias, prediction, output_shape, sower(self), out_sharding
        )

    @nn.compact
    def predict(self, x: ArrayLike) -> Prediction:
        """The offsets and the mask that a call would use.

        Args:
            x: `(*batch, *space, C)`.

        Returns:
            The offsets `(*batch, *space, G, K, D)`, and the mask without D, or `None`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformConvTranspose
            >>> layer, x = DeformConvTranspose(4, (3,), 2), jnp.ones((1, 5, 2))
            >>> layer.apply(layer.init(jax.random.key(0), x), x, method="predict")[0].shape
            (1, 5, 1, 3, 1)
        """
        x, default = _checked_input(self, x), None
        if self.predictor is None:
            default = as_function(self, "predictor", transposed.default_predictor(self))
        return transposed.predict(self, default, x)

    @classmethod
    def from_conv(
        cls, conv: nn.ConvTranspose, params: Mapping[str, Any], **options: Any
    ) -> tuple[Self, Params]:
        """Upgrades a plain transposed convolution.

        Args:
            conv: The convolution.
            params: Its own entry of `variables["params"]`, which is copied.
            **options: Further arguments of the constructor, such as `offset_groups`.

        Returns:
            A layer and its parameters, which have the output of `conv` until they are trained.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from flax import linen as nn
            >>> from jax_dcn.linen import DeformConvTranspose
            >>> conv, x = nn.ConvTranspose(4, (3,), (2,)), jnp.ones((1, 5, 2))
            >>> y, variables = conv.init_with_output(jax.random.key(0), x)
            >>> layer, params = DeformConvTranspose.from_conv(conv, variables["params"])
            >>> bool(jnp.allclose(layer.apply({"params": params}, x), y, atol=1e-3))
            True
        """
        arguments = transpose_arguments(conv, nn.ConvTranspose, options)
        layer = cls(conv.features, **arguments)
        return layer, _upgraded(layer, params)
