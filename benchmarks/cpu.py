"""`make bench`: times the CPU paths beside the peers, and writes the tables in Markdown."""

import argparse
import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jax_dcn
from benchmarks import (
    channels_first,
    contender,
    coordinates,
    correlation,
    overheads,
    peers,
    regions,
    report,
    resnet50,
    sampling,
    sharding,
    splatting,
    workloads,
)
from benchmarks.measure import (
    Method,
    Table,
    best_milliseconds,
    mean_ratio,
    measure_on_cpu,
    ratios,
)
from jax_dcn._backends.kernels import modules

RESULTS = Path(__file__).with_name("cpu_results.md")
OURS = {"ffi": contender.ours("ffi"), "jnp": contender.ours("jnp")}
CONVOLUTIONS = OURS | {
    "oneDNN": peers.onednn(),
    "plain lax": contender.plain(),
    "ONNX Runtime": peers.onnx_runtime,
    "OpenVINO": peers.openvino,
    "torchvision": peers.torchvision(),
}


_TABLES = {
    "layers": (workloads.LAYERS, CONVOLUTIONS),
    "extras": (workloads.EXTRAS, CONVOLUTIONS),
    "aggregation": (workloads.aggregations(batch=8), OURS | {"grid_sample": peers.grid_sample}),
    "scaling": (workloads.SCALING, OURS),
}


def _table(name: str) -> Any:
    return _TABLES[name]


def _measure(name: str) -> Table:
    return measure_on_cpu(functools.partial(_table, name))


def _peak_gflops() -> float:
    """The best float32 rate of XLA's and PyTorch's products, over a few large shapes."""
    import torch

    def rate(rows: int, depth: int, columns: int) -> float:
        a, b, product = jnp.ones((rows, depth)), jnp.ones((depth, columns)), jax.jit(jnp.dot)
        c, d = torch.ones(rows, depth), torch.ones(depth, columns)
        runs = (lambda: product(a, b).block_until_ready(), lambda: c @ d)
        return 2 * rows * depth * columns / 1e6 / min(best_milliseconds(run, 1) for run in runs)

    return max(rate(1024, 1024, 1024), rate(2048, 2048, 2048), rate(6144, 512, 256))


def _chart(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = zip(figure.subplots(1, 2), ("forward", "train"), ("Forward", "Training"), strict=True)
    for axes, field, title in panels:
        for index, name in enumerate(CONVOLUTIONS):
            times = [getattr(row[name], field) for row in table.values()]
            label = f"jax_dcn {name}" if name in OURS else name
            axes.bar([i + (index - 3) / 8 for i in range(len(table))], times, 1 / 8, label=label)
        axes.set(title=title, yscale="log", ylabel="milliseconds (log scale; lower is better)")
        axes.set_xticks(range(len(table)), list(table), rotation=20)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=7)
    figure.savefig(path, dpi=90)


def _against_onednn(table: Table, forward: float, train: float) -> list[Any]:
    return [
        (f"{title}, ffi / oneDNN", mean_ratio(table, "ffi", "oneDNN", field), "<=", goal)
        for title, field, goal in (("Forward", "forward", forward), ("Training", "train", train))
    ]


def bfloat16() -> str:
    """The seven layers in bfloat16, with float32 offsets.

    With AVX-512 BF16 the kernels read and multiply bfloat16 in place. Without it they widen to
    float32, and oneDNN is much slower than in float32, so the ratios are not the cost of
    deformation.
    """
    sides = {name: contender.ours(name, "bfloat16") for name in OURS}
    sides["oneDNN"] = peers.onednn("bfloat16")
    table = Method(tolerance=lambda name, array: 1e-2).measure(workloads.LAYERS, sides)
    goals = _against_onednn(table, 1.4, 1.6)
    if modules.cpu_reads_bfloat16():
        summary = report.targets(goals)
    else:  # oneDNN is then far slower than in float32, and any target would be met.
        rows = [[name, report.number(value)] for name, value, *_ in goals]
        summary = report.markdown(["Ratio, with no bfloat16 dot products", "Measured"], rows)
    return f"{summary}\n\n{report.times(table)}"


