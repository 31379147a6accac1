"""Simulates the CPU kernels on many cores, from a rehearsal of their calls on one.

A rehearsal (xla_ffi/cpu/rehearsal.h) plans each call for any number of workers, and times its tasks
one after another. A replay hands those tasks to the workers, and ends each loop with a barrier. It
knows nothing of the memory and the caches that real cores would share. Only a build with
`-Ccmake.define.JAX_DCN_SIMULATOR=ON`, such as that of `make bench`, times the tasks.
"""

import collections
import dataclasses
import heapq
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

# An assumption: the time to wake a loop's workers, and to learn that the last has finished.
BARRIER_SECONDS = 20e-6


@dataclasses.dataclass
class Task:
    seconds: float = 0  # Outside its loops.
    loops: list["Loop"] = dataclasses.field(default_factory=list)

    def replay(self) -> float:
        return self.seconds + sum(loop.replay() for loop in self.loops)

    def work(self) -> float:
        return self.seconds + sum(task.work() for loop in self.loops for task in loop.tasks)


@dataclasses.dataclass
class Loop:
    name: str
    workers: int
    tasks: list[Task]

    def replay(self) -> float:
        """The seconds that it takes if each task goes to the first worker that is free."""
        ends = [0.0] * self.workers
        for task in self.tasks:
            heapq.heapreplace(ends, ends[0] + task.replay())
        return max(ends) + BARRIER_SECONDS * (self.workers > 1)


@dataclasses.dataclass
class Rehearsal:
    plans: list[dict[str, int]]  # As in xla_ffi/cpu/plan.h. RoIAlign and cubic sampling have none.
    calls: list[Task]

    def replay(self) -> float:
        return sum(call.replay() for call in self.calls)

    def work(self) -> float:
        """The seconds of all its tasks together."""
        return sum(call.work() for call in self.calls)

    def profile(self) -> dict[str, float]:
        """The replay's seconds in each kind of loop, and outside them."""
        seconds: dict[str, float] = collections.defaultdict(float)
        for call in self.calls:
            seconds["one worker"] += call.seconds
            for loop in call.loops:
                seconds[loop.name] += loop.replay()
        return dict(seconds)


def rehearse(run: Callable[[], Any], counts: Sequence[int], rounds: int = 1) -> list[Rehearsal]:
    """One for each count of workers, where 0 is this machine's own. Each step has its best time."""
    kernels = importlib.import_module("jax_dcn._cpu_kernels")
    # The counts take turns, so that a slow spell of the machine does not fall on one of them.
    takes = [
        [kernels.rehearse(count, lambda: jax.block_until_ready(run())) for count in counts]
        for _ in range(rounds)
    ]
    if "events" not in takes[0][0]:
        raise RuntimeError(
            "These CPU kernels have no simulator. Use the environment of `make bench`, or install "
            "with -Ccmake.define.JAX_DCN_SIMULATOR=ON."
        )
    return [_best_of(each) for each in zip(*takes, strict=True)]


def _best_of(takes: Sequence[Any]) -> Rehearsal:
    orders = [[(what, workers) for what, workers, _ in take["events"]] for take in takes]
    # XLA may start independent calls in either order, and only takes of one order compare.
    order = max(orders, key=orders.count)
    alike = [take for take, own in zip(takes, orders, strict=True) if own == order]
    clocks = [[time for *_, time in take["events"]] for take in alike]
    steps = zip(order, np.diff(clocks, prepend=0).min(axis=0), strict=True)
    return Rehearsal(alike[0]["plans"], [_tasks(steps)[0] for _ in steps])


def _tasks(steps: Iterator[tuple[tuple[str, int], float]]) -> list[Task]:
    """Reads a loop's events up to its end. Each comes with the seconds since the one before."""
    tasks = [Task()]
    for (what, workers), seconds in steps:
        if what == "end":
            break
        tasks[-1].seconds += seconds
        if what == "task":
            tasks.append(Task())
        else:
            tasks[-1].loops.append(Loop(what, workers, _tasks(steps)))
    return tasks[:-1]
