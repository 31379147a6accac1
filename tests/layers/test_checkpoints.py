"""`from_torch` and `to_torch`, against results recorded from torchvision."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from jax_dcn import linen, nnx
from tests.cases import thorough
from tests.layer_helpers import (
    assert_close,
    built,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    recorded,
)

CASES = {
    "mmcv_v1": {"style": "mmcv", "padding": 1, "strides": 2},
    "mmcv_v2": {"style": "mmcv", "padding": (2, 1), "kernel_dilation": (2, 1)},
    "mmcv_old": {"style": "mmcv", "padding": 1},
    "edvr": {"style": "mmcv", "padding": 1},
    "detectron2": {"style": "detectron2", "padding": 1, "strides": 2},
    "dcnv2": {"style": "dcnv2", "padding": 1},
    **{f"birefnet{size}": {"style": "birefnet", "padding": size // 2} for size in (1, 3, 7)},
    "aliked": {"style": "aliked", "padding": 1},
    "aliked_masked": {"style": "aliked", "padding": 1},
    "basicvsr++": {"style": "basicvsr++", "padding": 1},
}
REPEATS = ("mmcv_old", "dcnv2", "birefnet1", "birefnet7", "aliked_masked")


def recorded_call(case):
    state, inputs, expected = recorded(case)
    if case == "basicvsr++":
        flows = inputs[1][..., -4:].reshape(1, 6, 5, 2, 1, 2)
        inputs.append(flows[..., ::-1].repeat(2, axis=-3))
    return state, inputs, expected


@pytest.mark.parametrize("case", [thorough(case) if case in REPEATS else case for case in CASES])
def test_a_checkpoint_gives_torchvisions_output(case):
    state, inputs, expected = recorded_call(case)
    twin, params = linen.DeformConv.from_torch(state, "conv.", **CASES[case])
    assert_close(jax.jit(twin.apply)({"params": params}, *inputs), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_written_back(case):
    state, style = recorded(case)[0], CASES[case]["style"]
    twin, params = linen.DeformConv.from_torch(state, "conv.", **CASES[case])
    assert twin.border == ("zeros" if style in ("birefnet", "aliked") else "open")
    written = twin.to_torch(params, "conv", style="detectron2" if case == "mmcv_old" else style)
    np.testing.assert_equal(written, state)
    assert all(array.flags.c_contiguous for array in written.values())


@pytest.mark.parametrize("case", ["basicvsr++", *map(thorough, ("mmcv_v1", "birefnet3", "aliked"))])
def test_nnx_loads_and_writes_the_same(case):
    state, inputs, expected = recorded_call(case)

    @jax.jit
    def load_and_run(*inputs):
        layer = nnx.DeformConv.from_torch(state, "conv", **CASES[case])
        return layer, layer(*inputs)

    layer, y = load_and_run(*inputs)
    assert_close(y, expected)
    np.testing.assert_equal(layer.to_torch("conv", style=CASES[case]["style"]), state)


@pytest.mark.parametrize(
    ("modulation", "style"), [("2sigmoid", "dcnv2"), thorough("sigmoid", "birefnet")]
)
def test_the_kernel_absorbs_the_other_sigmoid(modulation, style):
    options = {"modulation": modulation, "offset_groups": 2}
    layer = built(lambda rngs: nnx.DeformConv(4, 2, (3,), **options, rngs=rngs))
    twin, params = linen.DeformConv.from_torch(layer.to_torch(style=style), style=style, padding=1)
    x = normal(5, 4)
    assert_close(*jax.jit(lambda: (twin.apply({"params": params}, x), layer(x)))())


class Tensor:
    """Converts to NumPy as a torch parameter does: when detached, on the CPU, and if NumPy has its
    dtype. The array then shares its memory."""

    def __init__(self, array, obstacles=frozenset({"requires grad", "is on a GPU"})):
        self.array, self.obstacles = array, obstacles

    def detach(self):
        return Tensor(self.array, self.obstacles - {"requires grad"})

    def cpu(self):
        return Tensor(self.array, self.obstacles - {"is on a GPU"})

    def float(self):
        return Tensor(self.array.astype(np.float32, copy=False), self.obstacles)

    def is_floating_point(self):
        return jnp.issubdtype(self.array.dtype, jnp.floating)

    def element_size(self):
        return self.array.itemsize

    def numpy(self):
        if self.obstacles or self.array.dtype == jnp.bfloat16:
            raise TypeError(f"this {self.array.dtype} tensor {set(self.obstacles)}")
        return self.array


LOADERS = {
    "dcnv2": lambda state, **options: linen.DeformConv.from_torch(
        state, "conv", **CASES["dcnv2"], **options
    ),
    "v4_plain": lambda state, **options: linen.DCNv4.from_torch(
        state, "dcn", offset_scale=1, **options
    ),
}


@pytest.mark.parametrize("case", LOADERS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_every_kind_of_state_loads_alike(case, dtype, tmp_path):
    state, load = recorded(case)[0], LOADERS[case]
    expected = jax.device_get(load(state)[1])
    state = {name: array.astype(jnp.dtype(dtype)) for name, array in state.items()}
    safetensors.numpy.save_file(state, tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "np") as file:
        for given in (state, jax.device_put(state), jax.tree.map(Tensor, state), file):
            np.testing.assert_equal(jax.device_get(load(given)[1]), expected)


def aligned_zeros(shape):
    """JAX takes over a float32 array's memory, with no copy, if it is aligned."""
    buffer = np.zeros(np.prod(shape) + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("case", LOADERS)
@pytest.mark.parametrize("kind", [np.asarray, Tensor])
def test_a_loaded_layer_does_not_change_with_the_state(case, kind):
    state = {name: aligned_zeros(array.shape) for name, array in recorded(case)[0].items()}
    params = jax.block_until_ready(LOADERS[case](jax.tree.map(kind, state))[1])
    for array in state.values():
        array += 1
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("case", LOADERS)
@pytest.mark.parametrize(("dtype", "written"), [("bfloat16", "float32"), ("float16", "float16")])
def test_written_arrays_are_copies_that_torch_can_take(case, dtype, written):
    layer, params = LOADERS[case](recorded(case)[0], param_dtype=jnp.dtype(dtype))
    params = jax.device_get(params)
    state = layer.to_torch(params, **({"style": "dcnv2"} if case == "dcnv2" else {}))
    for array in state.values():
        assert (type(array), array.dtype, array.flags.writeable) == (np.ndarray, written, True)
        assert not any(np.shares_memory(array, leaf) for leaf in jax.tree.leaves(params))


def test_a_context_of_another_width_needs_the_feature_groups():
    layer = built(lambda rngs: nnx.DeformConv(4, 2, (3, 3), context_features=3, rngs=rngs))
    state = layer.to_torch(style="mmcv")
    with pytest.raises(ValueError, match="pass feature_group_count"):
        nnx.DeformConv.from_torch(state, style="mmcv", padding=1)
    options = {"style": "mmcv", "padding": 1, "feature_group_count": 1}
    loaded = jax.eval_shape(lambda: nnx.DeformConv.from_torch(state, **options))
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


@pytest.mark.parametrize(
    ("case", "style", "has_slope"),
    [
        ("edvr", "basicsr_edvr", True),
        ("edvr", "mmcv", False),
        thorough("basicvsr++", "basicsr_basicvsr++", True),
        thorough("basicvsr++", "basicvsr++", False),
    ],
)
def test_basicsr_has_torchvisions_border(case, style, has_slope):
    """A tap at exactly -1 has a gradient in torchvision, and none in MMCV."""
    state, (x, context, *_), _ = recorded_call(case)
    twin, params = linen.DeformConv.from_torch(state, "conv", style=style, padding=1)
    np.testing.assert_equal(twin.to_torch(params, "conv", style=style), state)
    still = {"params": params | {"predictor": jax.tree.map(np.zeros_like, params["predictor"])}}
    offsets, _ = jax.eval_shape(lambda: twin.apply(still, x, context, method="predict"))
    gradient = jax.jit(jax.grad(lambda offsets: twin.apply(still, x, context, offsets).sum()))
    # The first tap of a pixel in the first row lies just above the image.
    assert bool(gradient(np.zeros(offsets.shape))[0, 0, 1, 0, 0, 0]) == has_slope


def renamed(state):
    return {name.replace("conv_offset", "conv_offset_mask"): state[name] for name in state}


def without(name):
    return lambda state: {key: state[key] for key in state if key != name}


def changed(name, change):
    return lambda state: {**state, name: change(state[name])}


def bias_as(change):
    return changed("conv.bias", change)


class Module:
    state_dict = dict


@pytest.mark.parametrize(
    ("state", "message"),
    [("a.pth", "torch.load"), (Path("a.pth"), "safe_open"), (Module(), r"its state_dict\(\)")],
)
@pytest.mark.parametrize("case", LOADERS)
def test_what_is_not_a_state_gets_the_cure(case, state, message):
    with pytest.raises(TypeError, match=message):
        LOADERS[case](state)


@pytest.mark.parametrize(
    ("case", "edit", "options", "message"),
    [
        ("dcnv2", dict, {"style": "mmcv"}, r"conv\.conv_offset\.weight.*fit style 'dcnv2'"),
        ("dcnv2", dict, {"style": "caffe"}, "style is 'caffe'"),
        ("dcnv2", dict, {"prefix": "head"}, r"Check prefix='head'.* under \['conv'\]"),
        ("dcnv2", lambda state: {"epoch": 3, "model": state}, {}, r"nested.*state\['model'\]"),
        ("dcnv2", lambda s: {k: s[k] for k in ("conv.weight", "conv.bias")}, {}, "from_conv"),
        ("dcnv2", bias_as(lambda a: a.astype(np.int8)), {}, "conv.bias has dtype int8.*quantised"),
        ("dcnv2", bias_as(lambda a: Tensor(1j * a)), {}, "conv.bias has dtype complex128"),
        ("dcnv2", bias_as(lambda a: None), {}, "conv.bias has dtype object.*a tensor"),
        ("dcnv2", bias_as(lambda a: Tensor(a, {"is sparse"})), {}, "conv.bias cannot be read"),
        ("dcnv2", changed("conv.weight", np.ravel), {}, "conv.weight has shape.*3 or 4 or 5 axes"),
        ("birefnet3", dict, {"style": "aliked"}, "modulator_conv.*fit style 'birefnet'"),
        ("aliked", dict, {"style": "birefnet"}, "fit style 'aliked'"),
        ("basicvsr++", dict, {"style": "mmcv"}, r"fit style 'basicvsr\+\+'"),
        ("basicvsr++", changed("conv.conv_offset.2.weight", lambda a: a[:, 1:]), {}, "reach it"),
        ("dcnv2", dict, {"kernel_dilation": 2}, "does not dilate"),
        ("dcnv2", dict, {"offset_groups": 4}, "would fit.*'offset_groups': 2"),
        ("dcnv2", dict, {"modulation": "2sigmoid"}, "would fit.*'sigmoid'"),
        ("edvr", without("conv.conv_offset.bias"), {}, r"lacks \['conv.conv_offset.bias'\]"),
        ("mmcv_v1", renamed, {"style": "dcnv2"}, "fits DCNv1"),
        ("edvr", changed("conv.weight", np.transpose), {}, "output features first"),
        ("edvr", changed("conv.weight", lambda a: a.swapaxes(1, 3)), {}, "PyTorch's .out, in"),
        ("edvr", changed("conv.bias", lambda a: a[1:]), {}, "conv.bias has shape"),
        (
            "birefnet3",
            lambda s: {k: s[k][1:] if "offset" in k else s[k] for k in s},
            {},
            "2 offset",
        ),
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
        ({"offset_clip": 0.25}, "birefnet", "offset_clip is 0.25"),
        ({}, "aliked", "offset_clip is None"),
        ({"hidden_features": (2,)}, "mmcv", "has 0 hidden layers"),
        ({"hidden_features": (2, 2, 2)}, "basicvsr++", "max_offset is None"),
        ({}, "detectron2", "pass a prefix"),
    ],
)
def test_what_a_style_cannot_hold_is_refused(options, style, message):
    layer = built(lambda rngs: nnx.DeformConv(2, 2, (3, 3), **options, rngs=rngs))
    with pytest.raises(ValueError, match=message):
        layer.to_torch(style=style)
    with pytest.raises(ValueError, match=message):
        linen.DeformConv(2, (3, 3), **options).to_torch(params_of(layer), style=style)
