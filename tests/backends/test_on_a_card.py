"""What XLA does only on a GPU. `make gpu-check` runs these, and CI tries them on a CPU."""

import jax
import pytest

from tests.cases import TF32, TOLERANCE, Case, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.only("ffi", "cuda_host")]

# Several tiles, whose slices are multiples of 256 bytes: XLA then fuses the slices into our calls.
TILED = Case(
    space=(32, 32),
    taps=(3, 3),
    channels=16,
    features=16,
    dtype="float32",
    workspace_bytes=160 << 10,
)
TILED_CASES = (
    TILED,
    TILED.but(dtype="bfloat16", field_dtype="float32"),
    TILED.but(feature_groups=2),
    TILED.but(reproducible=True, workspace_bytes=280 << 10),
    TILED.but(operator="aggregate", reproducible=True),
)


@pytest.mark.parametrize("case", TILED_CASES, ids=str)
def test_tiles_that_xla_slices_in_place(implementation, case):
    case.check()


@pytest.mark.parametrize(
    ("operator", "tolerance"), [("conv", TF32), ("aggregate", TOLERANCE["float32"])]
)
def test_float32_at_the_default_precision(implementation, operator, tolerance):
    case = Case(operator, space=(8, 8), taps=(3, 3), channels=64, features=64, dtype="float32")
    operands, cotangent = case.operands(), case.cotangent()
    with jax.default_matmul_precision(None):
        found = case.trainer()(operands, cotangent)
    for name, expected in case.expected(operands, cotangent).items():
        assert_close(found[name], expected, tolerance, name)
