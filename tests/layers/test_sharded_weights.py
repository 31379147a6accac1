"""The layers with all of their weights sharded, on explicit and automatic meshes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from jax_dcn import linen
from jax_dcn.nnx import DeformConv, DeformConvTranspose, make_deformable
from tests.cases import thorough
from tests.layer_helpers import (
    OPTIONS,
    assert_close,
    built,
    inputs_of,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    twins,
)

MESHES = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda k: k.name)
VARIANTS = [
    *((name, {}) for name in OPTIONS),
    ("DeformConv", {"hidden_features": (2,), "border": "wrap"}),
    ("DeformConvTranspose", {"feature_group_count": 2, "offset_groups": 2}),
    ("DCNv3", {"norm": "batch", "use_running_average": True, "remove_center": True}),
    ("DCNv3", {"norm": "batch"}),
]
ONES = nn.initializers.ones


def mesh_of(kind, count=2):
    return jax.make_mesh((count,), ("d",), (kind,), devices=jax.devices("cpu")[:count])


def on_largest_axis(array):
    axes = [axis for axis in np.argsort(array.shape) if array.shape[axis] % 2 == 0]
    return jax.device_put(array, jax.P(*[None] * axes[-1], "d") if axes else jax.P())


def axes_of(array):
    spec = array.sharding.spec
    return (*spec, *[None] * (array.ndim - len(spec)))


def training(name, options, dtype=np.float64):
    """A function that gives the results and gradients of both front ends, and its arguments."""
    layer, twin = twins(name, **options)
    graph, params, statistics = nnx.split(layer, nnx.Param, ...)
    inputs = inputs_of(name, dtype)
    batch = {n: np.stack([a, a / 2]) for n, a in enumerate(inputs) if isinstance(a, np.ndarray)}

    def step(params, statistics, batch):
        given = [batch.get(n, value) for n, value in enumerate(inputs)]

        def in_nnx(params):
            return nnx.merge(graph, params, statistics, copy=True)(*given)

        def in_linen(params):
            trees = {"params": params, "batch_stats": statistics}
            variables = {name: nnx.to_pure_dict(tree) for name, tree in trees.items()}
            return twin.apply(variables, *given, mutable="batch_stats")[0]

        passes = (jax.vjp(call, params) for call in (in_nnx, in_linen))
        return [(y, *pull(y)) for y, pull in passes]

    return step, (params, jax.tree.map(lambda leaf: abs(leaf).astype(dtype), statistics), batch)


def sharded(params, statistics, batch):
    return *jax.tree.map(on_largest_axis, (params, statistics)), jax.device_put(batch, jax.P("d"))


@pytest.mark.parametrize("dtype", [None, thorough(jnp.bfloat16)])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_the_result_is_sharded_like_the_input_and_a_gradient_like_its_weight(name, options, dtype):
    step, arguments = training(name, options | {"dtype": dtype}, np.float32)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        arguments = sharded(*arguments)
        for y, gradients in jax.jit(step).trace(*arguments).out_info:
            assert axes_of(y) == ("d", *[None] * (y.ndim - 1))
            found, weights = jax.tree.leaves(gradients), jax.tree.leaves(arguments[0])
            assert [*map(axes_of, found)] == [*map(axes_of, weights)]


@pytest.mark.slow
@MESHES
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_sharded_weights_get_the_gradients_of_one_device(name, options, kind):
    step, arguments = training(name, options | {"param_dtype": jnp.float64})
    expected = jax.jit(step)(*arguments)
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(step)(*sharded(*arguments))
    for leaf, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(leaf, exact, rtol=1e-9, atol=1e-11)


@pytest.mark.slow
def test_an_adapter_and_a_batch_norms_statistics_train_with_sharded_weights():
    def step(layer, x):
        loss = nnx.grad(lambda layer: (layer(x) ** 2).sum())
        return nnx.jit(loss)(layer)["mask"]["lora"]["lora_a"][...], layer.dw_norm.mean[...]

    layer, x = twins("DCNv3", norm="batch")[0], normal(2, 5, 4, dtype=np.float32)
    layer.mask = built(lambda rngs: nnx.LoRALinear(4, 6, lora_rank=1, rngs=rngs))
    before, expected = layer.dw_norm.mean[...], step(nnx.clone(layer), x)
    assert not np.allclose(before, expected[1])
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        nnx.update(layer, jax.tree.map(on_largest_axis, nnx.state(layer)))
        for found, exact in zip(step(layer, jax.device_put(x, jax.P("d"))), expected, strict=True):
            assert_close(found, exact, 1e-5)


@pytest.mark.parametrize("name", ["DeformConv", "DeformConvTranspose"])
def test_out_sharding_shards_the_result_and_the_next_layer_takes_that(name):
    (layer, twin), spec = twins(name), jax.P(None, None, "d")

    def results(x):
        y = layer(x, out_sharding=spec)
        return y, twin.apply({"params": params_of(layer)}, y, out_sharding=jax.P("d"))

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        x = jax.device_put(normal(2, 5, 4), jax.P("d"))
        found = jax.jit(results).trace(x).out_info
        with pytest.raises(TypeError, match="out_sharding is 'd'"):
            jax.eval_shape(lambda x: layer(x, out_sharding="d"), x)
    assert [*map(axes_of, found)] == [(None, None, "d"), ("d", None, None)]
    unsharded = jax.eval_shape(
        lambda x: layer(x, out_sharding=jax.typeof(x).sharding), normal(2, 5, 4)
    )
    assert unsharded.shape == found[0].shape


@MESHES
@pytest.mark.parametrize(
    ("features", "axes", "expected"),
    [
        ((4, 4), (None, "d", None), "d"),
        ((4, 8), (None, None, "d"), "d"),
        ((3, 4), (None, None, "d"), None),
    ],
)
def test_from_conv_shards_the_predictor_like_the_kernel(kind, features, axes, expected):
    def make(rngs, plain=nnx.Conv):
        return plain(*features, (3,), kernel_metadata={"out_sharding": axes}, rngs=rngs)

    def upgrade(conv, ours=DeformConv, **options):
        return ours.from_conv(conv, **options, rngs=nnx.Rngs(0))

    with jax.set_mesh(mesh_of(kind, 4)):
        conv = make(nnx.Rngs(0))
        plain = nnx.Conv(*features, (3,), kernel_init=ONES, rngs=nnx.Rngs(0))
        model = nnx.Sequential(conv)
        make_deformable(model, lambda *_: True, rngs=nnx.Rngs(0))
        annotated = [
            model.layers[0],
            upgrade(nnx.eval_shape(lambda: make(nnx.Rngs(0)))),
            nnx.eval_shape(lambda: upgrade(make(nnx.Rngs(0)))),
            upgrade(plain, kernel_metadata={"out_sharding": axes}),
            upgrade(make(nnx.Rngs(0), nnx.ConvTranspose), DeformConvTranspose),
        ]
        plain.kernel.set_value(conv.kernel[...])
    # Arrays that were placed with no metadata keep their sharding too, outside of the mesh's block.
    for layer in (*annotated, upgrade(plain)):
        assert axes_of(layer.kernel.get_value()) == axes
        assert axes_of(layer.predictor.kernel.get_value()) == (None, expected, None)
    for layer in annotated[:2]:
        assert layer.predictor.kernel.out_sharding == (None, expected, None)

    box = nn.Partitioned(conv.kernel.get_value(), axes)
    flax_conv = nn.Conv(features[1], (3,), use_bias=False)
    _, params = linen.DeformConv.from_conv(flax_conv, {"kernel": box})
    box = params["predictor"]["kernel"]
    assert box.names == axes_of(box.value) == (None, expected, None)
