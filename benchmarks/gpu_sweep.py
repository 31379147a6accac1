"""Times the CUDA kernels at each tile size and team size, and prints the tables in Markdown."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from benchmarks import gpu, report, workloads
from benchmarks.contender import Contender, Runner
from benchmarks.measure import Table, mean_ratio
from benchmarks.workloads import Inputs, Workload

WORKSPACES_MIB = (4, 8, 16, 32, 64, 128, 256)
TEAM_BITS = range(6)
DEFAULT_TEAMS = -1


def _with_teams(make: Contender, limit_teams: Callable[[int], None], bits: int) -> Contender:
    """Each setting has programs of its own, since a command buffer replays its first launches."""

    def limited(function: Callable[[], Any]) -> Callable[[], Any]:
        def call() -> Any:
            limit_teams(bits)
            return function()

        return call

    def prepare(workload: Workload, inputs: Inputs) -> Runner:
        runner = make(workload, inputs)
        assert runner and runner.train
        return dataclasses.replace(
            runner, forward=limited(runner.forward), train=limited(runner.train)
        )

    return prepare


def winners(table: Table) -> str:
    """By the geometric mean over the workloads."""

    def best(mode: str) -> str:
        names = next(iter(table.values()))
        ratio, name = min((mean_ratio(table, name, "default", mode), name) for name in names)
        return f"Fastest {mode}: {name}, {ratio:.2f} of the default's time."

    return f"{best('forward')} {best('train')}"


def main() -> None:
    print("Milliseconds, forward / training. Every setting must agree with the default.\n")
    for bench, section in gpu.chosen(__doc__):
        if bench.rehearse:
            limit_teams = importlib.import_module("tests.native")._load("_cuda_host").limit_teams
        else:
            limit_teams = importlib.import_module("jax_dcn._cuda_kernels").limit_teams
        ours = section.contenders["CUDA"]
        sweeps = {
            "largest team": {
                f"{1 << b} lanes": _with_teams(ours, limit_teams, b) for b in TEAM_BITS
            }
        }
        if section.shapes == workloads.LAYERS:
            sweeps["`workspace_bytes`"] = {
                f"{size} MiB": bench.ours(workspace_bytes=size << 20) for size in WORKSPACES_MIB
            }
        for title, settings in sweeps.items():
            contenders = {"default": _with_teams(ours, limit_teams, DEFAULT_TEAMS)} | settings
            table = bench.run(dataclasses.replace(section, contenders=contenders))
            limit_teams(DEFAULT_TEAMS)
            print(f"### {section.title} by {title}, in {bench.numbers.name}\n")
            print(f"{report.figures(table, 'forward', 'train')}\n\n{winners(table)}\n", flush=True)


if __name__ == "__main__":
    main()
