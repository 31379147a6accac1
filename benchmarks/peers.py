"""Other libraries, each in its own layout. They are imported only when asked for."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contender import Contender, Runner
from benchmarks.workloads import Attention, Inputs, Warp, Workload

# PyTorch's layouts for a whole model, by the name of the contender that uses each.
TORCH_LAYOUTS = {"PyTorch": "contiguous_format", "PyTorch, channels last": "channels_last"}


def _channels_first(inputs: Inputs) -> Inputs:
    """For 2D workloads. Written apart from `jax_dcn.compat`, so that it checks our layouts too."""

    def convert(name: str, array: np.ndarray) -> np.ndarray:
        if name == "kernel":
            return array.transpose(3, 2, 0, 1)
        return array.reshape(*array.shape[:3], -1).transpose(0, 3, 1, 2)

    return {name: np.ascontiguousarray(convert(name, array)) for name, array in inputs.items()}


def _channels_last(found: Inputs, inputs: Inputs) -> Inputs:
    def convert(name: str, array: np.ndarray) -> np.ndarray:
        if name == "kernel":
            return array.transpose(2, 3, 1, 0)
        return array.transpose(0, 2, 3, 1).reshape(inputs.get(name, inputs["cotangent"]).shape)

    return {name: convert(name, array) for name, array in found.items()}


def waiter(device: str) -> Callable[[Any], Any]:
    """PyTorch's counterpart of `jax.block_until_ready`."""

    def wait(value: Any) -> Any:
        if device == "cuda":
            importlib.import_module("torch").cuda.synchronize()
        return value

    return wait


def _torch_runner(
    function: Callable[..., Any], inputs: Inputs, dtype: str, device: str, layout: str
) -> Runner:
    def to_ours(found: Inputs) -> Inputs:
        return _channels_last(found, inputs)

    return _runner_in_layout(function, _channels_first(inputs), to_ours, dtype, device, layout)


def _runner_in_layout(
    function: Callable[..., Any],
    theirs: Inputs,
    to_ours: Callable[[Inputs], Inputs],
    dtype: str,
    device: str,
    layout: str = "contiguous_format",
) -> Runner:
    import torch

    tensors = {
        name: torch.from_numpy(array.copy())
        .to(device, getattr(torch, dtype))
        .contiguous(memory_format=getattr(torch, layout))
        for name, array in theirs.items()
    }
    cotangent = tensors.pop("cotangent")
    operands = [tensor.requires_grad_() for tensor in tensors.values()]

    def forward() -> Any:
        with torch.no_grad():
            return function(**tensors)

    def train() -> Any:
        result = function(**tensors)
        return [result.detach(), *torch.autograd.grad(result, operands, cotangent)]

    def results(found: Any) -> Inputs:
        arrays = [tensor.float().cpu().numpy() for tensor in found]
        return to_ours(dict(zip(["result", *tensors], arrays, strict=True)))

    def device_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        held = sum(tensor.nbytes for tensor in (*operands, cotangent))
        return torch.cuda.max_memory_allocated() - before + held

    memory = device_bytes if device == "cuda" else None
    return Runner(forward, train, results, memory, waiter(device))


