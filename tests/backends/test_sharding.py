"""On four host devices: right under any sharding, and with no all-gather on a sharded axis."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dcn.compat import map_coordinates, torch_interpolate
from tests.cases import (
    Attention,
    Boxes,
    Case,
    Points,
    Splat,
    Transposed,
    Warp,
    assert_trees_close,
    inner,
    thorough,
)
from tests.table import ROWS, SHARED, each_row

pytestmark = [
    pytest.mark.usefixtures("implementation"),
    pytest.mark.skipif("jax.device_count() != 4", reason="needs four devices"),
]

MOVES = "all-gather|all-to-all|collective-permute"
CASE = Case(batch=8, space=(4, 4), taps=(3, 3), bias=True)
TILED = CASE.but(workspace_bytes=3000)


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], (kind,) * len(shape))


def specs(arrays, batch=("data",)):
    return {name: P() if name in SHARED else P(*batch) for name in arrays}


def place(mesh, operands, cotangent, batch=("data",)):
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs(operands, batch).items()}
    return jax.device_put((operands, cotangent), (shardings, shardings["x"]))


def run_without_gathering(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile()
    assert not re.findall(MOVES, program.as_text())
    return program(*arguments)


def check_sharded(case, mesh, layout, wrap=lambda function, specs: function):
    """`layout(name, array)` gives each array's spec, which its gradient must then have too."""
    operands, cotangent = case.operands(), case.cotangent()
    arrays = operands | {"result": cotangent}
    specs = {name: P(*layout(name, array)) for name, array in arrays.items()}
    placed = {n: jax.device_put(a, NamedSharding(mesh, specs[n])) for n, a in arrays.items()}

    def train(operands, cotangent):
        result, pull = jax.vjp(wrap(case.function(), specs), operands)
        return {"result": result, **pull(cotangent)[0]}

    with jax.set_mesh(mesh):
        found = run_without_gathering(train, {n: placed[n] for n in operands}, placed["result"])
    assert_trees_close(found, case.expected(operands, cotangent))
    for name, array in found.items():
        if not (name == "offsets" and getattr(case, "interpolation", "") == "nearest"):  # Zeros.
            assert array.sharding.is_equivalent_to(placed[name].sharding, array.ndim), name


def by_batch(name, array):
    return [] if name in SHARED else ["data"]


def by_position(case, axis, mesh_axis, first=None):
    """`x` is replicated, or for an adjoint its result is."""
    image = "result" if isinstance(case, Splat | Transposed) else "x"

    def layout(name, array):
        if name in SHARED:
            return []
        return [first] if name == image else [first, *[None] * axis, mesh_axis]

    return layout


def first_long_axis(case):
    return int(isinstance(case, Points) and case.out[0] == 1)


def in_shard_map(function, specs):
    inputs = {name: spec for name, spec in specs.items() if name != "result"}
    return jax.shard_map(function, in_specs=(inputs,), out_specs=P("data"), axis_names={"data"})


@each_row(marks=pytest.mark.thorough)  # CI shards each row's batch beside its positions.
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch(case, kind):
    check_sharded(case.but(batch=8, workspace_bytes=3000), mesh_of((4,), kind), by_batch)


@each_row(*(name for name in ROWS if name != "pyramid"), marks=pytest.mark.thorough)
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["manual", "partly_manual"])
def test_under_shard_map(case, shape):
    check_sharded(case.but(batch=4), mesh_of(shape, AxisType.Explicit), by_batch, in_shard_map)


@each_row()
def test_the_first_axis_of_positions_on_an_automatic_mesh(case):
    """Four devices cannot share the two images."""
    check_sharded(case, mesh_of((4,)), by_position(case, first_long_axis(case), "data"))


@each_row()
def test_the_last_axis_of_positions_beside_a_sharded_batch(case):
    last = 0 if isinstance(case, Boxes) else len(case.out) - 1
    layout = by_position(case, last, "model", "data")
    check_sharded(case.but(workspace_bytes=3000), mesh_of((2, 2), AxisType.Explicit), layout)


