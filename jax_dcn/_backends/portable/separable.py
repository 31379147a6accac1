"""RoIAlign and cubic sampling in jnp: loops that gather and scatter the pixels of footprints.

A *patch* is one pair of a footprint's pixels on each axis, so it has 2^D corners. Footprints of a
fixed size go a tile of outputs at a time. Otherwise a step takes the next so many patches,
whichever outputs they belong to, so that the work follows the boxes' areas.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.portable.footprints import CANDIDATES, Bins, Cubic, take
from jax_dcn._backends.portable.scatter import add_rows, add_rows_in_order, as_rows
from jax_dcn._backends.portable.tuning import Tuning
from jax_dcn._backends.ranges import get_range, loop_over_ranges, put_range
from jax_dcn._geometry import as_int32
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import is_static, wide_dtype

# A step counts up to the square of its patches in an int32.
_MOST_PATCHES = 1 << 15
# In a small call, a step has this many patches for each output, or else the least number.
_PATCHES_AN_OUTPUT, _LEAST_PATCHES = 8, 256

Corners = list[jax.Array]  # For each corner, an array `(patches, outputs)`.


def run_pass(problem: Problem, tuning: Tuning) -> Arrays:
    """Solves a problem with no direction."""
    x, shapes = problem.operands["x"], {"result": problem.result_shape}
    likes = {role: problem.operands.get(role, x) for role in problem.wanted}
    shapes = {role: shapes.get(role, like.shape) for role, like in likes.items()}
    totals = {
        role: jnp.zeros_like(x, wide_dtype(likes[role].dtype), (math.prod(shape[:-1]), shape[-1]))
        for role, shape in shapes.items()
    }
    for level in range(len(problem.spec.grid.levels)):
        totals = _MapPass(problem, tuning, level).run(totals)
    return {role: total.reshape(shapes[role]) for role, total in totals.items()}


@jax.custom_batching.custom_vmap
def _in_any_part(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any part. A flag for each would make a loop copy its totals."""
    return flag


_in_any_part.def_vmap(lambda size, batched, flags: (_in_any_part(flags.any()), False))


