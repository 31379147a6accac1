"""Counts of floating-point operations against closed forms, and saving results under remat."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_dcn
from jax_dcn import count_flops


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


# 8 images of 64x64, 9 taps, 64 channels and 32 features: many tiles on every implementation.
CONV = shaped((8, 64, 64, 64), (3, 3, 64, 32), (8, 64, 64, 2, 9, 2), (8, 64, 64, 2, 9))
SAMPLES = 8 * 64 * 64 * 9 * 64
BLEND, PRODUCT = 2 * 4 * SAMPLES, 2 * 32 * SAMPLES
FORWARD = BLEND + PRODUCT
conv = functools.partial(jax_dcn.deform_conv, workspace_bytes=1 << 20)


def gradient(function, argnums):
    return jax.grad(lambda *arrays: function(*arrays).sum(), argnums)


def along(function, index):
    """The JVP in one argument."""

    def tangent(*arrays):
        def moved(array):
            return function(*arrays[:index], array, *arrays[index + 1 :])

        return jax.jvp(moved, (arrays[index],), (arrays[index],))[1]

    return tangent


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (conv, FORWARD),
        (gradient(conv, 0), FORWARD),
        (gradient(conv, 1), FORWARD),
        (gradient(conv, (2, 3)), FORWARD),
        (gradient(conv, (0, 1, 2, 3)), 3 * BLEND + 2 * PRODUCT),
        (along(conv, 2), FORWARD),
        (lambda *arrays: jax.jvp(conv, arrays, arrays), 5 * FORWARD),
        (along(gradient(conv, 0), 2), FORWARD),
        (along(gradient(conv, 0), 0), 0),
        (along(along(along(conv, 2), 2), 2), 4 * FORWARD),
    ],
)
def test_a_convolution_and_its_derivatives(function, expected):
    assert count_flops(function, *CONV) == expected


def attend(value, points, weights):
    return jax_dcn.deform_attention(value, ((4, 4), (2, 2)), points, weights)


@pytest.mark.parametrize(
    ("function", "shapes", "multiply_adds"),
    [
        (
            functools.partial(conv, feature_group_count=2, strides=2),
            [(3, 10, 6), (5, 3, 8), (1, 5, 1, 1, 1)],
            3 * 5 * 5 * (6 * 2 + 3 * 8),
        ),
        (
            functools.partial(jax_dcn.deform_aggregate, kernel_size=(2, 2, 2)),
            [(3, 4, 5, 6), (3, 4, 5, 2, 8, 3)],
            60 * 8 * 6 * 8,
        ),
        (attend, [(2, 20, 6), (2, 7, 3, 4, 2), (2, 7, 3, 4)], 2 * 7 * 4 * 6 * 4),
        (jax.vmap(jax_dcn.warp, (None, 0)), [(4, 5, 3), (7, 4, 5, 2)], 7 * 20 * 3 * 4),
        (functools.partial(jax_dcn.warp, interpolation="nearest"), [(4, 5, 3), (4, 5, 2)], 60),
        (functools.partial(jax_dcn.warp, interpolation="cubic"), [(4, 5, 3), (4, 5, 2)], 60 * 16),
        (
            functools.partial(jax_dcn.warp, interpolation="cubic", workspace_bytes=1),
            [(4, 5, 3), (4, 5, 2)],
            60 * 16,
        ),
        (jax_dcn.sample_points, [(4, 5, 3), (0, 2)], 0),
        (jnp.matmul, [(2, 3, 4), (4, 5)], 2 * 3 * 4 * 5),
    ],
)
def test_other_operators(function, shapes, multiply_adds):
    assert count_flops(function, *shaped(*shapes)) == 2 * multiply_adds


def test_a_plain_convolution_and_its_gradients_cost_the_same():
    def plain(x, kernel):
        return lax.conv_general_dilated(x, kernel, (2, 1), "SAME", feature_group_count=2)

    arrays = shaped((3, 4, 8, 6), (10, 2, 3, 5))
    for function in (plain, gradient(plain, 0), gradient(plain, 1)):
        assert count_flops(function, *arrays) == 2 * (3 * 4 * 6) * 15 * 2 * 10


def test_control_flow():
    x, flow = shaped((4, 5, 6, 3), (4, 5, 6, 2))
    once, warp = 2 * 4 * 360, jax.jit(jax_dcn.warp)

    def thrice(x, flow):
        return lax.fori_loop(0, 3, lambda _, x: warp(x, flow), x)

    def either(x, flow):
        return lax.cond(x.sum() > 0, warp, thrice, x, flow)

    def sharded(x, flow):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
        return jax.shard_map(warp, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))(
            x, flow
        )

    def until_zero(x, flow):
        return lax.while_loop(jnp.any, lambda x: warp(x, flow), x)

    assert count_flops(thrice, x, flow=flow) == count_flops(either, x, flow) == 3 * once
    assert count_flops(sharded, x, flow) == once
    with pytest.raises(ValueError, match="Cannot count a while_loop"):
        count_flops(until_zero, x, flow)


def test_a_named_result_is_saved_where_dots_saveable_recomputes_it():
    def block(*arrays):
        return jnp.sin(checkpoint_name(conv(*arrays), "deformed"))

    def step(function):
        return count_flops(jax.value_and_grad(lambda *arrays: function(*arrays).sum()), *CONV)

    policies = jax.checkpoint_policies
    named = policies.save_only_these_names("deformed")
    both = policies.save_from_both_policies(policies.dots_saveable, named)
    assert step(jax.checkpoint(block, policy=policies.dots_saveable)) == step(block) + FORWARD
    assert step(jax.checkpoint(block, policy=both)) == step(block) == 2 * FORWARD
