"""The rules that hold for all six layers, in NNX and Linen."""

import dataclasses
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util

import jax_dcn
from jax_dcn import linen
from jax_dcn import nnx as layers
from tests import oracle
from tests.cases import thorough
from tests.layer_helpers import (
    OPTIONS,
    POINTS,
    assert_close,
    built,
    inputs_of,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    twins,
)

# The arguments of `from_torch`, of which `to_torch` takes only the style.
LOADING = {
    "DeformConv": {"style": "dcnv2", "padding": 1},
    "DCNv3": {"offset_scale": 1.0, "kernel_size": (3,)},
    "DCNv4": {"offset_scale": 1.0, "kernel_size": (3,)},
    "DeformAttention": POINTS | {"reference_order": "yx"},
    "DeformRoIPool": {"output_size": (2, 1), "spatial_scale": 1.0, "sampling_ratio": 2},
}
PREDICTORS = {
    "DeformConv": {"predictor"},
    "DeformConvTranspose": {"predictor"},
    "DCNv3": {"dw_conv", "dw_norm", "offset", "mask"},
    "DCNv4": {"offset_mask_dw", "offset_mask"},
    "DeformAttention": {"sampling_offsets", "attention_weights"},
    "DeformRoIPool": {
        *("offset_hidden_0", "offset_hidden_1", "offset_head", "mask_hidden_0", "mask_head")
    },
}
WIDE = {"param_dtype": jnp.float64}


def written(name, layer):
    return layer.to_torch("a.b", **({"style": "dcnv2"} if name == "DeformConv" else {}))


