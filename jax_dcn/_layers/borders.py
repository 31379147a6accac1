"""Gives a layer's plain convolutions the border rule of its samples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_dcn._checks.arguments import make_window
from jax_dcn._ops.extend import extended


@dataclasses.dataclass(frozen=True)
class BorderedConvolution:
    """A `conv_general_dilated` for Flax's `Conv`, which pads by `rules`."""

    rules: tuple[str, ...]

    def __call__(
        self, x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
    ) -> jax.Array:
        space, taps = x.shape[1:-1], kernel.shape[:-2]
        margins = make_window(space, taps, strides, padding, options["rhs_dilation"]).padding
        x = extended(x, margins, self.rules)
        return lax.conv_general_dilated(x, kernel, strides, "VALID", **options)
