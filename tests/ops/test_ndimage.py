"""The dtypes and arguments of `map_coordinates`, and those of the other operators on points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import ndimage
from scipy import ndimage as scipy_ndimage

from jax_dcn import (
    correlate,
    roi_align,
    sample_points,
    splat,
    splat_points,
    spline_coefficients,
    warp,
)
from jax_dcn.compat import map_coordinates, spline_filter, torch_affine_grid, torch_interpolate
from tests.cases import Warp, assert_close, thorough

IMAGE = np.random.default_rng(0).integers(0, 250, (4, 5))
AT = [np.arange(-2, 5.5, 0.5)[:, None], np.arange(-1, 6, 0.25)]


@pytest.mark.parametrize(
    ("x", "at", "order", "mode", "cval"),
    [
        (IMAGE.astype(np.uint8), AT, 1, "constant", 7),
        (IMAGE + 2**40, AT, 0, "constant", -1),
        (np.int32(IMAGE + 2**24), list(np.int32(np.indices((6, 6)) - 1)), 1, "constant", 2**24 + 1),
        thorough(np.int32([2**24 + 1, 0]), [0.0], 1, "constant", 0),
        thorough(np.float64([0, 1]), [0.1], 1, "constant", 0),
        thorough(IMAGE - 100, AT, 1, "mirror", 0),
        thorough(IMAGE > 120, AT, 0, "constant", True),
        thorough(IMAGE > 120, AT, 1, "nearest", 0),
        thorough(IMAGE + 1j * IMAGE[::-1], AT, 1, "constant", 2j),
        thorough(np.float32(IMAGE), AT, 1, "constant", np.nan),
        thorough(np.float32(IMAGE), [1.5, 2], 1, "constant", 0),
        thorough(np.float32(IMAGE), [np.int32([2**30 + 1, -7]), np.float32(0.5)], 1, "wrap", 0),
        thorough(np.float16(IMAGE), [np.float32([]), np.float32([])], 1, "reflect", 0),
    ],
)
def test_equals_jax(x, at, order, mode, cval):
    expected = ndimage.map_coordinates(x, at, order, mode, cval)
    np.testing.assert_array_equal(map_coordinates(x, at, order, mode, cval), expected, strict=True)


@pytest.mark.parametrize("mode", ["mirror", thorough("reflect"), thorough("wrap")])
def test_spline_filter_equals_scipy(mode):
    x = np.random.default_rng(0).normal(size=(21, 25)).astype(">f4")
    expected = scipy_ndimage.spline_filter(x, mode=mode.replace("wrap", "grid-wrap"))
    assert_close(spline_filter(x, mode=mode), expected)


@pytest.mark.parametrize(
    "mode", ["constant", *map(thorough, ["nearest", "wrap", "mirror", "reflect"])]
)
def test_coefficients_are_sampled_as_in_scipy(mode):
    x, theirs = IMAGE.astype(">f4"), f"grid-{mode}" if mode in ("constant", "wrap") else mode
    options = {"order": 3, "cval": 9, "prefilter": False}
    expected = scipy_ndimage.map_coordinates(x, np.broadcast_arrays(*AT), mode=theirs, **options)
    assert_close(map_coordinates(x, AT, mode=mode, **options), expected)


@pytest.mark.parametrize(
    ("space", "border"),
    [
        ((5, 60), "zeros"),
        ((1, 2, 4), ("reflect", "edge", "wrap")),
        *(
            thorough(space, border)
            for space in ((1, 2, 3), (70, 7))
            for border in ("zeros", "edge", "reflect", "symmetric", "wrap")
        ),
    ],
    ids=str,
)
def test_spline_coefficients_give_back_the_pixels(space, border):
    """The oracle samples them."""
    case = Warp(space=space, border=border, interpolation="bspline", channels=3, dtype="float32")
    x, flow = case.operands().values()
    options = {} if border == "zeros" else {"border": border}
    found = spline_coefficients(x, len(space), **options)
    assert_close(x, case.expected({"x": found, "offsets": flow * 0}, x)["result"])


def test_spline_coefficients_keep_a_colour_in_float32():
    red = jnp.broadcast_to(jnp.array([1, 0, 0], jnp.bfloat16), (4, 5, 3))
    found = spline_coefficients(red, 2, border="edge")
    assert found.dtype == np.float32
    assert_close(found, red)


def test_ten_points_of_a_huge_array_of_coefficients_need_nothing_of_its_size():
    def sample(x, at):
        return map_coordinates(x, at, 3, "mirror", prefilter=False)

    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8192, 8192), (2, 10)))
    assert jax.jit(sample).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 1 << 20


def test_a_spline_passes_through_integer_pixels():
    found = map_coordinates(IMAGE.astype(np.uint8), np.indices(IMAGE.shape), 3, "mirror")
    np.testing.assert_array_equal(found, IMAGE.astype(np.uint8), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize("order", [1, 3])
def test_a_symbolic_batch_of_images_exports(order):
    function = jax.jit(jax.vmap(lambda x, at: map_coordinates(x, at, order, cval=1.0)))
    arrays = np.float32([IMAGE, -IMAGE]), np.random.default_rng(0).normal(2, 2, (2, 2, 6))
    specs = jax.export.symbolic_args_specs(arrays, ["b, h, w", "b, 2, q"])
    assert_close(jax.export.export(function)(*specs).call(*arrays), function(*arrays))


@pytest.mark.parametrize(
    ("values", "points", "output_shape", "expected"),
    [
        ((3,), (2,), (4, 5), (4, 5, 3)),
        ((7, 3), (7, 2), (4, 5), (4, 5, 3)),
        ((2, 7, 3), (1, 7, 2), (4, 5), (2, 4, 5, 3)),
        ((2, 6, 7, 3), (2, 6, 7, 2), (2, 4, 5), (2, 4, 5, 3)),
        ((2, 6, 7, 3), (2, 6, 7, 2), (2, 6, 4, 5), (2, 6, 4, 5, 3)),
    ],
)
def test_output_shape_says_which_axes_are_the_batch(values, points, output_shape, expected):
    found = splat_points(np.ones(values), np.full(points, 1.5), output_shape=output_shape)
    assert (found.shape, found.sum()) == (expected, np.prod(values))


@pytest.mark.parametrize(
    "read",
    [
        lambda labels: warp(labels[:, None], np.zeros((2, 1)), interpolation="nearest"),
        lambda labels: map_coordinates(labels, [np.arange(2.0)], 0),
        lambda labels: torch_interpolate(labels[None, None], 2),
    ],
    ids=["warp", "map_coordinates", "torch_interpolate"],
)
def test_labels_that_need_x64_are_refused_without_it(read):
    with jax.enable_x64(False):
        assert read(np.int64([2**31 - 1, -(2**31)])).ravel().tolist() == [2**31 - 1, -(2**31)]
        for labels in (np.int64([0, 2**31]), np.int64([-(2**31) - 1, 0]), np.uint64([2**32, 0])):
            with pytest.raises(ValueError, match="only with x64"):
                read(labels)


def ones(*shape):
    return np.ones(shape, np.float32)


def sampled(dtype="float32", **options):
    return sample_points(np.ones((4, 5, 3), dtype), ones(7, 2), **options)


MISTAKES = {
    "one to three axes": lambda: map_coordinates(ones(2, 2, 2, 2), ones(4, 3), 1),
    "coordinates has 3 arrays": lambda: map_coordinates(IMAGE, ones(3, 2), 1),
    "coordinates are complex": lambda: map_coordinates(IMAGE, [1j, 2], 1),
    "a spline needs at least one pixel": lambda: map_coordinates(ones(0, 3), ones(2, 3), 3),
    "do not end at the array's edge": lambda: spline_filter(IMAGE, mode="nearest"),
    "pass the mode in which": lambda: map_coordinates(IMAGE, AT, 3, prefilter=False),
    "cval is nan.*jnp.where": lambda: map_coordinates(ones(20, 20), AT, 3, cval=np.nan),
    "rank is 4": lambda: spline_coefficients(ones(2, 2, 2, 2, 2), 4),
    r"x\[..., None\]": lambda: spline_coefficients(ones(4, 5), 2),
    "Use border='zeros'": lambda: spline_coefficients(ones(4, 5), 1, border="open"),
    "order is 5": lambda: spline_filter(IMAGE, 5),
    r"pass points\[None\]": lambda: sample_points(ones(16, 32, 32, 3), ones(32, 32, 2)),
    "Our name for 'border' is 'edge'": lambda: sampled(border="border"),
    "Our name for 'constant' is 'zeros'": lambda: sampled(border=("edge", "constant")),
    "Our name for 'bilinear' is 'linear'": lambda: sampled(interpolation="bilinear"),
    "has no pixels to fill": lambda: sampled(border="edge", fill_value=1),
    "float16 of x cannot hold": lambda: sampled("float16", fill_value=1e20),
    "uint8 of x cannot hold": lambda: sampled("uint8", interpolation="nearest", fill_value=-1),
    "a traced int64.*int8 of x cannot hold": lambda: jax.jit(
        lambda fill: sampled("int8", interpolation="nearest", fill_value=fill)
    )(300),
    "expected one real number": lambda: sampled(fill_value=ones(3)),
    r"queries has shape \(7, 4\)": lambda: correlate(ones(4, 5, 3), ones(7, 4), ones(7, 2)),
    r"queries has shape \(6, 3\)": lambda: correlate(ones(4, 5, 3), ones(6, 3), ones(7, 2)),
    "window has the value 0": lambda: correlate(ones(4, 5, 3), ones(3), ones(2), window=0),
    "the limit is 2": lambda: correlate(ones(2, 2, 2, 1), ones(1), ones(3), window=2**29),
    "which no memory can hold": lambda: torch_affine_grid(
        ones(1, 2, 3), (1, 1, 2**31 - 1, 2**31 - 1)
    ),
    "sampling_ratio is 1099511627776": lambda: roi_align(
        ones(4, 5, 3), ones(1, 4), output_size=1, sampling_ratio=2**40
    ),
    "output_shape is too large": lambda: splat_points(
        ones(7, 3), ones(7, 2), output_shape=(10**5, 10**5)
    ),
    "order is 2": lambda: map_coordinates(IMAGE, AT, 2),
    "mode is 'edge'": lambda: map_coordinates(IMAGE, AT, 1, "edge"),
    "too many for integer coordinates": lambda: jax.eval_shape(
        lambda: map_coordinates(jnp.ones(2**24 + 2), [np.int32([2**24 + 1])], 0)
    ),
    "which axes of values": lambda: splat_points(
        ones(2, 6, 7, 3), ones(2, 6, 7, 2), output_shape=(4, 5)
    ),
    r"output_shape is \(3, 4, 5\)": lambda: splat_points(
        ones(2, 7, 3), ones(2, 7, 2), output_shape=(3, 4, 5)
    ),
    "output_shape is 4": lambda: splat_points(ones(7, 3), ones(7, 2), output_shape=4),
    "a point for each value": lambda: splat_points(ones(7, 3), ones(6, 2), output_shape=(4, 5)),
    "D is 1, 2 or 3": lambda: splat_points(ones(7, 3), ones(7, 4), output_shape=(4, 5)),
    r"flow has shape \(4, 4, 2\)": lambda: splat(ones(4, 5, 3), ones(4, 4, 2)),
    "x has dtype int": lambda: splat(IMAGE[..., None], ones(4, 5, 2), interpolation="nearest"),
    "border='open' gives no gradient": lambda: splat(
        ones(4, 5, 3), ones(4, 5, 2), interpolation="cubic", border="open"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_messages(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        MISTAKES[message]()
