"""`torch_interpolate`, against data/record_interpolate.py's results."""

import doctest
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_array_equal

from jax_dcn.compat import _interpolate, torch_interpolate
from tests.cases import assert_close, assert_trees_close
from tests.ops.test_compat import load, recorded, run

CASES = [key.removesuffix("/attrs") for key in recorded("interpolate") if key.endswith("/attrs")]


def example(case="bilinear_aligned"):
    inputs, attributes, expected = load("interpolate", case)
    cotangent = recorded("interpolate")[f"{case}/cotangent"]
    return inputs["input"], attributes, cotangent, expected


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(case):
    x, attributes, cotangent, expected = example(case)
    assert_trees_close(run(torch_interpolate, {"input": x}, attributes, cotangent), expected, 1e-11)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_narrow_floats_keep_their_dtype_under_strict_promotion(dtype):
    x, attributes, cotangent, expected = example()
    x, cotangent = jnp.asarray(x, dtype), jnp.asarray(cotangent, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = run(torch_interpolate, {"input": x}, attributes, cotangent)
    assert {array.dtype.name for array in found.values()} == {dtype}
    assert_trees_close(found, expected)


@pytest.mark.parametrize("labels", [np.array([2**31 - 1, -7], np.int32), np.array([True, False])])
def test_nearest_copies_labels_exactly(labels):
    found = torch_interpolate(labels[None, None], scale_factor=3)
    assert_array_equal(found[0, 0], labels.repeat(3), strict=True)


# What PyTorch 2.14.1 gives on a CPU. Rounding its results in float64 would change several entries.
BYTES = {
    "bilinear": [0, 37, 133, 215, 221, 50, 48, 101, 138, 106, 74, 93, 122, 106, 28, 64, 157, 189],
    "bicubic": [0, 19, 141, 241, 236, 55, 25, 89, 146, 104, 82, 91, 127, 99, 1, 54, 170, 226],
}


@pytest.mark.parametrize("mode", BYTES)
def test_bytes_are_rounded_as_in_pytorch(mode):
    x = np.uint8(np.arange(12) ** 2 * 53 % 256).reshape(1, 1, 3, 4)
    with jax.numpy_dtype_promotion("strict"):
        found = torch_interpolate(x, (4, 5), mode=mode)
    assert_array_equal(found.ravel()[:18], np.uint8(BYTES[mode]), strict=True)


def test_a_nan_reaches_only_its_neighbours():
    def nans(x, cotangent):
        found = run(torch_interpolate, {"input": x}, {"size": 3, "mode": "linear"}, cotangent)
        return [np.flatnonzero(np.isnan(found[name])).tolist() for name in ("output", "grad_input")]

    x, cotangent = np.ones((1, 1, 12)), np.ones((1, 1, 3))
    x[..., 1] = cotangent[..., 2] = np.nan
    assert nans(x, cotangent) == [[0], [9, 10]]


def test_vmap_and_forward_mode_over_reverse():
    x, attributes, cotangent, expected = example("linear_many_readers")
    resize = functools.partial(torch_interpolate, **attributes)

    def slope(x, cotangent):
        return jax.grad(lambda x: (cotangent * resize(x) ** 2).sum() / 2)(x)

    @jax.jit
    @jax.vmap
    def tangents(x, cotangent):
        along = functools.partial(jax.jvp, primals=(x,), tangents=(x,))
        return along(resize)[1], along(lambda x: slope(x, cotangent))

    tangent, (gradient, curvature) = tangents(x[:, None], cotangent[:, None])
    assert_close(tangent[:, 0], expected["output"])
    assert_close(curvature, gradient)  # The gradient is linear in x.


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_a_sharded_batch_stays_on_its_devices(kind):
    x, attributes, cotangent, expected = example("linear_many_readers")

    def step(x, cotangent):
        output, pull = jax.vjp(functools.partial(torch_interpolate, **attributes), x)
        return {"output": output, "grad_input": pull(cotangent)[0]}

    axis_type = jax.sharding.AxisType["Explicit" if kind == "Manual" else kind]
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
    if kind == "Manual":
        step = jax.shard_map(step, mesh=mesh, out_specs=jax.P("batch"))
    with jax.set_mesh(mesh):
        arrays = jax.device_put((x, cotangent), jax.P("batch"))
        program = jax.jit(step).lower(*arrays).compile()
        found = program(*arrays)
    assert "all-" not in program.as_text()
    assert all(len(array.addressable_shards[0].data) == 1 for array in found.values())
    assert_trees_close(found, expected)


@pytest.mark.parametrize("case", ["bicubic_quarter", "linear_many_readers", "nearest_scaled"])
def test_no_check_of_checkify_fails(case):
    x, attributes, cotangent, expected = example(case)
    gradient = jax.grad(lambda x: (torch_interpolate(x, **attributes) * cotangent).sum())
    error, found = jax.jit(checkify.checkify(gradient, checkify.all_checks))(x)
    error.throw()
    assert_close(found, expected["grad_input"])


def test_an_empty_batch():
    assert torch_interpolate(np.ones((0, 2, 3)), 5, mode="linear").shape == (0, 2, 5)


@pytest.mark.parametrize(
    "case",
    [
        "linear_to_one",
        "bilinear_aligned",
        "bicubic_quarter",
        "nearest_rounded",
        "nearest_exact_rounded",
    ],
)
def test_free_sizes(case):
    x, attributes, cotangent, expected = example(case)

    def step(x, cotangent):
        free = {"size": cotangent.shape[2:]} if "size" in attributes else {}
        output, pull = jax.vjp(functools.partial(torch_interpolate, **attributes | free), x)
        return {"output": output, "grad_input": pull(cotangent)[0]}

    result = "n, c, p, q" if "size" in attributes else "n, c, floordiv(h, 4), floordiv(w, 4)"
    shapes = ("n, c, w", "n, c, p") if x.ndim == 3 else ("n, c, h, w", result)
    specs = jax.export.symbolic_args_specs((x, cotangent), shapes)
    found = jax.export.export(jax.jit(step))(*specs).call(x, cotangent)
    assert_trees_close(found, expected, 1e-11)


def test_a_free_size_refuses_a_factor_that_must_be_rounded():
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2, w"), np.float32)
    with pytest.raises(ValueError, match=r"value 1\.7, but input has a free spatial size"):
        jax.eval_shape(functools.partial(torch_interpolate, scale_factor=1.7), free)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of size and scale_factor"),
        ({"size": 2, "scale_factor": 2}, "exactly one of size and scale_factor"),
        ({"size": 2, "mode": "cubic"}, "mode is 'cubic'; expected one of"),
        ({"size": 2, "mode": "area"}, "mode is 'area'.*jax.image.resize"),
        ({"size": 2, "mode": "bilinear", "antialias": True}, "antialias is True.*jax.image.resize"),
        ({"size": 2, "recompute_scale_factor": True}, "needs scale_factor, not size"),
        ({"size": 2, "mode": "bicubic", "input": np.ones((1, 1, 3))}, "Pass mode='linear'"),
        ({"size": 2, "mode": "linear"}, "Pass mode='bilinear'"),
        ({"size": 2, "align_corners": False}, "takes only None"),
        ({"size": 2, "mode": "bilinear", "align_corners": "no"}, "expected True or False"),
        ({"size": (1, 2, 6, 8)}, "The batch and the channels come first"),
        ({"size": 2.0}, "expected an int"),
        ({"size": 0}, "expected at least 1"),
        ({"scale_factor": 0.25}, r"would become \(0, 1\)"),
        ({"scale_factor": np.nan}, "finite number above 0"),
        ({"scale_factor": "2"}, "expected a number"),
        ({"size": 2, "input": np.ones((3, 4))}, "with a batch axis"),
        ({"size": 2, "input": np.ones((1, 1, 0))}, "none of them empty"),
        ({"size": 2, "input": np.ones((1, 1, 3), int), "mode": "linear"}, "has dtype int"),
    ],
)
def test_messages(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torch_interpolate(**{"input": np.ones((1, 2, 3, 4))} | arguments)


def test_the_docstring_runs():
    failed, attempted = doctest.testmod(_interpolate)
    assert attempted
    assert not failed
