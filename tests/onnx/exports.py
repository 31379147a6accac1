"""Exports a function, checks that the model is standard ONNX, and runs it in ONNX Runtime."""

import jax
import jax2onnx
import numpy as np
import onnx
import onnxruntime

import jax_dcn.onnx  # noqa: F401
from tests.cases import assert_close

TOLERANCE = 1e-4


def normal(*shape, scale=1.0, dtype="float32"):
    return np.random.default_rng(shape).normal(0, scale, shape).astype(dtype)


def boxes(*shape):
    corners = normal(*shape, 2, 2, scale=3) + 3
    return np.sort(corners, -2).reshape(*shape, 4)


def assert_tensorrt_reads_it_rightly(node):
    """By the rules in the source of its parser, onnx-tensorrt, and of its plugins."""
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == "GridSample":
        assert attributes.get("mode") in (None, b"nearest")
    if node.op_type == "DeformConv":
        assert len(node.input) >= 4
        assert all(node.input)
        # The plugin reads these as (width, height), and the parser refuses pads with unequal ends.
        assert all(len(set(attributes[name])) == 1 for name in ("pads", "strides", "dilations"))


class Exported:
    """`free` names each argument's first axes. A name of None keeps that axis static."""

    def __init__(self, function, arrays, free=None, **options):
        def spec(array, names):
            sizes = [name or size for name, size in zip(names, array.shape, strict=False)]
            return jax.ShapeDtypeStruct((*sizes, *array.shape[len(names) :]), array.dtype)

        free = [("B",)] * len(arrays) if free is None else free
        specs = [spec(*pair) for pair in zip(arrays, free, strict=True)]
        self.model = jax2onnx.to_onnx(function, specs, **options)
        onnx.checker.check_model(self.model, full_check=True)
        nodes = self.model.graph.node
        assert {node.domain for node in nodes} == {""}
        assert not self.model.functions
        self.operators = {node.op_type for node in nodes}
        assert "Loop" not in self.operators
        for node in nodes:
            assert_tensorrt_reads_it_rightly(node)
        self.session = onnxruntime.InferenceSession(self.model.SerializeToString())

    def __call__(self, *arrays):
        names = [value.name for value in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))[0]


def check(function, *arrays, free=None, expected=None, **options):
    """Compares with `expected`, or else with JAX, and again on a smaller batch if that is free."""
    expected = jax.jit(lambda *a: function(*a))(*arrays) if expected is None else expected
    assert np.abs(expected).max() > 0
    exported = Exported(function, arrays, free, **options)
    assert_close(exported(*arrays), expected, TOLERANCE)
    if free is None:
        assert_close(exported(*(array[1:] for array in arrays)), expected[1:], TOLERANCE)
    return exported
