"""Checks that contenders agree, and then times them side by side."""

import ctypes
import dataclasses
import functools
import gc
import itertools
import math
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import jax
import numpy as np

from benchmarks.contender import Contender, Runner
from benchmarks.workloads import Inputs

ROUNDS = 4


class Measurable(Protocol):
    """A workload of any kind, from one layer to a whole model."""

    @property
    def name(self) -> str: ...

    def inputs(self) -> Inputs: ...


@dataclasses.dataclass
class Figures:
    """Milliseconds, or microseconds on a card, and MiB. NaN where there is none."""

    forward: float = math.nan
    train: float = math.nan
    memory: float = math.nan


Table = dict[str, dict[str, Figures]]  # By workload, then by contender.
Section = tuple[Sequence[Measurable], Mapping[str, Contender]]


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
    return function(), max(0.0, status("VmHWM") - before)


def check_agreement(
    label: str, found: Inputs, reference: Inputs, tolerance: Callable[[str], float]
) -> None:
    for name, array in found.items():
        error = np.linalg.norm(array - reference[name]) / (np.linalg.norm(reference[name]) or 1)
        if tolerance(name) < math.inf and not error <= tolerance(name):
            raise ValueError(f"{label} disagrees on {name}: the relative error is {error:.1e}")


def _time(runner: Runner, function: Callable[[], Any], seconds: float) -> float:
    return best_milliseconds(lambda: runner.wait(function()), seconds)


@dataclasses.dataclass(frozen=True)
class Method:
    # The relative error allowed, by contender and array.
    tolerance: Callable[[str, str], float] = lambda contender, array: 1e-4
    seconds: float = 0.2  # For each contender, mode and round.
    rounds: int = ROUNDS
    optional: tuple[str, ...] = ()  # Contenders that are left out if they fail or disagree.

    def measure(
        self, workloads: Iterable[Measurable], contenders: Mapping[str, Contender]
    ) -> Table:
        """The first contender is the one that the others must agree with."""
        return {shape.name: self._side_by_side(shape, contenders) for shape in workloads}

    def checked(self, shape: Measurable, contenders: Mapping[str, Contender]) -> dict[str, Runner]:
        runners, reference, inputs = {}, None, shape.inputs()
        for name, prepare in contenders.items():
            try:
                if (runner := prepare(shape, inputs)) is None:
                    continue
                found = runner.step()
                if runner.results:
                    results = runner.results(found)
                    reference = reference or results
                    tolerance = functools.partial(self.tolerance, name)
                    check_agreement(f"{name} on {shape.name}", results, reference, tolerance)
                runners[name] = runner
            except Exception as error:
                if name not in self.optional:
                    raise
                print(f"{name} is left out of {shape.name}: {str(error).strip()[:200]}\n")
        return runners

    def _side_by_side(
        self, shape: Measurable, contenders: Mapping[str, Contender]
    ) -> dict[str, Figures]:
        print(f"Measuring {shape.name}", file=sys.stderr, flush=True)
        runners = self.checked(shape, contenders)
        figures = {name: Figures() for name in runners}
        # In rounds, so that a slow spell of the machine does not fall on one contender.
        for _, (name, runner) in itertools.product(range(self.rounds), runners.items()):
            time.sleep(self.seconds / 3)  # The previous library's threads may still be spinning.
            for mode in ("forward", "train"):
                if function := getattr(runner, mode):
                    found = _time(runner, function, self.seconds)
                    setattr(figures[name], mode, np.fmin(getattr(figures[name], mode), found))
        return figures


def _resident_memory(section: Callable[[], Section]) -> dict[tuple[str, str], float]:
    jax.config.update("jax_platforms", "cpu")
    shapes, contenders = section()
    return {
        (shape.name, name): with_peak_memory(runner.step)[1]
        for shape in shapes
        for name, prepare in contenders.items()
        if (runner := prepare(shape, shape.inputs()))
    }


def measure_on_cpu(section: Callable[[], Section], method: Method | None = None) -> Table:
    """Times and resident memory. `section` is sent to another process, so it must pickle."""
    table = (method or Method()).measure(*section())
    # In a process that returns freed blocks at once, so that none is reused unseen. That is slower.
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(64 << 10)),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        for (workload, name), memory in process.submit(_resident_memory, section).result().items():
            table[workload][name].memory = memory
    return table


def ratios(table: Table, over: str, under: str, field: str) -> list[float]:
    return [getattr(row[over], field) / getattr(row[under], field) for row in table.values()]


def mean_ratio(table: Table, over: str, under: str, field: str) -> float:
    """The geometric mean over the workloads, or NaN if either side is missing."""
    if not all(over in row and under in row for row in table.values()):
        return math.nan
    return math.exp(statistics.fmean(map(math.log, ratios(table, over, under, field))))
