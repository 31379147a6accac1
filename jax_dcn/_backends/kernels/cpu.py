"""The back end that calls the CPU kernels of xla_ffi/cpu, which tile and multiply by themselves."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_dcn._backends.base import Problem
from jax_dcn._backends.kernels import modules
from jax_dcn._backends.kernels.base import Compiled
from jax_dcn._backends.kernels.custom_call import custom_call, grid_attributes
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import wide_dtype

# The buffers that may be bfloat16. All others have the dtype that sums run in.
_CHANNELS = ("x", "kernel", "cotangent", "result")


def _dtypes(problem: Problem) -> tuple[Any, Any]:
    """The dtypes of the channels and of the sums. bfloat16 is kept if the precision allows."""
    wide = wide_dtype(*(array.dtype for array in problem.operands.values()))
    names = problem.spec.precision_names
    rounds = "kernel" not in problem.operands or names <= {"default", "bfloat16", "fastest"}
    narrow = problem.operands["x"].dtype == jnp.bfloat16 and wide == np.float32
    narrow &= rounds and not problem.directions
    return jnp.bfloat16 if narrow else wide, wide


class CpuKernels(Compiled):
    platforms = ("cpu",)

    def takes(self, problem: Problem) -> bool:
        x = problem.operands["x"]
        copies = _dtypes(problem)[0] != x.dtype
        if x.dtype == jnp.bfloat16:
            # The kernels widen it themselves on most processors, and for products of odd sizes.
            copies |= "kernel" in problem.operands or not modules.cpu_reads_bfloat16()
            # XLA copies a single channel of it, to give the axis of size 1 the call's layout.
            copies |= x.shape[-1] == 1
        return not (copies and problem.must_not_copy_x) and super().takes(problem)

    def solve(self, problem: Problem) -> Arrays:
        if problem.cotangent is None and len(problem.directions) == 1:
            return self.run_pass(problem)  # The forward pass takes all tangents of a JVP at once.
        return super().solve(problem)

    def run_pass(self, problem: Problem) -> Arrays:
        operands = dict(problem.operands)
        for direction in problem.directions:
            operands |= {f"{role}_tangent": array for role, array in direction.items()}
        if problem.cotangent is None:
            name, shapes = "forward", {"result": problem.result_shape}
        else:
            name, operands["cotangent"] = "backward", problem.cotangent
            shapes = {f"{role}_gradient": operands[role].shape for role in problem.wanted}
        stored, wide = _dtypes(problem)

        def dtype(name: str) -> Any:
            return stored if name.removesuffix("_tangent") in _CHANNELS else wide

        buffers = {role: array.astype(dtype(role)) for role, array in operands.items()}
        found = custom_call(
            f"jax_dcn_cpu_{name}_v1",
            {**buffers, "origin": problem.origin},
            {role: (shape, dtype(role)) for role, shape in shapes.items()},
            operator=problem.spec.operator,
            workspace_bytes=np.int64(problem.spec.budget.bytes),
            **grid_attributes(problem.spec),
        )
        return dict(zip(problem.wanted, found.values(), strict=True))
