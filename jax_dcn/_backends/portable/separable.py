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
from typing import Any, TypeVar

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

T = TypeVar("T")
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
    totals = _Pass(problem, tuning).run(totals)
    return {role: total.reshape(shapes[role]) for role, total in totals.items()}


@jax.custom_batching.custom_vmap
def _in_any_part(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds in any part. A flag for each would make a loop copy its totals."""
    return flag


_in_any_part.def_vmap(lambda size, batched, flags: (_in_any_part(flags.any()), False))


class _Pass:
    """All of its totals are matrices."""

    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        self.problem, self.tuning, self.bins = problem, tuning, problem.spec.grid.tap_count
        self.footprints = (Bins if problem.spec.operator == "pool" else Cubic)(problem)
        self.channels = problem.operands["x"].shape[-1]
        self.maps = {r: as_rows(problem.operands[r], self.channels) for r in problem.spec.map_roles}
        self.x = self.maps["x"]
        self.wide = wide_dtype(self.x.dtype)
        self.outputs = problem.result_shape[0] * self.bins
        self.cotangent: Any = problem.cotangent
        if self.cotangent is not None:
            self.cotangent = self.cotangent.reshape(self.outputs, self.channels)
        self.sorts = problem.spec.reproducible and not tuning.adds_in_order
        self.add = add_rows_in_order if self.sorts else add_rows

    def run(self, totals: Arrays) -> Arrays:
        if self.footprints.pair_count and len(self.maps) == 1:
            return loop_over_ranges(self._tile, totals, self.outputs, self._step_size())
        return self._by_patches(totals)

    def _step_size(self) -> int:
        """The most outputs, or patches, that one step may take."""
        rank, pairs = self.problem.spec.grid.rank, self.footprints.pair_count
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

    def _by_level(self) -> Callable[[jax.Array], jax.Array]:
        """A function that finds the n-th output, in an order that gives most steps one map."""
        if len(self.maps) == 1:
            return lambda nth: nth
        boxes = jnp.argsort(self.problem.operands["sources"][:, 1], stable=True, dtype=jnp.int32)
        return lambda nth: take(boxes, nth // self.bins) * self.bins + nth % self.bins

    def _by_patches(self, totals: Arrays) -> Arrays:
        size, find = min(self._step_size(), _MOST_PATCHES), self._by_level()
        end = jnp.asarray(as_int32(self.outputs))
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
        axes, space = self.footprints.pairs(outputs, fields, patch), self.footprints.space(outputs)
        unknown, rank = self.footprints.is_unknown(outputs, fields), len(axes)
        weights, rows = [], []
        for sides in itertools.product((0, 1), repeat=rank):
            row, exists = self.footprints.images(outputs), active & ~unknown
            weight: Any = 1.0
            for axis, (pairs, side) in enumerate(zip(axes, sides, strict=True)):
                others = [other for other in range(rank) if other != axis]
                pixel = jnp.expand_dims(pairs.pixels[side], others)
                row, exists = row * space[axis] + pixel, exists & (pixel >= 0)
                weight *= jnp.expand_dims(pairs.weights[side], others)
            weight = jnp.where(exists, weight, jnp.where(unknown, jnp.nan, 0)).astype(self.wide)
            weights.append(lax.collapse(weight, 0, rank))
            rows.append(lax.collapse(jnp.where(exists, row, -1), 0, rank))
        return weights, rows

    def _over_maps(
        self, outputs: jax.Array, rows: Corners, step: Callable[[str, Corners, T], T], carry: T
    ) -> T:
        """Calls `step(role, rows, carry)` for each map that the outputs read, with its own rows.

        Only these steps are compiled once for each map. The geometry, which is larger, is shared.
        """
        if len(self.maps) == 1:
            return step("x", rows, carry)
        for level, role in enumerate(self.maps):
            reads = self.footprints.levels(outputs) == level

            def own_step(_: Any, carry: T, role: str = role, reads: Any = reads) -> T:
                return step(role, [jnp.where(reads, some, -1) for some in rows], carry)

            # A branch would copy the gradients that it leaves alone.
            carry = lax.fori_loop(0, _in_any_part(reads.any()).astype(jnp.int32), own_step, carry)
        return carry

    def _read(self, role: str, rows: jax.Array) -> jax.Array:
        return self.tuning.read_rows(self.maps[role], rows).astype(self.wide)

    def _sums(self, outputs: jax.Array, patch: Any, active: Any) -> jax.Array:
        weights, rows = self.tuning.apart(
            self.x,
            lambda: self._corners(outputs, patch, active, self.footprints.read_fields(outputs)),
        )

        def blend(role: str, rows: Corners, total: jax.Array) -> jax.Array:
            def add(total: jax.Array, corners: tuple[Corners, Corners]) -> tuple[jax.Array, None]:
                pairs = zip(*corners, strict=True)
                terms = (weight[:, None] * self._read(role, some) for weight, some in pairs)
                return functools.reduce(operator.add, terms, total), None

            return lax.scan(add, total, (weights, rows))[0]

        zeros = jnp.zeros_like(self.x, self.wide, (outputs.shape[0], self.channels))
        return self._over_maps(outputs, rows, blend, zeros)

    def _pull_back(
        self, totals: Arrays, cotangent: jax.Array, outputs: jax.Array, patch: Any, active: Any
    ) -> Arrays:
        cotangent = cotangent.astype(self.wide)
        corners = functools.partial(self._corners, outputs, patch, active)
        fields = self.footprints.read_fields(outputs)
        weights, rows = self.tuning.apart(self.x, lambda: corners(fields))

        def scatter(role: str, rows: Corners, totals: Arrays) -> Arrays:
            def add(total: jax.Array, corners: tuple[Corners, Corners]) -> tuple[jax.Array, None]:
                for weight, some in zip(*corners, strict=True):
                    total = self.add(total, some, weight[:, None] * cotangent)
                return total, None

            if role not in totals:
                return totals
            return totals | {role: lax.scan(add, totals[role], (weights, rows))[0]}

        def multiply(role: str, rows: Corners, earlier: Corners) -> Corners:
            def dots(corners: Corners) -> Corners:
                products = self.tuning.apart(
                    self.x, lambda: [self._read(role, some) * cotangent for some in corners]
                )
                # On a CPU this is several times faster than `sum`.
                ones = jnp.ones(self.channels, self.wide)
                return [jnp.dot(product, ones, precision="highest") for product in products]

            found = zip(rows, lax.map(dots, rows), earlier, strict=True)
            return [jnp.where(some >= 0, new, old) for some, new, old in found]

        totals = dict(self._over_maps(outputs, rows, scatter, totals))
        if moving := [role for role in fields if role in totals]:
            pull = jax.vjp(corners, fields, has_aux=True)[1]
            (slopes,) = pull(
                self._over_maps(outputs, rows, multiply, list(map(jnp.zeros_like, weights)))
            )
            at = self.footprints.field_rows(outputs)
            for role in moving:
                part = slopes[role].astype(totals[role].dtype)
                totals[role] = self.add(totals[role], jnp.where(active, at[role], -1), part)
        return totals
