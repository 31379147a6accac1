"""The transposed convolution: values and gradients, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dcn import deform_conv, deform_conv_transpose
from tests import region_oracle
from tests.cases import assert_close, assert_trees_close, inner, thorough
from tests.regions import (
    TRANSPOSED,
    assert_matches_differences,
    train,
    transposed_operands,
)

pytestmark = pytest.mark.usefixtures("implementation")


def oracle(x, kernel, offsets, mask):
    return region_oracle.conv_transpose(x, kernel, offsets, mask, (6, 4), 2, 0, 1, 2)


def test_values_and_gradients_match_the_oracle():
    operands = transposed_operands()
    result, gradients, cotangent = train(TRANSPOSED, operands)
    assert_close(result, oracle(*operands))
    assert_matches_differences(oracle, operands, cotangent, gradients)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((9, 4), (3, 1, 4), {"feature_group_count": 4, "padding": [(3, -1)], "border": "wrap"}),
        ((7, 6, 4), (3, 2, 4, 3), {"strides": (2, 3), "padding": "VALID", "reproducible": True}),
        ((3, 4, 3, 2), (2, 2, 1, 2, 5), {"kernel_dilation": 2, "workspace_bytes": 3000}),
    ],
    ids=["1D", "2D", "3D"],
)
def test_it_is_the_adjoint(image, kernel, options):
    random, rank = np.random.default_rng(0), len(kernel) - 2
    out = {1: (9,), 2: (3, 2), 3: (3, 4, 3)}[rank]
    samples = (2, *out, 2, np.prod(kernel[:-2]))
    shapes = [(2, *image), (2, *out, kernel[-1]), kernel, (*samples, rank), (1, *samples[1:])]
    u, v, *rest = (random.normal(size=shape) for shape in shapes)

    def direct(v, *rest):
        return inner(deform_conv(u, *rest, **options), v)

    def adjoint(v, *rest):
        return inner(u, deform_conv_transpose(v, *rest, output_shape=image[:-1], **options))

    both = [jax.jit(jax.value_and_grad(f, range(4)))(v, *rest) for f in (adjoint, direct)]
    assert_trees_close(*both)


@pytest.mark.parametrize("dtype", [thorough("bfloat16"), thorough("float16")])
def test_thousands_of_halves_add_up_on_one_pixel(dtype):
    offsets = -np.arange(4096.0, dtype=np.float32).reshape(-1, 1, 1, 1)
    spread = jax.jit(functools.partial(deform_conv_transpose, output_shape=(4096,)))
    result = spread(jnp.ones((4096, 1), dtype), jnp.ones((1, 1, 1), dtype), offsets)
    assert result[0, 0] == 4096
    assert not result[1:].any()


@pytest.mark.parametrize("far", [np.inf, -np.inf, 1e30])
def test_a_far_tap_adds_nothing(far):
    x, kernel, offsets, mask = transposed_operands()
    offsets[0, 1, 1, 0, 2, 1] = far
    result, gradients, _ = train(TRANSPOSED, (x, kernel, offsets, mask))
    offsets[0, 1, 1, 0, 2, 1] = mask[0, 1, 1, 0, 2] = 0
    assert_close(result, oracle(x, kernel, offsets, mask))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_a_nan_offset_makes_its_example_nan():
    x, kernel, offsets, mask = transposed_operands()
    expected = oracle(x, kernel, offsets, mask)
    offsets[0, 1, 1, 0, 2, 1] = expected[0] = np.nan
    result, pull = jax.vjp(jax.jit(TRANSPOSED), x, kernel, offsets, mask)
    assert_close(result, expected)
    x_gradient, kernel_gradient, *_ = pull(np.ones_like(result))
    assert np.isnan(x_gradient[0, 1, 1]).any()
    assert np.isfinite(x_gradient[1:]).all()
    assert np.isnan(kernel_gradient).any()
