"""All that is static about an operator."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

from jax_dcn._static.budget import Budget
from jax_dcn._static.grid import Grid
from jax_dcn._static.roles import map_roles, traits
from jax_dcn._static.sizes import is_static

# "conv" multiplies the samples by a kernel, "sample" returns them, and "aggregate" sums them over
# the taps. "pool" is RoIAlign: it averages the samples in each bin, and counts a box as an output
# position and its bins as taps.
Operator = Literal["conv", "sample", "aggregate", "pool"]

# The compiled kernels and exported programs number the border rules in this order.
BorderRule = Literal["zeros", "open", "edge", "reflect", "symmetric", "wrap"]
BORDERS: tuple[BorderRule, ...] = get_args(BorderRule)
# The rules by which a pixel outside the image is zero.
ZERO_BORDERS = BORDERS[:2]
Implementation = Literal["jnp", "ffi", "auto"]
Interpolation = Literal["linear", "nearest", "cubic", "bspline"]
# For each interpolation, the pixels that a sample reads on each axis.
INTERPOLATIONS = {"linear": 2, "nearest": 1, "cubic": 4, "bspline": 4}
# The parameter of Keys' cubic kernel, as in PyTorch.
KEYS_A = -0.75


MeshAxes = tuple[str, ...]


class Shards(NamedTuple):
    """The mesh axes that divide each batch axis, each axis of positions, and the channels."""

    batch: tuple[MeshAxes, ...]
    positions: tuple[MeshAxes, ...]
    channels: MeshAxes = ()
    idle: MeshAxes = ()  # Along these, all devices do the same work.

    @property
    def dividing(self) -> MeshAxes:
        return sum((*self.batch, *self.positions), self.channels)

    @property
    def manual(self) -> MeshAxes:
        return self.dividing + self.idle


@dataclasses.dataclass(frozen=True)
class Spec:
    """An operator's static arguments. Its channels and offset groups are read from the arrays."""

    operator: Operator
    grid: Grid
    borders: tuple[str, ...]  # A rule for each axis.
    implementation: str | None
    budget: Budget
    reproducible: bool
    feature_groups: int = 1
    precision: Any = None
    # With "nearest" the offsets must not be differentiated. "cubic" and "bspline" need a single tap
    # and group.
    interpolation: str = "linear"
    # For "pool": a bin's samples on each axis, or None for its size in pixels, rounded up.
    sampling_ratio: int | None = None
    # Of the result, where a kernel or a cotangent makes it wider than x. The lowering widens x.
    dtype: Any = None
    shards: Shards | None = None  # None if the operands' types do not say.

    @property
    def nearest(self) -> bool:
        return self.interpolation == "nearest"

    @property
    def precision_names(self) -> set[str]:
        """The precision of each factor of a product, in lower case."""
        each = self.precision if isinstance(self.precision, tuple) else (self.precision,)
        return {str(precision).lower() for precision in each}

    @property
    def is_separable(self) -> bool:
        """Whether an output reads a whole rectangle of pixels, with a weight for each axis."""
        return self.operator == "pool" or INTERPOLATIONS[self.interpolation] > 2

    @property
    def has_taps(self) -> bool:
        """Whether the result has an axis of taps."""
        return self.operator in ("sample", "pool")

    @property
    def position_samples(self) -> int:
        """The samples at one output position. Adaptive bins count as if their ratio were 2."""
        ratio = (self.sampling_ratio or 2) if self.operator == "pool" else 1
        return self.grid.tap_count * ratio**self.grid.rank

    @property
    def map_roles(self) -> list[str]:
        """The roles of the arrays of pixels. Only "pool" has one for each level."""
        return map_roles(len(self.grid.levels) if self.operator == "pool" else 1)

    def is_sparse(self, positions: Any, x: Any) -> bool:
        """Whether `positions` take fewer samples than x has pixels, so that no copy of x pays."""
        samples, pixels = positions * self.position_samples, math.prod(x.shape[:-1])
        return is_static(samples, pixels) and samples < pixels

    def tail(self, role: str) -> int:
        """The axes that an array has after those of its pixels, positions or taps."""
        return traits(role).tail + (role == "result" and self.has_taps)

    def result_dtype(self, operands: Mapping[str, Any]) -> Any:
        return operands["x"].dtype if self.dtype is None else self.dtype

    def result_tail(self, operands: Mapping[str, Any]) -> tuple[int, ...]:
        """The result's shape at one output position."""
        if self.operator == "conv":
            return operands["kernel"].shape[-1:]
        channels = operands["x"].shape[-1]
        return (self.grid.tap_count, channels) if self.has_taps else (channels,)
