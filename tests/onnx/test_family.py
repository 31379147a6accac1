"""The operators that wrap the primitive in more than reshapes, and the stand-ins."""

import functools

import jax
import numpy as np
import pytest
from jax.scipy import ndimage

import jax_dcn
from jax_dcn import compat
from tests.cases import Boxes, assert_close
from tests.onnx.exports import TOLERANCE, Exported, boxes, check, normal
from tests.onnx.test_operators import prepared

REGIONS = [
    Boxes(moved=False, aligned=False),
    Boxes(moved=False, ratio=None),
    Boxes(),
    Boxes(ratio=None, space=(9, 11)),
    Boxes(space=(9,), taps=(2,), ratio=None, moved=False),
    Boxes(space=(4, 3, 5), taps=(2, 1, 2), ratio=None, moved=False),
    Boxes(space=(4, 3, 5), taps=(2, 1, 2)),
]


OPSETS = pytest.mark.parametrize("opset", [21, 23])


@OPSETS
@pytest.mark.parametrize("case", REGIONS, ids=str)
def test_roi_align(case, opset):
    function, arrays, expected = prepared(case)
    exported = check(function, *arrays, expected=expected["result"], opset=opset)
    assert ("RoiAlign" in exported.operators) == (opset == 21)


@pytest.mark.parametrize("ratio", [2, None])
def test_a_pyramid_and_the_gradients_of_its_maps(ratio):
    def pool(boxes, levels, *maps):
        options = {"output_size": (2, 3), "spatial_scale": (1, 0.5), "sampling_ratio": ratio}
        return jax_dcn.roi_align(maps, boxes, levels=levels, **options)

    def gradients(boxes, levels, *maps):
        result, pull = jax.vjp(functools.partial(pool, boxes, levels), *maps)
        first, second = pull(result)
        return first[:, :3, :4] + 2 * second

    arrays = boxes(3, 5), np.int32(normal(3, 5) > 0), normal(3, 6, 7, 4), normal(3, 3, 4, 4)
    check(pool, *arrays)
    check(gradients, *arrays)


@OPSETS
@pytest.mark.parametrize("moved", [False, True])
def test_the_runtime_takes_no_further_sample_of_a_whole_side(moved, opset):
    low = np.linspace(0.01, 40, 200, dtype=np.float32).reshape(2, -1, 1)
    arrays = normal(2, 64, 1), np.concatenate([low, low + 21], -1), normal(2, 100, 7, 1, scale=0.1)
    align = functools.partial(jax_dcn.roi_align, output_size=7, sampling_ratio=None)
    check(align, *arrays[: 2 + moved], opset=opset)


@OPSETS
@pytest.mark.parametrize("ratio", [2, -1])
def test_no_boxes_and_bad_ones(ratio, opset):
    x, rows = normal(3, 4, 6, 7), np.concatenate([np.ones((7, 1), np.float32), boxes(7)], 1)
    rows[:2, 0], rows[2:5, 3], rows[5, 1:] = (3, -1), (np.nan, np.inf, -1e30), (5, 1, 2, 4)
    function = functools.partial(compat.torchvision_roi_align, output_size=2, aligned=True)
    function = functools.partial(function, sampling_ratio=ratio)
    exported = Exported(function, (x, rows), [("B",), ("R",)], opset=opset)
    assert_close(exported(x, rows), function(x, rows), TOLERANCE)
    assert exported(x, rows[:0]).shape == (0, 4, 2, 2)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "uint8", "bool"])
@pytest.mark.parametrize("fill", [0, 1])
def test_nearest_sampling_of_labels_is_exact(dtype, fill):
    x = np.random.default_rng(0).integers(2**32, size=(3, 5, 4, 2))
    x, flow = (x % 2 if dtype == "bool" else x).astype(dtype), normal(3, 5, 4, 2, scale=2)
    function = functools.partial(jax_dcn.warp, interpolation="nearest", border=("zeros", "wrap"))
    function = functools.partial(function, fill_value=fill)
    np.testing.assert_array_equal(
        Exported(function, (x, flow))(x, flow), function(x, flow), strict=True
    )


@pytest.mark.parametrize("interpolation", ["linear", "nearest", "cubic"])
def test_splatting(interpolation):
    options = {"interpolation": interpolation, "border": ("zeros", "wrap")}
    check(functools.partial(jax_dcn.splat, **options), normal(3, 5, 4, 3), normal(3, 5, 4, 2))
    function = functools.partial(jax_dcn.splat_points, output_shape=(4, 3), **options)
    check(function, normal(3, 9, 3), normal(3, 9, 2) + 1)


