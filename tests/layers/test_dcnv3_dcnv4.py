"""The DCNv3 and DCNv4 blocks, against a PyTorch reference built on `grid_sample`."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_dcn import linen
from jax_dcn import nnx as layers
from tests.cases import thorough
from tests.layer_helpers import (
    assert_close,
    assert_trains,
    built,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    recorded,
    shapes_of,
)

CASES = {
    "v3_plain": {"offset_scale": 1.0},
    "v3_full": {"offset_scale": 2.0, "kernel_size": (3, 5), "kernel_dilation": (2, 1)},
    "v4_plain": {"offset_scale": 1.0},
    "v4_full": {"offset_scale": 0.5, "kernel_size": (5, 3), "kernel_dilation": (1, 2)},
    "v4_bare": {"offset_scale": 1.5, "kernel_size": (2, 3), "kernel_dilation": (3, 1)},
    "v3_batch": {"offset_scale": 1.0, "strides": (2, 1), "padding": (1, 0)},
    "v4_strided": {"offset_scale": 2.0, "strides": (3, 2), "padding": (0, 2)},
}
BLOCKS = ["DCNv3", "DCNv4"]


def loaded(case):
    """The Linen block and its variables."""
    state, block = recorded(case)[0], getattr(linen, f"DCN{case[:2]}")
    twin, params = block.from_torch(state, "dcn", param_dtype=jnp.float64, **CASES[case])
    if case != "v3_batch":
        return twin, {"params": params}
    statistics = block.batch_stats_from_torch(state, "dcn")
    return twin, {"params": params, "batch_stats": jax.tree.map(np.float64, statistics)}


@pytest.mark.parametrize("case", [thorough(case) if "plain" in case else case for case in CASES])
def test_an_original_checkpoint_gives_the_reference_output(case):
    (twin, variables), (_, (x,), expected) = loaded(case), recorded(case)
    assert_close(jax.jit(twin.apply)(variables, x), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_written_back(case):
    (twin, variables), state = loaded(case), recorded(case)[0]
    params = variables.pop("params")
    if case.startswith("v4"):
        unpadded = twin.to_torch(params, "dcn", padded=False)
        again = twin.from_torch(unpadded, "dcn", param_dtype=jnp.float64, **CASES[case])[1]
        np.testing.assert_equal(*jax.device_get((again, params)))
        for name in ("dcn.offset_mask.weight", "dcn.offset_mask.bias"):
            assert len(unpadded[name]) == 6 * (math.prod(twin.kernel_size) - twin.remove_center)
            state[name][len(unpadded[name]) :] = 0
    np.testing.assert_equal(twin.to_torch(params, "dcn", **variables), state)


@pytest.mark.parametrize("case", ["v3_batch", thorough("v3_full"), thorough("v4_full")])
def test_nnx_loads_and_writes_the_same(case):
    (twin, variables), (state, (x,), expected) = loaded(case), recorded(case)

    @jax.jit
    def load_and_run(x):
        block = getattr(layers, f"DCN{case[:2]}")
        layer = block.from_torch(state, "dcn", param_dtype=jnp.float64, **CASES[case])
        return layer, layer(x)

    layer, y = load_and_run(x)
    # NNX keeps a batch norm's statistics in float32.
    assert_close(y, expected, 1e-6 if case == "v3_batch" else 1e-11)
    np.testing.assert_equal(layer.to_torch(), twin.to_torch(**variables))


@pytest.mark.thorough
def test_a_loaded_batch_norm_trains():
    (twin, variables), (state, (x,), _) = loaded("v3_batch"), recorded("v3_batch")
    layer = layers.DCNv3.from_torch(state, "dcn", **CASES["v3_batch"])
    layer.train()
    y, updated = twin.clone(use_running_average=False).apply(variables, x, mutable="batch_stats")
    # NNX keeps a batch norm's statistics in float32, so it runs in that.
    assert_close(layer(x.astype(np.float32)), y, 1e-5)
    # PyTorch's momentum.
    mean = 0.9 * state["dcn.dw_conv.1.0.running_mean"] + 0.1 * layer.dw_conv(x).mean((0, 1, 2))
    assert_close(updated["batch_stats"]["dw_norm"]["mean"], mean)
    assert_close(layer.dw_norm.mean[...], mean, 1e-6)


def test_linen_names_a_missing_tree():
    twin, variables = loaded("v3_batch")
    with pytest.raises(ValueError, match="as batch_stats"):
        twin.to_torch(variables["params"])
    with pytest.raises(ValueError, match=r"params lacks.*variables\['params'\]"):
        twin.to_torch(variables)


# Of the first stage: channels and groups, which double at each of three more; then the depthwise
# kernel's size, and whether there is a gate (v3) or an output bias (v4).
PUBLISHED = {
    "InternImage-T": (64, 4, 3, False),
    "InternImage-S": (80, 5, 3, False),
    "InternImage-B": (112, 7, 3, False),
    "InternImage-L": (160, 10, 3, False),
    "InternImage-XL": (192, 12, 3, False),
    "InternImage-H": (320, 10, 5, True),
    "InternImage-G": (512, 16, 5, True),
    "FlashInternImage-T": (64, 4, None, False),
    "FlashInternImage-S": (80, 5, 3, False),
    "FlashInternImage-B": (112, 7, 3, False),
    "FlashInternImage-L": (160, 10, 3, True),
}


def published_state(model, stage, alignment=8):
    channels, groups, size, extra = PUBLISHED[model]
    channels, groups = channels << stage, groups << stage
    weights = {"output_proj.": (channels, channels)}
    if model.startswith("Flash"):
        weights["value_proj."] = (channels, channels)
        weights["offset_mask."] = (-(-27 * groups // alignment) * alignment, channels)
        weights |= {"offset_mask_dw.": (channels, 1, size, size)} if size else {}
    else:
        weights |= {"input_proj.": (channels, channels), "dw_conv.1.1.": (channels,)}
        weights |= {"offset.": (18 * groups, channels), "mask.": (9 * groups, channels)}
        weights["dw_conv.0."] = (channels, 1, size, size)
        weights |= {"center_feature_scale_proj_": (groups, channels)} if extra else {}
    shapes = {stem + "weight": shape for stem, shape in weights.items()}
    shapes |= {stem + "bias": shape[:1] for stem, shape in weights.items()}
    if model.startswith("Flash") and not extra:
        del shapes["output_proj.bias"]
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


@pytest.mark.parametrize("stage", [0, 1, thorough(2), thorough(3)])
@pytest.mark.parametrize("model", PUBLISHED)
def test_every_stage_of_the_published_models_loads(model, stage):
    channels, groups, size, _ = PUBLISHED[model]
    block = linen.DCNv4 if model.startswith("Flash") else linen.DCNv3
    for alignment in (1, 8) if block is linen.DCNv4 else (8,):
        state = published_state(model, stage, alignment)

        def check(state=state):
            twin, _ = block.from_torch(state, offset_scale=1.0)
            assert (twin.features, twin.offset_groups) == (channels << stage, groups << stage)
            assert (twin.remove_center, twin.dw_kernel_size) == (False, size and (size, size))

        jax.eval_shape(check)


def test_the_caller_can_choose_an_unusual_group_width():
    state = published_state("FlashInternImage-B", 0)
    twin, _ = linen.DCNv4.from_torch(state, offset_scale=1.0, remove_center=True)
    assert twin.offset_groups == 8


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_trains(implementation, name):
    options = {"offset_groups": 1, "offset_scale": 1.5, "remove_center": True, "param_dtype": float}
    assert_trains(lambda rngs: getattr(layers, name)(3, (3,), **options, rngs=rngs), normal(4, 3))


@pytest.mark.only("ffi")
@pytest.mark.parametrize(
    ("name", "remove_center"),
    [("DCNv3", True), ("DCNv4", False), thorough("DCNv3", False), thorough("DCNv4", True)],
)
def test_the_offsets_are_put_in_order_without_a_gather(implementation, name, remove_center):
    block = getattr(linen, name)(4, offset_groups=2, offset_scale=2.0, remove_center=remove_center)
    x = normal(1, 7, 11, 4, dtype=np.float32)
    variables = jax.eval_shape(block.init, jax.random.key(0), x)
    step = jax.jit(jax.grad(lambda *inputs: (block.apply(*inputs) ** 2).sum(), (0, 1)))
    program = step.lower(variables, x).compile().as_text()
    kinds = set(re.findall(r"= \w+\[[\d,]+\]\S* ([\w-]+)\(", program))
    assert "add" in kinds
    assert not kinds & {"gather", "scatter"}


def dense(name, outputs):
    return {f"{name}/kernel": (6, outputs), f"{name}/bias": (outputs,)}


def depthwise(name):
    return {f"{name}/kernel": (5, 5, 1, 6), f"{name}/bias": (6,)}


TREES = {
    "DCNv3": {"dw_norm/scale": (6,), "dw_norm/bias": (6,)}
    | depthwise("dw_conv")
    | dense("input_proj", 6)
    | dense("offset", 36)
    | dense("mask", 18),
    "DCNv4": depthwise("offset_mask_dw") | dense("value_proj", 6) | dense("offset_mask", 54),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_parameter_tree_is_a_stored_format(name):
    options = {"offset_groups": 2, "center_feature_scale": True, "dw_kernel_size": (5, 5)}
    expected = TREES[name] | dense("center_gate", 2) | dense("output_proj", 6)
    layer = built(lambda rngs: getattr(layers, name)(6, **options, rngs=rngs))
    assert shapes_of(params_of(layer)) == expected
    twin = getattr(linen, name)(6, **options)
    variables = jax.eval_shape(twin.init, jax.random.key(0), normal(4, 4, 6))
    assert shapes_of(variables["params"]) == expected


def test_a_new_dcnv3_is_a_box_filter_between_its_projections():
    block = linen.DCNv3(2, (3,), offset_groups=1, kernel_init=lambda _, shape, dtype: jnp.eye(2))
    x = normal(5, 2)
    y, _ = jax.jit(block.init_with_output)(jax.random.key(0), x)
    padded = np.pad(x, ((1, 1), (0, 0)))
    assert_close(y, (padded[:-2] + padded[1:-1] + padded[2:]) / 3)


@pytest.mark.parametrize(("name", "size"), [thorough("DCNv3", (3,)), ("DCNv4", (3, 1, 1))])
def test_every_parameter_trains_in_bfloat16(name, size):
    options = {"remove_center": True, "center_feature_scale": True, "dtype": jnp.bfloat16}
    layer = built(lambda rngs: getattr(layers, name)(4, size, **options, rngs=rngs))
    x = normal(2, 1, *[3] * len(size), 4, dtype=np.float32)

    def loss(layer):
        y = nnx.remat(lambda layer: layer(x))(layer)
        assert (y.shape, y.dtype) == (x.shape, jnp.bfloat16)
        return (y.astype(jnp.float32) ** 2).sum()

    for gradient in jax.tree.leaves(nnx.jit(nnx.grad(loss))(layer)):
        assert gradient.dtype == jnp.float32
        assert 0 < np.abs(gradient).max() < np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 3}, "Pass a tuple"),
        ({"dw_kernel_size": 3}, "dw_kernel_size is 3"),
        ({"offset_groups": 3}, "offset_groups is 3"),
        ({"kernel_size": (3, 2), "remove_center": True}, "middle tap"),
        ({"offset_scale": np.nan}, "offset_scale is nan"),
        ({"offset_scale": True}, "offset_scale is True"),
        ({"strides": 0}, "strides has the value 0"),
        ({"padding": "CAUSAL"}, "padding is 'CAUSAL'"),
        ({"border": "x"}, "border is 'x'"),
    ],
)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_wrong_argument_is_named_at_construction(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        built(lambda rngs: getattr(layers, name)(4, **options, rngs=rngs))
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(linen, name)(4, **options)


@pytest.mark.parametrize("name", BLOCKS)
def test_wrong_channels_are_named(name):
    with pytest.raises(ValueError, match="channels-first"):
        built(lambda rngs: getattr(layers, name)(8, rngs=rngs))(normal(1, 8, 5, 4))


@pytest.mark.parametrize(
    ("name", "case", "edits", "options", "message"),
    [
        ("DCNv3", "v4_plain", {}, {}, "fit the other"),
        ("DCNv4", "v3_plain", {}, {}, "fit the other"),
        ("DCNv4", "v4_plain", {"value_proj.weight": None}, {}, "lacks.*value_proj.weight"),
        ("DCNv3", "v3_batch", {"dw_conv.1.0.running_var": None}, {}, "lacks.*running_var"),
        ("DCNv3", "v3_batch", {"dw_conv.1.0.running_var": np.ones(1)}, {}, "running_var has shape"),
        (
            "DCNv3",
            "v3_plain",
            {"offset.weight": np.zeros((36, 5))},
            {},
            r"offset.weight has shape \(36, 5\)",
        ),
        ("DCNv3", "v3_plain", {}, {"kernel_size": (5, 5)}, "mask has 18 outputs"),
        ("DCNv3", "v3_plain", {}, {"remove_center": True}, "would fit"),
    ],
)
def test_a_wrong_checkpoint_is_named(name, case, edits, options, message):
    state = recorded(case)[0] | {f"dcn.{key}": value for key, value in edits.items()}
    state = {key: value for key, value in state.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        getattr(linen, name).from_torch(state, "dcn", **CASES[case], **options)
