"""The shapes that are timed, which are those of real models."""

import dataclasses
import math

import numpy as np

from jax_dcn._static.spec import Interpolation

Inputs = dict[str, np.ndarray]


def off_the_kinks(pixels: np.ndarray) -> np.ndarray:
    """Multiples of 1/256 that are not whole, so that all peers take the same side of each kink in
    the position's gradient."""
    steps = np.round(256 * pixels)
    return np.where(steps % 256 == 0, steps + 1, steps) / 256


@dataclasses.dataclass(frozen=True)
class Workload:
    """A layer with same padding and a mask."""

    name: str
    batch: int
    space: tuple[int, ...]
    channels: int
    features: int | None  # None for an aggregation.
    size: int = 3
    offset_groups: int = 1
    feature_groups: int = 1
    stride: int = 1
    deviation: float | None = 2  # Of the offsets, in pixels. With None, all samples share a cell.

    @property
    def rank(self) -> int:
        return len(self.space)

    @property
    def out(self) -> tuple[int, ...]:
        return tuple(-(-size // self.stride) for size in self.space)

    @property
    def product_flops(self) -> int:
        """Of the forward pass."""
        entries = self.batch * math.prod(self.out) * self.size**self.rank * self.channels
        return 2 * entries * (self.features or 0) // self.feature_groups

    def shrunk(self) -> "Workload":
        """The same layer on one small image, to try the benchmark's own logic."""
        return dataclasses.replace(self, batch=1, space=tuple(min(n, 4) for n in self.space))

    def inputs(self) -> Inputs:
        """In this library's layouts."""
        random = np.random.default_rng(0)

        def normal(*shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32)

        samples = (self.batch, *self.out, self.offset_groups, self.size**self.rank)
        offsets = off_the_kinks((self.deviation or 1) * normal(*samples, self.rank))
        if self.deviation is None:
            outputs = np.moveaxis(np.indices(self.out), 0, -1)[..., None, None, :]
            taps = np.indices([self.size] * self.rank).reshape(self.rank, -1).T
            offsets = 2 + offsets % 1 - (self.stride * outputs + taps - self.size // 2)
        arrays = {
            "x": normal(self.batch, *self.space, self.channels),
            "offsets": offsets,
            "mask": random.random(samples, np.float32),
            "cotangent": normal(self.batch, *self.out, self.features or self.channels),
        }
        if self.features:
            shape = (*[self.size] * self.rank, self.channels // self.feature_groups)
            arrays["kernel"] = normal(*shape, self.features) / math.sqrt(math.prod(shape))
        return arrays


@dataclasses.dataclass(frozen=True)
class Attention:
    name: str
    # Each looks near a random centre. With None, each pixel is a query that looks near itself.
    queries: int | None
    batch: int = 2
    levels: tuple[tuple[int, int], ...] = ((80, 80), (40, 40), (20, 20))
    heads: int = 8
    head_channels: int = 32
    points: int = 4  # On each level.

    def shrunk(self) -> "Attention":
        queries = self.queries and 5
        return dataclasses.replace(self, queries=queries, levels=((4, 6), (2, 3)), heads=2)

    def inputs(self) -> Inputs:
        """`x`, `offsets` and `mask` are the value, the points and the weights."""
        random = np.random.default_rng(0)
        pixels = np.concatenate(
            [(np.indices(size).reshape(2, -1).T + 0.5) / size for size in self.levels]
        )
        centres = random.random((self.batch, self.queries, 2)) if self.queries else pixels[None]
        sizes = np.repeat(self.levels, self.points, axis=0)
        samples = (self.batch, centres.shape[1], self.heads, len(sizes))
        near = centres[:, :, None, None] * sizes - 0.5 + random.normal(0, 2, (*samples, 2))
        channels = self.heads * self.head_channels
        arrays = {
            "x": random.normal(size=(self.batch, len(pixels), channels)),
            "offsets": (off_the_kinks(near) + 0.5) / sizes,
            "mask": random.dirichlet(np.ones(len(sizes)), samples[:-1]),
            "cotangent": random.normal(size=(*samples[:2], channels)),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}


@dataclasses.dataclass(frozen=True)
class Warp:
    batch: int
    space: tuple[int, ...]
    channels: int
    interpolation: Interpolation = "linear"
    label: str = ""

    @property
    def name(self) -> str:
        shape = "x".join(map(str, (self.batch, *self.space, self.channels)))
        return self.label + shape + f", {self.interpolation}" * (self.interpolation != "linear")

    def shrunk(self) -> "Warp":
        return dataclasses.replace(self, space=(4, 6, 5)[: len(self.space)])

    def inputs(self) -> Inputs:
        """`offsets` is the flow."""
        random, pixels = np.random.default_rng(0), (self.batch, *self.space)
        x, cotangent = random.standard_normal((2, *pixels, self.channels), np.float32)
        flow = 2 * random.standard_normal((*pixels, len(self.space)), np.float32)
        return {"x": x, "offsets": off_the_kinks(flow), "cotangent": cotangent}


AnyWorkload = Workload | Attention | Warp

ATTENTION = (Attention("decoder", 300), Attention("encoder", None))

WARPS = (Warp(2, (180, 320), 64), Warp(2, (540, 960), 3), Warp(1, (96, 96, 96), 1))

LAYERS = (
    Workload("resnet50_c3", 2, (100, 168), 128, 128),
    Workload("resnet50_c4", 2, (50, 84), 256, 256),
    Workload("resnet50_c5", 2, (25, 42), 512, 512),
    Workload("centernet", 1, (128, 128), 64, 64),
    Workload("edvr", 5, (64, 64), 64, 64, offset_groups=8),
    Workload("basicvsr_pp", 1, (90, 160), 128, 64, offset_groups=16),
    Workload("birefnet", 1, (64, 64), 64, 256, size=7),
)

# These fill a large GPU.
LARGE_LAYERS = (
    Workload("c3_batch16", 16, (100, 168), 128, 128),
    Workload("c4_batch16", 16, (50, 84), 256, 256),
    Workload("c5_batch16", 16, (25, 42), 512, 512),
    Workload("centernet_batch32", 32, (128, 128), 64, 64),
    Workload("edvr_batch32", 32, (64, 64), 64, 64, offset_groups=8),
)

AWKWARD = (
    Workload("groups_of_10", 8, (96, 96), 60, 60, offset_groups=6),
    Workload("stem", 8, (224, 224), 3, 64),
)

EXTRAS = (
    Workload("c4_32_groups", 2, (50, 84), 256, 256, feature_groups=32),
    Workload("c4_stride_2", 2, (100, 168), 256, 256, stride=2),
    Workload("volume", 1, (32, 32, 32), 32, 32),
    Workload("depthwise_1d", 1, (4000,), 512, 512, feature_groups=512),
    Workload("map_8x8", 1, (8, 8), 64, 64),
)

NARROW = (*LAYERS[4:6], EXTRAS[0], Workload("stdf", 1, (240, 416), 7, 64, offset_groups=7))

SCALING = (
    Workload("centernet", 1, (128, 128), 64, 64),
    Workload("10x the batch", 10, (128, 128), 64, 64),
    Workload("10x the image", 1, (400, 410), 64, 64),
    Workload("256x256, 7x7", 1, (256, 256), 64, 256, size=7),
)


def aggregations(batch: int, group_channels: int = 32) -> tuple[Workload, ...]:
    """The four stages of a backbone with four groups in its first. InternImage-T has 16 a group."""
    return tuple(
        Workload(f"{side}x{side}x{width}", batch, (side, side), width, None, 3, groups)
        for side, groups in ((56, 4), (28, 8), (14, 16), (7, 32))
        for width in [groups * group_channels]
    )
