"""The two passes as a loop over tiles of output positions: a sampler, and XLA's products."""

import abc
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jax_dcn._backends.base import Problem
from jax_dcn._backends.filter import DepthwiseFilter, Filter, is_depthwise
from jax_dcn._backends.ranges import get_range, loop_over_ranges, put_range
from jax_dcn._static.roles import Arrays, offset_groups
from jax_dcn._static.sizes import wide_dtype

Carry = TypeVar("Carry")


class Tile(NamedTuple):
    """T consecutive output positions, counted over all images from `start`, with full G and K."""

    start: jax.Array
    offsets: jax.Array
    mask: jax.Array | None
    # If there is one, every result is differentiated in this direction.
    offsets_tangent: jax.Array | None

    @property
    def size(self) -> int:
        return self.offsets.shape[0]


class Sampler(abc.ABC):
    """Samples one x, tile by tile.

    *Columns* are a tile's masked samples, `(column_groups, T, K, C / column_groups)`, so that each
    feature group of a convolution has a matrix of its own.
    """

    column_dtype: Any  # In which it takes a cotangent of the columns.
    transposes_cotangent = (
        False  # Whether it does, for the product that gives the kernel's gradient.
    )

    def __init__(self, problem: Problem) -> None:
        self.problem, self.spec, self.grid = problem, problem.spec, problem.spec.grid
        self.x, kernel = problem.operands["x"], problem.operands.get("kernel")
        self.wide = wide_dtype(self.x.dtype)
        self.groups, self.taps = offset_groups(problem.operands), self.grid.tap_count
        self.channels = self.x.shape[-1]
        self.width = self.channels // self.groups
        self.is_backward = problem.cotangent is not None
        self.multiplies = kernel is not None and not is_depthwise(self.spec, kernel)
        self.column_groups = self.spec.feature_groups if self.multiplies else 1
        # Whether this pass can go a tap at a time, and so holds no columns.
        self.is_summed = self.spec.operator == "aggregate" or (
            kernel is not None and not self.multiplies and not self.is_backward
        )

    @abc.abstractmethod
    def tile_size(self) -> int:
        """The most positions that a tile may have, given the workspace."""

    def column_rows(self, size: int) -> int:
        """The rows of a tile's columns in a product's backward pass. Any more are zero."""
        return size

    def new_rows(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """An array of which the tiles will write every row."""
        # Under `shard_map`, this varies over the same mesh axes as the operands.
        return jnp.zeros_like(self.x, dtype, shape)

    @abc.abstractmethod
    def columns(self, tile: Tile) -> jax.Array: ...

    @abc.abstractmethod
    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        """The samples, times `weights` `(K, C)` if given, summed over the taps: `(T, C)`."""

    def new_x_gradient(self) -> jax.Array:
        """Zeros for `backward` to add to, in a layout of the sampler's choice."""
        return jnp.zeros_like(self.x, self.wide)

    @abc.abstractmethod
    def backward(
        self, tile: Tile, cotangent: jax.Array, x_gradient: Any, wanted: Collection[str]
    ) -> Arrays:
        """Pulls back a cotangent of the columns, in which one tap may stand for all.

        `wanted` names some of "x" (the updated `x_gradient`), "offsets", "mask" and "columns".
        """

    def finish_x_gradient(self, x_gradient: jax.Array) -> jax.Array:
        """The sum of all tiles, in the layout of x."""
        return x_gradient


def run_pass(sampler: Sampler) -> Arrays:
    """Solves the sampler's problem, which has no direction or one of the offsets alone."""
    cotangent = sampler.problem.cotangent
    return {"result": _forward(sampler)} if cotangent is None else _backward(sampler, cotangent)


def _loop_over_tiles(step: Callable[[Tile, Carry], Carry], carry: Carry, sampler: Sampler) -> Carry:
    operands, directions = sampler.problem.operands, sampler.problem.directions

    def on_tile(start: jax.Array, size: int, carry: Carry) -> Carry:
        def rows(field: Any) -> Any:
            if field is None:
                return None
            shape = (size, sampler.groups, sampler.taps, *field.shape[3:])
            part = get_range(field, start, size)
            if part.shape == shape:
                return part
            # Its gradient is then a sum, which must not run in half precision.
            return jnp.broadcast_to(part.astype(wide_dtype(part.dtype)), shape)

        tangent = directions[0]["offsets"] if directions else None
        fields = map(rows, (operands["offsets"], operands.get("mask"), tangent))
        return step(Tile(start, *fields), carry)

    return loop_over_ranges(on_tile, carry, operands["offsets"].shape[0], sampler.tile_size())


def _forward(sampler: Sampler) -> jax.Array:
    kernel = sampler.problem.operands.get("kernel")
    product = Filter(sampler.spec, kernel, sampler.column_dtype) if kernel is not None else None

    def step(tile: Tile, result: jax.Array) -> jax.Array:
        if sampler.is_summed:
            rows = sampler.sums(tile, None if kernel is None else kernel[:, 0])
        else:
            columns = sampler.columns(tile)
            rows = product.apply(columns) if product else columns[0]
        return put_range(result, tile.start, rows)

    dtype = sampler.spec.result_dtype(sampler.problem.operands)
    return _loop_over_tiles(step, sampler.new_rows(sampler.problem.result_shape, dtype), sampler)


def _backward(sampler: Sampler, cotangent: jax.Array) -> Arrays:
    operands, wanted = sampler.problem.operands, sampler.problem.wanted
    filter_: Filter | DepthwiseFilter | None = None
    if sampler.multiplies:
        filter_ = Filter(
            sampler.spec, operands["kernel"], sampler.column_dtype, sampler.transposes_cotangent
        )
    elif "kernel" in operands:
        filter_ = DepthwiseFilter(operands["kernel"])
    sampled = {"columns" if role == "kernel" else role for role in wanted}

    def step(tile: Tile, totals: Arrays) -> Arrays:
        rows = get_range(cotangent, tile.start, tile.size)
        if (extra := sampler.column_rows(tile.size) - tile.size) != 0:
            rows = jnp.pad(rows, [(0, extra), (0, 0)])
        if sampled == {"columns"}:
            found = {"columns": sampler.columns(tile)}
        else:
            if filter_:
                pulled = filter_.columns_cotangent(rows)
            else:
                pulled = rows[None, :, None] if sampler.is_summed else rows[None]
            found = sampler.backward(tile, pulled, totals.get("x"), sampled)
        for role in sorted({"offsets", "mask"} & sampled):
            shared = [axis for axis in (1, 2) if totals[role].shape[axis] < found[role].shape[axis]]
            part = found[role].sum(shared, keepdims=True) if shared else found[role]
            found[role] = put_range(totals[role], tile.start, part)
        if filter_ and "kernel" in wanted:
            found["kernel"] = totals["kernel"] + filter_.kernel_cotangent(found["columns"], rows)
        return {role: found[role] for role in wanted}

    def initial(role: str) -> jax.Array:
        like = operands[role]
        if role == "x":
            return sampler.new_x_gradient()
        if role == "kernel":
            return jnp.zeros_like(like, wide_dtype(like.dtype))
        return sampler.new_rows(like.shape, like.dtype)

    totals = _loop_over_tiles(step, {role: initial(role) for role in wanted}, sampler)
    if "x" in wanted:
        totals["x"] = sampler.finish_x_gradient(totals["x"])
    return totals
