"""How the CPU kernels divide a pass among many workers, rehearsed on one thread."""

import importlib

import jax
import numpy as np
import pytest

from tests import native
from tests.cases import (
    TOLERANCE,
    Attention,
    Boxes,
    Case,
    Points,
    Warp,
    assert_trees_close,
    thorough,
)

pytestmark = [
    pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="needs a CPU as default"),
    pytest.mark.only("ffi"),
]

ONE = Case(batch=1, space=(9, 8), channels=64, offset_groups=1, dtype="float32")
TALL = Warp(batch=1, space=(150, 6), channels=3, dtype="float32")
TALL_CONV = ONE.but(space=(120, 4), channels=8, features=2, taps=(2, 1))
REORDERED = ONE.but(space=(12, 52), taps=(1, 2), channels=256, features=4)
BORDERS = ("zeros", "open", "edge", "reflect", "symmetric", "wrap")


@pytest.fixture(autouse=True)
def _on_all_workers(request):
    kernels = importlib.import_module("jax_dcn._cpu_kernels")
    kernels.divide_small_calls(True)
    yield
    kernels.divide_small_calls(request.config.getoption("divide_small_calls"))


def plans_of(run, workers):
    """The plans of the calls that `run` makes on `workers`, where 0 is this machine's own."""
    kernels = importlib.import_module("jax_dcn._cpu_kernels")
    return kernels.rehearse(workers, lambda: jax.block_until_ready(run()))


def rehearsed(run, workers):
    """What `run` returns, and the plan with the most jobs."""
    found = []
    plans = plans_of(lambda: found.append(run()) or found, workers)
    plans.sort(key=lambda plan: plan["row_ranges"] * plan["channel_ranges"])
    return found[0], plans[-1] if plans else None


def checked_plans(case, **replaced):
    """For 3, 16 and 64 workers, whose results must be the oracle's."""
    operands, cotangent, train = case.operands() | replaced, case.cotangent(), case.trainer()
    expected, plans = case.expected(operands, cotangent), []
    for workers in (3, 16, 64):
        found, plan = rehearsed(lambda: train(operands, cotangent), workers)
        assert_trees_close(found, expected, TOLERANCE[case.dtype])
        plans.append(plan)
    return plans


@pytest.mark.parametrize(
    "case",
    [
        ONE.but(features=200),
        ONE.but(channels=128, offset_groups=2, feature_groups=4, features=132),
        ONE.but(channels=128, offset_groups=16, features=150),
        ONE.but(channels=128, feature_groups=16, features=128),
        ONE.but(channels=128, feature_groups=128, features=128, workspace_bytes=20_000),
        ONE.but(operator="sample", channels=128, offset_groups=2, dtype="float64"),
        ONE.but(operator="aggregate", channels=128, offset_groups=8, batch=2),
        ONE.but(features=200, dtype="bfloat16", field_dtype="float32"),
        Attention(channels=128, dtype="float32"),
    ],
    ids=str,
)
def test_channel_ranges(implementation, case):
    assert checked_plans(case)[-1]["channel_ranges"] > 1


def test_channel_ranges_add_up_the_gradient_of_offsets_that_groups_share(implementation):
    case = ONE.but(channels=128, offset_groups=4, features=200)
    operands, cotangent = case.operands(), case.cotangent()
    shared = operands["offsets"][..., :1, :, :]
    expected = case.expected(operands | {"offsets": shared.repeat(4, -3)}, cotangent)
    expected["offsets"] = expected["offsets"].sum(-3, keepdims=True)
    train = case.trainer()
    for workers in (2, 64):
        found, plan = rehearsed(lambda: train(operands | {"offsets": shared}, cotangent), workers)
        assert plan["channel_ranges"] > 1
        assert_trees_close(found, expected)


