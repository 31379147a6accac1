"""The host build must notice when any one of the CUDA kernels' barriers is left out."""

import re

import pytest

from tests import native

pytestmark = [pytest.mark.slow, pytest.mark.only("cuda_host")]

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((native.ROOT / "xla_ffi" / "cuda").glob("*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"__sync(threads|warp)\(\)", line)
]
RUN = """
import jax
from tests import native
from tests.cases import Case
jax.config.update("jax_disable_most_optimizations", True)
native.shuffle_threads(1)
case = Case(space=(9, 9), taps=(3, 3), channels=16, dtype="float32")
print("started", flush=True)
case.but(operator={operator!r}).check()
"""


def run(barrier, operator):
    return native.python(
        RUN.format(operator=operator),
        JAX_DCN_IMPLEMENTATION="cuda_host",
        CUDA_HOST_SKIPPED_BARRIER=barrier,
    )


@pytest.mark.parametrize("operator", ["conv", "aggregate"])
def test_with_all_barriers_the_results_are_right(implementation, operator):
    done = run("", operator)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("barrier", BARRIERS)
def test_without_one_they_are_wrong(implementation, barrier):
    done = run(barrier, "aggregate" if barrier.startswith("sums") else "conv")
    # What a thread reads too early may be an index, and then ends the process.
    assert "started" in done.stdout
    assert done.returncode < 0 or "Not equal to tolerance" in done.stderr, done.stderr