@each_row("conv", "cubic warp")
def test_both_axes_of_the_output(case):
    def layout(name, array):
        return [] if name in (*SHARED, "x") else [None, "data", "model"]

    check_sharded(case.but(reproducible=True), mesh_of((2, 2), AxisType.Explicit), layout)


@each_row("conv", "grouped conv", "sample", "aggregate", "attention", "points", "boxes")
def test_heads_groups_and_features(case):
    is_dense = case.operator == "conv" and case.feature_groups == 1
    has_groups = type(case) in (Case, Attention)

    def layout(name, array):
        axis = {"offsets": -3, "mask": -2}.get(name, -1)
        divided = ("x", "result", "kernel", *("offsets", "mask") * has_groups)
        spec = [*by_batch(name, array), *[None] * array.ndim][: array.ndim]
        if name in (("kernel", "bias", "result") if is_dense else divided):
            spec[axis] = "model"
        return spec

    check_sharded(case, mesh_of((2, 2), AxisType.Explicit), layout)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("fields", [P(None, "data"), P()], ids=str)
def test_an_image_sharded_in_space_is_gathered_once_in_each_pass(kind, fields):
    case, mesh = ROWS["conv"].but(batch=1, workspace_bytes=1000), mesh_of((4,), kind)
    operands = case.operands()
    specs = {n: P() if n in SHARED else fields for n in operands} | {"x": P(None, "data")}

    def gradients(operands):
        return jax.grad(lambda some: (case.apply(some) ** 2).sum())(operands)

    with jax.set_mesh(mesh):
        placed = jax.device_put(operands, specs)
        program = jax.jit(gradients).lower(placed).compile()
        assert_trees_close(program(placed), jax.jit(gradients)(jax.device_put(operands, P())))
    # A loop's body comes before the entry in the program's text.
    inner_code, entry = program.as_text().split("ENTRY")
    assert "all-gather(" not in inner_code
    if fields != P():
        assert 1 <= entry.count("all-gather(") <= 2


