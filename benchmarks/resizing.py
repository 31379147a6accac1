"""The section on `torch_interpolate`, beside `jax.image.resize`."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from benchmarks import report
from benchmarks.contender import Runner, jax_runner
from benchmarks.measure import Method, mean_ratio, ratios
from benchmarks.workloads import Inputs
from jax_dcn.compat import torch_interpolate


@dataclasses.dataclass(frozen=True)
class Resize:
    shape: tuple[int, ...]  # Channels first.
    size: tuple[int, ...]
    mode: str  # One in which the two functions compute the same.

    @property
    def name(self) -> str:
        shape, size = ("x".join(map(str, sizes)) for sizes in (self.shape, self.size))
        return f"{shape} to {size}, {self.mode}"

    def inputs(self) -> Inputs:
        random = np.random.default_rng(0)
        shapes = {"x": self.shape, "cotangent": (*self.shape[:2], *self.size)}
        return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


RESIZES = (
    Resize((2, 64, 64, 64), (128, 128), "bilinear"),
    Resize((8, 256, 16, 16), (32, 32), "bilinear"),
    Resize((1, 8, 15, 20), (480, 640), "bilinear"),
    Resize((2, 3, 720, 1280), (360, 640), "bilinear"),
    Resize((1, 8, 32, 32, 32), (64, 64, 64), "trilinear"),
    Resize((2, 256, 50, 84), (100, 168), "nearest-exact"),
)


def _ours(workload: Resize, inputs: Inputs) -> Runner:
    def function(x: jax.Array) -> jax.Array:
        return torch_interpolate(x, workload.size, mode=workload.mode)

    return jax_runner(function, inputs, "float32")


def _resize(workload: Resize, inputs: Inputs) -> Runner:
    def function(x: jax.Array) -> jax.Array:
        method = workload.mode.removesuffix("-exact")
        return jax.image.resize(x, inputs["cotangent"].shape, method, antialias=False)

    return jax_runner(function, inputs, "float32")


def interpolate(shapes: Sequence[Resize] = RESIZES) -> str:
    """`compat.torch_interpolate`, beside `jax.image.resize` without antialiasing.

    Channels come first.
    """
    sides = theirs, ours = "jax.image.resize", "torch_interpolate"
    table = Method().measure(shapes, {ours: _ours, theirs: _resize})
    goals = [
        (f"{title}, {theirs} / {ours}{which}", ratio, ">=", 1)
        for title, field in (("Forward", "forward"), ("Training", "train"))
        for which, ratio in (
            ("", mean_ratio(table, *sides, field)),
            (", worst shape", min(ratios(table, *sides, field))),
        )
    ]
    return f"{report.targets(goals)}\n\n{report.times(table)}"
