"""The section on many cores, which is a simulation: see `replay`."""

import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import contender, coordinates, regions, report, splatting, workloads
from benchmarks.contender import Contender
from benchmarks.measure import ROUNDS
from benchmarks.replay import Rehearsal, rehearse
from jax_dcn import compat

GOALS = {16: 0.8, 64: 0.6}
# Anything quicker on one worker is not worth many.
LEAST_SECONDS = 0.01


def _workloads() -> Iterator[tuple[str, Any, Contender]]:
    layers = (*workloads.LAYERS, *workloads.EXTRAS, *workloads.NARROW, *workloads.aggregations(8))
    for kind, shapes, ours in (
        ("", dict.fromkeys(layers), contender.ours("ffi")),
        ("attention ", workloads.ATTENTION, contender.attention("ffi")),
        ("warp ", workloads.WARPS, contender.warp("ffi")),
        ("splat ", workloads.WARPS, splatting.ours("ffi")),
        ("", coordinates.RESAMPLINGS, coordinates.on_jax(compat.map_coordinates, "ffi")),
        ("RoIAlign, ", (*regions.ADAPTIVE, regions.FIXED, regions.PYRAMID), regions.ours("ffi")),
    ):
        yield from ((kind + shape.name, shape, ours) for shape in shapes)


def _division(rehearsal: Rehearsal) -> str:
    """Of the backward pass that has the most jobs."""
    if not rehearsal.plans:
        return "bands"
    plan = max(rehearsal.plans, key=lambda plan: plan["sections"] * plan["slices"])
    return f"{plan['sections']} x {plan['slices']}, {plan['apart_bytes'] / 2**20:.0f} MiB"


def _efficiencies(label: str, run: Callable[[], Any]) -> tuple[dict[int, float], str]:
    """For each count of workers, unless the run is too short; and how the last count divides it."""
    rehearsals = rehearse(run, (1, *GOALS), ROUNDS)
    # Small tasks may suit the cache better than one worker's do, which is no gain from more cores.
    least = min(rehearsal.work() for rehearsal in rehearsals)
    if least < LEAST_SECONDS:
        return {}, ""
    shares = {}
    for workers, rehearsal in zip(GOALS, rehearsals[1:], strict=True):
        shares[workers] = least / workers / rehearsal.replay()
        steps = (f"{k} {v * workers / least:.2f}" for k, v in rehearsal.profile().items())
        print(f"{label}, {workers} workers, over the ideal time:", *steps, file=sys.stderr)
    return shares, _division(rehearsals[-1])


def simulation() -> str:
    """A simulation of many cores, and not a measurement.

    It plans each call for 16 and for 64 workers, times the plan's tasks one after another on one
    core, and hands each to the first simulated worker that is free. It assumes that a barrier takes
    20 µs, and knows nothing of the memory and caches that real cores share.

    Efficiency is the time of all the work on one core, divided by the number of workers and by the
    simulated time. Calls under 10 ms are left out. The last column shows how a backward pass is
    divided for 64 workers: sections of rows times slices of channels, with the memory of their
    separate sums, or bands of the image.
    """
    rows, measured = [], []
    for name, shape, prepare in _workloads():
        runner: Any = prepare(shape, shape.inputs())
        forward, _ = _efficiencies(f"{name}, forward", runner.forward)
        train, division = _efficiencies(f"{name}, training", runner.train)
        if both := list(filter(None, (forward, train))):
            cells = [
                " / ".join(f"{mode[workers]:.0%}" if mode else "-" for mode in (forward, train))
                for workers in GOALS
            ]
            rows.append([name, *cells, division])
            measured += both
    shares = {workers: [mode[workers] for mode in measured] for workers in GOALS}
    goals = [
        (f"Simulated efficiency, {workers} workers, {which}", pick(shares[workers]), ">=", goal)
        for workers, goal in GOALS.items()
        for which, pick in (("median", statistics.median), ("worst", min))
    ]
    header = ["Workload", *(f"{workers} workers" for workers in GOALS), f"Jobs of {max(GOALS)}"]
    table = report.markdown(header, rows)
    summary = report.targets(goals, "Simulated")
    return f"{summary}\n\nSimulated efficiency, forward / training:\n\n{table}"
