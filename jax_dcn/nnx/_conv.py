"""`DeformConv` and `DeformConvTranspose` for NNX."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import Padding, PerAxis, integer
from jax_dcn._layers import window
from jax_dcn._layers.common import Arguments, Prediction
from jax_dcn._layers.conv import checkpoint, forward
from jax_dcn._layers.conv.kernel import kernel_shape
from jax_dcn._layers.conv.placement import named_sharding, placed, predictor_axes
from jax_dcn._layers.conv.upgrade import check_kernel, conv_arguments, upgraded
from jax_dcn._layers.options import ConvOptions, Function, TransposeOptions
from jax_dcn._layers.shardings import OutSharding
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written
from jax_dcn._layers.transposed import forward as transposed
from jax_dcn._layers.transposed.upgrade import transpose_arguments
from jax_dcn.nnx._layer import (
    Layer,
    from_loaded,
    plain_params,
    sower,
)
from jax_dcn.nnx._sublayers import as_function, build

_Metadata = Mapping[str, Any] | None


@dataclasses.dataclass(eq=False, repr=False)
class _Convolution(Layer):
    """What the convolution and its transpose share."""

    in_features: int
    out_features: int
    kernel_size: Sequence[int]
    strides: PerAxis | None = 1
    _: dataclasses.KW_ONLY
    kernel_metadata: dataclasses.InitVar[_Metadata] = None
    bias_metadata: dataclasses.InitVar[_Metadata] = None

    def _build(self: Any, rngs: nnx.Rngs, *metadata: _Metadata) -> None:
        def param(initialiser: Any, shape: tuple[int, ...], given: _Metadata) -> nnx.Param:
            return nnx.Param(initialiser(rngs.params(), shape, self.param_dtype), **(given or {}))

        shape = kernel_shape(self, self.in_features, self.out_features)
        self.kernel = param(self.kernel_init, shape, metadata[0])
        shape = (self.out_features,)
        self.bias = param(self.bias_init, shape, metadata[1]) if self.use_bias else nnx.data(None)
        self._has_default_predictor = self.predictor is None
        default = self._forward.default_predictor(self, self._predictor_inputs)
        if self._has_default_predictor:
            self.predictor = nnx.data(build(default, rngs))

    @property
    def _predictor_inputs(self) -> int:
        given = getattr(self, "context_features", None)
        return self.in_features if given is None else integer("context_features", given, 0)

    def _default_predictor(self: Any) -> Function | None:
        if not self._has_default_predictor:
            return None
        return as_function(self, "predictor", self._forward.default_predictor(self))

    def _weights(self: Any) -> tuple[jax.Array, jax.Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]


def _from_conv(kind: Any, conv: Any, arguments: Arguments, rngs: nnx.Rngs) -> Any:
    def make(rngs: nnx.Rngs) -> Any:
        zeros = {"kernel_init": jax.nn.initializers.zeros}
        return kind(conv.in_features, conv.out_features, **arguments | zeros, rngs=rngs)

    is_abstract = isinstance(conv.kernel.get_value(), jax.ShapeDtypeStruct)
    layer = nnx.eval_shape(lambda: make(nnx.Rngs(0))) if is_abstract else make(rngs)
    check_kernel(conv.kernel.shape, layer.kernel.shape)
    params = {}
    for name in ("kernel", "bias") if layer.use_bias else ("kernel",):
        params[name] = getattr(conv, name).get_value()
        if f"{name}_metadata" in arguments:
            params[name] = placed(params[name], named_sharding(getattr(layer, name).get_value()))
        else:
            setattr(layer, name, nnx.clone(getattr(conv, name)))
    channels = layer.predictor.in_features
    for path, value in flatten_dict(upgraded(layer, params, channels)).items():
        functools.reduce(getattr, path, layer).set_value(value)

    metadata = layer.kernel.get_metadata()
    if isinstance(given := metadata.get("out_sharding"), tuple | jax.P | jax.NamedSharding):
        spec, rank = getattr(given, "spec", given), len(layer.kernel_size)
        axes: Any = predictor_axes(spec, params["kernel"], rank, channels)
        if isinstance(given, jax.NamedSharding):
            axes = given.update(spec=jax.P(*axes))
        rules = {name: metadata[name] for name in ("mesh", "sharding_rules") if name in metadata}
        layer.predictor.kernel.set_metadata(out_sharding=axes, **rules)
    return layer


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class DeformConv(_Convolution, ConvOptions):
    """A deformable convolution that predicts its own offsets and mask, in 1D, 2D or 3D.

    In the shapes, D counts the spatial axes, K the kernel's taps, and G the offset groups.

    Args:
        in_features: The channels of the input.
        out_features: The channels of the output.
        kernel_size: A tuple, with an entry for each of 1, 2 or 3 spatial axes. An int is refused:
            Flax reads it as 1D, and PyTorch as a square.
        strides: An int, or one per axis.
        padding: As in `jax_dcn.deform_conv`, or Flax's `"CIRCULAR"`, `"REFLECT"`, `"CAUSAL"` or
            `"SAME_LOWER"`. The first three are stored as pairs and a `border`. Offsets may reach
            past causal padding, to later positions.
        offset_groups: G, the number of channel groups that have their own offsets. It divides
            `in_features`, and is independent of `feature_group_count`.
        offset_clip: Clips the offsets hard, at this fraction of the longest side of `x`.
        hidden_features: The widths of convolutions to put before the default predictor's last.
            Each has `kernel_size`, stride 1 and `"SAME"` padding, and a leaky ReLU of slope 0.1.
        context_features: The channels of `context`, if they differ from `in_features`. With
            this argument, every call must pass a `context`.
        predictor: Maps `context`, or else `x`, to `(*batch, *out, channels)`: G*K*D offsets in
            (G, K, D) order, then G*K mask logits unless `modulation` is `None`. The default is a
            zero-initialised convolution with the layer's geometry.
        kernel_dilation: An int, or one per axis.
        feature_group_count: As in Flax's convolutions.
        use_bias: Whether to add a bias.
        modulation: Turns logits into the mask: `"2sigmoid"`, `"sigmoid"`, `"softmax"` (over the
            taps), `"identity"`, or `None` for no mask (DCNv1).
        max_offset: Bounds the predicted offsets by `max_offset * tanh`.
        border: What lies outside the image, as in `jax_dcn.deform_conv`. The default predictor
            pads by it too.
        kernel_init: Initialises the kernel, and may come from `with_partitioning`.
        bias_init: Initialises the bias.
        kernel_metadata: Metadata, such as a sharding, for the kernel's `nnx.Param`.
        bias_metadata: Metadata, such as a sharding, for the bias's `nnx.Param`.
        dtype: The dtype of the computation and the result. The default follows the inputs and
            the parameters. Positions and their weights are always computed in float32 or better.
        param_dtype: The dtype of the parameters.
        precision: The precision of the matrix products.
        implementation: As in `jax_dcn.deform_conv`.
        workspace_bytes: As in `jax_dcn.deform_conv`.
        reproducible: As in `jax_dcn.deform_conv`.
        mask: Flax's mask of the kernel, which must be `None`.
        preferred_element_type: Must be `None`. Use `dtype`.
        promote_dtype: Must be `None`, or Flax's default. Use `dtype`.
        input_dilation: Must be 1. Use `DeformConvTranspose`.
        conv_general_dilated: Must be `None`, or Flax's default.
        rngs: The random keys of the initialisers.

    Examples:
        >>> from flax import nnx
        >>> from jax_dcn.nnx import DeformConv
        >>> layer = DeformConv(8, 4, (3, 3), offset_groups=2, rngs=nnx.Rngs(0))
        >>> layer.kernel.shape, layer.predictor.kernel.shape
        ((3, 3, 8, 4), (3, 3, 8, 54))
    """

    context_features: int | None = None
    _forward: ClassVar[Any] = forward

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
            base_offsets: `(*batch, *out, G, K, D)`, where any axis but the last may have size 1.
                Added to the predicted offsets after `max_offset` and `offset_clip` bound them.
            out_sharding: The sharding of the result on an explicit mesh, as in `nnx.Conv`.

        Returns:
            `(*batch, *out, out_features)`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConv
            >>> DeformConv(2, 4, (3,), rngs=nnx.Rngs(0))(jnp.ones((1, 5, 2))).shape
            (1, 5, 4)
        """
        prediction, (kernel, bias) = self.predict(x, context), self._weights()
        return forward.convolve(
            self, x, kernel, bias, prediction, base_offsets, sower(self), out_sharding
        )

    def predict(self, x: ArrayLike, context: ArrayLike | None = None) -> Prediction:
        """The offsets and the mask that a call would use, without any `base_offsets`.

        Args:
            x: `(*batch, *space, C)`.
            context: What the predictor reads in place of `x`.

        Returns:
            The offsets `(*batch, *out, G, K, D)`, and the mask `(*batch, *out, G, K)` or `None`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConv
            >>> layer = DeformConv(2, 4, (3,), rngs=nnx.Rngs(0))
            >>> offsets, mask = layer.predict(jnp.ones((1, 5, 2)))
            >>> offsets.shape, mask.shape
            ((1, 5, 1, 3, 1), (1, 5, 1, 3))
        """
        x = window.feature_map(self, "x", x, self.in_features)
        channels = self.context_features
        if context is not None:
            channels = self._predictor_inputs if self._has_default_predictor else channels
            context = window.feature_map(self, "context", context, channels)
        elif channels is not None:
            raise ValueError(f"This layer has context_features={channels}: pass layer(x, context).")
        return forward.predict(self, self._default_predictor(), x, context)

    @classmethod
    def from_conv(cls, conv: nnx.Conv, *, rngs: nnx.Rngs, **options: Any) -> Self:
        """Upgrades a plain convolution.

        Args:
            conv: The convolution, whose parameters are copied with their shardings. An
                abstract one gives an abstract layer, and a stack from `nnx.vmap` gives a stack.
            rngs: The random keys of the initialisers.
            **options: Further arguments of the constructor, such as `offset_groups`.

        Returns:
            A layer that has the output of `conv` until it is trained.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConv
            >>> conv, x = nnx.Conv(2, 4, (3,), rngs=nnx.Rngs(0)), jnp.ones((1, 5, 2))
            >>> layer = DeformConv.from_conv(conv, rngs=nnx.Rngs(1))
            >>> bool(jnp.allclose(layer(x), conv(x), atol=1e-3))
            True
        """
        return _from_conv(cls, conv, conv_arguments(conv, nnx.Conv, options), rngs)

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
    ) -> Self:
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
            The layer, with copies of the arrays.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConv
            >>> state = DeformConv(2, 4, (3,), rngs=nnx.Rngs(0)).to_torch("conv", style="dcnv2")
            >>> DeformConv.from_torch(state, "conv", style="dcnv2", padding=1).modulation
            'sigmoid'
        """
        options |= {"strides": strides, "padding": padding, "kernel_dilation": kernel_dilation}
        # The kernel is about to be overwritten, so it needs no random numbers.
        options.setdefault("kernel_init", jax.nn.initializers.zeros)
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), style, options))

    def to_torch(self, prefix: str = "", *, style: str, allow_ambiguous: bool = False) -> Written:
        """Reverses `from_torch`, or raises if the original would compute something else.

        Args:
            prefix: The module's name in the result.
            style: As in `from_torch`.
            allow_ambiguous: Writes the layer even if its shapes would make `from_torch` infer other
                groups.

        Returns:
            NumPy copies of the weights, under the original's names.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConv
            >>> sorted(DeformConv(2, 4, (3,), rngs=nnx.Rngs(0)).to_torch(style="mmcv"))
            ['bias', 'conv_offset.bias', 'conv_offset.weight', 'weight']
        """
        is_default, default = self._has_default_predictor, forward.default_predictor(self)
        params = plain_params(self, {"predictor": default} if is_default else {})
        return checkpoint.save(self, params, prefix, style, allow_ambiguous, is_default)


@dataclasses.dataclass(eq=False, repr=False)
class DeformConvTranspose(_Convolution, TransposeOptions):
    """A transposed deformable convolution that predicts its own offsets and mask, in 1D to 3D.

    The arguments that are not listed here, and the letters, are as in [`jax_dcn.nnx.DeformConv`][].

    Args:
        padding: As in `nnx.ConvTranspose`.
        transpose_kernel: As in `nnx.ConvTranspose`, whose layout the kernel has.
        offset_groups: G, the number of groups of output channels that have their own offsets.
        predictor: Maps `x` to `(*batch, *space, channels)`: G*K*D offsets, in the result's pixels,
            then G*K mask logits unless `modulation` is `None`. The default is a zero-initialised
            convolution of `kernel_size` that keeps the size of `x`.

    Examples:
        >>> from flax import nnx
        >>> from jax_dcn.nnx import DeformConvTranspose
        >>> DeformConvTranspose(8, 4, (2, 2), 2, rngs=nnx.Rngs(0)).kernel.shape
        (2, 2, 8, 4)
    """

    _forward: ClassVar[Any] = transposed

    def __call__(
        self,
        x: ArrayLike,
        *,
        output_shape: Sequence[int] | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        """Predicts the offsets and the mask, and spreads `x` with them.

        Args:
            x: `(*batch, *space, in_features)`.
            output_shape: One of the sizes that a strided convolution turns into `space`. The
                default is that of Flax's `ConvTranspose`.
            out_sharding: The sharding of the result on an explicit mesh, as in `nnx.Conv`.

        Returns:
            `(*batch, *output_shape, out_features)`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConvTranspose
            >>> DeformConvTranspose(2, 4, (3,), 2, rngs=nnx.Rngs(0))(jnp.ones((1, 5, 2))).shape
            (1, 10, 4)
        """
        prediction, (kernel, bias) = self.predict(x), self._weights()
        return transposed.convolve(
            self, x, kernel, bias, prediction, output_shape, sower(self), out_sharding
        )

    def predict(self, x: ArrayLike) -> Prediction:
        """The offsets and the mask that a call would use.

        Args:
            x: `(*batch, *space, in_features)`.

        Returns:
            The offsets `(*batch, *space, G, K, D)`, and the mask without D, or `None`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConvTranspose
            >>> layer = DeformConvTranspose(2, 4, (3,), 2, rngs=nnx.Rngs(0))
            >>> layer.predict(jnp.ones((1, 5, 2)))[0].shape
            (1, 5, 1, 3, 1)
        """
        x = window.feature_map(self, "x", x, self.in_features)
        return transposed.predict(self, self._default_predictor(), x)

    @classmethod
    def from_conv(cls, conv: nnx.ConvTranspose, *, rngs: nnx.Rngs, **options: Any) -> Self:
        """Upgrades a plain transposed convolution.

        Args:
            conv: The convolution, whose parameters are copied with their shardings. An
                abstract one gives an abstract layer, and a stack from `nnx.vmap` gives a stack.
            rngs: The random keys of the initialisers.
            **options: Further arguments of the constructor, such as `offset_groups`.

        Returns:
            A layer that has the output of `conv` until it is trained.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformConvTranspose
            >>> conv, x = nnx.ConvTranspose(2, 4, (3,), 2, rngs=nnx.Rngs(0)), jnp.ones((1, 5, 2))
            >>> layer = DeformConvTranspose.from_conv(conv, rngs=nnx.Rngs(1))
            >>> bool(jnp.allclose(layer(x), conv(x), atol=1e-3))
            True
        """
        return _from_conv(cls, conv, transpose_arguments(conv, nnx.ConvTranspose, options), rngs)
