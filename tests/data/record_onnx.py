"""Writes vectors/onnx.npz. Needs onnx and onnxruntime, which the tests do not."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

CASES = {
    "defaults": ({"X": (1, 2, 4, 5), "W": (3, 2, 2, 2), "offset": (1, 8, 3, 4)}, {}),
    "unequal_pads": (
        {
            "X": (2, 6, 6, 5),
            "W": (4, 3, 3, 2),
            "offset": (2, 36, 4, 7),
            "B": (4,),
            "mask": (2, 18, 4, 7),
        },
        {
            "pads": [2, 0, 1, 4],
            "strides": [2, 1],
            "dilations": [1, 2],
            "group": 2,
            "offset_group": 3,
            "kernel_shape": [3, 2],
        },
    ),
}


def model(names, attributes, element_type):
    graph = helper.make_graph(
        [helper.make_node("DeformConv", names, ["Y"], **attributes)],
        "deform_conv",
        [helper.make_tensor_value_info(name, element_type, None) for name in names],
        [helper.make_tensor_value_info("Y", element_type, None)],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])


def main():
    rng, arrays = np.random.default_rng(0), {}
    for case, (shapes, attributes) in CASES.items():
        inputs = {name: rng.integers(-40, 41, shape) / 16 for name, shape in shapes.items()}
        reference = ReferenceEvaluator(model(list(inputs), attributes, TensorProto.DOUBLE))
        (output,) = reference.run(None, inputs)
        runtime = onnxruntime.InferenceSession(
            model(list(inputs), attributes, TensorProto.FLOAT).SerializeToString(),
            providers=["CPUExecutionProvider"],
        )
        (single,) = runtime.run(None, {name: a.astype(np.float32) for name, a in inputs.items()})
        np.testing.assert_allclose(single, output, atol=1e-5 * np.abs(output).max())
        arrays |= {f"{case}/in/{name}": array for name, array in inputs.items()}
        arrays |= {f"{case}/attrs": json.dumps(attributes), f"{case}/out/output": output}
    np.savez_compressed(Path(__file__).parent / "vectors" / "onnx.npz", **arrays)


if __name__ == "__main__":
    main()
