"""`DeformConvTranspose` and `DeformRoIPool`, in NNX and Linen."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_dcn.linen as linen
import jax_dcn.nnx as layers
from tests import region_oracle
from tests.cases import assert_close, assert_trees_close, thorough
from tests.regions import roi_operands

X, BOXES, _ = roi_operands()
WIDE = {"param_dtype": jnp.float64}


def call(layer, *arrays, **options):
    return nnx.jit(lambda layer, *arrays: layer(*arrays, **options))(layer, *arrays)


def random_like(tree):
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: random.normal(0, 0.4, leaf.shape), tree)


@pytest.mark.parametrize(
    ("arguments", "modulation"),
    [
        ({"kernel_size": (3, 2), "strides": (2, 3)}, "sigmoid"),
        thorough({"kernel_size": (4, 3), "strides": (2, 1), "transpose_kernel": True}, "2sigmoid"),
        thorough({"kernel_size": (3, 1), "strides": (2, 2), "padding": "VALID"}, "identity"),
        thorough({"kernel_size": (2, 3), "kernel_dilation": (3, 2), "strides": (2, 2)}, None),
        thorough({"kernel_size": (3, 2), "strides": (2, 2), "padding": ((0, 3), 1)}, "softmax"),
        thorough({"kernel_size": 3, "strides": (2,), "padding": 1, "use_bias": False}, None),
    ],
    ids=str,
)
def test_from_conv_keeps_the_output(arguments, modulation):
    conv, options = nn.ConvTranspose(4, **arguments, **WIDE), {"modulation": modulation}
    params = random_like(jax.eval_shape(conv.init, jax.random.key(0), X))["params"]
    expected = jax.jit(conv.apply)({"params": params}, X)
    layer, upgraded = linen.DeformConvTranspose.from_conv(conv, params, offset_groups=2, **options)
    assert_close(jax.jit(layer.apply)({"params": upgraded}, X), expected)
    fresh = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    assert jax.tree.map(jnp.shape, fresh) == jax.tree.map(jnp.shape, upgraded)

    zeros = {"kernel_init": jax.nn.initializers.zeros}
    twin = nnx.ConvTranspose(3, 4, **arguments, **WIDE, **zeros, rngs=nnx.Rngs(0))
    nnx.update(twin, jax.tree.map(jnp.asarray, params))
    twin = layers.DeformConvTranspose.from_conv(twin, offset_groups=2, **options, rngs=nnx.Rngs(0))
    assert_trees_close(nnx.to_pure_dict(nnx.state(twin)), upgraded)
    assert_close(call(twin, X), expected)


@pytest.mark.thorough
def test_a_grouped_transposed_layer_uses_its_prediction():
    x = np.random.default_rng(1).normal(size=(1, 3, 4))
    layer = linen.DeformConvTranspose(6, (3,), 2, feature_group_count=2, offset_groups=3, **WIDE)
    variables = random_like(jax.eval_shape(layer.init, jax.random.key(0), x))
    offsets, mask = jax.jit(lambda v: layer.apply(v, x, method="predict"))(variables)
    kernel, bias = (variables["params"][name] for name in ("kernel", "bias"))
    kernel = np.concatenate([half.swapaxes(1, 2) for half in np.split(kernel[::-1], 2, -1)], -1)
    expected = region_oracle.conv_transpose(x, kernel, offsets, mask, (5,), 2, 1, 1, 2) + bias
    assert_close(jax.jit(lambda v: layer.apply(v, x, output_shape=(5,)))(variables), expected)


def pack_state(modulated):
    """Of MMCV's pack with 3 channels, 2 x 3 bins and 5 hidden features."""
    shapes = {"offset_fc.0": (5, 18), "offset_fc.2": (5, 5), "offset_fc.4": (12, 5)}
    shapes |= {"mask_fc.0": (5, 18), "mask_fc.2": (6, 5)} if modulated else {}
    state = {f"pool.{name}.weight": np.empty(shape) for name, shape in shapes.items()}
    return random_like(state | {f"pool.{n}.bias": np.empty(s[0]) for n, s in shapes.items()})


def pack(state, ratio):
    """MMCV's packs, in their own layouts, on the oracle."""
    options = {"output_size": (2, 3), "spatial_scale": 0.8, "sampling_ratio": ratio}
    flat = np.moveaxis(region_oracle.roi_align(X, BOXES, **options), -1, 2).reshape(6, -1)

    def sequential(name, indices):
        values = flat
        for index in indices:
            values = np.maximum(values, 0) if index else values
            values = values @ state[f"pool.{name}.{index}.weight"].T
            values = values + state[f"pool.{name}.{index}.bias"]
        return values

    along_x, along_y = (
        sequential("offset_fc", (0, 2, 4)).reshape(2, 3, 2, 2, 3).transpose(2, 0, 1, 3, 4)
    )
    pooled = region_oracle.roi_align(X, BOXES, 0.1 * np.stack([along_y, along_x], -1), **options)
    if "pool.mask_fc.0.bias" not in state:
        return pooled
    return pooled / (1 + np.exp(-sequential("mask_fc", (0, 2)))).reshape(2, 3, 2, 3, 1)


