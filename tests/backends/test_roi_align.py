"""RoIAlign on every implementation: fixed and adaptive, on one map and on a pyramid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dcn import roi_align
from jax_dcn.compat import torchvision_roi_align
from tests import region_oracle
from tests.backends.test_reproducible import distinct_gradients
from tests.cases import Boxes, assert_close, assert_trees_close, thorough
from tests.regions import ADAPTIVE, FIXED, assert_matches_differences, roi_operands, train

pytestmark = pytest.mark.usefixtures("implementation")

BOTH = pytest.mark.parametrize("align", [thorough(FIXED), ADAPTIVE], ids=["fixed", "adaptive"])


def oracle_of(align):
    return functools.partial(region_oracle.roi_align, **align.keywords)


@pytest.mark.parametrize(
    "case",
    [
        Boxes(ratio=None, space=(9, 14), dtype="float32", channels=88, workspace_bytes=30_000),
        thorough(Boxes(ratio=None, indexed=True, channels=3, dtype="float32", batch=5)),
        thorough(Boxes(ratio=None, space=(60,), taps=(2,), moved=False, aligned=False)),
        thorough(Boxes(ratio=None, space=(5, 1, 7), taps=(2, 1, 2), workspace_bytes=1)),
        thorough(Boxes(ratio=3, space=(3, 4, 2), taps=(1, 2, 2), moved=False, reproducible=True)),
        thorough(Boxes(ratio=None, dtype="bfloat16", field_dtype="float32", channels=16)),
        thorough(Boxes(dtype="float16", channels=5)),
        thorough(Boxes(dtype="bfloat16", space=(40, 30), count=1)),
        thorough(Boxes(dtype="float32", field_dtype="float64", ratio=None)),
        thorough(Boxes(dtype="float32", ratio=None, count=60, channels=130, moved=False)),
    ],
    ids=str,
)
def test_results_and_gradients(case):
    case.check()


@pytest.mark.thorough
@BOTH
def test_gradients_match_finite_differences(align):
    operands = roi_operands()
    _, gradients, cotangent = train(align, operands)
    assert_matches_differences(oracle_of(align), operands, cotangent, gradients)


@pytest.mark.parametrize("ratio", [None, 7])
def test_a_sample_exactly_on_the_edge_counts(ratio):
    """Whole boxes put samples at -1 and at the size, where one rounding too many drops them."""
    boxes = np.float32([[(low, high) for low in range(-13, 7) for high in range(low + 1, 27)]])
    row = np.float32([[[1], [2], [4], [3], [6], [5]]])
    options = {"output_size": (1,), "sampling_ratio": ratio}
    lowered = jax.jit(functools.partial(roi_align, **options)).lower(row, boxes)
    found = lowered.compile({"xla_backend_optimization_level": 3})(row, boxes)
    assert_close(found, region_oracle.roi_align(row, boxes, **options))


def test_a_side_that_the_bins_divide_takes_no_further_sample():
    sides = np.arange(1, 40) * 7
    row, boxes = np.tile([0, 3, 0], 100), np.stack([0 * sides, sides], 1)
    row, boxes = np.float32(row[:, None]), np.float32(boxes)
    align = functools.partial(roi_align, output_size=7, sampling_ratio=None)
    # With the optimisations, which are what would multiply by a reciprocal.
    program = jax.jit(align).lower(row, boxes).compile({"xla_backend_optimization_level": 3})
    assert_close(program(row, boxes), np.stack([row[:n].reshape(7, -1, 1).mean(1) for n in sides]))


@BOTH
def test_a_nan_pixel_reaches_its_own_channel_of_the_bins_that_read_it(align):
    x, boxes, offsets = roi_operands()
    x[:, 0, 0, 1] = x[0, 2, 3, 2] = np.nan
    boxes[0, 0] = (-40, -40, -20, -20)  # Its samples would be clamped onto the first pixel.
    expected = oracle_of(align)(x, boxes, offsets)
    assert 0 < np.isnan(expected).mean() < 1 / 3
    assert_close(train(align, (x, boxes, offsets))[0], expected)


@BOTH
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize(("operand", "at"), [(1, (0, 1)), (2, (0, 1, 1, 2))], ids=["box", "bin"])
def test_a_bad_coordinate_reaches_its_own_result_only(align, value, operand, at):
    operands = roi_operands()
    expected = oracle_of(align)(*operands)
    expected[at] = np.nan if np.isnan(value) else 0
    operands[operand][at][1] = value
    result, gradients, _ = train(align, operands)
    assert_close(result, expected)
    assert np.isfinite(gradients[0]).all()
    for gradient in gradients[1:]:
        assert np.isfinite(np.delete(gradient, 1, axis=1)).all()
        assert np.isnan(value) or np.isfinite(gradient).all()


def test_a_huge_box_costs_no_more_than_its_image():
    """Its 10^16 samples lie on pixel centres, and 8 x 9 of them are within a pixel of the map."""
    x, boxes, offsets = roi_operands()
    boxes[:], offsets[:] = (-1e7, -1e7, 2e8 - 1e7, 3e8 - 1e7), 0
    expected = np.zeros((2, 3, 2, 3, 3))
    extended = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    expected[:, :, 0, 0] = extended.sum((1, 2))[:, None] / 1e16
    assert_close(train(ADAPTIVE, (x, boxes, offsets))[0], expected)


@BOTH
def test_boxes_of_no_size_or_turned_inside_out(align):
    x, boxes, offsets = roi_operands()
    boxes[0] = [(2.2, 3.1, 2.2, 3.1), (4.3, 1.2, 1.1, 5.4), (5.3, 6.1, 0.4, 0.2)]
    assert_close(train(align, (x, boxes, offsets))[0], oracle_of(align)(x, boxes, offsets))


@pytest.mark.parametrize("ratio", [thorough(2), pytest.param(None, marks=pytest.mark.slow)])
def test_a_pyramid_pools_each_box_from_its_own_map(ratio):
    maps = [roi_operands(space=space)[0] for space in ((12, 14), (6, 7), (1, 2))]
    _, boxes, offsets = roi_operands(space=(12, 14), count=4)
    levels, scales = np.array([[0, 2, 3, 2], [-1, 0, 0, 2**32]]), (1, 0.5, 0.125)
    options = {"output_size": (2, 3), "sampling_ratio": ratio, "aligned": True}

    def pool(boxes, offsets, *maps):
        return roi_align(maps, boxes, offsets, levels=levels, spatial_scale=scales, **options)

    result, gradients, cotangent = train(pool, (boxes, offsets, *maps))
    expected, slopes = np.full(result.shape, np.nan), [0, 0]
    for level, (x, scale) in enumerate(zip(maps, scales, strict=True)):
        own, arrays = levels == level, (x, boxes * scale, offsets)
        expected[own] = region_oracle.roi_align(*arrays, **options)[own]
        share = np.asarray(cotangent) * own[..., None, None, None]
        found = region_oracle.roi_gradients(share, *arrays, **options)
        assert_close(gradients[2 + level], found["x"])
        slopes = [slopes[0] + found["boxes"] * scale, slopes[1] + found["offsets"]]
    assert_close(result, expected)
    assert_trees_close(list(gradients[:2]), slopes)


@pytest.mark.thorough
@pytest.mark.parametrize("ratio", [2, 0])
def test_an_index_reads_its_own_image_or_gives_nan(ratio):
    x = np.stack([np.ones((1, 3, 3)), np.full((1, 3, 3), np.nan), np.full((1, 3, 3), 2)])
    rows = np.array([[image, 0, 0, 3, 3] for image in (0, 2, 1, 3, -1, np.nan, np.inf)])
    found = jax.jit(lambda x, rows: torchvision_roi_align(x, rows, 1, 1.0, ratio))(x, rows)
    assert_close(found.ravel(), [1, 2, *[np.nan] * 5])


@pytest.mark.thorough
def test_the_same_bits_in_every_order(implementation):
    case = Boxes(ratio=None, count=40, dtype="float32", reproducible=True)
    case.check()
    assert distinct_gradients(case, implementation) == 1


@pytest.mark.parametrize("workspace", [thorough(None), thorough(4000)])
def test_thousands_of_half_gradients_add_up_on_one_pixel(workspace):
    boxes = np.tile(np.float32([1.5, 1.5]), (4096, 1))

    def total(x):
        return roi_align(x, boxes, output_size=1, workspace_bytes=workspace).astype(float).sum()

    gradient = jax.jit(jax.grad(total))(jnp.ones((3, 1), jnp.bfloat16))
    assert gradient.ravel().tolist() == [0, 4096, 0]