@each_row("conv", "points")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_higher_derivatives_and_vmap_of_sharded_positions(case, kind):
    case = case.but(batch=1)
    operands, layout = case.operands(), by_position(case, first_long_axis(case), "data")

    def curvature(operands):
        def penalty(x):
            slopes = jax.grad(lambda some: (case.apply(some) ** 2).sum())(operands | {"x": x})
            return (slopes["offsets"] ** 2).sum()

        return jax.vmap(jax.grad(penalty))(operands["x"] * np.arange(3.0).reshape(3, 1, 1, 1, 1))

    expected = jax.jit(curvature)(operands)
    with jax.set_mesh(mesh_of((4,), kind)):
        placed = {n: jax.device_put(a, P(*layout(n, a))) for n, a in operands.items()}
        assert_trees_close(run_without_gathering(curvature, placed), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_axes_that_the_devices_do_not_divide_or_of_one_device(kind):
    case = Warp(batch=1, space=(3, 5))
    with jax.set_mesh(mesh_of((1, 4), kind)):
        operands = jax.device_put(case.operands(), P("data"))
        found = jax.jit(case.apply)(operands)
    assert_trees_close(found, case.expected(case.operands(), case.cotangent())["result"])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_eager_with_no_mesh_in_context(kind):
    operands, cotangent = CASE.operands(), CASE.cotangent()
    placed, _ = place(mesh_of((4,), kind), operands, cotangent)
    assert_trees_close(CASE.apply(placed), CASE.expected(operands, cotangent)["result"])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_per_example_gradients_of_a_sharded_batch(kind):
    mesh, operands, cotangent = mesh_of((4,), kind), TILED.operands(), TILED.cotangent()
    axes = {name: None if name in SHARED else 0 for name in operands}
    with jax.set_mesh(mesh):
        mapped = jax.vmap(TILED.trainer(), (axes, 0))
        found = run_without_gathering(mapped, *place(mesh, operands, cotangent))
    found = {name: np.asarray(a).sum(0) if name in SHARED else a for name, a in found.items()}
    assert_trees_close(found, TILED.expected(operands, cotangent))


@pytest.mark.only("ffi")
@pytest.mark.parametrize("outermost", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_per_example_gradients_of_a_kernel_that_was_made_before_the_mesh(outermost):
    operands, cotangent = CASE.operands(), CASE.cotangent()
    shared = {name: jax.numpy.asarray(operands[name]) for name in SHARED}
    gradients = jax.grad(lambda shared, own, cotangent: inner(CASE.apply(shared | own), cotangent))
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        own = {name: array for name, array in operands.items() if name not in SHARED}
        placed = jax.device_put((own, cotangent), P("data"))
        found = outermost(jax.vmap(gradients, (None, 0, 0)))(shared, *placed)
    expected = CASE.expected(operands, cotangent)
    for name in SHARED:
        assert found[name].sharding.spec[0] == "data"
        assert_trees_close(np.asarray(found[name]).sum(0), expected[name])


@pytest.mark.only("ffi")
def test_an_eager_vmap_around_auto_axes():
    case = Warp(batch=4)
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        function = jax.sharding.auto_axes(case.apply, out_sharding=P())
        found = jax.vmap(function)(jax.device_put(case.operands(), P("data")))
    assert_trees_close(found, case.expected(case.operands(), case.cotangent())["result"])


@pytest.mark.only("ffi")
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "manual"])
@pytest.mark.parametrize(("row", "reduced"), [("conv", SHARED), ("points", ("x",))], ids=str)
def test_a_reduced_operand_gets_an_unreduced_gradient(row, reduced, manual):
    case = ROWS[row].but(batch=4 if row == "conv" else 1)
    operands, cotangent = case.operands(), case.cotangent()
    divided = P("data") if row == "conv" else P(None, *[None] * first_long_axis(case), "data")
    layout = {name: P(reduced={"data"}) if name in reduced else divided for name in operands}
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        function = jax.shard_map(case.function(), out_specs=divided) if manual else case.function()
        gradients = jax.jit(jax.grad(lambda some, cotangent: inner(function(some), cotangent)))
        found = gradients(*jax.device_put((operands, cotangent), (layout, divided)))
        assert all(found[name].sharding.spec.unreduced == {"data"} for name in reduced)
        found = jax.reshard(found, P())
    expected = case.expected(operands, cotangent)
    assert_trees_close(found, {name: expected[name] for name in operands})


@pytest.mark.only("ffi")
@pytest.mark.parametrize("axis", ["data", "model"])
def test_a_batch_that_fills_one_automatic_axis_of_two_copies_no_image(axis):
    case, mesh = Points(batch=2, space=(64, 64), queries=4096, channels=16), mesh_of((2, 2))
    check_sharded(case, mesh, lambda name, array: [axis])
    placed, _ = place(mesh, case.operands(), case.cotangent(), (axis,))
    program = jax.jit(case.function()).lower(placed).compile()
    assert program.memory_analysis().temp_size_in_bytes < placed["x"][0].nbytes


@pytest.mark.only("ffi")
def test_sharded_points_of_a_batch_that_an_automatic_mesh_divides_are_not_gathered():
    case, mesh = ROWS["points"].but(batch=4), mesh_of((4,))
    operands, cotangent = case.operands(), case.cotangent()
    layout = by_position(case, first_long_axis(case), "data")
    with jax.set_mesh(mesh):
        placed = {n: jax.device_put(a, P(*layout(n, a))) for n, a in operands.items()}
        program = case.trainer().lower(placed, cotangent).compile()
        assert_trees_close(program(placed, cotangent), case.expected(operands, cotangent))
    assert "all-gather" not in program.as_text()


