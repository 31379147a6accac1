"""RoIAlign, fixed and adaptive, and its two stand-ins."""

import functools
import json
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dcn import roi_align
from jax_dcn.compat import (
    mmcv_deform_roi_pool,
    torchvision_multi_scale_roi_align,
    torchvision_roi_align,
)
from tests import region_oracle
from tests.cases import assert_close, assert_trees_close, thorough
from tests.native import ROOT
from tests.regions import (
    ADAPTIVE,
    FIXED,
    assert_matches_differences,
    roi_operands,
    train,
)

RECORDED = np.load(ROOT / "tests/data/vectors/roi_align.npz")
BOTH = pytest.mark.parametrize("align", [FIXED, ADAPTIVE], ids=["fixed", "adaptive"])
RATIOS = pytest.mark.parametrize("ratio", [2, None])


def oracle_of(align):
    return functools.partial(region_oracle.roi_align, **align.keywords)


def by_image(x, boxes, output_size, sampling_ratio, **attrs):
    """Our operator on a recorded case, whose boxes alternate between two images."""
    boxes = boxes[:, [2, 1, 4, 3]].reshape(-1, 2, 4).swapaxes(0, 1)
    attrs |= {"output_size": output_size, "sampling_ratio": max(sampling_ratio, 0) or None}
    result = roi_align(jnp.moveaxis(x, 1, -1), boxes, **attrs)
    return jnp.moveaxis(jax.lax.collapse(result.swapaxes(0, 1), 0, 2), -1, 1)


@pytest.mark.parametrize("function", [torchvision_roi_align, thorough(by_image)])
@pytest.mark.parametrize(
    "case", ["fixed", "adaptive", thorough("fixed_unaligned"), thorough("adaptive_aligned")]
)
def test_recorded_torchvision_results(case, function):
    attrs = json.loads(str(RECORDED[f"{case}/attrs"]))

    @jax.jit
    def run(x, boxes, cotangent):
        result, pull = jax.vjp(lambda x: function(x, boxes, **attrs), x)
        return result, *pull(cotangent)

    found = run(*(RECORDED[f"{case}/{key}"] for key in ("in/input", "in/boxes", "cotangent")))
    assert_trees_close(found, tuple(RECORDED[f"{case}/out/{k}"] for k in ("output", "grad_input")))


@pytest.mark.thorough
@BOTH
def test_batch_axes_may_be_absent_or_shared(align):
    x, boxes, offsets = roi_operands()
    expected = oracle_of(align)(x, boxes[[0, 0]], offsets[[1, 1]])
    assert_close(jax.jit(align)(x[None], boxes[None, :1], offsets[None, 1:]), expected[None])
    assert_close(jax.jit(align)(x[0], boxes[0], offsets[1]), expected[0])


@pytest.mark.thorough
@BOTH
@pytest.mark.parametrize("shape", [{"count": 0}, {"batch": 0}, {"space": (0, 4)}], ids=str)
def test_nothing_to_pool(align, shape):
    operands = roi_operands(**shape)
    result, gradients, _ = train(align, operands)
    assert result.shape == (*operands[2].shape[:-1], 3)
    assert [g.shape for g in gradients] == [array.shape for array in operands]
    assert not any(array.any() for array in (result, *gradients))


@pytest.mark.thorough
@RATIOS
def test_half_boxes_keep_their_place_on_a_long_row(ratio):
    x = np.random.default_rng(0).normal(size=(1, 2000, 1)).astype(np.float32)
    boxes = np.float16([[[1901, 1910]]])
    options = {"output_size": (4,), "sampling_ratio": ratio, "aligned": True}
    found = jax.jit(functools.partial(roi_align, **options))(x.astype(float), boxes)
    assert_close(found, region_oracle.roi_align(x, boxes, **options))


@pytest.mark.thorough
@pytest.mark.parametrize("ratio", [2, 0])
def test_the_last_of_2000_boxes_and_images_is_as_accurate_as_the_first(ratio):
    x = np.random.default_rng(0).normal(size=(1, 1, 5, 4)).astype(np.float32).repeat(2000, 0)
    rows = np.float32([[image, 0.3, 0.7, 3.1, 4.2] for image in range(2000)])
    found = jax.jit(lambda x, rows: torchvision_roi_align(x, rows, 1, 1.0, ratio))(x, rows)
    assert_close(found, np.broadcast_to(found[0], found.shape), 1e-6)


