"""The custom calls, made by hand.

Exported programs hold these target names, buffer names and attributes, so the first test pins a
stored format. The others check that inconsistent buffers are an error.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import native
from tests.cases import Case, assert_close, assert_trees_close

pytestmark = pytest.mark.only("ffi", "cuda_host")

CASE = Case("sample", space=(4, 5), strides=(1, 2), dilation=(2, 1), dtype="float32", border="open")
CASE = CASE.but(padding=((1, 3), (1, 1)))
ROWS = 2 * 4 * 3
ATTRIBUTES = {
    "out": (4, 3),
    "taps": (3, 2),
    "strides": (1, 2),
    "pad_low": (1, 1),
    "dilation": (2, 1),
    "open_border": True,
}
SEPARABLE = {
    "pool": {"bins": (2, 3), "sizes": (4, 5, 2, 3), "ratio": np.int64(0)},
    "cubic": {
        **dict.fromkeys(("out", "taps"), (1, 1)),
        **dict.fromkeys(("strides", "pad_low", "dilation", "borders"), (0, 0)),
        "levels": (4, 5, 1),
        "spline": False,
    },
}


def call(target, operands, results, **changes):
    attributes = {"operands": " ".join(operands), "results": " ".join(results)}
    on_cpu = {"operator": "sample", "workspace_bytes": np.int64(1000)}
    usual = ATTRIBUTES | (on_cpu if target.startswith("cpu") else {})
    attributes |= SEPARABLE.get(target.partition("_")[2], usual) | changes
    attributes = {
        n: np.array(v, np.int64) if type(v) is tuple else v for n, v in attributes.items()
    }
    function = jax.ffi.ffi_call(f"jax_dcn_{target}_v1", list(results.values()))
    return jax.block_until_ready(jax.jit(lambda *a: function(*a, **attributes))(*operands.values()))


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def calls(implementation):
    """The target, operands and results of a valid forward call and a valid backward call."""
    arrays = CASE.operands()
    point = {
        "x": arrays["x"],
        "offsets": arrays["offsets"].reshape(ROWS, 2, 6, 2),
        "mask": arrays["mask"].reshape(ROWS, 2, 6),
    }
    gradients = {f"{name}_gradient": like(*array.shape) for name, array in point.items()}
    cotangent, columns = {"cotangent": CASE.cotangent().reshape(ROWS, 6, 4)}, like(ROWS, 6, 4)
    if implementation == "ffi" and jax.default_backend() == "cpu":
        return [
            ("cpu_forward", point, {"result": columns}),
            ("cpu_backward", point | cotangent, gradients),
        ]
    point["start"] = np.zeros(1, np.int32)
    return [
        ("cuda_sample", point, {"columns": columns}),
        ("cuda_backward", point | cotangent | {"x_total": 0 * point["x"]}, gradients),
    ]


def test_version_1_keeps_its_meaning(calls):
    expected = CASE.expected(CASE.operands(), CASE.cotangent())
    found = [array for each in calls for array in call(*each)]
    for array, name in zip(found, ("result", "x", "offsets", "mask"), strict=True):
        assert_close(array.reshape(expected[name].shape), expected[name])


def refused(*arguments, **changes):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jax_dcn: "):
        call(*arguments, **changes)


@pytest.fixture
def separable_calls(calls):
    """Valid calls of RoIAlign and cubic sampling. Ones blend to ones, and spread to their sum."""
    platform, x = calls[0][0].partition("_")[0], np.ones((2, 20, 4), np.float32)
    pool = {"x": x, "x_1": x[:, :6], "boxes": np.ones((2, 4), np.float32) / 2}
    pool |= {"offsets": np.zeros((2, 1, 6, 2), np.float32), "sources": np.int32([[0, 0], [0, 1]])}
    cubic = {"x": x, "offsets": np.full((2, 1, 1, 2), 1.5, np.float32)}
    found = []
    for name, operands, result in (("pool", pool, like(2, 6, 4)), ("cubic", cubic, like(2, 4))):
        gradients = {f"{n}_gradient": like(*a.shape) for n, a in operands.items() if n != "sources"}
        backward = operands | {"cotangent": np.ones(result.shape, np.float32)}
        target = f"{platform}_{name}"
        found += [(target, operands, {"result": result}), (target, backward, gradients)]
    return found


def test_the_separable_calls_keep_their_meaning(separable_calls):
    pooled, spread, blended, scattered = (call(*each) for each in separable_calls)
    for (result,) in (pooled, blended):
        assert_close(result, np.ones(result.shape))
    assert_close(jnp.stack([g.sum((1, 2)) for g in spread[:2]]), [[24, 0], [0, 24]])
    assert_close(scattered[0].sum((1, 2)), [4, 4])


def test_unknown_attributes_and_buffers(calls, separable_calls):
    for target, operands, results in (*calls, *separable_calls):
        refused(target, operands, results, antialias=True)
        refused(target, operands | {"depths": operands["x"]}, results)
        refused(target, operands, results | {"depths_gradient": like(2, 4)})


@pytest.mark.thorough
def test_inconsistent_separable_calls(separable_calls):
    changes = {
        "pool": [
            {"bins": (3, 3)},
            {"sizes": (4, 5)},
            {"sizes": (4, 5, 3, 3)},
            {"ratio": np.int64(-1)},
        ],
        "cubic": [{"borders": (1, 0)}, {"pad_low": (2**30 - 1, 0)}, {"levels": (5, 5, 1)}],
    }
    for target, operands, results in separable_calls:
        for change in changes[target.partition("_")[2]]:
            refused(target, operands, results, **change)
        for name, array in operands.items():
            for wrong in (array[..., :-1], array[None, None], array.astype(np.int8)):
                refused(target, operands | {name: wrong}, results)
        for name, spec in results.items():
            refused(target, operands, results | {name: like(1, *spec.shape[1:])})


def test_inconsistent_buffers(calls):
    for target, operands, results in calls:
        for name, array in operands.items():
            wrongs = [array[..., :-1], array[None, None], array.astype(np.int8)]
            wrongs += [array[:-1]] if name != "x" else [array[:1]]
            for wrong in wrongs:
                refused(target, operands | {name: wrong}, results)
            if name not in ("mask", "x_total", "start"):
                refused(target, {n: a for n, a in operands.items() if n != name}, results)
        for name, spec in results.items():
            refused(target, operands, results | {name: like(1, *spec.shape[1:])})
            refused(target, operands, results | {name: like(*spec.shape, dtype=jnp.int32)})


@pytest.mark.parametrize(
    "change",
    [
        {"taps": (3, 3)},
        {"taps": (1, 1, 1, 6)},
        {"out": (2, 3)},
        {"out": (0, 3)},
        {"out": (2**29, 2**29)},
        {"strides": (1,)},
        {"strides": (2**29, 1)},
        {"pad_low": (-(2**40), 0)},
        {"open_border": "yes"},
        {"image_positions": np.int64(13)},
        {"levels": (4, 5, 6)},
    ],
    ids=str,
)
def test_inconsistent_attributes(calls, change):
    for each in calls:
        refused(*each, **change)


@pytest.mark.parametrize(
    "levels",
    [(4, 4, 6), (4, 5, 5), (4, 5), (-4, -5, 6), (4, 4, 7, 2, 2, -1), (1, 1, 0) * 8 + (3, 4, 6)],
)
def test_inconsistent_levels(calls, levels):
    target, operands, results = calls[0]
    flat = operands | {"x": operands["x"].reshape(2, 20, 4)}
    np.testing.assert_array_equal(
        call(target, flat, results, levels=(4, 5, 6)), call(target, operands, results)
    )
    refused(target, flat, results, levels=levels)


@pytest.mark.only("cuda_host")
@pytest.mark.parametrize(("dtype", "width"), [("float16", 8), ("bfloat16", 16), ("float32", 8)])
def test_atomics_fill_the_sectors_that_they_touch(implementation, dtype, width):
    case = Case("aggregate", dtype=dtype, channels=2 * width, border="wrap")
    train, arguments = case.trainer(), (case.operands(), case.cotangent())
    added, touched = native.atomic_bytes(lambda: jax.block_until_ready(train(*arguments)))
    assert 0 < touched <= added


@pytest.mark.only("cuda_host")
def test_loaded_kernels_are_not_queried_again(calls):
    counts = []
    for each in calls * 2:
        call(*each)
        counts.append(native.install().cuda_host_count_loads())
    assert min(counts) == max(counts) > 0


def test_an_origin_moves_every_tap_and_is_clamped(calls):
    for target, operands, results in calls:

        def at(*origin, arguments=(target, operands, results)):
            target, operands, results = arguments
            return call(target, operands | {"origin": np.int32(origin)}, results)

        assert_trees_close(at(2, 1), call(target, operands, results, pad_low=(-1, 0)))
        assert_trees_close(at(-(2**31), -1), call(target, operands, results))
        assert not any(np.any(array) for array in at(2**31 - 1, 2**31 - 1))


@pytest.mark.only("cuda_host")
def test_values_on_the_device_cannot_lead_out_of_bounds(calls):
    (target, point, results), (_, operands, gradients) = calls
    for start in (-5, 2**31 - 1):
        moved = call(target, point | {"start": np.array([start], np.int32)}, results)
        np.testing.assert_array_equal(moved, call(target, point, results))
    nonsense = np.random.default_rng(0).integers(-(2**31), 2**31, ROWS * 12, np.int32)
    results = {"x_gradient": gradients["x_gradient"], "span_sums": like(3, 4, 2)}
    found, _ = call("cuda_gather", operands | {"cells": nonsense, "order": nonsense}, results)
    assert np.isfinite(found).all()
