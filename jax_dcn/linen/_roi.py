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
    """[`jax_dcn.nnx.DeformRoIPool`][] for Linen, with the same arguments and parameter tree.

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
        """As [`jax_dcn.nnx.DeformRoIPool.__call__`][]."""
        return forward.apply(
            self, as_functions(self, forward.sublayers(self)), x, boxes, sower(self)
        )

    @nn.compact
    def predict(self, x: ArrayLike, boxes: ArrayLike) -> Prediction:
        """As [`jax_dcn.nnx.DeformRoIPool.predict`][]."""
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
        """As [`jax_dcn.nnx.DeformRoIPool.from_torch`][], but returns a layer and its parameters."""
        options |= {"output_size": output_size, "spatial_scale": spatial_scale}
        options["sampling_ratio"] = sampling_ratio
        return from_loaded(cls, checkpoint.load(Checkpoint(state, prefix, ignore), options))

    @nn.nowrap
    def to_torch(self, params: Mapping[str, Any], prefix: str = "") -> Written:
        """As [`jax_dcn.nnx.DeformRoIPool.to_torch`][].

        Args:
            params: The layer's own entry of `variables["params"]`.
        """
        return checkpoint.save(self, nn.unbox(params), prefix)
