"""The roles that the primitive's arrays play, and the traits by which most rules tell them apart.

After its batch axes, an array has axes that count pixels, positions or taps, and then a *tail*.
Group and tap axes of size 1 are shared, like batch axes of size 1.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax

# Arrays by role, or their tangents or cotangents.
Arrays = dict[str, jax.Array]


class Role(NamedTuple):
    # Whether each image has an array of its own, each output position a row, or the call one array.
    per: Literal["image", "position", "call"]
    tail: int  # The number of axes.
    # The axis that is divided when the result's channels are.
    channel_axis: int | None = None
    is_linear: bool = False
    moves_samples: bool = False


ROLES = {
    # (*pixels, C). RoIAlign's may be a stack, `(images, *space, C)`.
    "x": Role("image", 1, -1, is_linear=True),
    # (*taps, C / groups, F)
    "kernel": Role("call", 2, -1, is_linear=True),
    # (*positions, G, K, D). In RoIAlign a box is a position, and its bins are the taps.
    "offsets": Role("position", 3, -3, moves_samples=True),
    # (*positions, G, K)
    "mask": Role("position", 2, -2, is_linear=True),
    # (*positions, 2 D): a box's low corner and then its sides, in pixels of its map.
    "boxes": Role("position", 1, moves_samples=True),
    # (*positions, 2): the int32 image and map that a box reads. Without them it reads the first.
    "sources": Role("position", 1),
    # (*positions, C or F), with an axis of taps before the last if `Spec.has_taps`.
    "result": Role("position", 1, -1, is_linear=True),
}


def map_roles(count: int) -> list[str]:
    """The names of a pyramid's maps. They all play the role "x", and are linear together."""
    return ["x", *(f"x_{level}" for level in range(1, count))]


def kind(role: str) -> str:
    """The role itself, or "x" for any of `map_roles`."""
    return role if role in ROLES else "x"


def traits(role: str) -> Role:
    return ROLES[kind(role)]


def position_shape(operands: Mapping[str, Any]) -> tuple[int, ...]:
    """The batch axes and the axes of output positions."""
    role = "boxes" if "boxes" in operands else "offsets"
    return operands[role].shape[: -ROLES[role].tail]


def offset_groups(operands: Mapping[str, Any]) -> int:
    """The number G of offset groups. The offsets or the mask may have one group for all."""
    groups = operands["offsets"].shape[-3] if "offsets" in operands else 1
    return max(groups, operands["mask"].shape[-2]) if "mask" in operands else groups
