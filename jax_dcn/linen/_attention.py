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
    """[`jax_dcn.nnx.DeformAttention`][] for Linen, with the same arguments and parameter tree.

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
        """As [`jax_dcn.nnx.DeformAttention.__call__`][]."""
        layers = as_functions(self, forward.sublayers(self))
        return forward.apply(self, layers, query, value, shapes, reference, valid, sower(self))

    @nn.compact
    def predict(
        self, query: ArrayLike, shapes: Shapes, reference: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        """As [`jax_dcn.nnx.DeformAttention.predict`][]."""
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
        """As [`jax_dcn.nnx.DeformAttention.from_torch`][], but returns `(layer, params)`."""
        options |= {"num_heads": num_heads, "points_per_level": points_per_level}
        options["reference_order"] = reference_order
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    @nn.nowrap
    def to_torch(
        self, params: Mapping[str, Any], prefix: str = "", *, style: str | None = None
    ) -> Written:
        """As [`jax_dcn.nnx.DeformAttention.to_torch`][].

        Args:
            params: The layer's own entry of `variables["params"]`.
        """
        return checkpoint.save(self, nn.unbox(params), prefix, style)
