"""`DeformAttention` for Linen."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from jax_dcn._layers.attention import checkpoint, forward
from jax_dcn._layers.common import Params
from jax_dcn._layers.options import AttentionOptions, ReferenceOrder
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written
from jax_dcn._ops.attention import Shapes
from jax_dcn.linen._layer import Layer, from_loaded, sower
from jax_dcn.linen._sublayers import as_functions


class DeformAttention(Layer, AttentionOptions, kw_only=True):
    """`jax_dcn.nnx.DeformAttention` for Linen, with the same arguments and parameter tree.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DeformAttention
        >>> layer = DeformAttention(4, num_heads=2, points_per_level=(3,))
        >>> inputs = jnp.ones((5, 4)), jnp.ones((6, 4)), ((2, 3),), jnp.full((5, 1, 2), 0.5)
        >>> sorted(layer.init(jax.random.key(0), *inputs)["params"])
        ['attention_weights', 'output_proj', 'sampling_offsets', 'value_proj']
    """

    _check = staticmethod(forward.check)

    @nn.compact
    def __call__(
        self,
        query: ArrayLike,
        value: ArrayLike,
        shapes: Shapes,
        reference: ArrayLike,
        valid: ArrayLike | None = None,
    ) -> jax.Array:
        """Reads the values around each query's reference.

        Args:
            query: `(*batch, Q, features)`, with any position embedding already added.
            value: `(*batch, S, features)`: the levels, each flattened row-major, and then joined.
            shapes: The size of each level, such as (height, width), known at trace time.
            reference: `(*batch, Q, L or 1, D)`, a centre, or `(..., 2 * D)`, a centre and then a
                size. Each is in `reference_order`, and 0 to 1 spans a level.
            valid: `(*batch, S)`, False on padding, which is zeroed after the value projection.

        Returns:
            `(*batch, Q, features)`.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(3,))
            >>> inputs = jnp.ones((5, 4)), jnp.ones((6, 4)), ((2, 3),), jnp.full((5, 1, 2), 0.5)
            >>> layer.apply(layer.init(jax.random.key(0), *inputs), *inputs).shape
            (5, 4)
        """
        layers = as_functions(self, forward.sublayers(self))
        return forward.apply(self, layers, query, value, shapes, reference, valid, sower(self))

    @nn.compact
    def predict(
        self, query: ArrayLike, shapes: Shapes, reference: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """The points and the weights that a call would use.

        Args:
            query: `(*batch, Q, features)`, with any position embedding already added.
            shapes: The size of each level, such as (height, width), known at trace time.
            reference: `(*batch, Q, L or 1, D)`, a centre, or `(..., 2 * D)`, a centre and then a
                size. Each is in `reference_order`, and 0 to 1 spans a level.

        Returns:
            The points `(*batch, Q, G, K, D)`, always in axis order, and the weights
            `(*batch, Q, G, K)`. G counts the heads, and K a head's points on all levels.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(3,))
            >>> inputs = jnp.ones((5, 4)), ((2, 3),), jnp.full((5, 1, 2), 0.5)
            >>> variables = layer.init(jax.random.key(0), *inputs, method="predict")
            >>> points, weights = layer.apply(variables, *inputs, method="predict")
            >>> points.shape, weights.shape
            ((5, 2, 3, 2), (5, 2, 3))
        """
        return forward.predict(
            self, as_functions(self, forward.sublayers(self)), query, shapes, reference
        )

    @classmethod
    def from_torch(
        cls,
        state: State,
        prefix: str = "",
        *,
        num_heads: int,
        points_per_level: Sequence[int],
        reference_order: ReferenceOrder,
        ignore: Ignore = (),
        **options: Any,
    ) -> tuple[Self, Params]:
        """Loads one PyTorch module from a checkpoint.

        Args:
            state: A mapping of names to tensors or arrays, or an open safetensors file.
            prefix: The module's name in `state`.
            num_heads: The original's number of heads, which a checkpoint does not record.
            points_per_level: The original's number of points on each level. Take it, and the
                options `offset_scale` and `method`, from the model's configuration.
            reference_order: `"xy"` if you will pass the original's references, which are (x, y) or
                (x, y, w, h), and `"yx"` if you will pass them in axis order.
            ignore: Names or patterns, such as `"norm.*"`, of keys to leave out. Any other key under
                `prefix` that is not read is an error.
            **options: Further arguments of the constructor.

        Returns:
            The layer and its parameters, which are copies.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformAttention
            >>> sizes = {"sampling_offsets": 12, "attention_weights": 6}
            >>> state = {f"{name}.weight": jnp.zeros((n, 4)) for name, n in sizes.items()}
            >>> state |= {f"{name}.bias": jnp.zeros(n) for name, n in sizes.items()}
            >>> layer, params = DeformAttention.from_torch(
            ...     state, num_heads=2, points_per_level=(3,), reference_order="xy"
            ... )
            >>> layer.features, layer.use_projections
            (4, False)
        """
        options |= {"num_heads": num_heads, "points_per_level": points_per_level}
        options["reference_order"] = reference_order
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    @nn.nowrap
    def to_torch(
        self, params: Mapping[str, Any], prefix: str = "", *, style: str | None = None
    ) -> Written:
        """The reverse of `from_torch`. It raises if the original would compute something else.

        Args:
            params: The layer's own entry of `variables["params"]`.
            prefix: The module's name in the result.
            style: `"deformable_detr"`, `"rt_detr"`, `"rt_detr_v2"`, `"rt_detr_v2_original"`,
                `"d_fine"` or `"mmcv"`. The default is the layer's `checkpoint_style`, or else the
                first of these that can hold the layer.

        Returns:
            NumPy arrays under the original's names. They are copies.

        Examples:
            >>> import jax
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(2,))
            >>> inputs = jnp.ones((5, 4)), jnp.ones((6, 4)), ((2, 3),), jnp.full((5, 1, 2), 0.5)
            >>> params = layer.init(jax.random.key(0), *inputs)["params"]
            >>> layer.to_torch(params, style="rt_detr_v2")["n_points_scale"].tolist()
            [0.5, 0.5]
        """
        return checkpoint.save(self, nn.unbox(params), prefix, style)