@pytest.mark.only("ffi")
@pytest.mark.parametrize("batch", [1, 8])
def test_shardings_that_only_jit_is_given(batch):
    case, mesh = ROWS["conv"].but(batch=batch), mesh_of((4,))
    layout = by_batch if batch > 1 else by_position(case, 0, "data")
    operands, cotangent = case.operands(), case.cotangent()
    arrays = operands | {"result": cotangent}
    shardings = {n: NamedSharding(mesh, P(*layout(n, a))) for n, a in arrays.items()}
    inputs = {name: shardings[name] for name in operands}, shardings["result"]
    function = jax.jit(case.trainer(), in_shardings=inputs, out_shardings=shardings)
    program = function.lower(operands, cotangent).compile()
    assert not re.findall(MOVES, program.as_text())
    assert_trees_close(function(operands, cotangent), case.expected(operands, cotangent))


@pytest.mark.only("ffi")
@pytest.mark.parametrize("outer", ["shard_map", "vmap", "automatic"])
def test_rows_sharded_over_an_explicit_axis_beside_another_kind(outer):
    case = ROWS["conv"].but(batch=2)
    operands, cotangent = case.operands(), case.cotangent()
    axes = {name: None if name in SHARED else 0 for name in operands}
    kinds = AxisType.Auto if outer == "automatic" else AxisType.Explicit, AxisType.Explicit
    layout = by_position(case, 0, "model", "data")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), kinds)):
        function = {
            "shard_map": in_shard_map(case.function(), specs(operands)),
            "vmap": jax.vmap(case.function(), (axes,)),
            "automatic": case.function(),
        }[outer]
        gradients = jax.grad(lambda some: inner(function(some), cotangent))
        placed = {n: jax.device_put(a, P(*layout(n, a))) for n, a in operands.items()}
        if outer == "shard_map":  # JAX itself gathers the axes that a `shard_map` does not name.
            found = jax.jit(gradients)(placed)
        else:
            found = run_without_gathering(gradients, placed)
    expected = case.expected(operands, cotangent)
    assert_trees_close(found, {name: expected[name] for name in operands})


def test_a_sharded_second_batch_axis():
    def video(arrays):
        return {n: a if n in SHARED else a.reshape(2, 4, *a.shape[1:]) for n, a in arrays.items()}

    operands, cotangent = TILED.operands(), TILED.cotangent()
    placed = place(mesh_of((4,)), video(operands), video({"y": cotangent})["y"], (None, "data"))
    found = run_without_gathering(TILED.trainer(), *placed)
    assert_trees_close(found, video(TILED.expected(operands, cotangent)))


def test_a_gradient_penalty_on_a_sharded_batch():
    def penalty(operands, cotangent):
        slopes = jax.grad(lambda o: inner(TILED.apply(o), cotangent))(operands)
        return inner(slopes["x"], slopes["x"])

    arguments = TILED.operands(), TILED.cotangent()
    found = run_without_gathering(jax.grad(penalty), *place(mesh_of((4,)), *arguments))
    assert_trees_close(found, jax.jit(jax.grad(penalty))(*arguments))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["manual", "partly_manual"])
def test_shard_map_sums_the_gradient_of_a_replicated_kernel(shape, kind):
    mesh, operands, cotangent = mesh_of(shape, kind), TILED.operands(), TILED.cotangent()
    function = jax.shard_map(
        TILED.trainer(),
        mesh=mesh,
        in_specs=(specs(operands), P("data")),
        out_specs=specs([*operands, "result"]),
        axis_names={"data"},
    )
    with jax.set_mesh(mesh):
        found = run_without_gathering(function, *place(mesh, operands, cotangent))
    assert_trees_close(found, TILED.expected(operands, cotangent))


@pytest.mark.parametrize("case", [TILED, thorough(Attention(batch=8))], ids=str)
def test_grad_around_a_shard_map_over_some_explicit_axes(case):
    mesh, operands, cotangent = (
        mesh_of((2, 2), AxisType.Explicit),
        case.operands(),
        case.cotangent(),
    )
    with jax.set_mesh(mesh):
        function = jax.shard_map(
            case.function(), in_specs=(specs(operands),), out_specs=P("data"), axis_names={"data"}
        )
        slopes = jax.grad(lambda operands, cotangent: inner(function(operands), cotangent))
        found = run_without_gathering(slopes, *place(mesh, operands, cotangent))
    expected = case.expected(operands, cotangent)
    assert_trees_close(found, {name: expected[name] for name in operands})


