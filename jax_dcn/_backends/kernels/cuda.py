"""The back end that calls the CUDA kernels of xla_ffi/cuda, a tile at a time."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends import tiled
from jax_dcn._backends.base import Problem
from jax_dcn._backends.kernels import tensor_cores
from jax_dcn._backends.kernels.base import Compiled
from jax_dcn._backends.kernels.custom_call import Buffer, custom_call, grid_attributes
from jax_dcn._backends.portable.fused import FusedLookup
from jax_dcn._backends.tiled import Sampler, Tile
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import MAX_INDEX, ceil_div, is_static, wide_dtype

_SPAN = 128  # kSpan in xla_ffi/cuda/ordered.cuh
_SORT_BYTES_PER_SAMPLE = 24  # An int32 cell and index, before, during and after the sort.
# XLA cuts a long sum into a power of two of equal shares, and pads the rows to a multiple of their
# number. In every program that we compiled, each share had at least this many rows.
_FEWEST_ROWS_PER_SHARE = 32


class CudaSampler(Sampler):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.column_dtype = self.x.dtype
        # The tensor cores read TF32 fastest along the axis that is summed.
        is_single = self.multiplies and self.column_groups == 1 and self.x.dtype == jnp.float32
        self.transposes_cotangent = is_single and "kernel" in problem.wanted
        self.sorts = self.spec.reproducible and "x" in problem.wanted

    def _row_bytes(self) -> tuple[int, int]:
        """Bytes for each output position: the tile's own buffers, and the slices that are copied
        only when there are several tiles."""
        operands, samples = self.problem.operands, self.taps * self.groups
        entries, fields = self.taps * self.channels, [operands["offsets"], operands.get("mask")]
        fields += [direction["offsets"] for direction in self.problem.directions]
        held, sliced = 0, 2 * math.prod(self.problem.result_shape[1:]) * self.x.dtype.itemsize
        if "kernel" in operands and not self.is_summed:
            # XLA's partitioner forgets which operands a call overwrites, so they are then copied.
            copies = 2 if self.problem.is_partitioned and self.is_backward else 1
            held += copies * entries * self.column_dtype.itemsize
        if self.transposes_cotangent:
            held += self.problem.result_shape[1] * self.x.dtype.itemsize
        if self.sorts:
            span_sums = (entries << self.grid.rank) * self.wide.itemsize // _SPAN
            held += samples * _SORT_BYTES_PER_SAMPLE + span_sums
        for field in (field for field in fields if field is not None):
            count = samples * math.prod(field.shape[3:]) * (1 + self.is_backward)
            if field.shape[1:3] == (self.groups, self.taps):
                sliced += count * field.dtype.itemsize
            else:
                held += count * wide_dtype(field.dtype).itemsize
        return held, sliced

    def tile_size(self) -> int:
        (held, sliced), most = self._row_bytes(), MAX_INDEX // (self.taps * self.groups)
        if not held:
            return most
        room = self.spec.budget
        if self.multiplies:
            room = room.after(room.for_split_sums().bytes + room.bytes // _FEWEST_ROWS_PER_SHARE)
        positions = self.problem.positions
        is_whole = is_static(positions) and positions <= room.count(held)
        return min(most, positions if is_whole else room.count(held + sliced))

    def column_rows(self, size: int) -> int:
        """XLA splits the kernel gradient's sum over the rows, and would pad a copy to do so."""
        if not (self.multiplies and "kernel" in self.problem.wanted and is_static(size)):
            return size
        step = 1 << max(0, (size // _FEWEST_ROWS_PER_SHARE).bit_length() - 1)
        return ceil_div(size, step) * step

    def new_rows(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        varying = tuple(sorted(jax.typeof(self.x).manual_axis_type.varying))
        return lax.pcast(lax.empty(shape, dtype), varying, to="varying")

    def _run(
        self, name: str, tile: Tile, results: Mapping[str, Buffer], **operands: jax.Array | None
    ) -> Arrays:
        if tile.size == self.problem.operands["offsets"].shape[0]:
            operands |= {"x_total": None, "start": None}  # The only tile starts from zeros.
        operands["origin"] = self.problem.origin
        return custom_call(
            f"jax_dcn_cuda_{name}_v1",
            {"x": self.x, **tile._replace(start=tile.start[None])._asdict(), **operands},
            results,
            in_place={"x_total": "x_gradient", "cotangent": "columns"},
            image_positions=np.int64(self.problem.image_positions),
            **grid_attributes(self.spec),
        )

    def _columns_buffer(self, tile: Tile) -> Buffer:
        groups, rows = self.column_groups, self.column_rows(tile.size)
        return (groups, rows, self.taps, self.channels // groups), self.column_dtype

    def columns(self, tile: Tile) -> jax.Array:
        return self._run("sample", tile, {"columns": self._columns_buffer(tile)})["columns"]

    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        buffer = (tile.size, self.channels), self.x.dtype
        return self._run("sample", tile, {"sums": buffer}, weights=weights)["sums"]

    def backward(
        self, tile: Tile, cotangent: jax.Array, x_gradient: Any, wanted: Collection[str]
    ) -> Arrays:
        cotangent = cotangent.astype(self.column_dtype)
        found = {}
        if self.sorts:
            found["x"] = self._ordered_x_gradient(tile, cotangent, x_gradient)
            # The columns overwrite the cotangent, so they must come second, or XLA would copy it.
            found["x"], cotangent = lax.optimization_barrier((found["x"], cotangent))
            x_gradient = None
        likes = {"x": x_gradient, "offsets": tile.offsets, "mask": tile.mask}
        results = {
            f"{role}_gradient": (like.shape, like.dtype)
            for role, like in likes.items()
            if role in wanted and like is not None
        }
        if "columns" in wanted:
            results["columns"] = self._columns_buffer(tile)
        if results:
            arrays = self._run("backward", tile, results, cotangent=cotangent, x_total=x_gradient)
            found |= {name.removesuffix("_gradient"): array for name, array in arrays.items()}
        return found

    def _ordered_x_gradient(self, tile: Tile, cotangent: jax.Array, total: jax.Array) -> jax.Array:
        samples = tile.size * self.groups * self.taps
        cells = self._run("cells", tile, {"cells": ((samples,), jnp.int32)})["cells"]
        cells, order = lax.sort_key_val(cells, lax.iota(jnp.int32, samples), is_stable=True)
        spans = (ceil_div(samples, _SPAN), 2**self.grid.rank, self.width)
        results = {"x_gradient": (total.shape, self.wide), "span_sums": (spans, self.wide)}
        return self._run(
            "gather", tile, results, cells=cells, order=order, cotangent=cotangent, x_total=total
        )["x_gradient"]


class CudaKernels(Compiled):
    platforms = ("cuda",)

    def takes(self, problem: Problem) -> bool:
        if problem.spec.implementation in (None, "auto") and FusedLookup().takes(problem):
            return False
        return is_static(problem.image_positions) and super().takes(problem)

    def run_pass(self, problem: Problem) -> Arrays:
        if tensor_cores.takes(problem):
            return {"result": tensor_cores.convolve(problem)}
        return tiled.run_pass(CudaSampler(problem))
