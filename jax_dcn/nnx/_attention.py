"""`DeformAttention` for NNX."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
from jax.typing import ArrayLike

from jax_dcn._layers.attention import checkpoint, forward
from jax_dcn._layers.options import AttentionOptions, ReferenceOrder
from jax_dcn._layers.state import Checkpoint, Ignore, State, Written
from jax_dcn._ops.attention import Shapes
from jax_dcn.nnx._layer import Layer, from_loaded, plain_params, sower
from jax_dcn.nnx._sublayers import as_functions


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class DeformAttention(Layer, AttentionOptions):
    """Multi-scale deformable attention: each query predicts where to read, and with what weights.

    Args:
        features: The channels of the queries, the values and the output.
        num_heads: G, which divides the channels of the projected values.
        points_per_level: How many points a head has on each level. They add up to K.
        reference_order: `"yx"` for references in axis order, or `"xy"` for the reverse, which is
            how detectors give them: (x, y) or (x, y, w, h).
        offset_scale: Multiplies the offsets from a reference that has a size.
        method: `"default"` interpolates. `"discrete"`, of RT-DETRv2, reads the one pixel
            `trunc(u * size + 0.5)`, clamped, so its points have no gradient.
        use_projections: Whether the values and the output are projected. D-FINE's are not.
        value_features: The channels of the projected values, if they differ from `features`. It is
            `features` times MMCV's `value_proj_ratio`.
        spatial_dims: D, the number of a level's axes.
        checkpoint_style: The default `style` of `to_torch`, which `from_torch` sets.
        border: What lies outside a level, as in `jax_dcn.deform_conv`.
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
        >>> from jax_dcn.nnx import DeformAttention
        >>> layer = DeformAttention(16, num_heads=2, points_per_level=(4, 4), rngs=nnx.Rngs(0))
        >>> layer.sampling_offsets.kernel.shape
        (16, 32)
    """

    _forward: ClassVar[Any] = forward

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
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(3,), rngs=nnx.Rngs(0))
            >>> layer(jnp.ones((5, 4)), jnp.ones((6, 4)), ((2, 3),), jnp.full((5, 1, 2), 0.5)).shape
            (5, 4)
        """
        layers = as_functions(self, forward.sublayers(self))
        return forward.apply(self, layers, query, value, shapes, reference, valid, sower(self))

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
            >>> import jax.numpy as jnp
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(3,), rngs=nnx.Rngs(0))
            >>> reference = jnp.full((5, 1, 2), 0.5)
            >>> points, weights = layer.predict(jnp.ones((5, 4)), ((2, 3),), reference)
            >>> points.shape, weights.shape
            ((5, 2, 3, 2), (5, 2, 3))
        """
        layers = as_functions(self, forward.sublayers(self))
        return forward.predict(self, layers, query, shapes, reference)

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
    ) -> Self:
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
            The layer, with copies of the arrays.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.nnx import DeformAttention
            >>> sizes = {"sampling_offsets": 12, "attention_weights": 6}
            >>> state = {f"{name}.weight": jnp.zeros((n, 4)) for name, n in sizes.items()}
            >>> state |= {f"{name}.bias": jnp.zeros(n) for name, n in sizes.items()}
            >>> layer = DeformAttention.from_torch(
            ...     state, num_heads=2, points_per_level=(3,), reference_order="xy"
            ... )
            >>> layer.features, layer.use_projections
            (4, False)
        """
        options |= {"num_heads": num_heads, "points_per_level": points_per_level}
        options["reference_order"] = reference_order
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    def to_torch(self, prefix: str = "", *, style: str | None = None) -> Written:
        """Reverses `from_torch`, or raises if the original would compute something else.

        Args:
            prefix: The module's name in the result.
            style: `"deformable_detr"`, `"rt_detr"`, `"rt_detr_v2"`, `"rt_detr_v2_original"`,
                `"d_fine"` or `"mmcv"`. The default is the layer's `checkpoint_style`, or else the
                first of these that can hold the layer.

        Returns:
            NumPy copies of the weights, under the original's names.

        Examples:
            >>> from flax import nnx
            >>> from jax_dcn.nnx import DeformAttention
            >>> layer = DeformAttention(4, num_heads=2, points_per_level=(2,), rngs=nnx.Rngs(0))
            >>> layer.to_torch(style="rt_detr_v2")["n_points_scale"].tolist()
            [0.5, 0.5]
        """
        return checkpoint.save(self, plain_params(self, forward.sublayers(self)), prefix, style)
