"""The DCNv3 and DCNv4 blocks, against a PyTorch reference built on `grid_sample`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_dcn import linen
from jax_dcn import nnx as layers
from tests.layer_helpers import assert_close, built, normal, params_of, recorded, run, shapes_of

CASES = {
    "v3_plain": {"offset_scale": 1.0},
    "v3_full": {"offset_scale": 2.0, "kernel_size": (3, 5), "kernel_dilation": (2, 1)},
    "v4_plain": {"offset_scale": 1.0},
    "v4_full": {"offset_scale": 0.5, "kernel_size": (5, 3), "kernel_dilation": (1, 2)},
    "v4_bare": {"offset_scale": 1.5, "kernel_size": (2, 3), "kernel_dilation": (3, 1)},
}
BLOCKS = ["DCNv3", "DCNv4"]


@pytest.mark.parametrize("case", CASES)
def test_an_original_checkpoint_gives_the_reference_output(case):
    state, (x,), expected = recorded(case)
    name, options = f"DCN{case[:2]}", {"param_dtype": jnp.float64, **CASES[case]}
    twin, params = getattr(linen, name).from_torch(state, "dcn", **options)
    assert_close(jax.jit(twin.apply)({"params": params}, x), expected)
    if case.endswith("full"):
        load = getattr(layers, name).from_torch
        assert_close(jax.jit(lambda x: load(state, "dcn", **options)(x))(x), expected)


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


@pytest.mark.parametrize(("name", "size"), [("DCNv3", (3,)), ("DCNv4", (3, 1, 3))])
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
        ({"features": 8}, "channels-first"),
    ],
)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_wrong_argument_is_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(
            built(lambda rngs: getattr(layers, name)(**{"features": 4, **options}, rngs=rngs)),
            normal(1, 8, 5, 4),
        )


@pytest.mark.parametrize(
    ("name", "case", "edits", "options", "message"),
    [
        ("DCNv3", "v4_plain", {}, {}, "fit the other"),
        ("DCNv4", "v3_plain", {}, {}, "fit the other"),
        ("DCNv4", "v4_plain", {"value_proj.weight": None}, {}, "lacks.*value_proj.weight"),
        ("DCNv3", "v3_plain", {"dw_conv.1.0.running_mean": np.zeros(6)}, {}, "batch norm"),
        ("DCNv3", "v3_plain", {"offset.weight": np.zeros((36, 5))}, {}, "offset has the shapes"),
        ("DCNv3", "v3_plain", {}, {"kernel_size": (5, 5)}, "mask has 18 outputs"),
        ("DCNv3", "v3_plain", {}, {"remove_center": True}, "would fit"),
    ],
)
def test_a_wrong_checkpoint_is_named(name, case, edits, options, message):
    state = recorded(case)[0] | {f"dcn.{key}": value for key, value in edits.items()}
    state = {key: value for key, value in state.items() if value is not None}
    with pytest.raises(ValueError, match=message):
        getattr(linen, name).from_torch(state, "dcn", **CASES[case], **options)
