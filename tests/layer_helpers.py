"""What the tests of the Flax layers share."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

from jax_dcn import linen
from jax_dcn import nnx as layers

POINTS = {"num_heads": 2, "points_per_level": (2,)}
BLOCK = {"kernel_size": (3,), "offset_groups": 2, "center_feature_scale": True}
OPTIONS = {
    "DeformConv": {"kernel_size": (3,)},
    "DeformConvTranspose": {"kernel_size": (3,), "strides": 2},
    "DCNv3": BLOCK,
    "DCNv4": BLOCK | {"dw_kernel_size": (3,)},
    "DeformAttention": POINTS,
    "DeformRoIPool": {"output_size": (2, 1), "hidden_features": 3, "modulated": True},
}


@pytest.fixture(autouse=True)
def one_implementation(pytestconfig, monkeypatch):
    """Import it to run a module's tests on the implementation that compiles soonest.

    A test that takes the `implementation` fixture still runs on each.
    """
    if "ffi" in pytestconfig.getoption("implementations").split(","):
        monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", "ffi")


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def built(make):
    """The NNX layer `make(rngs)` with random parameters: zero predictors hide layout mistakes."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    rng = np.random.default_rng(1)
    state = jax.tree.map(lambda leaf: (0.3 * rng.normal(size=leaf.shape)).astype(leaf.dtype), state)
    return nnx.merge(graph, jax.device_put(state))


def twins(name, **options):
    """An NNX layer of 4 channels with random parameters, and the Linen layer like it."""
    options, sizes = OPTIONS[name] | options, (4, 4) if name.startswith("DeformConv") else (4,)
    layer = built(lambda rngs: getattr(layers, name)(*sizes, **options, rngs=rngs))
    return layer, getattr(linen, name)(4, **options)


def inputs_of(name, dtype=np.float64):
    if name == "DeformAttention":
        query, value = normal(3, 4, dtype=dtype), normal(6, 4, dtype=dtype)
        return query, value, ((2, 3),), np.full((3, 1, 2), 0.4, dtype)
    if name == "DeformRoIPool":
        return normal(4, 5, 4, dtype=dtype), np.array([[0.5, 1, 3, 4.5]], dtype)
    return (normal(5, 4, dtype=dtype),)


def params_of(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def shapes_of(params):
    return {name: leaf.shape for name, leaf in traverse_util.flatten_dict(params, sep="/").items()}


@nnx.jit
def run(layer, *inputs):
    return layer(*inputs)


def assert_close(found, expected, tolerance=1e-11):
    assert np.shape(found) == np.shape(expected)
    scale = np.abs(np.asarray(expected, np.float64)).max()
    assert scale > 0
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def assert_trains(make, *inputs):
    """A layer's derivative along a random direction is that of its finite differences."""
    graph, params = nnx.split(built(make))
    direction = jax.tree.map(lambda leaf: normal(*leaf.shape, seed=2), params)
    # A new function each time, since jit's cache does not know the default implementation.
    step = jax.jit(jax.value_and_grad(lambda p: (nnx.merge(graph, p)(*inputs) ** 2).sum()))

    def moved(distance):
        return step(jax.tree.map(lambda a, b: np.asarray(a) + distance * b, params, direction))

    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, moved(0)[1], direction)))
    assert_close(slope, (float(moved(1e-7)[0]) - float(moved(-1e-7)[0])) / 2e-7, 1e-6)


def recorded(case):
    """The state, the inputs and the output that data/record_checkpoints.py recorded."""
    with np.load(Path(__file__).parent / "data" / "checkpoints.npz") as file:
        arrays = {name: file[name] for name in file if name.startswith(f"{case}/")}
    found = traverse_util.unflatten_dict(arrays, sep="/")[case]
    return found["state"], [found[name] for name in ("x", "context") if name in found], found["y"]
