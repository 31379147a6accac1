"""Every operator outside `jit`, and under JAX's strict and debugging modes."""

import functools
import logging

import jax
import numpy as np
import pytest

import jax_dcn
from jax_dcn import compat
from tests.cases import (
    Attention,
    Boxes,
    Case,
    Correlation,
    Points,
    Splat,
    Transposed,
    Warp,
    thorough,
)

pytestmark = pytest.mark.usefixtures("implementation")

HALF = {"dtype": "bfloat16", "field_dtype": "float32"}


@pytest.mark.parametrize(
    "case",
    [
        Warp(border="reflect", **HALF),
        thorough(Case(bias=True, **HALF)),
        thorough(Case("aggregate", border="symmetric", dtype="float16")),
        thorough(Transposed(**HALF)),
        thorough(Attention(**HALF)),
        thorough(Points(interpolation="nearest", border="wrap", **HALF)),
        thorough(Splat(interpolation="cubic", border="edge", **HALF)),
        thorough(Boxes(aligned=False, **HALF)),
        thorough(Boxes(ratio=None, indexed=True, **HALF)),
    ],
    ids=str,
)
@pytest.mark.only("jnp", "ffi")
def test_strict_promotion_and_debugging(case):
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
        jax.disable_jit(),
    ):
        case.check()


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.only("jnp")
def test_the_other_functions_trace_under_strict_promotion():
    def everything(x, kernel, offsets, labels, boxes):
        at, window = offsets[0, :, :, 0, 0], {"kernel_size": (3, 3)}
        maps = {"a": x.transpose(0, 3, 1, 2), "b": x.transpose(0, 3, 1, 2)[..., ::2, ::2]}
        pooling = {"featmap_names": ["a", "b"], "output_size": 2, "sampling_ratio": 0}
        return [
            jax_dcn.deform_conv(x, kernel, offsets),
            jax_dcn.deform_conv_transpose(x, kernel, offsets, output_shape=(4, 4)),
            jax_dcn.sampling_positions(x, offsets, **window),
            jax_dcn.offset_summary(x, offsets, **window),
            compat.torchvision_multi_scale_roi_align(maps, [boxes], [(16, 16)], **pooling),
            jax_dcn.spline_coefficients(x, 2, border=("zeros", "reflect")),
            compat.spline_filter(labels),
            *(
                compat.map_coordinates(image, [at[..., 0], labels], order, mode, cval=1)
                for image in (x[0, ..., 0], labels)
                for order in (0, 1, 3)
                for mode in ("constant", "nearest", "wrap", "mirror", "reflect")
            ),
        ]

    arrays = shaped(1, 4, 4, 2), shaped(3, 3, 2, 2, dtype="float32"), shaped(1, 4, 4, 1, 9, 2)
    arrays += shaped(4, 4, dtype="int32"), shaped(3, 4)
    expected = jax.eval_shape(functools.partial(everything), *arrays)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(everything, *arrays) == expected


@pytest.mark.only("jnp", "ffi")
@pytest.mark.parametrize(
    "case",
    [
        Boxes(ratio=None, indexed=True, count=40),
        thorough(Boxes(workspace_bytes=2000)),
        thorough(Warp(interpolation="cubic", workspace_bytes=2000)),
        thorough(Splat("warp")),
    ],
    ids=str,
)
def test_a_second_call_outside_jit_compiles_nothing(case, caplog):
    def compilations():
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            jax.vjp(case.apply, case.operands())[1](case.cotangent())
        return caplog.text.count("Compiling")

    assert compilations() > 0
    assert compilations() == 0


@pytest.mark.only("ffi")
@pytest.mark.parametrize(
    "case",
    [
        Warp(fill=1),
        Case(bias=True),
        *map(thorough, [Attention(), Boxes(), Correlation(), Splat("warp"), Transposed()]),
    ],
    ids=str,
)
def test_a_call_outside_jit_is_one_program(case, caplog):
    operands = jax.device_put(case.operands())
    jax.clear_caches()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        case.apply(operands)
    assert caplog.text.count("Compiling") == 1


@pytest.mark.thorough
def test_float32_points_in_a_float64_image_a_point_at_a_time():
    Points(space=(4,), batch=3, channels=1, field_dtype="float32", workspace_bytes=1).check(
        offsets=np.float32(np.linspace(-1, 4, 21).reshape(3, 7, 1))
    )
    x, points = np.arange(12.0).reshape(3, 4, 1), np.full((1, 5, 1), 1.5, np.float32)
    slopes = jax.grad(lambda p: jax_dcn.sample_points(x, p, workspace_bytes=1).sum())(points)
    np.testing.assert_array_equal(slopes, np.full_like(points, 3), strict=True)
