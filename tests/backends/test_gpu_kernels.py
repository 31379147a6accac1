"""What the CUDA kernels' own designs could get wrong: shared stencils, bins, and tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dcn._backends.kernels import modules
from tests import native
from tests.cases import (
    TF32,
    TOLERANCE,
    Attention,
    Case,
    Correlation,
    Points,
    Splat,
    Transposed,
    Warp,
    assert_close,
)

pytestmark = pytest.mark.only("ffi", "cuda_host")

LAYER = Case(space=(19, 13), taps=(3, 3), channels=16, features=8, dtype="float32")
HALF = LAYER.but(dtype="bfloat16", field_dtype="float32")


@pytest.fixture(autouse=True)
def _cuda_in_a_shuffled_order(implementation):
    if implementation == "ffi" and jax.default_backend() == "cpu":
        pytest.skip("for the CUDA kernels")
    shuffle = native.shuffle_threads if implementation == "cuda_host" else lambda seed: None
    shuffle(1)
    yield
    shuffle(0)


def landing_at(case, positions):
    """Offsets that put the samples at `positions`, which broadcast to them."""
    outputs = np.moveaxis(np.indices(case.out), 0, -1)[:, :, None, None]
    taps = np.indices(case.taps).reshape(2, -1).T
    like = case.operands()["offsets"]
    return np.broadcast_to(positions - (outputs + taps - 1), like.shape).astype(like.dtype)


def spread(case):
    """A number for each sample, and fractions of a pixel."""
    offsets = case.operands()["offsets"]
    numbers = np.arange(offsets.size // 2).reshape(*offsets.shape[:-1], 1)
    return numbers, 0.05 + 0.9 * (offsets.astype(float) % 1)


@pytest.mark.parametrize("width", [1, 3, 10, 24, 60, 520])
@pytest.mark.parametrize("case", [LAYER, HALF], ids=lambda case: case.dtype)
def test_widths(implementation, case, width):
    case = case.but(space=(7, 5), channels=2 * width)
    for operator in ("sample", "aggregate"):
        case.but(operator=operator).check()


@pytest.mark.parametrize(
    "case",
    [
        LAYER.but(workspace_bytes=100_000, strides=(1, 2), features=130),
        LAYER.but(operator="aggregate", space=(1, 40), border="wrap"),
        LAYER.but(operator="aggregate", space=(40, 1), border=("reflect", "symmetric")),
        LAYER.but(operator="aggregate", space=(2, 3), border="wrap", batch=9),
        LAYER.but(operator="aggregate", space=(5, 9, 4), taps=(2, 2, 2), border="reflect"),
        LAYER.but(operator="aggregate", space=(700,), taps=(5,), border="edge"),
        LAYER.but(feature_groups=16, features=16),
        Attention(queries=300, shapes=((9, 7), (3, 3), (2, 1)), counts=(5, 0, 2), dtype="float16"),
        Points(space=(6, 5, 4), queries=900, interpolation="nearest", channels=3, dtype="float32"),
        Correlation(space=(9, 9), taps=(3, 3), queries=70, channels=72, dtype="float32"),
        Splat("warp", space=(37, 41), channels=3, dtype="float32", border=("wrap", "edge")),
        Warp(space=(37, 41), channels=64, dtype="bfloat16", field_dtype="float32"),
        Transposed(space=(19, 13), strides=2, channels=20, dtype="float16"),
    ],
    ids=str,
)
def test_patches_that_cross_rows_images_levels_and_borders(implementation, case):
    case.check()


CELLS = {
    "one cell": lambda number: (2, 2),
    "none inside": lambda number: (-5, 300),
    "a cell each": lambda number: np.concatenate(np.divmod(number % (70 * 140), 140), -1),
    # A bin also holds the cell that lies one row up and `scatter_pitch` columns on.
    "one bin": lambda number: (3, 3) + number % 3 * (-1, 45),
    "across a row's end": lambda number: (3, 139) + number % 2 * (1, -140),
}


@pytest.mark.parametrize("cells", CELLS)
def test_samples_in(implementation, cells):
    case = LAYER.but(operator="aggregate", space=(70, 140), strides=7, channels=8)
    numbers, fractions = spread(case)
    outputs = np.moveaxis(np.indices(case.out), 0, -1)[:, :, None, None]
    case.check(offsets=landing_at(case, CELLS[cells](numbers) + fractions - 6 * outputs))


def test_a_cotangent_that_is_not_finite_reaches_only_its_own_corners(implementation):
    case = LAYER.but(operator="aggregate")
    operands, cotangent = case.operands(), case.cotangent()
    operands["offsets"][0, 3, 3, 0, 4] = np.nan
    cotangent[0, 9, 6, 3], cotangent[1, 0, 0, 12] = np.nan, np.inf
    found = case.trainer()(operands, cotangent)["x"]
    expected = case.trainer(implementation="jnp")(operands, cotangent)["x"]
    assert 0 < np.isnan(expected).sum() <= 36
    assert_close(found, expected)


@pytest.mark.only("cuda_host")
def test_a_cell_takes_one_atomic_addition_for_its_many_samples(implementation):
    case = LAYER.but(operator="aggregate", space=(32, 32), batch=1)
    operands, train = case.operands(), case.trainer()
    added, _ = native.atomic_bytes(lambda: jax.block_until_ready(train(operands, case.cotangent())))
    one_for_each_corner = operands["mask"].size * 4 * 8 * 4
    assert 0 < added < one_for_each_corner / 5


def uses_tensor_cores(case, **options):
    lowered = jax.jit(case.function(**options)).lower(case.operands())
    return "jax_dcn_cuda_convolve_v1" in lowered.as_text()


def check_on_tensor_cores(implementation, case, **replaced):
    operands = case.operands() | replaced
    assert uses_tensor_cores(case, precision="default")
    found = jax.jit(case.function(precision="default"))(operands)
    rounds = case.dtype == "float32" and implementation == "ffi"
    expected = case.expected(operands, case.cotangent())["result"]
    assert_close(found, expected, TF32 if rounds else TOLERANCE[case.dtype])


@pytest.mark.parametrize(
    "case",
    [
        LAYER.but(features=5),
        LAYER.but(channels=32, offset_groups=1, features=100, mask=False),
        LAYER.but(channels=12, offset_groups=1, strides=(2, 1), dilation=(1, 3), padding=3),
        HALF.but(channels=64, offset_groups=8, features=64),
        HALF.but(channels=128, offset_groups=1, taps=(2, 2), features=128, border="open"),
        HALF.but(channels=192, taps=(1, 3), features=72, border=("wrap", "reflect")),
        HALF.but(channels=48, offset_groups=3, field_dtype="float64"),
        LAYER.but(dtype="float16", space=(150,), taps=(7,), features=24),
        LAYER.but(dtype="float16", space=(4, 9, 5), taps=(2, 3, 2), features=65, border="edge"),
    ],
    ids=str,
)
def test_tensor_cores(implementation, case):
    check_on_tensor_cores(implementation, case)


@pytest.mark.parametrize("case", [LAYER, HALF], ids=lambda case: case.dtype)
def test_tensor_cores_keep_nan_to_the_positions_that_read_it(implementation, case):
    operands = case.operands()
    # This NaN has all of its fraction's bits set, so that rounding it by an addition would lose it.
    operands["x"][0, 0, 0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    operands["offsets"][1, -1, -1, 1, -1] = np.nan
    found = jax.jit(case.function(precision="default"))(operands)
    expected = jax.jit(case.function(implementation="jnp"))(operands)
    assert 0 < np.isnan(expected).mean() < 0.05
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))


def test_tensor_cores_under_vmap_of_the_kernel_and_jvp(implementation):
    operands = HALF.operands()
    kernels = jnp.stack([operands["kernel"], -2 * operands["kernel"]])

    def slopes(**options):
        def one(kernel):
            function = HALF.function(precision="default", **options)
            return jax.jvp(function, (operands | {"kernel": kernel},), (operands,))[1]

        return jax.jit(jax.vmap(one))

    assert "convolve" in slopes().lower(kernels).as_text()
    assert_close(slopes()(kernels), slopes(implementation="jnp")(kernels))


def test_other_calls_keep_the_columns(implementation, monkeypatch):
    assert uses_tensor_cores(LAYER, precision="high")
    assert not uses_tensor_cores(LAYER, precision="highest")
    assert not uses_tensor_cores(LAYER, precision=jax.lax.DotAlgorithmPreset.F32_F32_F32)
    for change in (
        {"dtype": "float64"},
        {"features": 129},
        {"channels": 12},
        {"workspace_bytes": 9000},
    ):
        assert not uses_tensor_cores(LAYER.but(**change), precision="default")
    monkeypatch.setattr(modules, "has_tensor_cores", lambda: False)
    assert not uses_tensor_cores(LAYER, precision="default")
