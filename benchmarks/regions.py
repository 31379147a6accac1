"""The sections on RoIAlign. As in torchvision, training leaves out the gradient of the boxes."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_dcn
from benchmarks import peers, report
from benchmarks.contender import Contender, Runner, jax_runner
from benchmarks.measure import ROUNDS, Method, Table, mean_ratio
from benchmarks.workloads import Inputs
from jax_dcn import compat

BINS, OURS = 7, ("ffi", "jnp")


@dataclasses.dataclass(frozen=True)
class Regions:
    """`sides` bounds a box's sides, in pixels of the first map. Each further map is half as big."""

    name: str
    sides: tuple[float, float]
    ratio: int | None = None
    batch: int = 2
    space: tuple[int, int] = (100, 168)
    channels: int = 256
    boxes: int = 256  # For each image.
    maps: int = 1

    def shrunk(self) -> "Regions":
        return dataclasses.replace(self, boxes=2, channels=4)

    def inputs(self) -> Inputs:
        random, shape = np.random.default_rng(0), (self.batch, self.boxes)
        if self.maps == 1:
            sides = random.uniform(*self.sides, (*shape, 2))
        else:  # As many boxes of each scale, so that every map gets some.
            scales = np.exp(
                random.uniform(np.log(self.sides[0]), np.log(self.sides[1]), (*shape, 1))
            )
            sides = np.minimum(scales * random.uniform(0.7, 1.4, (*shape, 2)), self.space)
        low = random.random((*shape, 2)) * (self.space - sides)
        arrays = {"boxes": np.concatenate([low, low + sides], -1, dtype=np.float32)}
        for level in range(self.maps):
            size = (self.batch, *(side >> level for side in self.space), self.channels)
            arrays[f"x{level}"] = random.standard_normal(size, np.float32)
        pooled = (*shape, BINS, BINS, self.channels)
        return arrays | {"cotangent": random.standard_normal(pooled, np.float32)}


ADAPTIVE = (
    Regions("adaptive, sides 7 to 28", (7, 28)),
    Regions("adaptive, sides 2 to 100", (2, 100)),
)
FIXED = Regions("ratio 2, sides 7 to 28", (7, 28), 2)
BATCHES = [Regions(f"batch {n}", (7, 28), None, n, (200, 200), 32, 512) for n in (8, 80)]
PYRAMID = Regions("four maps", (8, 160), 2, space=(200, 336), boxes=512, maps=4)
# The first map has a stride of 4, and a box of 224 image pixels reads the third.
_IMAGE_SHAPES = [(800, 1344)] * PYRAMID.batch
_MULTI_SCALE: dict[str, Any] = {
    "featmap_names": [f"x{level}" for level in range(PYRAMID.maps)],
    "output_size": BINS,
    "sampling_ratio": PYRAMID.ratio,
}


def _channels_first(inputs: Inputs) -> Inputs:
    return {
        name: array[..., [1, 0, 3, 2]]
        if name == "boxes"
        else np.ascontiguousarray(np.moveaxis(array.reshape(-1, *array.shape[-3:]), -1, 1))
        for name, array in inputs.items()
    }


def _channels_last(found: dict[str, Any]) -> Inputs:
    return {n: np.moveaxis(np.asarray(a), 1, -1) for n, a in found.items() if n != "boxes"}


def _on_jax(function: Callable[..., jax.Array], inputs: Inputs, implementation: Any) -> Runner:
    def fixed_boxes(boxes: jax.Array, **maps: jax.Array) -> jax.Array:
        return function(maps, jax.lax.stop_gradient(boxes))

    with jax_dcn.default_implementation(implementation):
        return jax_runner(fixed_boxes, inputs, "float32")


def _levels(boxes: jax.Array) -> Any:
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    return sum((areas >= side**2).astype(np.int32) for side in (28, 56, 112))


def ours(implementation: Any, one_map: bool = False) -> Contender:
    def prepare(workload: Regions, inputs: Inputs) -> Runner:
        options: dict[str, Any] = {"output_size": BINS, "sampling_ratio": workload.ratio}

        def function(maps: dict[str, jax.Array], boxes: jax.Array) -> jax.Array:
            if len(maps) == 1:
                return jax_dcn.roi_align(maps["x0"], boxes, aligned=False, **options)
            options.update(
                levels=_levels(boxes), spatial_scale=(1, 1 / 2, 1 / 4, 1 / 8), aligned=False
            )
            return jax_dcn.roi_align([maps[name] for name in sorted(maps)], boxes, **options)

        def results(found: dict[str, Any]) -> Inputs:
            arrays = {name: np.asarray(array) for name, array in found.items() if name != "boxes"}
            return arrays | {"result": arrays["result"].reshape(-1, BINS, BINS, workload.channels)}

        if one_map:
            inputs = {name: inputs[name] for name in ("x0", "boxes", "cotangent")}
        runner = _on_jax(function, inputs, implementation)
        return dataclasses.replace(runner, results=None if one_map else results)

    return prepare


