"""Times the CUDA kernels beside the peers, and prints the tables in Markdown."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks import contender, peers, regions, report, workloads
from benchmarks.contender import Contender
from benchmarks.measure import Method, Table, mean_ratio

PRECISION = (
    "Matrix precision: TF32 is JAX's default for float32, and PyTorch is allowed it too. In full "
    "float32, JAX has `highest` and PyTorch has TF32 off. deformops' own kernels choose for "
    "themselves. In half precision JAX's sides use bfloat16 with float32 offsets, and PyTorch's "
    "float16."
)
TORCH_PEERS = {"torchvision": peers.torchvision, "deformops": peers.deformops}
OPTIONAL = (*TORCH_PEERS, "grid_sample")
BATCH = 64


@dataclasses.dataclass(frozen=True)
class Numbers:
    name: str
    dtype: str
    precision: str
    tolerance: float  # Between JAX's sides.

    @property
    def half(self) -> bool:
        return self.dtype != "float32"

    @property
    def torch_dtype(self) -> str:
        return "float16" if self.half else "float32"

    def allowed(self, name: str, role: str) -> float:
        if name not in OPTIONAL:
            return self.tolerance
        if not self.half:
            return 5e-3
        # Their float16 positions lose much of the fraction, and with it the side of each kink.
        return 0.2 if role == "result" else math.inf


FULL = Numbers("full float32", "float32", "highest", 1e-4)
TF32 = Numbers("float32 with TF32 products", "float32", "default", 5e-3)
HALF = Numbers("bfloat16", "bfloat16", "default", 3e-2)


NUMBERS = {"bfloat16": HALF, "tf32": TF32, "float32": FULL}


@dataclasses.dataclass(frozen=True)
class Section:
    title: str
    shapes: Sequence[Any]
    contenders: dict[str, Contender]


@dataclasses.dataclass(frozen=True)
class Bench:
    numbers: Numbers
    rehearse: bool

    @property
    def kernels(self) -> str:
        return "cuda_host" if self.rehearse else "ffi"

    @property
    def torch_device(self) -> str:
        return "cpu" if self.rehearse else "cuda"

    def ours(self, implementation: str | None = None, **options: object) -> Contender:
        dtype, precision = self.numbers.dtype, self.numbers.precision
        return contender.ours(implementation or self.kernels, dtype, precision=precision, **options)

    def shapes(self, section: Section) -> Sequence[Any]:
        return [section.shapes[0].shrunk()] if self.rehearse else section.shapes

    def run(self, section: Section) -> Table:
        method = Method(
            tolerance=self.numbers.allowed,
            seconds=0 if self.rehearse else 0.03,
            calls=2 if self.rehearse else 10,
            on_device=True,
            optional=OPTIONAL,
        )
        return method.measure(self.shapes(section), section.contenders)


def _has(package: str) -> bool:
    """Imports it now, because the threads that prepare the contenders would race to."""
    return bool(importlib.util.find_spec(package) and importlib.import_module(package))


def _on_jax(bench: Bench, ours: Callable[..., Contender]) -> dict[str, Contender]:
    return {
        "CUDA": ours(bench.kernels),
        "reproducible": ours(bench.kernels, reproducible=True),
        "jnp": ours("jnp"),
    }


def _layers(bench: Bench) -> Section:
    numbers, contenders = bench.numbers, _on_jax(bench, bench.ours)
    contenders["cuDNN"] = contender.plain(numbers.dtype, numbers.precision)
    for name in filter(_has, TORCH_PEERS):
        importlib.import_module("torch").backends.cuda.matmul.allow_tf32 = numbers == TF32
        contenders[name] = TORCH_PEERS[name](numbers.torch_dtype, bench.torch_device)
    return Section("Layers", workloads.LAYERS, contenders)


def _aggregation(bench: Bench) -> Section:
    contenders = _on_jax(bench, bench.ours)
    contenders["cuDNN, 7x7 depthwise"] = contender.plain(bench.numbers.dtype)
    return Section("Aggregation", workloads.aggregations(BATCH, 16), contenders)


def _sampling(
    bench: Bench, ours: Callable[..., Contender], in_torch: Callable[[str, str], Contender]
) -> dict[str, Contender]:
    contenders = _on_jax(bench, functools.partial(ours, dtype=bench.numbers.dtype))
    if _has("torch"):
        contenders["grid_sample"] = in_torch(bench.numbers.torch_dtype, bench.torch_device)
    return contenders


def _attention(bench: Bench) -> Section:
    contenders = _sampling(bench, contender.attention, peers.attention)
    return Section("Attention", workloads.ATTENTION, contenders)


def _warp(bench: Bench) -> Section:
    contenders = _sampling(bench, contender.warp, peers.warp)
    contenders["map_coordinates"] = contender.map_coordinates(bench.numbers.dtype)
    return Section("Warp", workloads.WARPS, contenders)


def _roi_align(bench: Bench) -> Section | None:
    if bench.numbers.half:
        return None
    contenders = {"CUDA": regions.ours(bench.kernels), "jnp": regions.ours("jnp")}
    if _has("torchvision"):
        contenders["torchvision"] = regions.torchvision(bench.torch_device)
    return Section("RoIAlign", (*regions.ADAPTIVE, regions.FIXED, regions.PYRAMID), contenders)


def _blocks(bench: Bench) -> Section:
    dtype, precision = bench.numbers.dtype, bench.numbers.precision
    contenders = {
        "CUDA": contender.block(bench.kernels, dtype, precision=precision),
        "jnp": contender.block("jnp", dtype, precision=precision),
        "CUDA, its parts alone": contender.block_parts(bench.kernels, dtype, precision),
    }
    return Section("DCNv4 blocks", workloads.aggregations(BATCH, 16), contenders)


SECTIONS: dict[str, Callable[[Bench], Section | None]] = {
    "layers": _layers,
    "aggregation": _aggregation,
    "attention": _attention,
    "warp": _warp,
    "roi_align": _roi_align,
    "blocks": _blocks,
}


def chosen(description: str | None) -> Iterator[tuple[Bench, Section]]:
    """The sections that the command line asks for, in each kind of numbers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the host build")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS)[:-1])
    parser.add_argument("--numbers", nargs="+", choices=NUMBERS, default=["bfloat16", "tf32"])
    arguments = parser.parse_args()
    if arguments.rehearse:
        importlib.import_module("tests.native").install()
    for name, numbers in itertools.product(arguments.only, arguments.numbers):
        bench = Bench(NUMBERS[numbers], arguments.rehearse)
        if section := SECTIONS[name](bench):
            yield bench, section


