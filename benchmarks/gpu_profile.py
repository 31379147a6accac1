"""Prints where each workload's time goes on a card, kernel by kernel, in Markdown."""

import collections
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks import gpu, report

CALLS = 10


def kernel_microseconds(function: Callable[[], Any]) -> dict[str, float]:
    """The time that one call spends in each kernel, by the card's own clock. Empty on a CPU."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    jax.block_until_ready(function())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(CALLS):
                jax.block_until_ready(function())
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    times: dict[str, float] = collections.defaultdict(float)
    for plane in planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    name = re.sub(r"^void |\w+::|[<(].*|_\d+$", "", event.name)[:32]
                    times[name] += event.duration_ns / 1e3 / CALLS
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def describe(times: dict[str, float]) -> str:
    kernels = ", ".join(f"{name} {time:.0f}" for name, time in times.items() if time >= 0.5)
    return f"{sum(times.values()):.0f}: {kernels}"


def main() -> None:
    print("Microseconds on the card: the sum, and then each kernel.\n")
    for bench, section in gpu.chosen(__doc__):
        shapes, make = bench.shapes(section), section.contenders["CUDA"]
        with ThreadPoolExecutor() as pool:
            runners: list[Any] = list(pool.map(make, shapes, [s.inputs() for s in shapes]))
        rows = [
            [
                shape.name,
                *(describe(kernel_microseconds(f)) for f in (runner.forward, runner.train)),
            ]
            for shape, runner in zip(shapes, runners, strict=True)
        ]
        table = report.markdown(["Workload", "Forward", "Training"], rows)
        print(f"### {section.title} in {bench.numbers.name}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
