"""The promises of docs/semantics.md, each written once, for every row of the table of operators.

Those about memory are in test_memory.py, and those about devices in test_sharding.py.
"""

import inspect
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jax_dcn
from tests.cases import Boxes, Points, Pyramid, assert_close, assert_trees_close, inner
from tests.table import (
    ROWS,
    SHARED,
    check_back_ends,
    draws,
    each_row,
    position_names,
    shapes_of,
    sized,
)

on_its_back_end = pytest.fixture(check_back_ends)

# A long sweep sets more, such as 100.
SEEDS = int(os.environ.get("JAX_DCN_TEST_SEEDS", "1"))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def test_every_public_operator_has_a_row():
    functions = {name: getattr(jax_dcn, name) for name in jax_dcn.__all__}
    operators = {
        n for n, f in functions.items() if "workspace_bytes" in inspect.signature(f).parameters
    }
    assert {case.name for case in ROWS.values()} == operators


@each_row()
def test_results_and_gradients(on_its_back_end, case):
    train, cotangent = case.trainer(), case.cotangent()
    for operands in draws(case, SEEDS):
        assert_trees_close(train(operands, cotangent), case.expected(operands, cotangent))


@each_row(marks=pytest.mark.slow)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.thorough)])
def test_half_precision_in_tiles(on_its_back_end, case, dtype):
    case.but(dtype=dtype, field_dtype="float32", workspace_bytes=3000).check()


@each_row("conv", "grouped conv", "correlate", "dilated correlate", marks=pytest.mark.slow)
def test_a_wider_kernel_or_query_keeps_its_precision(on_its_back_end, case):
    """A few samples take another path when the gradient of x is not wanted."""
    case = sized(case, side=16, channels=12, positions=4, dtype="float32").but(seed=0)
    operands, cotangent = case.operands(), case.cotangent()
    x = operands.pop("x").astype(jnp.bfloat16)
    expected = case.expected(operands | {"x": x}, cotangent)
    assert_trees_close(case.trainer()(operands | {"x": x}, cotangent), expected)

    def all_but_x(operands, x):
        found = case.trainer()(operands | {"x": x}, cotangent)
        return {name: array for name, array in found.items() if name != "x"}

    del expected["x"]
    assert_trees_close(jax.jit(all_but_x)(operands, x), expected)


@each_row(marks=pytest.mark.slow)
@pytest.mark.parametrize("mapped", ["x", "offsets"])
def test_vmap_gives_each_example_its_own_gradients(on_its_back_end, case, mapped):
    operands, cotangent = case.operands(), case.cotangent()
    each = [operands | {mapped: case.but(seed=seed).operands()[mapped]} for seed in range(3)]
    axes = {name: 1 if name == mapped else None for name in operands}
    stacked = operands | {mapped: np.stack([example[mapped] for example in each], 1)}
    found = jax.jit(jax.vmap(case.trainer(), (axes, None)))(stacked, cotangent)
    assert_trees_close(found, stack([case.expected(example, cotangent) for example in each]))


@each_row(marks=pytest.mark.slow)
@pytest.mark.parametrize("shares", ["x", "all but x"])
def test_a_batch_axis_of_size_one_is_shared(on_its_back_end, case, shares):
    operands, cotangent = case.operands(), case.cotangent()
    names = [n for n in operands if n not in SHARED and (n == "x") == (shares == "x")]
    first = {name: operands[name][:1] for name in names}
    spread = {name: array.repeat(case.batch, 0) for name, array in first.items()}
    expected = case.expected(operands | spread, cotangent)
    expected |= {name: expected[name].sum(0, keepdims=True) for name in names}
    assert_trees_close(case.trainer()(operands | first, cotangent), expected)


@each_row(marks=pytest.mark.slow)
def test_second_derivatives_in_both_orders(on_its_back_end, case):
    operands, cotangent = case.operands(), case.cotangent()
    direction = case.but(seed=1).operands()

    @jax.jit
    def both(operands):
        def train(operands):
            return case.trainer()(operands, cotangent)

        def slope(operands):
            gradients = train(operands)
            return inner({name: gradients[name] for name in operands}, direction)

        return jax.jvp(train, (operands,), (direction,))[1], jax.grad(slope)(operands)

    above, below = (
        case.expected({n: a + step * direction[n] for n, a in operands.items()}, cotangent)
        for step in (1e-6, -1e-6)
    )
    for found in both(operands):
        for name, array in found.items():
            # A gradient that does not move is rounding noise in the difference.
            difference = (above[name] - below[name]) / 2e-6
            np.testing.assert_allclose(array, difference, rtol=1e-6, atol=1e-6, err_msg=name)


