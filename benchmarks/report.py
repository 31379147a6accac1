"""Markdown tables."""

import importlib.metadata
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Importing JAX would keep the GPU check from failing at once.
    from benchmarks.measure import Table


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    from tabulate import tabulate  # Here, so that the GPU check can say that it is missing.

    return tabulate(rows, header, tablefmt="github", disable_numparse=True)


def number(value: float) -> str:
    if math.isnan(value):
        return "-"
    decimals = sum(value < limit for limit in (100, 10, 0.5))
    return f"{value:.{decimals}f}"


def figures(table: "Table", *fields: str) -> str:
    """A row for each workload, and a column for each contender."""
    names = list(dict.fromkeys(name for row in table.values() for name in row))

    def cell(workload: str, name: str) -> str:
        values = [getattr(table[workload].get(name), field, math.nan) for field in fields]
        return " / ".join(number(value) for value in values if not math.isnan(value)) or "-"

    return markdown(["Workload", *names], [[w, *(cell(w, n) for n in names)] for w in table])


def times(table: "Table") -> str:
    trains = any(not math.isnan(cell.train) for row in table.values() for cell in row.values())
    return f"Milliseconds{', forward / training' * trains}:\n\n{figures(table, 'forward', 'train')}"


def times_and_memory(table: "Table") -> str:
    return f"{times(table)}\n\nRise in resident memory, MiB:\n\n{figures(table, 'memory')}"


def targets(rows: Iterable[tuple[str, float, str, float]], heading: str = "Measured") -> str:
    """Each row is a ratio's name, its value, ">=" or "<=", and its target."""

    def verdict(value: float, sign: str, target: float) -> str:
        if math.isnan(value):
            return "not measured"
        return "met" if (value >= target if sign == ">=" else value <= target) else "MISSED"

    return markdown(
        ["Ratio", heading, "Target", ""],
        [
            [name, number(v), f"{sign} {goal}", verdict(v, sign, goal)]
            for name, v, sign, goal in rows
        ],
    )


def versions(*packages: str) -> str:
    def version(package: str) -> str:
        try:
            return f"{package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            return f"no {package}"

    return ", ".join(map(version, packages))
