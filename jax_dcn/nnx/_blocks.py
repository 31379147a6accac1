"""`DCNv3` and `DCNv4` for NNX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
from flax import nnx
from jax.typing import ArrayLike

from jax_dcn._layers.blocks import checkpoint, forward
from jax_dcn._layers.options import V3Options, V4Options
from jax_dcn._layers.state import Checkpoint, Ignore, Loaded, State, Written
from jax_dcn.nnx._layer import Layer, from_loaded, plain_params, sower
from jax_dcn.nnx._sublayers import as_functions


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class _Block(Layer):
    """What the two blocks share."""

    _load: ClassVar[Callable[..., Loaded]]
    _forward: ClassVar[Any] = forward

    def __call__(self: Any, x: ArrayLike) -> jax.Array:
        """Projects `x`, sums samples of it, and projects again.

        Args:
            x: `(*batch, *space, features)`.

        Returns:
            `(*batch, *out, features)`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DCNv4
            >>> DCNv4(4, (3,), rngs=nnx.Rngs(0))(jnp.ones((1, 5, 4))).shape
            (1, 5, 4)
        """
        return forward.apply(self, as_functions(self, forward.sublayers(self)), x, sower(self))

    @classmethod
    def from_torch(
        cls,
        state: State,
        prefix: str = "",
        *,
        offset_scale: float,
        kernel_size: Sequence[int] = (3, 3),
        ignore: Ignore = (),
        **options: Any,
    ) -> Self:
        """Loads one of the original's blocks from a checkpoint.

        Args:
            state: A mapping of names to tensors or arrays, or an open safetensors file.
            prefix: The module's name in `state`.
            offset_scale: The original's scale, which a checkpoint does not record.
            kernel_size: The original's size. With it, the shapes give the other arguments.
            ignore: Names or patterns, such as `"norm.*"`, of keys to leave out. Any other key under
                `prefix` that is not read is an error.
            **options: Further arguments of the constructor.

        Returns:
            The layer, with copies of the arrays.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.nnx import DCNv4
            >>> state = {"offset_mask.weight": jnp.zeros((56, 32))}
            >>> state["offset_mask.bias"] = jnp.zeros(56)
            >>> block = DCNv4.from_torch(state, offset_scale=1.0)
            >>> block.features, block.offset_groups
            (32, 2)
        """
        options |= {"offset_scale": offset_scale, "kernel_size": kernel_size}
        return from_loaded(cls, cls._load(Checkpoint(state, prefix, ignore), options))


@dataclasses.dataclass(eq=False, repr=False)
class DCNv3(_Block, V3Options):
    """InternImage's block: a projection, a softmax-weighted sum of samples, and a projection.

    Args:
        features: The channels of the input and of the output.
        kernel_size: A tuple, with an entry for each of 1, 2 or 3 spatial axes.
        strides: An int, or one per axis. Each output is predicted at its window's centre.
        padding: As in `jax_dcn.deform_conv`.
        kernel_dilation: An int, or one per axis.
        offset_groups: The number of channel groups that have their own offsets and weights, which
            the original calls `group`. It divides `features`.
        offset_scale: Multiplies the offsets, and stretches the grid of taps about its centre.
        remove_center: Drops the middle tap, which then reads no pixel. It needs odd sizes.
        center_feature_scale: Adds a sigmoid gate per group, which reads the depthwise features
            and blends in the projected input.
        border: What lies outside the image, as in `jax_dcn.deform_conv`. The default is that of
            the original's CUDA kernels. The depthwise convolution pads by it too.
        dw_kernel_size: The size of the depthwise convolution before the predictors. The default is
            `kernel_size`.
        activation: Follows the depthwise convolution and its norm. The default is the exact GELU.
        norm: `"layer"` or `"batch"`, with the original's epsilon and momentum.
        use_running_average: As in Flax's batch norm. `train()` and `eval()` switch it.
        kernel_init: Initialises the projections' kernels.
        bias_init: Initialises the projections' biases.
        dtype: The dtype of the computation and the result. The default follows the inputs and
            the parameters. Positions and their weights are always computed in float32 or better.
        param_dtype: The dtype of the parameters.
        precision: The precision of the matrix products.
        implementation: As in `jax_dcn.deform_conv`.
        workspace_bytes: As in `jax_dcn.deform_conv`.
        reproducible: As in `jax_dcn.deform_conv`.
        rngs: The random keys of the initialisers.

    Examples:
        >>> from flax import nnx
        >>> from jax_dcn.nnx import DCNv3
        >>> DCNv3(16, offset_groups=2, rngs=nnx.Rngs(0)).offset.kernel.shape
        (16, 36)
    """

    _load = staticmethod(checkpoint.load_v3)

    def to_torch(self, prefix: str = "") -> Written:
        """Reverses `from_torch`, or raises if the original would compute something else.

        Args:
            prefix: The module's name in the result.

        Returns:
            NumPy copies of the weights, under the original's names.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DCNv3
            >>> DCNv3(4, (3,), rngs=nnx.Rngs(0)).to_torch("dcn")["dcn.offset.weight"].shape
            (12, 4)
        """
        params = plain_params(self, forward.sublayers(self))
        batch_stats = nnx.to_pure_dict(nnx.state(self, nnx.BatchStat))
        return checkpoint.save_v3(self, params, batch_stats, prefix)


@dataclasses.dataclass(eq=False, repr=False)
class DCNv4(_Block, V4Options):
    """FlashInternImage's block: `DCNv3` with one linear predictor, and no softmax.

    The arguments that are not listed here are as in [`jax_dcn.nnx.DCNv3`][].

    Args:
        center_feature_scale: Adds a sigmoid gate per group, which reads the weighted sum
            and blends in the projected input.
        dw_kernel_size: The size of a depthwise convolution before the predictor, if there is one.
        output_bias: Whether the output projection has a bias.
        without_pointwise: Drops both projections.

    Examples:
        >>> from flax import nnx
        >>> from jax_dcn.nnx import DCNv4
        >>> DCNv4(16, offset_groups=2, rngs=nnx.Rngs(0)).offset_mask.kernel.shape
        (16, 54)
    """

    _load = staticmethod(checkpoint.load_v4)

    def to_torch(
        self, prefix: str = "", *, padded: bool = True, allow_ambiguous: bool = False
    ) -> Written:
        """Reverses `from_torch`, or raises if the original would compute something else.

        Args:
            prefix: The module's name in the result.
            padded: Gives `offset_mask` a multiple of 8 outputs, as the original has.
            allow_ambiguous: Writes the layer even if its shapes would make `from_torch` infer other
                groups.

        Returns:
            NumPy copies of the weights, under the original's names.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DCNv4
            >>> DCNv4(16, offset_groups=1, rngs=nnx.Rngs(0)).to_torch()["offset_mask.bias"].shape
            (32,)
        """
        params = plain_params(self, forward.sublayers(self))
        return checkpoint.save_v4(self, params, prefix, padded, allow_ambiguous)
