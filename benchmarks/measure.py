"""Checks that contenders agree, and then times them side by side."""

import ctypes
import dataclasses
import functools
import gc
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contender import Contender, Runner
from benchmarks.workloads import Inputs, Workload

ROUNDS = 4


@dataclasses.dataclass
class Figures:
    """Milliseconds and MiB. NaN where there is none."""

    forward: float = math.nan
    train: float = math.nan
    memory: float = math.nan


Table = dict[str, dict[str, Figures]]  # By workload, then by contender.


def best_milliseconds(function: Callable[[], Any], seconds: float) -> float:
    """The fastest of the calls that start within `seconds`."""
    times: list[float] = []
    while sum(times) <= seconds:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def with_peak_memory(function: Callable[[], Any]) -> tuple[Any, float]:
    """Also returns how far the resident memory rose, which counts every allocator alike."""

    def status(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return function(), status("VmHWM") - before


def check_agreement(
    label: str, found: Inputs, reference: Inputs, tolerance: Callable[[str], float]
) -> None:
    for name, array in found.items():
        error = np.linalg.norm(array - reference[name]) / np.linalg.norm(reference[name])
        if tolerance(name) < math.inf and not error <= tolerance(name):
            raise SystemExit(f"{label} disagrees on {name}: the relative error is {error:.1e}")


def _measure(
    workload: Workload,
    contenders: Mapping[str, Contender],
    tolerance: Callable[[str, str], float],
    seconds: float,
    on_device: bool,
) -> dict[str, Figures]:
    inputs = workload.inputs()
    runners: dict[str, Runner] = {}
    figures, reference = {}, None
    for name, contender in contenders.items():
        if (runner := contender(workload, inputs)) is None:
            continue
        runners[name], figures[name] = runner, Figures()
        found = runner.step()
        if on_device and runner.device_bytes:
            figures[name].memory = runner.device_bytes() / 2**20
        if runner.results:
            results = runner.results(found)
            reference = reference or results
            check_agreement(
                f"{name} on {workload.name}", results, reference, functools.partial(tolerance, name)
            )
    # In rounds, so that a slow spell of the machine does not fall on one contender.
    for _ in range(ROUNDS):
        for name, runner in runners.items():
            time.sleep(seconds / 3)  # The previous library's threads may still be spinning.
            for mode in ("forward", "train"):
                if function := getattr(runner, mode):
                    best = np.fmin(
                        getattr(figures[name], mode), best_milliseconds(function, seconds)
                    )
                    setattr(figures[name], mode, float(best))
    return figures


def measure(
    workloads: Iterable[Workload],
    contenders: Mapping[str, Contender],
    *,
    tolerance: Callable[[str, str], float] = lambda contender, array: 1e-4,
    seconds: float = 0.2,
    on_device: bool = False,
) -> Table:
    """The first contender is the one that the others must agree with."""
    table = {}
    for workload in workloads:
        print(f"Measuring {workload.name}", file=sys.stderr, flush=True)
        table[workload.name] = _measure(workload, contenders, tolerance, seconds, on_device)
    return table


def ratios(table: Table, over: str, under: str, field: str) -> list[float]:
    return [getattr(row[over], field) / getattr(row[under], field) for row in table.values()]


def mean_ratio(table: Table, over: str, under: str, field: str) -> float:
    """The geometric mean over the workloads, or NaN if either side is missing."""
    if not all(over in row and under in row for row in table.values()):
        return math.nan
    return math.exp(statistics.fmean(map(math.log, ratios(table, over, under, field))))
