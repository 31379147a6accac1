"""Mistakes get an error at trace time that names the argument and the cure."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GOOD = {"x": ones(2, 8, 10, 4), "kernel": ones(3, 3, 4, 6), "offsets": ones(2, 8, 10, 1, 9, 2)}

MISTAKES = [
    ({"x": ones(2, 4, 8, 10)}, "x has shape (2, 4, 8, 10)", "jnp.moveaxis(x, 1, -1)"),
    (
        {"x": ones(2, 4, 8, 4), "offsets": ones(2, 8, 4, 1, 9, 2)},
        "x (2, 4, 8, 4)",
        "channels-first",
    ),
    ({"x": ones(8, 10)}, "x has shape (8, 10)", "channel axis"),
    ({"x": [[1.0]]}, "x is list", "array"),
    ({"kernel": ones(6, 4, 3, 3)}, "kernel has shape (6, 4, 3, 3)", "transpose(2, 3, 1, 0)"),
    ({"kernel": ones(6, 4, 4, 4)}, "K = 24", "OIHW"),
    ({"kernel": ones(4, 6)}, "kernel has shape (4, 6)", "(*taps, C / feature_group_count, F)"),
    ({"kernel": ones(3, 3, 2, 6)}, "expects 2", "feature_group_count=2?"),
    ({"offsets": ones(2, 8, 10, 18)}, "(2, 8, 10, G, 9, 2)", "-1, 9, 2)"),
    ({"offsets": ones(2, 8, 10, 27)}, "unsplit", "first 18 are offsets"),
    ({"offsets": ones(2, 18, 8, 10)}, "offsets has shape (2, 18, 8, 10)", "jax_dcn.compat"),
    ({"offsets": ones(2, 8, 10, 9, 2)}, "offsets has shape", "G and K axes"),
    ({"offsets": ones(2, 8, 10, 1, 9, 3)}, "offsets has shape", "2 spatial axes"),
    ({"offsets": ones(2, 9, 11, 1, 9, 2)}, "a map of size (9, 11)", "into (8, 10)"),
    ({"offsets": ones(2, 1, 1, 1, 9, 2)}, "a map of size (1, 1)", "each output position"),
    ({"offsets": ones(3, 8, 10, 1, 9, 2)}, "batch shape (3,)", "size 1"),
    ({"offsets": ones(2, 8, 10, 3, 9, 2)}, "3 offset groups", "4 channels"),
    ({"strides": 2}, "the input's size", "same strides and padding"),
    ({"mask": ones(2, 8, 10, 9)}, "mask has shape (2, 8, 10, 9)", "mask.reshape"),
    ({"mask": ones(2, 4, 5, 1, 9)}, "mask has shape", "a map of size (4, 5)"),
    ({"mask": ones(5, 8, 10, 1, 9)}, "mask has shape", "batch shape (5,)"),
    ({"mask": ones(2, 8, 10, 4, 9), "offsets": ones(2, 8, 10, 2, 9, 2)}, "2 offset", "mask has 4"),
    ({"feature_group_count": 3}, "feature_group_count is 3", "4 channels"),
    ({"feature_group_count": 4, "kernel": ones(3, 3, 1, 6)}, "feature groups", "6 output"),
    ({"feature_group_count": 0}, "feature_group_count", "at least 1"),
    ({"strides": 0}, "strides", "at least 1"),
    ({"strides": 1.5}, "strides", "expected an int"),
    ({"strides": (1, 1, 1)}, "strides is (1, 1, 1)", "2 spatial axes"),
    ({"kernel_dilation": (1, -1)}, "kernel_dilation", "at least 1"),
    ({"padding": "CIRCULAR"}, "padding is 'CIRCULAR'", "jnp.pad"),
    ({"padding": ((1, 1, 1), 1)}, "padding", "(low, high)"),
    ({"padding": 2**29}, "Spatial axis 0", "2**30 - 1"),
    ({"border": "clamp"}, "border is 'clamp'", "'zeros', 'open'"),
    ({"implementation": "cuda"}, "implementation is 'cuda'", "'jnp', 'ffi'"),
    ({"workspace_bytes": 0}, "workspace_bytes", "at least 1"),
    ({"reproducible": "yes"}, "reproducible is 'yes'", "True or False"),
    ({"precision": "best"}, "best", "recision"),
    ({"bias": ones(4)}, "bias has shape (4,)", "expected (6,)"),
    ({"x": ones(2, 8, 10, 4, dtype=np.uint8)}, "x has dtype uint8", "x.astype(jnp.float32)"),
    ({"kernel": ones(3, 3, 4, 6, dtype=np.complex64)}, "kernel has dtype complex64", "imaginary"),
    ({"offsets": ones(2, 8, 10, 1, 9, 2, dtype=np.int32)}, "offsets has dtype int32", "astype"),
]


@pytest.mark.parametrize(("change", "what", "cure"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_mistake(change, what, cure):
    with pytest.raises((ValueError, TypeError), match=re.escape(what)) as error:
        jax.eval_shape(lambda: jax_dcn.deform_conv(**GOOD | change))
    assert cure in str(error.value)


def test_an_int_kernel_size():
    with pytest.raises(TypeError, match=re.escape("(3,) for 1D, or (3, 3) for 2D")):
        jax_dcn.deform_sample(GOOD["x"], GOOD["offsets"], kernel_size=3)


def test_a_traced_stride():
    with pytest.raises(TypeError, match=r"strides is a traced value.*static_argnames"):
        jax.jit(jax_dcn.deform_conv)(**GOOD, strides=1)


def test_an_unknown_default_implementation(monkeypatch):
    monkeypatch.setenv("JAX_DCN_IMPLEMENTATION", "fast")
    with pytest.raises(ValueError, match="JAX_DCN_IMPLEMENTATION is 'fast'"):
        jax_dcn.deform_conv(**GOOD)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap], ids=["batch", "vmap"])
def test_the_size_limit_is_one_examples(wrap):
    def lower(images, side):
        x = jax.ShapeDtypeStruct((images, side, side, 1), jnp.float32)
        points = jax.ShapeDtypeStruct((images, 3, 2), jnp.float32)
        return jax.jit(wrap(jax_dcn.sample_points)).lower(x, points)

    assert lower(2048, 1021).out_info.shape == (2048, 3, 1)
    with pytest.raises(ValueError, match=r"x is too large: one example's.*2\*\*31 - 1"):
        lower(1, 46339)
