"""Inputs on which other implementations crash, refuse, or give a wrong number."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn
from jax_dcn._core import parts
from tests.cases import OPERATORS, Case, assert_close, assert_trees_close

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("border", ["zeros", "open"])
def test_a_nan_offset_reaches_only_its_own_position(operator, border):
    case = Case(operator, border=border, dtype="float32")
    train, cotangent = case.trainer(), case.cotangent()
    for axis in (0, 1):
        operands = case.operands()
        operands["offsets"][1, 2, 3, 0, 4, axis] = np.nan
        found, expected = train(operands, cotangent), case.expected(operands, cotangent)
        assert {tuple(at[:3]) for at in np.argwhere(np.isnan(found["result"]))} == {(1, 2, 3)}
        assert_close(found["result"], expected["result"])
        assert_close(found["x"], expected["x"])
        assert np.isnan(found["offsets"][1, 2, 3, 0, 4]).any()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_huge_offsets_sample_zero_with_zero_gradients(dtype):
    case = Case(dtype=dtype)
    huge = np.array([1e10, 3e38, np.inf, 2.0**31, 2.0**32 + 1, 2.0**30, 2.0**30 - 64])
    offsets = case.operands()["offsets"]
    flat = offsets.reshape(-1, 2)
    flat[:14, 0] = flat[14:28, 1] = flat[28:42, 0] = flat[28:42, 1] = np.concatenate([huge, -huge])
    found = case.check(offsets=offsets)
    assert not np.any(found["offsets"].reshape(-1, 2)[:42])
    assert not np.any(found["mask"].reshape(-1)[:42])


@pytest.mark.parametrize("operator", OPERATORS)
def test_pixels_that_no_sample_touches_have_no_effect(operator):
    case = Case(operator, space=(6, 6), taps=(1, 1), padding=0)
    operands = case.operands()
    # Every sample lies outside, or between rows 1 and 4; columns run over both borders.
    rows = np.random.default_rng(0).choice([-7, -1.5, 1.25, 3.5, 6, 9], (2, 6, 6, 2, 1))
    operands["offsets"][..., 0] = rows - np.arange(6).reshape(6, 1, 1, 1)
    operands["x"][:, 0], operands["x"][:, 5] = np.nan, np.inf
    assert all(np.isfinite(array).all() for array in case.check(**operands).values())


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_keeps_the_fraction_far_along_a_row(dtype):
    x = (np.arange(2052) % 2).astype(dtype).reshape(1, -1, 1)
    offsets = np.broadcast_to(np.array([0, 0.25], dtype), (1, 2052, 1, 1, 2))
    result = jax_dcn.deform_conv(x, np.ones((1, 1, 1, 1), dtype), offsets)
    np.testing.assert_array_equal(result.ravel().astype(np.float32), [0.25, 0.75] * 1026)


def test_bfloat16_data_with_float32_offsets():
    found = Case(dtype="bfloat16", field_dtype="float32").check()
    assert (found["result"].dtype, found["offsets"].dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize("workspace_bytes", [None, 2])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gradients_are_summed_in_float32(dtype, workspace_bytes):
    sizes = {"channels": 1, "features": 1, "offset_groups": 1, "batch": 1, "padding": 0}
    case = Case(space=(64, 64), taps=(1, 1), bias=True, workspace_bytes=workspace_bytes, **sizes)
    operands = {name: np.ones(a.shape, jnp.dtype(dtype)) for name, a in case.operands().items()}
    to_origin = -np.moveaxis(np.indices((64, 64)), 0, -1)
    operands["offsets"] *= to_origin.reshape(1, 64, 64, 1, 1, 2).astype(jnp.dtype(dtype))
    found = case.trainer()(operands, operands["x"])
    assert found["x"][0, 0, 0, 0] == found["kernel"].item() == found["bias"].item() == 4096


def test_the_gradient_of_a_shared_half_precision_mask_is_summed_in_float32():
    x, offsets = np.ones((4100, 1, 1), np.float16), np.zeros((1, 1, 1, 1, 1), np.float16)
    _, pull = jax.vjp(
        lambda mask: jax_dcn.deform_aggregate(x, offsets, mask, kernel_size=(1,)), 1 + offsets[0]
    )
    assert pull(x)[0].item() == 4100


@pytest.mark.parametrize(("border", "first_slope"), [("zeros", 11), ("open", 0)])
def test_values_and_slopes_at_the_border(border, first_slope):
    x = np.array([11.0, 21, 31, 41]).reshape(4, 1, 1)
    offsets = np.zeros((1, 1, 1, 6, 2))
    # The last position is below 0 by so little that its fraction rounds to 1.
    positions = np.array([-1, -0.75, 0, 3, 3.25, 4, -1e-20])

    def value(position):
        shift = jnp.asarray(offsets[..., :1, :]).at[..., 0].set(position)
        return jax_dcn.deform_sample(x, shift, kernel_size=(1, 1), strides=4, border=border).sum()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(value)))(positions)
    np.testing.assert_array_equal(values, [0, 2.75, 11, 41, 30.75, 0, 11])
    np.testing.assert_array_equal(slopes, [first_slope, 11, 10, -41, -41, 0, 11])


@pytest.mark.parametrize(
    ("batch", "workspace_bytes"), [(33, 3000), (65, None), (65, 1), (70_000, None), (70_000, 10**5)]
)
def test_any_batch_equals_image_by_image(batch, workspace_bytes):
    few = Case(batch=11, space=(2, 1), taps=(2, 1), padding=((1, 0), (0, 0)), features=2)
    operands, cotangent = few.operands(), few.cotangent()
    order = np.arange(batch) % 11

    def spread(arrays):
        return {name: a if name == "kernel" else a[order] for name, a in arrays.items()}

    expected = spread(few.expected(operands, cotangent))
    repeats = np.bincount(order).reshape(-1, 1, 1, 1)
    expected["kernel"] = few.expected(operands, cotangent * repeats)["kernel"]
    train = few.but(workspace_bytes=workspace_bytes).trainer()
    assert_trees_close(train(spread(operands), cotangent[order]), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case(batch=0),
        Case(channels=0),
        Case(features=0),
        Case(space=(0, 3), padding=2),
        Case("aggregate", batch=0),
        Case("sample", channels=0),
        Case(space=(1, 1), taps=(3, 3)),
        Case(space=(2, 2), taps=(3, 3)),
        Case(channels=6, feature_groups=2, offset_groups=3),
        Case(batch=1, space=(2, 2), channels=80, offset_groups=80, dtype="float32"),
        Case(channels=10, dtype="float32"),
        Case(channels=6, dtype="float16"),
        Case(batch=1, taps=(9, 9), padding=4),
        Case(batch=1, space=(1, 2), taps=(19, 19), padding=9),
    ],
    ids=str,
)
def test_unusual_sizes(case):
    case.but(bias=True).check()


def test_a_kernel_taller_than_the_image_gives_no_rows():
    x, kernel, offsets = np.ones((1, 2, 5, 1)), np.ones((3, 3, 1, 1)), np.ones((1, 0, 2, 1, 9, 2))
    assert jax_dcn.deform_conv(x, kernel, offsets, strides=2, padding="VALID").shape == (1, 0, 2, 1)


def test_numpy_arrays_in_any_memory_layout():
    case = Case(bias=True)
    operands = case.operands()
    strided = {n: np.asfortranarray(np.repeat(a, 2, 0)[::-1])[::-2] for n, a in operands.items()}
    strided["mask"] = operands["mask"].astype(">f8")
    assert not strided["x"].flags.c_contiguous
    assert_close(case.apply(strided), case.expected(operands, case.cotangent())["result"])


@pytest.mark.large
@pytest.mark.parametrize(("space", "taps"), [((966, 966), (3, 3)), ((1024, 512), (4, 4))], ids=str)
def test_two_to_the_31_column_entries(space, taps):
    """Checks the last pixels against the oracle on a crop, with the cotangent zero elsewhere."""
    sizes = {"batch": 1, "channels": 256, "features": 4, "offset_groups": 1, "dtype": "float32"}
    case = Case(space=space, taps=taps, padding=((taps[0] - 2, 1),) * 2, **sizes)
    assert np.prod([*case.out, *taps, 256]) >= 2**31
    operands, cotangent = case.operands(), np.zeros_like(case.cotangent())
    operands["offsets"] = operands["offsets"].clip(-3, 3)
    cotangent[:, -3:, -3:] = case.cotangent()[:, -3:, -3:]

    program = case.trainer().lower(operands, cotangent).compile()
    operand_bytes = sum(array.nbytes for array in operands.values())
    assert program.memory_analysis().temp_size_in_bytes < (64 << 20) + 2.1 * operand_bytes
    found = program(operands, cotangent)

    def corner(arrays, size):
        return {n: a if n == "kernel" else a[:, -size:, -size:] for n, a in arrays.items()}

    expected = case.expected(corner(operands, 10), cotangent[:, -10:, -10:])
    assert_trees_close(corner(found, 3), corner(expected, 3))


@pytest.mark.large
def test_a_result_of_more_than_two_to_the_31_entries():
    x = (np.arange(950_000 * 256, dtype=np.int32) % 251).astype(np.float16).reshape(-1, 256)
    offsets = np.full((len(x), 1, 1, 1), -1, np.float32)
    samples = jax_dcn.deform_sample(x, offsets, kernel_size=(9,))
    assert samples.size > 2**31
    np.testing.assert_array_equal(np.asarray(samples)[-1, :6], x[-6:])


@pytest.mark.large
def test_a_batch_of_more_than_two_to_the_31_pixels():
    """RAFT's lookup for two 1080p pairs: each pixel has a map of 135 x 240, here of its number."""
    numbers = (np.arange(2 * 135 * 240) % 251).astype(np.float32)
    x = jax.jit(
        lambda: jnp.broadcast_to(numbers[:, None, None, None], (len(numbers), 135, 240, 1))
    )()
    points = np.tile(np.float32([[0.5, 7], [133.25, 238.5], [134.5, 239]]), (len(numbers), 1, 1))
    program = jax.jit(lambda *arrays: jax_dcn.sample_points(*arrays)).lower(x, points).compile()
    assert program.memory_analysis().temp_size_in_bytes < 64 << 20
    assert_close(program(x, points)[..., 0], numbers[:, None] * [1, 1, 0.5])