def _targets(table: Table, numbers: Numbers) -> str:
    return report.targets(
        (f"{title}, {over} / {under}", mean_ratio(table, over, under, field), sign, goal)
        for title, field, over, under, sign, goal in (
            ("Training", "train", "torchvision", "CUDA", ">=", 5 if numbers.half else 3),
            ("Memory", "memory", "CUDA", "torchvision", "<=", 0.5),
            ("Forward", "forward", "CUDA", "cuDNN", "<=", 2),
            ("Training", "train", "reproducible", "CUDA", "<=", 1.5),
        )
    )


def _ratios(table: Table, names: Sequence[str]) -> str:
    fields = ("forward", "train", "memory")
    rows = [
        [name, *(report.number(mean_ratio(table, name, "CUDA", field)) for field in fields)]
        for name in names
        if name != "CUDA"
    ]
    return report.markdown(["Over CUDA", "Forward", "Training", "Memory"], rows)


def main() -> None:
    print(f"{PRECISION} The targets are for an H100. Ratios are geometric means.\n")
    for bench, section in chosen(__doc__):
        print(f"### {section.title} in {bench.numbers.name}\n")
        table = bench.run(section)
        if "cuDNN" in section.contenders:
            print(f"{_targets(table, bench.numbers)}\n")
        print(f"{_ratios(table, list(section.contenders))}\n\n{report.times(table)}\n")
        print(f"Peak memory of training, MiB:\n\n{report.figures(table, 'memory')}\n", flush=True)


if __name__ == "__main__":
    main()