def stand_in(implementation: Any) -> Contender:
    def prepare(workload: Regions, inputs: Inputs) -> Runner:
        def function(maps: dict[str, jax.Array], boxes: jax.Array) -> jax.Array:
            if len(maps) == 1:
                ratio = workload.ratio or -1
                return compat.torchvision_roi_align(maps["x0"], list(boxes), BINS, 1.0, ratio)
            return compat.torchvision_multi_scale_roi_align(
                maps, list(4 * boxes), _IMAGE_SHAPES, **_MULTI_SCALE
            )

        runner = _on_jax(function, _channels_first(inputs), implementation)
        return dataclasses.replace(runner, results=_channels_last)

    return prepare


def torchvision(device: str = "cpu") -> Contender:
    def prepare(workload: Regions, inputs: Inputs) -> Runner:
        import torch
        from torchvision import ops

        maps = {n: torch.tensor(a, device=device) for n, a in _channels_first(inputs).items()}
        boxes, cotangent = maps.pop("boxes"), maps.pop("cotangent")

        def align(maps: dict[str, Any]) -> Any:
            if len(maps) == 1:
                return ops.roi_align(maps["x0"], list(boxes), BINS, 1.0, workload.ratio or -1)
            return ops.MultiScaleRoIAlign(**_MULTI_SCALE)(maps, list(4 * boxes), _IMAGE_SHAPES)

        def train() -> dict[str, Any]:
            leaves = {name: x.detach().requires_grad_() for name, x in maps.items()}
            result = align(leaves)
            gradients = torch.autograd.grad(result, list(leaves.values()), cotangent)
            return dict(zip(leaves, gradients, strict=True), result=result.detach())

        def results(found: dict[str, Any]) -> Inputs:
            return _channels_last({name: tensor.cpu() for name, tensor in found.items()})

        return Runner(functools.partial(align, maps), train, results, wait=peers.waiter(device))

    return prepare


def _contenders() -> dict[str, Contender]:
    stand_ins = {f"stand-in, {name}": stand_in(name) for name in OURS}
    return {name: ours(name) for name in OURS} | stand_ins | {"torchvision": torchvision()}


_MODES = (("Forward", "forward"), ("Training", "train"))


def roi_align() -> str:
    """RoIAlign of two maps of 100x168x256 with 256 boxes each, pooled to 7x7.

    Training is the gradient of `x`. The stand-in is `compat.torchvision_roi_align`, whose times
    include moving the channels. The last two rows have maps of 200x200x32 with 512 adaptive boxes
    each.
    """
    table = Method().measure((*ADAPTIVE, FIXED), _contenders())
    adaptive: Table = {workload.name: table[workload.name] for workload in ADAPTIVE}
    goals: list[tuple[str, float, str, float]] = [
        (
            f"{title}, adaptive, torchvision / stand-in on {name}",
            mean_ratio(adaptive, "torchvision", f"stand-in, {name}", field),
            ">=",
            goal,
        )
        for name, goal in zip(OURS, (8, 2), strict=True)
        for title, field in _MODES
    ]
    table |= Method().measure(BATCHES, {name: ours(name) for name in OURS})
    small, large = (table[workload.name] for workload in BATCHES)
    goals += [
        (f"Training, ten times the batch, {name}", large[name].train / small[name].train, "<=", 12)
        for name in OURS
    ]
    return f"{report.targets(goals)}\n\n{report.times(table)}"


def _compile_seconds(maps: int) -> float:
    """To trace, lower and compile the gradient of adaptive pooling on jnp."""
    shapes = [(2, 200 >> level, 336 >> level, 256) for level in range(maps)]
    *xs, boxes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (*shapes, (2, 512, 4)))

    def loss(xs: list[jax.Array], boxes: jax.Array) -> jax.Array:
        options: dict[str, Any] = {"output_size": BINS, "implementation": "jnp"}
        if maps == 1:
            return (jax_dcn.roi_align(xs[0], boxes, **options) ** 2).sum()
        options["spatial_scale"] = [2.0**-level for level in range(maps)]
        return (jax_dcn.roi_align(xs, boxes, levels=_levels(boxes), **options) ** 2).sum()

    jax.clear_caches()
    start = time.perf_counter()
    jax.jit(jax.grad(loss)).lower(xs, boxes).compile()
    return time.perf_counter() - start


def pyramid() -> str:
    """RoIAlign on four maps of 256 channels, from 200x336 down.

    Two images have 512 boxes each, and the sampling ratio is 2. "One map" pools the same boxes from
    the largest. The peer is torchvision's `MultiScaleRoIAlign`.
    """
    alone = {f"one map, {name}": ours(name, one_map=True) for name in OURS}
    table = Method().measure([PYRAMID], _contenders() | alone)
    goals = [
        (f"{title}, four maps / one, {n}", mean_ratio(table, n, f"one map, {n}", field), "<=", 1.3)
        for n in OURS
        for title, field in _MODES
    ]
    one, four = np.min([[_compile_seconds(maps) for maps in (1, 4)] for _ in range(ROUNDS)], 0)
    goals.append(("Compiling an adaptive gradient, four maps / one, jnp", four / one, "<=", 2))
    seconds = f"Compiling takes {one:.2f} s for one map, and {four:.2f} s for four."
    return f"{report.targets(goals)}\n\n{seconds}\n\n{report.times(table)}"
