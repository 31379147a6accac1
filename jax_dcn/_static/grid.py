"""Where the samples lie before they are moved."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_dcn._static.sizes import MAX_EXTENT, MAX_INDEX, ceil_div, is_static


class Level(NamedTuple):
    """One of the maps whose pixels are joined in x, and how many consecutive taps read it."""

    space: tuple[int, ...]
    tap_count: int


@dataclasses.dataclass(frozen=True)
class Grid:
    """On each axis, tap `t` of output `o` reads at `o * stride - pad_low + t * dilation + offset`.

    An image may have several times the positions of `out`, which then repeat.
    """

    levels: tuple[Level, ...]
    out: tuple[int, ...]
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    pad_low: tuple[int, ...]
    dilation: tuple[int, ...]
    # If it is true, an offset u counts as `u * size - 0.5` pixels of its level.
    normalized: bool = False

    @classmethod
    def of_points(cls, *levels: Level, normalized: bool = False) -> "Grid":
        """A grid whose taps all lie at 0 before they are moved, so that offsets are positions."""
        rank, count = len(levels[0].space), sum(level.tap_count for level in levels)
        for axis in range(rank):
            check_extent(axis, *(level.space[axis] for level in levels))
        ones, zeros = (1,) * rank, (0,) * rank
        return cls(levels, ones, (*ones[1:], count), zeros, zeros, zeros, normalized)

    @classmethod
    def of_windows(
        cls,
        space: tuple[int, ...],
        taps: tuple[int, ...],
        pad_low: tuple[int, ...],
        dilation: tuple[int, ...],
    ) -> "Grid":
        """A grid whose offsets are positions, with a window of taps around each."""
        points = cls.of_points(Level(space, math.prod(taps)))
        return dataclasses.replace(points, taps=taps, pad_low=pad_low, dilation=dilation)

    @classmethod
    def of_boxes(cls, spaces: Sequence[tuple[int, ...]], bins: tuple[int, ...]) -> "Grid":
        """The grid of RoIAlign, whose taps are a box's bins. They all read the box's own level."""
        levels = (Level(space, math.prod(bins)) for space in spaces)
        return dataclasses.replace(cls.of_points(*levels), taps=bins)

    @property
    def rank(self) -> int:
        return len(self.taps)

    @property
    def tap_count(self) -> int:
        return math.prod(self.taps)

    @property
    def sizes(self) -> list[Any]:
        """The grid's sizes that may be symbolic."""
        return [*(size for level in self.levels for size in level.space), *self.out, *self.pad_low]

    def index_counts(
        self, images: Sequence[Any], positions: Sequence[Any], groups: int
    ) -> tuple[int, int]:
        """The two numbers that must fit 32-bit indices: the rows of x, and the output positions.

        `images` are the sizes of the axes that count the images of x, and `positions` of those that
        count all output positions.
        """

        def product(sizes: Sequence[Any]) -> int:
            return math.prod(filter(is_static, sizes))

        pixels = sum(product([size + 3 for size in level.space]) for level in self.levels)
        return product(images) * groups * pixels, product(positions)

    def check_size(
        self, name: str, images: Sequence[Any], positions: Sequence[Any], groups: int
    ) -> None:
        """Raises if one example of a batch is too large for 32-bit indices."""
        counted = (
            "offset groups x pixels, counting a border of 3 on each axis,",
            "output positions or bins",
        )
        for what, count in zip(counted, self.index_counts(images, positions, groups), strict=True):
            if count > MAX_INDEX:
                raise ValueError(
                    f"{name} is too large: one example's {what} come to {count}, and the limit is "
                    "2**31 - 1. Split it into several examples."
                )


def check_extent(axis: int, *extents: Any) -> None:
    extent = max(filter(is_static, extents), default=0)
    if extent >= MAX_EXTENT:
        raise ValueError(
            f"Spatial axis {axis} spans {extent} pixels (the largest of its padded size, "
            "stride and dilated kernel); the limit is 2**30 - 1. Split the input along it."
        )


@dataclasses.dataclass(frozen=True)
class Window:
    """A convolution's window, sliding over an image. Every field has an entry per spatial axis."""

    space: tuple[int, ...]
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    def __post_init__(self) -> None:
        for axis, (size, pads) in enumerate(zip(self.space, self.padding, strict=True)):
            padded = size + sum(map(abs, filter(is_static, pads)))
            check_extent(axis, padded, self.strides[axis], self.taps[axis] * self.dilation[axis])

    @property
    def rank(self) -> int:
        return len(self.space)

    @property
    def tap_count(self) -> int:
        return math.prod(self.taps)

    def _lost(self, axis: int) -> Any:
        """The pixels by which the window shrinks an axis, before any stride."""
        return (self.taps[axis] - 1) * self.dilation[axis] - sum(self.padding[axis])

    def _steps(self, axis: int) -> Any:
        return (self.space[axis] - self._lost(axis) - 1) // self.strides[axis] + 1

    @property
    def out(self) -> tuple[int, ...]:
        return tuple(jax.core.max_dim(self._steps(axis), 0) for axis in range(self.rank))

    def gives(self, out: tuple[int, ...]) -> bool:
        """Whether `out` is the output's size. JAX may write one symbolic size in several ways."""

        def spellings(axis: int) -> list[Any]:
            # Only "SAME" gives a symbolic padding.
            lost, stride = self._lost(axis), self.strides[axis]
            kept = self.space[axis] - (lost if is_static(lost) else 0)
            return [self.out[axis], self._steps(axis), ceil_div(kept, stride), -(-kept // stride)]

        return len(out) == self.rank and all(n in spellings(a) for a, n in enumerate(out))

    @property
    def grid(self) -> Grid:
        level, pad_low = Level(self.space, self.tap_count), tuple(low for low, _ in self.padding)
        return Grid((level,), self.out, self.taps, self.strides, pad_low, self.dilation)
