"""`jax.export` with symbolic sizes, serialised and read back."""

import functools

import jax
import numpy as np
import pytest
from jax import export

import jax_dcn
from jax_dcn._backends.kernels import modules as _native
from jax_dcn.compat import torchvision_roi_align
from jax_dcn.nnx import DeformConv
from tests import native
from tests.cases import (
    OUR_CALLS,
    Attention,
    Boxes,
    Case,
    Correlation,
    Points,
    Warp,
    assert_close,
    assert_trees_close,
    thorough,
)
from tests.layer_helpers import built, normal
from tests.regions import TRANSPOSED, roi_operands, transposed_operands

CASE = Case(bias=True, workspace_bytes=3000, dtype="float32")


def serialised(case, platforms, checks=(), **options):
    (batch,) = export.symbolic_shape("batch")

    def spec(name, array):
        shape = array.shape if name in ("kernel", "bias") else (batch, *array.shape[1:])
        return jax.ShapeDtypeStruct(shape, array.dtype)

    operands = {name: spec(name, array) for name, array in case.operands().items()}
    exporter = export.export(case.trainer(**options), platforms=platforms, disabled_checks=checks)
    return exporter(operands, spec("cotangent", case.cotangent())).serialize()


@pytest.mark.parametrize(
    "case", [CASE, thorough(CASE.but(operator="aggregate", reproducible=True))], ids=str
)
def test_one_program_for_every_batch_size(implementation, case):
    program = export.deserialize(serialised(case, None, OUR_CALLS))
    for batch in (1, 3):
        sized = case.but(batch=batch)
        arguments = sized.operands(), sized.cotangent()
        assert_trees_close(program.call(*arguments), sized.expected(*arguments))


def exported_for_any(case, **axes):
    """`axes` has a symbolic shape for some operands, or for the cotangent."""
    scope = jax.export.SymbolicScope()
    specs = {
        name: jax.ShapeDtypeStruct(
            export.symbolic_shape(axes.get(name, "..."), like=array.shape, scope=scope), array.dtype
        )
        for name, array in (case.operands() | {"cotangent": case.cotangent()}).items()
    }
    cotangent = specs.pop("cotangent")
    return export.export(case.trainer(), disabled_checks=OUR_CALLS)(specs, cotangent)


SAME = CASE.but(taps=(3, 3), border=("wrap", "zeros"))
MAPS = dict.fromkeys(["x", "offsets", "mask", "cotangent"], "b, h, w, ...")
BOXES = dict.fromkeys(["boxes", "offsets", "cotangent"], "b, r, ...") | {"x": "b, h, w, _"}
QUERIES = dict.fromkeys(["offsets", "mask", "cotangent"], "_, q, ...")


@pytest.mark.parametrize(
    ("case", "axes", "sizes"),
    [
        (SAME, MAPS, [{"batch": 1, "space": (1, 2)}, {"space": (7, 9)}]),
        (Attention(workspace_bytes=2000), QUERIES, [{"queries": 1}, {"queries": 40}]),
        thorough(Boxes(ratio=None), BOXES, [{"space": (2, 7), "count": 5}]),
        thorough(Boxes(), BOXES, [{"space": (2, 7), "count": 1}]),
        thorough(
            Correlation(space=(5,), taps=(3,)), QUERIES | {"queries": "_, q, _"}, [{"queries": 2}]
        ),
        thorough(Warp(fill=3), MAPS, [{"space": (2, 7)}]),
        thorough(Warp(interpolation="cubic"), MAPS, [{"space": (2, 7)}]),
        thorough(Points(space=(5,)), QUERIES | {"x": "_, w, _"}, [{"space": (9,), "queries": 3}]),
    ],
    ids=["conv", "attention", "adaptive", "boxes", "correlate", "fill", "warp", "points"],
)
@pytest.mark.only("jnp", "ffi", "tpu_host")
def test_one_program_for_every_image_size_or_query_count(implementation, case, axes, sizes):
    program = export.deserialize(exported_for_any(case, **axes).serialize())
    for sized in (case.but(**changes) for changes in sizes):
        arguments = sized.operands(), sized.cotangent()
        assert_trees_close(program.call(*arguments), sized.expected(*arguments))


@pytest.mark.parametrize(
    ("strides", "padding"), [(2, "SAME"), thorough(1, "VALID"), thorough(2, 1)], ids=str
)
def test_a_layer_takes_symbolic_image_sizes_as_a_plain_one_does(strides, padding):
    layer = built(lambda rngs: DeformConv(2, 2, (3, 3), strides, padding=padding, rngs=rngs))
    function = jax.jit(lambda x: layer(x))
    shape = export.symbolic_shape("b, h, w, 2")
    program = export.export(function)(jax.ShapeDtypeStruct(shape, np.float64))
    for x in (normal(1, 5, 6, 2), normal(2, 4, 9, 2)):
        assert_close(program.call(x), function(x))


