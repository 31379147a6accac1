"""How the same steps in jnp are arranged for each platform's compiler."""

import dataclasses
import os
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
# The floats in a vector of XLA's CPU code, and the most terms of a sum that LLVM still writes out.
_VECTOR, _MOST_FOLDS = 8, 16


def largest_divisor(count: int, most: int) -> int:
    """It is 1 if `most` is less."""
    return next(n for n in range(max(1, min(count, most)), 0, -1) if count % n == 0)


def cpu_cores() -> int:
    """The threads of XLA's CPU runtime, found as XLA finds them."""
    for name in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Tuning:
    """For a GPU, and for any platform that has none of its own."""

    platforms: tuple[str, ...] | None = None
    # The largest arrays that are worth making at once, whatever the workspace: one that the next
    # step reads, the columns of a product, and the rows that one scatter adds.
    cached_bytes = column_bytes = scattered_bytes = 1 << 62
    unrolls = True  # Whether a short loop is better written out.
    # Whether XLA's scatter gives the same bits on every run.
    adds_in_order = False

    def core_pairs(self) -> int:
        """The sizes above suit two cores of a CPU, and a tile may be so many times as large."""
        return 1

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

    def together(self, arrays: T) -> T:
        """Marks a tree of arrays, all of one shape, that are better computed by a single loop."""
        return arrays

    def on_all_cores(self, indices: jax.Array) -> jax.Array:
        """Marks a vector that a loop computes. The steps of that loop may then use every core."""
        return indices

    def row_sums(self, matrices: list[jax.Array]) -> list[jax.Array]:
        return [matrix.sum(1) for matrix in matrices]


class TpuTuning(Tuning):
    platforms = ("tpu",)
    adds_in_order = True


class CpuTuning(Tuning):
    platforms = ("cpu",)
    cached_bytes, column_bytes, scattered_bytes = 512 << 10, 4 << 20, 512 << 10
    adds_in_order, unrolls = True, False

    def core_pairs(self) -> int:
        return max(1, cpu_cores() // 2)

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

    def together(self, arrays: T) -> T:
        return _together(arrays)

    def on_all_cores(self, indices: jax.Array) -> jax.Array:
        # From JAX 0.12 on, XLA runs a whole loop on one thread, unless the loop holds a large
        # product or a sort. The small tiles for two cores are left to one thread and its cache.
        if self.core_pairs() == 1:
            return indices
        low, high = lax.sort(jnp.stack([indices[0], indices[-1]]))
        return indices + (low > high).astype(indices.dtype)

    def row_sums(self, matrices: list[jax.Array]) -> list[jax.Array]:
        return _row_sums(matrices)


@jax.custom_jvp
def _together(arrays: T) -> T:
    """XLA would compile a loop for each array, and repeat in each what they have in common.

    Only a reduction has several results, so this takes the larger of two equal copies.
    """
    leaves, tree = jax.tree.flatten(arrays)
    lowest = [-np.inf if a.dtype.kind == "f" else np.iinfo(a.dtype).min for a in leaves]
    copies = [lax.broadcast(array, (2,)) for array in leaves]
    return jax.tree.unflatten(tree, _reduce(lax.max, copies, lowest, 0))


@jax.custom_jvp
def _row_sums(matrices: list[jax.Array]) -> list[jax.Array]:
    """XLA fuses a reduction of several arrays with the gathers before it, unlike a plain sum.

    LLVM does not vectorise a sum along a row, so each row is first folded to about one vector.
    """
    (rows, width), zeros = matrices[0].shape, [0] * len(matrices)
    if width == 1:
        return _together([matrix[:, 0] for matrix in matrices])
    if (folds := largest_divisor(width, min(_MOST_FOLDS, width // _VECTOR))) > 1:
        folded = [matrix.reshape(rows, folds, width // folds) for matrix in matrices]
        matrices = _reduce(lax.add, folded, zeros, 1)
    return _reduce(lax.add, matrices, zeros, 1)


_together.defjvp(lambda primals, tangents: (_together(*primals), *tangents))
_row_sums.defjvp(lambda primals, tangents: (_row_sums(*primals), _row_sums(*tangents)))


def _reduce(
    combine: Callable[..., jax.Array], arrays: list[jax.Array], identities: list[Any], axis: int
) -> list[jax.Array]:
    """Reduces each of the arrays, all in one operation."""
    initial = [np.array(value, a.dtype) for value, a in zip(identities, arrays, strict=True)]
    return lax.reduce(arrays, initial, lambda a, b: list(map(combine, a, b)), (axis,))