@pytest.mark.parametrize("mode", ["constant", "mirror"])
@pytest.mark.parametrize("order", [0, 1, 3])
def test_map_coordinates(order, mode):
    function = functools.partial(compat.map_coordinates, order=order, mode=mode, cval=0.5)
    check(jax.vmap(function), normal(3, 5, 4), normal(3, 2, 9, scale=3) + 2)


def test_map_coordinates_rounds_halves_as_jax_does():
    x, at = np.arange(7, dtype=np.float32), np.arange(0.5, 5, dtype=np.float32)[None]
    function = functools.partial(compat.map_coordinates, order=0)
    check(function, x, at, free=[(), ()], expected=ndimage.map_coordinates(x, at, 0))


@pytest.mark.parametrize("border", ["zeros", "wrap"])
def test_spline_coefficients(border):
    check(
        functools.partial(jax_dcn.spline_coefficients, rank=2, border=border), normal(3, 5, 60, 2)
    )


@pytest.mark.parametrize("channels", [2, 16], ids=["samples", "whole_pixels"])
def test_correlate(channels):
    function = functools.partial(jax_dcn.correlate, window=(3, 2), border=("zeros", "edge"))
    check(function, normal(3, 5, 4, channels), normal(3, 9, channels), normal(3, 9, 2) + 1)


@pytest.mark.parametrize("interpolation", ["linear", "nearest", "bspline"])
def test_a_fill_value(interpolation):
    function = functools.partial(jax_dcn.warp, interpolation=interpolation, fill_value=-3)
    check(function, normal(3, 5, 4, 3), normal(3, 5, 4, 2))


def test_torchvision_multi_scale_roi_align():
    def function(fine, coarse, boxes):
        options = {"featmap_names": "ab", "output_size": 2, "sampling_ratio": 2}
        return compat.torchvision_multi_scale_roi_align(
            {"a": fine, "b": coarse}, list(boxes), [(128, 128)], **options
        )

    arrays = normal(2, 3, 32, 32), normal(2, 3, 16, 16), boxes(2, 9) * 25
    check(function, *arrays, free=[()] * 3)


def test_deform_conv_transpose():
    def function(x, offsets, mask):
        options = {"strides": 2, "padding": ((1, 0), (0, 2)), "feature_group_count": 2}
        kernel, bias = normal(3, 2, 3, 4), normal(6)
        return jax_dcn.deform_conv_transpose(
            x, kernel, offsets, mask, output_shape=(7, 6), bias=bias, **options
        )

    check(function, normal(3, 3, 4, 4), normal(3, 3, 4, 3, 6, 2), normal(3, 3, 4, 3, 6))


def test_torchvision_deform_conv2d():
    def function(x, offset, mask):
        return compat.torchvision_deform_conv2d(x, offset, normal(6, 2, 3, 2), mask=mask)

    check(function, normal(3, 4, 5, 4), normal(3, 24, 3, 3), normal(3, 12, 3, 3))


@pytest.mark.parametrize("stand_in", ["torch_grid_sample", "onnx_grid_sample"])
@pytest.mark.parametrize(
    ("mode", "padding", "aligned"),
    [("linear", "zeros", 0), ("nearest", "border", 1), ("cubic", "reflection", 0)],
)
def test_grid_sample(stand_in, mode, padding, aligned):
    if stand_in == "torch_grid_sample":
        mode, aligned = mode if mode == "nearest" else f"bi{mode}", bool(aligned)
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    function = functools.partial(getattr(compat, stand_in), **options)
    check(function, normal(3, 2, 5, 4), normal(3, 3, 6, 2))


def test_mmcv_attention():
    def function(value, *fields):
        return compat.mmcv_multi_scale_deformable_attention(value, ((4, 3), (2, 2)), *fields)

    points = normal(3, 5, 2, 2, 3, 2, scale=0.3) + 0.5
    check(function, normal(3, 16, 2, 4), points, normal(3, 5, 2, 2, 3))


@pytest.mark.parametrize("ratio", [2, -1])
def test_torchvision_roi_align_with_a_free_number_of_boxes(ratio):
    rows = np.concatenate([np.float32([[2], [0], [1], [2]]), boxes(4)], 1)
    function = functools.partial(compat.torchvision_roi_align, output_size=2, sampling_ratio=ratio)
    check(function, normal(3, 4, 6, 7), rows, free=[("B",), ("R",)])
