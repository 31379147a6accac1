"""The convolutions take the place of Flax's: the same arguments, wrappers and models."""

import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_dcn import linen
from jax_dcn import nnx as layers
from jax_dcn.nnx import DeformConv, make_deformable
from tests.cases import thorough
from tests.layer_helpers import (
    OPTIONS,
    assert_close,
    built,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    run,
    twins,
)

WIDE = {"param_dtype": jnp.float64}
X = normal(2, 6, 2)
RNGS = {"rngs": nnx.Rngs(0)}
PAIRS = [
    (nnx.Conv, layers.DeformConv),
    (nnx.ConvTranspose, layers.DeformConvTranspose),
    (nn.Conv, linen.DeformConv),
    (nn.ConvTranspose, linen.DeformConvTranspose),
]
REFUSED = {
    "input_dilation": (2, "Use DeformConvTranspose"),
    "mask": (np.ones((3, 2, 2)), "would not hide any pixel"),
    "preferred_element_type": (jnp.float32, "Pass dtype instead"),
    "promote_dtype": (print, "Pass dtype instead"),
    "conv_general_dilated": (print, "in one operator"),
    "conv_general_dilated_cls": (nn.Dense, "in one operator"),
}


def made(kind, **options):
    if issubclass(kind, nnx.Module):
        return built(lambda rngs: kind(2, 2, (3,), **options, rngs=rngs))
    return kind(2, (3,), **options)


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


@pytest.mark.parametrize(("theirs", "ours"), PAIRS)
def test_every_argument_of_flax_is_taken_or_refused_with_a_reason(theirs, ours):
    defaults = defaults_of(theirs.__init__)
    assert made(ours, **defaults).padding == "SAME"
    assert defaults_of(theirs.__call__).keys() <= defaults_of(ours.__call__).keys()
    for name in REFUSED.keys() & defaults.keys():
        value, reason = REFUSED[name]
        with pytest.raises(ValueError, match=f"sets {name}, but .*{reason}"):
            made(ours, **{name: value})

    def positional(kind):
        parameters = inspect.signature(kind.__init__).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][:5]

    assert positional(ours) == positional(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "CIRCULAR", "kernel_size": (4, 3), "strides": 2},
        {"padding": "CAUSAL", "kernel_size": (3,), "kernel_dilation": 2},
        {"padding": "SAME_LOWER", "kernel_size": (2, 3), "strides": (1, 2)},
        thorough({"padding": "REFLECT", "kernel_size": (2, 3), "kernel_dilation": 2}),
        thorough({"padding": "CAUSAL", "kernel_size": (2,), "strides": 2}),
    ],
    ids=str,
)
def test_a_new_layer_gives_what_flax_does_with_each_padding_mode(options):
    conv = built(lambda rngs: nnx.Conv(2, 3, **options, **WIDE, rngs=rngs))

    @nnx.jit
    def outputs(conv, x):
        layer = DeformConv(2, 3, **options, **WIDE, rngs=nnx.Rngs(0))
        layer.kernel, layer.bias = conv.kernel, conv.bias
        twin = linen.DeformConv(3, **options).apply({"params": params_of(layer)}, x)
        return layer(x), twin, DeformConv.from_conv(conv, rngs=nnx.Rngs(0))(x), conv(x)

    *found, expected = outputs(conv, normal(1, 5, 6, 2))
    for y in found:
        assert_close(y, expected)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("border", ["zeros", "edge"])
def test_the_predictor_pads_on_the_lower_side_too(border, dtype):
    def layer(padding):
        options = {"padding": padding, "border": border, "dtype": dtype}
        return built(lambda rngs: DeformConv(2, 2, (3,), 2, **options, rngs=rngs))

    np.testing.assert_array_equal(run(layer("SAME_LOWER"), X), run(layer([(1, 0)]), X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "CIRCULAR", "border": "edge"}, "means border='wrap', but border is 'edge'"),
        ({"padding": "CAUSAL"}, "needs a 1D kernel"),
    ],
)
def test_a_padding_mode_that_cannot_hold_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        linen.DeformConv(2, (3, 3), **options)


def test_a_sharding_in_the_place_of_the_context_is_named():
    with pytest.raises(TypeError, match="by keyword: out_sharding"):
        made(DeformConv)(X, jax.P())


@pytest.mark.parametrize("name", OPTIONS)
def test_the_repr_starts_with_the_layers_own_sizes(name):
    layer, twin = twins(name)
    sizes = ["in_features", "out_features", "kernel_size"] if "Conv" in name else ["features"]
    for shown in (layer, nnx.clone(layer)):
        assert re.findall(r"(\w+)=", repr(shown))[: len(sizes)] == sizes
    assert re.findall(r"(\w+) = ", repr(twin))[0] == "features" or "Conv" not in name


def stacked(make, axis=0):
    stack = nnx.vmap(lambda key: make(nnx.Rngs(key)), out_axes=axis)
    return built(lambda rngs: stack(jax.random.split(rngs(), 5)))


@pytest.mark.parametrize("transposed", [False, thorough(True)])
def test_from_conv_of_a_stack_is_a_stack(transposed):
    (plain, ours), (plain_twin, our_twin) = PAIRS[transposed::2]
    convs = stacked(lambda rngs: plain(2, 2, (3,), **WIDE, rngs=rngs))
    stack = ours.from_conv(convs, modulation="identity", **RNGS)
    each = nnx.jit(nnx.vmap(lambda layer: layer(X)))
    assert_close(each(stack), each(convs))
    conv = plain_twin(2, (3,), **WIDE)
    _, params = our_twin.from_conv(conv, params_of(convs), modulation="identity")
    np.testing.assert_equal(*jax.device_get((params, params_of(stack))))


