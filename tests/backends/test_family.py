"""Border rules, `sample_points`, `warp` and `deform_attention`, against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dcn
from tests.cases import Attention, Case, Points, Warp, assert_close, assert_trees_close, thorough

pytestmark = pytest.mark.usefixtures("implementation")

BORDERS = ("zeros", "open", "edge", "reflect", "symmetric", "wrap")
FOLDING = ("wrap", "edge"), ("reflect", "symmetric")


@pytest.mark.parametrize(
    "case",
    [
        Case(border=("open", "wrap"), padding=3, reproducible=True, space=(4, 3)),
        Case("aggregate", border=("reflect", "edge"), reproducible=True),
        Points(space=(2, 3, 1), border=("symmetric", "wrap", "reflect"), channels=1),
        Points(space=(6,), workspace_bytes=300, dtype="float32", channels=3),
        thorough(Points(interpolation="nearest", border=("zeros", "wrap"))),
        thorough(Points(interpolation="cubic", border=("edge", "zeros"))),
        Warp(dtype="float32", channels=3),
        thorough(Warp(interpolation="cubic", border="reflect", workspace_bytes=3000)),
        Attention(dtype="bfloat16", field_dtype="float32", channels=32, workspace_bytes=2000),
        Attention(shapes=((3,), (5,), (1,)), counts=(1, 0, 2), border="wrap", reproducible=True),
        thorough(Attention(shapes=((2, 3, 2), (1, 2, 2)), dtype="float32", border="edge")),
        thorough(Attention(shapes=((1, 2),) * 9, counts=(1,) * 9)),
        thorough(Attention(dtype="float16", channels=16, queries=300, reproducible=True)),
        thorough(Warp(space=(3, 4, 2), interpolation="cubic", dtype="float32", channels=1)),
        thorough(Warp(space=(19, 17), channels=1, dtype="float16", reproducible=True)),
        thorough(Warp(interpolation="nearest", dtype="bfloat16", channels=3)),
        *(thorough(Case(border=b, space=(1, 2), reproducible=True)) for b in BORDERS[2:]),
        *(thorough(Points(border=b, space=(1, 5), interpolation="cubic")) for b in BORDERS[2:]),
    ],
    ids=str,
)
def test_results_and_gradients(case):
    case.check()


@pytest.mark.parametrize("border", FOLDING, ids=str)
@pytest.mark.parametrize("interpolation", ["linear", thorough("nearest"), thorough("cubic")])
def test_whole_huge_and_distant_positions(border, interpolation):
    values = [
        -np.inf,
        -3e38,
        -(2.0**30),
        -3001.25,
        -6,
        -1,
        -0.5,
        0,
        1.5,
        2,
        3,
        4,
        4.5,
        1e10,
        np.inf,
    ]
    case = Points(border=border, interpolation=interpolation, batch=1, queries=len(values) ** 2)
    case.check(offsets=np.stack(np.meshgrid(values, values), -1).reshape(1, 1, -1, 2))


@pytest.mark.parametrize(
    "case",
    [
        Points(border=FOLDING[0]),
        Attention(border=FOLDING[1]),
        Warp(interpolation="nearest", border="edge"),
        thorough(Warp(interpolation="cubic")),
    ],
    ids=str,
)
def test_a_nan_coordinate_reaches_only_its_own_result(case):
    train, cotangent = case.trainer(), case.cotangent()
    for index in (10, 11):
        operands = case.operands()
        operands["offsets"].flat[index] = np.nan
        found, expected = train(operands, cotangent), case.expected(operands, cotangent)
        assert np.isnan(found["result"]).any(-1).sum() == 1
        assert_close(found["result"], expected["result"])
        assert_close(found["x"], expected["x"])


def test_nearest_rounds_half_to_even_and_reads_no_neighbour():
    x = np.array([0, np.nan, 2, np.inf, 4, np.nan])[:, None]
    found = jax_dcn.warp(
        x, np.array([0.5, 0.5, 0.5, 0.5, 0.49, -0.5])[:, None], interpolation="nearest"
    )
    np.testing.assert_array_equal(found.ravel(), [0, 2, 2, 4, 4, 4])


@pytest.mark.parametrize("dtype", ["int64", thorough("uint8"), thorough("bool")])
def test_nearest_sampling_of_labels_is_exact(dtype):
    case = Warp(interpolation="nearest", border=("zeros", "reflect"), channels=1)
    operands = case.operands()
    # The oracle moves each pixel's number, counted from 1, which then looks up the label.
    numbers = np.arange(1.0, operands["x"].size + 1).reshape(operands["x"].shape)
    moved = case.expected(operands | {"x": numbers}, case.cotangent())["result"].astype(int)
    labels = np.random.default_rng(0).integers(2 if dtype == "bool" else 2**63, size=numbers.size)
    labels = np.append(0, labels).astype(dtype)
    found = case.apply(operands | {"x": labels[1:].reshape(numbers.shape)})
    np.testing.assert_array_equal(found, labels[moved], strict=True)


def test_a_flow_is_not_added_to_its_pixel_in_floating_point():
    x = (np.arange(70_000) % 2).astype(np.float32)[:, None]
    found = jax_dcn.warp(x, np.full_like(x, 2**-12))
    np.testing.assert_array_equal(found[::2], np.float32(2**-12))


def test_half_precision_units_keep_their_place_on_a_long_row():
    value = np.arange(2000, dtype=np.float32)[:, None]
    units = np.linspace(0.1, 0.99, 50).astype(np.float16).reshape(-1, 1, 1, 1)
    found = jax_dcn.deform_attention(value, [(2000,)], units, np.ones((50, 1, 1), np.float16))
    assert_close(found, units.reshape(-1, 1).astype(np.float64) * 2000 - 0.5, 1e-6)


def test_a_pixel_centre_in_units_has_the_right_hand_slope():
    value = np.arange(50, dtype=np.float32)[:, None] ** 2 + 7
    units = ((np.array([0, 1, 32]) + 0.5) / 50).astype(np.float32).reshape(3, 1, 1, 1)

    def total(units):
        return jax_dcn.deform_attention(value, [(50,)], units, np.ones((3, 1, 1), np.float32)).sum()

    # With the optimisations, which are what would fuse the scaling with the shift.
    program = jax.jit(jax.grad(total)).lower(units)
    slopes = program.compile({"xla_backend_optimization_level": 3})(units)
    np.testing.assert_array_equal(slopes.ravel(), [50, 150, 3250])


def test_the_last_of_many_queries_is_as_accurate_as_the_first():
    case = Attention(batch=1, queries=5, dtype="float32")
    few = case.operands()
    many = few | {name: np.concatenate([few[name]] * 20_000, 1) for name in ("offsets", "mask")}
    assert_close(case.apply(many)[:, -5:], case.expected(few, case.cotangent())["result"])


@pytest.mark.parametrize(
    ("dtype", "interpolation"), [("bfloat16", "linear"), thorough("float16", "cubic")]
)
def test_half_precision_queries_on_one_pixel_sum_in_float32(dtype, interpolation):
    case = Points(batch=1, queries=4096, channels=1, dtype=dtype, interpolation=interpolation)
    operands = {name: np.ones_like(array) for name, array in case.operands().items()}
    train = case.but(workspace_bytes=100_000).trainer()
    assert train(operands, np.ones_like(case.cotangent()))["x"][0, 1, 1, 0] == 4096


def test_points_of_any_shape_and_shared_by_the_batch():
    case = Points(queries=6)
    operands, cotangent = case.operands(), case.cotangent()
    shared = operands["offsets"][:1]
    expected = case.expected(operands | {"offsets": shared.repeat(2, 0)}, cotangent)
    found = case.trainer()(
        operands | {"offsets": shared.reshape(1, 3, 1, 2, 2)}, cotangent.reshape(2, 3, 1, 2, 4)
    )
    assert_trees_close(found["x"], expected["x"])
    assert_close(found["offsets"].ravel(), expected["offsets"].sum(0).ravel())
    one = jax.vmap(jax_dcn.sample_points, (None, 0))(operands["x"][0], jnp.asarray(shared[0, 0]))
    assert_close(one, expected["result"][0, 0])
