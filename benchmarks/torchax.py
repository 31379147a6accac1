"""`make bench-torchax`: PyTorch code on JAX with our operators, beside torchax and PyTorch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torchax.interop import jax_view
from torchax.tensor import Environment
from torchvision import ops
from transformers.models.rt_detr.modeling_rt_detr import MultiScaleDeformableAttention

import jax_dcn.torchax
from benchmarks import peers, report
from benchmarks.contender import Contender, Runner, jax_runner
from benchmarks.measure import Method
from benchmarks.workloads import Attention, Inputs, off_the_kinks
from flax_examples.rt_detr import AttentionCore


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    arrays: Inputs  # The function's arguments by name, and `cotangent`.
    function: Callable[..., Tensor]
    # Whether torchax can run `function` without our operators.
    torchax_has_it: bool = True
    # What our side runs in place of `function`, if the model is changed.
    replacement: Callable[..., Tensor] | None = None

    def inputs(self) -> Inputs:
        return self.arrays


def _normal(**shapes: tuple[int, ...]) -> Inputs:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def _attention() -> list[Case]:
    workload = Attention("RT-DETR's decoder at 640 pixels", queries=300)
    arrays, levels = workload.inputs(), workload.levels
    samples = (*arrays["mask"].shape[:3], len(levels), workload.points)
    arrays["x"] = arrays["x"].reshape(workload.batch, -1, workload.heads, workload.head_channels)
    arrays["offsets"] = arrays["offsets"][..., ::-1].reshape(*samples, 2)
    arrays["mask"] = arrays["mask"].reshape(samples)

    def call(core: torch.nn.Module, x: Tensor, offsets: Tensor, mask: Tensor) -> Tensor:
        return core(x, None, levels, None, offsets, mask, None)

    theirs = functools.partial(call, MultiScaleDeformableAttention())
    ours = functools.partial(call, AttentionCore(implementation=None))
    return [
        Case("attention core, replaced", arrays, theirs, replacement=ours),
        Case("attention core, unchanged", arrays, theirs),
    ]


def _grid_sample() -> Case:
    height, width = 180, 320
    image = (2, 64, height, width)
    arrays = _normal(x=image, grid=(2, height, width, 2), cotangent=image)
    pixels = off_the_kinks(np.indices((width, height)).T + 2 * arrays["grid"])
    arrays["grid"] = ((2 * pixels + 1) / (width, height) - 1).astype(np.float32)
    sample = functools.partial(torch.nn.functional.grid_sample, align_corners=False)
    return Case("grid_sample", arrays, lambda x, grid: sample(x, grid))


def _deform_conv2d() -> Case:
    def field(channels: int) -> tuple[int, ...]:
        return (2, channels, 50, 84)

    def function(x: Tensor, offsets: Tensor, kernel: Tensor, mask: Tensor) -> Tensor:
        return ops.deform_conv2d(x, offsets, kernel, padding=1, mask=mask)

    image, kernel = field(256), (256, 256, 3, 3)
    arrays = _normal(x=image, offsets=field(18), kernel=kernel, mask=field(9), cotangent=image)
    arrays["offsets"] = off_the_kinks(2 * arrays["offsets"]).astype(np.float32)
    return Case("deform_conv2d", arrays, function, torchax_has_it=False)


def _roi_align() -> Case:
    random, count = np.random.default_rng(0), 512
    corners, sides = random.uniform(0, (140, 72), (count, 2)), random.uniform(7, 28, (count, 2))
    boxes = np.column_stack([np.arange(count) * 2 // count, corners, corners + sides])

    def function(x: Tensor) -> Tensor:
        rois = torch.tensor(boxes, dtype=x.dtype, device=x.device)
        return ops.roi_align(x, rois, 7, sampling_ratio=2, aligned=True)

    arrays = _normal(x=(2, 256, 100, 168), cotangent=(count, 256, 7, 7))
    return Case("roi_align", arrays, function, torchax_has_it=False)


def _ours(implementation: Any) -> Contender:
    def prepare(case: Case, inputs: Inputs) -> Runner:
        with jax_dcn.default_implementation(implementation):
            return jax_runner(jax_view(case.replacement or case.function), inputs, "float32")

    return prepare


def _torchax_alone(case: Case, inputs: Inputs) -> Runner | None:
    environment = Environment()  # Our operators are registered only in the default one.

    def function(**arrays: jax.Array) -> Any:
        with environment:
            return environment.t2j_iso(case.function(**environment.j2t_iso(arrays)))

    return jax_runner(function, inputs, "float32") if case.torchax_has_it else None


def _pytorch(case: Case, inputs: Inputs) -> Runner:
    return peers._runner_in_layout(case.function, inputs, dict, "float32", "cpu")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax_dcn.torchax.register()
    print(report.versions("jax", "torch", "torchvision", "torchax", "transformers"))
    cases = [*_attention(), _grid_sample(), _deform_conv2d(), _roi_align()]
    sides = {name: _ours(name) for name in ("ffi", "jnp")}
    table = Method().measure(cases, sides | {"torchax alone": _torchax_alone, "PyTorch": _pytorch})
    core = table[cases[0].name]
    goals = [
        (f"Training the core, {peer} / {ours}", core[peer].train / core[ours].train, ">=", goal)
        for peer, ours, goal in (("PyTorch", "ffi", 5), ("torchax alone", "jnp", 10))
    ]
    print(f"\n{report.targets(goals)}\n\n{report.times(table)}")


if __name__ == "__main__":
    main()
