"""Linear and nearest sampling in jnp, as gathers and scatters of whole rows of channels."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.locate import locate, pixels_per_offset
from jax_dcn._backends.portable.tables import BorderedTable, Table
from jax_dcn._backends.portable.tuning import Tuning
from jax_dcn._backends.tiled import Sampler, Tile
from jax_dcn._geometry import corner_weights
from jax_dcn._static.roles import Arrays

T = TypeVar("T")


class _Samples(NamedTuple):
    """Arrays with an entry for each sample."""

    place: list[jax.Array]  # For `Table.corners`.
    fractions: list[jax.Array]  # One for each axis.
    mask: jax.Array | None


class RowSampler(Sampler):
    def __init__(self, problem: Problem, tuning: Tuning) -> None:
        super().__init__(problem)
        self.tuning, self.column_dtype = tuning, self.wide
        self.table = (BorderedTable if BorderedTable.pays(problem) else Table)(problem)

    def _apart(self, compute: Callable[[], T]) -> T:
        return self.tuning.apart(self.x, compute)

    def _read(self, rows: jax.Array) -> jax.Array:
        return self.tuning.read_rows(self.table.rows, rows, self.table.mode)

    def _stage_bytes(self) -> int:
        """One position's share of an intermediate array."""
        return (1 if self.is_summed else self.taps) * self.channels * self.wide.itemsize

    def tile_size(self) -> int:
        rank, corners = self.grid.rank, 2**self.grid.rank
        # Backward: the cotangent, the columns, an update per corner and a product per gradient.
        stages = 2 + (corners + rank + 1 if self.is_backward else 0)
        per_sample = (4 if self.is_backward else 3) * (rank + 1) + corners
        indices = per_sample * self.taps * self.groups * self.wide.itemsize
        fitting = self.spec.budget.count(stages * self._stage_bytes() + indices)
        cached = self.tuning.cached_bytes if self.is_summed else self.tuning.column_bytes
        return min(fitting, cached // self._stage_bytes())

    def new_rows(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return super().new_rows(shape, self.tuning.working_dtype(dtype))

    def _locate(self, tile: Tile, order: tuple[int, int, int]) -> _Samples:
        """Arrays of shape `(T, G, K)`, transposed by `order`."""
        located = locate(self.problem, tile, order)
        group = np.arange(self.groups, dtype=np.int32).reshape(1, -1, 1).transpose(order)
        fractions = [along.fraction for along in located.axes]
        mask = None if tile.mask is None else tile.mask.astype(self.wide).transpose(order)
        if self.spec.nearest:  # One corner, whose fractions are 0 or NaN.
            fractions, mask = [], corner_weights(fractions, mask)[0]
        return _Samples(self.table.place(located, group), fractions, mask)

    def _all_taps(self, tile: Tile) -> _Samples:
        """Flat, in the order (position, tap, group)."""
        return jax.tree.map(jnp.ravel, self._apart(lambda: self._locate(tile, (0, 2, 1))))

    def _by_tap(self, tile: Tile) -> _Samples:
        """`(K, T * G)`."""
        samples = self._apart(lambda: self._locate(tile, (2, 0, 1)))
        return jax.tree.map(lambda array: lax.collapse(array, 1), samples)

    def _corners(self, samples: _Samples, slope_axis: int | None = None) -> list[Any]:
        """For each corner, its rows `(samples,)` and its weights `(samples, 1)`."""
        weights = corner_weights(samples.fractions, samples.mask, slope_axis)
        return [
            (rows, jnp.broadcast_to(jnp.asarray(weight, self.wide), rows.shape)[:, None])
            for rows, weight in zip(self.table.corners(samples.place), weights, strict=True)
        ]

    def _blend(self, samples: _Samples, slope_axis: int | None = None) -> jax.Array:
        terms = (
            self._read(rows).astype(self.wide) * weights
            for rows, weights in self._corners(samples, slope_axis)
        )
        return functools.reduce(operator.add, terms)

    def _columns(self, samples: _Samples, size: int) -> jax.Array:
        shape = (size, self.taps, self.column_groups, self.channels // self.column_groups)
        return jnp.moveaxis(self._apart(lambda: self._blend(samples)).reshape(shape), 2, 0)

    def columns(self, tile: Tile) -> jax.Array:
        return self._columns(self._all_taps(tile), tile.size)

    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        def add_tap(total: jax.Array, tap: tuple[_Samples, Any]) -> tuple[jax.Array, None]:
            samples, scales = tap
            values = self._blend(samples).reshape(total.shape)
            if scales is not None:
                values *= scales.reshape(1, self.groups, -1).astype(self.wide)
            return total + values, None

        zeros = jnp.zeros_like(self.x, self.wide, (tile.size, self.groups, self.width))
        return lax.collapse(lax.scan(add_tap, zeros, (self._by_tap(tile), weights))[0], 1)

    def new_x_gradient(self) -> jax.Array:
        return jnp.zeros_like(self.table.rows, self.wide)

    def backward(
        self, tile: Tile, cotangent: jax.Array, x_gradient: Any, wanted: Collection[str]
    ) -> Arrays:
        found = {}
        rows = jnp.moveaxis(cotangent.astype(self.wide), 0, 2).reshape(-1, self.width)
        pull_back = functools.partial(self._pull_back, wanted, rows)
        if self.is_summed:
            found["x"], fields = lax.scan(pull_back, x_gradient, self._by_tap(tile))
            shape, order = (self.taps, tile.size, self.groups), (1, 2, 0)
        else:
            samples = self._all_taps(tile)
            found["x"], fields = pull_back(x_gradient, samples)
            shape, order = (tile.size, self.taps, self.groups), (0, 2, 1)
            if "columns" in wanted:
                found["columns"] = self._columns(samples, tile.size)
        found |= jax.tree.map(lambda field: field.reshape(shape).transpose(order), fields)
        if "offsets" in wanted:
            found["offsets"] = jnp.stack(found["offsets"], -1)
            if self.grid.normalized:
                found["offsets"] *= pixels_per_offset(self.problem, self.wide)
        return found

    def _pull_back(
        self, wanted: Collection[str], cotangent: jax.Array, x_gradient: Any, samples: _Samples
    ) -> tuple[Any, dict[str, Any]]:
        """The new x gradient, and the wanted gradients of the mask and of each axis's offsets."""

        def against_cotangent(samples: _Samples, slope_axis: int | None = None) -> jax.Array:
            products = self._apart(lambda: self._blend(samples, slope_axis) * cotangent)
            # On a CPU this is several times faster than `sum`.
            return jnp.dot(products, np.ones(self.width, self.wide), precision="highest")

        fields: dict[str, Any] = {}
        if "mask" in wanted:
            fields["mask"] = against_cotangent(samples._replace(mask=None))
        if "offsets" in wanted:
            fields["offsets"] = [against_cotangent(samples, a) for a in range(self.grid.rank)]
        if "x" in wanted:
            for rows, weights in self._corners(samples):
                x_gradient = self.table.add(x_gradient, rows, cotangent * weights)
        return x_gradient, fields

    def finish_x_gradient(self, x_gradient: jax.Array) -> jax.Array:
        return self.table.to_x(x_gradient)


class LabelSampler(RowSampler):
    """Nearest sampling of integers or booleans, which no arithmetic may touch."""

    def sums(self, tile: Tile, weights: jax.Array | None) -> jax.Array:
        return self._read(self._all_taps(tile).place[0])
