"""The section on a training step of ResNet-50, with DCNv2 in its last three stages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import peers, report
from benchmarks.contender import Contender, Runner
from benchmarks.measure import Method, Section, measure_on_cpu
from benchmarks.workloads import Inputs
from jax_dcn.compat import kernel_from_oihw, kernel_to_oihw
from jax_dcn.nnx import DeformConv

_DEPTHS = (3, 4, 6, 3)
# Every gradient is computed. These are compared: the stem's, which passes through every layer,
# and those of one deformable layer.
_LAYER = "layer3.0.conv2"
_COMPARED = ("conv1.weight", f"{_LAYER}.weight", f"{_LAYER}.conv_offset.weight")


@dataclasses.dataclass(frozen=True)
class Step:
    batch: int = 2
    space: tuple[int, int] = (320, 320)

    @property
    def name(self) -> str:
        return "x".join(map(str, (self.batch, *self.space)))

    def inputs(self) -> Inputs:
        """`images`, `labels`, and the parameters with PyTorch's names and layouts."""
        import torch

        from benchmarks.resnet50_torch import random_network

        shape = (self.batch, 3, *self.space)
        images = np.random.default_rng(0).standard_normal(shape, np.float32)
        model = random_network(torch.tensor(images[:2, :, :320, :320]), deviation=2)
        state = {name: value.detach().numpy() for name, value in model.named_parameters()}
        return state | {"images": images, "labels": np.arange(self.batch)}


class Conv(nnx.Module):
    def __init__(self, state: Inputs, name: str, stride: int = 1) -> None:
        self.kernel, self.stride = nnx.Param(kernel_from_oihw(state[f"{name}.weight"])), stride

    def __call__(self, x: jax.Array) -> jax.Array:
        kernel, stride = self.kernel[...].astype(x.dtype), self.stride
        if len(kernel) == 1:  # XLA's products are faster on a CPU than its convolutions.
            return x[:, ::stride, ::stride] @ kernel[0, 0]
        padding, axes = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, axes)


def _norm(state: Inputs, name: str, dtype: str) -> nnx.BatchNorm:
    norm: Any = nnx.BatchNorm(
        len(state[f"{name}.weight"]), momentum=0.9, dtype=dtype, rngs=nnx.Rngs(0)
    )
    norm.scale[...], norm.bias[...] = (
        jnp.asarray(state[f"{name}.{n}"]) for n in ("weight", "bias")
    )
    return norm


class Bottleneck(nnx.Module):
    def __init__(
        self, state: Inputs, name: str, stride: int, implementation: str | None, dtype: str
    ) -> None:
        self.conv1, self.conv3 = Conv(state, f"{name}.conv1"), Conv(state, f"{name}.conv3")
        self.conv2: Any = Conv(state, f"{name}.conv2", stride)
        if implementation and f"{name}.conv2.conv_offset.weight" in state:
            options: Any = {"strides": stride, "border": "zeros", "implementation": implementation}
            self.conv2 = DeformConv.from_torch(
                state, f"{name}.conv2", style="mmcv", padding=1, dtype=dtype, **options
            )
        self.bn1, self.bn2, self.bn3 = (
            _norm(state, f"{name}.bn{index}", dtype) for index in (1, 2, 3)
        )
        self.shortcut = nnx.data(None)
        if f"{name}.downsample.0.weight" in state:
            conv = Conv(state, f"{name}.downsample.0", stride)
            self.shortcut = nnx.Sequential(conv, _norm(state, f"{name}.downsample.1", dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.relu(self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))))
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return nnx.relu(self.bn3(self.conv3(y)) + shortcut)