def test_from_conv_says_to_map_a_stack_along_another_axis():
    convs = stacked(lambda rngs: nnx.Conv(2, 2, (3,), rngs=rngs), axis=1)
    with pytest.raises(ValueError, match="map from_conv over that axis"):
        DeformConv.from_conv(convs, **RNGS)
    with pytest.raises(ValueError, match="map from_conv over that axis"):
        linen.DeformConv.from_conv(nn.Conv(2, (3,)), params_of(convs))
    mapped = nnx.vmap(lambda conv: DeformConv.from_conv(conv, rngs=nnx.Rngs(0)), in_axes=1)
    assert nnx.eval_shape(mapped, convs).predictor.kernel.shape == (5, 3, 2, 6)


@pytest.mark.parametrize("transposed", [False, True])
def test_from_conv_of_an_abstract_convolution_is_abstract(transposed):
    (plain, ours), (plain_twin, our_twin) = PAIRS[transposed::2]
    conv = nnx.eval_shape(lambda: plain(2, 2, (3,), rngs=nnx.Rngs(0)))
    layer = ours.from_conv(conv, modulation="sigmoid", **RNGS)
    concrete = ours.from_conv(made(plain), modulation="sigmoid", **RNGS)
    assert nnx.graphdef(layer) == nnx.graphdef(concrete)
    expected = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), params_of(concrete))
    assert params_of(layer) == expected
    assert our_twin.from_conv(plain_twin(2, (3,)), params_of(conv))[1] == expected


def test_weight_norm_can_spare_the_predictor():
    layer, twin = made(DeformConv, **WIDE), linen.DeformConv(2, (3,), **WIDE)
    params = jax.device_get(params_of(layer))
    unit = params["kernel"] / np.sqrt((params["kernel"] ** 2).sum((0, 1)) + 1e-12)
    expected = jax.jit(twin.apply)({"params": params | {"kernel": unit}}, X)

    own = nnx.WeightNorm(layer, variable_filter=lambda path, _: path == ("kernel",), **RNGS)
    assert_close(run(own, X), expected)
    np.testing.assert_equal(jax.device_get(params_of(layer)["predictor"]), params["predictor"])

    normed = nn.WeightNorm(twin, variable_filter={"layer_instance/kernel"}, use_scale=False)
    assert_close(jax.jit(normed.apply)({"params": {"layer_instance": params}}, X), expected)


class Network(nnx.Module):
    """Has convolutions in every kind of container, a shared layer, and a shared kernel."""

    def __init__(self, rngs):
        def conv(size=3):
            return nnx.Conv(2, 2, (size,), **WIDE, rngs=rngs)

        self.stem, self.tied = conv(), conv()
        self.tied.kernel = self.stem.kernel
        self.blocks = nnx.List([conv(1), nnx.Sequential(self.stem, nnx.relu)])
        self.heads = nnx.data({"a": (conv(),)})
        self.own = DeformConv(2, 2, (3,), **WIDE, rngs=rngs)

    def __call__(self, x):
        for layer in (self.stem, self.tied, *self.blocks, *self.heads["a"]):
            x = layer(x)
        return x


def is_wide(path, conv):
    return conv.kernel_size == (3,)


def test_make_deformable_keeps_the_output_and_what_is_shared():
    model = built(Network)
    expected = run(model, X)
    paths = make_deformable(model, is_wide, offset_groups=2, **RNGS)
    assert set(paths) == {("stem",), ("tied",), ("blocks", 1, "layers", 0), ("heads", "a", 0)}
    assert model.blocks[1].layers[0] is model.stem
    assert model.tied.kernel is model.stem.kernel
    assert model.heads["a"][0].offset_groups == model.stem.offset_groups == 2
    assert type(model.blocks[0]) is type(model.own.predictor) is nnx.Conv
    assert_close(run(model, X), expected)


def test_make_deformable_replaces_a_shared_layer_by_any_of_its_paths():
    model = built(Network)
    paths = make_deformable(model, lambda path, _: path[:2] == ("blocks", 1), **RNGS)
    assert set(paths) == {("stem",), ("blocks", 1, "layers", 0)}
    assert type(model.stem) is DeformConv
    assert model.tied.kernel is model.stem.kernel


@pytest.mark.parametrize(
    ("where", "options", "message"),
    [
        (lambda *_: False, {}, r"none of the model's 5 .* has the path \("),
        ("stem", {}, "expected a function of a path"),
        (is_wide, {"modulation": "sigmoid"}, "shared with another layer"),
        (is_wide, {"offset_groups": 3}, r"(?s)offset_groups is 3.*has the path \("),
    ],
)
def test_make_deformable_names_a_mistake_and_changes_nothing(where, options, message):
    model = built(Network)
    before = nnx.graphdef(model)
    with pytest.raises((TypeError, ValueError), match=message):
        make_deformable(model, where, **options, **RNGS)
    assert nnx.graphdef(model) == before


def test_make_deformable_needs_a_model():
    with pytest.raises(TypeError, match=r"use DeformConv\.from_conv"):
        make_deformable(made(nnx.Conv), is_wide, **RNGS)
