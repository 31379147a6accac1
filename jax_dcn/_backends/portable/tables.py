"""x as a table with a row for each pixel and offset group, for jnp to gather from."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.locate import Located
from jax_dcn._backends.portable.scatter import as_rows
from jax_dcn._static.roles import offset_groups
from jax_dcn._static.sizes import is_static
from jax_dcn._static.spec import ZERO_BORDERS


class Samples(NamedTuple):
    """Arrays with an entry for each sample."""

    place: list[jax.Array]  # For `Table.corners`.
    fractions: list[jax.Array]  # One for each axis, or none for nearest samples.
    mask: jax.Array | None


class Table:
    """x itself. A corner outside the image has a row outside the table, and reads as zero.

    Multiplying some pixel by zero instead would leak it if it is NaN.
    """

    mode = "fill"

    def __init__(self, problem: Problem) -> None:
        self.x, self.groups = problem.operands["x"], offset_groups(problem.operands)
        self.sides = (0,) if problem.spec.nearest else (0, 1)
        self.rows = self._as_rows(self.x)

    def _as_rows(self, pixels: jax.Array) -> jax.Array:
        return as_rows(pixels, pixels.shape[-1] // self.groups)

    def place(self, located: Located, group: Any) -> list[jax.Array]:
        """What `corners` needs to know of each sample."""
        first = located.image * jnp.asarray(self.x.shape[1], jnp.int32) + located.first_pixel
        found = []
        for corner in itertools.product(*([a.pixel(s) for s in self.sides] for a in located.axes)):
            pixel: Any = 0
            for along, (index, _) in zip(located.axes, corner, strict=True):
                pixel = pixel * along.size + index
            exists = functools.reduce(operator.and_, (exists for _, exists in corner))
            found.append(jnp.where(exists, (first + pixel) * self.groups + group, -1))
        return found

    def corners(self, place: list[jax.Array]) -> list[jax.Array]:
        """The row of each corner."""
        return place

    def corner(self, place: list[jax.Array], sides: list[jax.Array]) -> jax.Array:
        """The row of one corner, which has a traced side of 0 or 1 on each axis."""
        return lax.select_n(sum(side << bit for bit, side in enumerate(sides[::-1])), *place)

    def to_x(self, gradient: jax.Array) -> jax.Array:
        return gradient.reshape(self.x.shape)


class BorderedTable(Table):
    """A copy with a border of zero rows, so that corners lie at fixed distances and need no test.

    One border pixel before each axis also serves as the border after the previous line.
    """

    mode = "promise_in_bounds"

    def __init__(self, problem: Problem) -> None:
        self.x, self.groups = problem.operands["x"], offset_groups(problem.operands)
        space = problem.spec.grid.levels[0].space
        pixels = self.x.reshape(len(self.x), *space, -1)
        bordered = jnp.pad(pixels, [(0, 0), *[(1, 0)] * len(space), (0, 0)])
        self.shape = bordered.shape
        self.image_step, *self.steps = (
            self.groups * math.prod(self.shape[axis + 1 : -1]) for axis in range(len(space) + 1)
        )
        self.distances = list(map(sum, itertools.product(*[(0, step) for step in self.steps])))
        self.outside = len(self.x) * self.image_step
        rows = self._as_rows(bordered)
        self.rows = jnp.pad(rows, [(0, self.distances[-1] + 1), (0, 0)][: rows.ndim])

    @staticmethod
    def pays(problem: Problem) -> bool:
        """Whether the copy is worth making: the samples are many, and the border is small."""
        spec, x = problem.spec, problem.operands["x"]
        (space, _), *other_levels = spec.grid.levels
        positions = problem.operands["offsets"].shape[0]
        if other_levels or spec.nearest or not set(spec.borders) <= set(ZERO_BORDERS):
            return False
        if not is_static(positions, *x.shape):
            return False
        lines = [math.prod(size + 1 for size in space[axis:]) for axis in range(len(space) + 1)]
        border = (len(x) * (lines[0] - x.shape[1]) + sum(lines[1:])) * x.shape[2]
        allowed = max(x.size // 16, spec.budget.for_border().bytes // x.dtype.itemsize)
        return not problem.is_sparse and border <= allowed

    def place(self, located: Located, group: Any) -> list[jax.Array]:
        row = located.image * self.image_step + group
        for along, step in zip(located.axes, self.steps, strict=True):
            row += (along.cell + 1) * step
        inside = functools.reduce(operator.and_, (along.inside for along in located.axes))
        return [jnp.where(inside, row, jnp.asarray(self.outside, jnp.int32))]

    def corners(self, place: list[jax.Array]) -> list[jax.Array]:
        return [place[0] + distance for distance in self.distances]

    def corner(self, place: list[jax.Array], sides: list[jax.Array]) -> jax.Array:
        return place[0] + sum(map(operator.mul, sides, self.steps))

    def to_x(self, gradient: jax.Array) -> jax.Array:
        bordered = gradient[: self.outside].reshape(self.shape)
        return bordered[:, *[slice(1, None)] * len(self.steps)].reshape(self.x.shape)
