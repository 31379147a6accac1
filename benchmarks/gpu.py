"""Times the CUDA kernels beside their peers by the card's clock, and prints Markdown.

Several processes compile and check their cases at once. They then take turns on the card.
"""

import argparse
import dataclasses
import functools
import importlib
import math
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import card_clock, gpu_cases, report
from benchmarks.contender import Runner
from benchmarks.gpu_cases import ON_TORCH, OURS, Case
from benchmarks.measure import Figures, Method, Table, mean_ratio, ratios

CALLS = 5
METHOD = (
    "Microseconds, forward / training: the sum of a call's kernels by the card's clock. Half "
    "precision is bfloat16 with float32 offsets in JAX, and float16 in PyTorch. Float32 products "
    "use TF32 on both sides."
)
Row = tuple[str, str, dict[str, Figures]]  # A case's group, its name, and its figures.


def _chosen(arguments: argparse.Namespace) -> Iterator[Case]:
    seen = set()
    for case in gpu_cases.cases(*(("cuda_host", "cpu") if arguments.rehearse else ("ffi", "cuda"))):
        contenders = {n: c for n, c in case.contenders.items() if re.search(arguments.sides, n)}
        if not (contenders and re.search(arguments.cases, f"{case.group} {case.name}")):
            continue
        case = dataclasses.replace(case, contenders=contenders)
        if not arguments.rehearse:
            yield case
        elif case.group != "model" and (kind := (case.group, type(case.workload))) not in seen:
            seen.add(kind)
            yield dataclasses.replace(case, workload=case.workload.shrunk())


def _timed(runners: dict[str, Runner], profile: bool) -> tuple[dict[str, Figures], str]:
    """The figures, and a line that gives them."""

    def waiting(runner: Runner, function: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: runner.wait(function())

    functions = {
        f"{name}: {mode}": waiting(runner, getattr(runner, mode))
        for name, runner in runners.items()
        for mode in ("forward", "train")
    }
    kernels = card_clock.kernel_times(functions, CALLS)
    figures, parts = {}, []
    for name, runner in runners.items():
        passes = [kernels[f"{name}: {mode}"] for mode in ("forward", "train")]
        times = [sum(some.values()) or math.nan for some in passes]
        memory = runner.device_bytes() / 2**20 if runner.device_bytes else math.nan
        figures[name] = Figures(times[0], times[1], memory)
        texts = [f"{time:.0f}" for time in times]
        if profile and name == OURS:
            for i, some in enumerate(passes):
                shares = (f"{n} {t:.0f}" for n, t in some.items() if t >= times[i] / 100)
                texts[i] += f" ({', '.join(shares)})"
        parts.append(f"{name} {' / '.join(texts)}")
    return figures, "; ".join(parts)


def _sweep(runner: Runner, settings: Sequence[str], kernels: Any) -> Iterator[str]:
    for setting in settings:
        pairs = (pair.split("=") for pair in setting.split(","))
        kernels.override_shapes({name: int(value) for name, value in pairs})
        yield f"  - {setting}: {_timed({OURS: runner}, profile=True)[1]}"
    kernels.override_shapes({})


def _release_memory() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _work(arguments: argparse.Namespace, share: int, barrier: Any, card: Any) -> list[Row]:
    try:
        if arguments.rehearse:
            importlib.import_module("tests.native").install()
        prepared = []
        for case in list(_chosen(arguments))[share :: barrier.parties]:
            if not set(case.contenders).isdisjoint(ON_TORCH):
                importlib.import_module("torch").backends.cuda.matmul.allow_tf32 = True
            method = Method(tolerance=case.allowed_error, optional=ON_TORCH)
            prepared.append((case, method.checked(case.workload, case.contenders)))
            _release_memory()
    finally:
        barrier.wait()
    rows = []
    with card:
        for case, runners in prepared:
            figures, line = _timed(runners, arguments.profile)
            lines = [f"- {case.name}: {line}"]
            if arguments.sweep and OURS in runners:
                if arguments.rehearse:
                    kernels = importlib.import_module("tests.native").load("_cuda_host")
                else:
                    kernels = importlib.import_module("jax_dcn._cuda_kernels")
                lines += _sweep(runners[OURS], arguments.sweep, kernels)
            print("\n".join(lines), flush=True)
            rows.append((case.group, case.name, figures))
            _release_memory()
    return rows


def targets(groups: dict[str, Table]) -> str:
    """Those of an H100. All but the worst ratios are geometric means."""

    def worst(over: str, field: str, *names: str) -> float:
        rows = {name: row for group in names for name, row in groups.get(group, {}).items()}
        both = {name: row for name, row in rows.items() if {over, OURS} <= set(row)}
        return min(ratios(both, over, OURS, field), default=math.nan)

    def against_all(field: str, group: str, others: Callable[[str], bool]) -> float:
        names = {name for row in groups.get(group, {}).values() for name in row if others(name)}
        return min((worst(name, field, group) for name in names), default=math.nan)

    large, goals = groups.get("large") or {"": {}}, []
    for index, (title, field) in enumerate((("Forward", "forward"), ("Training", "train"))):
        mean = functools.partial(mean_ratio, large, field=field)
        rows = (
            ("large layers, torchvision / ours", mean("torchvision", OURS), ">=", (4.4, 11)),
            ("large layers, ours / cuDNN", mean(OURS, "cuDNN"), "<=", (3.3, 4.8)),
            (
                "ResNet-50, PyTorch / ours",
                against_all(field, "model", ON_TORCH.__contains__),
                ">=",
                (1.7, 2.8),
            ),
            (
                "worst layer, jnp / ours",
                worst("jnp", field, "large", "small", "other"),
                ">=",
                (1, 2),
            ),
            (
                "worst sampling, best peer / ours",
                against_all(field, "sampling", OURS.__ne__),
                ">=",
                (1, 1),
            ),
        )
        goals += [
            (f"{title}, {name}", value, sign, goal[index]) for name, value, sign, goal in rows
        ]
    return report.targets(goals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help="a pattern for a case's group and name")
    parser.add_argument("--sides", default="", help="a pattern for the contenders' names")
    parser.add_argument("--profile", action="store_true", help="give each of our calls' kernels")
    parser.add_argument(
        "--sweep", nargs="+", help="further values for xla_ffi/cuda/shapes.cuh, as a=1 or a=1,b=2"
    )
    parser.add_argument(
        "--processes", type=int, default=4, help="each needs about 5 GB of the card"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, on the host build")
    arguments = parser.parse_args()
    # Each process then holds only what it is using. The card's clock does not see allocations.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    # A command buffer would replay its first launches in a sweep, and that allocator breaks one.
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer="
    if not (count := min(arguments.processes, len(list(_chosen(arguments))))):
        parser.error("no case matches --cases and --sides")
    print(f"{METHOD}\n", flush=True)
    context = multiprocessing.get_context("spawn")
    groups: dict[str, Table] = {}
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        work = functools.partial(
            _work, arguments, barrier=manager.Barrier(count), card=manager.Lock()
        )
        for rows in pool.map(work, range(count)):
            for group, name, figures in rows:
                groups.setdefault(group, {}).setdefault(name, {}).update(figures)
    print(f"\n{targets(groups)}\n")
    for group, table in groups.items():
        table = dict(sorted(table.items()))
        print(f"### {group.capitalize()}\n\n{report.figures(table, 'forward', 'train')}\n")
        if group in ("large", "small"):
            print(f"Peak memory of training, MiB:\n\n{report.figures(table, 'memory')}\n")


if __name__ == "__main__":
    main()