@pytest.mark.parametrize(
    "case",
    [
        *(TALL.but(border=border) for border in BORDERS),
        TALL.but(batch=3, interpolation="nearest"),
        TALL.but(space=(900,), channels=1),
        TALL.but(space=(90, 3, 4), channels=1, dtype="float64"),
        TALL_CONV.but(strides=(2, 1), dilation=(5, 1), padding=((7, 3), (0, 0))),
        TALL_CONV.but(operator="aggregate", channels=32, offset_groups=2, taps=(3, 1)),
    ],
    ids=str,
)
def test_private_sums_hold_what_their_samples_reach(implementation, case):
    operands = case.operands()
    plan = checked_plans(case)[1]
    assert plan["row_ranges"] > 4
    assert 0 < plan["private_bytes"] < plan["row_ranges"] / 2 * operands["x"].nbytes

    down = operands["offsets"][..., 0].reshape(-1)
    down[:: down.size // 8][:7] = [70, -3e38, np.inf, -45.5, 2.0**31, -np.inf, -1e-20]
    operands["offsets"][..., 0] = down.reshape(operands["offsets"].shape[:-1])
    checked_plans(case, offsets=operands["offsets"])


def test_a_row_range_of_nan_offsets_adds_nothing(implementation):
    offsets = TALL.operands()["offsets"]
    offsets[0, 40:90] = np.nan
    operands, train = TALL.operands() | {"offsets": offsets}, TALL.trainer()
    alone, many = (rehearsed(lambda: train(operands, TALL.cotangent()), n)[0] for n in (1, 16))
    assert np.isfinite(many["x"]).all()
    assert_trees_close(many, alone)


def test_a_row_range_may_span_the_examples_that_share_an_image(implementation):
    operands = TALL.operands()
    flows = np.stack([TALL.but(seed=seed).operands()["offsets"] for seed in range(3)])

    def gradient(name):
        each = jax.vmap(TALL.function(implementation=name), ({"x": None, "offsets": 0},))
        return jax.jit(jax.grad(lambda x: (each({"x": x, "offsets": flows}) ** 2).sum()))

    found, plan = rehearsed(lambda: gradient("ffi")(operands["x"]), 16)
    assert plan["row_ranges"] > 3
    assert_trees_close(found, gradient("jnp")(operands["x"]))


def test_row_ranges_cut_reordered_rows_in_the_middle_of_a_line(implementation):
    plan = checked_plans(REORDERED)[0]
    assert plan["reorders_rows"]
    assert REORDERED.out[0] % plan["row_ranges"] != 0


@pytest.mark.parametrize("width", [1, 8])
def test_narrow_groups_are_located_together(implementation, width):
    case = ONE.but(batch=3, channels=4 * width, offset_groups=4)
    assert checked_plans(case)[0]["groups_located_together"] == 4


DENSE = Case("aggregate", batch=3, space=(9, 8), taps=(3, 3), channels=16, dtype="float32")
IN_PLANES = [
    DENSE,
    DENSE.but(operator="conv", channels=3, offset_groups=3, border="open"),
    DENSE.but(operator="conv", channels=32, dtype="bfloat16", field_dtype="float32"),
    DENSE.but(operator="sample", space=(50,), taps=(5,), channels=6, dtype="float64"),
    DENSE.but(batch=1, space=(20, 3, 4), taps=(3, 1, 3), channels=24, padding=((1, 1),) * 3),
    Attention(shapes=((6, 3), (2, 7), (1, 1)), counts=(2, 1, 2), queries=60, dtype="float32"),
]


@pytest.mark.parametrize("case", IN_PLANES, ids=str)
def test_planes(implementation, case):
    assert all(plan["has_planes"] for plan in checked_plans(case))


@pytest.mark.parametrize("case", IN_PLANES, ids=str)
def test_planes_change_no_derivative_beside_what_is_not_finite(implementation, case):
    operands, tangents = case.operands(), case.but(seed=1).operands()
    offsets = operands["offsets"].reshape(-1)
    offsets[::5] = np.round(offsets[::5])
    offsets[:: offsets.size // 6][:6] = [np.nan, np.inf, -np.inf, 2.0**30 - 64, -1e9, 3e38]
    operands["x"].reshape(-1)[[0, -1]] = np.inf, np.nan

    def derivatives(case, has_planes):
        train = case.trainer()
        moved = jax.jit(lambda *at: jax.jvp(lambda a: train(a, case.cotangent()), *at))
        found, plan = rehearsed(lambda: moved((operands,), (tangents,)), 1)
        assert plan["has_planes"] == has_planes
        return found

    assert_trees_close(derivatives(case, True), derivatives(case.but(workspace_bytes=200), False))


def test_scattered_points_keep_within_the_memory_bound(implementation):
    case = Points(batch=1, space=(40, 40), queries=2000, channels=3, workspace_bytes=1000)
    operands = case.operands()
    operands["offsets"] = np.random.default_rng(0).uniform(0, 40, operands["offsets"].shape)
    arrays = (*operands.values(), case.cotangent())
    train = case.trainer()
    _, of_points, of_image = plans_of(lambda: train(operands, case.cotangent()), 64)
    assert of_points["row_ranges"] == 64
    assert 0 < of_image["private_bytes"] <= 1000 + sum(array.nbytes for array in arrays)
    checked_plans(case, offsets=operands["offsets"])


@pytest.mark.parametrize(
    "case",
    [
        Boxes(batch=3, space=(20, 9), count=9, ratio=None),
        thorough(Boxes(space=(20, 9), count=9, moved=False)),
        TALL.but(batch=2, interpolation="cubic", border="wrap"),
    ],
    ids=str,
)
def test_line_ranges(implementation, case):
    assert [plan["line_ranges"] for plan in checked_plans(case)] == [3, 16, 64]


@pytest.mark.parametrize("case", [REORDERED, TALL, ONE.but(features=200)], ids=str)
def test_threads_give_the_bits_of_their_rehearsal(implementation, case):
    arguments, train = (case.operands(), case.cotangent()), case.trainer()
    expected, plan = rehearsed(lambda: train(*arguments), 0)
    assert plan["row_ranges"] * plan["channel_ranges"] > 1
    for _ in range(4):
        jax.tree.map(np.testing.assert_array_equal, train(*arguments), expected)


@pytest.mark.thorough
def test_the_variable_that_make_test_threads_sets_sizes_the_pool(implementation):
    code = """
import jax_dcn._cpu_kernels
from tests.backends.test_cpu_plans import TALL, rehearsed
jax_dcn._cpu_kernels.divide_small_calls(True)
train = TALL.trainer()
print(rehearsed(lambda: train(TALL.operands(), TALL.cotangent()), 0)[1]["row_ranges"])
"""
    done = native.python(code, PJRT_NPROC="16")
    assert done.stdout.strip() == "16", done.stderr
