"""The transposed convolution's arguments, and its agreement with `lax.conv_transpose`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jax_dcn import deform_conv_transpose
from tests.cases import assert_close, thorough
from tests.regions import TRANSPOSED
from tests.regions import transposed_operands as spread_operands


@pytest.mark.parametrize(
    ("padding", "strides", "dilation"),
    [("SAME", (2, 3), (1, 1)), thorough("VALID", (2, 3), (2, 1))],
)
def test_zero_offsets_give_lax_conv_transpose(padding, strides, dilation):
    x, kernel, offsets, _ = spread_operands()
    bias = np.arange(3.0)

    @jax.jit
    def both(x, kernel):
        plain = jax.lax.conv_transpose(x, kernel, strides, padding, dilation, transpose_kernel=True)
        options = {"strides": strides, "padding": padding, "kernel_dilation": dilation}
        options |= {"output_shape": plain.shape[1:3], "bias": bias}
        return deform_conv_transpose(x, kernel, 0 * offsets, **options), plain + bias

    assert_close(*both(x, kernel))


def test_the_transposed_gradient_keeps_no_image_of_zeros():
    operands = spread_operands()
    result, pull = jax.eval_shape(lambda *arrays: jax.vjp(TRANSPOSED, *arrays), *operands)
    program = jax.make_jaxpr(lambda pull, g: pull(g))(pull, result).jaxpr

    def equations(jaxpr):  # Newer releases of JAX keep an operator's call as a call.
        yield from jaxpr.eqns
        for inner in subjaxprs(jaxpr):
            yield from equations(inner)

    terms = [eqn for eqn in equations(program) if eqn.primitive.name == "deform"]
    images = {v for eqn in terms for v in eqn.invars if v.aval.shape == result.shape}
    assert (len(terms), len(images)) == (2, 1)


@pytest.mark.thorough
def test_transposing_no_pixels_gives_the_bias():
    x, kernel, offsets = jnp.ones((0, 4)), jnp.ones((3, 2, 4)), jnp.ones((0, 1, 3, 1))
    options = {"output_shape": (2,), "padding": "VALID", "bias": np.array([1.0, 2.0])}
    assert deform_conv_transpose(x, kernel, offsets, **options).tolist() == [[1, 2], [1, 2]]


X, KERNEL, OFFSETS, MASK = spread_operands()
MISTAKES = {
    r"\(7, 4\).*into \(4, 2\).*\(3, 2\)": {"output_shape": (7, 4)},
    "each of the 2 spatial axes": {"output_shape": (2, 6, 4, 6)},
    "output_shape has the value 6.0": {"output_shape": (6.0, 4)},
    r"kernel has shape \(3, 2, 4, 3\).*jnp.flip": {"kernel": KERNEL.swapaxes(2, 3)},
    "channels-first": {"x": np.moveaxis(X, -1, 1)},
    "feature_group_count is 3": {"feature_group_count": 3},
    r"offsets has shape \(2, 6, 4, 3, 6, 2\).*pixel of x": {
        "offsets": np.tile(OFFSETS, (2, 2, 1, 1, 1))
    },
    "4 offset groups.*6 channels of the result": {"mask": MASK[..., [0] * 4, :]},
    "K = 6 taps, not 5": {"offsets": OFFSETS[..., :5, :]},
    r"bias has shape \(4,\); expected \(6,\)": {"bias": np.ones(4)},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_transposed_messages(message):
    with pytest.raises((TypeError, ValueError), match=message):
        TRANSPOSED(**{"x": X, "kernel": KERNEL, "offsets": OFFSETS} | MISTAKES[message])
