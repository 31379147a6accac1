"""`DCNv3` and `DCNv4` for Linen."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._layers.blocks import checkpoint, forward
from jax_dcn._layers.common import Params
from jax_dcn._layers.options import V3Options, V4Options
from jax_dcn._layers.state import Checkpoint, Ignore, Loaded, State, Written
from jax_dcn.linen._layer import Layer, as_dtype, from_loaded, sower
from jax_dcn.linen._sublayers import as_functions


class _Block(Layer, kw_only=True):
    """What the two blocks share."""

    _load: ClassVar[Callable[..., Loaded]]
    _check = staticmethod(forward.check)

    @nn.compact
    def __call__(self: Any, x: ArrayLike) -> jax.Array:
        """As [`jax_dcn.nnx.DCNv4.__call__`][]."""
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
    ) -> tuple[Self, Params]:
        """As [`jax_dcn.nnx.DCNv4.from_torch`][], but returns a layer and its parameters."""
        options |= {"offset_scale": offset_scale, "kernel_size": kernel_size}
        return from_loaded(cls, cls._load(Checkpoint(state, prefix, ignore), options))


class DCNv3(_Block, V3Options, kw_only=True):
    """[`jax_dcn.nnx.DCNv3`][] for Linen, with the same arguments and parameter tree.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DCNv3
        >>> sorted(DCNv3(4, (3,)).init(jax.random.key(0), jnp.ones((1, 5, 4)))["params"])
        ['dw_conv', 'dw_norm', 'input_proj', 'mask', 'offset', 'output_proj']
    """

    _load = staticmethod(checkpoint.load_v3)

    @staticmethod
    def batch_stats_from_torch(state: State, prefix: str = "") -> Params:
        """Loads the statistics of a block that has a batch norm.

        Args:
            state: A mapping of names to tensors or arrays, or an open safetensors file.
            prefix: The module's name in `state`.

        Returns:
            The block's entry of `variables["batch_stats"]`, to go with `from_torch`'s parameters.

        Examples:
            >>> import jax.numpy as jnp
            >>> from jax_dcn.linen import DCNv3
            >>> names = ("weight", "running_mean", "running_var")
            >>> state = {f"dw_conv.1.0.{name}": jnp.ones(4) for name in names}
            >>> sorted(DCNv3.batch_stats_from_torch(state)["dw_norm"])
            ['mean', 'var']
        """
        statistics = checkpoint.load_batch_stats(Checkpoint(state, prefix))
        return as_dtype(statistics, jnp.float32)  # Flax keeps them in this dtype.

    @nn.nowrap
    def to_torch(
        self,
        params: Mapping[str, Any],
        prefix: str = "",
        *,
        batch_stats: Mapping[str, Any] | None = None,
    ) -> Written:
        """As [`jax_dcn.nnx.DCNv3.to_torch`][].

        Args:
            params: The layer's own entry of `variables["params"]`.
            batch_stats: Its entry of `variables["batch_stats"]`, if it has a batch norm.
        """
        trees = nn.unbox(params), nn.unbox(batch_stats or {})
        return checkpoint.save_v3(self, *trees, prefix)


class DCNv4(_Block, V4Options, kw_only=True):
    """[`jax_dcn.nnx.DCNv4`][] for Linen, with the same arguments and parameter tree.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_dcn.linen import DCNv4
        >>> sorted(DCNv4(4, (3,)).init(jax.random.key(0), jnp.ones((1, 5, 4)))["params"])
        ['offset_mask', 'output_proj', 'value_proj']
    """

    _load = staticmethod(checkpoint.load_v4)

    @nn.nowrap
    def to_torch(
        self,
        params: Mapping[str, Any],
        prefix: str = "",
        *,
        padded: bool = True,
        allow_ambiguous: bool = False,
    ) -> Written:
        """As [`jax_dcn.nnx.DCNv4.to_torch`][].

        Args:
            params: The layer's own entry of `variables["params"]`.
        """
        return checkpoint.save_v4(self, nn.unbox(params), prefix, padded, allow_ambiguous)