@each_row(marks=pytest.mark.slow)
def test_the_gradients_agree_with_the_jvp_beside_what_is_not_finite(on_its_back_end, case):
    train, push = case.trainer(), jax.jit(lambda *both: jax.jvp(case.apply, *zip(both))[1])

    def finite_part(tree, like):
        return jax.tree.map(lambda array, other: np.where(np.isfinite(other), array, 0), tree, like)

    for name in ("x", *position_names(case.operands())):
        for value in (np.nan, np.inf, -np.inf):
            operands, tangents = case.operands(), case.but(seed=1).operands()
            operands[name].flat[operands[name].size // 5] = value
            is_finite = np.isfinite(push(operands, tangents))
            cotangent = case.cotangent() * is_finite
            gradients = train(operands, cotangent)
            assert is_finite[1].all(), "the other image is spoilt"
            del gradients["result"]
            if is_finite.all() and name != "x":
                assert all(np.isfinite(array).all() for array in gradients.values())
            tangents = finite_part(tangents, gradients)
            pushed = push(operands, tangents)
            pulled = inner(tangents, finite_part(gradients, gradients))
            assert_close(inner(finite_part(pushed, pushed), cotangent), pulled, 1e-9)


@each_row()
def test_dtypes_follow_x_and_the_kernel_but_no_weak_type(case):
    operands, cotangent = shapes_of(case.but(dtype="bfloat16", field_dtype="float64"))
    for name in {"kernel", "queries", "bias"} & set(operands):
        operands[name] = jax.ShapeDtypeStruct(operands[name].shape, "float32", weak_type=True)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.eval_shape(case.trainer(), operands, cotangent)
    assert found.pop("result").dtype == jnp.bfloat16
    assert {n: g.dtype for n, g in found.items()} == {n: a.dtype for n, a in operands.items()}


@each_row(marks=pytest.mark.slow)
def test_empty_inputs_give_zeros(case):
    empties = [{"channels": 0, "features": 0}, {"batch": 0}]
    if isinstance(case, Points | Boxes) and case.operator != "warp":
        empties.append({"count" if isinstance(case, Boxes) else "queries": 0})
    for changes in empties:
        empty = case.but(**changes)
        operands, cotangent = empty.operands(), empty.cotangent()
        found = empty.trainer()(operands, cotangent)
        like = operands | {"result": cotangent}
        assert {n: a.shape for n, a in found.items()} == {n: a.shape for n, a in like.items()}
        assert not any(np.any(array) for array in found.values())


@each_row(marks=pytest.mark.thorough)
def test_one_exported_program_serves_every_batch_size(case):
    if isinstance(case, Pyramid):
        case = case.but(batch=1)  # Its levels are constants, which a batch can only share.
    operands, cotangent = case.operands(), case.cotangent()
    sizes = {name: "..." if name in SHARED else "b, ..." for name in operands}
    specs = jax.export.symbolic_args_specs((operands, cotangent), (sizes, "b, ..."))
    program = jax.export.export(case.trainer(implementation="jnp"))(*specs).serialize()
    found = jax.export.deserialize(program).call(operands, cotangent)
    assert_trees_close(found, case.expected(operands, cotangent))


@each_row()
def test_a_profile_names_the_operator_in_both_passes(case):
    def scopes(jaxpr, outer=""):
        for eqn in jaxpr.eqns:
            scope = f"{outer}/{eqn.source_info.name_stack}"
            if eqn.primitive.name == "deform":
                yield set(re.findall(r"\w+", scope))
            for called in jaxprs_in_params(eqn.params):
                yield from scopes(called, scope)

    forward, *backward = scopes(jax.make_jaxpr(case.trainer())(*shapes_of(case)).jaxpr)
    assert forward == {"jvp", case.name}
    assert backward
    assert all(names == {"transpose", "jvp", case.name} for names in backward)
