"""Limits on sizes, and the arithmetic of sizes and dtypes."""

from typing import Any

import numpy as np

# An offset this large is outside every image we accept, and a smaller one cannot overflow an int32
# when added to a tap's position. xla_ffi/common/grid.h has the same bound.
MAX_EXTENT = 2**30
MAX_INDEX = 2**31 - 1


def is_static(*sizes: Any) -> bool:
    """Whether all sizes are known, which the symbolic sizes of `jax.export` are not."""
    return all(isinstance(size, int) for size in sizes)


def wide_dtype(*dtypes: Any) -> np.dtype:
    """The dtype that sums run in."""
    return np.dtype(np.float64 if np.float64 in dtypes else np.float32)


def ceil_div(size: Any, divisor: int) -> Any:
    return (size + divisor - 1) // divisor


def with_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
