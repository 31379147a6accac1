"""What a bfloat16 layer keeps in float32, and what it does not."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util

from jax_dcn import nnx as layers
from tests.cases import thorough
from tests.layer_helpers import (
    OPTIONS,
    assert_close,
    inputs_of,
    normal,
    one_implementation,  # noqa: F401
    params_of,
    twins,
)

HALF = jnp.bfloat16
VARIANTS = [*((name, {}) for name in OPTIONS), ("DeformConv", {"hidden_features": (2,)})]


def test_set_attributes_keeps_a_far_offset_to_a_fraction_of_a_pixel():
    layer = twins("DeformConv")[0]
    layer.predictor.kernel[...] = np.zeros((3, 4, 6), np.float32)
    layer.predictor.bias[...] = np.full(6, 20.06, np.float32)
    layer.set_attributes(dtype=HALF)
    offsets, _ = nnx.jit(layers.DeformConv.predict)(layer, *inputs_of("DeformConv", HALF))
    np.testing.assert_array_equal(offsets, np.float32(20.06))


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@pytest.mark.parametrize(("first", "then"), [(None, HALF), thorough(HALF, None)])
def test_set_attributes_gives_the_program_of_the_constructors_dtype(name, options, first, then):
    changed, made = (twins(name, **options, dtype=dtype)[0] for dtype in (first, then))
    changed.set_attributes(dtype=then)

    def program(layer):
        loss = nnx.value_and_grad(lambda layer: layer(*inputs_of(name, HALF)).sum())
        return jax.jit(loss).lower(layer).as_text()

    assert program(changed) == program(made)


def gradient_programs(name, inputs, **options):
    """The jaxpr of an NNX layer's gradient, and that of its twin's."""
    layer, twin = twins(name, **options)
    graph, state = nnx.split(layer)
    for function, params in (
        (lambda state: nnx.merge(graph, state)(*inputs), state),
        (lambda params: twin.apply({"params": params}, *inputs), params_of(layer)),
    ):
        yield str(
            jax.make_jaxpr(jax.grad(lambda p, f=function: f(p).sum(dtype=np.float32)))(params)
        )


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (HALF, {"dtype": HALF}),
        thorough(np.float32, {"dtype": HALF}),
        thorough(HALF, {"param_dtype": HALF}),
    ],
)
def test_only_a_heads_forward_product_is_float32_and_every_sum_is(name, options, dtype, given):
    heads = {"DCNv3": 3, "DCNv4": 2, "DeformAttention": 2, "DeformRoIPool": 2}.get(name, 1)
    for program in gradient_programs(name, inputs_of(name, dtype), **options, **given):
        products = re.findall(r":(\w+)\[[\d,]*\] = (?:dot_general|conv_general_dilated)", program)
        assert products.count("f32") == heads
        assert products.count("bf16") >= heads
        assert set(re.findall(r":(\w+)\[[\d,]*\] = reduce_sum", program)) == {"f32"}


@pytest.mark.parametrize("name", ["DCNv3", thorough("DCNv4"), thorough("DeformConv")])
def test_a_bias_gradient_over_many_positions_is_that_of_float32(name):
    x = (1 + 0.1 * normal(6000, 4)).astype(HALF)

    def gradients(dtype):
        layer = twins(name, dtype=dtype)[0]
        found = nnx.jit(nnx.grad(lambda layer: layer(x).sum(dtype=np.float32)))(layer)
        return traverse_util.flatten_dict(nnx.to_pure_dict(found), sep="/")

    found, expected = gradients(HALF), gradients(np.float32)
    np.testing.assert_array_equal(found.get("output_proj/bias", found.get("bias")), 6000)
    for path in {"input_proj/bias", "value_proj/bias"} & set(found):
        assert_close(found[path], expected[path], 0.02)


@pytest.mark.parametrize("name", ["DeformConv", thorough("DeformAttention")])
def test_a_head_has_forward_mode_and_second_derivatives(name):
    first, *others = inputs_of(name, HALF)

    def derivatives(dtype):
        graph, state = nnx.split(twins(name, dtype=dtype)[0])

        def loss(state, x):
            return (nnx.merge(graph, state).predict(x, *others[1:])[0] ** 2).sum()

        def penalty(state, x):
            return (jax.grad(loss, 1)(state, x) ** 2).sum()

        point = state, first.astype(np.float32)
        return (
            jax.jvp(loss, point, point),
            jax.jvp(jax.grad(loss, (0, 1)), point, point),
            jax.grad(penalty)(*point),
        )

    found, expected = (
        jax.tree.leaves(jax.jit(derivatives, static_argnums=0)(d)) for d in (HALF, None)
    )
    assert found[0] == expected[0]
    for leaf, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(leaf, exact, rtol=0, atol=0.02 * abs(exact).max())
