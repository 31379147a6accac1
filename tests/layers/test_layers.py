"""`DeformConv` in NNX and Linen."""

import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_dcn import linen
from jax_dcn.nnx import DeformConv
from tests import oracle
from tests.cases import thorough
from tests.layer_helpers import (
    assert_close,
    assert_trains,
    built,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    run,
    shapes_of,
)

KEY = jax.random.key(0)
ACTIVATIONS = {
    None: lambda logits: None,
    "sigmoid": lambda logits: 1 / (1 + np.exp(-logits)),
    "2sigmoid": lambda logits: 2 / (1 + np.exp(-logits)),
    "softmax": lambda logits: np.exp(logits) / np.exp(logits).sum(-1, keepdims=True),
    "identity": lambda logits: logits,
}


def layer_of(*arguments, **options):
    return built(lambda rngs: DeformConv(*arguments, **options, rngs=rngs))


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "groups", "modulation"),
    [
        thorough((3, 3), 2, 1, 1, None),  # ResNet, DCNv1
        thorough((3, 2), 2, 1, 2, "sigmoid"),  # ResNeXt, DCNv2
        ((2, 1, 2), 1, 1, 1, "2sigmoid"),
        ((3,), 1, 2, 4, "softmax"),  # Depthwise and dilated
        thorough((2,), 1, 1, 1, "identity"),
    ],
)
def test_both_layers_match_the_oracle(taps, stride, dilation, groups, modulation):
    rank, count = len(taps), np.prod(taps)
    options = {"strides": stride, "padding": [[1, 2]] * rank, "kernel_dilation": dilation}
    options |= {"feature_group_count": groups, "offset_groups": 2, "modulation": modulation}
    layer = layer_of(4, 8, taps, **options)
    x, params = normal(2, *(4, 3, 2)[:rank], 4), params_of(layer)

    geometry = {"strides": [stride] * rank, "padding": [(1, 2)] * rank}
    geometry["dilation"] = [dilation] * rank
    y = run(layer, x)
    still = np.zeros((*y.shape[:-1], 1, count, rank))
    head = params["predictor"]
    flat = oracle.conv(x, head["kernel"], still, None, head["bias"], **geometry)
    offsets, logits = np.split(flat, [2 * count * rank], axis=-1)
    offsets = offsets.reshape(*y.shape[:-1], 2, count, rank)
    mask = ACTIVATIONS[modulation](logits.reshape(*y.shape[:-1], 2, logits.shape[-1] // 2))
    expected = oracle.conv(
        x, params["kernel"], offsets, mask, params["bias"], groups=groups, **geometry
    )
    assert_close(y, expected)

    def twin(x):
        module = linen.DeformConv(8, taps, **options).bind({"params": params})
        return module(x), module.predict(x)[0]

    # Any number of batch axes.
    y, predicted = jax.jit(twin)(x[None])
    assert_close(y[0], expected)
    assert_close(predicted[0], offsets)


def test_the_layer_trains(implementation):
    options = {"hidden_features": (2,), "max_offset": 2, "offset_clip": 0.1, "param_dtype": float}
    assert_trains(lambda rngs: DeformConv(2, 2, (2,), **options, rngs=rngs), normal(4, 2))


def test_basicvsr_alignment_adds_a_flow_to_each_half_after_the_bound():
    def make(rngs):
        first, last = nnx.Conv(5, 3, (1, 1), rngs=rngs), nnx.Conv(3, 108, (3, 3), rngs=rngs)
        options = {"offset_groups": 4, "modulation": "sigmoid", "max_offset": 10}
        predictor = nnx.Sequential(first, nnx.leaky_relu, last)
        return DeformConv(4, 2, (3, 3), **options, predictor=predictor, rngs=rngs)

    layer = built(make)
    x, context, flows = normal(1, 5, 4, 4), normal(1, 5, 4, 5, seed=1), normal(1, 5, 4, 2, 2)
    flat = np.asarray(run(layer.predictor, context))
    offsets = 10 * np.tanh(flat[..., :72]).reshape(1, 5, 4, 4, 9, 2)
    offsets[..., :2, :, :] += flows[..., 0, None, None, :]
    offsets[..., 2:, :, :] += flows[..., 1, None, None, :]
    mask = ACTIVATIONS["sigmoid"](flat[..., 72:]).reshape(1, 5, 4, 4, 9)
    geometry = {"strides": (1, 1), "padding": [(1, 1)] * 2, "dilation": (1, 1)}
    expected = oracle.conv(x, layer.kernel[...], offsets, mask, layer.bias[...], **geometry)
    assert_close(run(layer, x, context, flows.repeat(2, axis=-2)[..., None, :]), expected)


def test_the_parameter_tree_is_a_stored_format():
    expected = {
        "kernel": (3, 2, 2, 6),
        "bias": (6,),
        "predictor/kernel": (3, 2, 5, 72),
        "predictor/bias": (72,),
    }
    options = {"feature_group_count": 2, "offset_groups": 4}
    assert shapes_of(params_of(layer_of(4, 6, (3, 2), context_features=5, **options))) == expected
    inputs = normal(3, 3, 4), normal(3, 3, 5)
    for predictor in (None, nn.Conv(72, (3, 2))):
        twin = linen.DeformConv(6, (3, 2), predictor=predictor, **options)
        assert shapes_of(jax.eval_shape(twin.init, KEY, *inputs)["params"]) == expected


def test_hidden_layers_are_a_stored_format_and_leave_the_head_in_float32():
    half = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    options = {"hidden_features": [5, 4], "modulation": None, "use_bias": False, **half}
    expected = {"kernel": (3, 2, 2)}
    for name, shape in {"hidden_0": (3, 2, 5), "hidden_1": (3, 5, 4), "head": (3, 4, 3)}.items():
        expected |= {f"predictor/{name}/kernel": shape, f"predictor/{name}/bias": shape[-1:]}
    layer, x = layer_of(2, 2, (3,), **options), normal(4, 2, dtype=jnp.bfloat16)
    assert shapes_of(params_of(layer)) == expected
    twin = linen.DeformConv(2, (3,), **options)
    variables = jax.eval_shape(twin.init, KEY, x)
    assert shapes_of(variables["params"]) == expected
    _, seen = jax.eval_shape(lambda v: twin.apply(v, x, capture_intermediates=True), variables)
    outputs = seen["intermediates"]["predictor"]
    assert outputs["hidden_1"]["__call__"][-1].dtype == jnp.bfloat16
    assert outputs["head"]["__call__"][-1].dtype == jnp.float32


def test_bfloat16_keeps_a_far_offset_to_a_fraction_of_a_pixel():
    half = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    layer = layer_of(1, 1, (1,), modulation=None, use_bias=False, **half)
    layer.kernel[...] = jnp.ones((1, 1, 1), jnp.bfloat16)
    layer.predictor.kernel[...] = jnp.full((1, 1, 1), 0.125, jnp.bfloat16)
    layer.predictor.bias[...] = jnp.full(1, 256, jnp.bfloat16)
    x = (np.arange(300) % 2).astype(jnp.bfloat16)[:, None]
    y = run(layer, x, np.ones_like(x), np.full((1, 1, 1, 1), 0.125, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert y[:4, 0].tolist() == [0.25, 0.75, 0.25, 0.75]


@pytest.mark.parametrize(
    "modulation", ["identity", "softmax", *map(thorough, (None, "sigmoid", "2sigmoid"))]
)
def test_from_conv_keeps_the_output(modulation):
    options = {"strides": 2, "kernel_dilation": 2, "feature_group_count": 2, "param_dtype": float}
    options["use_bias"] = modulation is not None
    conv = built(lambda rngs: nnx.Conv(4, 6, 3, **options, rngs=rngs))
    upgrade = {"modulation": modulation, "offset_groups": 2, "max_offset": 3}

    @nnx.jit
    def outputs(conv, x):
        layer = DeformConv.from_conv(conv, **upgrade, rngs=nnx.Rngs(0))
        twin, params = linen.DeformConv.from_conv(
            nn.Conv(6, 3, **options), params_of(conv), **upgrade
        )
        return layer(x), twin.apply({"params": params}, x), conv(x)

    *found, expected = outputs(conv, normal(2, 8, 4))
    for y in found:
        assert_close(y, expected)


@pytest.mark.parametrize(
    ("conv_options", "options", "message"),
    [
        ({"padding": "CIRCULAR"}, {"border": "zeros"}, "by the rule 'wrap'"),
        ({}, {"border": "wrap"}, "by the rule 'zeros'"),
        ({"padding": "CAUSAL"}, {"border": "edge"}, "by the rule 'zeros'"),
        ({"input_dilation": (2,)}, {}, "input_dilation"),
        ({"mask": np.ones((3, 2, 2))}, {}, "conv sets mask"),
        ({"conv_general_dilated": print}, {}, "conv sets conv_general_dilated"),
        ({}, {"predictor": abs}, "does not take predictor"),
        ({}, {"hidden_features": (2,)}, "does not take hidden_features"),
        ({}, {"strides": 2}, "does not take strides"),
    ],
)
def test_from_conv_refuses_what_it_cannot_keep(conv_options, options, message):
    conv = built(lambda rngs: nnx.Conv(2, 2, 3, **conv_options, rngs=rngs))
    with pytest.raises((TypeError, ValueError), match=message):
        DeformConv.from_conv(conv, **options, rngs=nnx.Rngs(0))
    with pytest.raises((TypeError, ValueError), match=message):
        linen.DeformConv.from_conv(nn.Conv(2, 3, **conv_options), params_of(conv), **options)


def test_sharding_metadata_is_kept():
    names, ones = (None, None, "model"), nn.initializers.ones
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        options = {"kernel_init": nnx.with_partitioning(ones, names), "rngs": nnx.Rngs(0)}
        options["bias_metadata"] = {"role": "shift"}
        upgraded = DeformConv.from_conv(nnx.Conv(2, 2, 3, **options), rngs=nnx.Rngs(0))
        for layer in (DeformConv(2, 2, (3,), **options), upgraded):
            assert nnx.get_partition_spec(nnx.state(layer)).kernel.get_value() == jax.P(*names)
            assert layer.bias.role == "shift"
    twin = linen.DeformConv(2, (3,), kernel_init=nn.with_partitioning(ones, names))
    variables = jax.eval_shape(twin.init, KEY, normal(4, 2))
    assert nn.get_partition_spec(variables)["params"]["kernel"] == jax.P(*names)
    assert jax.eval_shape(twin.apply, variables, normal(4, 2)).shape == (4, 2)


def test_operator_options_are_passed_on():
    options = {"border": "open", "implementation": "jnp", "workspace_bytes": 4321}
    layer = layer_of(2, 2, (3,), **options, reproducible=True, precision="highest")
    text = str(jax.make_jaxpr(layer)(normal(4, 2)))
    for shown in (
        "borders=('open',)",
        "implementation='jnp'",
        "Budget(bytes=4321)",
        "reproducible=True",
        "precision='highest'",
    ):
        assert shown in text


X = normal(1, 4, 5, 2)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ({"offset_groups": 3}, [X], "offset_groups is 3"),
        ({"feature_group_count": 3}, [X], "feature_group_count is 3"),
        ({"predictor": abs}, [X], r"predictor returned \(1, 4, 5, 2\).*18 offsets"),
        ({}, [X, X[:, 1:]], "same spatial size"),
        ({}, [X, None, X], r"flow\[\.\.\., None, None, :\]"),
    ],
)
def test_a_wrong_argument_is_named(options, inputs, message):
    options = {"kernel_size": (3, 3), **options}
    with pytest.raises((TypeError, ValueError), match=message):
        run(layer_of(2, 2, **options), *inputs)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(linen.DeformConv(2, **options).init, KEY, *inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel_size": 3}, r"Pass a tuple: \(3,\) for 1D, or \(3, 3\)"),
        ({"modulation": "tanh"}, "modulation is 'tanh'"),
        ({"max_offset": 0}, "max_offset is 0"),
        ({"max_offset": True}, "max_offset is True"),
        ({"offset_clip": np.inf}, "offset_clip is inf"),
        ({"hidden_features": 4}, "hidden_features is 4"),
        ({"hidden_features": (0,)}, "hidden_features has the value 0"),
        ({"hidden_features": (2,), "predictor": abs}, "one of the two"),
        ({"strides": 0}, "strides has the value 0"),
        ({"border": "x"}, "border is 'x'"),
        ({"implementation": "cuda"}, "implementation is 'cuda'"),
        ({"workspace_bytes": 0}, "workspace_bytes has the value 0"),
        ({"reproducible": 1}, "reproducible is 1"),
        ({"precision": "best"}, "(?i)precision"),
    ],
)
def test_a_wrong_option_is_refused_at_construction(options, message):
    options = {"kernel_size": (3, 3), **options}
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of(2, 2, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        linen.DeformConv(2, **options)


def test_wrong_channels_are_named():
    layer = layer_of(4, 2, (3, 3), context_features=3)
    with pytest.raises(ValueError, match="channels-first"):
        layer(X)
    with pytest.raises(ValueError, match="channels-first"):
        linen.DeformConv(2, (3, 3)).apply({"params": params_of(layer)}, X)
    with pytest.raises(ValueError, match=r"pass layer\(x, context\)"):
        layer(normal(4, 5, 4))
    with pytest.raises(ValueError, match="context has shape"):
        layer(normal(4, 5, 4), normal(4, 5, 2))


def test_without_flax_the_import_names_the_extra():
    script = """
import importlib, sys
sys.modules["flax"] = None
for name in ("jax_dcn.nnx", "jax_dcn.linen"):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(error)
"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True)
    assert output.count('pip install ".[flax]"') == 2