class _MapPass:
    """The share of a pass that reads one map. All of its totals are matrices."""

    def __init__(self, problem: Problem, tuning: Tuning, level: int) -> None:
        self.problem, self.tuning, self.level = problem, tuning, level
        self.role, self.bins = problem.spec.map_roles[level], problem.spec.grid.tap_count
        self.footprints = (Bins if problem.spec.operator == "pool" else Cubic)(problem, level)
        self.channels = problem.operands["x"].shape[-1]
        self.x = as_rows(problem.operands[self.role], self.channels)
        self.wide = wide_dtype(self.x.dtype)
        self.outputs = problem.result_shape[0] * self.bins
        self.cotangent: Any = problem.cotangent
        if self.cotangent is not None:
            self.cotangent = self.cotangent.reshape(self.outputs, self.channels)
        self.sorts = problem.spec.reproducible and not tuning.adds_in_order
        self.add = add_rows_in_order if self.sorts else add_rows

    def run(self, totals: Arrays) -> Arrays:
        if self.footprints.pair_count and len(self.problem.spec.grid.levels) == 1:
            return loop_over_ranges(self._tile, totals, self.outputs, self._step_size())
        return self._by_patches(totals)

    def _step_size(self) -> int:
        """The most outputs, or patches, that one step may take."""
        rank, pairs = len(self.footprints.space), self.footprints.pair_count
        corners, patches = 2**rank, (pairs or 1) ** rank
        row = self.channels * self.wide.itemsize
        rows, copies = 2 + corners, 3
        if self.cotangent is not None:
            rows, copies = rows + corners * (3 if self.sorts else 1), 8
        numbers = patches * corners + 4 * rank * (pairs or CANDIDATES) + 16
        each = rows * row + copies * numbers * self.footprints.dtype.itemsize
        cached = self.tuning.cached_bytes // (row + 8 * patches * corners)
        return max(1, min(self.problem.spec.budget.count(each), cached))

    def _tile(self, start: jax.Array, size: int, totals: Arrays) -> Arrays:
        outputs = start + lax.iota(jnp.int32, size)
        if self.cotangent is None:
            return {"result": put_range(totals["result"], start, self._sums(outputs, None, True))}
        return self._pull_back(totals, get_range(self.cotangent, start, size), outputs, None, True)

    def _own_boxes(self) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
        """The outputs that read this map: a function that finds the n-th, and their number."""
        last = len(self.problem.spec.grid.levels) - 1
        if not last:
            return lambda nth: nth, jnp.asarray(as_int32(self.outputs))
        # A box that names no map goes to the closest one, which makes it NaN.
        own = jnp.clip(self.problem.operands["sources"][:, 1], 0, last) == self.level
        boxes = jnp.argsort(~own, stable=True, dtype=jnp.int32)

        def find(nth: jax.Array) -> jax.Array:
            return take(boxes, nth // self.bins) * self.bins + nth % self.bins

        return find, own.sum(dtype=jnp.int32) * self.bins

    def _by_patches(self, totals: Arrays) -> Arrays:
        size, (find, end) = min(self._step_size(), _MOST_PATCHES), self._own_boxes()
        if is_static(self.outputs):
            enough = max(_PATCHES_AN_OUTPUT * self.outputs, _LEAST_PATCHES)
            size = min(size, self.outputs if self.footprints.pair_count else enough)

        def step(state: tuple[jax.Array, jax.Array, Arrays]) -> tuple[Any, ...]:
            # Of the output `first`, earlier steps have taken `taken` patches.
            first, taken, totals = state
            slots = lax.iota(jnp.int32, size)
            exists = slots < end - first
            upcoming, skipped = find(jnp.where(exists, first + slots, 0)), taken * (slots == 0)
            counts = jnp.where(exists, self.footprints.patch_counts(upcoming) - skipped, 0)
            counts = jnp.minimum(counts, size + 1)
            ends = jnp.cumsum(counts, dtype=jnp.int32)
            owners = jnp.cumsum(jnp.zeros_like(ends).at[ends].add(1, mode="drop"), dtype=jnp.int32)
            active, owners = owners < size, jnp.minimum(owners, size - 1)
            origins = ends - counts - skipped
            outputs, patch = take(upcoming, owners), slots - take(origins, owners)
            if self.cotangent is None:
                sums = self._sums(outputs, patch, active)
                totals = {
                    "result": self.add(totals["result"], jnp.where(active, outputs, -1), sums)
                }
            else:
                cotangent = take(self.cotangent, outputs)
                totals = self._pull_back(totals, cotangent, outputs, patch, active)
            finished = (ends <= size).sum(dtype=jnp.int32)
            taken = jnp.where(finished < size, size - origins[jnp.minimum(finished, size - 1)], 0)
            return first + jnp.minimum(finished, end - first), taken, totals

        zero = jnp.zeros_like(self.x, jnp.int32, ())
        return lax.while_loop(lambda s: _in_any_part(s[0] < end), step, (zero, zero, totals))[2]

    def _corners(
        self, outputs: jax.Array, patch: Any, active: Any, fields: Arrays
    ) -> tuple[Corners, Corners]:
        """The weights, and the rows of x, which are -1 where nothing is read."""
        axes, space = self.footprints.pairs(outputs, fields, patch), self.footprints.space
        unknown, rank = self.footprints.is_unknown(outputs, fields), len(axes)
        weights, rows = [], []
        for sides in itertools.product((0, 1), repeat=rank):
            row, exists = self.footprints.images(outputs), active & ~unknown
            weight: Any = 1.0
            for axis, (pairs, side) in enumerate(zip(axes, sides, strict=True)):
                others = [other for other in range(rank) if other != axis]
                pixel = jnp.expand_dims(pairs.pixels[side], others)
                row, exists = row * as_int32(space[axis]) + pixel, exists & (pixel >= 0)
                weight *= jnp.expand_dims(pairs.weights[side], others)
            weight = jnp.where(exists, weight, jnp.where(unknown, jnp.nan, 0)).astype(self.wide)
            weights.append(lax.collapse(weight, 0, rank))
            rows.append(lax.collapse(jnp.where(exists, row, -1), 0, rank))
        return weights, rows

    def _read(self, rows: jax.Array) -> jax.Array:
        return self.tuning.read_rows(self.x, rows).astype(self.wide)

    def _sums(self, outputs: jax.Array, patch: Any, active: Any) -> jax.Array:
        def add(total: jax.Array, corners: tuple[Corners, Corners]) -> tuple[jax.Array, None]:
            terms = (
                weight[:, None] * self._read(rows) for weight, rows in zip(*corners, strict=True)
            )
            return functools.reduce(operator.add, terms, total), None

        corners = self.tuning.apart(
            self.x,
            lambda: self._corners(outputs, patch, active, self.footprints.read_fields(outputs)),
        )
        zeros = jnp.zeros_like(self.x, self.wide, (outputs.shape[0], self.channels))
        return lax.scan(add, zeros, corners)[0]

    def _pull_back(
        self, totals: Arrays, cotangent: jax.Array, outputs: jax.Array, patch: Any, active: Any
    ) -> Arrays:
        totals, cotangent = dict(totals), cotangent.astype(self.wide)
        corners = functools.partial(self._corners, outputs, patch, active)
        fields = self.footprints.read_fields(outputs)
        weights, rows = self.tuning.apart(self.x, lambda: corners(fields))

        def scatter(total: jax.Array, corners: tuple[Corners, Corners]) -> tuple[jax.Array, None]:
            for weight, some in zip(*corners, strict=True):
                total = self.add(total, some, weight[:, None] * cotangent)
            return total, None

        def dots(_: None, corners: Corners) -> tuple[None, Corners]:
            products = self.tuning.apart(
                self.x, lambda: [self._read(some) * cotangent for some in corners]
            )
            # On a CPU this is several times faster than `sum`.
            ones = jnp.ones(self.channels, self.wide)
            return None, [jnp.dot(product, ones, precision="highest") for product in products]

        if self.role in totals:
            totals[self.role] = lax.scan(scatter, totals[self.role], (weights, rows))[0]
        if moving := [role for role in fields if role in totals]:
            pull = jax.vjp(corners, fields, has_aux=True)[1]
            (slopes,) = pull(lax.scan(dots, None, rows)[1])
            at = self.footprints.field_rows(outputs)
            for role in moving:
                part = slopes[role].astype(totals[role].dtype)
                totals[role] = self.add(totals[role], jnp.where(active, at[role], -1), part)
        return totals