def test_offsets_shared_by_a_sharded_batch():
    mesh, operands, cotangent = mesh_of((4,)), TILED.operands(), TILED.cotangent()
    shared = operands["offsets"][:1]
    expected = TILED.expected(operands | {"offsets": shared.repeat(8, 0)}, cotangent)
    expected["offsets"] = expected["offsets"].sum(0, keepdims=True)
    operands, cotangent = place(mesh, operands, cotangent)
    found = run_without_gathering(TILED.trainer(), operands | {"offsets": shared}, cotangent)
    assert_trees_close(found, expected)


@pytest.mark.parametrize(
    "case",
    [
        TILED.but(operator="aggregate"),
        thorough(Warp(batch=8, interpolation="cubic", workspace_bytes=2000)),
    ],
    ids=str,
)
def test_shard_map_of_an_operator_and_its_jvp(case):
    mesh = mesh_of((4,))
    operands, cotangent = case.operands(), case.cotangent()

    def both(operands, cotangent):
        return case.trainer()(operands, cotangent), jax.jvp(case.apply, (operands,), (operands,))

    sharded = jax.shard_map(both, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    found = run_without_gathering(sharded, *place(mesh, operands, cotangent))
    assert_trees_close(found, jax.jit(both)(operands, cotangent))


def test_pmap():
    operands, cotangent = TILED.operands(), TILED.cotangent()
    axes = {name: None if name in SHARED else 0 for name in operands}
    split = {n: a if n in SHARED else a.reshape(4, 2, *a.shape[1:]) for n, a in operands.items()}
    arguments = split, cotangent.reshape(4, 2, *cotangent.shape[1:])
    program = jax.pmap(TILED.trainer(), in_axes=(axes, 0))
    assert "all-gather" not in program.lower(*arguments).compile().as_text()
    found = {name: np.asarray(array) for name, array in program(*arguments).items()}
    found = {n: a.sum(0) if n in SHARED else np.concatenate(a) for n, a in found.items()}
    assert_trees_close(found, TILED.expected(operands, cotangent))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_any_other_sharding_is_right(kind):
    mesh, operands, cotangent = mesh_of((2, 2), kind), TILED.operands(), TILED.cotangent()
    odd = {
        "x": P(None, "data", None, "model"),
        "kernel": P(None, None, "data", "model"),
        "offsets": P("model", None, "data"),
        "mask": P(None, None, None, "model"),
        "bias": P("model"),
    }
    placed = {name: jax.device_put(operands[name], NamedSharding(mesh, odd[name])) for name in odd}
    with jax.set_mesh(mesh):
        found = TILED.trainer()(placed, cotangent)
    assert_trees_close(found, TILED.expected(operands, cotangent))


@pytest.mark.parametrize(
    ("order", "image", "rows", "columns"),
    [
        (1, P(), P("data"), P("data")),
        (0, P(), P(None, "data"), P()),
        (3, P("data"), P(), P("data")),
    ],
    ids=str,
)
def test_map_coordinates_on_an_explicit_mesh(order, image, rows, columns):
    random = np.random.default_rng(0)
    arrays = random.normal(size=(8, 5)), *random.uniform(-2, 9, (2, 8, 4))

    def train(*arrays):
        result, pull = jax.vjp(lambda x, *at: map_coordinates(x, at, order, cval=2.0), *arrays)
        return result, pull(result)

    expected = jax.jit(train)(*arrays)
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        found = jax.jit(train)(*jax.device_put(arrays, (image, rows, columns)))
    assert found[0].addressable_shards[0].data.size == 8
    assert_trees_close(found, expected)


@pytest.mark.only("jnp")
def test_resizing_an_image_that_is_sharded_in_space():
    x = np.arange(24.0).reshape(1, 1, 8, 3)
    resize = jax.jit(lambda x: torch_interpolate(x, scale_factor=2, mode="bilinear"))
    expected = resize(x)
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        assert_trees_close(resize(jax.device_put(x, P(None, None, "data"))), expected)
