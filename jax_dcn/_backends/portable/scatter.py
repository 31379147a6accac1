"""Reads and adds whole rows of a matrix. A row of -1 reads as zero, and takes nothing."""

import math

import jax
import jax.numpy as jnp
from jax import lax


def as_rows(array: jax.Array, width: int) -> jax.Array:
    """Rows of one entry make a vector, since XLA would copy a matrix of them to another layout."""
    rows = math.prod(array.shape[:-1]) * (array.shape[-1] // width)
    return array.reshape((rows, width) if width > 1 else rows)


def read_rows(table: jax.Array, rows: jax.Array, mode: str = "fill") -> jax.Array:
    # A gather refuses a symbolic size that might be zero, such as `w // 2`.
    if (missing := jax.core.max_dim(table.shape[0], 1) - table.shape[0]) != 0:
        table = jnp.pad(table, [(0, missing), (0, 0)][: table.ndim])
    numbers = lax.GatherDimensionNumbers((1,), (0,) * (table.ndim - 1), (0,))
    size = (1, *table.shape[1:])
    return lax.gather(table, rows.reshape(-1, 1), numbers, size, mode=mode, fill_value=0)


def add_rows(total: jax.Array, rows: jax.Array, parts: jax.Array, mode: str = "fill") -> jax.Array:
    numbers = lax.ScatterDimensionNumbers((1,), (0,) * (total.ndim - 1), (0,))
    return lax.scatter_add(total, rows.reshape(-1, 1), parts, numbers, mode=mode)


def add_rows_in_order(total: jax.Array, rows: jax.Array, parts: jax.Array) -> jax.Array:
    """For a GPU, whose scatter adds in no fixed order: sums each row's parts, then adds once."""
    order = jnp.argsort(rows, stable=True)
    rows, size = rows[order], rows.shape[0]

    def add_earlier(bit: jax.Array, sums: jax.Array) -> jax.Array:
        earlier = lax.iota(jnp.int32, size) - (1 << bit)
        return sums + read_rows(sums, jnp.where(rows[earlier] == rows, earlier, -1))

    bits = 32 - lax.clz(jnp.asarray(size - 1, jnp.int32))
    sums = lax.fori_loop(jnp.int32(0), bits, add_earlier, parts[order])
    return add_rows(total, jnp.where(rows == jnp.append(rows[1:], -1), -1, rows), sums)