@pytest.mark.parametrize("taps", [1, 3])
def test_a_symbolic_output_size_may_be_spelt_in_any_usual_way(taps):
    (size,) = export.symbolic_shape("size")
    for out in (-(-size // 2), (size + 1) // 2):
        shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(size, 1), (out, 1, 1, 1)]]
        sample = functools.partial(jax_dcn.deform_aggregate, kernel_size=(taps,), strides=2)
        assert jax.eval_shape(sample, *shapes).shape == (out, 1)


@pytest.mark.thorough
def test_an_output_shape_and_a_stand_in_take_symbolic_sizes():
    def both(x, kernel, offsets, boxes):
        doubled = (2 * x.shape[1], 2 * x.shape[2])
        spread = TRANSPOSED(x, kernel, offsets, output_shape=doubled)
        return torchvision_roi_align(spread.transpose(0, 3, 1, 2), list(boxes), 2)

    def training(*arrays):
        result, pull = jax.vjp(both, *arrays)
        return result, pull(result)

    operands = *transposed_operands()[:3], roi_operands()[1]
    specs = export.symbolic_args_specs(operands, ("2, h, w, 4", "...", "2, h, w, ...", "2, r, 4"))
    program = export.export(jax.jit(training))(*specs)
    assert_trees_close(program.call(*operands), jax.jit(training)(*operands))


def test_attention_takes_symbolic_level_sizes():
    def attend(levels, points, weights):
        value = jax.numpy.concatenate([jax.lax.collapse(level, 1, 3) for level in levels], 1)
        return jax_dcn.deform_attention(value, [a.shape[1:3] for a in levels], points, weights)

    case = Attention(counts=(2, 2))
    x, points, weights = case.operands().values()
    levels = [x[:, :20].reshape(2, 5, 4, 4), x[:, 20:].reshape(2, 2, 3, 4)]
    specs = export.symbolic_args_specs(levels, ["_, h, w, _", "_, i, j, _"])
    program = export.export(jax.jit(attend))(specs, points, weights)
    expected = case.expected(case.operands(), case.cotangent())["result"]
    assert_close(program.call(levels, points, weights), expected)


@pytest.mark.parametrize(
    ("axes", "message"),
    [({"x": "_, _, _, c"}, "its channels cannot"), ({"offsets": "_, _, _, g, _, _"}, "its groups")],
)
def test_what_cannot_be_symbolic(axes, message):
    with pytest.raises(ValueError, match=message):
        exported_for_any(CASE, **axes)


def test_one_program_for_accelerators_that_are_not_here(monkeypatch):
    monkeypatch.setattr(_native, "why_unusable", lambda platform: None)
    program = export.deserialize(serialised(CASE, ("tpu", "cpu", "cuda"), OUR_CALLS))
    assert program.platforms == ("tpu", "cpu", "cuda")
    assert "jax_dcn_cuda_backward_v1" in program.mlir_module()
    arguments = CASE.operands(), CASE.cotangent()
    assert_trees_close(program.call(*arguments), CASE.expected(*arguments))


def test_a_jnp_program_runs_without_the_package(tmp_path):
    program = serialised(CASE, ("tpu", "cpu", "cuda"), implementation="jnp")
    (tmp_path / "program").write_bytes(program)
    np.savez(tmp_path / "operands.npz", **CASE.operands(), cotangent=CASE.cotangent())
    done = native.python(f"""
import os, sys, jax, numpy as np
sys.modules["jax_dcn"] = None
os.chdir({str(tmp_path)!r})
operands = dict(np.load("operands.npz"))
cotangent = operands.pop("cotangent")
program = jax.export.deserialize(bytearray(open("program", "rb").read()))
np.savez("found.npz", **program.call(operands, cotangent))
""")
    assert done.returncode == 0, done.stderr
    for name, expected in CASE.expected(CASE.operands(), CASE.cotangent()).items():
        assert_close(np.load(tmp_path / "found.npz")[name], expected)


def test_kernels_load_for_a_stored_program_in_a_new_process(tmp_path):
    (tmp_path / "program").write_bytes(serialised(CASE, ("cpu",), OUR_CALLS, implementation="ffi"))
    done = native.python(f"""
import jax, jax_dcn
from tests.backends.test_export import CASE, assert_trees_close
program = jax.export.deserialize(bytearray(open({str(tmp_path / "program")!r}, "rb").read()))
arguments = CASE.operands(), CASE.cotangent()
assert_trees_close(program.call(*arguments), CASE.expected(*arguments))
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.only("jnp")
@pytest.mark.parametrize("case", [Points(), thorough(Boxes())], ids=str)
def test_a_width_that_might_be_zero(implementation, case):
    operands, cotangent = case.operands(), case.cotangent()

    def on_first_half(x):
        return case.trainer()(operands | {"x": x[:, :, : x.shape[2] // 2]}, cotangent)

    doubled = np.tile(operands["x"], (1, 1, 2, 1))
    (spec,) = jax.export.symbolic_args_specs([doubled], "_, _, w, _")
    found = jax.export.export(jax.jit(on_first_half))(spec).call(doubled)
    assert_trees_close(found, case.expected(operands, cotangent))