class ResNet50(nnx.Module):
    """With `implementation=None`, all of its convolutions are plain."""

    def __init__(self, state: Inputs, implementation: str | None, dtype: str) -> None:
        self.conv1, self.bn1 = Conv(state, "conv1", 2), _norm(state, "bn1", dtype)
        self.blocks = nnx.List(
            Bottleneck(
                state, f"layer{stage}.{index}", 1 + (stage > 1 > index), implementation, dtype
            )
            for stage, depth in enumerate(_DEPTHS, start=1)
            for index in range(depth)
        )
        self.head, self.bias = (
            nnx.Param(jnp.asarray(state[f"fc.{n}"].T)) for n in ("weight", "bias")
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return x.mean((1, 2)) @ self.head[...] + self.bias[...]


def ours(implementation: str | None, dtype: str = "float32") -> Contender:
    def prepare(_: Step, inputs: Inputs) -> Runner:
        parts: Any = nnx.split(ResNet50(inputs, implementation, dtype), nnx.Param, ...)
        graph, params, averages = parts

        def loss_of(params: Any, averages: Any, images: jax.Array, labels: jax.Array) -> Any:
            model = nnx.merge(graph, params, averages, copy=True)
            logits = model(images.astype(dtype))
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            return loss, (logits, nnx.state(model, nnx.BatchStat))

        def results(found: Any) -> Inputs:
            gradients, (logits, averages) = found
            model = nnx.merge(graph, gradients, averages)
            arrays = model.blocks[sum(_DEPTHS[:2])].conv2.to_torch(_LAYER, style="mmcv")
            arrays["conv1.weight"] = np.asarray(kernel_to_oihw(model.conv1.kernel[...]))
            return {"logits": np.asarray(logits)} | {name: arrays[name] for name in _COMPARED}

        batch = jax.device_put((inputs["images"].transpose(0, 2, 3, 1), inputs["labels"]))
        step = jax.jit(jax.grad(loss_of, has_aux=True)).lower(params, averages, *batch).compile()
        forward = jax.jit(loss_of).lower(params, averages, *batch).compile()
        return Runner(
            lambda: forward(params, averages, *batch),
            lambda: step(params, averages, *batch),
            results=results if implementation else None,
            wait=jax.block_until_ready,
        )

    return prepare


def pytorch(layout: str, device: str = "cpu") -> Contender:
    """On a GPU it runs in mixed precision."""

    def prepare(_: Step, inputs: Inputs) -> Runner:
        import torch

        from benchmarks.resnet50_torch import network

        torch.backends.cudnn.benchmark = True
        model = network().to(device, memory_format=getattr(torch, layout))
        params = dict(model.named_parameters())
        for name, param in params.items():
            param.detach().copy_(torch.tensor(inputs[name]))
        images, labels = (torch.tensor(inputs[n], device=device) for n in ("images", "labels"))
        images = images.contiguous(memory_format=getattr(torch, layout))
        forward = torch.autocast(device, enabled=device == "cuda")(lambda: model(images))

        def step() -> dict[str, Any]:
            logits = forward()
            loss = torch.nn.functional.cross_entropy(logits.float(), labels)
            gradients = torch.autograd.grad(loss, list(params.values()))
            return dict(zip(params, gradients, strict=True), logits=logits.detach())

        def results(found: dict[str, Any]) -> Inputs:
            return {name: found[name].cpu().numpy() for name in ("logits", *_COMPARED)}

        return Runner(torch.no_grad()(forward), step, results, wait=peers.waiter(device))

    return prepare


def _section() -> Section:
    sides = {"ffi": ours("ffi"), "jnp": ours("jnp"), "plain convolutions": ours(None)}
    return [Step()], sides | {name: pytorch(v) for name, v in peers.TORCH_LAYOUTS.items()}


def training_step() -> str:
    """A training step of ResNet-50, with DCNv2 in the last three stages.

    Beside it are the same network in PyTorch with torchvision, and our own with plain convolutions.
    They take turns for fifteen steps each.
    """
    # Among millions of ReLUs and samples, rounding puts a few on the other side of a kink, where
    # the value is the same and the gradient is not.
    method = Method(tolerance=lambda _, array: 1e-4 if array == "logits" else 2e-2, rounds=15)
    table = measure_on_cpu(_section, method)
    times = {name: figures.train for name, figures in table[Step().name].items()}
    fastest = min(times[name] for name in peers.TORCH_LAYOUTS)
    goals = [
        ("PyTorch in its faster layout / ffi", fastest / times["ffi"], ">=", 3),
        ("ffi / plain convolutions", times["ffi"] / times["plain convolutions"], "<=", 1.25),
    ]
    return f"{report.targets(goals)}\n\n{report.times_and_memory(table)}"