@pytest.mark.parametrize(
    ("extra", "cure"),
    [
        (["lora_A", "lora_B"], "Merge the adapters"),
        (["weight_scale"], "Dequantise"),
        (["bias_orig", "bias_mask"], "pruning"),
        (["norm.weight", "norm.running_mean"], "a Flax norm of your own"),
        (["gamma"], "original. To leave"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", LOADING)
def test_a_key_that_is_not_read_is_named_unless_it_is_ignored(name, extra, cure):
    # The keys of other modules are no concern of this one.
    state = written(name, twins(name)[0]) | {"a.bc.weight": None, "a.weight": None}
    more = state | {f"a.b.{key}": np.ones(1) for key in extra}
    for front in (layers, linen):
        with pytest.raises(ValueError, match=cure) as error:
            getattr(front, name).from_torch(more, "a.b", **LOADING[name])
        assert f"state has {[f'a.b.{key}' for key in extra]}" in str(error.value)
        assert f"ignore={extra}" in str(error.value)
    load = getattr(linen, name).from_torch
    expected = load(state, "a.b", **LOADING[name])
    found = load(more, "a.b", **LOADING[name], ignore=extra)
    assert found[0] == expected[0]
    np.testing.assert_equal(*jax.device_get((found[1], expected[1])))


def test_ignore_takes_patterns_submodules_and_whole_keys():
    state = written("DeformConv", twins("DeformConv")[0]) | {"a.b.norm.weight": np.ones(4)}

    def load(ignore):
        return linen.DeformConv.from_torch(state, "a.b", **LOADING["DeformConv"], ignore=ignore)[0]

    for ignore in ("norm", "norm.*", ["a.b.norm.weight"], iter(["*.norm.*"])):
        assert load(ignore).use_bias
    assert not load(["norm", "bias"]).use_bias
    with pytest.raises(ValueError, match=r"norm\.weight"):
        load("nor")
    with pytest.raises(TypeError, match="ignore is True"):
        load(True)


def test_the_keys_of_a_sibling_predictor_are_accounted_for_too():
    state = twins("DeformConv")[0].to_torch("conv2", style="detectron2")
    state["conv2_offset.weight_scale"] = np.ones(1)
    with pytest.raises(ValueError, match=r"conv2_offset\.weight_scale.*Dequantise"):
        linen.DeformConv.from_torch(state, "conv2", style="detectron2", padding=1)


@pytest.mark.parametrize("wrapped", [("value_proj", "output_proj"), ("value_proj",), None], ids=str)
@pytest.mark.parametrize("name", ["DeformAttention", "DCNv4"])
def test_a_state_with_pefts_adapters_is_refused(name, wrapped):
    state = written(name, twins(name)[0])
    for module in wrapped or {key.split(".")[2] for key in state if key.count(".") == 3}:
        for leaf in ("weight", "bias"):
            state[f"a.b.{module}.base_layer.{leaf}"] = state.pop(f"a.b.{module}.{leaf}")
        state |= {f"a.b.{module}.lora_{half}.default.weight": np.ones((1, 4)) for half in "AB"}
    with pytest.raises(ValueError, match=r"\.base_layer\.weight.*Merge the adapters"):
        getattr(layers, name).from_torch(state, "a.b", **LOADING[name])


@pytest.mark.parametrize(
    ("make", "saving", "loading", "told"),
    [
        (
            lambda rngs: layers.DCNv4(144, offset_groups=8, without_pointwise=True, rngs=rngs),
            {},
            {"offset_scale": 1.0},
            {"offset_groups": 8, "remove_center": False},
        ),
        (
            lambda rngs: layers.DeformConv(4, 2, (3,), context_features=8, rngs=rngs),
            {"style": "dcnv2"},
            {"style": "dcnv2", "padding": 1},
            {"feature_group_count": 1},
        ),
    ],
    ids=["DCNv4", "DeformConv"],
)
def test_a_layer_that_would_come_back_as_another_is_refused(make, saving, loading, told):
    layer = built(make)
    with pytest.raises(ValueError, match="allow_ambiguous=True") as error:
        layer.to_torch(**saving)
    assert f"give {told} to from_torch" in str(error.value)
    state = layer.to_torch(**saving, allow_ambiguous=True)
    loaded = jax.jit(lambda: type(layer).from_torch(state, **loading, **told))()
    assert {name: getattr(loaded, name) for name in told} == told
    np.testing.assert_equal(loaded.to_torch(**saving, allow_ambiguous=True), state)


@pytest.mark.thorough
@pytest.mark.parametrize("remove_center", [False, True])
@pytest.mark.parametrize("name", ["DCNv3", "DCNv4"])
def test_a_block_of_any_groups_comes_back_the_same_or_raises(name, remove_center):
    same = 0
    for groups in (n for n in range(1, 145) if 144 % n == 0):
        block = getattr(linen, name)(144, offset_groups=groups, remove_center=remove_center)
        shapes = jax.eval_shape(block.init, jax.random.key(0), np.ones((3, 3, 144)))["params"]
        params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        try:
            loaded, _ = block.from_torch(block.to_torch(params), offset_scale=1.0)
        except ValueError:
            continue
        assert (loaded.offset_groups, loaded.remove_center) == (groups, remove_center)
        same += 1
    assert same > 5


@pytest.mark.parametrize(
    ("name", "head", "options"),
    [
        ("DeformAttention", "sampling_offsets", {}),
        ("DCNv4", "offset_mask", {"offset_scale": 1.5}),
        thorough("DeformAttention", "attention_weights", {}),
        thorough("DCNv3", "offset", {"remove_center": True}),
        thorough("DCNv3", "mask", {}),
        thorough("DCNv4", "center_gate", {}),
        thorough("DeformRoIPool", "offset_head", {}),
    ],
    ids=str,
)
def test_an_adapter_on_a_predictor_acts_and_trains_like_its_merged_weights(name, head, options):
    (layer, twin), inputs = twins(name, **options, **WIDE), inputs_of(name)
    params, plain = params_of(layer), getattr(layer, head)
    sizes, wide = plain.kernel.shape, {"lora_param_dtype": jnp.float64, **WIDE}
    adapted = built(lambda rngs: nnx.LoRALinear(*sizes, lora_rank=1, **wide, rngs=rngs))
    adapted.kernel, adapted.bias = plain.kernel, plain.bias
    setattr(layer, head, adapted)
    graph, adapters, rest = nnx.split(layer, nnx.LoRAParam, ...)

    def product(adapters):
        return adapters[head]["lora"]["lora_a"][...] @ adapters[head]["lora"]["lora_b"][...]

    def wrapped(adapters):
        return nnx.merge(graph, adapters, rest, copy=True)(*inputs)

    def merged(adapters):
        weights = params[head] | {"kernel": params[head]["kernel"] + product(adapters)}
        return twin.apply({"params": params | {head: weights}}, *inputs)

    def intercepted(adapters):
        def add(call, args, kwargs, context):
            is_head = isinstance(context.module, nn.Dense) and context.module.name == head
            if is_head and context.method_name == "__call__":
                return call(*args, **kwargs) + args[0] @ product(adapters)
            return call(*args, **kwargs)

        with nn.intercept_methods(add):
            return twin.apply({"params": params}, *inputs)

    def step(function):
        return jax.tree.leaves(jax.value_and_grad(lambda a: (function(a) ** 2).sum())(adapters))

    expected, *found = jax.jit(lambda: [step(f) for f in (merged, wrapped, intercepted)])()
    for leaves in found:
        jax.tree.map(assert_close, leaves, expected)


@pytest.mark.parametrize(
    ("name", "sublayer", "make"),
    [
        ("DeformConv", "predictor", lambda rngs: nnx.Conv(4, 6, 3, kernel_dilation=2, rngs=rngs)),
        ("DCNv3", "mask", lambda rngs: nnx.Linear(4, 6, dot_general=print, rngs=rngs)),
        ("DCNv4", "value_proj", lambda rngs: nnx.LoRALinear(4, 4, lora_rank=1, rngs=rngs)),
        ("DeformAttention", "sampling_offsets", lambda _: nnx.Sequential(abs)),
        ("DeformRoIPool", "mask_head", lambda rngs: nnx.LoRALinear(3, 2, lora_rank=1, rngs=rngs)),
    ],
)
def test_to_torch_does_not_drop_a_wrapper(name, sublayer, make):
    layer, twin = twins(name)
    params = params_of(layer)
    params[sublayer]["lora_a"] = np.ones((4, 1))
    with pytest.raises(ValueError, match=f"{sublayer}/lora_a.*merge them"):
        twin.to_torch(params, **({"style": "dcnv2"} if name == "DeformConv" else {}))
    setattr(layer, sublayer, built(make))
    with pytest.raises(ValueError, match=f"{sublayer} is a .* differs"):
        written(name, layer)


def test_a_predictor_of_the_wrong_width_is_named():
    layer = twins("DCNv4")[0]
    layer.offset_mask = built(lambda rngs: nnx.Linear(4, 6, rngs=rngs))
    with pytest.raises(ValueError, match=r"offset_mask returned .* expected 12 outputs"):
        jax.eval_shape(lambda x: layer(x), *inputs_of("DCNv4"))


VARIANTS = [
    *((name, {}) for name in OPTIONS),
    ("DeformConv", {"hidden_features": (2,), "max_offset": 2, "offset_clip": 0.5}),
    ("DCNv3", {"norm": "batch", "use_running_average": True, "remove_center": True}),
    ("DCNv4", {"without_pointwise": True, "border": "wrap", "strides": 2}),
    ("DeformAttention", {"method": "discrete", "use_projections": False, "reference_order": "xy"}),
]
HALF = {"param_dtype": jnp.bfloat16}


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (jnp.bfloat16, HALF),
        thorough(jnp.bfloat16, HALF | {"dtype": jnp.bfloat16}),
        thorough(jnp.float32, {"dtype": jnp.bfloat16}),
        thorough(jnp.float32, {}),
    ],
)
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_strict_dtype_promotion_changes_no_dtype(name, options, dtype, given):
    (layer, twin), inputs = twins(name, **options, **given), inputs_of(name, dtype)
    if name == "DeformConv":
        inputs += (None, np.ones((5, 1, 1, 1), dtype))
    graph, state = nnx.split(layer)

    def everything(state):
        y, pull = jax.vjp(lambda state: nnx.merge(graph, state)(*inputs), state)
        return y, twin.init_with_output(jax.random.key(0), *inputs)[0], pull(y)

    expected = jax.eval_shape(everything, state)
    with jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(everything, state)
    assert jax.tree.leaves(found) == jax.tree.leaves(expected)


def test_an_adapter_in_half_precision_works_under_strict_dtype_promotion():
    layer, half = twins("DCNv4", **HALF)[0], {"lora_param_dtype": jnp.bfloat16, **HALF}
    layer.offset_mask = built(lambda rngs: nnx.LoRALinear(4, 12, lora_rank=1, **half, rngs=rngs))
    with jax.numpy_dtype_promotion("strict"):
        y = jax.eval_shape(lambda x: layer(x), *inputs_of("DCNv4", jnp.bfloat16))
    assert y.dtype == jnp.bfloat16


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_layer_trains_under_debug_nans_without_jit(name, options):
    (layer, _), inputs = twins(name, **options, **WIDE), inputs_of(name)
    nnx.update(layer, jax.tree.map(abs, nnx.state(layer, nnx.BatchStat)))
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    step = jax.value_and_grad(lambda p: nnx.merge(graph, p, rest, copy=True)(*inputs).sum())
    with jax.debug_nans(True), jax.disable_jit():
        found, _ = step(params)
    assert_close(found, jax.jit(step)(params)[0], 1e-6)


def test_the_predictors_of_every_layer_are_selected_and_nothing_else():
    decoys = ("box_predictor", "predictor", "mask", "offset", "offset_mask", "offset_head")
    model = nnx.Dict({name: twins(name)[0] for name in OPTIONS})
    model["bare"] = twins("DCNv4", without_pointwise=True)[0]
    for name in decoys:
        model[name] = built(lambda rngs: nnx.Linear(1, 1, rngs=rngs))
    expected = PREDICTORS | {"bare": PREDICTORS["DCNv4"]}
    state = nnx.state(model, nnx.Param)
    boxed = jax.tree.map(lambda leaf: nn.Partitioned(leaf, ()), nnx.to_pure_dict(state))
    for marks in (
        nnx.to_pure_dict(layers.is_offset_predictor(state)),
        jax.tree.map(
            lambda box: box.value,
            linen.is_offset_predictor(boxed),
            is_leaf=lambda node: isinstance(node, nn.Partitioned),
        ),
    ):
        for (owner, entry, *_), mark in traverse_util.flatten_dict(marks).items():
            assert mark is (entry in expected.get(owner, ())), (owner, entry)
    with pytest.raises(ValueError, match="no offset predictor"):
        layers.is_offset_predictor({name: boxed[name] for name in decoys})


def captured(layer, twin, inputs):
    """The output, and what NNX sowed, which must be what Linen sowed."""

    @jax.jit
    def both(layer):
        y, sown = nnx.capture(lambda layer: layer(*inputs), nnx.Intermediate)(nnx.clone(layer))
        _, variables = twin.apply({"params": params_of(layer)}, *inputs, mutable="intermediates")
        return y, nnx.to_pure_dict(sown), variables["intermediates"]

    y, sown, twins_sown = both(layer)
    jax.tree.map(assert_close, sown, twins_sown)
    return y, {name: np.asarray(array) for name, (array,) in sown.items()}


@pytest.mark.parametrize(
    "name", ["DeformAttention", "DeformConv", thorough("DeformConvTranspose"), "DeformRoIPool"]
)
def test_a_layer_sows_what_it_predicts(name):
    (layer, twin), inputs = twins(name, **WIDE), inputs_of(name)
    flow = [None, np.full((5, 1, 1, 1), 2.0)] if name == "DeformConv" else []
    _, sown = captured(layer, twin, (*inputs, *flow))
    if name == "DeformAttention":
        points, weights = jax.jit(lambda: layer.predict(inputs[0], *inputs[2:]))()
        assert_close(sown.pop("points"), points)
        offsets = points - 0.4
    else:
        offsets, weights = jax.jit(lambda: layer.predict(*inputs))()
    jax.tree.map(assert_close, sown, {"offsets": offsets + 2 * bool(flow), "weights": weights})


@pytest.mark.parametrize(
    ("name", "remove_center"), [("DCNv4", True), thorough("DCNv4", False), thorough("DCNv3", True)]
)
def test_a_blocks_sown_offsets_give_its_output_on_its_own_window(name, remove_center):
    window = {"kernel_size": (3, 5), "strides": (1, 2), "kernel_dilation": (2, 1), "padding": 2}
    options = {"center_feature_scale": False, "dw_kernel_size": None, "offset_scale": 1.5, **window}
    layer, twin = twins(name, **options, remove_center=remove_center, **WIDE)
    x, params = normal(1, 3, 4, 4), jax.device_get(params_of(layer))
    y, sown = captured(layer, twin, (x,))
    first, last = params.get("value_proj", params.get("input_proj")), params["output_proj"]
    geometry = {"strides": (1, 2), "padding": [(2, 2)] * 2, "dilation": (2, 1)}
    # A convolution with this kernel sums each channel's samples, and then projects.
    kernel = np.broadcast_to(last["kernel"], (3, 5, 4, 4))
    values = x @ first["kernel"] + first["bias"]
    fields = sown["offsets"], sown["weights"]
    assert_close(y, oracle.conv(values, kernel, *fields, last["bias"], **geometry))
    assert jax_dcn.sampling_positions(x, sown["offsets"], **window).shape == (1, 3, 2, 2, 15, 2)


@pytest.mark.parametrize("name", OPTIONS)
def test_nothing_is_sown_unless_it_is_asked_for(name):
    (layer, twin), inputs = twins(name), inputs_of(name)
    before = nnx.graphdef(layer)
    jax.eval_shape(lambda: layer(*inputs))
    assert nnx.graphdef(layer) == before
    assert [*jax.eval_shape(lambda: twin.init(jax.random.key(0), *inputs))] == ["params"]


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_that_is_changed_on_an_nnx_layer_takes_effect(name):
    layer, inputs = twins(name)[0], inputs_of(name)
    layer.workspace_bytes = 4321
    assert "4321" in str(jax.make_jaxpr(lambda: layer(*inputs))())


def test_initialisers_and_lists_leave_no_trace_in_an_nnx_graph():
    other = {"kernel_init": nnx.initializers.normal(), "kernel_size": np.array([3])}
    for name in ("DeformConv", "DCNv4"):
        assert nnx.graphdef(twins(name, **other)[0]) == nnx.graphdef(twins(name)[0])


@pytest.mark.parametrize("name", OPTIONS)
def test_linen_has_the_same_options(name):
    arguments = set(inspect.signature(getattr(layers, name).__init__).parameters) - {"self"}
    inputs = {"in_features", "out_features", "context_features", "rngs"}
    options = arguments - inputs - {"kernel_metadata", "bias_metadata"}
    fields = {field.name for field in dataclasses.fields(getattr(linen, name))}
    assert fields - {"conv_general_dilated_cls"} == options | {"features", "parent", "name"}
