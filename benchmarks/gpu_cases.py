"""What is timed on a card: each workload, in its dtype, with its contenders."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

from jax.scipy import ndimage

from benchmarks import contender, coordinates, correlation, peers, regions, splatting, workloads
from benchmarks.contender import Contender
from benchmarks.workloads import Attention, Warp, Workload
from jax_dcn import compat

OURS = "CUDA"
ON_TORCH = ("torchvision", "grid_sample", *peers.TORCH_LAYOUTS)
HALF, SINGLE = "bfloat16", "float32"


@dataclasses.dataclass(frozen=True)
class Case:
    group: str
    workload: Any
    dtype: str
    contenders: dict[str, Contender]  # The others must agree with the first.

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.dtype}"

    def allowed_error(self, contender: str, array: str) -> float:
        if self.dtype == SINGLE:
            return 5e-3  # Products are in TF32.
        if contender not in ON_TORCH:
            return 3e-2
        # Their float16 positions lose much of the fraction, and with it the side of each kink.
        return 0.2 if array == "result" else math.inf


def cases(kernels: str, device: str) -> Iterator[Case]:
    """`kernels` is the implementation under test, and `device` is PyTorch's."""

    def sides(ours: Callable[..., Contender], *arguments: Any) -> dict[str, Contender]:
        return {OURS: ours(kernels, *arguments), "jnp": ours("jnp", *arguments)}

    def on_torch(name: str, peer: Callable[..., Contender], dtype: str) -> dict[str, Contender]:
        is_there = importlib.util.find_spec("torchvision")
        return {name: peer("float16" if dtype == HALF else dtype, device)} if is_there else {}

    def layer(group: str, workload: Workload, dtype: str) -> Case:
        others = {"cuDNN": contender.plain(dtype)} | on_torch(
            "torchvision", peers.torchvision, dtype
        )
        if group == "large":
            others["64 MiB"] = contender.ours(kernels, dtype, workspace_bytes=64 << 20)
        if workload in workloads.LAYERS[:2] and dtype == HALF:
            others["reproducible"] = contender.ours(kernels, dtype, reproducible=True)
        return Case(group, workload, dtype, sides(contender.ours, dtype) | others)

    if importlib.util.find_spec("torchvision"):
        from benchmarks import resnet50

        # Each of these takes a minute to compile, so each has a case, and so a process, of its own.
        step = resnet50.Step(4, (800, 1344))
        for name, implementation in ((OURS, kernels), ("plain", None)):
            yield Case("model", step, HALF, {name: resnet50.ours(implementation, HALF)})
        for name, layout in peers.TORCH_LAYOUTS.items():
            yield Case("model", step, HALF, {name: resnet50.pytorch(layout, device)})

    yield from (layer("large", workload, HALF) for workload in workloads.LARGE_LAYERS)
    yield from (layer("small", workload, HALF) for workload in workloads.LAYERS)
    yield from (layer("other", w, HALF) for w in (workloads.EXTRAS[0], workloads.AWKWARD[0]))
    singles = (workloads.LARGE_LAYERS[1], *workloads.LAYERS[:2], workloads.LAYERS[4])
    yield from (layer("other", w, SINGLE) for w in (*singles, workloads.AWKWARD[1]))
    for name, deviation in (("deviation 0.5", 0.5), ("deviation 8", 8), ("one cell", None)):
        like = workloads.LARGE_LAYERS[3]
        moved = dataclasses.replace(like, name=f"{like.name}, {name}", deviation=deviation)
        yield Case("offsets", moved, HALF, {OURS: contender.ours(kernels, HALF)})

    sampling = functools.partial(Case, "sampling")
    for workload in workloads.aggregations(64, 16)[::2]:
        yield sampling(workload, HALF, sides(contender.ours, HALF))
    levels = ((100, 167), (50, 84), (25, 42), (13, 21))
    encoder, decoder = Attention("encoder", None, 2, levels), Attention("decoder", 300, 4, levels)
    for attention, dtype in ((encoder, HALF), (encoder, SINGLE), (decoder, HALF)):
        peer = on_torch("grid_sample", peers.attention, dtype)
        yield sampling(attention, dtype, sides(contender.attention, dtype) | peer)
    photographs = Warp(4, (1080, 1920), 3)
    nearest = dataclasses.replace(photographs, interpolation="nearest")
    for warp in (photographs, nearest, Warp(8, (180, 320), 64), Warp(2, (160, 192, 224), 1)):
        others = {}
        if warp is not nearest:  # The peers round a position before they choose its pixel.
            others = on_torch("grid_sample", peers.warp, SINGLE)
            others["map_coordinates"] = contender.map_coordinates()
        yield sampling(warp, SINGLE, sides(contender.warp) | others)
    splat = dataclasses.replace(photographs, label="splat ")
    yield sampling(splat, SINGLE, sides(splatting.ours) | {".at[].add": splatting.at_add})
    volumes = (coordinates.Resampling((160, 192, 224), order) for order in (0, 1))
    for array in (*volumes, coordinates.Resampling((1080, 1920), 1, channels=3)):
        ours = sides(functools.partial(coordinates.on_jax, compat.map_coordinates))
        if kernels == "ffi":  # The default leaves the nearest samples of one channel to XLA.
            ours[OURS] = coordinates.on_jax(compat.map_coordinates, None)
        yield sampling(array, SINGLE, ours | {"JAX": coordinates.on_jax(ndimage.map_coordinates)})
    for lookup in correlation.LOOKUPS:
        yield sampling(
            lookup, SINGLE, sides(correlation.ours) | {"all pairs": correlation.ALL_PAIRS}
        )
    for boxes in (regions.FIXED, regions.ADAPTIVE[0], regions.PYRAMID):
        peer = on_torch("torchvision", lambda _, device: regions.torchvision(device), SINGLE)
        yield sampling(boxes, SINGLE, {OURS: regions.ours(kernels)} | peer)