@pytest.mark.parametrize("shared", [(), ("x",)], ids=str)
def test_a_batch_beyond_the_limit_of_one_call_is_divided(monkeypatch, shared):
    monkeypatch.setattr(parts, "MAX_INDEX", 250)
    case = Case(batch=15, seed=15)
    operands, cotangent = case.operands(), case.cotangent()
    first = {name: operands[name][:1] for name in shared}
    expected = case.expected(operands | {n: a.repeat(15, 0) for n, a in first.items()}, cotangent)
    expected |= {name: expected[name].sum(0, keepdims=True) for name in shared}
    lowered = case.trainer().lower(operands | first, cotangent)
    assert re.search(r"tensor<(15x1|3x5)x", lowered.as_text())
    assert_trees_close(lowered.compile()(operands | first, cotangent), expected)


@pytest.mark.large
@pytest.mark.only("ffi", "cuda_host")
def test_the_kernels_refuse_two_to_the_29_channels():
    def last_channel(channels):
        x = jnp.ones((1, channels), np.float32)
        return jax_dcn.sample_points(x, np.full((1, 1), 0.25, np.float32))[0, -1].item()

    assert last_channel(2**29 - 1) == 0.75
    with pytest.raises(jax.errors.JaxRuntimeError, match="2\\^29 channels"):
        last_channel(2**29)


@pytest.mark.large
@pytest.mark.only("cuda_host")
def test_reproducible_gradients_refuse_more_cells_than_their_indices_can_number():
    """Each odd axis that wraps has half as many again, which takes this volume past 2^31."""
    options = {"output_shape": (861,) * 3, "border": "wrap", "reproducible": True}
    with pytest.raises(jax.errors.JaxRuntimeError, match="exceed the limit of 2\\^31"):
        jax_dcn.splat_points(
            np.float32([[1]]), np.ones((1, 3), np.float32), **options
        ).block_until_ready()