@pytest.mark.parametrize("ratio", [2, thorough(0)])
def test_mmcv_moves_bins_by_gamma_times_the_box(ratio):
    x, boxes, offsets = roi_operands()
    index = np.repeat([0.0, 1.0], 3)[:, None]
    operands = [
        np.moveaxis(x, -1, 1),
        boxes.reshape(6, 4)[:, [1, 0, 3, 2]],
        np.moveaxis(offsets.reshape(6, 2, 3, 2)[..., ::-1], -1, 1) * 5,
    ]

    def pool(x, boxes, offset):
        return mmcv_deform_roi_pool(x, jnp.hstack([index, boxes]), offset, (2, 3), 1.0, ratio, 0.2)

    def oracle(x, boxes, offset):
        moves = np.stack([offset[:, 1], offset[:, 0]], -1).reshape(2, 3, 2, 3, 2) / 5
        arrays = np.moveaxis(x, 1, -1), boxes[:, [1, 0, 3, 2]].reshape(2, 3, 4), moves
        found = region_oracle.roi_align(*arrays, output_size=(2, 3), sampling_ratio=ratio)
        return np.moveaxis(found.reshape(6, 2, 3, 3), -1, 1)

    result, gradients, cotangent = train(pool, operands)
    assert_close(result, oracle(*operands))
    assert_matches_differences(oracle, operands, cotangent, gradients)


@pytest.mark.thorough
def test_other_spellings_of_the_boxes_and_of_no_offset():
    x, rows = RECORDED["fixed/in/input"], RECORDED["fixed/in/boxes"]
    expected, listed = RECORDED["fixed/out/output"], [rows[:6:2, 1:], rows[1::2, 1:]]
    found = jax.jit(lambda x, boxes: torchvision_roi_align(x, boxes, (2, 3), 1, 2, True))(x, listed)
    assert_close(found, np.concatenate([expected[:6:2], expected[1::2]]))
    pool = jax.jit(lambda offset: mmcv_deform_roi_pool(x, rows, offset, (2, 3), 1, 2))
    for offset in (None, np.zeros(0)):
        assert_close(pool(offset), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["pyramid", "strides_32_32", "strides_4_8_16_16", "strides_4_4_16", "p3_to_p7"]
)
def test_recorded_results_of_multi_scale_roi_align(case):
    attrs = json.loads(str(RECORDED[f"{case}/attrs"]))
    maps = {name: RECORDED[f"{case}/in/x_{name}"] for name in (*attrs["featmap_names"], "pool")}

    @jax.jit
    def run(maps, boxes, cotangent):
        pool = functools.partial(torchvision_multi_scale_roi_align, boxes=list(boxes), **attrs)
        result, pull = jax.vjp(pool, maps)
        return result, *pull(cotangent)

    result, gradients = run(maps, RECORDED[f"{case}/in/boxes"], RECORDED[f"{case}/cotangent"])
    assert_close(result, RECORDED[f"{case}/out/output"])
    for name in attrs["featmap_names"]:
        assert_close(gradients[name], RECORDED[f"{case}/out/grad_x_{name}"])


def test_maps_of_one_size_keep_their_order_under_jit_or_are_refused():
    maps = {"res5": np.ones((1, 1, 2, 2)), "extra": np.zeros((1, 1, 2, 2))}
    options = {"featmap_names": list(maps), "output_size": 1, "sampling_ratio": 1}
    boxes = [np.array([[0.0, 0, 32, 32]])]
    pool = jax.jit(lambda x: torchvision_multi_scale_roi_align(x, boxes, [(64, 64)], **options))
    assert pool(OrderedDict(maps)).item() == 1
    with pytest.raises(ValueError, match="pass an OrderedDict"):
        pool(maps)


