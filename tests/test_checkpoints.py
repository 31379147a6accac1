"""`from_torch` and `to_torch`, against results recorded from torchvision."""

import jax
import numpy as np
import pytest

from jax_dcn import linen, nnx
from tests.layer_helpers import assert_close, built, normal, params_of, recorded, run

CASES = {
    "mmcv_v1": {"style": "mmcv", "padding": 1, "strides": 2},
    "mmcv_v2": {"style": "mmcv", "padding": (2, 1), "kernel_dilation": (2, 1)},
    "mmcv_old": {"style": "mmcv", "padding": 1},
    "edvr": {"style": "mmcv", "padding": 1},
    "detectron2": {"style": "detectron2", "padding": 1, "strides": 2},
    "dcnv2": {"style": "dcnv2", "padding": 1},
    **{f"birefnet{size}": {"style": "birefnet", "padding": size // 2} for size in (1, 3, 7)},
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_torchvisions_output_and_is_written_back(case):
    state, inputs, expected = recorded(case)
    style = CASES[case]["style"]
    twin, params = linen.DeformConv.from_torch(state, "conv.", **CASES[case])
    assert_close(jax.jit(twin.apply)({"params": params}, *inputs), expected)
    assert twin.border == ("zeros" if style == "birefnet" else "open")
    written = twin.to_torch(params, "conv", style="detectron2" if case == "mmcv_old" else style)
    np.testing.assert_equal(written, state)
    assert all(array.flags.c_contiguous for array in written.values())


@pytest.mark.parametrize("case", ["mmcv_v1", "edvr", "birefnet3"])
def test_nnx_loads_and_writes_the_same(case):
    state, inputs, expected = recorded(case)
    layer = nnx.DeformConv.from_torch(state, "conv", **CASES[case])
    assert_close(run(layer, *inputs), expected)
    np.testing.assert_equal(layer.to_torch("conv", style=CASES[case]["style"]), state)


@pytest.mark.parametrize(("modulation", "style"), [("2sigmoid", "dcnv2"), ("sigmoid", "birefnet")])
def test_the_kernel_absorbs_the_other_sigmoid(modulation, style):
    options = {"modulation": modulation, "offset_groups": 2}
    layer = built(lambda rngs: nnx.DeformConv(4, 2, (3,), **options, rngs=rngs))
    twin, params = linen.DeformConv.from_torch(layer.to_torch(style=style), style=style, padding=1)
    x = normal(5, 4)
    assert_close(jax.jit(twin.apply)({"params": params}, x), run(layer, x))


def test_a_context_of_another_width_needs_the_feature_groups():
    layer = built(lambda rngs: nnx.DeformConv(4, 2, (3, 3), context_features=3, rngs=rngs))
    state = layer.to_torch(style="mmcv")
    with pytest.raises(ValueError, match="pass feature_group_count"):
        nnx.DeformConv.from_torch(state, style="mmcv", padding=1)
    loaded = nnx.DeformConv.from_torch(state, style="mmcv", padding=1, feature_group_count=1)
    assert (loaded.in_features, loaded.context_features) == (4, 3)


def test_shapes_that_fit_both_versions_need_the_offset_groups():
    state = {
        "weight": np.zeros((6, 6, 3, 3)),
        "conv_offset.weight": np.zeros((54, 6, 3, 3)),
        "conv_offset.bias": np.zeros(54),
    }
    with pytest.raises(ValueError, match="Pass offset_groups"):
        linen.DeformConv.from_torch(state, style="mmcv", padding=1)
    for groups, modulation in ((2, "sigmoid"), (3, None)):
        layer, _ = linen.DeformConv.from_torch(state, style="mmcv", padding=1, offset_groups=groups)
        assert layer.modulation == modulation


def renamed(state):
    return {name.replace("conv_offset", "conv_offset_mask"): state[name] for name in state}


def without(name):
    return lambda state: {key: state[key] for key in state if key != name}


def changed(name, change):
    return lambda state: {**state, name: change(state[name])}


@pytest.mark.parametrize(
    ("case", "edit", "options", "message"),
    [
        ("dcnv2", dict, {"style": "mmcv"}, r"conv\.conv_offset\.weight.*fit style 'dcnv2'"),
        ("dcnv2", dict, {"style": "caffe"}, "style is 'caffe'"),
        ("dcnv2", dict, {"prefix": "head"}, "Check prefix='head'"),
        ("dcnv2", dict, {"kernel_dilation": 2}, "does not dilate"),
        ("dcnv2", dict, {"offset_groups": 4}, "would fit.*'offset_groups': 2"),
        ("dcnv2", dict, {"modulation": "2sigmoid"}, "would fit.*'sigmoid'"),
        ("edvr", without("conv.conv_offset.bias"), {}, r"lacks \['conv.conv_offset.bias'\]"),
        ("mmcv_v1", renamed, {"style": "dcnv2"}, "fits DCNv1"),
        ("edvr", changed("conv.weight", np.transpose), {}, "PyTorch's .out, in"),
        ("edvr", changed("conv.bias", lambda a: a[1:]), {}, "conv.bias has shape"),
        ("birefnet3", changed("conv.offset_conv.weight", lambda a: a[1:]), {}, "2 offset channels"),
    ],
)
def test_a_wrong_checkpoint_is_named(case, edit, options, message):
    with pytest.raises(ValueError, match=message):
        nnx.DeformConv.from_torch(
            edit(recorded(case)[0]), **{"prefix": "conv", **CASES[case], **options}
        )


@pytest.mark.parametrize(
    ("options", "style", "message"),
    [
        ({"modulation": "softmax"}, "mmcv", "modulation is 'softmax'"),
        ({"modulation": None}, "dcnv2", "modulation is None"),
        ({"max_offset": 3}, "mmcv", "max_offset"),
        ({"predictor": abs}, "mmcv", "custom predictor"),
        ({}, "detectron2", "pass a prefix"),
    ],
)
def test_what_a_style_cannot_hold_is_refused(options, style, message):
    layer = built(lambda rngs: nnx.DeformConv(2, 2, (3, 3), **options, rngs=rngs))
    with pytest.raises(ValueError, match=message):
        layer.to_torch(style=style)
    with pytest.raises(ValueError, match=message):
        linen.DeformConv(2, (3, 3), **options).to_torch(params_of(layer), style=style)