@pytest.mark.parametrize(("modulated", "ratio"), [(True, 2), thorough(False, 0)])
def test_mmcv_packs_load_and_save(modulated, ratio):
    state = pack_state(modulated)
    options = {"output_size": (2, 3), "spatial_scale": 0.8, "sampling_ratio": ratio, **WIDE}
    layer, params = linen.DeformRoIPool.from_torch(state, "pool", **options)
    twin = layers.DeformRoIPool.from_torch(state, "pool", **options)
    assert_close(jax.jit(layer.apply)({"params": params}, X, BOXES), pack(state, ratio))
    assert_close(call(twin, X, BOXES), pack(state, ratio))
    for written in (layer.to_torch(params, "pool"), twin.to_torch("pool")):
        assert_trees_close(written, state, 0)


@pytest.mark.parametrize("front_end", [linen, layers])
def test_the_scale_of_a_pack_is_not_guessed(front_end):
    with pytest.raises(TypeError, match=r"missing .* 'spatial_scale'"):
        front_end.DeformRoIPool.from_torch(pack_state(False), "pool", output_size=(2, 3))


@pytest.mark.thorough
def test_a_new_pool_is_roi_align_and_learns_in_half_precision():
    x, boxes, _ = roi_operands(space=(4, 3, 5), size=(2, 1, 2))
    layer = linen.DeformRoIPool(3, (2, 1, 2), hidden_features=8, modulated=True, dtype="bfloat16")
    variables = jax.jit(layer.init)(jax.random.key(0), x, boxes)

    def loss(variables):
        result = layer.apply(variables, x, boxes)
        return (result**2).sum(), (result, layer.apply(variables, x, boxes, method="predict"))

    gradients, (result, prediction) = jax.jit(jax.grad(loss, has_aux=True))(variables)
    assert [a.dtype.name for a in (result, *prediction)] == ["bfloat16", "float32", "float32"]
    assert_close(result, 0.5 * region_oracle.roi_align(x, boxes, output_size=(2, 1, 2)))
    assert all(gradients["params"][head]["kernel"].any() for head in ("offset_head", "mask_head"))
    assert jax.eval_shape(layer.apply, variables, x, boxes[:, :0]).shape == (2, 0, 2, 1, 2, 3)


def _init(layer, *arrays):
    return jax.eval_shape(layer.init, jax.random.key(0), *arrays)


def _upgrade(conv, **options):
    return linen.DeformConvTranspose.from_conv(conv, {}, **options)


MISTAKES = {
    "output_size is 7": lambda: linen.DeformRoIPool(3, 7),
    "None for adaptive": lambda: linen.DeformRoIPool(3, (7, 7), sampling_ratio=0),
    "offset_scale is inf": lambda: linen.DeformRoIPool(3, (7, 7), offset_scale=np.inf),
    "channels-first": lambda: _init(linen.DeformRoIPool(6, (7, 7)), X, BOXES),
    r"boxes has shape \(4, 5\)": lambda: _init(linen.DeformRoIPool(3, (7, 7)), X, np.ones((4, 5))),
    r"offset_fc.4.weight has shape \(12, 5\).*output_size": lambda: linen.DeformRoIPool.from_torch(
        pack_state(False), "pool", output_size=3, spatial_scale=1
    ),
    r"under \['pool'\]": lambda: linen.DeformRoIPool.from_torch(
        pack_state(False), output_size=3, spatial_scale=1
    ),
    "2D and aligned": lambda: linen.DeformRoIPool(3, (7,)).to_torch({}),
    "modulation is 'x'": lambda: linen.DeformConvTranspose(4, (3,), modulation="x"),
    "4 output features": lambda: _init(linen.DeformConvTranspose(4, (3,), offset_groups=3), X),
    "expected.*ConvTranspose": lambda: _upgrade(nn.Conv(4, (3,))),
    "CIRCULAR": lambda: _upgrade(nn.ConvTranspose(4, (3,), padding="CIRCULAR")),
    "conv sets mask": lambda: _upgrade(nn.ConvTranspose(4, (3,), mask=np.ones(3))),
    "does not take strides": lambda: _upgrade(nn.ConvTranspose(4, (3,)), strides=2),
    "params lacks": lambda: _upgrade(nn.ConvTranspose(4, (3,))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_messages(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
