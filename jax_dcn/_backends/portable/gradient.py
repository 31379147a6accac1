"""The gradient of x, as matrices that different cores can add to at the same time.

XLA's CPU runtime scatters on one thread, but it runs independent loops side by side. So the
channels are divided into *shares*, and each share has a matrix and a loop of its own. Every entry
gets its terms in a fixed order, and the matrices together are no larger than x's table.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.portable.scatter import add_rows
from jax_dcn._backends.portable.tables import Samples, Table
from jax_dcn._backends.portable.tuning import Tuning, largest_divisor
from jax_dcn._backends.ranges import get_range
from jax_dcn._static.sizes import ceil_div, is_static, wide_dtype

# Dividing an offset group's channels any further would cost more than another core saves.
_LEAST_WIDTH = 64
# Each share adds a loop to the program.
_MOST_SHARES = 8


class XGradient:
    """A share has every `group_step`-th offset group, and `width` of each one's channels."""

    def __init__(self, table: Table, tuning: Tuning, is_sparse: bool) -> None:
        self.table, self.tuning, self.dtype = table, tuning, wide_dtype(table.x.dtype)
        most = 1 if is_sparse else min(tuning.core_pairs(), _MOST_SHARES)
        channels = table.x.shape[-1] // table.groups
        self.group_step = largest_divisor(table.groups, most)
        self.cuts = largest_divisor(
            channels, min(most // self.group_step, channels // _LEAST_WIDTH)
        )
        self.width = channels // self.cuts

    def zeros(self) -> list[jax.Array]:
        rows = self.table.rows
        shape = (ceil_div(rows.shape[0], self.group_step), self.width)[: rows.ndim]
        return [jnp.zeros_like(rows, self.dtype, shape)] * (self.group_step * self.cuts)

    def joined(self, totals: list[jax.Array]) -> jax.Array:
        """In the layout of x."""
        return self.table.to_x(jnp.stack(totals, 1).reshape(-1, *self.table.rows.shape[1:]))

    def add(
        self, totals: list[jax.Array], samples: Samples, cotangent: jax.Array
    ) -> list[jax.Array]:
        """Takes flat samples whose groups run fastest, and a row of the cotangent for each.

        A step adds one corner of as many samples as fit the cache. The loops of all shares have the
        same body, which XLA compiles once, and tell their shares by the range of their counters.
        """
        count, rank = cotangent.shape[0] // self.group_step, len(samples.fractions)
        pieces = 1
        if is_static(count):
            size = count * self.width * self.dtype.itemsize
            pieces = largest_divisor(count, size // self.tuning.scattered_bytes)
        size, steps = count // pieces, pieces << rank

        def add_corner(step: jax.Array, total: jax.Array) -> jax.Array:
            step = jnp.int32(step)
            share = _quotient(step, steps, len(totals))
            group = _quotient(share, self.cuts, self.group_step)
            piece = _quotient(step - share * steps, 1 << rank, pieces)
            sides = [(step >> (rank - 1 - axis)) & 1 for axis in range(rank)]

            def own(array: jax.Array) -> jax.Array:
                by_group = array.reshape(count, self.group_step, *array.shape[1:])
                return get_range(get_range(by_group, piece * size, size), group, 1, 1).squeeze(1)

            place, fractions, mask = jax.tree.map(own, samples)
            factors = [*([] if mask is None else [mask]), *map(_weight, fractions, sides)]
            channels = get_range(
                own(cotangent), (share - group * self.cuts) * self.width, self.width, 1
            )
            parts = channels * functools.reduce(operator.mul, factors)[:, None]
            rows = self.table.corner(place, sides)
            if self.group_step > 1:
                rows //= self.group_step  # This rounds down, so a row of -1 stays outside.
            return add_rows(total, rows, parts, self.table.mode)

        loop = functools.partial(lax.fori_loop, unroll=self.tuning.unrolls)
        return [
            loop(share * steps, (share + 1) * steps, add_corner, total)
            for share, total in enumerate(totals)
        ]


def _quotient(number: jax.Array, divisor: int, bound: int) -> jax.Array:
    """For a quotient that is known to lie below `bound`. A constant 0 spares XLA some slices."""
    return lax.div(number, np.int32(divisor)) if bound > 1 else jnp.int32(0)


def _weight(fraction: jax.Array, side: jax.Array) -> jax.Array:
    """`fraction` on side 1 and `1 - fraction` on side 0. LLVM would clone a loop for a choice."""
    high = side.astype(fraction.dtype)
    return (1 - high) + (2 * high - 1) * fraction
