"""The back ends that call the kernels of RoIAlign and cubic sampling, once for a whole pass."""

from typing import Any

import numpy as np

from jax_dcn._backends.base import Problem
from jax_dcn._backends.kernels.base import Compiled
from jax_dcn._backends.kernels.custom_call import custom_call, grid_attributes
from jax_dcn._static.roles import Arrays
from jax_dcn._static.sizes import wide_dtype


class _SeparableKernels(Compiled):
    target: str
    most_moves = 0

    def takes(self, problem: Problem) -> bool:
        return problem.spec.is_separable and super().takes(problem)

    def _call(self, problem: Problem, stored: Any) -> Arrays:
        """The channels are passed in the dtype `stored`."""
        spec, wide, operands = problem.spec, wide_dtype(stored), dict(problem.operands)
        if problem.cotangent is None:
            results = {"result": (problem.result_shape, stored)}
        else:
            results = {f"{role}_gradient": (operands[role].shape, wide) for role in problem.wanted}
            operands["cotangent"] = problem.cotangent
        name, attributes = "cubic", grid_attributes(spec)
        attributes["spline"] = spec.interpolation == "bspline"
        if spec.operator == "pool":
            sizes = tuple(size for level in spec.grid.levels for size in level.space)
            ratio = np.int64(spec.sampling_ratio or 0)
            name, attributes = "pool", {"bins": spec.grid.taps, "sizes": sizes, "ratio": ratio}
        dtypes: dict[str, Any] = {"boxes": wide, "offsets": wide, "sources": np.int32}
        buffers = {role: array.astype(dtypes.get(role, stored)) for role, array in operands.items()}
        found = custom_call(
            self.target.format(name), {**buffers, "origin": problem.origin}, results, **attributes
        )
        return dict(zip(problem.wanted, found.values(), strict=True))


def _widest(problem: Problem) -> np.dtype:
    return wide_dtype(*(array.dtype for array in problem.operands.values()))


class CpuSeparableKernels(_SeparableKernels):
    platforms, target = ("cpu",), "jax_dcn_cpu_{}_v1"

    def takes(self, problem: Problem) -> bool:
        converts = _widest(problem) != problem.operands["x"].dtype
        return not (converts and problem.must_not_copy_x) and super().takes(problem)

    def run_pass(self, problem: Problem) -> Arrays:
        return self._call(problem, _widest(problem))


class CudaSeparableKernels(_SeparableKernels):
    platforms, target = ("cuda",), "jax_dcn_cuda_{}_v1"

    def takes(self, problem: Problem) -> bool:
        # They add with atomics, and place samples in the dtype of their sums.
        ordered = problem.spec.reproducible and problem.cotangent is not None
        wider = _widest(problem) != wide_dtype(problem.operands["x"].dtype)
        return not (ordered or wider) and super().takes(problem)

    def run_pass(self, problem: Problem) -> Arrays:
        return self._call(problem, problem.operands["x"].dtype)
