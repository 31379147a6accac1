"""The package's imports run down the table in docs/contributing.md."""

import re

from tests.native import ROOT

PACKAGE = ROOT / "jax_dcn"


def rows_of_the_table():
    text = (ROOT / "docs/contributing.md").read_text()
    table = text.partition("Imports in `jax_dcn` run down")[2].split("\n\n")[1]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()]
    return {name: index for index, names in enumerate(rows) for name in names}


def imports():
    """Pairs of a top-level module and another that it imports."""
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found = re.findall(r"^\s*(?:from|import) jax_dcn\.(\w+)", path.read_text(), re.MULTILINE)
        yield from ((own, other) for other in found if other != own and not own.startswith("__"))


def test_imports_run_down_the_table():
    row = rows_of_the_table()
    assert {(own, other) for own, other in imports() if row[other] <= row[own]} == set()


def test_adapters_do_not_reach_the_back_ends():
    assert {own for own, other in imports() if other == "_backends"} == {"_ops", "_checks", "_core"}
