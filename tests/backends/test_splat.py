"""Splatting and `map_coordinates` on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import ndimage as jax_ndimage
from scipy import ndimage

import jax_dcn
from jax_dcn.compat import map_coordinates
from tests.backends.test_reproducible import distinct_gradients
from tests.cases import Splat, assert_close, assert_trees_close, thorough
from tests.regions import assert_matches_differences, train

pytestmark = pytest.mark.usefixtures("implementation")

SCIPY_MODES = {"constant": "grid-constant", "wrap": "grid-wrap"}


@pytest.mark.parametrize(
    "case",
    [
        thorough(Splat("warp", channels=3, dtype="float32")),
        Splat(border=("wrap", "edge"), workspace_bytes=500),
        thorough(Splat("warp", interpolation="cubic", border="reflect")),
        thorough(Splat(interpolation="nearest", space=(2, 3, 2), dtype="bfloat16")),
        thorough(Splat("warp", space=(9,), border="symmetric", dtype="float16")),
    ],
    ids=str,
)
def test_splatting(case):
    case.check()


def test_a_nan_flow_adds_nothing_and_a_nan_value_reaches_its_own_corners():
    x, flow = (
        np.float32([[1], [2], [np.nan], [8], [0]]),
        np.float32([[np.nan], [-1], [0.5], [1], [0]]),
    )
    found = jax.jit(lambda *arrays: jax_dcn.splat(*arrays))(x, flow)
    np.testing.assert_array_equal(found.ravel(), [2, 0, np.nan, np.nan, 8])


@pytest.mark.parametrize(
    "case",
    [
        Splat("warp", border="edge"),
        Splat(border=("edge", "wrap")),
        thorough(Splat(interpolation="cubic")),
        thorough(Splat(interpolation="nearest", border="reflect")),
    ],
    ids=str,
)
def test_what_a_nan_position_drops_has_gradients_of_zero(case):
    """The oracle is given no value there."""
    operands, cotangent = case.operands(), case.cotangent()
    dropped = np.zeros(operands["offsets"].shape[:-1], bool)
    dropped.flat[::5] = True
    kept = ~dropped[..., None]
    expected = case.expected(operands | {"x": operands["x"] * kept}, cotangent)
    expected["x"] *= kept
    operands["offsets"][dropped, 0] = np.nan
    found = case.trainer()(operands, cotangent)
    assert_trees_close(found, {name: expected[name] for name in found})


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_million_half_values_on_one_pixel_sum_in_float32(dtype):
    values, points = jnp.full((2**20, 1), 2**-6, dtype), jnp.ones((2**20, 1), dtype)
    assert jax_dcn.splat_points(values, points, output_shape=(3,)).tolist() == [[0], [2**14], [0]]


@pytest.mark.thorough
def test_reproducible_splatting(implementation):
    case = Splat(queries=600, dtype="float32", reproducible=True)
    assert distinct_gradients(case, implementation) == 1


def coordinates_around(shape, dtype=float):
    """Random ones, and all the halves and whole numbers, up to two periods away."""
    random = np.random.default_rng(0)
    lines = [random.uniform(-2 * size - 3, 3 * size + 3, 300) for size in shape]
    return np.stack([[line, np.round(2 * line) / 2, line / 5 + 1] for line in lines]).astype(dtype)


@pytest.mark.parametrize(
    ("order", "mode", "shape"),
    [
        (1, "constant", (5, 4)),
        *(thorough(1, mode, (3, 1, 2)) for mode in ("nearest", "wrap", "mirror", "reflect")),
        *(
            thorough(0, mode, (4, 3))
            for mode in ("constant", "nearest", "wrap", "mirror", "reflect")
        ),
    ],
    ids=str,
)
def test_orders_0_and_1_equal_jax_with_their_gradients(order, mode, shape):
    operands = np.random.default_rng(1).normal(size=shape), coordinates_around(shape)
    found, expected = (
        train(functools.partial(function, order=order, mode=mode, cval=-1.5), operands)
        for function in (map_coordinates, jax_ndimage.map_coordinates)
    )
    assert_trees_close(found, expected)


@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("constant", (23,)),
        ("reflect", (70,)),
        *(
            thorough(mode, (21, 60))
            for mode in ("constant", "nearest", "wrap", "mirror", "reflect")
        ),
        thorough("nearest", (4, 5, 3)),
    ],
    ids=str,
)
def test_order_3_equals_scipy(mode, shape):
    x = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    at = coordinates_around(shape, np.float32)
    expected = ndimage.map_coordinates(x, at, order=3, mode=SCIPY_MODES.get(mode, mode), cval=2)
    assert_close(map_coordinates(x, at, 3, mode, 2), expected)


def test_order_3_far_inside_does_not_depend_on_cval():
    random = np.random.default_rng(1)
    x, at = np.float32(random.normal(size=(60, 60))), np.float32(random.uniform(20, 40, (2, 50)))
    for cval in (-9999, 1e20):
        assert_close(map_coordinates(x, at, 3, cval=cval), ndimage.map_coordinates(x, at))


def exact_spline(row, positions, mode):
    """Solves for the coefficients of a long stretch of the extended row, or of each column."""
    padding = {"nearest": "edge", "mirror": "reflect", "reflect": "symmetric"}.get(mode, mode)
    extended = np.pad(row, [(60, 60), (0, 0)][: row.ndim], padding)

    def basis(at):
        d = np.abs(at[..., None] + 60 - np.arange(len(extended)))
        return (np.maximum(2 - d, 0) ** 3 - 4 * np.maximum(1 - d, 0) ** 3) / 6

    return basis(positions) @ np.linalg.solve(basis(np.arange(len(extended)) - 60.0), extended)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "size"),
    [("constant", 1), ("nearest", 2), ("wrap", 2), ("mirror", 1), ("mirror", 3), ("reflect", 2)],
)
def test_order_3_on_a_few_pixels_equals_an_exact_solve(mode, size):
    operands = [np.random.default_rng(1).normal(size=size), coordinates_around((size,))]
    result, gradients, cotangent = train(
        functools.partial(map_coordinates, order=3, mode=mode), operands
    )
    assert_close(result, exact_spline(operands[0], operands[1][0], mode))
    if (mode, size) != ("mirror", 1):  # That spline is flat, so its slopes are rounding errors.
        oracle = lambda row, at: exact_spline(row, at[0], mode)  # noqa: E731
        assert_matches_differences(oracle, operands, cotangent, gradients)


@pytest.mark.only("ffi")
@pytest.mark.parametrize(
    ("mode", "shape"),
    [
        ("constant", (1, 3)),
        thorough("nearest", (2, 1, 3)),
        thorough("constant", (2, 3, 120)),
        thorough("nearest", (120, 4)),
    ],
    ids=str,
)
def test_order_3_around_short_axes_equals_an_exact_solve(mode, shape):
    """With so few samples, the coefficients beyond the axes' ends are not stored."""
    random, cval = np.random.default_rng(1), 2.5
    at = np.stack([random.uniform(-7, size + 6, 80) for size in shape])
    at[:, 40:] = at[:, 40:] % (np.array(shape)[:, None] + 2) - 1.5
    operands = [random.normal(size=shape), at]

    def oracle(x, at):
        found = np.broadcast_to(x - cval, (80, *shape))
        for line, size in zip(at, shape, strict=True):
            found = np.einsum("pi,pi...->p...", exact_spline(np.eye(size), line, mode), found)
        return found + cval

    function = functools.partial(map_coordinates, order=3, mode=mode, cval=cval)
    result, gradients, cotangent = train(function, operands)
    assert_close(result, oracle(*operands))
    assert_matches_differences(oracle, operands, cotangent, gradients)
    at[-1, :4] = -np.inf, np.inf, 1e30, np.nan
    limits = oracle(operands[0], np.nan_to_num(at).clip(-40, np.array(shape)[:, None] + 40))
    assert_close(function(operands[0], at), np.where(np.isnan(at[-1]), np.nan, limits))