def layers(chart: Path | None) -> str:
    """Seven layers of real models.

    The peak is the best rate of XLA's and PyTorch's large products in the same run, not the
    hardware's limit.
    """
    peak, table = _peak_gflops(), _measure("layers")
    peak = max(peak, _peak_gflops())
    if chart:
        _chart(table, chart)
    goals = _against_onednn(table, 1.15, 1.15)
    goals += [
        (f"{title}, {peer} / {ours}", mean_ratio(table, peer, ours, field), ">=", goal)
        for title, field, peer, ours, goal in (
            ("Forward", "forward", "ONNX Runtime", "ffi", 2),
            ("Training", "train", "torchvision", "ffi", 20),
            ("Training", "train", "plain lax", "ffi", 1),
            ("Forward", "forward", "ONNX Runtime", "jnp", 1),
            ("Training", "train", "torchvision", "jnp", 9),
        )
    ]
    goals += [
        (f"Forward, {peer} / ffi, worst layer", min(ratios(table, peer, "ffi", "forward")), ">=", 1)
        for peer in ("ONNX Runtime", "OpenVINO")
    ]
    gains = [mean_ratio(table, "jnp", "ffi", field) for field in ("forward", "train")]
    shares = [
        [
            layer.name,
            f"{layer.product_flops / 1e6 / table[layer.name]['ffi'].forward / peak:.0%}",
            f"{3 * layer.product_flops / 1e6 / table[layer.name]['ffi'].train / peak:.0%}",
        ]
        for layer in workloads.LAYERS
    ]
    return (
        f"{report.targets(goals)}\n\n"
        f"ffi is {gains[0]:.1f}x as fast as jnp forward, and {gains[1]:.1f}x in training.\n\n"
        f"{report.times_and_memory(table)}\n\n"
        f"Share of the matrix-product peak ({peak:.0f} GFLOP/s) that ffi reaches:\n\n"
        + report.markdown(["Workload", "Forward", "Training"], shares)
    )


def extras() -> str:
    """Other shapes of layer.

    They are resnet50_c4 with 32 feature groups, the stride-2 layer before it, a 32x32x32 volume, a
    depthwise 1D layer of length 4,000, and an 8x8 map that shows the cost of a call.
    """
    table = _measure("extras")
    goals = [
        (f"{title}, jnp / ffi, worst layer", min(ratios(table, "jnp", "ffi", field)), ">=", 1)
        for title, field in (("Forward", "forward"), ("Training", "train"))
    ]
    return f"{report.targets(goals)}\n\n{report.times_and_memory(table)}"


def narrow() -> str:
    """Layers with few channels in a group, which spend more of their time sampling.

    The ratios cover the three with eight channels a group; stdf has one.
    """
    table = Method().measure(workloads.NARROW, OURS | {"oneDNN": peers.onednn()})
    eight_channels = {name: row for name, row in table.items() if name != "stdf"}
    return f"{report.targets(_against_onednn(eight_channels, 1.4, 1.4))}\n\n{report.times(table)}"


def aggregation() -> str:
    """`deform_aggregate`, beside the same sum written with PyTorch's `grid_sample`.

    The window is 3x3, the batch is 8, and a group has 32 channels.
    """
    table = _measure("aggregation")
    goals = [
        (
            f"Training, grid_sample / {ours}",
            mean_ratio(table, "grid_sample", ours, "train"),
            ">=",
            n,
        )
        for ours, n in (("ffi", 10), ("jnp", 4))
    ]
    return f"{report.targets(goals)}\n\n{report.times_and_memory(table)}"


def scaling() -> str:
    """centernet at ten times its size, and a 7x7 layer whose columns alone would take 784 MiB.

    That layer has 64 input and 256 output channels.
    """
    return report.times_and_memory(_measure("scaling"))


# A section's docstring introduces its tables, and it gets the options that its parameters name.
SECTIONS: dict[str, Callable[..., str]] = {
    "layers": layers,
    "narrow": narrow,
    "bfloat16": bfloat16,
    "extras": extras,
    "resnet50": resnet50.training_step,
    "aggregation": aggregation,
    "blocks": overheads.blocks,
    "attention": sampling.attention,
    "warp": sampling.warp,
    "splat": splatting.splat,
    "map_coordinates": coordinates.map_coordinates,
    "resampling": coordinates.forward,
    "correlate": correlation.correlate,
    "transposed": overheads.transposed,
    "roi_align": regions.roi_align,
    "pyramid": regions.pyramid,
    "channels_first": channels_first.stand_ins,
    "jvp": overheads.jvp,
    "compiling": overheads.compiling,
    "scaling": scaling,
    "sharded": sharding.sharded,
}


def _introduction() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    facts = [
        " ".join([*processor, f"({len(os.sched_getaffinity(0))} cores)"]),
        report.versions("jax", "torch", "torchvision", "onnxruntime", "openvino"),
        f"CPU kernels: {jax_dcn.backend_info().kernels['cpu']}",
    ]
    return (
        "# The CPU benchmark's results\n\n`make bench` writes this file. "
        "[Performance](../docs/performance.md) has the method and a summary.\n\n"
        + "".join(f"- {fact}\n" for fact in facts)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="where to save a chart of the layers")
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, help=f"print these, and leave {RESULTS.name} alone"
    )
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    texts = [_introduction()]
    print(texts[0])
    for name in arguments.only or SECTIONS:
        section = SECTIONS[name]
        options = {
            n: v for n, v in vars(arguments).items() if n in inspect.signature(section).parameters
        }
        texts.append(f"## {name}\n\n{inspect.getdoc(section)}\n\n{section(**options)}\n")
        print(texts[-1], flush=True)
    if not arguments.only:  # The file's tables all come from one run.
        RESULTS.write_text("\n".join(texts), encoding="utf-8")


if __name__ == "__main__":
    main()