def test_a_pyramid_of_one_map_is_that_map():
    x, boxes, _ = roi_operands()
    assert_close(FIXED([x], boxes, spatial_scale=[1.0]), oracle_of(FIXED)(x, boxes))


def multi_scale(*heights, image_shapes=((64, 64),)):
    maps = {str(height): np.zeros((1, 3, height, 4)) for height in heights}
    options = {"featmap_names": ["16", "4"], "output_size": 2, "sampling_ratio": 2}
    return torchvision_multi_scale_roi_align(maps, [ROWS[:, 1:]], image_shapes, **options)


X, BOXES, OFFSETS = roi_operands()
NCHW, ROWS = np.zeros((2, 3, 6, 7)), np.zeros((4, 5))
MISTAKES = {
    r"\(4, 5\).*torchvision_roi_align": lambda: FIXED(X, ROWS),
    r"boxes has shape \(3, 4\).*batch shape \(2,\)": lambda: FIXED(X, BOXES[0]),
    r"boxes has shape \(4,\)": lambda: FIXED(X[0], BOXES[0, 0]),
    "boxes has dtype int": lambda: FIXED(X, BOXES.astype(int)),
    r"offsets has shape \(2, 2, 2, 3, 2\).*\(2, 3, 2, 3, 2\)": lambda: FIXED(
        X, BOXES, OFFSETS[:, :2]
    ),
    "mmcv_deform_roi_pool": lambda: FIXED(X, BOXES, np.moveaxis(OFFSETS, -1, 2)),
    r"output_size is \(2,\).*2 spatial": lambda: FIXED(X, BOXES, output_size=(2,)),
    "output_size has the value 0": lambda: FIXED(X, BOXES, output_size=0),
    "None for adaptive": lambda: FIXED(X, BOXES, sampling_ratio=-1),
    "spatial_scale is nan": lambda: FIXED(X, BOXES, spatial_scale=np.nan),
    "multiply the boxes": lambda: FIXED(X, BOXES, spatial_scale=np.ones(2)),
    "aligned is 'no'": lambda: FIXED(X, BOXES, aligned="no"),
    "implementation is 'x'": lambda: ADAPTIVE(X, BOXES, implementation="x"),
    r"input has shape \(3, 6, 7\)": lambda: torchvision_roi_align(NCHW[0], ROWS, 2),
    r"boxes has shape \(4, 4\)": lambda: torchvision_roi_align(NCHW, ROWS[:, 1:], 2),
    "each of the 2 images": lambda: torchvision_roi_align(NCHW, [ROWS[:, 1:]] * 3, 2),
    r"rois has shape \(5,\)": lambda: mmcv_deform_roi_pool(NCHW, ROWS[0], None, 2),
    r"offset has shape.*\(4, 2, 3, 3\)": lambda: mmcv_deform_roi_pool(NCHW, ROWS, NCHW, 3),
    r"strides \[4, 16\].*twice": lambda: multi_scale(16, 8, 4),
    r"image_shapes is \(128, 128\).*each image": lambda: multi_scale(16, image_shapes=(128, 128)),
    r"image_shapes is \[\]": lambda: multi_scale(16, image_shapes=[]),
    r"image_shapes is \[\(3, 64, 64\)\]": lambda: multi_scale(16, image_shapes=[(3, 64, 64)]),
    "some of featmap_names": lambda: multi_scale(8),
    "same batch, channels and dtype": lambda: FIXED([X, X[..., :2]], BOXES, spatial_scale=(1, 1)),
    "each of the 2 maps": lambda: FIXED([X, X], BOXES),
    "levels must name": lambda: FIXED([X, X], BOXES, spatial_scale=(1, 1)),
    "levels has dtype float": lambda: FIXED(X, BOXES, levels=np.zeros((2, 3))),
    r"levels has shape \(3,\)": lambda: FIXED(X, BOXES, levels=np.zeros(3, int)),
    r"too large: one example.*bins": lambda: jax.eval_shape(
        lambda: roi_align(X[0], jnp.zeros((2**26, 4)), output_size=7)
    ),
    "gamma is None": lambda: mmcv_deform_roi_pool(NCHW, ROWS, None, 3, gamma=None),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_messages(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