def torchvision(dtype: str = "float32", device: str = "cpu") -> Contender:
    def prepare(workload: Workload, inputs: Inputs) -> Runner | None:
        if workload.rank != 2 or not workload.features:
            return None
        convolve = importlib.import_module("torchvision.ops").deform_conv2d
        options = {"stride": (workload.stride,) * 2, "padding": (workload.size // 2,) * 2}

        def function(x: Any, offsets: Any, kernel: Any, mask: Any) -> Any:
            return convolve(x, offsets, kernel, mask=mask, **options)

        return _torch_runner(function, inputs, dtype, device, "contiguous_format")

    return prepare


def onednn(dtype: str = "float32") -> Contender:
    """PyTorch's plain convolution of the same shape, in channels-last."""

    def prepare(workload: Workload, inputs: Inputs) -> Runner | None:
        if workload.rank != 2:
            return None
        import torch

        def function(x: Any, kernel: Any) -> Any:
            steps = workload.stride, workload.size // 2, 1, workload.feature_groups
            return torch.nn.functional.conv2d(x, kernel, None, *steps)

        arrays = {name: inputs[name] for name in ("x", "kernel", "cotangent")}
        runner = _torch_runner(function, arrays, dtype, "cpu", "channels_last")
        return dataclasses.replace(runner, results=None)

    return prepare


def grid_sample(workload: Workload, inputs: Inputs) -> Runner:
    """An aggregation as PyTorch users write it: groups become images, and taps a second axis."""
    import torch

    (height, width), groups, size = workload.space, workload.offset_groups, workload.size
    images, taps = workload.batch * groups, size * size
    pixels = np.indices((height, width)).reshape(2, 1, -1)
    base = torch.from_numpy(pixels + np.indices((size, size)).reshape(2, -1, 1) - size // 2).float()
    extent = torch.tensor([width, height], dtype=torch.float32)

    def function(x: Any, offsets: Any, mask: Any) -> Any:
        rows, columns = offsets.reshape(images, taps, 2, -1).unbind(2)
        grid = (2 * torch.stack([columns + base[1], rows + base[0]], -1) + 1) / extent - 1
        planes = x.reshape(images, -1, height, width)
        samples = torch.nn.functional.grid_sample(planes, grid, align_corners=False)
        return (samples * mask.reshape(images, 1, taps, -1)).sum(2).reshape(x.shape)

    return _torch_runner(function, inputs, "float32", "cpu", "contiguous_format")


def attention(dtype: str = "float32", device: str = "cpu") -> Contender:
    """The form that transformers has: heads become images, and each level is one `grid_sample`."""

    def flipped(arrays: Inputs) -> Inputs:
        return arrays | {"offsets": arrays["offsets"][..., ::-1]}

    def prepare(workload: Attention, inputs: Inputs) -> Runner:
        import torch

        images, width = workload.batch * workload.heads, workload.head_channels

        def by_head(field: Any) -> Any:
            return field.transpose(1, 2).flatten(0, 1)

        def function(x: Any, offsets: Any, mask: Any) -> Any:
            maps = x.split([rows * columns for rows, columns in workload.levels], 1)
            grids = (2 * offsets - 1).split(workload.points, 3)
            samples = [
                torch.nn.functional.grid_sample(
                    level.mT.reshape(images, width, *size), by_head(grid), align_corners=False
                )
                for level, size, grid in zip(maps, workload.levels, grids, strict=True)
            ]
            summed = (torch.cat(samples, -1) * by_head(mask)[:, None]).sum(-1)
            return summed.view(workload.batch, x.shape[-1], -1).mT.contiguous()

        return _runner_in_layout(function, flipped(inputs), flipped, dtype, device)

    return prepare


def warp(dtype: str = "float32", device: str = "cpu") -> Contender:
    """`grid_sample` on channels-first images, with the regular grid made beforehand."""

    def moved(arrays: Inputs, source: int, destination: int) -> Inputs:
        return {
            name: array[..., ::-1] if name == "offsets" else np.moveaxis(array, source, destination)
            for name, array in arrays.items()
        }

    def prepare(workload: Warp, inputs: Inputs) -> Runner:
        import torch

        step = 2 / np.array(workload.space[::-1])
        regular = (np.stack([*np.indices(workload.space)[::-1]], -1) + 0.5) * step - 1
        base, scale = (torch.tensor(a).to(device, getattr(torch, dtype)) for a in (regular, step))

        def function(x: Any, offsets: Any) -> Any:
            grid = torch.addcmul(base, offsets, scale)
            return torch.nn.functional.grid_sample(x, grid, align_corners=False)

        theirs = moved(inputs, -1, 1)
        return _runner_in_layout(function, theirs, lambda found: moved(found, 1, -1), dtype, device)

    return prepare


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _forward_only(forward: Callable[[], np.ndarray], inputs: Inputs) -> Runner:
    return Runner(forward, results=lambda found: _channels_last({"result": found}, inputs))


def onnx_runtime(workload: Workload, inputs: Inputs) -> Runner | None:
    if workload.rank != 2:
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    onnxruntime.disable_telemetry_events()
    arrays = _channels_first(inputs)
    fed = {name: arrays[name] for name in ("x", "offsets", "mask")}
    node = helper.make_node(
        "DeformConv",
        ["x", "kernel", "offsets", "", "mask"],
        ["result"],
        group=workload.feature_groups,
        offset_group=workload.offset_groups,
        pads=[workload.size // 2] * 4,
        strides=[workload.stride] * 2,
    )
    graph = helper.make_graph(
        [node],
        workload.name,
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, a.shape) for n, a in fed.items()],
        [helper.make_tensor_value_info("result", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(arrays["kernel"], "kernel")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _cores()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return _forward_only(lambda: session.run(None, fed)[0], inputs)


def openvino(workload: Workload, inputs: Inputs) -> Runner | None:
    if workload.rank != 2:
        return None
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # No reporting.
    import openvino as ov
    import openvino.opset8 as ops

    arrays = _channels_first(inputs)
    fed = [arrays[name] for name in ("x", "offsets", "mask")]
    x, offsets, mask = (ops.parameter(array.shape, np.float32) for array in fed)
    pads = [workload.size // 2] * 2
    node = ops.deformable_convolution(
        *(x, offsets, ops.constant(arrays["kernel"]), [workload.stride] * 2, pads, pads, [1, 1]),
        mask=mask,
        group=workload.feature_groups,
        deformable_group=workload.offset_groups,
        bilinear_interpolation_pad=True,
    )
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": _cores(),
    }
    model = ov.Core().compile_model(ov.Model([node], [x, offsets, mask]), "CPU", settings)
    request = model.create_infer_request()
    return _forward_only(
        lambda: request.infer(fed, share_inputs=True, share_outputs=True)[0], inputs
    )
