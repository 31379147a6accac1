"""`DeformRoIPool` for NNX."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import PerAxis
from jax_dcn._layers.common import Prediction
from jax_dcn._layers.options import PoolOptions
from jax_dcn._layers.roi import checkpoint, forward
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written
from jax_dcn.nnx._layer import Layer, from_loaded, plain_params, sower
from jax_dcn.nnx._sublayers import as_functions


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class DeformRoIPool(Layer, PoolOptions):
    """Deformable RoI pooling: pools each box, predicts an offset for each bin, and pools again.

    Args:
        features: The channels of `x`, and of the result.
        output_size: A tuple, with the number of bins on each of 1, 2 or 3 spatial axes.
        spatial_scale: As in `jax_dcn.roi_align`.
        sampling_ratio: As in `jax_dcn.roi_align`.
        aligned: As in `jax_dcn.roi_align`.
        hidden_features: The width of the predictors' hidden layers.
        offset_scale: Turns a prediction into a fraction of the box's size, as MMCV's `gamma` does.
        modulated: Multiplies each bin by a predicted sigmoid (DCNv2), which starts at 0.5.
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
        >>> from jax_dcn.nnx import DeformRoIPool
        >>> DeformRoIPool(3, (2, 2), hidden_features=5, rngs=nnx.Rngs(0)).offset_head.kernel.shape
        (5, 8)
    """

    _forward: ClassVar[Any] = forward

    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools each box, with its bins moved.

        Args:
            x: `(*batch, *space, features)`.
            boxes: `(*batch, R, 2 * D)`: the low corner and then the high one, each in axis order.

        Returns:
            `(*batch, R, *output_size, features)`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5, rngs=nnx.Rngs(0))
            >>> layer(jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]])).shape
            (1, 2, 2, 3)
        """
        layers = as_functions(self, forward.sublayers(self))
        return forward.apply(self, layers, x, boxes, sower(self))

    def predict(self, x: ArrayLike, boxes: ArrayLike) -> Prediction:
        """The offsets and the mask that a call would use.

        Args:
            x: `(*batch, *space, features)`.
            boxes: `(*batch, R, 2 * D)`: the low corner and then the high one, each in axis order.

        Returns:
            The offsets `(*batch, R, *output_size, D)` for `jax_dcn.roi_align`, and the mask
            `(*batch, R, *output_size)` or `None`.

        Examples:
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5, rngs=nnx.Rngs(0))
            >>> layer.predict(jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]]))[0].shape
            (1, 2, 2, 2)
        """
        return forward.predict(self, as_functions(self, forward.sublayers(self)), x, boxes)

    @classmethod
    def from_torch(
        cls,
        state: State,
        prefix: str = "",
        *,
        output_size: PerAxis,
        spatial_scale: float,
        sampling_ratio: int | None = None,
        ignore: Ignore = (),
        **options: Any,
    ) -> Self:
        """Loads MMCV's `DeformRoIPoolPack` or `ModulatedDeformRoIPoolPack` from a checkpoint.

        Args:
            state: A mapping of names to tensors or arrays, or an open safetensors file.
            prefix: The module's name in `state`.
            output_size: The original's number of bins, which a checkpoint does not record.
            spatial_scale: One over the stride of the map that it pools, which a checkpoint does not
                record either.
            sampling_ratio: The original's ratio. The default, like MMCV's, is adaptive.
            ignore: Names or patterns, such as `"norm.*"`, of keys to leave out. Any other key under
                `prefix` that is not read is an error.
            **options: Further arguments of the constructor. MMCV's `gamma` is `offset_scale`.

        Returns:
            The layer, with copies of the arrays.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.nnx import DeformRoIPool
            >>> shapes = {"offset_fc.0": (5, 12), "offset_fc.2": (5, 5), "offset_fc.4": (8, 5)}
            >>> state = {f"{name}.weight": jnp.zeros(shape) for name, shape in shapes.items()}
            >>> state |= {f"{name}.bias": jnp.zeros(shape[0]) for name, shape in shapes.items()}
            >>> layer = DeformRoIPool.from_torch(state, output_size=2, spatial_scale=0.25)
            >>> layer.features, layer.modulated
            (3, False)
        """
        options |= {"output_size": output_size, "spatial_scale": spatial_scale}
        options["sampling_ratio"] = sampling_ratio
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    def to_torch(self, prefix: str = "") -> Written:
        """Reverses `from_torch`, or raises if MMCV would compute something else.

        Args:
            prefix: The module's name in the result.

        Returns:
            NumPy copies of the weights, under the original's names.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5, rngs=nnx.Rngs(0))
            >>> layer.to_torch("pool")["pool.offset_fc.4.weight"].shape
            (8, 5)
        """
        return checkpoint.save(self, plain_params(self, forward.sublayers(self)), prefix)
