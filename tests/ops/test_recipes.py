"""The functions that the docs show, against recorded results and on hard inputs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jax_dcn
from jax_dcn.compat import torch_affine_grid
from tests.cases import assert_close, thorough
from tests.native import ROOT

RECORDED = np.load(ROOT / "tests/data/vectors/flow.npz")


def recipe(page, name):
    text = (ROOT / "docs" / page).read_text()
    namespace = {"jax": jax, "jnp": jnp, "jax_dcn": jax_dcn}
    exec(re.search(rf"^def {name}\(.*?\n\n\n", text, re.DOTALL | re.MULTILINE)[0], namespace)
    return namespace[name]


def assert_as_recorded(case, function, *names):
    """The recording keeps float32."""

    def train(*inputs):
        result, pull = jax.vjp(function, *inputs)
        return result, *pull(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    found = jax.jit(train)(*(RECORDED[f"{case}/in/{name}"].astype(float) for name in names))
    for name, array in zip(["result", *names], found, strict=True):
        assert_close(array, RECORDED[f"{case}/out/{name}"], 2e-7, name)


@pytest.mark.slow
def test_the_raft_lookup_equals_torchvision(implementation):
    def channels_first(*arrays):
        first, second, centres = (jnp.moveaxis(array, 1, -1) for array in arrays)
        found = recipe("recipes.md", "raft_lookup")(first, second, centres[..., ::-1], radius=1)
        return jnp.moveaxis(found, -1, 1)

    assert_as_recorded("raft", channels_first, "first", "second", "centres")


def test_the_raft_lookup_stays_within_float16():
    maps, centres = np.full((1, 2, 2, 256), 16, np.float16), np.zeros((1, 2, 2, 2), np.float32)
    lookup = functools.partial(recipe("recipes.md", "raft_lookup"), levels=1, radius=0)
    assert jax.jit(lookup)(maps, maps, centres).ravel().tolist() == [4096] * 4


@pytest.mark.parametrize("scale", [2, thorough(3)])
def test_dysample_reads_each_group_where_scipy_does(scale):
    random = np.random.default_rng(0)
    x, offsets = random.normal(size=(1, 3, 4, 4)), random.normal(size=(1, 3, 4, 2, scale**2, 2))
    found = jax.jit(recipe("recipes.md", "dysample"), static_argnums=2)(x, offsets, scale)
    rows, columns = pixels = np.indices((3 * scale, 4 * scale))
    for channel in range(4):
        tap = rows % scale * scale + columns % scale
        moves = offsets[0, rows // scale, columns // scale, channel // 2, tap]
        at = (pixels + 0.5) / scale - 0.5 + np.moveaxis(moves, -1, 0)
        expected = ndimage.map_coordinates(x[0, ..., channel], at, order=1, mode="nearest")
        assert_close(found[0, ..., channel], expected, 1e-6)  # The recipe's grid is in float32.


@pytest.mark.parametrize("case", sorted({n.split("/")[0] for n in RECORDED} - {"raft"}))
def test_affine_grid_equals_pytorch(case):
    _, *size, aligned = case.split()
    options = {"size": list(map(int, size)), "align_corners": aligned == "True"}
    assert_as_recorded(case, functools.partial(torch_affine_grid, **options), "theta")


def test_affine_grid_takes_its_size_as_an_array():
    found = torch_affine_grid(np.eye(2, 3)[None], jnp.array([1, 1, 1, 2]))
    assert found.tolist() == [[[[-0.5, 0.0], [0.5, 0.0]]]]


def test_affine_grid_names_the_shapes_that_it_takes():
    with pytest.raises(ValueError, match=r"expected \(N, 2, 3\) with \(N, C, H, W\)"):
        torch_affine_grid(np.eye(2, 3), (1, 1, 4, 4))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax_splatting_takes_any_span_of_importance(dtype):
    @jax.jit
    def train(importance):
        x, flow = jnp.array([[[1], [2], [3]]], dtype), jnp.zeros((1, 3, 2), dtype)
        result, pull = jax.vjp(recipe("sampling.md", "softmax_splat"), x, flow, importance)
        return result.ravel(), pull(jnp.ones_like(result))

    for span in (6, 18, 44, 88, 1000):
        result, gradients = train(np.array([[[0], [span / 2], [span]]], dtype))
        assert result.tolist() == [1, 2, 3]
        assert all(np.isfinite(gradient).all() for gradient in gradients)
    spoilt, _ = train(np.array([[[np.nan], [0], [0]]], dtype))
    np.testing.assert_array_equal(spoilt, [np.nan, 2, 3])
