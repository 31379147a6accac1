"""How the same steps in jnp are arranged for each platform's compiler."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.portable import scatter
from jax_dcn._static.roles import kind

T = TypeVar("T")


class Tuning:
    """For a GPU, and for any platform that has none of its own."""

    platforms: tuple[str, ...] | None = None
    # The largest arrays that are worth making at once, whatever the workspace: one that the next
    # step reads, and the columns of a product.
    cached_bytes = column_bytes = 1 << 62
    # Whether XLA's scatter gives the same bits on every run.
    adds_in_order = False

    def working_dtype(self, dtype: Any) -> Any:
        """The dtype of an array that a loop reads or writes a piece at a time."""
        return dtype

    def read_rows(self, table: jax.Array, rows: jax.Array, mode: str = "fill") -> jax.Array:
        return scatter.read_rows(table, rows, mode)

    def prepared(self, problem: Problem) -> Problem:
        def converted(role: str, array: Any) -> Any:
            if array is None or (kind(role) == "x" and problem.is_sparse):
                return array
            return array.astype(self.working_dtype(array.dtype))

        operands = {role: converted(role, array) for role, array in problem.operands.items()}
        cotangent = converted("result", problem.cotangent)
        return dataclasses.replace(problem, operands=operands, cotangent=cotangent)

    def apart(self, x: jax.Array, compute: Callable[[], T]) -> T:
        """Marks a step that is better not fused with its neighbours."""
        return compute()


class TpuTuning(Tuning):
    platforms = ("tpu",)
    adds_in_order = True


class CpuTuning(Tuning):
    platforms = ("cpu",)
    cached_bytes, column_bytes = 512 << 10, 4 << 20
    adds_in_order = True

    def working_dtype(self, dtype: Any) -> Any:
        # XLA would convert whole bfloat16 arrays for every tile, and so take quadratic time.
        return np.float32 if dtype in (jnp.bfloat16, jnp.float16) else dtype

    def read_rows(self, table: jax.Array, rows: jax.Array, mode: str = "fill") -> jax.Array:
        if table.dtype == jnp.bfloat16:
            # XLA would otherwise widen the whole table before a loop that reads a few rows of it.
            table, rows = lax.optimization_barrier((table, rows))
        return super().read_rows(table, rows, mode)

    def apart(self, x: jax.Array, compute: Callable[[], T]) -> T:
        # A gather is slow if it is fused with the geometry before it or the reshape after it. The
        # compiler drops barriers before it fuses, but it cannot fuse across a branch. Without this
        # one, training took 1.3x to 2.2x as long on four workloads (JAX 0.10.2, a Xeon).
        traced_once = jax.jit(compute, inline=True)

        def never() -> T:
            # Under `shard_map`, these vary over the same mesh axes as x.
            shapes = traced_once.eval_shape()
            return jax.tree.map(lambda a: jnp.zeros_like(x, a.dtype, a.shape), shapes)

        return lax.cond(lax.optimization_barrier(np.True_), traced_once, never)
