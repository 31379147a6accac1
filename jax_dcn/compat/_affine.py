"""`affine_grid`, which gives `grid_sample` the positions of a spatial transformer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dcn._checks import arguments
from jax_dcn._checks.operands import float_array
from jax_dcn._static.sizes import wide_dtype
from jax_dcn.compat._sampling import _flag


def torch_affine_grid(
    theta: ArrayLike, size: Sequence[int], align_corners: bool | None = None
) -> jax.Array:
    """`torch.nn.functional.affine_grid`.

    Args:
        theta: `(N, 2, 3)` or `(N, 3, 4)`. It takes an output's `[x, y[, z], 1]` to the input's.
        size: The output's `(N, C, *space)`.
        align_corners: As in `torch_grid_sample`, which must be given the same value.

    Returns:
        `(N, *space, [x, y[, z]])`, in the dtype of `theta`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_dcn.compat import torch_affine_grid
        >>> torch_affine_grid(jnp.eye(2, 3)[None], (1, 1, 1, 2)).tolist()
        [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    theta = float_array("theta", theta)
    aligned = _flag("align_corners", False if align_corners is None else align_corners)
    rank = len(size) - 2 if arguments.is_sequence(size) else 0
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(
            f"theta has shape {theta.shape} and size is {size!r}; expected (N, 2, 3) with "
            "(N, C, H, W), or (N, 3, 4) with (N, C, D, H, W)."
        )
    space = [n if jax.export.is_symbolic_dim(n) else arguments.integer("size", n) for n in size[2:]]
    arguments.check_result_size("size", (theta.shape[0], *space, rank))
    columns = jnp.expand_dims(theta.astype(wide_dtype(theta.dtype)), range(1, rank + 1))
    # A sum of products, because a GPU would round a matrix product's factors to TF32.
    grid = columns[..., rank]
    for axis, count in enumerate(space):
        last = jnp.asarray(count - 1, grid.dtype)
        span = jnp.maximum(last, 1) if aligned else last + 1
        line = (2 * jnp.arange(count, dtype=grid.dtype) - last) / span
        others = [other for other in range(rank + 2) if other != axis + 1]
        grid = grid + columns[..., rank - 1 - axis] * jnp.expand_dims(line, others)
    return grid.astype(theta.dtype)
