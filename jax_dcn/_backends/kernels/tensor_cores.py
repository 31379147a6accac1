"""A convolution's forward pass in one CUDA call, which holds no columns (see convolve.cuh)."""

import jax

from jax_dcn._backends.base import Problem
from jax_dcn._backends.kernels import modules
from jax_dcn._backends.kernels.custom_call import custom_call, grid_attributes
from jax_dcn._static.roles import offset_groups
from jax_dcn._static.sizes import MAX_INDEX, ceil_div, is_static

_VECTOR_BYTES, _STEP_VECTORS = 16, 8  # As in xla_ffi/cuda/convolve.cuh.
# The kernel pads the features to one of these. With more, columns and XLA's product are as fast.
_FEATURES = (64, 128)
# A block takes its steps one after another, so a few positions with a long sum leave the card idle.
_POSITIONS_TO_A_STEP = 128
_FEW_STEPS = 9
# The precisions at which XLA too multiplies on the tensor cores, in the operands' dtype or in TF32.
_ROUNDING = {"default", "bfloat16", "fastest", "high", "tensorfloat32"}


def _steps(kernel: jax.Array) -> int:
    taps, channels, _ = kernel.shape
    return ceil_div(taps * channels * kernel.dtype.itemsize, _VECTOR_BYTES * _STEP_VECTORS)


def _packed_shape(kernel: jax.Array) -> tuple[int, int]:
    """Of the call's own copy of the kernel, which it rearranges."""
    features = next(count for count in _FEATURES if count >= kernel.shape[-1])
    return _steps(kernel) * _STEP_VECTORS * features, _VECTOR_BYTES // kernel.dtype.itemsize


def takes(problem: Problem) -> bool:
    spec, operands = problem.spec, problem.operands
    if spec.operator != "conv" or problem.cotangent is not None or spec.feature_groups > 1:
        return False
    x, kernel, groups = operands["x"], operands["kernel"], offset_groups(operands)
    fields = [operands[role] for role in ("offsets", "mask") if role in operands]
    samples = problem.positions * groups * spec.grid.tap_count
    return (
        spec.precision_names <= _ROUNDING
        and x.dtype == kernel.dtype
        and x.dtype.itemsize <= 4
        and x.shape[-1] // groups * x.dtype.itemsize % _VECTOR_BYTES == 0
        and kernel.shape[-1] <= max(_FEATURES)
        and _packed_shape(kernel)[0] <= min(spec.budget.bytes // _VECTOR_BYTES, MAX_INDEX)
        and all(field.shape[1:3] == (groups, spec.grid.tap_count) for field in fields)
        # The kernel counts samples and vectors in 32 bits.
        and is_static(samples, x.size)
        and max(samples, x.size * x.dtype.itemsize // _VECTOR_BYTES) <= MAX_INDEX
        and _steps(kernel) <= max(_FEW_STEPS, problem.positions // _POSITIONS_TO_A_STEP)
        and modules.has_tensor_cores()
    )


def convolve(problem: Problem) -> jax.Array:
    """Solves a problem with no direction, or with one of the offsets alone."""
    kernel = problem.operands["kernel"]
    tangent = problem.directions[0]["offsets"] if problem.directions else None
    return custom_call(
        "jax_dcn_cuda_convolve_v1",
        {**problem.operands, "offsets_tangent": tangent, "origin": problem.origin},
        {
            "result": (problem.result_shape, kernel.dtype),
            "packed": (_packed_shape(kernel), kernel.dtype),
        },
        **grid_attributes(problem.spec),
    )["result"]
