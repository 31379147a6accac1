"""`DeformRoIPool` for Linen."""

from collections.abc import Mapping
from typing import Any, Self

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jax_dcn._checks.arguments import PerAxis
from jax_dcn._layers.common import Params, Prediction
from jax_dcn._layers.options import PoolOptions
from jax_dcn._layers.roi import checkpoint, forward
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written
from jax_dcn.linen._layer import Layer, from_loaded, sower
from jax_dcn.linen._sublayers import as_functions


class DeformRoIPool(Layer, PoolOptions, kw_only=True):
    """`jax_dcn.nnx.DeformRoIPool` for Linen, with the same arguments and parameter tree.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DeformRoIPool
        >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5)
        >>> inputs = jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]])
        >>> sorted(layer.init(jax.random.key(0), *inputs)["params"])
        ['offset_head', 'offset_hidden_0', 'offset_hidden_1']
    """

    _check = staticmethod(forward.check)

    @nn.compact
    def __call__(self, x: ArrayLike, boxes: ArrayLike) -> jax.Array:
        """Pools each box, with its bins moved.

        Args:
            x: `(*batch, *space, features)`.
            boxes: `(*batch, R, 2 * D)`: the low corner and then the high one, each in axis order.

        Returns:
            `(*batch, R, *output_size, features)`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5)
            >>> inputs = jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]])
            >>> layer.apply(layer.init(jax.random.key(0), *inputs), *inputs).shape
            (1, 2, 2, 3)
        """
        return forward.apply(
            self, as_functions(self, forward.sublayers(self)), x, boxes, sower(self)
        )

    @nn.compact
    def predict(self, x: ArrayLike, boxes: ArrayLike) -> Prediction:
        """The offsets and the mask that a call would use.

        Args:
            x: `(*batch, *space, features)`.
            boxes: `(*batch, R, 2 * D)`: the low corner and then the high one, each in axis order.

        Returns:
            The offsets `(*batch, R, *output_size, D)` for `jax_dcn.roi_align`, and the mask
            `(*batch, R, *output_size)` or `None`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5)
            >>> inputs = jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]])
            >>> variables = layer.init(jax.random.key(0), *inputs)
            >>> layer.apply(variables, *inputs, method="predict")[0].shape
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
    ) -> tuple[Self, Params]:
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
            The layer and its parameters, which are copies.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformRoIPool
            >>> shapes = {"offset_fc.0": (5, 12), "offset_fc.2": (5, 5), "offset_fc.4": (8, 5)}
            >>> state = {f"{name}.weight": jnp.zeros(shape) for name, shape in shapes.items()}
            >>> state |= {f"{name}.bias": jnp.zeros(shape[0]) for name, shape in shapes.items()}
            >>> layer, params = DeformRoIPool.from_torch(state, output_size=2, spatial_scale=0.25)
            >>> layer.features, layer.modulated
            (3, False)
        """
        options |= {"output_size": output_size, "spatial_scale": spatial_scale}
        options["sampling_ratio"] = sampling_ratio
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    @nn.nowrap
    def to_torch(self, params: Mapping[str, Any], prefix: str = "") -> Written:
        """The reverse of `from_torch`. It raises if MMCV would compute something else.

        Args:
            params: The layer's own entry of `variables["params"]`.
            prefix: The module's name in the result.

        Returns:
            NumPy arrays under the original's names. They are copies.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformRoIPool
            >>> layer = DeformRoIPool(3, (2, 2), hidden_features=5)
            >>> inputs = jnp.ones((6, 6, 3)), jnp.array([[0.0, 1.0, 4.0, 5.0]])
            >>> params = layer.init(jax.random.key(0), *inputs)["params"]
            >>> layer.to_torch(params, "pool")["pool.offset_fc.4.weight"].shape
            (8, 5)
        """
        return checkpoint.save(self, nn.unbox(params), prefix)
