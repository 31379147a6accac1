"""`correlate`, B-splines from coefficients and `fill_value`, on their hard inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn
from tests.cases import Correlation, Points, Warp, assert_close, assert_trees_close, thorough

pytestmark = pytest.mark.usefixtures("implementation")


@pytest.mark.parametrize(
    "case",
    [
        Correlation(space=(1, 3), taps=(4, 5), channels=40, dtype="float32"),
        thorough(Correlation(taps=(2, 2), channels=2, dilation=2, dtype="float32")),
        thorough(Correlation(space=(7,), taps=(4,), channels=70, border="wrap")),
        thorough(Correlation(space=(3, 2, 4), taps=(2, 1, 2), channels=36, border="symmetric")),
        thorough(Correlation(taps=(1, 1), workspace_bytes=1, reproducible=True)),
        thorough(Correlation(channels=48, dtype="bfloat16", field_dtype="float32")),
    ],
    ids=str,
)
def test_windows_of_any_size(case):
    case.check()


@pytest.mark.parametrize("channels", [12, thorough(2)])
def test_huge_points_and_a_nan_pixel(channels):
    case = Correlation(channels=channels, border=("edge", "zeros"), space=(6, 7), queries=16)
    operands, cotangent, train = case.operands(), case.cotangent(), case.trainer()
    operands["offsets"][0, 0, :6] = [
        (s * v, 2.5)[::s] for v in (2.0**31, 3e38, np.inf) for s in (1, -1)
    ]
    assert_trees_close(train(operands, cotangent), case.expected(operands, cotangent))
    operands["x"][1, 3, 3, 0] = operands["offsets"][0, 0, 7, 1] = np.nan
    expected = case.expected(operands, cotangent)["result"]
    assert 0 < np.isnan(expected[1]).mean() < 0.5
    assert_close(train(operands, cotangent)["result"], expected)


@pytest.mark.parametrize("shared", ["queries", thorough("offsets")])
def test_queries_and_points_broadcast(shared):
    case = Correlation(channels=12)
    operands, cotangent = case.operands(), case.cotangent()
    one = operands[shared][:, :, :1]
    expected = case.expected(operands | {shared: one.repeat(case.queries, 2)}, cotangent)
    expected[shared] = expected[shared].sum(2, keepdims=True)
    assert_trees_close(case.trainer()(operands | {shared: one}, cotangent), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", thorough("float16")])
def test_half_precision_products_sum_in_float32(dtype):
    x, queries = jnp.ones((4, 4, 4096), dtype), jnp.ones((9, 4096), dtype)
    found = jax.jit(lambda *a: jax_dcn.correlate(*a, window=2))(x, queries, jnp.full((9, 2), 1.25))
    np.testing.assert_array_equal(found, jnp.full((9, 2, 2), 4096, dtype), strict=True)


@pytest.mark.thorough
@pytest.mark.parametrize("border", ["zeros", "edge", "reflect", "symmetric", "wrap"])
def test_a_spline_on_axes_of_one_and_two_pixels(border):
    Points(space=(1, 2), interpolation="bspline", border=border).check()


def test_the_spline_of_a_ramp_has_its_slope():
    def total(at):
        return jax_dcn.sample_points(jnp.arange(9.0)[:, None], at, interpolation="bspline").sum()

    assert_close(jax.jit(jax.grad(total))(np.linspace(1, 6.9, 40)[:, None]), np.ones((40, 1)))


@pytest.mark.parametrize("interpolation", ["linear", thorough("nearest"), thorough("cubic")])
def test_a_fill_reaches_no_sample_that_lies_inside(interpolation):
    case = Points(space=(8, 9), interpolation=interpolation)
    operands, cotangent = case.operands(), case.cotangent()
    operands["offsets"] = operands["offsets"].clip(1.1, 5.9)
    train = jax.jit(lambda fill: case.but(fill=fill).trainer()(operands, cotangent))
    for fill in (np.nan, 1e20):
        assert_trees_close(train(fill), case.expected(operands, cotangent))


@pytest.mark.parametrize(
    "case",
    [
        Warp(fill=7, border=("wrap", "open")),
        thorough(Warp(fill=7, interpolation="cubic")),
        thorough(Points(fill=-1000, interpolation="nearest", border=("zeros", "edge"))),
    ],
    ids=str,
)
def test_a_fill_on_some_axes(case):
    case.check()


def test_a_fill_of_labels_is_exact():
    labels, at = np.array([[2**60 + 1], [5]]), np.array([[-0.6], [0.4], [1.5], [np.inf]])
    found = jax_dcn.sample_points(labels, at, interpolation="nearest", fill_value=-(2**60) - 1)
    assert found.ravel().tolist() == [-(2**60) - 1, 2**60 + 1, -(2**60) - 1, -(2**60) - 1]


@pytest.mark.parametrize("interpolation", ["linear", thorough("cubic")])
def test_a_fill_spares_the_samples_on_the_last_pixels(interpolation):
    x, flow = np.float32(np.arange(6).reshape(1, 6, 1)), np.zeros((1, 6, 2), np.float32)
    flow[0, 2, 1] = 0.3
    warp = jax.jit(lambda v: jax_dcn.warp(x, flow, interpolation=interpolation, fill_value=v))
    for fill in (np.nan, -np.inf, 1e20):
        np.testing.assert_array_equal(warp(fill), warp(0.0))


@pytest.mark.parametrize("fill", [np.nan, thorough(np.inf)])
def test_a_fill_that_a_loss_ignores_leaves_the_gradient_finite(fill):
    def loss(shift):
        at = jnp.array([[0.5], [1.5]]) + shift
        found = jax_dcn.sample_points(jnp.array([[1.0], [3.0]]), at, fill_value=fill)
        return jnp.where(jnp.isfinite(found), found, 0).sum()

    assert jax.jit(jax.value_and_grad(loss))(0.0) == (2, 2)
